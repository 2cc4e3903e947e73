//! What is the same on every cloud: asking, limits, spilling over, warm machines, and what it all costs.

use std::io::Write;

use nix::sys::signal::Signal;
use serde_json::json;

use super::{CLOUDS, GATE, KEY, QUICK, Sky};
use crate::{
    sandbox::{Sandbox, example, has, until},
    terminal::at_terminal,
};

#[test]
#[ignore = "needs a testbed"]
fn at_a_terminal_it_asks_before_it_spends_and_lists_images() {
    let sky = Sky::new("aws", "");
    for answer in ["\n", "no\n", ""] {
        let (mut run, mut keyboard) = at_terminal(&sky.user, "run -- true");
        run.stderr.shows("Rent? [y/N]");
        if answer.is_empty() {
            run.signal(Signal::SIGINT)
        } else {
            keyboard.write_all(answer.as_bytes()).unwrap()
        }
        assert_eq!(run.code(), 125);
    }
    assert!(sky.machines().is_empty() && sky.user.json("ps --all") == json!([]));

    let flags = "--region eu-west-1 --subnet-id subnet-a --subnet-id subnet-b --security-group-id sg-1 --security-group-id sg-2 --ssh-key-name mine";
    let (mut create, mut keyboard) =
        at_terminal(&sky.user, &format!("targets create --name own --kind on-demand --type aws {QUICK} {flags}"));
    create.stderr.shows("2  ami-10");
    keyboard.write_all(b"9\n2\n").unwrap();
    assert_eq!(create.code(), 0);
    sky.steer(&json!({"sold_out": 1}));
    let (mut run, mut keyboard) = at_terminal(&sky.user, "run --target own -- true");
    keyboard.write_all(b"y\n").unwrap();
    assert_eq!(run.code(), 0, "{}", run.stdout.text());
    let request = &sky.settles()[0]["request"];
    let sent = ["ImageId", "NetworkInterface.1.SubnetId", "NetworkInterface.1.SecurityGroupId.2", "KeyName"]
        .map(|key| &request[key]);
    assert_eq!(sent, ["ami-10", "subnet-b", "sg-2", "mine"]);
    has(&sky.user.ok("targets instances own"), &["InsufficientInstanceCapacity", "its work was done"]);
}

#[test]
#[ignore = "needs a testbed and libfaketime"]
fn gc_keeps_the_code_of_a_submission_that_takes_hours() {
    let mut sky = Sky::new("aws", "");
    sky.user.write("file", "code");
    let clock = sky.user.shell("ls /usr/lib/*/faketime/libfaketimeMT.so.1");
    sky.user.env.extend([("LD_PRELOAD".into(), clock), ("FAKETIME".into(), "+0 x300".into())]);
    let (mut run, mut keyboard) = at_terminal(&sky.user, "run -- true");
    sky.user.env.remove("LD_PRELOAD");
    run.stderr.shows("Rent? [y/N]");
    let stored = "$TOWLINE_HOME/node/snapshots";
    sky.user.shell(&format!("touch -d yesterday {stored}/whole/*"));
    until("its renewal", || sky.user.shell(&format!("find {stored}/whole -type f -mmin +60")).is_empty().then_some(()));
    sky.user.ok("gc");
    assert_eq!(sky.user.shell(&format!("cat {stored}/files/*")), "code");
    keyboard.write_all(b"no\n").unwrap();
    assert_eq!(run.code(), 125);
}

#[test]
#[ignore = "needs a testbed"]
fn offers_compares_the_clouds_and_says_which_it_could_not_ask() {
    let sky = Sky::bare("aws");
    CLOUDS.into_iter().filter(|cloud| *cloud != "lambda").for_each(|cloud| sky.add_credential(cloud));
    let done = sky.user.towline("offers --gpus H100:8");
    has(&done.err(), &["lambda is left out", "LAMBDA_API_KEY"]);
    let mut order: Vec<String> =
        done.out().lines().skip(1).map(|line| line.split(' ').next().unwrap().into()).collect();
    order.dedup();
    assert_eq!(order, ["vast", "runpod", "aws", "gcp", "azure"], "{}", done.out());
    assert!(
        sky.user
            .json("offers --gpus A100-80GB:1 --spot --max-price 1.2")
            .as_array()
            .unwrap()
            .iter()
            .all(|offer| offer["spot"] == true && offer["gpu_memory_bytes"] == 80_u64 << 30)
    );
    has(&sky.user.ok("offers --gpus B200 --target runpod"), &["sold out"]);
    has(&sky.user.fails("offers --gpus Z9000:1 --target runpod,vast", 1), &["no offer fits"]);
}

#[test]
fn what_a_cloud_cannot_do_is_refused_before_anything_is_rented() {
    let user = Sandbox::new();
    for (flags, cure) in [
        ("--kind on-demand", "add `--type`"),
        ("--kind dedicated --type aws", "disagree"),
        ("--type aws --subnet-id subnet-1", "add `--region`"),
        ("--type aws --ami-id ami-1 --region any", "add `--region`"),
        ("--type runpod --region EU --security-group-id sg-1", "is for AWS"),
        ("--type lambda --disk 1Ti", "fixes the disk"),
        ("--type gcp --roar-ref main", "needs `--install-roar`"),
        ("--type gcp --region 'us; reboot'", "no spaces"),
        ("--type vast --lease 1h", "not for a target of type vast"),
        ("--type dedicated --region us-east-1", "use the type aws"),
    ] {
        has(&user.fails(&format!("targets create --name burst {flags}"), 1), &[cure]);
    }
    user.ok("targets create --name pods --kind on-demand --type runpod --auto-shutdown --idle-timeout 15 --disk 80 --install-roar");
    let shown = user.json("targets show pods");
    assert!(
        shown["cloud"]["keep_warm"] == "15m"
            && shown["catalogue"]["disk"] == "80Gi"
            && shown["catalogue"]["ssh_user"] == "root",
        "{shown}"
    );
    user.ok("targets update pods --unset disk");
    assert_eq!(user.json("targets show pods")["catalogue"]["disk"], "50Gi");
    user.write("mounts.yaml", "run: 'true'\nmounts: [{path: /data}]");
    has(&user.fails("run --yes --target pods mounts.yaml", 125), &["cannot have `mounts`"]);
    has(&user.fails("run --max-cost free -- true", 2), &["write it as 25"]);
    user.ok(&format!("apply -f {}", example("clouds/target.yaml")));
    user.ok(&format!("validate {}", example("clouds/burst.yaml")));
}

#[test]
#[ignore = "needs a testbed"]
fn prices_and_limits_hold() {
    let sky = Sky::new("runpod", "--wait-for-capacity 2s");
    let user = &sky.user;
    has(&user.fails("run --yes --gpus H100:2 --max-price 5 -- true", 125), &["$5.99 an hour", "max_price is $5.00"]);
    has(&user.fails("run --yes --gpus Z9000:1 -- true", 125), &["has no offer", "towline offers"]);
    sky.steer(&json!({"sold_out": 1000}));
    has(
        &user.fails("run --yes --gpus A100:1 --max-price 1.4 -- true", 125),
        &["no longer any instances", "costs $1.50 an hour"],
    );
    assert!(sky.machines().is_empty());
    sky.steer(&json!({"sold_out": 0}));

    user.towline("run --yes --name dear --gpus H100:8 --max-cost 0.05 --retries 3 -- sleep 600");
    let status = user.status("dear");
    assert!(
        status["reason"] == "max_cost" && status["attempt"] == 1 && status["cost_usd"].as_f64() >= Some(0.0449),
        "{status}"
    );
    has(&user.fails("retry dear", 1), &["used up its max_cost"]);
    user.ok("run --yes --project vision -- true");
    sky.settles();
    let cost = user.json("cost");
    let sum = |lines: &str| {
        cost[lines].as_array().unwrap().iter().map(|line| line["cost_usd"].as_f64().unwrap()).sum::<f64>()
    };
    assert!(
        ["by_day", "by_provider", "by_project", "by_run"]
            .iter()
            .all(|lines| (sum(lines) - cost["total_usd"].as_f64().unwrap()).abs() < 1e-9)
    );
    assert!(
        cost["by_run"][0]["name"] == "dear"
            && (cost["by_run"][0]["cost_usd"].as_f64().unwrap() - status["cost_usd"].as_f64().unwrap()).abs() < 1e-6,
        "{cost}"
    );
    user.ok("rm dear");
    has(&user.ok("cost"), &["runpod", "vision", "dear (", "$0.00 an hour now"]);
}

#[test]
#[ignore = "needs a testbed"]
fn an_open_shell_keeps_an_idle_run_and_its_machine_until_it_closes() {
    let sky = Sky::new("aws", "");
    let run = sky.start("--idle-timeout 3s", "until [ -e /tmp/gate ]; do echo busy; sleep 0.2; done; sleep 600");
    sky.user.ok(&format!("exec {run} -- sh -c 'touch /tmp/gate; sleep 6'"));
    assert_eq!(sky.user.finished(&run)["message"], "wrote nothing for 3s, its idle_timeout");
    sky.settles();
}

#[test]
#[ignore = "needs a testbed"]
fn a_machine_that_cannot_start_is_given_up_and_the_run_says_why() {
    let sky = Sky::new("azure", "--userdata-script 'echo no such mirror; false'");
    let user = &sky.user;
    has(&user.fails("run --yes --name script -- true", 125), &["start-up script: no such mirror", "--userdata-script"]);
    assert_eq!((sky.settles().len(), &user.status("script")["reason"]), (1, &json!("setup_failed")));

    user.ok("targets update burst --unset userdata_script");
    sky.steer(&json!({"has_gpus": false}));
    has(&user.fails("run --yes --gpus 1 -- true", 125), &["any of 3 machines", "shows 0 GPUs of the 1"]);
    user.ok("targets update burst --start-timeout 2s");
    sky.steer(&json!({"boots": false}));
    has(&user.fails("run --yes -- true", 125), &["did not start within 2s"]);
    assert_eq!(sky.settles().len(), 7);

    user.ok("targets update burst --identity missing");
    has(&user.fails("run --yes -- true", 125), &["there is no identity `missing`"]);
}

#[test]
#[ignore = "needs a testbed"]
fn a_failed_start_up_and_a_reboot_do_not_disarm_the_watchdog() {
    let sky =
        Sky::new("aws", "--start-timeout 8s --userdata-script 'until [ -e /tmp/gate ]; do sleep 0.1; done; false'");
    sky.user.submit("--yes", "true");
    let machine = sky.machine(0);
    sky.kill_server();
    sky.open_gate(0);
    until("the failure", || {
        std::fs::metadata(format!("{}/var/lib/towline/failed", machine["root"].as_str().unwrap())).ok()
    });
    sky.steer(&json!({"reboot": machine["name"]}));
    assert_eq!(sky.is_clear()[0]["ended_by"], "itself");
}

#[test]
#[ignore = "needs a testbed"]
fn where_a_machine_can_only_stop_itself_the_server_deletes_the_rest() {
    for (cloud, may, state) in
        [("gcp", "", "stopped"), ("runpod", "podStop", "stopped"), ("runpod", "podTerminate", "gone")]
    {
        let sky = Sky::new(cloud, "--keep-warm 1h --abandon-after 4s");
        sky.user.ok("targets update burst --unset identity");
        sky.steer(&json!({"pod_may": may}));
        sky.user.ok("run --yes -- true");
        has(&sky.user.towline("server stop").err(), &["1 machine is still rented"]);
        until("it to give up", || (sky.machine(0)["state"] == state).then_some(()));
        assert_eq!(sky.settles()[0]["ended_by"], "itself");
    }
}

#[test]
#[ignore = "needs a testbed"]
fn runs_share_machines_up_to_max_instances_and_warm_ones_are_used_again() {
    let sky = Sky::new("lambda", "--max-instances 1 --keep-warm 1h --instance-type gpu_2x_h100_sxm5");
    let user = &sky.user;
    let sharing = [(); 2].map(|()| sky.start("--gpus 1", GATE));
    let third = user.submit("--yes --gpus 1", "true");
    has(&user.ok(&format!("why {third}")), &["may have 1 machine at once", "--max-instances"]);
    sky.open_gate(0);
    user.ok(&format!("wait {third} {}", sharing.join(" ")));
    user.ok("run --yes --gpus 1 --sweep N=1..6 -- true");
    assert_eq!((sky.machines().len(), &user.json("instances")[0]["attempts"]), (1, &json!(9)));
    user.ok("targets delete burst");
    sky.settles();
    has(&user.ok("targets instances burst"), &["terminated"]);
}

#[test]
#[ignore = "needs a testbed"]
fn it_spills_over_from_a_busy_machine_and_cancelling_ends_a_launch() {
    let sky = Sky::new("vast", "");
    let user = &sky.user;
    user.ok("run --yes --name free --target local,burst --gpus 1 -- true");
    assert!(user.status("free")["target"] == "local" && sky.machines().is_empty());
    user.submit("--target local --gpus 4", "sleep 600");
    let patient = user.submit("--yes --target local,burst --gpus 1", "true");
    has(&user.ok(&format!("why {patient}")), &["rents a machine on `burst`"]);
    has(
        &user.towline("run --yes --name spilled --target local,burst --spill-after 1s --gpus 1 -- true").err(),
        &["no capacity on local for 1s"],
    );
    assert!(user.status("spilled")["target"] == "burst" && user.state(&patient) == "queued");

    sky.steer(&json!({"boots": false}));
    let run = user.submit("--yes", "true");
    sky.machine(1);
    assert_eq!(user.state(&run), "provisioning");
    user.ok(&format!("cancel {run}"));
    assert_eq!(sky.settles().len(), 2);
}

#[test]
#[ignore = "needs a testbed"]
fn a_run_keeps_its_place_in_a_clusters_queue_until_its_machine_is_ready() {
    let sky = Sky::new("aws", &format!("--userdata-script '{GATE}'"));
    let user = &sky.user;
    crate::cluster::add_lsf(user);
    user.ok("targets create --name hpc --type lsf --queue night --network 127.0.0.0/8 --monitor-interval 1s");
    let run = user.submit("--yes --target hpc,burst --spill-after 1s", "echo $TOWLINE_ATTEMPT");
    sky.machine(0);
    until("its job", || user.status(&run)["scheduler_job"].as_str().map(drop));
    sky.open_gate(0);
    let status = user.finished(&run);
    assert!(
        status["state"] == "succeeded" && status["target"] == "burst",
        "{status}{}",
        user.ok(&format!("events {run}"))
    );
    assert_eq!((user.ok(&format!("logs {run}")).as_str(), sky.settles().len()), ("1\n", 1));
}

#[test]
#[ignore = "needs a testbed"]
fn the_live_check_passes_on_a_cloud_that_keeps_its_contract() {
    let mut sky = Sky::bare("vast");
    sky.user.env.insert("VAST_API_KEY".into(), KEY.into());
    let check = format!(
        "PATH=$(dirname $TOWLINE):$PATH AWAY=14 {} vast {QUICK} --abandon-after 4s",
        example("clouds/live-check.sh")
    );
    has(&sky.user.shell(&check), &["ended its own bill"]);
    assert_eq!(sky.is_clear().iter().map(|machine| &machine["ended_by"]).collect::<Vec<_>>(), ["itself"]);
}

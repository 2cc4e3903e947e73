//! What real clouds do to a first launch, as their own sources describe it.

use serde_json::{Value, json};

use super::{QUICK, Sky};
use crate::sandbox::has;

#[test]
#[ignore = "needs a testbed"]
fn a_containers_own_python_and_libraries_reach_the_job_and_not_sshd() {
    let sky = Sky::new("vast", "");
    assert_eq!(sky.user.ok("run --yes -- 'python; echo $LD_LIBRARY_PATH'"), "from the venv\n/opt/conda/lib\n");
    assert_eq!(sky.user.json("offers --target burst --gpus A100:1")[0]["memory_bytes"], 64_000_u64 << 20);
}

#[test]
#[ignore = "needs a testbed"]
fn a_start_that_has_failed_is_given_up_long_before_its_timeout() {
    for (cloud, flags, orders, cause) in [
        (
            "vast",
            "",
            json!({"boots": false, "vast_says": {"actual_status": "created", "status_msg": "OCI runtime create failed: no device"}}),
            "OCI runtime create failed",
        ),
        (
            "vast",
            "",
            json!({"boots": false, "vast_says": {"actual_status": "loading", "cur_state": "stopped", "intended_status": "stopped", "next_state": "stopped"}}),
            "did not start",
        ),
        ("runpod", "--abandon-after 4s", json!({"has_sshd": false}), "did not start"),
    ] {
        let sky = Sky::new(cloud, flags);
        sky.steer(&orders);
        has(&sky.user.fails("run --yes -- true", 125), &["any of 3 machines", cause]);
        sky.settles();
    }
}

#[test]
#[ignore = "needs a testbed"]
fn a_machine_that_refuses_the_login_is_given_up_with_what_ssh_said() {
    let sky = Sky::new("aws", "--start-timeout 50s");
    sky.steer(&json!({"runs_scripts": false}));
    let run = sky.user.submit("--yes", "true");
    sky.machine(1);
    has(&sky.user.ok(&format!("events {run}")), &["has let nobody in for 10s", "Permission denied"]);
    sky.user.ok(&format!("cancel {run}"));
    sky.settles();
}

#[test]
#[ignore = "needs a testbed"]
fn only_cards_that_the_image_can_run_are_offered_under_the_names_that_people_use() {
    let sky = Sky::new("gcp", "");
    let types = |flags: &str| {
        let offers = sky.user.json(&format!("offers {flags}"));
        let mut names: Vec<String> =
            offers.as_array().unwrap().iter().map(|offer| offer["instance_type"].as_str().unwrap().into()).collect();
        names.sort();
        names.dedup();
        names
    };
    // A person's login, for which the price list wants a project.
    sky.steer(&json!({"is_a_person": true}));
    assert_eq!(types("--target burst --gpus RTXPRO6000:1"), ["g4-standard-48"]);
    assert_eq!(types("--target burst --gpus H100:8"), ["a3-highgpu-8g", "a3-megagpu-8g"]);
    assert_eq!(types("--target burst --gpus B200:8 --spot"), ["a4-highgpu-8g"]);
    for cloud in ["aws", "azure"] {
        sky.add_credential(cloud);
    }
    assert_eq!(types("--target aws --gpus H200:8"), ["p5e.48xlarge"]);
    for target in ["burst", "aws", "azure"] {
        has(
            &sky.user.fails(&format!("run --yes --target {target} --gpus V100:1 -- true"), 125),
            &["cannot run a V100", "--machine-image"],
        );
    }
    sky.user.ok("targets update burst --machine-image projects/lab/global/images/own");
    assert_eq!(types("--target burst --gpus V100:1"), ["n1-standard-4"]);
}

#[test]
#[ignore = "needs a testbed"]
fn an_arm_machine_is_rented_only_by_name_and_gets_its_own_image() {
    let sky = Sky::new("aws", "");
    sky.add_credential("lambda");
    let offered = |flags: &str| sky.user.json(&format!("offers {flags}")).to_string();
    for (target, gpu, kind) in [("burst", "T4G", "g5g.xlarge"), ("lambda", "GH200", "gpu_1x_gh200")] {
        assert!(!offered(&format!("--target {target} --gpus 1")).contains(kind));
        has(&offered(&format!("--target {target} --gpus {gpu}:1")), &[kind]);
    }
    has(&sky.user.fails("run --yes --target burst --gpus T4G:1 -- true", 125), &["no node program", "aarch64"]);
    let either = "run --dry-run --target burst --gpus 1 --set resources.gpu_type=[T4G,A10G] -- true";
    has(&sky.user.ok(either), &["g5.xlarge"]);
    sky.user.shell("$TOWLINE node-program >$TOWLINE_HOME/towline-node-aarch64");
    has(&sky.user.ok(either), &["g5g.xlarge"]);
    has(&sky.user.ok("run --dry-run --target burst --gpus T4G:1 -- true"), &["g5g.xlarge", "/arm64/"]);
    has(&sky.user.ok("run --dry-run --target burst --gpus 1 -- true"), &["g5.xlarge", "/x86_64/"]);
}

#[test]
#[ignore = "needs a testbed"]
fn a_new_security_group_is_waited_for_and_upgrades_are_off() {
    let sky = Sky::new("aws", "--region us-east-1 --instance-type g5.xlarge");
    sky.steer(&json!({"group_lag": 1}));
    assert_eq!(
        sky.user.ok("run --yes -- cat /var/log/disabled"),
        "apt-daily.timer\napt-daily-upgrade.timer\nunattended-upgrades\n"
    );
}

#[test]
#[ignore = "needs a testbed"]
fn on_azure_a_refusal_takes_no_slot_and_a_subnet_of_ones_own_lets_ssh_in() {
    let subnet =
        "/subscriptions/sub/resourceGroups/towline/providers/Microsoft.Network/virtualNetworks/theirs/subnets/one";
    let sky = Sky::bare("azure");
    sky.add_credential("azure");
    let quick = QUICK.replace("--listing-lag 2s", "--listing-lag 1h");
    sky.user.ok(&format!(
        "targets create --name burst --type azure --region eastus --max-instances 1 --subnet-id {subnet} {quick}"
    ));
    sky.steer(&json!({"sku_refusals": 2}));
    sky.user.ok("run --yes --target burst -- true");
}

#[test]
#[ignore = "needs a testbed"]
fn several_nodes_get_their_types_fast_network_and_the_quote_says_so() {
    type Check = fn(&Value) -> bool;
    let cases: [(_, _, _, Check); 4] = [
        ("aws", "A100:8", "EFA, 4 interfaces on each node", |request| {
            request["NetworkInterface.4.InterfaceType"] == "efa-only" && request["Placement.GroupName"].is_string()
        }),
        ("azure", "H100:8", "InfiniBand, 8 interfaces", |request| {
            request["properties"]["availabilitySet"]["id"].is_string()
        }),
        ("gcp", "H100:8", "gVNIC, 4 interfaces", |request| request["networkInterfaces"].as_array().unwrap().len() == 5),
        ("gcp", "B200:8 --spot", "RoCE, 8 interfaces", |request| request["networkInterfaces"][9]["nicType"] == "MRDMA"),
    ];
    for (cloud, gpus, words, has_it) in cases {
        let sky = Sky::new(cloud, "");
        has(&sky.user.ok("run --dry-run --nodes 2 -- true"), &["the cloud's ordinary one"]);
        assert!(!sky.user.ok(&format!("run --dry-run --gpus {gpus} -- true")).contains(words));
        // A refused launch must leave no address behind.
        sky.steer(&json!({"sold_out": u8::from(cloud == "aws")}));
        let done = sky.user.towline(&format!("run --yes --nodes 2 --gpus {gpus} -- true"));
        assert!(done.code == 0 && done.err().contains(words), "{}", done.err());
        assert!(sky.settles().iter().all(|machine| has_it(&machine["request"])));
        assert_eq!(sky.steer(&json!({}))["addresses"], json!({}));
    }
}

#[test]
#[ignore = "needs a testbed"]
fn making_a_target_and_testing_a_credential_name_what_would_stop_a_launch() {
    for (cloud, flags, orders, said) in [
        (
            "aws",
            "--region us-east-1",
            json!({"quota": 0}),
            &["quota for G and VT instances in us-east-1 is 0", "L-DB2E81BA"][..],
        ),
        ("aws", "--region us-east-1 --security-group-id sg-closed", json!({}), &["lets in SSH"]),
        ("aws", "--region us-east-1 --instance-type g6.xlarge", json!({}), &["InvalidInstanceType"]),
        ("gcp", "", json!({"quota": 0}), &["GPUS_ALL_REGIONS is 0"]),
        (
            "gcp",
            "--region us-central1 --subnet-id missing",
            json!({}),
            &["there is no regions/us-central1/subnetworks/missing"],
        ),
        ("gcp", "--region us-middle9", json!({}), &["check its region"]),
        (
            "azure",
            "--region eastus",
            json!({"quota": 0, "reads_subscription": true, "is_registered": false}),
            &["az provider register", "in eastus is 0 vCPUs"],
        ),
        ("lambda", "--unguarded --ssh-key-name missing", json!({}), &["no SSH key `missing`"]),
    ] {
        let sky = Sky::bare(cloud);
        sky.add_credential(cloud);
        sky.steer(&orders);
        let made = sky.user.towline(&format!("targets create --name burst --type {cloud} {flags}"));
        assert_eq!(made.code, 0, "{}", made.err());
        for text in [
            made.err(),
            sky.user.towline(&format!("credentials test {cloud}")).err(),
            sky.user.fails("targets test burst", 1),
        ] {
            has(&text, said);
        }
        assert!(sky.machines().is_empty());
    }
    for cloud in super::CLOUDS {
        let done = Sky::new(cloud, "").user.towline("targets test burst");
        assert!(done.code == 0 && done.err().contains("has offers from $"), "{}", done.err());
    }
}

#[test]
#[ignore = "needs a testbed"]
fn rented_nodes_start_commands_on_each_other_in_what_looks_like_one_folder() {
    let sky = Sky::new("aws", "");
    sky.user.write("code", "shipped\n");
    let script =
        r#"[ $TOWLINE_NODE_RANK != 0 ] || ssh ${TOWLINE_NODE_ADDRS#*,} "cd $PWD; cat code; echo \$TOWLINE_NODE_RANK""#;
    assert_eq!(
        sky.user.ok(&format!("run --yes --nodes 2 -- {}", crate::sandbox::quote(script))),
        "[0] shipped\n[0] 1\n"
    );
}

#[test]
#[ignore = "needs a testbed"]
fn a_region_of_one_alternative_binds_only_its_own_cloud() {
    let sky = Sky::bare("aws");
    for cloud in ["aws", "runpod"] {
        sky.add_credential(cloud);
    }
    for (alternatives, place) in [
        ("{cloud: runpod}, {cloud: aws, region: eu-west-1}", "on RunPod\n"),
        ("{cloud: aws, region: eu-west-1}, {cloud: runpod}", "in eu-west-1"),
    ] {
        sky.user
            .write("a.sky.yaml", format!("run: 'true'\nresources: {{accelerators: A100, any_of: [{alternatives}]}}"));
        has(&sky.user.ok("run --dry-run a.sky.yaml"), &[place]);
    }
}

//! Pods that are taken away, a server that is not there, and an API server that misbehaves.

use serde_json::{Value, json};

use crate::{
    cluster::{RESUMING, log_shows, why_says},
    kube::{Kube, Namespace},
    kube_proxy::Proxy,
    sandbox::{Running, Sandbox, TOWLINE, example, has, slay, testbed, until},
};

const TESTBED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testbed/kubernetes.sh");
const GATE: &str = "until [ -e /tmp/gate ]; do sleep 0.1; done";

fn open_gate(space: &Namespace, run: &str, rank: u32) {
    space.kubectl(&format!("exec {} -- touch /tmp/gate", space.pod_name(run, rank)));
}

fn facts(status: &Value, keys: &str) -> String {
    keys.split(' ').map(|key| status[key].to_string().replace('"', "")).collect::<Vec<_>>().join(" ")
}

fn behind_proxy(user: &Value, prepare: impl FnOnce(&Proxy)) -> (Kube, Proxy) {
    let space = Namespace::new();
    let proxy = Proxy::start(&space);
    prepare(&proxy);
    (Kube::on(space, &proxy.kubeconfig(user), &json!({"check_in": "2s"})), proxy)
}

#[test]
#[ignore = "needs a testbed"]
fn ddp_trains_on_two_nodes_and_recovers_when_a_pod_is_deleted() {
    let bin = testbed("TESTBED_PYTHON_BIN");
    let python = bin.trim_end_matches("/venv/bin");
    let pod = json!({"spec": {
        "containers": [{"name": "main", "volumeMounts": [{"name": "python", "mountPath": python, "readOnly": true}]}],
        "volumes": [{"name": "python", "hostPath": {"path": python}}],
    }});
    let env = json!({"PATH": format!("{bin}:$PATH"), "OMP_NUM_THREADS": "1"});
    let Kube { client, space } =
        &Kube::new(&json!({"image": "python:3.11", "env": env, "kubernetes": {"pod_patch": pod}}));
    client.ok(&format!("run -d --env STEPS=1200 {}", example("ddp/two-nodes.yaml")));
    log_shows(client, "ddp", "step 20 loss");
    space.kubectl(&format!("delete pod --wait=false {}", space.pod_name("ddp", 0)));

    let (status, log) = (client.finished("ddp"), client.ok("logs ddp"));
    assert_eq!(facts(&status, "state attempt"), "succeeded 2", "{log}");
    assert_ne!(status["placement"][0]["node"], status["placement"][1]["node"]);
    has(&log, &["resumed from step"]);
    has(&client.ok("events ddp"), &["which was deleted; that uses no retry"]);
    client.ok("outputs ddp --to got");
    client.shell(&format!("{bin}/python -c 'import torch; assert torch.load(\"got/model.pt\")'"));
    space.is_cleaned_up();
}

#[test]
#[ignore = "needs a testbed"]
fn a_drained_pod_saves_and_goes_on_and_a_deleted_job_is_a_cancellation() {
    let Kube { client, space } = &Kube::new(&json!({}));
    client.submit("--name drained", RESUMING);
    client.submit("--name deleted --retries 3", RESUMING);
    log_shows(client, "drained", "ready");
    let pod = space.pod_name("drained", 0);
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
    space.feed(
        &format!("create --raw /api/v1/namespaces/{}/pods/{pod}/eviction -f -", space.name),
        &eviction.to_string(),
    );
    log_shows(client, "deleted", "ready");
    space.kubectl("delete jobs -l app.kubernetes.io/name=deleted");

    assert_eq!(
        facts(&client.finished("deleted"), "state attempt message"),
        "cancelled 1 cancelled outside Towline: its Job was deleted"
    );
    has(&client.ok("logs deleted"), &["saved"]);
    assert_eq!(facts(&client.finished("drained"), "state attempt"), "succeeded 2");
    has(&client.ok("logs drained"), &["attempt 2 found [saved]"]);
    has(&client.ok("events drained"), &["Eviction API", "uses no retry"]);
}

#[test]
#[ignore = "needs a testbed"]
fn a_job_that_is_deleted_unseen_stays_deleted_and_a_deleted_target_leaves_nothing() {
    let Kube { client, space } = &Kube::new(&json!({"check_in": "500ms"}));
    let sidecar = json!({"name": "side", "image": "busybox", "command": ["sleep", "600"]});
    client.write("kept.json", json!({"run": "echo up; sleep 600", "limits": {"grace": "10m"}, "kubernetes": {"pod_patch": {"spec": {"containers": [sidecar]}}}}).to_string());
    client.ok("run -d kept.json");
    client.submit("--name unseen --retries 2", "echo up; sleep 600");
    log_shows(client, "kept", "up");
    log_shows(client, "unseen", "up");
    slay(client.server("pid"));
    space.kubectl("delete jobs -l app.kubernetes.io/name=unseen");
    assert_eq!(facts(&client.finished("unseen"), "state attempt"), "cancelled 1");

    client.ok("targets delete box --force");
    space.is_cleaned_up();
}

#[test]
#[ignore = "needs a testbed"]
fn a_pod_that_is_out_of_memory_or_evicted_keeps_its_cause_and_its_log_and_uses_a_retry() {
    let Kube { client, space } = &Kube::new(&json!({}));
    // Files in /dev/shm count as the container's memory, and stay when their writer is killed.
    let greedy = format!("rm -f /tmp/gate; echo attempt $TOWLINE_ATTEMPT; {GATE}; exec cat /dev/zero >/dev/shm/a");
    client.submit("--name greedy --memory 40Mi --retries 1", &greedy);
    let limit =
        json!({"spec": {"containers": [{"name": "main", "resources": {"limits": {"ephemeral-storage": "10Mi"}}}]}});
    client.write("evicted.json", json!({"run": "echo filling; dd if=/dev/zero of=big bs=1M count=20; sleep 600", "kubernetes": {"pod_patch": limit}}).to_string());
    client.ok("run -d evicted.json");

    // The kernel may as well pick the runner.
    let victim = "echo 1000 >/proc/$PPID/oom_score_adj; dd if=/dev/zero of=/dev/null bs=99M count=1; sleep 600";
    client.submit("--name victim --memory 40Mi", victim);
    // Without a runner, only Kubernetes can say why.
    client.write("whole.json", json!({"image": "registry.test/lab/entry:1", "use_entrypoint": true, "start_in": "image", "run": ["exec dd if=/dev/zero of=/dev/null bs=99M count=1"]}).to_string());
    client.ok("run -d --memory 40Mi whole.json");

    for attempt in 1..=2 {
        log_shows(client, "greedy", &format!("attempt {attempt}"));
        // The kernel may kill this too.
        client.towline("exec greedy -- touch /tmp/gate");
    }

    let (greedy, evicted) = (client.finished("greedy"), client.finished("evicted"));
    assert_eq!(["victim", "whole"].map(|run| facts(&client.finished(run), "reason")), ["out_of_memory"; 2]);
    space.is_cleaned_up();
    assert_eq!([facts(&greedy, "reason attempt"), facts(&evicted, "reason attempt")], ["out_of_memory 2", "evicted 1"]);
    has(&client.ok("why greedy"), &["40 MiB"]);
    assert_eq!(client.ok("logs greedy"), "attempt 1\nattempt 2\n");
    has(&client.ok("why evicted"), &["evicted from node-", "ephemeral", "10Mi", "filling"]);
}

#[test]
#[ignore = "needs a testbed"]
fn a_pod_waits_a_bounded_time_and_its_end_and_log_are_found_afterwards() {
    let Kube { client, space } = &Kube::new(&json!({"check_in": "500ms", "kubernetes": {"collect_within": "8s"}}));
    let jobs = [("plain", "true"), ("failing", "exit 4"), ("fruitful", "touch $TOWLINE_OUTPUT_DIR/model")];
    for (name, end) in jobs {
        client.submit(&format!("--name {name}"), &format!("seq 5; {GATE}; seq 6 9; {end}"));
    }
    for (name, _) in jobs {
        log_shows(client, name, "5\n");
    }
    slay(client.server("pid"));
    for (name, _) in jobs {
        open_gate(space, name, 0);
    }
    let phases = || space.kubectl("get pods -o jsonpath={.items[*].status.phase}");
    assert_eq!(
        until("the pods to give up", || Some(phases()).filter(|phases| !phases.contains("Running"))),
        "Failed Succeeded Succeeded"
    );

    let ends = jobs.map(|(name, _)| facts(&client.finished(name), "state reason exit_code"));
    assert_eq!(ends, ["succeeded null 0", "failed exit_code 4", "failed results_expired null"]);
    space.is_cleaned_up();
    assert_eq!(jobs.map(|(name, _)| client.ok(&format!("logs {name}"))), ["1\n2\n3\n4\n5\n6\n7\n8\n9\n"; 3]);
    has(&client.ok("why fruitful"), &["within 8s", "collect_within"]);
}

/// Two ranks lose a pod, and then fail once, all while the server is away. The third attempt finds the save of `last`.
fn pods_go_on_alone(
    Kube { client, space }: &Kube,
    start_server: impl Fn(),
    has_saved: impl Fn(u32) -> bool,
    last: u32,
) {
    client.write("code/note", "shipped\n");
    let script = format!(
        r#"state=$TOWLINE_CHECKPOINT_DIR/state-$TOWLINE_NODE_RANK; found=$(cat $state 2>/dev/null || :); echo $TOWLINE_ATTEMPT >$state
        echo "attempt $TOWLINE_ATTEMPT $(cat code/note) [$found] $(echo $KEY | rev)"
        case $TOWLINE_ATTEMPT.$TOWLINE_NODE_RANK in 2.0) {GATE}; exit 3;; 3.*) (ping -c0 $MASTER_ADDR 2>&1 || :) | grep -v bad >$TOWLINE_OUTPUT_DIR/met;; *) sleep 600;; esac"#
    );
    client.ok("secrets set --target box KEY=terces-gnol");
    client.submit("--name pair --nodes 2 --retries 1 --secret KEY", &script);
    until("both ranks to begin and save", || {
        (client.ok("logs pair").matches("attempt 1").count() == 2 && has_saved(1)).then_some(())
    });
    slay(client.server("pid"));
    space.kubectl(&format!("delete pod --wait=false {}", space.pod_name("pair", 1)));
    space.pod_says("pair", 1, "attempt 2 shipped");
    // A save from the last second before a rank's death may count as cut off.
    until("the save to become a generation", || has_saved(last).then_some(()));
    open_gate(space, "pair", 0);
    space.pod_says("pair", 1, "attempt 3 shipped");

    start_server();
    assert_eq!(facts(&client.finished("pair"), "state attempt"), "succeeded 3", "{}", client.ok("events pair"));
    let lines = format!(
        "attempt 1 shipped [] long-secret\nattempt 2 shipped [1] long-secret\nattempt 3 shipped [{last}] long-secret\n"
    );
    assert_eq!([0, 1].map(|rank| client.ok(&format!("logs --node {rank} pair"))), [lines.as_str(); 2]);
    has(&client.ok("events pair"), &["that uses no retry", "node 0 exited with code 3; retry 1 of 1"]);
    client.ok("outputs pair --to got");
    client.shell("test -s got/met && test -s got/node-1/met");
    space.is_cleaned_up();
}

#[test]
#[ignore = "needs a testbed"]
fn with_a_claim_pods_restart_without_the_server() {
    let mut kube = Kube::new(&json!({"check_in": "1s", "kubernetes": {"pvc": "state"}}));
    kube.client.shell("mkdir -m 777 ../volume; chmod 755 ..");
    kube.space.add_claim(&kube.client.path("../volume").canonicalize().unwrap());
    let has_saved = |attempt| {
        let generations = "../volume/towline/*/checkpoint.generations/[0-9a-f][0-9a-f]*/";
        let saves = kube.client.shell(&format!("for own in {generations}; do cat $own/state-? | xargs; done"));
        saves.contains(&format!("{attempt} {attempt}"))
    };
    pods_go_on_alone(&kube, || {}, has_saved, 2);
    assert_eq!(
        kube.client.shell("cd ../volume/towline/??????????; find . -type f ! -path '*.generations/*' | sort | xargs"),
        "./checkpoint/state-0 ./checkpoint/state-1"
    );
}

#[test]
#[ignore = "needs a testbed"]
fn a_new_pod_does_not_run_again_what_has_succeeded_on_its_claim() {
    let mut kube = Kube::new(&json!({"check_in": "500ms", "kubernetes": {"pvc": "state", "collect_within": "8s"}}));
    let Kube { client, space } = &mut kube;
    client.shell("mkdir -m 777 ../volume; chmod 755 ..");
    space.add_claim(&client.path("../volume").canonicalize().unwrap());
    let run =
        client.submit("--name once", &format!("echo ran; {GATE}; echo $TOWLINE_ATTEMPT >>$TOWLINE_OUTPUT_DIR/model"));
    log_shows(client, "once", "ran");
    slay(client.server("pid"));
    open_gate(space, "once", 0);
    let model = format!("towline/{run}/outputs-0/{run}");
    client.read(&format!("../volume/{model}/model"));
    until("its end to be recorded", || {
        client.shell(&format!("grep -ac exit ../volume/towline/{run}/logs-0/* || :")).ne("0").then_some(())
    });
    space.kubectl(&format!("delete pod {}", space.pod_name("once", 0)));
    until("the new pod to give up", || (space.pod("once", 0)["status"]["phase"] == "Succeeded").then_some(()));

    let status = client.finished("once");
    assert_eq!(
        [facts(&status, "state attempt"), client.read(&format!("../volume/{model}/model"))],
        ["succeeded 1", "1"]
    );
    has(&status["warnings"].to_string(), &[&model]);
}

#[test]
#[ignore = "needs a testbed"]
fn with_a_bucket_pods_restart_without_the_server() {
    let (moto, space) = (testbed("TESTBED_MOTO"), Namespace::new());
    // The bucket and the server are in the cluster's network, where pods reach the first and not the second.
    let inside = |client: &Sandbox, program: &str, arguments: &str| {
        let mut command = client.program(TESTBED);
        command
            .args(["exec", program])
            .args(arguments.split(' '))
            .envs(std::env::vars().filter(|(name, _)| name == "TESTBED_DIR" || name == "TMPDIR"));
        command
    };
    let (config, port) = (space.kubeconfig(), fastrand::u16(10_000..16_000));
    let kube = Kube::on(
        space,
        &config,
        &json!({"check_in": "1s", "checkpoint_every": "1s", "artifact_store": "s3://outputs/team", "image": "python:3.11"}),
    );
    let (client, url) = (&kube.client, format!("http://10.250.0.1:{port}"));
    let _store = Running::start(&mut inside(client, &moto, &format!("-H 10.250.0.1 -p {port}")));
    let curl = |arguments: String| inside(client, "curl", &format!("-sf {arguments}")).output().unwrap();
    until("the bucket", || curl(format!("-X PUT {url}/outputs")).status.success().then_some(()));
    client.ok(&format!("secrets set --target box AWS_ENDPOINT_URL={url} AWS_ALLOW_HTTP=true AWS_ACCESS_KEY_ID=testing AWS_SECRET_ACCESS_KEY=testing"));
    client.ok("server stop");
    let start_server = || assert!(inside(client, TOWLINE, "server start").output().unwrap().status.success());
    start_server();
    let listing = || String::from_utf8(curl(format!("{url}/outputs?list-type=2")).stdout).unwrap();
    let has_copy = |_| {
        let keys = listing();
        let staged = keys.split("<Key>").filter_map(|rest| rest.split_once("</Key>")).map(|(key, _)| key);
        let copies = staged.filter(|key| key.contains("/checkpoint-")).map(|key| {
            let copy = curl(format!("--aws-sigv4 aws:amz:us-east-1:s3 -u testing:testing {url}/outputs/{key}")).stdout;
            ["state-0", "state-1"].iter().all(|name| String::from_utf8_lossy(&copy).contains(name))
        });
        copies.eq([true; 2])
    };
    pods_go_on_alone(&kube, start_server, has_copy, 1);
    until("the staged files to go", || (!listing().contains("checkpoint-")).then_some(()));
}

#[test]
#[ignore = "needs a testbed"]
fn an_end_in_the_gap_of_a_watch_is_found_and_a_cut_stream_ends_nothing() {
    let (Kube { client, space }, proxy) = &behind_proxy(&json!({}), |_| {});
    client.submit("--name on", &format!("seq 20000; {GATE}; echo last; exit 6"));
    client.write("bare.json", json!({"image": "registry.test/lab/entry:1", "use_entrypoint": true, "start_in": "image", "run": [format!("echo first; {GATE}; echo last; exit 5")]}).to_string());
    client.ok("run -d bare.json");
    log_shows(client, "on", "20000");
    log_shows(client, "bare", "first");
    proxy.rules().refusals.push(("", 503));
    proxy.cut("");
    until("the run to be stale", || (client.status("on")["stale"] == true).then_some(()));
    open_gate(space, "on", 0);
    open_gate(space, "bare", 0);
    until("a pod to end", || (space.pod("bare", 0)["status"]["phase"] == "Failed").then_some(()));
    assert_eq!([client.state("on"), client.state("bare")], ["running"; 2]);

    proxy.rules().outdated_watches = 3;
    proxy.rules().refusals.clear();
    assert_eq!(["on", "bare"].map(|run| facts(&client.finished(run), "exit_code attempt")), ["6 1", "5 1"]);
    assert_eq!(
        [client.ok("logs on"), client.ok("logs bare")],
        [client.shell("seq 20000") + "\nlast\n", "first\nlast\n".into()]
    );
    // Only a watch that has come back from its 410 can see this one's pod.
    client.ok("run -- true");
    assert_eq!(proxy.rules().outdated_watches, 0);
}

#[test]
#[ignore = "needs a testbed"]
fn an_exec_plugin_is_run_again_when_its_token_stops_working_and_named_when_it_fails() {
    let plugin = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "cloud-login"}});
    let (Kube { client, .. }, proxy) = &behind_proxy(&plugin, |proxy| proxy.rules().token = Some("first".into()));
    has(&client.fails("targets test box", 1), &["exec plugin `cloud-login` cannot be run", "PATH"]);
    client.install("cloud-login", "echo 'your session has expired' >&2; exit 1");
    has(&client.fails("targets test box", 1), &["`cloud-login` failed: your session has expired"]);
    let give = |token: &str| {
        client.install(
            "cloud-login",
            &format!("echo '{}'", json!({"kind": "ExecCredential", "status": {"token": token}})),
        )
    };
    give("first");
    client.submit("--name on", &format!("echo first; {GATE}; echo last"));
    log_shows(client, "on", "first");

    proxy.rules().token = Some("second".into());
    proxy.cut("");
    why_says(client, "on", "does not accept the credentials from `cloud-login`");
    give("second");
    until("exec to get through", || (client.towline("exec on -- true").code == 0).then_some(()));
    client.towline("exec on -- touch /tmp/gate");
    assert_eq!(facts(&client.finished("on"), "state attempt"), "succeeded 1");
}

#[test]
#[ignore = "needs a testbed"]
fn waiting_runs_cost_no_requests_and_what_a_crash_leaves_is_deleted() {
    let (Kube { client, space }, proxy) = &behind_proxy(&json!({}), |_| {});
    client.submit("--name grid --gpus 9 --sweep N=1..12", "true");
    let all_wait = || {
        client
            .json("ps grid")
            .as_array()
            .unwrap()
            .iter()
            .all(|run| run["message"].as_str().is_some_and(|why| why.contains("Insufficient")))
    };
    until("every member to wait", || all_wait().then_some(()));
    client.ok("server stop");
    proxy.rules().requests.clear();
    client.ok("run --name probe -- true");
    until("every member to wait", || all_wait().then_some(()));
    let requests = proxy.rules().requests.clone();
    assert!(
        requests.iter().all(|line| !line.contains("grid"))
            && requests.iter().filter(|line| line.starts_with("POST")).count() < 5,
        "{requests:#?}"
    );
    assert_eq!(requests.iter().filter(|line| line.contains("watch=1")).count(), 3);

    proxy.rules().refusals.push(("DELETE", 503));
    client.ok("cancel grid");
    client.finished("grid");
    slay(client.server("pid"));
    assert!(space.items("jobs").len() >= 12);
    proxy.rules().refusals.clear();
    client.ok("server start");
    space.is_cleaned_up();
}

#[test]
#[ignore = "needs a testbed"]
fn a_cluster_without_volcano_or_a_role_without_exec_says_so() {
    let (Kube { client, space }, _proxy) =
        &behind_proxy(&json!({}), |proxy| proxy.rules().refusals.push(("volcano.sh", 404)));
    client.write("kubr.yaml", "experiment: {name: demo, namespace: default}\ntype: basic\ncontainer: {image: busybox, entrypoint: echo ran}\nresources: {}");
    has(&client.fails("run kubr.yaml", 125), &["has no Volcano", "--scheduler default"]);
    assert_eq!(client.ok("run kubr.yaml --scheduler default"), "ran\n");
    space.kubectl(r#"patch role towline --type json -p '[{"op": "remove", "path": "/rules/2"}]'"#);
    has(&client.fails("run -- true", 125), &["pods/exec", "forbidden"]);
    space.is_cleaned_up();
}

#[test]
#[ignore = "needs a testbed"]
fn a_checkpoint_on_a_claim_is_listed_fetched_and_resumed_there_and_elsewhere() {
    let mut kube = Kube::new(&json!({"kubernetes": {"pvc": "state"}}));
    let Kube { client, space } = &mut kube;
    client.shell("mkdir -m 777 ../volume; chmod 755 ..");
    space.add_claim(&client.path("../volume").canonicalize().unwrap());
    let step = "'cd $TOWLINE_CHECKPOINT_DIR; [ $TOWLINE_NODE_RANK = 1 ] || { echo $TOWLINE_RUN_NAME >>seen; cat seen | xargs; }'";
    client.ok(&format!("run --name a -- {step}"));
    has(&client.ok(&format!("run --name b --nodes 2 --resume-from a -- {step}")), &["a b\n"]);
    assert_eq!(client.json("checkpoints b").as_array().unwrap().len(), 2);
    assert_eq!(client.shell("$TOWLINE outputs b --checkpoints --to ../got; cat ../got/seen | xargs"), "a b");
    assert_eq!(client.ok(&format!("run --name c --target local --resume-from b -- {step}")), "a b c\n");
    assert!(!client.home().join(format!("checkpoints/{}/ledger.json", client.id("b"))).exists());
    until("the readers to go", || space.kubectl("get jobs -o name").is_empty().then_some(()));
}

#[test]
#[ignore = "needs a testbed"]
fn a_retry_in_the_same_pod_finds_its_shared_memory_empty() {
    let Kube { client, space: _space } = &Kube::new(&json!({}));
    assert_eq!(client.ok("run --retries 1 -- 'ls /dev/shm; touch /dev/shm/left; [ $TOWLINE_ATTEMPT = 2 ]'"), "");
}

//! What is particular to Slurm, on the real one.

use serde_json::json;

use crate::{
    cluster::{self, OwnCluster, job_of, log_shows, why_says},
    sandbox::{GATE, Sandbox, has, quote, testbed, until},
};

#[test]
#[ignore = "needs a testbed"]
fn every_option_reaches_the_script_and_slurm_takes_it() {
    let flags = "--partition gpu --account lab --qos normal --constraint nvlink --ntasks-per-node 2 --distribution block --mpi pmi2 \
                 --exclude node2 --sbatch-arg=--comment=kept --srun-arg '--unbuffered --export=ALL' --time-limit 30";
    let client = cluster::slurm("PLAIN", flags);
    client.write("towline.yaml", "name: all\nresources: {gpus: 'A100:2', cpus: 3, memory: 1.5GB}\npriority: low\nenv: {KEY: hidden-value}\nrun: |\n  scontrol show job $SLURM_JOB_ID\n  #SBATCH --nodes=9\n  echo $CUDA_VISIBLE_DEVICES\n");
    let script = client.ok("run --dry-run");
    let lines = [
        "--partition=gpu",
        "--account=lab",
        "--qos=normal",
        "--constraint=nvlink",
        "--exclude=node2",
        "--gres=gpu:a100:2",
        "--mem=1536M",
        "--cpus-per-task=2",
        "--distribution=block",
        "--time=00:30:00",
    ];
    has(&script, &lines.map(|line| format!("\n#SBATCH {line}\n")).each_ref().map(String::as_str));
    assert!(!script.contains("hidden-value") && !script.contains("\n#SBATCH --nodes=9"), "{script}");
    has(
        &client.ok("run --dry-run --gres-style gpus_per_node --reservation r --max-duration 12h"),
        &["--gpus-per-node=a100:2\n", "--reservation=r\n", "--time=12:00:00\n"],
    );
    assert_eq!(client.json("ps --all"), json!([]));

    let output = client.ok("run");
    has(
        &output,
        &[
            "JobName=lab-all.",
            "Comment=kept",
            "Nice=1000",
            "NumCPUs=4",
            "TimeLimit=00:30:00",
            "\n   NodeList=node1",
            "gpu:a100:2",
        ],
    );
    let status = client.status("all");
    assert_eq!(
        (&status["placement"][0]["node"], status["placement"][0]["gpus"].as_array().unwrap().len()),
        (&json!("node1"), 2)
    );
    has(&client.ok("run --gres-style gpus_per_node"), &["gpu:a100:2"]);
    // Where Slurm gives out no GPUs it names none, and they must not be hidden from the job.
    has(&client.ok("run --gres-style none --gpus 2 -- printenv CUDA_VISIBLE_DEVICES"), &["0,1"]);

    // The script that ran is the one that was shown, but for its id.
    let id = client.submit("--name same", GATE);
    let ran = client.shell(&format!("scontrol write batch_script {} -", job_of(&client, &id)));
    let shown = client.ok(&format!("run --dry-run --name same -- {}", quote(&format!("{GATE}\n"))));
    let untagged =
        |script: &str| script.trim().replace(script.split("=lab-same.").nth(1).unwrap().lines().next().unwrap(), "TAG");
    assert_eq!(untagged(&ran), untagged(&shown));
}

#[test]
#[ignore = "needs a testbed"]
fn what_the_cluster_cannot_give_is_refused_with_the_cure() {
    let client = cluster::slurm("PLAIN", "");
    for (flags, words) in [
        ("--partition gpus", "did you mean `gpu`?"),
        ("--gpus H100:1", "it has a100"),
        ("--partition cpu --gpus 1", "the partition `cpu` has 1 machine with 0 GPUs"),
        ("--partition gpu --nodes 3", "has 2 machines"),
        ("--nodelist node9", "no node `node9`"),
        ("--nodelist gpu:rack:1", "--group gpu:rack=HOSTS"),
        ("--account 'a b'", "one word"),
        ("--sbatch-arg=--output=x", "Towline sets `--output`"),
    ] {
        has(&client.fails(&format!("run {flags} -- true"), 125), &[words]);
    }
    has(
        &client.fails("run --name refused --retries 3 --constraint absent -- true", 125),
        &["sbatch says", "Invalid feature"],
    );
    assert_eq!(client.status("refused")["attempt"], 1);
    has(&client.fails("run --srun-arg=--no-such-option -- true", 125), &["could not start", "no-such-option"]);
    until("the files to go", || client.shell("ls $TOWLINE_HOME/nodes/*/jobs").is_empty().then_some(()));
}

#[test]
#[ignore = "needs a testbed"]
fn nodes_groups_and_slurms_reasons_are_shown() {
    let own = OwnCluster::start("groups:16830");
    let client = cluster::with_target(own.login_node(), "--type slurm --partition cpu --group gpu:pair=node[1-2]");
    let host = |flags: &str| client.ok(&format!("run {flags} -- hostname"));
    let mut both: Vec<String> = host("--nodelist gpu:pair:max_avail").lines().map(Into::into).collect();
    both.sort();
    assert_eq!(both, ["[0] node1", "[1] node2"]);
    until("the nodes to be idle", || (client.shell("squeue -h").is_empty()).then_some(()));

    let hog = client.submit("--name hog --nodelist gpu:pair:1 --gpus 4", GATE);
    client.reaches(&hog, "running");
    let node = client.json("nodes").as_array().unwrap().iter().find(|node| node["name"] == "node1").cloned().unwrap();
    assert_eq!(
        [&node["state"], &node["free_gpus"], &node["partitions"], &node["runs"]],
        [&json!("allocated"), &json!(0), &json!(["gpu"]), &json!([hog])]
    );
    assert_eq!(host("--nodelist gpu:pair:1"), "node2\n");
    has(&client.ok("targets show box"), &["gpu (default, at most 1d)", "4/4 a100"]);

    let waiting = client.submit("--partition gpu --nodelist node1 --gpus 1", "echo never");
    has(
        &why_says(&client, &waiting, "(Resources)"),
        &["waits for nodes, GPUs or memory", &format!("job {}", job_of(&client, &waiting))],
    );
    assert_eq!(client.state(&waiting), "queued");
    let is_gone = || until("an empty queue", || client.shell("squeue -h -t pending").is_empty().then_some(()));
    cluster::leaves_the_queue_and_comes_back(&client, &waiting, is_gone);
    let long = client.towline("run -d --name long --max-duration 2h -- true");
    has(&long.err(), &["its partition allows 1h"]);
    why_says(&client, "long", "more time than its partition allows");
    has(&client.ok("run --dry-run --max-duration 2h --retries 1 -- true"), &["--time=01:00:00"]);
    client.ok(&format!("cancel {waiting} long"));
    assert_eq!(client.finished(&waiting)["state"], "cancelled");
    assert_eq!(client.finished("long")["state"], "cancelled");
    assert_eq!(client.shell("squeue -h -t pending"), "");

    client.shell("scontrol update node=node2 state=drain reason=fan");
    until("the drain to show", || client.ok("nodes").contains("drained (fan)").then_some(()));
    has(&client.fails("run --nodelist gpu:pair:2 -- true", 125), &["1 of its 2 are in service"]);
    client.shell(&format!("scancel {}", job_of(&client, &hog)));
    assert_eq!(client.finished(&hog)["state"], "cancelled");
    has(&client.ok("why hog"), &["cancelled in Slurm"]);
}

#[test]
#[ignore = "needs a testbed"]
fn a_sweep_is_one_array_that_keeps_to_max_parallel() {
    let client = cluster::slurm("ACCOUNTED", "");
    let script = r#"mkdir "$HOME/busy"; sleep 0.3; rmdir "$HOME/busy"; echo $N $SLURM_ARRAY_TASK_ID; test $N.$TOWLINE_ATTEMPT != 2.1"#;
    let output =
        client.ok(&format!("run --name grid --sweep N=1..3 --max-parallel 1 --retries 1 -- {}", quote(script)));
    assert_eq!(output, "1 0\n2 1\n2\n3 2\n");
    let [first, third] = ["grid-1", "grid-3"].map(|run| job_of(&client, run));
    assert_eq!(first.strip_suffix("_0").unwrap(), third.strip_suffix("_2").unwrap());

    client.submit("--name many --sweep N=1..40 --max-parallel 1", GATE);
    let array = job_of(&client, "many-40").replace("_39", "");
    client.ok("cancel many");
    assert_eq!(client.finished("many")["counts"]["cancelled"], 40);
    until("the array to go", || client.shell(&format!("squeue -h -j {array} || :")).is_empty().then_some(()));
}

#[test]
#[ignore = "needs a testbed"]
fn modules_and_conda_work_in_setup_and_the_callers_variables_stay_behind() {
    let (client, conda) = (cluster::login_node("PLAIN"), testbed("TESTBED_CONDA"));
    let inside = [
        ("SLURM_JOB_ID", "7"),
        ("SLURM_CPU_BIND", "quiet,mask_cpu:0xFF00"),
        ("SLURM_MEM_PER_CPU", "999999"),
        ("SLURM_CPUS_PER_TASK", "64"),
        ("PRIVATE", "x"),
        ("SBATCH_PARTITION", "cpu"),
    ];
    let client = inside.into_iter().fold(client, |client, (name, value)| client.with(name, value));
    client.write("../modules/tool/1", "#%Module\nsetenv TOOL loaded\n");
    client.write("../.profile", "echo noise; module use ~/modules\n");
    client.write("../.conda/environments.txt", format!("{conda}\n"));
    client.write("../envs/train/conda-meta/history", "");
    let client = cluster::with_target(
        client,
        "--type slurm --partition gpu --env 'WHERE=$(hostname)-$SLURM_JOB_MASTER_NODE' --nodelist node2",
    );
    let report = "echo $TOOL $(basename $CONDA_PREFIX) $WHERE $SLURM_JOB_PARTITION [$PRIVATE$SLURM_CPUS_PER_TASK]; srun hostname";
    assert_eq!(
        client.ok(&format!("run --setup 'module load tool; conda activate ~/envs/train' -- {}", quote(report))),
        "loaded train node2-node2 gpu []\nnode2\n"
    );
}

#[test]
#[ignore = "needs a testbed"]
fn outputs_and_checkpoints_stay_on_the_cluster_until_they_are_fetched() {
    let client = cluster::slurm_by_ssh("PLAIN");
    let script = "head -c 3000000 /dev/zero >$TOWLINE_OUTPUT_DIR/model; ln -s /etc/passwd $TOWLINE_OUTPUT_DIR/link; echo 1 >$TOWLINE_CHECKPOINT_DIR/step; whoami";
    assert_eq!(client.ok(&format!("run --name kept -- {}", quote(script))), "tester\n");
    let status = client.status("kept");
    let [outputs, checkpoints] = ["output_dir", "checkpoint_dir"].map(|key| status[key].as_str().unwrap());
    has(&client.ok("status kept"), &[outputs, checkpoints]);
    client.shell(&format!("test -e {outputs}/model"));
    client.ok("outputs kept --to got");
    client.ok("outputs kept --checkpoints --to got");
    assert_eq!(
        client.shell("wc -c <got/model; cat got/step; readlink got/link; find $TOWLINE_HOME -name model"),
        "3000000\n1\n/etc/passwd"
    );
    client.ok("rm kept");
    client.shell(&format!("test ! -e {outputs} -a ! -e {checkpoints}"));
}

#[test]
#[ignore = "needs a testbed"]
fn a_port_on_a_compute_node_is_forwarded_and_its_door_stays_shut_to_others() {
    let client = cluster::slurm("PLAIN", "");
    let serve = "import socket\nserver = socket.create_server(('127.0.0.1', 0))\nprint('port', server.getsockname()[1], flush=True)\nwhile True:\n  with server.accept()[0] as peer: peer.send(peer.recv(99).upper())\n";
    client.write("serve.py", serve);
    let id = client.submit("", "python3 serve.py");
    log_shows(&client, &id, "\n");
    let forward = client
        .spawn(&format!("port-forward {id} 0:{}", client.ok(&format!("logs {id}")).trim().trim_start_matches("port ")));
    forward.stdout.shows("\n");
    let talk = |address: &str, words: &str| {
        client.shell(&format!(
            "exec 3<>/dev/tcp/{}; printf '{words}' >&3; cat <&3 || :",
            address.trim().trim_start_matches("http://").replace(':', "/")
        ))
    };
    assert_eq!(talk(&forward.stdout.text(), "hello"), "HELLO");
    let progress: serde_json::Value =
        serde_json::from_str(&client.shell(&format!("cat $TOWLINE_HOME/nodes/*/ranks/{id}.1.0"))).unwrap();
    let request = format!("guess\\n{}\\n", json!({"connect": {"key": "", "port": 1}}));
    assert_eq!(talk(progress["door"][0].as_str().unwrap(), &request).lines().skip(1).count(), 0);
    assert_eq!(client.shell(&format!("stat -c %a $TOWLINE_HOME/nodes/*/{{ranks/{id}.1.0,jobs/*/0/task}}")), "600\n600");
}

#[test]
#[ignore = "needs a testbed"]
fn an_mpi_job_spans_nodes_and_its_tasks_get_their_time_to_save() {
    let client = cluster::slurm("PLAIN", "--mpi pmi2");
    client.write("task.sh", "trap 'sleep 1; echo saved; exit' TERM\necho $PMI_RANK/$PMI_SIZE $(hostname) $READY\nwhile test -n \"$1\"; do sleep 0.1; done");
    let flags = "--runtime mpi --nodes 2 --workers 2 --setup 'export READY=yes'";
    let mut lines: Vec<String> =
        client.ok(&format!("run --name ranks {flags} -- sh task.sh")).lines().map(Into::into).collect();
    lines.sort();
    assert_eq!(lines, ["[0] 0/4 node1 yes", "[0] 1/4 node1 yes", "[0] 2/4 node2 yes", "[0] 3/4 node2 yes"]);
    assert_eq!(client.status("ranks")["placement"][1]["node"], "node2");
    client.ok(&format!("run -d --name held {flags} -- sh task.sh wait"));
    until("all tasks", || (client.ok("logs held").matches("yes").count() == 4).then_some(()));
    client.ok("cancel held");
    assert_eq!(client.finished("held")["state"], "cancelled");
    assert_eq!(client.ok("logs held").matches("saved").count(), 4);
    has(&client.fails("run --target local --runtime mpi --nodes 2 -- true", 125), &["has 1 machine"]);
}

#[test]
#[ignore = "needs a testbed"]
fn pyxis_imports_an_image_once_and_says_when_it_cannot() {
    let client = cluster::pyxis();
    client.write("../data/file", "there\n");
    client.write("towline.json", json!({"mounts": [{"path": "/data", "from": client.path("../data"), "read_only": true}], "run": "cat /data/file; touch /data/new || ls $HOME/.conda"}).to_string());
    client.write("../.conda/seen", "");
    let done = client.towline("run --cache-images");
    assert!(done.out() == "there\n" && done.code == 1, "{}", done.err());
    assert_eq!(client.ok("run --cache-images --container-mount-home"), "there\nseen\n");
    assert_eq!(client.read("../bin/imports").lines().count(), 1);
    client.ok("run --cache-images --set image_pull=always -- true");
    assert_eq!(client.read("../bin/imports").lines().count(), 2);
    for flags in ["--cache-images", ""] {
        has(
            &client.fails(&format!("run --name absent {flags} --image registry.test/lab/absent"), 125),
            &["registry.test#lab/absent"],
        );
        assert_eq!(client.status("absent")["reason"], "image_pull");
    }
}

#[test]
#[ignore = "needs a testbed"]
fn apptainer_runs_a_job_and_the_tasks_of_an_mpi_job() {
    let (client, rootfs) = (cluster::login_node("PLAIN"), testbed("TESTBED_ROOTFS"));
    // As root, Apptainer wants every capability, which a virtual machine or a CI runner may not have.
    client.install(
        "apptainer",
        &format!(
            "PATH={}:$PATH exec unshare --map-root-user --mount apptainer \"$@\"",
            testbed("TESTBED_APPTAINER_BIN")
        ),
    );
    let client = cluster::with_target(client, &format!("--type slurm --image {rootfs}"));
    let report = quote("test ! -e /etc/debian_version && echo $SLURM_PROCID >$TOWLINE_OUTPUT_DIR/rank-$SLURM_PROCID");
    client.ok(&format!("run --name plain --nodes 2 -- {report}"));
    has(&client.ok("outputs plain --list"), &["rank-0", "node-1/rank-1"]);
    client.ok(&format!("run --name mpi --nodes 2 --runtime mpi -- sh -c {report}"));
    has(&client.ok("outputs mpi --list"), &["rank-0", "rank-1"]);
}

#[test]
#[ignore = "needs a testbed"]
fn targets_test_runs_a_job_or_says_what_is_wrong() {
    let client = cluster::slurm("ACCOUNTED", "");
    let done = client.towline("targets test box");
    assert!(
        done.code == 0 && done.err().contains("a job ran on node") && done.out().contains("a100"),
        "{}",
        done.err()
    );
    assert_eq!(client.json("ps --all"), json!([]));
    for (change, words) in [
        ("--partition gpus", "no partition `gpus`; use gpu"),
        ("--partition gpu --mpi nonsense", "nonsense"),
        ("--unset slurm.mpi --reservation absent", "reservation"),
    ] {
        client.ok(&format!("targets update box {change}"));
        has(&client.fails("targets test box", 1), &[words]);
    }
}

#[test]
fn a_cluster_out_of_reach_says_why_and_still_shows_its_script() {
    let client = Sandbox::new();
    client.install("ssh", "echo 'ssh: connect to host login: No route to host' >&2; exit 255");
    has(
        &client.towline("targets create --name box --type slurm --host login --partition gpu").err(),
        &["No route to host"],
    );
    has(&client.fails("targets test box", 1), &["No route to host", "`ssh login true`"]);
    has(
        &client.ok("run --dry-run --target box --gpus H100:8 --nodes 4 -- true"),
        &["#SBATCH --gres=gpu:h100:8\n", "#SBATCH --nodes=4\n"],
    );
    let id = client.submit("--target box", "true");
    why_says(&client, &id, "No route to host");
    assert_eq!(client.ok("run --target box,local -- echo here"), "here\n");

    client.ok("targets create --name near --type lsf");
    has(&client.fails("targets test near", 1), &["bqueues is not on the PATH", "--host"]);
    has(
        &client.fails("targets create --name other --type ssh --host a --qos b", 1),
        &["`--qos` is not for a target of type ssh"],
    );
}

#[test]
#[ignore = "needs a testbed"]
fn a_run_goes_to_the_cluster_only_when_the_target_before_it_is_full() {
    let client = cluster::slurm("PLAIN", "");
    let first = client.submit("--target local,box --gpus 4", GATE);
    client.ok("run --name second --target local,box --gpus 1 -- true");
    assert_eq!([&client.status(&first)["target"], &client.status("second")["target"]], ["local", "box"]);
}

//! The runner: exit codes, process trees, signals and limits.

use serde_json::json;

use crate::sandbox::{GATE, Sandbox, has, is_alive, slay};

#[test]
fn run_and_wait_exit_with_the_jobs_code() {
    let sandbox = Sandbox::new();
    sandbox.fails("run --name seven -- sh -c 'exit 7'", 7);
    sandbox.fails("run --name killed -- sh -c 'kill -9 $$'", 137);
    sandbox.fails("run -- no-such-program", 127);
    sandbox.ok("run --name fine -- true");
    sandbox.fails("wait fine seven killed", 7);
    let (seven, killed) = (sandbox.status("seven"), sandbox.status("killed"));
    assert_eq!(
        [&seven["state"], &seven["reason"], &seven["exit_code"]],
        [&json!("failed"), &json!("exit_code"), &json!(7)]
    );
    assert_eq!([&killed["reason"], &killed["signal"]], ["signal", "SIGKILL"]);
    has(&sandbox.fails("wait nothing", 125), &["no run `nothing`"]);
    sandbox.fails("status nothing", 1);
    sandbox.fails("run --gpus many -- true", 2);
}

#[test]
fn cancel_ends_the_whole_tree_before_its_gpus_are_given_away() {
    let sandbox = Sandbox::new();
    let bystander = sandbox.submit("", GATE);
    let tree = r#"
        setsid sh -c 'echo $$ >detached; exec sleep 600' &
        (sh -c 'trap "" TERM; echo $$ >stubborn; while :; do sleep 0.05; done' &)
        sleep 600"#;
    let first = sandbox.submit("--gpus 4 --cpus 1 --grace 1s", tree);
    let pids = format!("{} {}", sandbox.read("detached"), sandbox.read("stubborn"));
    let next = sandbox.submit("--gpus 1", &format!("for pid in {pids}; do test ! -e /proc/$pid; done"));
    sandbox.ok(&format!("cancel {first}"));
    assert_eq!(sandbox.finished(&next)["state"], "succeeded");
    assert_eq!([sandbox.state(&first), sandbox.state(&bystander)], ["cancelled", "running"]);
}

#[test]
fn what_a_finished_job_leaves_behind_is_ended() {
    let sandbox = Sandbox::new();
    sandbox.ok("run -- 'setsid sleep 600 & echo $! >left'");
    assert!(!is_alive(sandbox.read("left")));
}

#[test]
fn sigterm_passes_through_shells_and_the_handler_gets_its_time() {
    let sandbox = Sandbox::new();
    let handler =
        format!("trap 'echo in >handling; {GATE}; echo saved; exit 0' TERM; echo up >up; while :; do sleep 0.05; done");
    sandbox.write("trainer.sh", handler);
    let run = sandbox.submit("--grace 10m", "sh -c 'sh trainer.sh | tee copy; echo outer'; echo never");
    sandbox.read("up");
    sandbox.ok(&format!("cancel {run}"));
    sandbox.read("handling");
    assert_eq!(sandbox.state(&run), "stopping");
    sandbox.write("gate", "");
    assert_eq!(sandbox.finished(&run)["state"], "cancelled");
    assert_eq!(sandbox.ok(&format!("logs {run}")), "saved\n");
}

#[test]
fn cancel_now_skips_the_grace_period() {
    let sandbox = Sandbox::new();
    let run = sandbox.submit("--grace 1h", &format!("trap '' TERM; echo up >up; {GATE}"));
    sandbox.read("up");
    sandbox.ok(&format!("cancel --now {run}"));
    assert_eq!(sandbox.finished(&run)["exit_code"], 137);
}

#[test]
fn limits_end_a_job_even_if_it_then_exits_with_zero() {
    let sandbox = Sandbox::new();
    sandbox.fails(
        r#"run --name long --max-duration 1s -- 'trap "exit 0" TERM; while :; do echo; sleep 0.05 || :; done'"#,
        124,
    );
    sandbox.fails("run --name quiet --idle-timeout 300ms -- sleep 600", 143);
    assert_eq!(sandbox.status("long")["reason"], "max_duration");
    assert_eq!(sandbox.status("quiet")["reason"], "idle_timeout");
}

#[test]
fn memory_cpus_and_disk_are_enforced_when_asked_for() {
    let sandbox = Sandbox::new();
    sandbox.fails("run --name greedy --memory 30Mi -- '(head -c 200M /dev/zero; sleep 600) | tail'", 137);
    assert_eq!(sandbox.status("greedy")["reason"], "out_of_memory");
    assert_eq!(sandbox.ok("run --cpus 1 -- nproc"), "1\n");
    has(&sandbox.fails("run --disk 900Ti -- true", 125), &["of disk"]);
}

#[test]
fn retries_keep_the_checkpoint_folder_and_rm_deletes_it() {
    let sandbox = Sandbox::new();
    let run = sandbox.submit(
        "--retries 1",
        r#"cd "$TOWLINE_CHECKPOINT_DIR"; echo $TOWLINE_ATTEMPT >>seen; cat seen; test $TOWLINE_ATTEMPT = 3"#,
    );
    assert_eq!(sandbox.finished(&run)["attempt"], 2);
    sandbox.ok(&format!("retry {run}"));
    let status = sandbox.finished(&run);
    assert_eq!([&status["state"], &status["attempt"]], [&json!("succeeded"), &json!(3)]);
    assert_eq!(sandbox.ok(&format!("logs {run}")), "1\n1\n2\n1\n2\n3\n");
    has(&sandbox.ok(&format!("events {run}")), &["retry 1 of 1", "queued again"]);
    has(&sandbox.fails(&format!("retry {run}"), 1), &["nothing to retry"]);

    has(&sandbox.fails(&format!("rm {}", &run[..3]), 1), &["give more of the id"]);
    let live = sandbox.submit("", GATE);
    has(&sandbox.fails(&format!("rm {live} {run}"), 1), &["cancel it first", "removed"]);
    assert!(!std::path::Path::new(status["checkpoint_dir"].as_str().unwrap()).exists());
    assert_eq!(std::fs::read_dir(sandbox.home().join("logs")).unwrap().count(), 0);
    sandbox.fails(&format!("status {run}"), 1);
}

#[test]
fn setup_exports_reach_every_step_and_a_failure_names_its_step() {
    let sandbox = Sandbox::new();
    sandbox.write("towline.yaml", "setup: export MODEL='a b'; cd /\nsteps:\n  one: echo $MODEL >file; export X=1\n  two: cat file; echo X=$X; exit 4\n  three: echo never\n");
    let done = sandbox.towline("run");
    assert_eq!((done.code, done.out().as_str()), (4, "a b\nX=\n"));
    assert_eq!(sandbox.status("work")["message"], "step two exited with code 4");
    assert_eq!(sandbox.towline("run --name bad --setup 'false; true' -- echo never").out(), "");
    assert_eq!(sandbox.status("bad")["reason"], "setup_failed");
}

#[test]
fn a_killed_runner_has_its_tree_ended_by_the_agent() {
    let sandbox = Sandbox::new();
    let run = sandbox.submit("", "echo before; setsid sleep 600 & echo $! >child; echo $PPID >runner; wait");
    let child = sandbox.read("child");
    crate::sandbox::until("the output", || (sandbox.ok(&format!("logs {run}")) == "before\n").then_some(()));
    slay(sandbox.read("runner").parse().unwrap());
    assert_eq!(sandbox.finished(&run)["reason"], "node_lost");
    assert!(!is_alive(child));
    assert_eq!(sandbox.ok(&format!("logs {run}")), "before\n");
}

#[test]
fn a_job_is_scheduled_like_any_other_process() {
    let user = Sandbox::new();
    user.write("turns", "nice; chrt -p $$ | cut -d: -f2; grep -s slice /proc/self/sched; true");
    assert_eq!(user.ok("run -- sh turns").trim(), user.shell("sh turns").trim());
}

#[test]
fn a_job_sees_its_callers_variables_and_its_own_place() {
    let sandbox = Sandbox::new().with("MASTER_PORT", "29500");
    sandbox.ok("server start");
    let sandbox = sandbox.with("ONLY_NOW", "a-private-value");
    let env = sandbox.ok("run --name seen --gpus 2 -- env");
    let id = format!("TOWLINE_RUN_ID={}\n", sandbox.status("seen")["id"].as_str().unwrap());
    has(
        &env,
        &[&id, "TOWLINE_RUN_NAME=seen\n", "TOWLINE_ATTEMPT=1\n", "TOWLINE_NODE_RANK=0\n", "TOWLINE_NUM_NODES=1\n"],
    );
    has(
        &env,
        &["TOWLINE_GPUS_PER_NODE=2\n", "MASTER_ADDR=127.0.0.1\n", "PET_NPROC_PER_NODE=2\n", "PYTHONUNBUFFERED=1\n"],
    );
    has(&env, &["ONLY_NOW=a-private-value\n", "\nMASTER_PORT=2", "TOWLINE_OUTPUT_DIR=/"]);
    assert!(!env.contains("PORT=29500"));
    assert_eq!(sandbox.ok("run -e PYTHONUNBUFFERED=0 -- printenv PYTHONUNBUFFERED"), "0\n");
    assert_eq!(sandbox.shell("cat $TOWLINE_HOME/towline.db* | grep -c a-private-value || :"), "0");
}

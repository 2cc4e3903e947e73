//! Targets and their nodes: choosing, draining, losing contact, and getting into a job.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
};

use nix::sys::signal::Signal;

use crate::{
    sandbox::{GATE, Sandbox, has, is_alive, testbed, until},
    team::Team,
    terminal::at_terminal,
};

#[test]
fn a_run_takes_the_first_target_with_room_or_whichever_frees_first() {
    let mut team = Team::with_machines(1, "");
    team.laptop.ok("targets create --name spare --kind dedicated");
    team.join("spare", Sandbox::new());
    let laptop = &team.laptop;
    let runs = [(); 3].map(|()| laptop.submit("--target box,spare --gpus 4", GATE));
    laptop.reaches(&runs[1], "running");
    assert_eq!(
        [&laptop.status(&runs[0])["target"], &laptop.status(&runs[1])["target"], &laptop.status(&runs[2])["state"]],
        ["box", "spare", "queued"]
    );
    laptop.ok(&format!("cancel {}", runs[1]));
    laptop.reaches(&runs[2], "running");
    assert_eq!(laptop.status(&runs[2])["target"], "spare");
    has(&laptop.fails("targets delete spare", 1), &["--force"]);
}

#[test]
fn a_target_is_named_by_id_name_or_prefix() {
    let team = Team::new("");
    // With more targets than first letters, two ids begin alike.
    let mut ids: Vec<String> = (0..23)
        .map(|n| team.laptop.json(&format!("targets create --name t-{n}"))["id"].as_str().unwrap().into())
        .collect();
    for reference in [&*ids[0], &ids[0][..7], "T-0"] {
        assert_eq!(team.laptop.json(&format!("targets show {reference}"))["name"], "t-0");
    }
    ids.sort();
    let alike = ids.windows(2).find(|pair| pair[0][..1] == pair[1][..1]).unwrap();
    has(&team.laptop.fails(&format!("run --target {} -- true", &alike[0][..1]), 125), &[&alike[0], &alike[1]]);
    has(&team.laptop.fails("targets create --name t-0", 1), &["already"]);
    has(&team.laptop.fails("targets update t-0 --lease 1s", 1), &["would end healthy jobs"]);

    let waiting = team.laptop.submit("--target t-0", "true");
    has(&team.laptop.ok(&format!("why {waiting}")), &["No machine has joined"]);
    team.laptop.ok("targets delete t-0 --force");
    assert_eq!(team.laptop.state(&waiting), "cancelled");
}

#[test]
fn a_gang_waits_for_all_its_nodes_and_a_drained_node_takes_nothing() {
    let team = Team::with_machines(2, "--isolation on --env 'WHERE=$HOME/x' --env 'PLAIN=a b' --env OWN=target");
    let laptop = &team.laptop;
    laptop.ok("nodes drain m1");
    let holder = laptop.submit("--gpus 1", GATE);
    let gang = laptop.submit("--nodes 2 --gpus 4 -e OWN=job", "echo $WHERE $PLAIN $OWN $CUDA_VISIBLE_DEVICES");
    laptop.reaches(&holder, "running");
    assert_eq!(team.machine_of(&holder).name, "m2");
    has(&laptop.ok(&format!("why {gang}")), &["m1 is drained"]);
    team.kill_and_restart_server();
    team.node_is("m1", "drained");
    team.node_is("m2", "online");
    laptop.ok("nodes resume m1");
    assert_eq!((laptop.state(&gang).as_str(), &team.node("m1")["free_gpus"]), ("queued", &4.into()));
    laptop.ok(&format!("cancel {holder}"));
    laptop.ok(&format!("wait {gang}"));
    has(
        &laptop.ok(&format!("logs {gang}")),
        &[&format!("{}/home/agent/users/admin/home/x a b job 0,1,2,3\n", team.machines[1].place.env["HOME"])],
    );
}

/// Notes its attempt in the checkpoint, prints all that are noted there with its process id, and waits.
fn saver() -> String {
    format!(
        "echo $TOWLINE_ATTEMPT >>$TOWLINE_CHECKPOINT_DIR/seen; echo $(cat $TOWLINE_CHECKPOINT_DIR/seen) pid $$; {GATE}; echo end"
    )
}

/// The same, but it fails if the attempt before it is still alive.
fn lone_saver() -> String {
    format!("cd $TOWLINE_CHECKPOINT_DIR; test ! -e pid || test ! -e /proc/$(cat pid); echo $$ >pid; {}", saver())
}

fn pid_after(team: &Team, run: &str, attempts: &str) -> String {
    until("the job's line", || {
        Some(
            team.laptop
                .ok(&format!("logs {run}"))
                .split_once(&format!("{attempts} pid "))?
                .1
                .split_once('\n')?
                .0
                .into(),
        )
    })
}

fn copy_arrives(team: &Team, run: &str) {
    until("a copy of the checkpoint", || {
        team.server.home().join(format!("checkpoints/{run}/ledger.json")).exists().then_some(())
    });
}

#[test]
fn out_of_contact_is_not_lost() {
    let team = Team::with_machines(2, "--check-in 500ms");
    let run = team.laptop.submit("--retries 3 --gpus 4", &saver());
    let pid = pid_after(&team, &run, "1");
    let machine = team.machine_of(&run);
    machine.signal(Signal::SIGSTOP);
    team.node_is(&machine.name, "offline");
    has(&team.laptop.ok(&format!("why {run}")), &["out of contact", "retry --force"]);
    team.laptop.fails(&format!("retry {run}"), 1);
    let status = team.laptop.status(&run);
    std::fs::write(format!("{}/gate", status["placement"][0]["workdir"].as_str().unwrap()), "").unwrap();
    until("the job to end alone", || (!is_alive(&pid)).then_some(()));
    assert!(team.laptop.state(&run) == "running" && status["out_of_contact"][0] == machine.name);
    machine.signal(Signal::SIGCONT);
    team.laptop.ok(&format!("wait {run}"));
    assert_eq!(team.laptop.ok(&format!("logs {run}")), format!("1 pid {pid}\nend\n"));
}

#[test]
fn a_gang_that_fails_of_a_silent_node_is_offered_a_forced_retry_unless_it_is_cancelled() {
    let team = Team::with_machines(2, "--check-in 500ms");
    let user = &team.laptop;
    let run = user.submit("--nodes 2 --gpus 4", &format!("echo up; {GATE}; exit 1"));
    until("both ranks", || (user.ok(&format!("logs {run}")).matches("up").count() == 2).then_some(()));
    let ranks = user.status(&run)["placement"].clone();
    let lost = team.machines.iter().find(|machine| ranks[1]["node"] == machine.name).unwrap();
    lost.signal(Signal::SIGSTOP);
    team.node_is(&lost.name, "offline");
    std::fs::write(format!("{}/gate", ranks[0]["workdir"].as_str().unwrap()), "").unwrap();
    until("the first rank to fail", || (user.state(&run) == "stopping").then_some(()));

    has(&user.fails(&format!("retry {run}"), 1), &[&format!("towline why {run}")]);
    has(&user.ok(&format!("why {run}")), &[&format!("towline retry --force {run}")]);
    user.ok(&format!("cancel {run}"));
    has(&user.ok(&format!("why {run}")), &[&format!("towline cancel --force {run}")]);
}

#[test]
fn a_forced_retry_gets_the_last_copy_and_the_old_job_is_killed_when_its_node_is_back() {
    let team = Team::with_machines(2, "--check-in 500ms --checkpoint-every 100ms");
    let run = team.laptop.submit("--gpus 4", &saver());
    let old = pid_after(&team, &run, "1");
    copy_arrives(&team, &run);
    let machine = team.machine_of(&run);
    machine.signal(Signal::SIGSTOP);
    team.node_is(&machine.name, "offline");
    team.laptop.ok(&format!("retry --force {run}"));
    let new = pid_after(&team, &run, "1 2");
    let next = team.laptop.submit("--gpus 4", &format!("test ! -e /proc/{old}"));
    machine.signal(Signal::SIGCONT);
    team.laptop.ok(&format!("wait {next}"));
    assert!(is_alive(new) && team.laptop.state(&run) == "running");
}

#[test]
fn with_a_lease_the_job_is_dead_before_it_starts_elsewhere() {
    let team = Team::with_machines(2, "--check-in 1s --lease 5s --checkpoint-every 100ms");
    let run = team.laptop.submit("--retries 1", &lone_saver());
    pid_after(&team, &run, "1");
    copy_arrives(&team, &run);
    team.machine_of(&run).signal(Signal::SIGSTOP);
    pid_after(&team, &run, "1 2");
    has(&team.laptop.ok(&format!("events {run}")), &["longer than the target's lease"]);
}

#[test]
fn a_node_that_is_removed_by_force_kills_its_job_before_the_retry() {
    let team = Team::with_machines(2, "");
    let run = team.laptop.submit("--retries 1", &lone_saver());
    pid_after(&team, &run, "1");
    copy_arrives(&team, &run);
    let node = &team.machine_of(&run).name;
    has(&team.laptop.fails(&format!("nodes revoke {node}"), 1), &["--force"]);
    team.laptop.ok(&format!("nodes revoke --force {node}"));
    pid_after(&team, &run, "1 2");
    has(&team.laptop.ok(&format!("events {run}")), &["its node was removed"]);
}

#[test]
fn a_checkpoint_follows_its_run_to_another_machine() {
    let team = Team::with_machines(2, "");
    let run = team.laptop.submit(
        "",
        &format!(
            "trap 'echo last >>$TOWLINE_CHECKPOINT_DIR/seen; exit 1' TERM; {}",
            saver().replace("0.02;", "0.02 || :;")
        ),
    );
    pid_after(&team, &run, "1");
    let first = team.machine_of(&run);
    team.laptop.ok(&format!("nodes drain {}", first.name));
    team.laptop.ok(&format!("cancel {run}"));
    team.laptop.finished(&run);
    team.laptop.ok(&format!("retry {run}"));
    pid_after(&team, &run, "1 last 2");
    assert_ne!(team.machine_of(&run).name, first.name);
    team.laptop.ok(&format!("cancel {run}"));
    team.laptop.finished(&run);
    team.laptop.ok(&format!("rm {run}"));
    for place in [&team.server, &team.machines[0].place, &team.machines[1].place] {
        assert_eq!(place.shell("find $TOWLINE_HOME -name seen"), "");
    }
}

#[test]
fn an_agent_that_is_stopped_hands_over_the_checkpoint_and_adopts_its_job_later() {
    let mut team = Team::with_machines(1, "--checkpoint-every 0");
    let run = team.laptop.submit("", &saver());
    let pid = pid_after(&team, &run, "1");
    team.machines[0].signal(Signal::SIGTERM);
    assert_eq!(team.machines[0].agent.take().unwrap().code(), 0);
    copy_arrives(&team, &run);
    assert!(is_alive(&pid));
    team.machines[0].start("");
    team.node_is("m1", "online");
    team.laptop.towline(&format!("exec {run} -- touch gate"));
    team.laptop.ok(&format!("wait {run}"));
}

#[test]
fn exec_has_a_terminal_and_ends_with_its_client() {
    let team = Team::with_machines(1, "");
    let run = team.laptop.submit("--name shell", "echo up; sleep 600");
    team.laptop.spawn(&format!("logs -f {run}")).stdout.shows("up");
    let (mut shell, mut keyboard) = at_terminal(&team.laptop, "exec shell");
    keyboard.write_all(b"test -t 0 && echo in-$TOWLINE_RUN_NAME; sh -c 'echo now-$((1+1)); sleep 600'\n").unwrap();
    shell.stdout.shows("in-shell");
    shell.stdout.shows("now-2");
    keyboard.write_all(b"\x03").unwrap();
    shell.stdout.shows("^C");
    until("the shell to exit", || keyboard.write_all(b"exit 9\n").ok().and(shell.child.try_wait().unwrap()));
    assert_eq!(shell.code(), 9);

    let client = team.laptop.spawn("exec shell -- sh -c 'echo $$ is; exec sleep 600'");
    client.stdout.shows(" is");
    let pid = client.stdout.text().split(' ').next().unwrap().to_owned();
    drop(client);
    until("the command to end", || (!is_alive(&pid)).then_some(()));
}

#[test]
fn a_forwarded_port_carries_both_directions_to_their_ends() {
    let (team, service) = (Team::with_machines(1, ""), TcpListener::bind("127.0.0.1:0").unwrap());
    let run = team.laptop.submit("", GATE);
    team.laptop.reaches(&run, "running");
    let mut forwarder = team.laptop.spawn(&format!("port-forward {run} 0:{}", service.local_addr().unwrap().port()));
    forwarder.stdout.shows("\n");
    let connect = || TcpStream::connect(forwarder.stdout.text().trim()).unwrap();
    let echo = std::thread::spawn(move || {
        let (mut socket, mut all) = (service.accept().unwrap().0, Vec::new());
        socket.read_to_end(&mut all).unwrap();
        socket.write_all(&all).unwrap();
    });
    let (mut socket, sent, mut back) = (connect(), vec![7; 3_000_000], Vec::new());
    socket.write_all(&sent).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    socket.read_to_end(&mut back).unwrap();
    assert!(back == sent);
    echo.join().unwrap();
    let _refused = connect();
    forwarder.stderr.shows("nothing answers on port");
    team.laptop.ok(&format!("cancel {run}"));
    assert_eq!(forwarder.code(), 0);
}

#[test]
#[ignore = "needs a testbed"]
fn an_ssh_host_that_cannot_be_used_says_why() {
    let config = testbed("TESTBED_SSH_CONFIG");
    let sandbox = Sandbox::new();
    let create = |name: &str, flags: &str| {
        sandbox.towline(&format!("targets create --name {name} --type ssh --ssh-config {config} {flags}")).err()
    };
    has(
        &create("locked", "--host nobody@host1"),
        &["0 of 1 host online", "Permission denied", "ssh nobody@host1 true"],
    );
    has(&create("cramped", "--host host1 --folder /proc/towline"), &["/proc/towline", "--folder"]);
    sandbox.fails("targets test locked", 1);
    has(&sandbox.fails("targets create --name odd --type ssh --host=-oProxyCommand=x", 1), &["is not a host"]);
}

#[test]
#[ignore = "needs a testbed"]
fn an_arm_host_runs_retries_and_resumes_with_its_own_program() {
    let arm = crate::sandbox::testbed("TESTBED_ARM");
    let sandbox = Sandbox::new().with("TESTBED_ARM", &arm);
    sandbox.install("uname", "echo Linux aarch64");
    sandbox.install("ssh", concat!("exec ", env!("CARGO_MANIFEST_DIR"), "/tests/stand-ins/arm-host.sh \"$@\""));
    sandbox.shell(&format!("mkdir -p $TOWLINE_HOME; cp {arm}/programs/towline-node-aarch64 $TOWLINE_HOME"));
    sandbox.ok("targets create --name grace --type ssh --host board");
    sandbox.write(
        "fit.sh",
        r#"if cat "$TOWLINE_CHECKPOINT_DIR/step"; then readlink /proc/$PPID/exe >runner.txt
           else echo half >"$TOWLINE_CHECKPOINT_DIR/step"; exit 3; fi"#,
    );
    has(&sandbox.ok("run --target grace --name fit --retries 1 --output runner.txt -- sh fit.sh"), &["half\n"]);
    sandbox.ok("outputs fit --to back");
    has(&sandbox.read("back/runner.txt"), &["qemu-aarch64"]);

    let waiting = sandbox.submit("--target grace", "setsid sleep 1000 & echo $!; wait");
    let stray = until("its line", || sandbox.ok(&format!("logs {waiting}")).trim().parse::<i32>().ok());
    sandbox.ok(&format!("cancel {waiting}"));
    assert_eq!(sandbox.finished(&waiting)["state"], "cancelled");
    assert!(!crate::sandbox::is_alive(stray));
}

#[test]
fn a_host_of_another_architecture_is_told_what_it_needs() {
    let sandbox = Sandbox::new();
    sandbox.install("uname", "echo Linux riscv64");
    sandbox.install("ssh", r#"for last; do test "$last" != -G || exit 0; done; exec sh -c "$last""#);
    let said = sandbox.towline("targets create --name other --type ssh --host board").err();
    has(&said, &["it is riscv64", "towline node-program", "home/towline-node-riscv64"]);
    sandbox.shell("$TOWLINE node-program >$TOWLINE_HOME/towline-node-riscv64");
    sandbox.ok("targets test other");
    assert_eq!(sandbox.ok("run --target other -- echo hi"), "hi\n");
}

//! Signals to `run`, and what differs at a terminal.

use std::{fs::File, io::Write};

use nix::{pty::openpty, sys::signal::Signal};

use crate::sandbox::{GATE, Running, Sandbox, TOWLINE, Transcript, has};

/// The command on a terminal of its own, and that terminal's keyboard.
pub fn at_terminal(sandbox: &Sandbox, arguments: &str) -> (Running, File) {
    let terminal = openpty(None, None).unwrap();
    let end = || terminal.slave.try_clone().unwrap();
    let child =
        sandbox.command(arguments).env("TERM", "xterm").stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
    let keyboard = File::from(terminal.master);
    let screen = Transcript::of(keyboard.try_clone().unwrap());
    (Running { child, stdout: screen.clone(), stderr: screen }, keyboard)
}

#[test]
fn without_a_terminal_signals_cancel_and_a_hangup_detaches() {
    let sandbox = Sandbox::new();
    for (signal, code, state) in
        [(Signal::SIGINT, 143, "cancelled"), (Signal::SIGTERM, 143, "cancelled"), (Signal::SIGHUP, -1, "running")]
    {
        // Tests that were started by `nohup` would hand an ignored SIGHUP on.
        let arguments = ["--default-signal", TOWLINE, "run", "--name", "held", "--", "echo up; sleep 600"];
        let mut follower = Running::start(sandbox.program("env").args(arguments));
        follower.stdout.shows("up");
        follower.signal(signal);
        assert_eq!((follower.code(), sandbox.state("held").as_str()), (code, state));
    }
}

#[test]
fn ctrl_c_at_a_terminal_asks() {
    let sandbox = Sandbox::new();
    for (answer, code, state) in [("d\n", 0, "running"), ("s\n", 143, "cancelled")] {
        let (mut follower, mut keyboard) = at_terminal(&sandbox, "run --name held -- 'echo ready-now; sleep 600'");
        follower.stdout.shows("ready-now");
        follower.signal(Signal::SIGINT);
        follower.stdout.shows("or detach");
        keyboard.write_all(answer.as_bytes()).unwrap();
        assert_eq!((follower.code(), sandbox.state("held").as_str()), (code, state));
    }
}

#[test]
fn colour_and_bars_are_for_terminals_only() {
    let sandbox = Sandbox::new();
    sandbox.submit("--sweep N=1..3", GATE);
    assert!(!sandbox.ok("ps").contains(['\x1b', '░']));
    let screen = |sandbox: &Sandbox| {
        let (command, _keyboard) = at_terminal(sandbox, "ps");
        command.stdout.shows("0/3 done");
        command.stdout.text()
    };
    let coloured = screen(&sandbox);
    assert!(coloured.contains('\x1b') && coloured.contains('░'));
    assert!(!screen(&sandbox.with("NO_COLOR", "1")).contains('\x1b'));
}

#[test]
fn breakpoint_works_after_a_wait_for_room_and_exec_waits_too() {
    let sandbox = Sandbox::new();
    sandbox.submit("--gpus 4", GATE);
    sandbox.write("a.py", "import os\nloss = 6 * 7\nbreakpoint()\nprint('cards', os.environ['CUDA_VISIBLE_DEVICES'])");
    let (mut run, mut keyboard) = at_terminal(&sandbox, "run -it --gpus 1 -- python3 a.py");
    run.stdout.shows("submitted");
    let mut beside = sandbox.spawn("exec a -- printenv TOWLINE_RUN_NAME");
    beside.stderr.shows("waiting until");
    sandbox.write("gate", "");
    run.stdout.shows("(Pdb)");
    assert_eq!((beside.code(), beside.stdout.whole()), (0, b"a\n".into()));
    keyboard.write_all(b"p loss\nc\n").unwrap();
    run.stdout.shows("42");
    run.stdout.shows("cards 0");
    assert_eq!((run.code(), sandbox.state("a").as_str()), (0, "succeeded"));
}

#[test]
fn a_shell_takes_ctrl_c_goes_to_its_newest_client_and_ends_when_left_or_cancelled() {
    let sandbox = Sandbox::new();
    let (mut first, mut keyboard) = at_terminal(&sandbox, "shell --grace 1h");
    keyboard.write_all(b"python3 -c 'import time; print(6 * 7, flush=True); time.sleep(600)'\n").unwrap();
    first.stdout.shows("42");
    keyboard.write_all(b"\x03").unwrap();
    first.stdout.shows("KeyboardInterrupt");
    let (mut second, _keyboard) = at_terminal(&sandbox, "attach shell");
    assert_eq!((first.code(), sandbox.state("shell").as_str()), (0, "running"));
    sandbox.ok("cancel shell");
    assert_eq!((second.code(), &sandbox.finished("shell")["state"]), (129, &"cancelled".into()));

    let (left, mut keyboard) = at_terminal(&sandbox, "shell --name left -e TOWLINE_DETACHED_FOR=1");
    keyboard.write_all(b"echo $((6 * 7))-up\n").unwrap();
    left.stdout.shows("42-up");
    left.signal(Signal::SIGKILL);
    assert_eq!(sandbox.finished("left")["state"], "failed");
    has(&sandbox.towline("logs left").err(), &["nobody has been attached"]);
}

#[test]
fn a_terminal_that_is_missing_or_never_comes_is_explained() {
    let sandbox = Sandbox::new();
    has(&sandbox.towline("run -- bash").err(), &["`towline run -it -- bash`"]);
    has(&sandbox.fails("run -it --setup 'echo no-such-env >&2; exit 3' -- true", 3), &["no-such-env"]);
    has(&sandbox.towline("run -it -- no-such-program").out(), &["no-such-program: No such file"]);
    has(&sandbox.fails("run -it --sweep N=1,2 -- true", 125), &["a terminal is for one command"]);
    sandbox.submit("--name plain", GATE);
    has(&sandbox.fails("attach plain", 1), &["has no terminal"]);
}

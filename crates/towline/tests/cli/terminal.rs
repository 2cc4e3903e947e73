//! Signals to `run`, and what differs at a terminal.

use std::{fs::File, io::Write};

use nix::{pty::openpty, sys::signal::Signal};

use crate::sandbox::{GATE, Running, Sandbox, Transcript};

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
        let mut follower = sandbox.spawn("run --name held -- 'echo up; sleep 600'");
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

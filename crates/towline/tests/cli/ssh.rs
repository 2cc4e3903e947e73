//! Real OpenSSH and rsync, into runs.
//!
//! OpenSSH finds `~/.ssh` by the account and not by `HOME`, so every call names the sandbox's settings with `-F`.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::{Shutdown, TcpListener},
    os::unix::{
        fs::{PermissionsExt, symlink},
        net::{UnixListener, UnixStream},
    },
    process::{Command, Stdio},
};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::{
    cluster,
    kube::Kube,
    lab::Lab,
    sandbox::{Done, GATE, Running, Sandbox, has, is_alive, quote, until},
    team::{APART, Machine, Team},
    terminal::at_terminal,
};

const CONFIG: &str = "../.ssh/config";
const INCLUDE: &str = "Include ~/.ssh/towline.conf";
const OWN_SETTINGS: &str = "Host *\n  IdentityFile none\n  BatchMode yes\n";

/// Starts the run `dev`, and runs `ssh-config`.
fn prepare(user: &Sandbox) {
    user.submit("--name dev --setup 'export SET=up'", &format!("echo started; {GATE}"));
    cluster::log_shows(user, "dev", "started");
    user.write(CONFIG, OWN_SETTINGS);
    user.ok("ssh-config");
}

fn local() -> Sandbox {
    let user = Sandbox::new();
    prepare(&user);
    user
}

fn ssh_command(user: &Sandbox, arguments: &str) -> Command {
    let mut command = user.program("/usr/bin/ssh");
    command.arg("-F").arg(user.path(CONFIG)).args(shlex::split(arguments).unwrap());
    command
}

fn ssh(user: &Sandbox, arguments: &str) -> Done {
    Running::start(&mut ssh_command(user, arguments)).done()
}

/// Runs a script in which OpenSSH's programs and rsync read the sandbox's settings.
#[track_caller]
fn script(user: &Sandbox, text: &str) -> String {
    let own = r#"for name in ssh scp sftp; do eval "$name() { /usr/bin/$name -F ~/.ssh/config \"\$@\"; }"; done
        export RSYNC_RSH="/usr/bin/ssh -F $HOME/.ssh/config"; set -o pipefail"#;
    let mut running = Running::start(user.program("bash").args(["-ec", &format!("{own}\n{text}")]));
    running.await_slow_end();
    let done = running.done();
    assert_eq!(done.code, 0, "{text}: {}{}", done.out(), done.err());
    done.out().trim().into()
}

/// More than all windows and buffers on the way hold.
fn noise() -> Vec<u8> {
    let mut bytes = vec![0; 12 << 20];
    fastrand::Rng::with_seed(7).fill(&mut bytes);
    bytes
}

fn connect(user: &Sandbox, socket: &str) -> UnixStream {
    until(socket, || UnixStream::connect(user.path(socket)).ok())
}

fn through_socks(user: &Sandbox, host: &str, port: u16) -> UnixStream {
    let mut socket = connect(user, "../socks");
    socket.write_all(&[5, 1, 0]).and_then(|()| socket.read_exact(&mut [0; 2])).unwrap();
    socket.write_all(&[&[5, 1, 0, 3, host.len() as u8], host.as_bytes(), &port.to_be_bytes()].concat()).unwrap();
    socket.read_exact(&mut [0; 10]).unwrap();
    socket
}

/// A whole path beside the workdir, by which ssh tells a socket from a port.
fn beside(user: &Sandbox, name: &str) -> String {
    user.path("").parent().unwrap().join(name).display().to_string()
}

/// The jobs use only what busybox has, and share no file with the test.
fn commands_files_and_ports_work(user: &Sandbox) {
    prepare(user);
    let done = ssh(user, "dev.towline 'echo $SET $TOWLINE_RUN_NAME; echo err >&2; exit 5'");
    assert_eq!((done.code, done.out().as_str(), done.err().as_str()), (5, "up dev\n", "err\n"));
    assert_eq!(ssh(user, "-tt dev.towline 'test -t 0 && echo terminal'").out(), "terminal\r\n");

    user.write("../tree/deep/noise", noise());
    script(user, "ssh dev.towline cat <../tree/deep/noise | cmp - ../tree/deep/noise");
    script(user, "scp -r ../tree dev.towline:sent; scp -r dev.towline:sent ../back; diff -r ../tree ../back");
    let owners = script(user, "ssh dev.towline 'id -u; stat -c %u sent/deep/noise'");
    assert_eq!(owners.lines().next(), owners.lines().nth(1));

    // As an editor does: a script on stdin starts a server, which is then reached through SOCKS.
    let mut editor = ssh_command(user, &format!("-T -D {} dev.towline sh", beside(user, "socks")));
    let mut editor = Running::start(editor.stdin(Stdio::piped()));
    let mut keys = editor.child.stdin.take().unwrap();
    keys.write_all(b"echo inside >page; busybox httpd -p 127.0.0.1:$MASTER_PORT && echo $MASTER_PORT\n").unwrap();
    editor.stdout.shows("\n");
    let port = editor.stdout.text().trim().parse().unwrap();
    for mut socket in [(); 4].map(|()| through_socks(user, "127.0.0.1", port)) {
        let mut page = String::new();
        socket.write_all(b"GET /page HTTP/1.0\r\n\r\n").and_then(|()| socket.read_to_string(&mut page)).unwrap();
        has(&page, &["\r\n\r\ninside\n"]);
    }
    drop(keys);
    assert_eq!(editor.code(), 0, "{}", editor.stderr.text());
    let request = format!("printf 'GET /page HTTP/1.0\\r\\n\\r\\n' | ssh -W localhost:{port} dev.towline 2>&1 || :");
    until("the server to end with its login", || script(user, &request).contains("cannot reach").then_some(()));

    let open = Running::start(&mut ssh_command(user, "dev.towline 'echo in; sleep 600'"));
    open.stdout.shows("in");
    user.ok("cancel --now dev");
    assert_ne!(open.done().code, 0);
}

fn the_second_node_is_reached(user: &Sandbox) {
    commands_files_and_ports_work(user);
    user.finished("dev");
    user.submit("--name pair --nodes 2", &format!("echo up-$TOWLINE_NODE_RANK; {GATE}"));
    for words in ["up-0", "up-1"] {
        cluster::log_shows(user, "pair", words);
    }
    assert_eq!(
        script(user, "for node in '' node-1.; do ssh ${node}pair.towline 'echo $TOWLINE_NODE_RANK'; done"),
        "0\n1"
    );
    has(&ssh(user, "node-2.pair.towline true").err(), &["has 2 nodes"]);
}

#[test]
#[ignore = "needs a testbed"]
fn on_local() {
    commands_files_and_ports_work(&Sandbox::new());
}

#[test]
#[ignore = "needs a testbed"]
fn on_agents() {
    the_second_node_is_reached(&Team::with_machines(2, APART).laptop);
}

#[test]
#[ignore = "needs a testbed"]
fn on_an_agent_without_root() {
    let (mut team, open) = (Team::with_machines(0, APART), tempfile::tempdir().unwrap());
    fs::set_permissions(open.path(), PermissionsExt::from_mode(0o755)).unwrap();
    let mut machine = Machine { name: "m1".into(), agent: None, place: Sandbox::new() };
    let (code, folder) = (team.code("box"), open.path().display());
    machine.start(&format!("--server {} --code {code} --name m1 --run-as nobody --folder {folder}/node", team.url));
    team.machines.push(machine);
    team.node_is("m1", "online");
    commands_files_and_ports_work(&team.laptop);
}

#[test]
#[ignore = "needs a testbed"]
fn on_ssh_hosts() {
    commands_files_and_ports_work(&Lab::around(Team::with_ssh_hosts()).member);
}

#[test]
#[ignore = "needs a testbed"]
fn in_podman() {
    commands_files_and_ports_work(&Team::with_engine("podman").laptop);
}

#[test]
#[ignore = "needs a testbed"]
fn in_docker() {
    commands_files_and_ports_work(&Team::with_engine("docker").laptop);
}

#[test]
#[ignore = "needs a testbed"]
fn in_apptainer() {
    commands_files_and_ports_work(&Team::with_engine("apptainer").laptop);
}

#[test]
#[ignore = "needs a testbed"]
fn on_slurm() {
    the_second_node_is_reached(&cluster::slurm("PLAIN", ""));
}

#[test]
#[ignore = "needs a testbed"]
fn under_pyxis() {
    commands_files_and_ports_work(&cluster::pyxis());
}

#[test]
#[ignore = "needs a testbed"]
fn on_lsf() {
    commands_files_and_ports_work(&cluster::lsf(""));
}

#[test]
#[ignore = "needs a testbed"]
fn on_kubernetes() {
    the_second_node_is_reached(&Kube::new(&json!({})).client);
}

#[test]
#[ignore = "needs a testbed"]
fn only_its_submitter_gets_in_and_files_are_opened_with_the_jobs_rights() {
    let lab = Lab::around(Team::with_machines(1, APART));
    prepare(&lab.member);
    let (id, colleague) = (lab.member.id("dev"), &lab.colleague);
    colleague.write(CONFIG, OWN_SETTINGS);
    colleague.ok("ssh-config");
    let refused = ssh(colleague, &format!("{id}.towline true"));
    assert_eq!(refused.code, 255);
    has(&refused.err(), &["only its submitter or an admin"]);
    has(&colleague.fails(&format!("ssh {id}"), 1), &["only its submitter or an admin"]);

    let credential = lab.team.machines[0].place.home().join("agent.json");
    assert!(credential.exists());
    script(&lab.member, &format!("! scp dev.towline:{} ../got || exit 1; test ! -s ../got", credential.display()));
}

#[test]
#[ignore = "needs a testbed"]
fn towline_ssh_needs_no_settings_waits_for_a_queued_run_and_has_a_terminal() {
    let user = Sandbox::new();
    user.write(CONFIG, OWN_SETTINGS);
    user.install("ssh", r#"exec /usr/bin/ssh -F "$HOME/.ssh/config" "$@""#);
    let first = user.submit("--gpus 4", "sleep 600");
    user.submit("--name dev --gpus 1", GATE);
    let (mut login, mut keyboard) = at_terminal(&user, "ssh dev");
    login.stdout.shows("waiting until dev");
    user.ok(&format!("cancel --now {first}"));
    keyboard.write_all(b"echo $TERM-$TOWLINE_RUN_NAME\n").unwrap();
    login.stdout.shows("xterm-dev");

    // At each prompt Readline writes back the size that it has just read, which would undo a change between the two.
    let waiting = "echo $((6 * 7))-waits; until [ \"$(stty size)\" = '31 97' ]; do sleep 0.05; done";
    writeln!(keyboard, "{waiting}; echo $((6 * 7))-wide").unwrap();
    login.stdout.shows("42-waits");
    let screen = File::try_clone(&keyboard).unwrap();
    assert!(user.program("stty").args(["rows", "31", "cols", "97"]).stdin(screen).status().unwrap().success());
    login.signal(Signal::SIGWINCH);
    login.stdout.shows("42-wide");
    keyboard.write_all(b"sh -c 'echo $((6 * 7))-asleep; exec sleep 600'\n").unwrap();
    login.stdout.shows("42-asleep");
    keyboard.write_all(b"\x03").unwrap();
    login.stdout.shows("^C");
    // What stays on the terminal does not hold the login open.
    keyboard.write_all(b"nohup sleep 600 >/dev/null & echo $! >left; exit 7\n").unwrap();
    assert_eq!(login.code(), 7);
    let left = user.read("left");
    until("the end of what was left", || (!is_alive(&left)).then_some(()));

    assert_eq!(user.ok("ssh dev --node 0 -o SetEnv=WORD=given echo '$WORD'"), "given\n");
    assert_eq!(user.ok("ssh dev -- ls -d left"), "left\n");
    assert_eq!(fs::read_to_string(user.path(CONFIG)).unwrap(), OWN_SETTINGS);
    has(&user.fails("ssh nothing", 1), &["nothing"]);
    has(&user.with("PATH", "/nowhere").fails("ssh dev", 1), &["install OpenSSH"]);
}

#[test]
#[ignore = "needs a testbed"]
fn plain_ssh_waits_for_a_queued_run_and_leaves_nothing_if_it_gives_up() {
    let user = Sandbox::new();
    let first = user.submit("--gpus 4", "sleep 600");
    user.submit("--name dev --gpus 1", GATE);
    user.write(CONFIG, OWN_SETTINGS);
    user.ok("ssh-config");
    let [patient, hasty] = [(); 2].map(|()| Running::start(&mut ssh_command(&user, "dev.towline echo in")));
    hasty.stderr.shows("waiting until dev");
    hasty.signal(Signal::SIGKILL);
    // The proxy command has this stream open as long as it lives.
    hasty.stderr.whole();
    patient.stderr.shows("waiting until dev");
    user.ok(&format!("cancel --now {first}"));
    assert_eq!(patient.done().out(), "in\n");
}

#[test]
#[ignore = "needs a testbed"]
fn rsync_scp_and_sftp_keep_names_modes_times_and_links() {
    let user = local();
    script(
        &user,
        r#"mkdir -p ../tree/{many,empty}; cd ../tree; touch many/{1..700}; seq 99999 >"it's a é"; echo odd >$'\xff'
        chmod 750 "it's a é"; touch -d @1000000000 "it's a é"; cd ..
        scp -rp tree dev.towline:by-scp; scp -rp dev.towline:by-scp by-scp; diff -r tree by-scp
        ln -s many tree/link; rsync -a tree/ dev.towline:by-rsync; rsync -az dev.towline:by-rsync/ by-rsync
        diff -r --no-dereference tree by-rsync
        echo short >short; scp short "dev.towline:by-rsync/it's a é"; cmp short "work/by-rsync/it's a é"
        scp -O short dev.towline:old-way; cmp short work/old-way"#,
    );
    assert_eq!(user.shell("stat -c '%a %Y' ../by-{scp,rsync}/it*"), "750 1000000000\n750 1000000000");

    let steps = "mkdir made\nput ../short made/a\nrename made/a made/b\nchmod 604 made/b\nln -s b made/soft\nln made/b made/hard\n\
                 reput ../longer made/hard\nls -l made\ndf .\nrm made/soft\nmkdir gone\nrmdir gone\n-get absent\n-rmdir made\n";
    user.write("../steps", steps);
    user.write("../longer", "short\nand more\n");
    let said = script(&user, "sftp -b ../steps dev.towline 2>&1");
    has(&said, &["-rw----r-- ", "lrwxrwxrwx ", "%Capacity", "absent\" not found", "Failure"]);
    assert_eq!(user.shell("ls made; cat made/b; test ! -e gone"), "b\nhard\nshort\nand more");
    has(&script(&user, "! scp ../short dev.towline:/dev/full 2>&1"), &["No space left"]);
}

#[test]
#[ignore = "needs a testbed"]
fn channels_share_a_connection_and_one_that_is_stuck_holds_no_other_back() {
    let user = local();
    let shared = format!("-S {} dev.towline", beside(&user, "shared"));
    let master = Running::start(&mut ssh_command(&user, &format!("-M -N {shared}")));
    drop(connect(&user, "../shared"));
    user.write("../noise", noise());
    let mut stuck = ssh_command(&user, &format!("{shared} 'echo $$ >stuck; exec cat'"));
    let mut stuck = stuck.stdin(File::open(user.path("../noise")).unwrap()).stdout(Stdio::piped()).spawn().unwrap();
    user.read("stuck");
    // Each of them waits for all the others.
    let meet = |n| format!("touch in-{n}; until [ $(ls in-* | wc -l) = 12 ]; do sleep 0.1; done; seq {n} 50000");
    let start = |n| Running::start(&mut ssh_command(&user, &format!("{shared} {}", quote(&meet(n)))));
    for (n, command) in (1..=12).map(|n| (n, start(n))).collect::<Vec<_>>() {
        assert!(command.done().out().lines().map(|line| line.parse::<u32>().unwrap()).eq(n..=50_000));
    }
    let mut echoed = Vec::new();
    stuck.stdout.take().unwrap().read_to_end(&mut echoed).unwrap();
    assert!(stuck.wait().unwrap().success() && echoed == noise());

    // Output is waited for, and what was left running lasts as long as the connection.
    let command =
        "sleep 600 >/dev/null 2>&1 & echo $! >left; (while kill -0 $$; do sleep 0.02; done 2>/dev/null; echo late) &";
    assert_eq!(ssh(&user, &format!("{shared} {}", quote(command))).out(), "late\n");
    assert_eq!(ssh(&user, &format!("{shared} 'kill -0 $(cat left)'")).code, 0);
    drop(master);
    let left = user.read("left");
    until("the end of what was left", || (!is_alive(&left)).then_some(()));
}

#[test]
#[ignore = "needs a testbed"]
fn a_forward_closes_each_direction_by_itself_and_ends_with_the_run() {
    let user = local();
    let (port, socket) = (TcpListener::bind("127.0.0.1:0").unwrap(), beside(&user, "served"));
    let (served, number) = (UnixListener::bind(&socket).unwrap(), port.local_addr().unwrap().port());
    let [to_port, to_socket, to_nothing] = ["to-port", "to-socket", "to-nothing"].map(|name| beside(&user, name));
    let flags = format!("-L {to_port}:localhost:{number} -L {to_socket}:{socket} -L {to_nothing}:{socket}-not");
    let forwarder = Running::start(&mut ssh_command(&user, &format!("-N {flags} dev.towline")));
    let whole = |from: &mut dyn Read| {
        let mut bytes = Vec::new();
        from.read_to_end(&mut bytes).map(|_| bytes).unwrap()
    };

    let (mut near, mut far) = (connect(&user, "../to-port"), port.accept().unwrap().0);
    near.write_all(b"asked").and_then(|()| near.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(whole(&mut far), b"asked");
    std::thread::spawn(move || far.write_all(&noise()));
    assert!(whole(&mut near) == noise());

    let (mut near, mut far) = (connect(&user, "../to-socket"), served.accept().unwrap().0);
    far.write_all(b"first").and_then(|()| far.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(whole(&mut near), b"first");
    std::thread::spawn(move || near.write_all(&noise()));
    assert!(whole(&mut far) == noise());

    assert_eq!(whole(&mut connect(&user, "../to-nothing")), b"");
    forwarder.stderr.shows(&format!("the job cannot reach {socket}-not: No such file"));
    user.write("gate", "");
    let done = forwarder.done();
    assert_eq!(done.code, 255);
    has(&done.err(), &["was cut off: its run has ended"]);
}

#[test]
#[ignore = "needs a testbed"]
fn what_cannot_be_done_is_said_in_words() {
    let user = local();
    let back = format!("-o ExitOnForwardFailure=yes -N -R {}:localhost:9", beside(&user, "back"));
    for (arguments, words) in [
        ("nothing.towline true", "`nothing`"),
        ("a.b.towline true", "names no run"),
        ("-s dev.towline netconf", "no subsystem `netconf`"),
        (&format!("{back} dev.towline"), "only -L, -D and -W work"),
    ] {
        let done = ssh(&user, arguments);
        assert_eq!(done.code, 255, "{arguments}");
        has(&done.err(), &[words]);
    }
    has(&script(&user, r"! ssh dev.towline echo $'\xff' 2>&1"), &["not UTF-8"]);
    // ssh asks to forward an agent only if it can connect to one. This one hangs up at once.
    let agent = UnixListener::bind(beside(&user, "agent")).unwrap();
    std::thread::spawn(move || agent.incoming().for_each(drop));
    let with_agent = script(&user, "SSH_AUTH_SOCK=~/agent ssh -A dev.towline echo in 2>&1");
    has(&with_agent, &["SSH agent (-A)", "\nin"]);
    user.write("gate", "");
    user.finished("dev");
    has(&ssh(&user, "dev.towline true").err(), &["only while it runs"]);
}

#[test]
#[ignore = "needs a testbed"]
fn the_settings_hold_odd_paths_win_over_general_ones_and_touch_no_other_host() {
    let user = Sandbox::new();
    let odd = user.path(r#"../a 'b' "c" %h $HOME \ #=é"#);
    let user = user.with("TOWLINE_HOME", &odd.join("home").display().to_string());
    fs::create_dir(&odd).unwrap();
    user.shell(r#"cd "${TOWLINE_HOME%/home}"; ln "$TOWLINE" . || cp -p "$TOWLINE" ."#);
    user.submit("--name dev", GATE);
    user.write(CONFIG, format!("User someone\n{OWN_SETTINGS}  ProxyCommand false\n  ControlMaster auto\n"));
    assert!(user.program(odd.join("towline")).arg("ssh-config").output().unwrap().status.success());
    let done = Running::start(ssh_command(&user, "dev.towline echo in").env_remove("TOWLINE_HOME")).done();
    assert_eq!((done.out().as_str(), done.err().as_str()), ("in\n", ""));
    has(&ssh(&user, "-G other").out(), &["user someone\n", "proxycommand false\n"]);
    assert!(!ssh(&user, r#"-G "it's.towline""#).out().contains("ssh-proxy"));
}

#[test]
fn ssh_config_adds_one_line_once_and_keeps_the_rest() {
    let user = Sandbox::new();
    has(&user.ok("--project vision ssh-config --print"), &["Host *.towline", "--project=vision", " ssh-proxy "]);
    assert!(!user.path("../.ssh").exists());
    has(&user.towline("ssh-config").err(), &["wrote", "towline.conf", "added", INCLUDE]);
    assert_eq!(user.shell("cd ~/.ssh; stat -c %a . *; cat config"), format!("700\n600\n600\n{INCLUDE}"));
    has(&user.towline("ssh-config").err(), &["nothing had to change"]);

    let own = format!("{}/.ssh/towline.conf", user.env["HOME"]);
    for (before, added) in [
        (b"Host a\r\n  User \xff".to_vec(), format!("{INCLUDE}\r\n")),
        (format!("# {INCLUDE}\nInclude other\nHost a\n  {INCLUDE}\n").into(), format!("{INCLUDE}\n")),
        (b"include = other \"towline.conf\"\r\n".into(), String::new()),
        (format!("Host a\nHost *\n\tInclude {own}\n").into(), String::new()),
    ] {
        user.write(CONFIG, &before);
        assert_eq!(user.json("ssh-config")["changed"].as_array().unwrap().is_empty(), added.is_empty());
        user.ok("ssh-config");
        assert_eq!(fs::read(user.path(CONFIG)).unwrap(), [added.as_bytes(), &before].concat());
    }
}

#[test]
fn ssh_config_writes_through_a_link_and_leaves_what_is_not_its_to_change() {
    let user = Sandbox::new();
    user.shell("mkdir ~/.ssh");
    symlink("../work/dotfile", user.path(CONFIG)).unwrap();
    user.ok("ssh-config");
    assert_eq!(user.read("dotfile"), INCLUDE);
    user.shell("echo 'Host a' >dotfile; chmod 640 dotfile; $TOWLINE ssh-config; test -L ~/.ssh/config");
    assert_eq!(user.shell("stat -c %a dotfile; cat dotfile; ls -A"), format!("640\n{INCLUDE}\nHost a\ndotfile"));

    user.shell("echo 'Host a' >dotfile; chmod 440 dotfile");
    has(&user.fails("ssh-config", 1), &["read-only", INCLUDE, "yourself"]);
    user.write("../.ssh/towline.conf", "Host mine\n");
    has(&user.fails("ssh-config", 1), &["not written by Towline"]);
    assert_eq!([user.read("dotfile"), user.read("../.ssh/towline.conf")], ["Host a", "Host mine"]);
}

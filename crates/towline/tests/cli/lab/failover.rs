//! Two servers on one PostgreSQL database and one folder.

use std::{
    io,
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{
    GATE,
    sign_on::{Site, code_of},
};
use crate::{
    sandbox::{Sandbox, has, new_database, slay, until},
    serving::free_port,
    team::Team,
};

struct Pair {
    team: Team,
    second: Sandbox,
    database: String,
    ports: [u16; 2],
    /// Which of the two the team's address leads to, as a load balancer would choose.
    chosen: Arc<AtomicUsize>,
}

fn balance(ports: [u16; 2], chosen: Arc<AtomicUsize>) -> String {
    let front = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", front.local_addr().unwrap());
    std::thread::spawn(move || {
        for near in front.incoming().flatten() {
            let Ok(far) = TcpStream::connect(("127.0.0.1", ports[chosen.load(Relaxed)])) else { continue };
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                std::thread::spawn(move || drop((io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both))));
            }
        }
    });
    url
}

impl Pair {
    fn new() -> Self {
        let (database, server, second) = (new_database(), Sandbox::new(), Sandbox::new());
        let (ports, chosen, shared) =
            ([free_port(), free_port()], Arc::<AtomicUsize>::default(), server.path("shared"));
        let (url, shared) = (balance(ports, chosen.clone()), shared.display());
        let start =
            |port| format!("server start --listen {port} --tls --url {url} --database {database} --shared {shared}");
        server.ok(&start(ports[0]));
        has(&second.towline(&start(ports[1])).err(), &["stands by"]);
        let laptop =
            Sandbox::new().with("TOWLINE_SERVER", &url).with("TOWLINE_TOKEN", &server.read("shared/admin-token"));
        let mut team = Team { laptop: laptop.with("TOWLINE_TARGET", "box"), server, machines: Vec::new(), url };
        let place = team.laptop.path("..");
        team.laptop.ok(&format!(
            "targets create --name box --isolation off --check-in 1s --env GATE={0}/gate --env STARTS={0}/starts",
            place.display()
        ));
        team.join("box", Sandbox::new());
        Self { team, second, database, ports, chosen }
    }

    fn server(&self, which: usize) -> &Sandbox {
        [&self.team.server, &self.second][which]
    }

    fn stands_by(&self, which: usize) -> Option<bool> {
        serde_json::from_str::<serde_json::Value>(&self.server(which).towline("server status --json").out()).ok()?["standby"].as_bool()
    }

    fn leads(&self, which: usize) {
        until("a leader", || self.stands_by(which).filter(|standby| !standby));
        self.chosen.store(which, Relaxed);
    }

    /// Four run and wait, and eight are queued behind them.
    fn begin(&self) {
        let script = format!("echo $N >>$STARTS; echo before $N; {GATE}; echo after $N | tee $TOWLINE_OUTPUT_DIR/out");
        self.team.laptop.submit("--name work --gpus 1 --sweep N=1..12", &script);
        until("four runs", || (self.team.laptop.ok("logs work").lines().count() == 4).then_some(()));
    }

    fn each_ran_once(&self) {
        let user = &self.team.laptop;
        user.write("../gate", "");
        user.ok("wait work");
        assert_eq!(
            user.ok("logs work"),
            (1..=12).map(|n| format!("before {n}\nafter {n}\n")).collect::<Vec<_>>().concat()
        );
        assert_eq!(user.shell("sort -n ../starts | xargs"), "1 2 3 4 5 6 7 8 9 10 11 12");
        assert_eq!(user.shell("$TOWLINE outputs work --to ../got; cat ../got/*/out | wc -l"), "12");
    }
}

#[test]
#[ignore = "needs a testbed"]
fn the_second_takes_over_when_the_first_is_killed() {
    let pair = Pair::new();
    has(&pair.second.fails("ps", 1), &["standby"]);
    has(&Sandbox::new().fails(&format!("server start --database {}", pair.database), 1), &["another Towline server"]);
    let astray = format!("server start --listen 0 --database {} --shared elsewhere", pair.database);
    has(&Sandbox::new().fails(&astray, 1), &["give both the same `--shared`"]);
    pair.begin();
    slay(pair.server(0).server("pid"));
    pair.leads(1);
    pair.each_ran_once();
    has(&pair.server(0).towline("server start").err(), &["stands by"]);
    pair.second.ok("server stop");
    pair.leads(0);
    assert_eq!(pair.team.laptop.ok("run -- echo back"), "back\n");
}

#[test]
#[ignore = "needs a testbed"]
fn a_leader_that_was_frozen_finds_its_epoch_over_and_stands_by() {
    let pair = Pair::new();
    pair.begin();
    let first = Pid::from_raw(pair.server(0).server("pid"));
    kill(first, Signal::SIGSTOP).unwrap();
    pair.leads(1);
    pair.team.node_is("m1", "online");
    pair.team.laptop.write("../gate", "");
    kill(first, Signal::SIGCONT).unwrap();
    until("it to stand by", || pair.stands_by(0).filter(|standby| *standby));
    pair.each_ran_once();

    let folder = pair.team.machines[0].place.home().join("agent");
    let installation = pair.second.shell(&format!("ls {} | sed -n s/^epoch-//p", folder.display()));
    let stale = format!(
        "node {} '{{\"agent\": {{\"keep_logs_in\": null, \"epoch\": [\"{installation}\", 1]}}}}'",
        folder.display()
    );
    has(&pair.second.fails(&stale, 1), &["another server has taken this one's place"]);
}

#[test]
#[ignore = "needs a testbed"]
fn one_leads_again_after_the_database_has_dropped_both() {
    let pair = Pair::new();
    pair.begin();
    let sql = |sql: &str| pair.second.shell(&format!("psql -XAtq {} -c \"{sql}\"", pair.database));
    let epoch = || sql("SELECT value FROM settings WHERE name = 'epoch'");
    let before = epoch();
    sql("UPDATE settings SET value = '1' WHERE name = 'epoch'");
    sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()",
    );
    until("a new epoch", || Some(epoch()).filter(|now| *now != "1" && *now >= before));
    pair.leads(until("one leader", || match [0, 1].map(|which| pair.stands_by(which)) {
        [Some(false), Some(true)] => Some(0),
        [Some(true), Some(false)] => Some(1),
        _ => None,
    }));
    pair.each_ran_once();
}

#[test]
#[ignore = "needs a testbed"]
fn a_standby_that_fails_to_take_over_tries_again() {
    let pair = Pair::new();
    let (stranger, log) =
        (TcpListener::bind(("127.0.0.1", pair.ports[1])).unwrap(), pair.second.home().join("server.log"));
    pair.begin();
    slay(pair.server(0).server("pid"));
    let said = until("it to fail", || std::fs::read_to_string(&log).ok().filter(|log| log.contains("cannot listen")));
    assert!(!said.contains("slow statement"), "waiting for the lead is no news: {said}");
    drop(stranger);
    pair.leads(1);
    pair.each_ran_once();
}

#[test]
#[ignore = "needs a testbed"]
fn the_manifests_suit_a_real_cluster_and_their_flags_start_a_server() {
    let (space, database) = (crate::kube::Namespace::new(), new_database());
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/kubernetes.yaml");
    space.kubectl(&format!("label namespace {} pod-security.kubernetes.io/warn=restricted", space.name));
    let made = space.kubectl(&format!("apply --server-side --dry-run=server --warnings-as-errors -o json -f {file}"));
    let made: serde_json::Value = serde_json::from_str(&made).unwrap();
    let (place, words) = (
        Sandbox::new().with("TOWLINE_DATABASE", &database),
        &made["items"][2]["spec"]["template"]["spec"]["containers"][0]["args"],
    );
    let words: Vec<&str> = words.as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect();
    let server = place.spawn(&words.join(" ").replace("0.0.0.0:7433", "127.0.0.1:0").replace("/shared/", "shared/"));
    server.stderr.shows("is serving https://towline.example.org:7433");
    assert!(place.path("shared/towline/admin-token").exists());
}

#[test]
#[ignore = "needs a testbed"]
fn sign_on_goes_on_at_the_second() {
    let pair = Pair::new();
    let (site, user, other) = (Site::new(&pair.team), Sandbox::new(), Sandbox::new());
    let fingerprint = pair.team.laptop.json("sign-on show")["fingerprint"].take();
    let command = format!("login {} --fingerprint {fingerprint}", pair.team.url);
    let sign_on = |user: &Sandbox, name: &str| {
        let mut login = user.spawn(&command);
        site.confirm(Some(&code_of(&login)), &format!("subject=1&name={name}&groups=ml"));
        assert_eq!(login.code(), 0);
    };
    sign_on(&user, "ada");
    let unfinished = other.spawn(&command);
    code_of(&unfinished);
    slay(pair.server(0).server("pid"));
    pair.leads(1);
    has(&unfinished.done().err(), &["run `towline login` again"]);
    sign_on(&other, "renamed");
    assert_eq!([user, other].map(|one| one.json("whoami")["name"].take()), ["ada", "ada"]);
}

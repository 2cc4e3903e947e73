//! The endpoint, and what becomes of replicas.

use std::{fs::File, os::unix::process::CommandExt, process::Command};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{STAND_INS, agents, curl, deploy, describe, field, free_port, get, replicas, settles_at, under_load};
use crate::{
    sandbox::{Running, Sandbox, has, slay, until},
    team::Machine,
};

/// A machine whose agent and tunnels say nothing, until this is dropped.
struct Frozen<'a>(&'a Machine, String);

impl<'a> Frozen<'a> {
    fn new(machine: &'a Machine, replica: &str) -> Self {
        machine.signal(Signal::SIGSTOP);
        let agent = machine.agent.as_ref().unwrap().child.id();
        let tunnels = machine.place.shell(&format!("pgrep -P {agent} -f 'dial_back.*{replica}' | xargs"));
        machine.place.shell(&format!("kill -STOP {tunnels} || [ -n '{tunnels}' ]"));
        Self(machine, tunnels)
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        self.0.place.shell(&format!("kill -CONT {} || :", self.1));
        self.0.signal(Signal::SIGCONT);
    }
}

/// A request that stays open until the gate opens, and the replica that has it.
fn hold(user: &Sandbox, url: &str) -> (Running, String) {
    let request = Running::start(user.program("curl").args(["-sSN", &format!("{url}/hold")]));
    request.stdout.shows("\n");
    let name = request.stdout.text().trim().into();
    (request, name)
}

#[test]
fn an_endpoint_needs_a_token_that_its_service_never_sees() {
    let team = agents();
    let user = &team.laptop;
    user.write("other.yaml", "{kind: compute, run: sleep 600}");
    user.ok("apply -f other.yaml");
    let url = deploy(user, &json!({"kind": "inference", "service": {"auth": null}}));
    let [own, others, admin] = [
        user.ok("tokens create mine --endpoint web"),
        user.ok("tokens create --endpoint other"),
        user.env["TOWLINE_TOKEN"].clone(),
    ];
    let own = own.trim();
    has(&curl(user, &url).out(), &["needs a token", "tokens create --endpoint web"]);
    has(&curl(user, &format!("-H 'Authorization: Bearer {}' {url}", others.trim())).err(), &["403"]);
    for way in [
        format!("-H 'Authorization: Bearer {own}'"),
        format!("-H 'X-Api-Key: {own}'"),
        format!("-u me:{own}"),
        format!("-H 'authorization: bearer {admin}' -b t={admin}"),
    ] {
        let done = curl(user, &format!("{way} -H 'X-Kept: yes' {url}"));
        let seen = done.out().to_lowercase();
        assert!(
            done.code == 0
                && seen.contains("x-kept")
                && !seen.contains("authorization")
                && !seen.contains("tle_")
                && !seen.contains("tlu_"),
            "{way}: {seen}"
        );
    }
    has(
        &curl(user, &format!("-H 'Authorization: Bearer {own}' {}/api/v1/runs", team.url)).out(),
        &["opens only the endpoint"],
    );
    has(&user.ok("tokens list"), &["default/web"]);
    user.ok("tokens delete mine");
    has(&curl(user, &format!("-H 'Authorization: Bearer {own}' {url}")).err(), &["401"]);

    let before = replicas(user);
    deploy(user, &json!({"kind": "inference"}));
    assert_eq!((get(&url).0, &replicas(user)[0]["id"]), (200, &before[0]["id"]));
}

#[test]
fn replies_stream_large_bodies_pass_and_the_idlest_replica_gets_the_request() {
    let team = agents();
    let user = &team.laptop;
    let url = deploy(user, &json!({"service": {"replicas": 2}}));
    let sum = user.shell("head -c 30000000 /dev/urandom >../big; sha256sum <../big");
    assert!(sum.starts_with(&curl(user, &format!("--data-binary @../big {url}")).out()));
    assert_eq!(user.shell(&format!("curl -sS --data-binary @../big {url}/back | sha256sum")), sum);

    let (held, busy) = hold(user, &url);
    assert!((0..10).all(|_| field(&url, "name") != busy));
    // Its replica stays until it has answered.
    describe(user, &json!({"env": {"VERSION": 2}, "service": {"replicas": 2}}));
    user.ok("apply -f web.json");
    until("it to be the last", || {
        (user.status("web")["replicas"]["outdated"] == 1 && user.status(&busy)["message"] == "draining").then_some(())
    });
    assert_eq!(field(&url, "version"), "2");
    user.write("../gate", "");
    assert_eq!(held.done().out(), format!("{busy}\ndone\n"));
    settles_at(user, 2);
}

#[test]
fn it_scales_from_zero_with_its_load_and_back() {
    let user = Sandbox::new();
    let replicas = json!({"min": 0, "max": 3, "requests_per_replica": 2, "scale_down_after": "1s"});
    let url = deploy(&user, &json!({"service": {"replicas": replicas}}));
    assert!(url.starts_with("http://127.0.0.1:"));
    settles_at(&user, 0);
    has(&user.ok("ps"), &["scaled to zero", &url]);
    slay(user.server("pid"));
    user.ok("server start");
    until("its port", || std::net::TcpStream::connect(url.trim_start_matches("http://")).ok());

    let held: Vec<_> = (0..4).map(|_| hold(&user, &url)).collect();
    settles_at(&user, 2);
    user.write("../gate", "");
    assert!(held.into_iter().all(|(request, _)| request.done().code == 0));
    settles_at(&user, 0);
    has(&user.ok("events web"), &["from 0 to 1", "from 1 to 2"]);
    user.ok("scale web 0");
    has(&until("a refusal", || Some(get(&url)).filter(|(status, _)| *status == 503)).1, &["scaled to zero"]);
    for (wrong, cure) in [
        ("web many", "write 3"),
        ("web 5..2", "raise `max`"),
        ("web 5000", "the most is 1000"),
        ("web-1 2", "not a service"),
    ] {
        has(&user.fails(&format!("scale {wrong}"), 1), &[cure]);
    }
}

#[test]
fn a_replica_that_dies_or_sickens_or_loses_its_node_is_replaced() {
    let team = agents();
    let user = &team.laptop;
    let url = deploy(user, &json!({"resources": {"gpus": 2}, "service": {"replicas": 2}}));
    under_load(&url, || {
        slay(user.ok("logs web-1").split_whitespace().nth(3).unwrap().parse().unwrap());
        assert_eq!(user.finished("web-1")["signal"], "SIGKILL");
        settles_at(user, 2);
        user.write("../sick/web-2", "");
        let status = user.finished("web-2");
        assert!(
            status["reason"] == "unhealthy" && status["message"].as_str().unwrap().contains("/health answers 500"),
            "{status}"
        );
        settles_at(user, 2);
        let node = user.status("web-3")["placement"][0]["node"].clone();
        user.ok(&format!("nodes drain {node}"));
        assert_eq!(user.finished("web-3")["state"], "cancelled");
        settles_at(user, 2);
        user.ok(&format!("nodes resume {node}"));
    });
    let before: Vec<Value> = replicas(user).iter().map(|run| run["id"].clone()).collect();
    team.kill_and_restart_server();
    assert_eq!(get(&url).0, 200);
    until("its nodes", || (user.ok("nodes").matches("online").count() == 2).then_some(()));

    let silent = team.machine_of(replicas(user)[0]["id"].as_str().unwrap());
    let frozen = Frozen::new(silent, replicas(user)[0]["id"].as_str().unwrap());
    until("another", || {
        replicas(user)
            .iter()
            .any(|run| {
                run["ready"] == true
                    && !before.contains(&run["id"])
                    && run["placement"][0]["node"] != silent.name.as_str()
            })
            .then_some(())
    });
    assert_eq!(get(&url).0, 200);
    drop(frozen);
    settles_at(user, 2);
}

#[test]
fn a_fixed_port_or_a_last_gpu_is_handed_over_while_requests_wait() {
    let user = Sandbox::new();
    let port = free_port();
    let fixed = |version: u32| json!({"run": format!("python3 {STAND_INS}/echo.py {port}"), "env": {"VERSION": version}, "service": {"port": port}});
    let url = deploy(&user, &fixed(1));
    under_load(&url, || drop(deploy(&user, &fixed(2))));
    assert_eq!(field(&url, "version"), "2");
    user.ok("scale web 2");
    until("its reason", || user.ok("why web").contains(&format!("given port {port} to another run")).then_some(()));

    // A program that takes $PORT after all shares its machine, also where another program has the port.
    let free = |version: u32| json!({"env": {"VERSION": version}, "service": {"port": port, "replicas": 3}});
    deploy(&user, &free(3));
    let _stranger = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
    deploy(&user, &free(4));
    assert_eq!((field(&url, "version"), replicas(&user).len()), ("4".into(), 3));

    deploy(&user, &json!({"resources": {"gpus": 4}, "env": {"VERSION": 5}}));
    under_load(&url, || {
        describe(&user, &json!({"resources": {"gpus": 4}, "run": "exit 3"}));
        has(&user.fails("apply --wait -f web.json", 1), &["version 5 stays"]);
    });
    assert_eq!(field(&url, "version"), "5");
}

/// `take` makes a stranger listen on the port that the service names, while that is still loading.
fn a_port_that_is_taken_meanwhile_gets_no_requests<T>(take: impl FnOnce(u16) -> T) {
    let (user, port) = (Sandbox::new(), free_port());
    user.write("serve.sh", format!("echo loads; until [ -e $GATE ]; do sleep 0.05; done; python3 {STAND_INS}/echo.py"));
    describe(&user, &json!({"run": "sh serve.sh", "env": {"VERSION": "own"}, "service": {"port": port}}));
    let url = user.json("apply -f web.json")[0]["endpoint"].as_str().unwrap().to_owned();
    until("it to load", || user.ok("logs web").contains("loads").then_some(()));
    let _stranger = take(port);
    until("the stranger", || (get(&format!("http://127.0.0.1:{port}/")).0 == 200).then_some(()));
    user.write("../gate", "");
    settles_at(&user, 1);
    assert_eq!(field(&url, "version"), "own");
}

#[test]
fn another_runs_port_is_not_a_replicas() {
    a_port_that_is_taken_meanwhile_gets_no_requests(|port| {
        let other = Sandbox::new();
        other.submit("", &format!("python3 {STAND_INS}/echo.py {port}"));
        other
    });
}

#[test]
#[ignore = "needs root"]
fn another_users_port_is_not_a_replicas() {
    a_port_that_is_taken_meanwhile_gets_no_requests(|port| {
        let mut server = Command::new("/usr/bin/python3");
        server.args(["-", &port.to_string()]).env("TOWLINE_RUN_NAME", "stranger").uid(65534).current_dir("/");
        Running::start(server.stdin(File::open(format!("{STAND_INS}/echo.py")).unwrap()))
    });
}

#[test]
#[ignore = "needs root"]
fn a_container_that_a_replica_has_started_answers_for_it_as_any_user() {
    let (user, port) = (Sandbox::new(), free_port());
    describe(&user, &json!({"run": "echo started; sleep 600", "service": {"port": port}}));
    let url = user.json("apply -f web.json")[0]["endpoint"].as_str().unwrap().to_owned();
    until("it to start", || user.ok("logs web").contains("started").then_some(()));
    // As an engine's daemon would start it. The shell stays root, since a change of user ends the tie to `unshare`.
    let server = format!("setpriv --reuid 65534 /usr/bin/python3 - {port} <{STAND_INS}/echo.py; true");
    let mut engine = user.program("unshare");
    let _container =
        Running::start(engine.args(["--pid", "--kill-child", "sh", "-c", &server]).env("TOWLINE_RUN_NAME", "inside"));
    settles_at(&user, 1);
    assert_eq!(field(&url, "name"), "inside");
}

#[test]
fn one_that_never_starts_backs_off_says_why_and_gives_up() {
    let user = Sandbox::new();
    describe(&user, &json!({"run": "python3 -c 'import no_such_model'"}));
    let url = user.json("apply -f web.json")[0]["endpoint"].as_str().unwrap().to_owned();
    has(&get(&url).1, &["keep failing", "towline why web"]);
    has(
        &until("a pause", || Some(user.ok("why web")).filter(|why| why.contains("The next one starts in"))),
        &["No module named 'no_such_model'"],
    );

    describe(&user, &json!({"run": "sleep 600", "service": {"start_timeout": "1s"}}));
    has(&user.fails("apply --wait -f web.json", 1), &["never became healthy", "listens on no port", "$PORT"]);
    assert_eq!(user.status("web")["reason"], "unhealthy");

    describe(&user, &json!({}));
    let mut follower = user.spawn("run web.json");
    follower.stdout.shows("[web-1] web-1 listens");
    assert_eq!(user.status("web")["endpoint"], url);
    user.ok("retry web");
    follower.stdout.shows("[web-2] web-2 listens");
    follower.signal(Signal::SIGTERM);
    assert_eq!(follower.code(), 130);
}

#[test]
fn what_a_service_cannot_be_is_refused_by_name() {
    let user = Sandbox::new();
    for (file, cure) in [
        ("{run: a, service: {port: 80}}", "write `kind: inference`"),
        ("{kind: compute, run: a, retries: 2}", "not for `kind: compute`"),
        ("{kind: compute, run: a, service: {port: 6379, auth: true}}", "speaks plain TCP"),
        ("{kind: compute, run: a, service: {port: 70000}}", "up to 65535"),
        ("{kind: compute, run: a, service: {health_check: health}}", "write it as /health"),
        ("{kind: inference, run: a, service: {replicas: {min: 2}}}", "has no `max`"),
        ("{kind: inference, run: a, secrets: [NONE]}", "the secret `NONE`"),
        ("{kind: inference, run: a, resources: {gpus: 9}}", "has 1 machine with 4 GPUs"),
        ("{kind: inference, run: a, service: {replicas: {max: 2, waiting_per_replica: 0}}}", "is zero"),
        ("{kind: notebook, service: {replicas: 2}}", "only a `port`"),
        ("{kind: pol, name: a}", "did you mean `pool`"),
    ] {
        user.write("bad.yaml", file);
        has(&user.fails("apply -f bad.yaml", 1), &[cure]);
    }
    user.write("job.yaml", "run: sleep 600");
    for effect in ["made", "unchanged"] {
        assert_eq!(user.json("apply -f job.yaml")[0]["effect"], effect);
    }
    has(&user.fails("apply -f job.yaml --gpus 1", 1), &["with other settings"]);
    user.ok("delete -f job.yaml");
    assert_eq!(user.json("ps"), json!([]));
}

#[test]
fn the_old_version_outlasts_a_spell_of_bad_health_during_an_update_and_keeps_its_count() {
    let user = Sandbox::new();
    let url = deploy(&user, &json!({"service": {"check_every": "1s"}}));
    let broken = "until [ -e \"$GATE\" ]; do sleep 0.05; done; exit 1";
    describe(&user, &json!({"run": broken, "service": {"replicas": 3, "check_every": "1h"}}));
    user.ok("apply -f web.json");
    user.write("../sick/web-1", "");
    until("the check to fail", || (user.status("web-1")["ready"] == false).then_some(()));
    std::fs::remove_file(user.path("../sick/web-1")).unwrap();
    assert_eq!(field(&url, "name"), "web-1");
    user.write("../gate", "");
    until("the update to be given up", || user.status("web")["replicas"]["rejected"].as_str().map(drop));
    settles_at(&user, 1);
    assert_eq!(field(&url, "name"), "web-1");
}

#[test]
fn a_service_gets_no_notebook_s_login_cookie() {
    let user = Sandbox::new();
    let url = deploy(&user, &json!({}));
    let own = format!("username-127-0-0-1-{}=own", url.rsplit(':').next().unwrap());
    let said = curl(&user, &format!("-b 'a=1; username-127-0-0-1-8=other; {own}' {url}")).out();
    has(&said, &[&format!("\"a=1; {own}\"")]);
}

#[test]
#[ignore = "needs a testbed"]
fn exec_reaches_a_program_that_wrote_over_its_variables_and_no_run_takes_a_service_s_name() {
    let (user, programs) = (Sandbox::new(), crate::sandbox::testbed("TESTBED_SERVING"));
    let run = format!("exec {programs}/servers/bin/redis-server --bind 127.0.0.1 --port $PORT --save ''");
    deploy(&user, &json!({"run": run, "service": {"protocol": "tcp", "health_check": null, "auth": null}}));
    assert_eq!(user.ok("exec web -- printenv TOWLINE_RUN_NAME"), "web-1\n");
    has(&user.fails("tokens create --endpoint web", 1), &["plain TCP"]);
    has(&user.fails("run --name web -- true", 125), &["is still running"]);
}

#[test]
#[ignore = "takes half a minute"]
fn a_replica_whose_answer_flows_is_not_killed_while_its_checks_block_or_fail() {
    let user = Sandbox::new();
    let url = deploy(&user, &json!({}));
    let stream = |path: &str| {
        let request = Running::start(user.program("curl").args(["-sSN", &format!("{url}{path}")]));
        request.stdout.shows(".");
        request
    };
    let busy = stream("/busy");
    until("five checks to be given up", || (user.ok("logs web-1").matches("a check waits").count() > 5).then_some(()));
    assert_eq!(replicas(&user).len(), 1);
    user.write("../gate", "");
    assert!(busy.done().out().ends_with(".done"));

    std::fs::remove_file(user.path("../gate")).unwrap();
    let dripping = stream("/drip");
    user.write("../sick/web-1", "");
    until("another replica", || (field(&url, "name") == "web-2").then_some(()));
    user.write("../gate", "");
    assert!(dripping.done().out().ends_with(".done"));
    settles_at(&user, 1);
}

#[test]
fn replicas_are_on_different_nodes_and_one_that_has_frozen_gets_no_more_requests() {
    // Neither a missed check-in nor a health check would show it within the test.
    let mut team = crate::team::Team::new("");
    team.create_box("--check-in 10m");
    (0..2).for_each(|_| team.join("box", Sandbox::new()));
    let user = &team.laptop;
    let url = deploy(user, &json!({"service": {"replicas": 2, "check_every": "1h"}}));
    assert_ne!(team.machine_of("web-1").name, team.machine_of("web-2").name);
    let frozen = Frozen::new(team.machine_of("web-1"), &user.id("web-1"));
    let mut asked = Vec::new();
    // A request that is sent to the frozen node stays there, so it is given up and another is sent.
    until("ten answers in a row", || {
        asked.push(user.program("curl").args(["-sf", "-m", "3", &url]).output().unwrap().status.success());
        asked.ends_with(&[true; 10]).then_some(())
    });
    drop(frozen);
    until("both to answer again", || (field(&url, "name") == "web-1").then_some(()));
}

#[test]
fn a_service_with_a_frozen_node_is_deleted_and_can_be_made_again() {
    let mut team = crate::team::Team::new("");
    team.create_box("--check-in 1s");
    (0..2).for_each(|_| team.join("box", Sandbox::new()));
    let (user, service) =
        (&team.laptop, json!({"service": {"replicas": 2, "check_every": "1h"}, "limits": {"grace": "10m"}}));
    deploy(user, &service);
    let (first, replica) = (user.id("web"), user.id("web-1"));
    let _frozen = Frozen::new(team.machine_of("web-1"), &replica);
    until("the advice", || user.ok(&format!("why {replica}")).contains("towline cancel --force").then_some(()));
    has(&user.towline("delete -f web.json").err(), &["ended web"]);
    assert_eq!(user.state(&first), "cancelled");
    deploy(user, &service);
}

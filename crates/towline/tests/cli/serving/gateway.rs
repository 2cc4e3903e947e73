//! Endpoints without their server, on more than one gateway, and in other protocols than HTTP/1.1.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    STAND_INS, agents, curl, deploy, get,
    models::{Caller, apply},
    under_load,
};
use crate::{
    lab::with_token,
    sandbox::{Running, Sandbox, has, is_alive, slay, testbed, until},
    team::Team,
};

fn has_gateways(server: &Sandbox, number: u32) {
    until(&format!("{number} gateways"), || {
        let status = server.json("server status");
        (status["gateways"] == number && status["gateway_pid"].is_number()).then_some(())
    });
}

fn a_stream_outlasts_a_crash_an_upgrade_and_a_rolling_update(user: &Sandbox, server: &Sandbox) {
    let open = json!({"service": {"auth": false}});
    apply(user, "open", &open, "--wait");
    let loaded = format!("{}/v1/models", user.status("open")["endpoint"].as_str().unwrap());
    let version = |number: u32| json!({"env": {"VERSION": number}, "service": {"drain_timeout": "10m"}});
    let url = apply(user, "llm", &version(1), "--wait");
    let (key, wrong) = (user.ok("tokens create app --endpoint llm"), format!("tle_{}", "0".repeat(40)));
    let (caller, first) = (Caller(user, &url, key.trim()), server.server("gateway_pid"));
    let status = |key: &str| curl(user, &format!("-H 'Authorization: Bearer {key}' {url}/models")).out();
    let stream = caller.hold("llm", "");
    under_load(&loaded, || {
        slay(server.server("pid"));
        assert_eq!(caller.replica("llm", "a"), "llm-1");
        assert!(!status(&wrong).contains("llm"));
        server.ok("server start");
        has_gateways(server, 2);
        // Once one replica has drained, the server waits for no more gateways, as one that has run for long.
        apply(user, "open", &json!({"env": {"VERSION": 2}, "service": {"auth": false}}), "");
        user.finished("open-1");
        apply(user, "llm", &version(2), "");
        until("the old replica to drain", || (user.status("llm-1")["message"] == "draining").then_some(()));
        until("the new replica", || (caller.replica("llm", "a") == "llm-2").then_some(()));
        server.ok("server stop");
        assert_eq!(caller.replica("llm", "a"), "llm-2");
        server.ok("server start");
        // The first has the stream, and the second has handed its ports on.
        has_gateways(server, 2);
        until("the way into it", || {
            (user.towline("exec llm-1 -- touch gate").code == 0 || user.state("llm-1") == "cancelled").then_some(())
        });
        assert!(stream.done().out().ends_with("data: [DONE]\n\n"));
        has_gateways(server, 1);
    });
    assert_eq!(user.finished("llm-1")["state"], "cancelled");
    until("the first gateway to end", || (!is_alive(first)).then_some(()));
    has(&status(key.trim()), &["llm"]);
    user.ok("tokens delete app");
    assert!(!status(key.trim()).contains("llm"));

    slay(server.server("gateway_pid"));
    until("another gateway", || (get(&loaded).0 == 200).then_some(()));
    let last = server.server("gateway_pid");
    user.ok("cancel --all --now");
    until("it to end with the last service", || (!is_alive(last)).then_some(()));
}

#[test]
fn on_this_machine() {
    let user = Sandbox::new();
    a_stream_outlasts_a_crash_an_upgrade_and_a_rolling_update(&user, &user);
}

#[test]
fn on_agents() {
    let team = agents();
    a_stream_outlasts_a_crash_an_upgrade_and_a_rolling_update(&team.laptop, &team.server);
}

#[test]
#[ignore = "needs a testbed"]
fn on_ssh_hosts() {
    let team = Team::with_ssh_hosts();
    a_stream_outlasts_a_crash_an_upgrade_and_a_rolling_update(&team.laptop, &team.server);
}

#[test]
fn a_further_gateway_serves_the_same_endpoints_and_ends_with_its_token() {
    let team = agents();
    let user = &team.laptop;
    let url = apply(user, "llm", &json!({}), "--wait").replace("127.0.0.1", "127.0.0.2");
    let start = |rights: &str| {
        let place = with_token(&team, &user.ok(&format!("users create {rights}")));
        (place.spawn("gateway --listen 127.0.0.2"), place)
    };
    let (refused, _place) = start("member --member default");
    has(&refused.done().err(), &["only an admin"]);
    let (further, _place) = start("edge --admin");
    has_gateways(&team.server, 2);
    let key = user.ok("tokens create app --endpoint llm");
    let caller = Caller(user, &url, key.trim());
    until("its answer", || (caller.ask("llm", "a", &json!({})).code == 0).then_some(()));

    slay(team.server.server("pid"));
    assert_eq!(caller.replica("llm", "a"), "llm-1");
    team.server.ok("server start");
    until("its counts", || (user.json("usage --tokens")[0]["requests"] == 2).then_some(()));
    user.ok("tokens delete app");
    until("its refusal", || caller.ask("llm", "a", &json!({})).err().contains("401").then_some(()));
    user.ok("users delete edge");
    has(&further.done().err(), &["refuses this gateway"]);
}

#[test]
fn a_gateway_keeps_the_old_replica_until_it_has_a_way_to_the_new_one() {
    let team = agents();
    let user = &team.laptop;
    let version = |number: u32| json!({"env": {"VERSION": number}, "service": {"drain_timeout": "10m"}});
    let url = apply(user, "llm", &version(1), "--wait");
    let place = with_token(&team, &user.ok("users create edge --admin"));
    let further = place.spawn("gateway --listen 127.0.0.2");
    let (key, further_url) = (user.ok("tokens create app --endpoint llm"), url.replace("127.0.0.1", "127.0.0.2"));
    let caller = Caller(user, &further_url, key.trim());
    until("its answer", || (caller.ask("llm", "a", &json!({})).code == 0).then_some(()));
    let _stream = Caller(user, &url, key.trim()).hold("llm", "");

    further.signal(Signal::SIGSTOP);
    apply(user, "llm", &version(2), "");
    until("the old replica to drain", || (user.status("llm-1")["message"] == "draining").then_some(()));
    team.server.ok("server stop");
    further.signal(Signal::SIGCONT);
    further.stderr.shows("the server is away");
    assert_eq!(caller.replica("llm", "a"), "llm-1");

    team.server.ok("server start");
    until("the new replica", || (caller.replica("llm", "a") == "llm-2").then_some(()));
}

fn headers_seen(user: &Sandbox, flags: &str) -> Value {
    let done = curl(user, flags);
    let said: Value = serde_json::from_str(&done.out()).unwrap_or_else(|_| panic!("{}{}", done.out(), done.err()));
    said["headers"].as_object().unwrap().iter().map(|(name, value)| (name.to_lowercase(), value.clone())).collect()
}

#[test]
fn clients_may_speak_http2_and_only_a_trusted_proxys_headers_hold() {
    let mut team = Team::new("--tls --trusted-proxy 127.0.0.7");
    team.create_box("");
    team.join("box", Sandbox::new());
    let user = &team.laptop;
    let url = deploy(user, &json!({"service": {"auth": null}}));
    let key = user.ok("tokens create app --endpoint web");
    let call = format!("--http2 -H 'Authorization: Bearer {}' {url}", key.trim());
    assert_eq!(curl(user, &format!("-o /dev/null -w %{{http_version}} {call}")).out(), "2");

    let claims = "-H 'X-Forwarded-For: 10.1.1.1' -H 'X-Forwarded-Proto: http' -H 'X-Forwarded-Host: models.example' \
                  -H 'Cookie: a=1' -H 'Cookie: b=2'";
    let seen = |from: &str| {
        let all = headers_seen(user, &format!("--interface {from} {claims} {call}"));
        json!(["x-forwarded-for", "x-forwarded-proto", "x-forwarded-host", "cookie", "host"].map(|name| &all[name]))
    };
    let host = url.trim_start_matches("https://");
    assert_eq!(seen("127.0.0.7"), json!(["10.1.1.1, 127.0.0.7", "http", "models.example", "a=1; b=2", host]));
    assert_eq!(seen("127.0.0.8"), json!(["127.0.0.8", "https", null, "a=1; b=2", host]));

    let held = Running::start(user.program("curl").arg("-sSkN").args(shlex::split(&format!("{call}/hold")).unwrap()));
    held.stdout.shows("web-1");
    user.ok("tokens delete app");
    assert_ne!(held.done().code, 0);
}

#[test]
#[ignore = "needs a testbed"]
fn grpc_streams_both_ways_with_its_status() {
    let (team, peer) = (agents(), format!("{}/venv/bin/python {STAND_INS}/grpc_peer.py", testbed("TESTBED_SERVING")));
    let user = &team.laptop;
    let url = deploy(user, &json!({"run": format!("exec {peer}"), "service": {"auth": null, "health_check": null}}));
    let call = |key: &str| user.shell(&format!("timeout 100 {peer} {} {key}", url.trim_start_matches("http://")));
    assert_eq!(call(user.ok("tokens create --endpoint web").trim()), "ONE\nTWO\nOUT_OF_RANGE");
    assert_eq!(call("wrong"), "UNAUTHENTICATED");
}

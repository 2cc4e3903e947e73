//! Services and notebooks, reached through their endpoints.

mod everywhere;
mod gateway;
mod models;
mod programs;
mod replicas;

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use serde_json::{Value, json};

use crate::{
    sandbox::{Done, Sandbox, until},
    team::Team,
};

pub const STAND_INS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand-ins");

/// Without TLS, and with two agents in `box`.
pub fn agents() -> Team {
    let mut team = Team::new("");
    team.create_box("--check-in 1s");
    (0..2).for_each(|_| team.join("box", Sandbox::new()));
    team
}

/// No two tests get the same, however late they bind it.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    std::iter::repeat_with(|| fastrand::u16(2000..7000))
        .filter(|port| GIVEN.lock().unwrap().insert(*port))
        .find(|port| TcpListener::bind(("0.0.0.0", *port)).is_ok())
        .unwrap()
}

/// Writes `web.json`: the service `web`, with these changes.
pub fn describe(user: &Sandbox, changes: &Value) {
    let mut job = json!({
        "kind": "compute", "name": "web", "run": ["python3", format!("{STAND_INS}/echo.py")],
        "env": {"GATE": user.path("../gate"), "SICK": user.path("../sick")},
        "resources": {"cpus": 0.1},
        "service": {"auth": false, "health_check": "/health", "check_every": "200ms"},
    });
    towline_core::job::options::patch(&mut job, changes.as_object().unwrap());
    user.write("web.json", job.to_string());
}

/// Returns its endpoint, once it is ready.
#[track_caller]
pub fn deploy(user: &Sandbox, changes: &Value) -> String {
    describe(user, changes);
    let done = user.shell("timeout 170 $TOWLINE --json apply --yes --wait -f web.json || { $TOWLINE why web; $TOWLINE logs web; false; } >&2");
    serde_json::from_str::<Value>(&done).unwrap()[0]["endpoint"].as_str().unwrap().into()
}

pub fn curl(user: &Sandbox, arguments: &str) -> Done {
    user.program("curl")
        .args(["-sSk", "-m", "170", "--fail-with-body"])
        .args(shlex::split(arguments).unwrap())
        .output()
        .unwrap()
        .into()
}

/// The status and the body.
pub fn get(url: &str) -> (u16, String) {
    let (address, path) =
        url.trim_start_matches("http://").split_once('/').unwrap_or((url.trim_start_matches("http://"), ""));
    let mut reply = String::new();
    let asked = TcpStream::connect(address).and_then(|mut socket| {
        socket.set_read_timeout(Some(std::time::Duration::from_secs(170)))?;
        write!(socket, "GET /{path} HTTP/1.0\r\n\r\n")?;
        socket.read_to_string(&mut reply)
    });
    let status = reply.split(' ').nth(1).and_then(|status| status.parse().ok()).filter(|_| asked.is_ok());
    (status.unwrap_or_default(), reply.split_once("\r\n\r\n").unwrap_or_default().1.trim().into())
}

pub fn field(url: &str, name: &str) -> String {
    let (status, body) = get(url);
    assert_eq!(status, 200, "{body}");
    serde_json::from_str::<Value>(&body).unwrap()[name].as_str().unwrap_or_default().into()
}

/// No request may fail meanwhile. Returns the different bodies.
#[track_caller]
pub fn under_load(url: &str, change: impl FnOnce()) -> BTreeSet<String> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    let ask = || {
        let mut replies = BTreeSet::new();
        while !is_over.load(Relaxed) {
            replies.insert(get(url));
            // It leaves the other tests some CPU.
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        replies.into_iter().chain([get(url)])
    };
    let replies: Vec<(u16, String)> = std::thread::scope(|scope| {
        let (first, askers, stop) = (get(url), [(); 3].map(|()| scope.spawn(ask)), Stop(&is_over));
        change();
        drop(stop);
        askers.into_iter().flat_map(|asker| asker.join().unwrap()).chain([first]).collect()
    });
    assert!(replies.iter().all(|(status, _)| *status == 200), "{replies:?}");
    replies.into_iter().map(|(_, body)| body).collect()
}

/// Those that have not ended.
pub fn replicas(user: &Sandbox) -> Vec<Value> {
    user.json("ps --all web").as_array().unwrap().iter().filter(|run| run["finished_at"].is_null()).cloned().collect()
}

#[track_caller]
pub fn settles_at(user: &Sandbox, number: usize) {
    until(&format!("{number} replicas"), || {
        let all = replicas(user);
        (all.len() == number && all.iter().all(|run| run["ready"] == true) && user.status("web")["ready"] == true)
            .then_some(())
    });
}

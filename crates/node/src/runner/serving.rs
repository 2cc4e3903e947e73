//! For tasks that answer requests: their port, and whether a notebook or a dev machine is in use.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use serde_json::Value;
use towline_protocol::{
    folder::NodeFolder,
    task::{DEV, TaskSpec},
};

use crate::{
    ports::{self, Claim},
    rented,
    streams::tunnel::loopbacks,
};

/// The runner reads no output meanwhile.
const PATIENCE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

fn connect(port: u16) -> Option<TcpStream> {
    loopbacks(port).iter().find_map(|address| TcpStream::connect_timeout(address, PATIENCE).ok())
}

/// Sets `PORT`, and returns the ports on which the task may answer, with the claims on them.
pub fn choose_ports(task: &mut TaskSpec, started_at: i64) -> (Vec<u16>, Vec<Claim>) {
    let Some(serving) = &task.serving else { return Default::default() };
    // Runners are forks, and would all draw the same.
    fastrand::seed(started_at as u64 ^ u64::from(std::process::id()) << 40);
    let named = task.env.get("PORT").and_then(|port| port.parse().ok());
    let claim = named.map(Claim::on).or_else(|| Claim::any(ports::SERVING).ok());
    let fixed = serving.fixed_port.map(Claim::on);
    let given = claim.as_ref().map_or(0, |claim| claim.port);
    task.env.add_missing("PORT", &given.to_string());
    let fixed = fixed.filter(|fixed| fixed.port != given);
    let ports = [given].into_iter().chain(fixed.as_ref().map(|fixed| fixed.port));
    let free = ports.map(|port| if connect(port).is_none() { port } else { 0 });
    (free.collect(), claim.into_iter().chain(fixed).collect())
}

pub struct Notebook {
    ports: Vec<u16>,
    /// None for a dev machine, which has no Jupyter.
    token: Option<String>,
    pause: Duration,
    next_look: Instant,
    /// Jupyter's own time of its last request or kernel message.
    last_activity: Value,
    /// None until Jupyter has answered.
    pub active_at: Option<Instant>,
}

impl Notebook {
    /// None unless the task is a notebook or a dev machine, with an idle limit.
    pub fn of(task: &TaskSpec, ports: Vec<u16>, node: &NodeFolder) -> Option<Self> {
        let token = task.serving.as_ref().and_then(|serving| serving.notebook_token.as_ref()?.get("TOKEN"));
        let token = if task.env.get(DEV).is_some() { None } else { Some(token?.into()) };
        let pause = (Duration::from_millis(task.limits.idle_timeout_ms?) / 4).min(LONGEST_PAUSE);
        rented::count_shells(node, &task.key);
        Some(Self { ports, token, pause, next_look: Instant::now(), last_activity: Value::Null, active_at: None })
    }

    /// None if nothing listens, and null for an answer that says nothing.
    fn ask(&self, path: &str) -> Option<Value> {
        let (mut socket, mut reply) = (self.ports.iter().copied().find_map(connect)?, String::new());
        let request = format!(
            "GET /api/{path}?no_track_activity=1 HTTP/1.0\r\nHost: localhost\r\nAuthorization: token {}\r\n\r\n",
            self.token.as_ref()?
        );
        let _ = socket.set_read_timeout(Some(PATIENCE)).and_then(|()| socket.write_all(request.as_bytes()));
        let _ = socket.take(1 << 20).read_to_string(&mut reply);
        let body = reply.split_once("\r\n\r\n").filter(|(head, _)| head.split(' ').nth(1) == Some("200"));
        Some(body.and_then(|(_, body)| serde_json::from_str(body).ok()).unwrap_or_default())
    }

    /// Returns when to look again. A Jupyter that will not say counts as in use.
    pub fn look(&mut self, node: &NodeFolder, key: &str) -> Instant {
        if Instant::now() >= self.next_look {
            if self.token.is_none() && rented::has_shell(node, key) {
                self.active_at = Some(Instant::now());
            } else if let Some((status, kernels)) = self.ask("status").zip(self.ask("kernels")) {
                let is_busy =
                    kernels.as_array().is_none_or(|all| all.iter().any(|kernel| kernel["execution_state"] == "busy"));
                let has_stirred =
                    std::mem::replace(&mut self.last_activity, status["last_activity"].clone()) != self.last_activity;
                if is_busy || has_stirred || rented::has_shell(node, key) {
                    self.active_at = Some(Instant::now());
                }
            }
            self.next_look = Instant::now() + self.pause;
        }
        self.next_look
    }
}

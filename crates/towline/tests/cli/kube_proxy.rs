//! A way to the real API server that counts requests, and that a test can break.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
};

use serde_json::{Value, json};

use crate::{kube::Namespace, sandbox::Running};

#[derive(Default)]
pub struct Rules {
    /// Each request's first line.
    pub requests: Vec<String>,
    /// Requests whose first line has one of these words get that status.
    pub refusals: Vec<(&'static str, u16)>,
    /// The only token that works.
    pub token: Option<String>,
    /// The next watches ask for a version that the API server has dropped.
    pub outdated_watches: u32,
    open: Vec<(String, TcpStream)>,
    is_over: bool,
}

pub struct Proxy {
    port: u16,
    rules: Arc<Mutex<Rules>>,
    _kubectl: Running,
}

impl Proxy {
    pub fn start(space: &Namespace) -> Self {
        let account = format!("system:serviceaccount:{}:towline", space.name);
        let kubectl = Running::start(&mut space.command(&format!("proxy --port 0 --reject-paths ^$ --as {account}")));
        kubectl.stdout.shows("\n");
        let upstream = kubectl.stdout.text().trim().rsplit(' ').next().unwrap().to_owned();
        let (listener, rules) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Rules>>::default());
        let proxy = Self { port: listener.local_addr().unwrap().port(), rules: rules.clone(), _kubectl: kubectl };
        std::thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !rules.lock().unwrap().is_over) {
                let (upstream, rules) = (upstream.clone(), rules.clone());
                std::thread::spawn(move || pass(client, &upstream, &rules));
            }
        });
        proxy
    }

    pub fn kubeconfig(&self, user: &Value) -> Value {
        json!({
            "clusters": [{"name": "proxy", "cluster": {"server": format!("http://127.0.0.1:{}", self.port)}}],
            "users": [{"name": "me", "user": user}],
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "me"}}],
        })
    }

    pub fn rules(&self) -> MutexGuard<'_, Rules> {
        self.rules.lock().unwrap()
    }

    /// Ends the requests whose first line has these words.
    pub fn cut(&self, words: &str) {
        for (_, client) in self.rules().open.extract_if(.., |(line, _)| line.contains(words)) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.rules().is_over = true;
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

/// One request on each connection.
fn pass(mut client: TcpStream, upstream: &str, rules: &Mutex<Rules>) -> std::io::Result<()> {
    let mut from = BufReader::new(client.try_clone()?);
    let mut head: Vec<String> =
        from.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let (Some(line), mut own) = (head.first().cloned(), rules.lock().unwrap()) else { return Ok(()) };
    own.requests.push(line.clone());
    let is_known = own.token.as_ref().is_none_or(|token| head.contains(&format!("authorization: Bearer {token}")));
    let refusal = own
        .refusals
        .iter()
        .find(|(words, _)| line.contains(words))
        .map(|(_, code)| *code)
        .or((!is_known).then_some(401));
    if line.contains("watch=1") && refusal.is_none() && own.outdated_watches > 0 {
        own.outdated_watches -= 1;
        head[0] = format!("{}resourceVersion=1 HTTP/1.1", line.split("resourceVersion=").next().unwrap());
    }
    own.open.push((line, client.try_clone()?));
    drop(own);
    if let Some(code) = refusal {
        let body =
            json!({"kind": "Status", "status": "Failure", "code": code, "message": "the proxy says no"}).to_string();
        write!(client, "HTTP/1.1 {code} No\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())?;
        return client.shutdown(Shutdown::Write);
    }
    head.retain(|header| !header.starts_with("authorization:"));
    head.extend((!head.iter().any(|header| header.starts_with("upgrade:"))).then(|| "connection: close".into()));
    let mut server = TcpStream::connect(upstream)?;
    write!(server, "{}\r\n\r\n", head.join("\r\n"))?;
    let mut onward = server.try_clone()?;
    std::thread::spawn(move || {
        let _ = std::io::copy(&mut from, &mut onward);
        onward.shutdown(Shutdown::Both)
    });
    let _ = std::io::copy(&mut server, &mut client);
    client.shutdown(Shutdown::Both)
}

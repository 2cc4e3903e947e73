//! Parts that go straight to or from a bucket or a model hub, by URLs that the server has signed.

use std::{
    io::{self, Read},
    sync::{Arc, LazyLock},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use ureq::{
    Agent, Body, SendBody,
    http::Response,
    tls::{Certificate, RootCerts, TlsConfig},
};

/// So many requests are under way at once.
pub(crate) const AT_ONCE: usize = 8;

/// Its URL and headers may be keys, so they are never printed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Request {
    pub url: String,
    pub headers: Vec<(String, String)>,
}

/// For TLS. Without the feature `ring`, the program has chosen its own.
pub fn choose_provider() {
    #[cfg(feature = "ring")]
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but keeps small what each node is sent")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    choose_provider();
    // An image may have no certificates, and a site may have its own.
    let own = rustls_native_certs::load_native_certs().certs;
    let roots = own.iter().chain(webpki_root_certs::TLS_SERVER_ROOT_CERTS);
    let roots = roots.map(|root| Certificate::from_der(root).to_owned()).collect();
    let tls = TlsConfig::builder().root_certs(RootCerts::Specific(Arc::new(roots)));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .max_idle_connections(2 * AT_ONCE)
        .max_idle_connections_per_host(AT_ONCE)
        .timeout_connect(Some(Duration::from_secs(10)))
        .timeout_global(Some(Duration::from_mins(15)));
    config.build().into()
});

impl Request {
    fn failed(&self, error: &ureq::Error) -> io::Error {
        let host = self.url.parse::<ureq::http::Uri>().ok().and_then(|url| url.host().map(String::from));
        let why = match error {
            ureq::Error::StatusCode(412) => "the object has changed since it was listed".into(),
            ureq::Error::BadUri(_) => "the URL cannot be used".into(),
            error => error.to_string(),
        };
        let is_final = matches!(error, ureq::Error::StatusCode(code @ 400..429) if *code != 408);
        let kind = if is_final { io::ErrorKind::PermissionDenied } else { io::ErrorKind::Other };
        io::Error::new(kind, format!("{}: {why}", host.unwrap_or_default()))
    }

    fn call(&self, range: Option<String>) -> io::Result<Response<Body>> {
        let headers = self.headers.iter().cloned().chain(range.map(|range| ("range".into(), range)));
        let request = headers.fold(AGENT.get(&self.url), |request, (name, value)| request.header(name, value));
        request.call().map_err(|error| self.failed(&error))
    }

    /// The whole object, or the range with this offset and length.
    pub fn get(&self, range: Option<(u64, u64)>) -> io::Result<impl Read + use<>> {
        let reply = self.call(range.map(|(offset, length)| format!("bytes={offset}-{}", offset + length - 1)))?;
        if range.is_some() && reply.status() != 206 {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "its server does not give parts of a file"));
        }
        Ok(reply.into_body().into_reader())
    }

    /// A page of a list, and the query that its `Link` header gives for the next. The host in that link is left out,
    /// since a mirror may name the one behind it.
    pub fn page(&self) -> io::Result<(impl Read + use<>, Option<String>)> {
        let reply = self.call(None)?;
        let links = reply.headers().get("link").and_then(|links| links.to_str().ok()).unwrap_or_default();
        let next = links.split('<').find(|link| link.contains(r#"rel="next""#));
        let query = next.and_then(|link| Some(link.split_once('>')?.0.split_once('?')?.1.to_owned()));
        Ok((reply.into_body().into_reader(), query))
    }

    /// Returns the object's entity tag.
    pub fn put(&self, length: u64, body: &mut dyn Read) -> io::Result<String> {
        let request =
            self.headers.iter().fold(AGENT.put(&self.url), |request, (name, value)| request.header(name, value));
        let reply = request.header("content-length", length).send(SendBody::from_reader(body));
        let mut reply = reply.map_err(|error| self.failed(&error))?;
        // A connection is used again only once its reply has been read.
        let _ = reply.body_mut().read_to_vec();
        Ok(reply.headers().get("etag").and_then(|tag| tag.to_str().ok()).unwrap_or_default().into())
    }
}

/// Tries again where that can help.
pub(crate) fn persist<T>(attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let pauses = backon::ExponentialBuilder::new().with_min_delay(Duration::from_millis(250));
    backon::BlockingRetryable::retry(attempt, pauses).when(|error| error.kind() == io::ErrorKind::Other).call()
}

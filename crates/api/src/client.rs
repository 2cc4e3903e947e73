//! The client: one method for each route.

use std::{error::Error, path::Path};

use bytes::BytesMut;
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;

use crate::{
    Cancellation, Event, Failure, Listing, Node, PREFIX, Patience, Plan, Run, Scope, Server, Submit, Submitted,
    VERSION, Why,
    log::{self, Frame, LogQuery},
};

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// Nothing was sent.
    #[error("cannot reach the server: {0}")]
    Unreachable(String),
    /// The request may or may not have been carried out.
    #[error("the connection to the server broke: {0}")]
    Cut(String),
    #[error("{}", .0.message)]
    Refused(Failure),
    #[error(
        "the server's reply makes no sense to Towline {VERSION}: {0}; upgrade whichever is older (see `towline server status`)"
    )]
    Garbled(String),
}

impl From<reqwest::Error> for ClientError {
    fn from(error: reqwest::Error) -> Self {
        let root = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source())
            .last()
            .map(ToString::to_string);
        if error.is_connect() {
            Self::Unreachable(root.unwrap_or_default())
        } else {
            Self::Cut(root.unwrap_or_default())
        }
    }
}

type Result<T> = std::result::Result<T, ClientError>;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    base: Url,
    scope: Scope,
}

impl Client {
    /// Names of runs are looked up in `project`.
    pub fn on_socket(socket: &Path, project: Option<String>) -> Self {
        let http = reqwest::Client::builder().unix_socket(socket).no_proxy().build().expect("nothing here can fail");
        let base = format!("http://localhost{PREFIX}").parse().expect("a valid URL");
        Self { http, base, scope: Scope { project } }
    }

    pub async fn submit(&self, submit: &Submit) -> Result<Submitted> {
        json(self.request(Method::POST, &["runs"]).json(submit)).await
    }

    pub async fn plan(&self, submit: &Submit) -> Result<Plan> {
        json(self.request(Method::POST, &["plans"]).json(submit)).await
    }

    pub async fn list(&self, listing: &Listing) -> Result<Vec<Run>> {
        json(self.request(Method::GET, &["runs"]).query(listing)).await
    }

    pub async fn run(&self, run: &str) -> Result<Run> {
        json(self.scoped(Method::GET, &["runs", run])).await
    }

    pub async fn job(&self, run: &str) -> Result<serde_json::Value> {
        json(self.scoped(Method::GET, &["runs", run, "job"])).await
    }

    pub async fn events(&self, run: &str) -> Result<Vec<Event>> {
        json(self.scoped(Method::GET, &["runs", run, "events"])).await
    }

    pub async fn why(&self, run: &str) -> Result<Why> {
        json(self.scoped(Method::GET, &["runs", run, "why"])).await
    }

    /// Answers when the run has finished, the time is up, or the server stops.
    pub async fn wait(&self, run: &str, timeout: Option<f64>) -> Result<Run> {
        json(self.scoped(Method::GET, &["runs", run, "wait"]).query(&Patience { timeout })).await
    }

    pub async fn logs(&self, run: &str, query: &LogQuery) -> Result<LogStream> {
        let response = send(self.scoped(Method::GET, &["runs", run, "logs"]).query(query)).await?;
        Ok(LogStream { response, buffer: BytesMut::new() })
    }

    pub async fn cancel(&self, cancellation: &Cancellation) -> Result<Vec<Run>> {
        json(self.scoped(Method::POST, &["cancellations"]).json(cancellation)).await
    }

    pub async fn retry(&self, run: &str) -> Result<Run> {
        json(self.scoped(Method::POST, &["runs", run, "retry"])).await
    }

    pub async fn remove(&self, run: &str) -> Result<Run> {
        json(self.scoped(Method::DELETE, &["runs", run])).await
    }

    pub async fn nodes(&self) -> Result<Vec<Node>> {
        json(self.request(Method::GET, &["nodes"])).await
    }

    pub async fn server(&self) -> Result<Server> {
        json(self.request(Method::GET, &["server"])).await
    }

    pub async fn stop_server(&self) -> Result<()> {
        send(self.request(Method::POST, &["server", "stop"])).await.map(drop)
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        // These would vanish from a path, and the request would go to another route.
        let path = path.iter().map(|segment| if ["", ".", ".."].contains(segment) { " " } else { segment });
        url.path_segments_mut().expect("an HTTP URL has a path").extend(path);
        self.http.request(method, url)
    }

    fn scoped(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.request(method, path).query(&self.scope)
    }
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let failure = serde_json::from_slice(&response.bytes().await?);
    Err(failure.map_or_else(|_| ClientError::Garbled(format!("status {status}")), ClientError::Refused))
}

async fn json<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    serde_json::from_slice(&send(request).await?.bytes().await?)
        .map_err(|error| ClientError::Garbled(error.to_string()))
}

pub struct LogStream {
    response: Response,
    buffer: BytesMut,
}

impl LogStream {
    /// The next frame, if it has already come.
    pub fn buffered(&mut self) -> Option<Frame> {
        log::decode(&mut self.buffer)
    }

    /// The stream ends with a frame that says so. Without one it was cut.
    pub async fn next(&mut self) -> Result<Frame> {
        loop {
            if let Some(frame) = self.buffered() {
                return Ok(frame);
            }
            let chunk = self.response.chunk().await?.ok_or_else(|| ClientError::Cut("the log ended early".into()))?;
            self.buffer.extend_from_slice(&chunk);
        }
    }
}

//! Copies a run's output to stdout and stderr, and picks up where it was when the connection breaks.

use std::io::Write;

use towline_api::{
    ClientError, Run,
    log::{Cursor, Format, Kind, LogQuery},
};

use crate::{connection::Connection, output};

/// What a command does with the parts of the stream.
pub trait Viewer {
    async fn output(&mut self, kind: Kind, bytes: &[u8]) {
        write(kind, bytes);
    }
    fn note(&mut self, text: &str);
    async fn run(&mut self, _run: &Run) {}
}

pub fn write(kind: Kind, bytes: &[u8]) {
    if kind == Kind::Stdout {
        output::print_exactly(bytes);
    } else {
        let _ = std::io::stderr().write_all(bytes);
    }
}

/// Returns the run as it was when the stream ended.
pub async fn follow(
    connection: &Connection,
    id: &str,
    query: LogQuery,
    viewer: &mut impl Viewer,
) -> anyhow::Result<Run> {
    let mut query = LogQuery { format: Some(Format::Frames), ..query };
    let mut cursor = Cursor::default();
    let mut fruitless = 0;
    loop {
        let before = cursor;
        let error = match copy(connection, id, &query, &mut cursor, viewer).await {
            Ok(run) => return Ok(run),
            Err(error) => error,
        };
        // A server that is up and cuts the stream at one place again and again cannot read the log.
        let pid = connection.home.daemon().map(|daemon| daemon.pid);
        connection.recover(error).await?;
        let stuck = cursor == before && pid.is_some() && pid == connection.home.daemon().map(|daemon| daemon.pid);
        fruitless = if stuck { fruitless + 1 } else { 0 };
        anyhow::ensure!(
            fruitless < 100,
            "the server cannot read the log; {} says why",
            connection.home.server_log().display()
        );
        query.cursor = (cursor != Cursor::default()).then(|| cursor.to_string());
    }
}

async fn copy(
    connection: &Connection,
    id: &str,
    query: &LogQuery,
    cursor: &mut Cursor,
    viewer: &mut impl Viewer,
) -> Result<Run, ClientError> {
    let mut stream = connection.client.logs(id, query).await?;
    let mut next = None;
    loop {
        let frame = match next.take() {
            Some(frame) => frame,
            None => stream.next().await?,
        };
        *cursor = frame.cursor;
        let run = || serde_json::from_slice(&frame.payload).map_err(|error| ClientError::Garbled(error.to_string()));
        match frame.kind {
            Some(kind @ (Kind::Stdout | Kind::Stderr)) => {
                // One write for all that has come, since a job may have written it a line at a time.
                let mut bytes = frame.payload.to_vec();
                next = stream.buffered();
                while let Some(more) = next.take_if(|more| more.kind == frame.kind) {
                    bytes.extend_from_slice(&more.payload);
                    (*cursor, next) = (more.cursor, stream.buffered());
                }
                viewer.output(kind, &bytes).await;
            }
            Some(Kind::Note) => viewer.note(&output::plain(&String::from_utf8_lossy(&frame.payload))),
            Some(Kind::Run) => viewer.run(&run()?).await,
            Some(Kind::End) => return run(),
            None => {}
        }
    }
}

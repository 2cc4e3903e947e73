//! `logs`: a run's output.

use std::io::IsTerminal;

use serde_json::json;
use towline_api::log::{Kind, LogQuery};

use super::Exit;
use crate::{
    args::LogsArgs,
    connection::Connection,
    follow::{Viewer, follow},
    output,
};

pub async fn logs(connection: &Connection, args: &LogsArgs, json: bool) -> Exit {
    // By id from here on, since a name may pass to a newer run while this one is followed.
    let run = connection.call(async |client| client.run(&args.run).await).await?;
    let query = LogQuery { follow: Some(args.follow), node: args.node, tail: args.tail, ..LogQuery::default() };
    if json {
        let mut lines = JsonLines::default();
        follow(connection, &run.id, query, &mut lines).await?;
        lines.finish();
    } else {
        let run = follow(connection, &run.id, query, &mut Bytes).await?;
        if args.follow || run.state == "queued" {
            Bytes.note(&output::standing(&run));
        }
    }
    Ok(0)
}

/// Off a terminal, stderr holds the job's bytes and nothing else.
struct Bytes;

impl Viewer for Bytes {
    fn note(&mut self, text: &str) {
        if std::io::stderr().is_terminal() {
            output::say(text);
        }
    }
}

/// One JSON object for each piece of output. Holds, for each stream, the start of a character that was cut in two.
#[derive(Default)]
struct JsonLines([Vec<u8>; 2]);

impl JsonLines {
    fn print(stream: &str, bytes: &[u8]) {
        if !bytes.is_empty() {
            output::print_exactly(
                format!("{}\n", json!({"stream": stream, "text": String::from_utf8_lossy(bytes)})).as_bytes(),
            );
        }
    }

    fn finish(self) {
        Self::print("stdout", &self.0[0]);
        Self::print("stderr", &self.0[1]);
    }
}

impl Viewer for JsonLines {
    async fn output(&mut self, kind: Kind, bytes: &[u8]) {
        let (stream, held) = if kind == Kind::Stdout { ("stdout", &mut self.0[0]) } else { ("stderr", &mut self.0[1]) };
        held.extend_from_slice(bytes);
        let last = held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let cut =
            if std::str::from_utf8(last).is_err_and(|error| error.error_len().is_none()) { last.len() } else { 0 };
        let rest = held.split_off(held.len() - cut);
        Self::print(stream, &std::mem::replace(held, rest));
    }

    fn note(&mut self, text: &str) {
        Self::print("towline", text.as_bytes());
    }
}

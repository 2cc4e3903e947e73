//! Copies one pod's log from Run:ai's cluster, and takes the wrapper's last words out of it.

use std::{io, sync::Arc, time::Duration};

use futures_util::StreamExt;
use memchr::memmem;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::Session;
use crate::cluster::log::LogCopy;

/// The cluster pings every 30 s.
const SILENCE: Duration = Duration::from_secs(95);
const RETRY: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));
/// Of reading the log of a pod that has ended.
const TRIES: u32 = 4;
const LONGEST_WORDS: usize = 8 << 10;

/// Splits a stream at the marker, however its pieces are cut.
struct Splitter {
    marker: Vec<u8>,
    held: Vec<u8>,
    has_marker: bool,
}

impl Splitter {
    /// Returns the output that can be let out now.
    fn pass(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(bytes);
        if self.has_marker {
            self.held.truncate(LONGEST_WORDS);
            return Vec::new();
        }
        let found = memmem::find(&self.held, &self.marker);
        let near_end = self.held.len().saturating_sub(self.marker.len())..self.held.len();
        let end = found
            .or(near_end.into_iter().find(|at| self.marker.starts_with(&self.held[*at..])))
            .unwrap_or(self.held.len());
        self.has_marker = found.is_some();
        let output = self.held.drain(..end).collect();
        self.held.drain(..found.map_or(0, |_| self.marker.len()));
        output
    }
}

pub struct Copier {
    pub session: Arc<Session>,
    /// Up to `logs`, and what follows that.
    pub url: (String, String),
    pub marker: String,
    pub copy: LogCopy,
    /// Closed once the pod has ended.
    pub is_over: watch::Receiver<()>,
    pub last_output: Arc<watch::Sender<Instant>>,
}

impl Copier {
    /// Gives the last words, if there were any, or why the log cannot be read.
    pub async fn run(mut self) -> io::Result<Option<Vec<u8>>> {
        let (mut pause, mut tries) = (RETRY.0, 0);
        let result = loop {
            let was_over = self.is_over.has_changed().is_err();
            let mut splitter = Splitter { marker: self.marker.clone().into(), held: Vec::new(), has_marker: false };
            let result = self.read(&mut splitter, was_over).await;
            tries += u32::from(was_over);
            if splitter.has_marker && (result.is_ok() || tries == TRIES) {
                break Ok(Some(splitter.held));
            } else if was_over && (result.is_ok() || tries == TRIES) {
                break self.copy.take(&splitter.held, true).and(result).map(|()| None);
            }
            self.session.hurry.notify_one();
            tokio::select! {
                () = sleep(if was_over { RETRY.0 } else { pause }) => pause = (pause * 2).min(RETRY.1),
                _ = self.is_over.changed(), if !was_over => {}
            }
        };
        self.copy.close().and(result)
    }

    /// A stream gives nothing twice, so each begins with the whole log.
    async fn read(&mut self, splitter: &mut Splitter, is_over: bool) -> io::Result<()> {
        let (api, (base, query)) = (&self.session.api, &self.url);
        let known = if is_over || !self.copy.is_empty()? {
            api.download(&format!("{base}/download?{query}")).await?
        } else {
            Vec::new()
        };
        self.copy.begin(&known[..memmem::find(&known, &splitter.marker).unwrap_or(known.len())])?;
        if is_over {
            return self.copy.take(&splitter.pass(&known), false);
        }
        let mut socket = api.socket(&format!("{base}?{query}&follow=true")).await?;
        while let Some(message) = timeout(SILENCE, socket.next()).await?.transpose().map_err(io::Error::other)? {
            if message.is_binary() || message.is_text() {
                self.copy.take(&splitter.pass(&message.into_data()), false)?;
                self.last_output.send_replace(Instant::now());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_words_are_found_wherever_the_stream_is_cut() {
        let stream = b"out\x1eput\x1ek 50%\r\x1ekey 3 ended\nwarning\n";
        for size in 1..stream.len() {
            let mut splitter = Splitter { marker: b"\x1ekey ".into(), held: Vec::new(), has_marker: false };
            let output: Vec<u8> = stream.chunks(size).flat_map(|piece| splitter.pass(piece)).collect();
            assert_eq!((&output[..], &splitter.held[..]), (&b"out\x1eput\x1ek 50%\r"[..], &b"3 ended\nwarning\n"[..]));
        }
    }
}

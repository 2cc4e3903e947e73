//! Brings a run's files into a folder. What has come stays when that breaks off, and the next try goes on from there.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read},
    path::Path,
    sync::Mutex,
};

use anyhow::Context;
use bytes::{Buf, Bytes};
use indicatif::ProgressBar;
use tokio::runtime::Handle;
use towline_api::{Client, Download, Folder, Run, Span};
use towline_files::{Assembly, Entry, Kind, Manifest, Part, folder, transfer::Sink};
use towline_protocol::locked;

use crate::{connection::Connection, output};

const AT_ONCE: usize = 4;
const MOST_NAMED: usize = 5;

struct Job {
    client: Client,
    runtime: Handle,
    run: String,
    which: Folder,
    bar: ProgressBar,
}

/// No file is left half-written, and none is written through a link.
pub async fn download(
    connection: &Connection,
    run: &Run,
    which: Folder,
    manifest: &Manifest,
    to: &Path,
) -> anyhow::Result<()> {
    let to = fs::create_dir_all(to)
        .and_then(|()| to.canonicalize())
        .with_context(|| format!("cannot write in {}", to.display()))?;
    let bar = output::transfer_bar("downloading", manifest.bytes());
    let job = Job {
        client: connection.client.clone(),
        runtime: Handle::current(),
        run: run.id.clone(),
        which,
        bar: bar.clone(),
    };
    let manifest = manifest.clone();
    let result = tokio::task::spawn_blocking(move || job.fetch(&manifest, &to)).await?;
    bar.finish_and_clear();
    result
}

impl Job {
    fn fetch(&self, manifest: &Manifest, to: &Path) -> anyhow::Result<()> {
        // A time with nanoseconds tells a file that has come before from any other.
        let has_come = |entry: &Entry| {
            let path = to.join(&entry.path);
            entry.modified % 1_000_000_000 != 0
                && entry.is_at(&path)
                && path.canonicalize().is_ok_and(|real| real == path)
        };
        let is_chosen = |entry: &Entry| entry.kind != Kind::File || !has_come(entry);
        let assembly = Assembly::open(&to.join("files"), manifest, is_chosen)?.for_later();
        let missing = assembly.missing();
        self.bar.set_position(manifest.bytes() - missing.iter().map(|part| part.length).sum::<u64>());
        let (parts, failed) = (Mutex::new(missing.into_iter()), Mutex::new(BTreeMap::new()));
        let work = || {
            while let Some(part) = { locked(&parts).next() } {
                let is_hopeless = locked(&failed).contains_key(&part.entry.path);
                if !is_hopeless && let Err(error) = self.take(&assembly, &part).or_else(|_| self.take(&assembly, &part))
                {
                    locked(&failed).insert(&part.entry.path, error);
                }
            }
        };
        std::thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(work))));
        assembly.hand_over(|tree| folder::move_into(tree, to))?;
        let failed = locked(&failed);
        for (path, error) in failed.iter().take(MOST_NAMED) {
            self.bar.suspend(|| output::warn(output::plain(&format!("{path} has not come: {error}"))));
        }
        let files = towline_core::value::words::count(failed.len(), "file");
        anyhow::ensure!(
            failed.is_empty(),
            "{files} could not be fetched; the same command goes on from where this stopped"
        );
        Ok(())
    }

    fn take(&self, assembly: &Assembly<'_>, part: &Part<'_>) -> io::Result<()> {
        if part.length == 0 {
            return assembly.take(part, &mut io::empty());
        }
        let span = Span { offset: Some(part.offset), length: Some(part.length) };
        let body = self
            .runtime
            .block_on(self.client.output(&self.run, self.which, &part.entry.path, span))
            .map_err(io::Error::other)?;
        assembly.take(part, &mut self.bar.wrap_read(Body(body, Bytes::new(), &self.runtime)))
    }
}

/// A download, and what has not been read of its last chunk.
struct Body<'a>(Download, Bytes, &'a Handle);

impl Read for Body<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.is_empty() {
            self.1 = self.2.block_on(self.0.chunk()).map_err(io::Error::other)?.unwrap_or_default();
        }
        (&mut self.1).reader().read(buffer)
    }
}

//! The server's copies of a remote node's spools.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use towline_core::run::Part;
use towline_files::at;
use towline_protocol::spool::Reader;

/// Smaller writes only fill the page cache, which is not worth another thread.
const SMALL: usize = 16 << 10;

pub struct Spools {
    folder: PathBuf,
    open: HashMap<Part, Arc<File>>,
}

impl Spools {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, open: HashMap::new() }
    }

    /// How much of the spool is here.
    pub fn length(folder: &Path, part: Part) -> u64 {
        fs::metadata(folder.join(part.to_string())).map_or(0, |file| file.len())
    }

    /// Whether the copy has its exit record. It may have got that from elsewhere than the node's spool.
    pub fn is_whole(folder: &Path, part: Part) -> bool {
        File::open(folder.join(part.to_string())).and_then(|file| Reader(&file).exit()).is_ok_and(|exit| exit.is_some())
    }

    /// The file exists before the start is told, so that a follower has something to watch.
    pub fn open(&mut self, part: Part) -> io::Result<Arc<File>> {
        let path = self.folder.join(part.to_string());
        Ok(match self.open.entry(part) {
            Entry::Occupied(file) => file.get().clone(),
            Entry::Vacant(place) => place
                .insert(File::options().write(true).create(true).truncate(false).open(&path).map_err(at(&path))?.into())
                .clone(),
        })
    }

    pub async fn write(&mut self, part: Part, offset: u64, chunk: Vec<u8>) -> io::Result<()> {
        let file = self.open(part)?;
        if chunk.len() <= SMALL {
            file.write_all_at(&chunk, offset)
        } else {
            tokio::task::spawn_blocking(move || file.write_all_at(&chunk, offset)).await?
        }
    }

    /// The node deletes its spool once the end is recorded, so the copy must be on disk by then.
    pub fn close(&mut self, part: Part, worth_keeping: bool) -> impl Future<Output = ()> + use<> {
        let (file, path) = (self.open.remove(&part), self.folder.join(part.to_string()));
        async move {
            let _ = match file {
                Some(file) if worth_keeping => {
                    tokio::task::spawn_blocking(move || file.sync_data()).await.map(drop).map_err(io::Error::other)
                }
                Some(_) => fs::remove_file(path),
                None => Ok(()),
            };
        }
    }
}

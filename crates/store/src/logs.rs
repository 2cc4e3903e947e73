//! Where logs lie: one spool for each part of a run.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use towline_core::run::Part;
use towline_protocol::folder::NodeFolder;

use crate::{Error, Result};

#[derive(Clone)]
pub struct Logs {
    /// The `local` agent's folder. Its spools are read in place, and it moves them to `kept` when they end.
    pub local: NodeFolder,
    pub kept: PathBuf,
}

impl Logs {
    pub(crate) fn open(home: &Path) -> Result<Self> {
        let kept = home.join("logs");
        fs::create_dir_all(&kept).map_err(Error::file(&kept))?;
        Ok(Self { local: NodeFolder(home.join("node")), kept })
    }

    /// In the order that a spool moves in, so that one that moves meanwhile is still found.
    fn places(&self, part: Part) -> [PathBuf; 2] {
        [self.local.spools(), self.kept.clone()].map(|folder| folder.join(part.to_string()))
    }

    /// None if the part has not started, or ended without output.
    pub fn read(&self, part: Part) -> io::Result<Option<File>> {
        let mut files = self.places(part).into_iter().map(File::open);
        files.find(|file| !matches!(file, Err(error) if error.kind() == ErrorKind::NotFound)).transpose()
    }

    pub fn remove(&self, part: Part) -> Result<()> {
        for path in self.places(part) {
            match fs::remove_file(&path) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(Error::file(&path)(error)),
                _ => {}
            }
        }
        Ok(())
    }
}

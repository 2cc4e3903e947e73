//! The layout of the folder that a node keeps its work in.

use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct NodeFolder(pub PathBuf);

impl NodeFolder {
    /// One spool for each task, named by its key, from its start until the server releases it.
    pub fn spools(&self) -> PathBuf {
        self.0.join("spool")
    }

    pub fn checkpoint(&self, run: &str) -> PathBuf {
        self.0.join("checkpoints").join(run)
    }

    pub fn output(&self, run: &str) -> PathBuf {
        self.0.join("outputs").join(run)
    }
}

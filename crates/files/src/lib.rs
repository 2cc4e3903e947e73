//! File trees on their way between machines: code, checkpoints and outputs.
//!
//! A [`Manifest`] lists a tree. Code is kept by content in [`Snapshots`]. Results are large and change in place, so
//! they are plain folders, compared by size and time.

mod digest;
pub mod folder;
mod manifest;
mod snapshots;
pub mod transfer;

use std::{fs, io, path::Path};

pub use digest::Digest;
pub use manifest::{Entry, Kind, MAX_ENTRIES, MAX_MANIFEST, Manifest};
pub use snapshots::{Snapshots, hash_file};

/// Begins the name of a folder that a transfer is still filling.
pub const ARRIVING: &str = ".arriving-";

/// The bytes of a disk: those that this user may still fill, and all of them.
#[derive(Clone, Copy)]
pub struct Space {
    pub free: u64,
    pub total: u64,
}

/// Of the disk that the path is on.
pub fn space(path: &Path) -> Option<Space> {
    let disk = nix::sys::statvfs::statvfs(path).ok()?;
    Some(Space { free: disk.blocks_available() * disk.fragment_size(), total: disk.blocks() * disk.fragment_size() })
}

/// Puts the path into an error, which the system leaves out.
pub fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Removes a file, a link or a whole folder. What is not there is no error.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path).map_err(at(path)),
        Ok(_) => fs::remove_file(path).map_err(at(path)),
        Err(_) => Ok(()),
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

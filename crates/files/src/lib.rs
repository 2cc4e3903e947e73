//! File trees, and how they move between machines: code, inputs, checkpoints and outputs alike.
//!
//! A [`Manifest`] lists a tree, and divides its files into [`Part`]s. A [`transfer`] moves the parts that the receiver
//! lacks, into a [`ContentStore`], a folder's [`Assembly`], or a bucket.

mod assembly;
pub mod checkpoint;
mod chunks;
mod cores;
mod digest;
mod disk;
pub mod folder;
mod frames;
pub mod kinds;
mod links;
mod manifest;
mod parts;
mod store;
pub mod transfer;
pub mod web;
mod writing;

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

pub use assembly::Assembly;
pub use chunks::{Chunk, with_chunks};
pub use digest::{Digest, hash_file, hash_files};
pub use disk::{Allowance, Space, check_room, space, weigh};
pub use manifest::{Entry, Kind, MAX_ENTRIES, MAX_MANIFEST, Manifest};
pub use parts::Part;
use serde::{Serialize, de::DeserializeOwned};
pub use store::ContentStore;

/// Begins the name of a folder that a transfer is still filling.
pub const ARRIVING: &str = ".arriving-";

/// Puts the path into an error, which the system leaves out.
pub fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Removes a file, a link or a whole folder, also one that is read-only. What is not there is no error.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => {
            fs::remove_dir_all(path).or_else(|_| make_writable(path).and_then(|()| fs::remove_dir_all(path)))
        }
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
    .map_err(at(path))
}

fn make_writable(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, PermissionsExt::from_mode(0o700))?;
    let mut below = listing(folder).filter(|item| item.file_type().is_ok_and(|kind| kind.is_dir()));
    below.try_for_each(|item| make_writable(&item.path()))
}

/// The entries of a folder. One that cannot be read has none.
pub fn listing(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// None if there is no such file.
pub fn read_record<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).map_err(at(path)),
    }
}

/// Replaces the file in one step, which outlasts a power cut.
pub fn write_record(path: &Path, record: &impl Serialize) -> io::Result<()> {
    let (folder, draft) = (path.parent().unwrap_or(path), path.with_extension(format!("{}.draft", fastrand::u64(..))));
    let write = || {
        fs::create_dir_all(folder)?;
        let mut file = File::create_new(&draft)?;
        file.write_all(&serde_json::to_vec(record)?)?;
        file.sync_data()?;
        fs::rename(&draft, path)?;
        File::open(folder)?.sync_all()
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft))).map_err(at(path))
}

/// Takes the lock in this file, which lasts as long as the result. Lustre and NFS may be mounted without locks, and
/// there it goes on without.
pub fn lock(path: &Path, how: fn(&File) -> io::Result<()>) -> io::Result<File> {
    fs::create_dir_all(path.parent().unwrap_or(path)).map_err(at(path))?;
    let file = File::options().read(true).append(true).create(true).open(path).map_err(at(path))?;
    match how(&file) {
        Err(error) if error.kind() != io::ErrorKind::Unsupported && error.raw_os_error() != Some(nix::libc::ENOLCK) => {
            Err(error)
        }
        _ => Ok(file),
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

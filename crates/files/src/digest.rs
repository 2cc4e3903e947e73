//! The hashes of whole files, and one for all the files of a folder.

use std::{fs::File, io, path::Path};

use blake3::{
    Hasher,
    hazmat::{self, ChainingValue, HasherExt, Mode},
};
use serde::{Deserialize, Serialize};

use crate::{
    Entry, Manifest, Part, at,
    cores::{on_all_cores, stretches},
    transfer::open_at,
};

/// BLAKE3 is a tree. A larger file is hashed in subtrees of this size, which is a power of two.
const SUBTREE: u64 = 16 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Digest {
    pub files: u64,
    pub bytes: u64,
    pub hash: Option<String>,
}

impl Digest {
    /// Hashing holds the job's GPUs, so past this it is left out.
    pub const LARGEST: u64 = 64 << 30;

    /// The hash is the BLAKE3 of what `b3sum` prints for the files, sorted by path. None if there are none.
    pub fn of(folder: &Path, largest: u64) -> Option<Self> {
        let manifest = Manifest::scan(folder).ok()?;
        let (files, bytes): (Vec<&Entry>, _) = (manifest.files().collect(), manifest.bytes());
        let hash = || {
            let mut all = Hasher::new();
            for (hash, entry) in hash_files(folder, &files).ok()?.iter().zip(&files) {
                all.update(format!("{hash}  {}\n", entry.path).as_bytes());
            }
            Some(format!("blake3:{}", all.finalize().to_hex()))
        };
        let hash = (!files.is_empty()).then(|| (bytes <= largest).then(hash).flatten())?;
        Some(Self { files: files.len() as u64, bytes, hash })
    }
}

fn hash_whole(path: &Path) -> io::Result<blake3::Hash> {
    File::open(path).and_then(|file| Ok(Hasher::new().update_reader(file)?.finalize())).map_err(at(path))
}

pub fn hash_file(path: &Path) -> io::Result<String> {
    Ok(hash_whole(path)?.to_hex().to_string())
}

/// What [`hash_file`] gives for each.
pub fn hash_files(root: &Path, files: &[&Entry]) -> io::Result<Vec<String>> {
    let subtrees = files.iter().flat_map(|entry| {
        stretches(entry.size, SUBTREE).map(|(offset, length)| Part { place: 0, entry, offset, length, hash: "" })
    });
    let hash = |part: &Part<'_>| {
        let (path, mut hasher) = (root.join(&part.entry.path), Hasher::new());
        if part.is_whole_file() {
            return hash_whole(&path).map(ChainingValue::from);
        }
        hasher.set_input_offset(part.offset);
        part.copy(&mut open_at(&path, part)?, |_, block| io::Write::write_all(&mut hasher, block))?;
        Ok(hasher.finalize_non_root())
    };
    let hashes = on_all_cores(&subtrees.collect::<Vec<_>>(), files.iter().map(|entry| entry.size).sum(), hash)?;
    let mut rest = &hashes[..];
    let whole = |entry: &&Entry| {
        let own;
        (own, rest) = rest.split_at(stretches(entry.size, SUBTREE).count());
        let hash = match halves(own) {
            Some([left, right]) => hazmat::merge_subtrees_root(&left, &right, Mode::Hash),
            None => own[0].into(),
        };
        hash.to_hex().to_string()
    };
    Ok(files.iter().map(whole).collect())
}

/// The two subtrees that these make. None for a single one.
fn halves(subtrees: &[ChainingValue]) -> Option<[ChainingValue; 2]> {
    let merge = |half: &[ChainingValue]| {
        halves(half).map_or(half[0], |[left, right]| hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash))
    };
    let (left, right) = subtrees.split_at(subtrees.len().next_power_of_two() / 2);
    (!left.is_empty()).then(|| [merge(left), merge(right)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_have_the_same_hashes_in_subtrees() {
        let (folder, subtree) = (tempfile::tempdir().unwrap(), SUBTREE as usize);
        let mut bytes = vec![0; 4 * subtree + 1025];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        let sizes = [subtree + 1, 0, subtree, 2 * subtree, 7, 2 * subtree + 1, bytes.len()];
        for (name, size) in sizes.iter().enumerate() {
            std::fs::write(folder.path().join(name.to_string()), &bytes[..*size]).unwrap();
        }
        let manifest = Manifest::scan(folder.path()).unwrap();
        let hashes = || hash_files(folder.path(), &manifest.files().collect::<Vec<_>>());
        assert_eq!(hashes().unwrap(), sizes.map(|size| Manifest::id(&bytes[..size])));
        std::fs::write(folder.path().join("0"), "shorter").unwrap();
        assert_eq!(hashes().unwrap_err().to_string(), "0 was cut short");
    }
}

//! Cuts large files where their content says, so that bytes that have only moved within one give the same chunks again.

use std::{fs::File, io, os::unix::fs::FileExt, path::PathBuf};

use fastcdc::v2020::{FastCDC, MAXIMUM_MAX, MINIMUM_MIN, Normalization};
use serde::{Deserialize, Serialize};

use crate::{
    Entry, Kind, Manifest, at,
    cores::{on_all_cores, stretches},
    folder::is_zero,
    manifest::modified,
    parts::BLOCK,
};

/// A file's chunks are about this large: the first up to 2 GiB, and then growing with it, to keep manifests short.
const AVERAGE: (u64, u64) = (512 << 10, 4 << 20);
/// One core cuts about so many chunks in a row. At the ends of such a stretch, bytes that have moved give a few new ones.
const STRETCH: u64 = 256;

/// A length, and the BLAKE3 of those bytes. A hole has no hash.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Chunk(pub u64, pub String);

fn average(entry: &Entry) -> u64 {
    (entry.size / 4096).next_power_of_two().clamp(AVERAGE.0, AVERAGE.1)
}

/// Gives each file that has no hashes yet its chunks, or one hash if it is small.
pub fn with_chunks(mut entries: Vec<Entry>, locate: impl Fn(&Entry) -> PathBuf + Sync) -> io::Result<Manifest> {
    let is_new = |entry: &Entry| entry.kind == Kind::File && !entry.has_hashes();
    let new = entries.iter().enumerate().filter(|(_, entry)| is_new(entry));
    let all: Vec<_> = new
        .flat_map(|(place, entry)| stretches(entry.size, STRETCH * average(entry)).map(move |own| (place, own)))
        .collect();
    let cut = on_all_cores(&all, all.iter().map(|(_, (_, length))| length).sum(), |(place, (offset, length))| {
        let (entry, path) = (&entries[*place], locate(&entries[*place]));
        let file = File::open(&path).map_err(at(&path))?;
        match cut(&file, *offset, offset + length, average(entry)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(entry.changed()),
            Ok(_) if entry.modified != 0 && modified(&file.metadata()?) != entry.modified => Err(entry.changed()),
            chunks => chunks.map_err(at(&path)),
        }
    })?;
    for ((place, (offset, length)), chunks) in all.into_iter().zip(cut) {
        let entry = &mut entries[place];
        for chunk in chunks {
            match entry.chunks.last_mut().filter(|last| last.1.is_empty() && chunk.1.is_empty()) {
                Some(hole) => hole.0 += chunk.0,
                None => entry.chunks.push(chunk),
            }
        }
        match &entry.chunks[..] {
            _ if offset + length < entry.size => {}
            [] => entry.hash = Manifest::id(b""),
            [Chunk(_, hash)] if !hash.is_empty() => entry.hash = entry.chunks.remove(0).1,
            _ => {}
        }
    }
    Manifest::new(entries)
}

/// Holds one block at a time, however large the chunks are. A chunk has at least half the average.
fn cut(file: &File, mut start: u64, end: u64, average: u64) -> io::Result<Vec<Chunk>> {
    let (mut block, mut chunks) = (vec![0; BLOCK.min(end - start) as usize], Vec::new());
    while start < end {
        let (mut length, mut hasher, mut is_hole) = (0, blake3::Hasher::new(), true);
        while start + length < end && length < 4 * average {
            let block = &mut block[..BLOCK.min(end - start - length) as usize];
            file.read_exact_at(block, start + length)?;
            let used = if length < average / 2 { block.len() } else { before_cut(block, average / 2) };
            is_hole &= is_zero(&block[..used]);
            hasher.update(&block[..used]);
            length += used as u64;
            if used < block.len() {
                break;
            }
        }
        chunks.push(Chunk(length, if is_hole { String::new() } else { hasher.finalize().to_hex().to_string() }));
        start += length;
    }
    Ok(chunks)
}

/// How many of the block's bytes come before a cut, where one is expected in every so many.
fn before_cut(block: &[u8], every: u64) -> usize {
    FastCDC::with_level(block, MINIMUM_MIN, every as u32, MAXIMUM_MAX, Normalization::Level0).cut(0, block.len()).1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunked(bytes: &[u8], size: u64) -> io::Result<Entry> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let entry = Entry { path: "file".into(), size, ..Entry::default() };
        Ok(with_chunks(vec![entry], |_| file.path().into())?.entries()[0].clone())
    }

    #[test]
    fn bytes_that_have_only_moved_keep_their_chunks() {
        let mut bytes = vec![0; 24 << 20];
        fastrand::Rng::with_seed(1).fill(&mut bytes[..16 << 20]);
        let [before, after] = [&bytes, &[b"a longer header", &bytes[..]].concat()]
            .map(|bytes| chunked(bytes, bytes.len() as u64).unwrap().chunks);
        assert!((24..40).contains(&before.len()), "{}", before.len());
        assert_eq!(after.iter().filter(|chunk| !before.contains(chunk)).count(), 1);
        assert!(before.last().is_some_and(|Chunk(length, hash)| hash.is_empty() && *length > 5 << 20));
    }

    #[test]
    fn stretches_join_in_their_order_and_so_do_their_holes() {
        let stretch = (STRETCH * AVERAGE.0) as usize;
        let mut bytes = vec![0; 2 * stretch + 5];
        fastrand::Rng::with_seed(1).fill(&mut bytes[stretch - (2 << 20)..stretch + (2 << 20)]);
        let entry = chunked(&bytes, bytes.len() as u64).unwrap();
        let mut again = vec![0; bytes.len()];
        for (offset, length, hash) in entry.pieces() {
            let range = offset as usize..(offset + length) as usize;
            assert_eq!(Manifest::id(&bytes[range.clone()]), hash);
            again[range.clone()].copy_from_slice(&bytes[range]);
        }
        assert!(again == bytes);
        assert_eq!(entry.chunks.iter().filter(|chunk| chunk.1.is_empty()).count(), 2);
    }

    #[test]
    fn a_small_file_has_one_hash_and_one_that_has_shrunk_has_none() {
        for bytes in [&b""[..], b"small"] {
            let entry = chunked(bytes, bytes.len() as u64).unwrap();
            assert_eq!((entry.hash, entry.chunks), (Manifest::id(bytes), Vec::new()));
        }
        assert_eq!(chunked(b"small", 6).unwrap_err().to_string(), "file changed while it was sent; try again");
    }
}

//! The parts that files are stored and sent in.

use std::io::{self, Read};

use crate::{Chunk, Entry, Kind, Manifest, cores::stretches, invalid};

/// A file without hashes goes in ranges of this size. An object in a bucket may have only 10,000, so some are larger.
const RANGE: u64 = 32 << 20;
/// A larger block would fill the socket before it, and stall the sender while it is written.
pub(crate) const BLOCK: u64 = 128 << 10;
const MOST_RANGES: u64 = 9000;

/// A whole file, a chunk or a range.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    /// Names it to the other side. A file's first part has the file's own place in the manifest.
    pub place: usize,
    pub entry: &'a Entry,
    pub offset: u64,
    pub length: u64,
    /// Empty for a range.
    pub hash: &'a str,
}

impl Entry {
    pub fn has_hashes(&self) -> bool {
        !self.hash.is_empty() || !self.chunks.is_empty()
    }

    /// Each with its offset, its length and its hash. Holes are left out.
    pub fn pieces(&self) -> Vec<(u64, u64, &str)> {
        let mut end = 0;
        if !self.chunks.is_empty() {
            let placed = self.chunks.iter().map(|Chunk(length, hash)| {
                end += length;
                (end - length, *length, hash.as_str())
            });
            return placed.filter(|(.., hash)| !hash.is_empty()).collect();
        } else if !self.hash.is_empty() || self.size == 0 {
            return vec![(0, self.size, &self.hash)];
        }
        stretches(self.size, RANGE.max(self.size / MOST_RANGES)).map(|(offset, length)| (offset, length, "")).collect()
    }
}

impl Manifest {
    /// In the order of the files, and of the bytes within each.
    pub fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        let mut further = self.entries().len()..;
        let files = self.entries().iter().enumerate().filter(|(_, entry)| entry.kind == Kind::File);
        let pieces = files.flat_map(|(place, entry)| {
            entry
                .pieces()
                .into_iter()
                .enumerate()
                .map(move |(number, piece)| ((number == 0).then_some(place), entry, piece))
        });
        pieces.map(move |(place, entry, (offset, length, hash))| Part {
            place: place.or_else(|| further.next()).unwrap_or_default(),
            entry,
            offset,
            length,
            hash,
        })
    }

    /// The parts with these places, in that order.
    pub fn pick(&self, places: &[usize]) -> io::Result<Vec<Part<'_>>> {
        let all: std::collections::HashMap<usize, Part<'_>> = self.parts().map(|part| (part.place, part)).collect();
        let part = |place| all.get(place).copied().ok_or_else(|| invalid(format!("entry {place} is not a file")));
        places.iter().map(part).collect()
    }
}

impl Part<'_> {
    pub fn is_whole_file(&self) -> bool {
        self.length == self.entry.size
    }

    /// Gives exactly its bytes, and fails in place of the last if they are not those of its hash.
    pub(crate) fn checked(&self, from: impl Read) -> impl Read {
        Checked { part: self, from: from.take(self.length), hasher: blake3::Hasher::new() }
    }

    /// Likewise, block by block, each with its offset in the part.
    pub fn copy(&self, from: &mut dyn Read, mut to: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let (mut block, mut from) = (vec![0; self.length.min(BLOCK) as usize], self.checked(from));
        if self.length == 0 {
            return from.read(&mut []).map(drop);
        }
        stretches(self.length, BLOCK).try_for_each(|(done, length)| {
            let block = &mut block[..length as usize];
            from.read_exact(block).and_then(|()| to(done, block))
        })
    }
}

struct Checked<'a, R> {
    part: &'a Part<'a>,
    from: io::Take<R>,
    hasher: blake3::Hasher,
}

impl<R: Read> Read for Checked<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Part { entry, hash, .. }, length) = (self.part, self.from.limit().min(buffer.len() as u64) as usize);
        self.from.read_exact(&mut buffer[..length]).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other(format!("{} was cut short", entry.path)),
            _ => error,
        })?;
        if !hash.is_empty() {
            self.hasher.update(&buffer[..length]);
            if self.from.limit() == 0 && self.hasher.finalize().to_hex().as_str() != *hash {
                return Err(entry.changed());
            }
        }
        Ok(length)
    }
}

impl Entry {
    pub(crate) fn changed(&self) -> io::Error {
        invalid(format!("{} changed while it was sent; try again", self.path))
    }
}

//! Writes parts into their files so that the disk works while more arrives, and little is left for the final sync.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    sync::{Arc, mpsc},
    thread,
};

use crate::{Part, cores::stretches, folder::write_sparsely, parts};

/// Of one write past the page cache. A smaller one would mostly wait for the disk's latency.
const BLOCK: u64 = 2 << 20;
/// Of such a write's memory and length.
const ALIGNMENT: usize = 4096;
/// A smaller part waits for the final sync, which joins it with others.
pub const LARGE: u64 = 256 << 10;
/// No chunk is larger.
const WORTH_A_THREAD: u64 = 16 << 20;

/// Some of a part's bytes.
pub struct Block {
    memory: Vec<u8>,
    /// In the part.
    offset: u64,
    length: usize,
}

impl Block {
    fn new() -> Self {
        Self { memory: vec![0; BLOCK as usize + ALIGNMENT], offset: 0, length: 0 }
    }

    fn bytes(&mut self) -> &mut [u8] {
        let start = self.memory.as_ptr().align_offset(ALIGNMENT);
        &mut self.memory[start..][..self.length]
    }

    pub fn end(&self) -> u64 {
        self.offset + self.length as u64
    }

    /// Its part begins at `start` in the file. That also takes an odd end, and what `uncached` refuses.
    pub fn write(&mut self, file: &File, start: u64, uncached: Option<&File>) -> io::Result<()> {
        let (offset, bytes) = (start + self.offset, &*self.bytes());
        let (even, odd) = bytes.split_at(bytes.len() / ALIGNMENT * ALIGNMENT);
        if uncached.is_some_and(|uncached| write_sparsely(uncached, offset, even).is_ok()) {
            return write_sparsely(file, offset + even.len() as u64, odd);
        }
        // Larger writes take only huge pages, which are the ones that a virtual machine has given back to its host.
        let mut pieces = (offset..).step_by(parts::BLOCK as usize).zip(bytes.chunks(parts::BLOCK as usize));
        pieces.try_for_each(|(offset, piece)| write_sparsely(file, offset, piece))?;
        towline_system::begin_writing(file, offset, bytes.len() as u64);
        Ok(())
    }
}

type Destination<'a> = Arc<dyn Fn(&mut Block) -> io::Result<()> + Send + Sync + 'a>;

/// A thread that writes one block while the next arrives.
pub struct Writer<'a> {
    filled: mpsc::Sender<(Block, Destination<'a>)>,
    empty: mpsc::Receiver<Block>,
    /// So many blocks have yet to be made.
    lacking: usize,
}

impl<'a> Writer<'a> {
    /// Returns once all that `feed` has given it is written. So many `blocks` may be under way.
    pub fn run(blocks: usize, feed: impl FnOnce(Self) -> io::Result<()>) -> io::Result<()> {
        let ((filled, to_write), (written, empty)) = (mpsc::channel::<(_, Destination<'a>)>(), mpsc::channel());
        let write_all = move || {
            to_write.into_iter().try_for_each(|(mut block, to)| to(&mut block).map(|()| drop(written.send(block))))
        };
        thread::scope(|scope| {
            let writer = thread::Builder::new().spawn_scoped(scope, write_all)?;
            let fed = feed(Self { filled, empty, lacking: blocks });
            let written = writer.join().expect("writing does not panic");
            // The caller must hear of wrong bytes, to wipe them.
            let are_wrong = fed.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidData);
            if are_wrong { fed } else { written.and(fed) }
        })
    }

    /// What has come before a break goes to `to` too, but the last bytes only if the part has those of its hash.
    pub fn copy(
        &mut self,
        part: &Part<'_>,
        from: &mut dyn Read,
        to: impl Fn(&mut Block) -> io::Result<()> + Send + Sync + 'a,
    ) -> io::Result<()> {
        let (mut from, to): (_, Destination<'a>) = (part.checked(from), Arc::new(to));
        for (offset, length) in stretches(part.length, BLOCK) {
            let mut block =
                if self.lacking > 0 { Block::new() } else { self.empty.recv().map_err(io::Error::other)? };
            self.lacking = self.lacking.saturating_sub(1);
            (block.offset, block.length) = (offset, length as usize);
            // In pieces that are still in the processor's cache when they are hashed.
            let (mut pieces, mut length) = (block.bytes().chunks_mut(parts::BLOCK as usize), 0);
            let read = pieces.try_for_each(|piece| from.read_exact(piece).map(|()| length += piece.len()));
            block.length = length;
            let sent = self.filled.send((block, to.clone()));
            read.and(sent.or(Err(io::ErrorKind::BrokenPipe.into())))?;
        }
        Ok(())
    }
}

/// Opens the part's file for writes past the page cache, which take less processor time and evict nothing that jobs use.
/// None for a part that is small, or shares a block with its neighbour: that may be in the cache, and would overwrite it.
pub fn open_uncached(path: &Path, part: &Part<'_>) -> Option<File> {
    let is_edge = |at: u64| at.is_multiple_of(BLOCK) || at == part.entry.size;
    let fits = part.length > BLOCK && is_edge(part.offset) && is_edge(part.offset + part.length);
    fits.then(|| towline_system::open_uncached(path))?
}

/// The part goes to `start` in the file.
pub fn write(part: &Part<'_>, from: &mut dyn Read, file: &File, start: u64, uncached: Option<&File>) -> io::Result<()> {
    if uncached.is_some() || part.length > WORTH_A_THREAD {
        return Writer::run(4, |mut writer| writer.copy(part, from, |block| block.write(file, start, uncached)));
    }
    part.copy(from, |offset, bytes| write_sparsely(file, start + offset, bytes))?;
    if part.length >= LARGE {
        towline_system::begin_writing(file, start, part.length);
    }
    Ok(())
}

//! Writes large parts past the page cache. That takes less processor time, and evicts nothing that jobs use.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    sync::mpsc,
    thread,
};

use crate::{Part, folder::write_sparsely};

/// Of one write. A smaller one would mostly wait for the disk's latency.
const BLOCK: usize = 2 << 20;
const _: () = assert!(BLOCK.is_multiple_of(crate::chunks::BLOCK as usize));
/// Of the memory that the disk reads from.
const ALIGNMENT: usize = 4096;

pub(crate) struct Uncached(File);

/// Its bytes begin at `start`, which is aligned.
struct Block {
    memory: Vec<u8>,
    start: usize,
}

impl Block {
    fn new() -> Self {
        let mut memory = Vec::<u8>::with_capacity(BLOCK + ALIGNMENT);
        let start = memory.as_ptr().align_offset(ALIGNMENT);
        memory.resize(start, 0);
        Self { memory, start }
    }

    fn bytes(&self) -> &[u8] {
        &self.memory[self.start..]
    }
}

impl Uncached {
    /// None for a part that is small, or shares a block with its neighbour: that may be in the cache, and would overwrite it.
    pub fn open(path: &Path, part: &Part<'_>) -> Option<Self> {
        let is_edge = |at: u64| at.is_multiple_of(BLOCK as u64) || at == part.entry.size;
        let fits = part.length > BLOCK as u64 && is_edge(part.offset) && is_edge(part.offset + part.length);
        fits.then(|| towline_system::open_uncached(path))?.map(Self)
    }

    /// One block is written while the next arrives. `cached` is the same file, and takes the blocks that the disk
    /// refuses, such as a last one of an odd length.
    pub fn write(&self, part: &Part<'_>, from: &mut dyn Read, cached: &File) -> io::Result<()> {
        let ((filled, to_write), (written, empty)) = (mpsc::channel::<Block>(), mpsc::channel());
        let _ = [Block::new(), Block::new()].map(|block| written.send(block));
        let write_all = move || {
            (part.offset..).step_by(BLOCK).zip(to_write).try_for_each(|(offset, mut block)| {
                let write = |file| write_sparsely(file, offset, block.bytes());
                write(&self.0).or_else(|_| write(cached))?;
                block.memory.truncate(block.start);
                let _ = written.send(block);
                io::Result::Ok(())
            })
        };
        thread::scope(|scope| {
            let (writer, mut filling) = (thread::Builder::new().spawn_scoped(scope, write_all)?, None);
            let copied = part.copy(from, |offset, bytes| {
                let mut block = filling.take().map_or_else(|| empty.recv(), Ok).map_err(io::Error::other)?;
                block.memory.extend_from_slice(bytes);
                if block.bytes().len() == BLOCK || offset + bytes.len() as u64 == part.length {
                    return filled.send(block).or(Err(io::ErrorKind::BrokenPipe.into()));
                }
                filling = Some(block);
                Ok(())
            });
            drop(filled);
            let written = writer.join().expect("writing does not panic");
            // The caller must hear of wrong bytes, to wipe them.
            let are_wrong = copied.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidData);
            if are_wrong { copied } else { written.and(copied) }
        })
    }
}

//! Writes a part into its file so that the disk works while the rest arrives, and little is left for the final sync.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    sync::mpsc,
    thread,
};

use crate::{Part, cores::stretches, folder::write_sparsely, parts};

/// Of one write. A smaller one would mostly wait for the disk's latency.
const BLOCK: u64 = 2 << 20;
/// Of the memory that the disk reads from.
const ALIGNMENT: usize = 4096;
/// A smaller part waits for the final sync, which joins it with others.
const WORTH_BEGINNING: u64 = 256 << 10;
/// No chunk is larger.
const WORTH_A_THREAD: u64 = 16 << 20;

struct Block(Vec<u8>);

impl Block {
    fn new() -> Self {
        Self(vec![0; BLOCK as usize + ALIGNMENT])
    }

    fn aligned(&mut self, length: u64) -> &mut [u8] {
        let start = self.0.as_ptr().align_offset(ALIGNMENT);
        &mut self.0[start..][..length as usize]
    }
}

/// Opens the part's file for writes past the page cache, which take less processor time and evict nothing that jobs use.
/// None for a part that is small, or shares a block with its neighbour: that may be in the cache, and would overwrite it.
pub fn open_uncached(path: &Path, part: &Part<'_>) -> Option<File> {
    let is_edge = |at: u64| at.is_multiple_of(BLOCK) || at == part.entry.size;
    let fits = part.length > BLOCK && is_edge(part.offset) && is_edge(part.offset + part.length);
    fits.then(|| towline_system::open_uncached(path))?
}

/// The part goes to `start` in the file. That also takes the blocks that `uncached` refuses, such as a last one of an odd length.
pub fn write(part: &Part<'_>, from: &mut dyn Read, file: &File, start: u64, uncached: Option<&File>) -> io::Result<()> {
    if uncached.is_none() && part.length <= WORTH_A_THREAD {
        part.copy(from, |offset, bytes| write_sparsely(file, start + offset, bytes))?;
        if part.length >= WORTH_BEGINNING {
            towline_system::begin_writing(file, start, part.length);
        }
        return Ok(());
    }
    in_blocks(part, from, |offset, block| {
        if uncached.is_none_or(|uncached| write_sparsely(uncached, start + offset, block).is_err()) {
            write_sparsely(file, start + offset, block)?;
            towline_system::begin_writing(file, start + offset, block.len() as u64);
        }
        Ok(())
    })
}

/// One block is written while the next arrives.
fn in_blocks(
    part: &Part<'_>,
    from: &mut dyn Read,
    write: impl Fn(u64, &[u8]) -> io::Result<()> + Send,
) -> io::Result<()> {
    let ((filled, to_write), (written, empty)) = (mpsc::channel::<Block>(), mpsc::channel());
    let _ = [Block::new(), Block::new()].map(|block| written.send(block));
    let write_all = move || {
        stretches(part.length, BLOCK).zip(to_write).try_for_each(|((offset, length), mut block)| {
            write(offset, block.aligned(length)).map(|()| drop(written.send(block)))
        })
    };
    thread::scope(|scope| {
        let (writer, mut from) = (thread::Builder::new().spawn_scoped(scope, write_all)?, part.checked(from));
        // Blocks stop coming back once the writer has failed.
        let read = stretches(part.length, BLOCK).zip(empty).try_for_each(|((_, length), mut block)| {
            // In pieces that are still in the processor's cache when they are hashed.
            let mut pieces = block.aligned(length).chunks_mut(parts::BLOCK as usize);
            pieces.try_for_each(|piece| from.read_exact(piece)).map(|()| drop(filled.send(block)))
        });
        drop(filled);
        let written = writer.join().expect("writing does not panic");
        // The caller must hear of wrong bytes, to wipe them.
        let are_wrong = read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidData);
        if are_wrong { read } else { written.and(read) }
    })
}

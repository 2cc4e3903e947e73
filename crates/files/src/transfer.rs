//! Moves a tree over a byte stream. The sender offers its manifest, and the receiver asks for the parts that it lacks.
//!
//! Their bytes need not cross the stream: the sender may answer with a URL, and the receiver may name one to put them at.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufReader, BufWriter, Read, Seek, Write},
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock, PoisonError, mpsc},
};

use serde::{Deserialize, Serialize};

pub use crate::frames::{answer, hear, tell};
use crate::{
    Assembly, ContentStore, Entry, Kind, Manifest, Part, at, folder,
    frames::{self, Blocks},
    invalid, web,
};

const BUFFER: usize = 256 << 10;

/// Where the sender has a part.
#[derive(Clone, Serialize, Deserialize)]
pub enum Supply {
    /// In its own file, which must still be as the manifest says.
    File(PathBuf),
    /// In a file that holds only this part.
    Blob(PathBuf),
    /// At a URL that has the whole file, or with `is_blob` only this part.
    Url { request: web::Request, is_blob: bool },
    /// In its own file, on the receiver's machine. With `may_link`, that need not be copied.
    There { path: PathBuf, may_link: bool },
}

#[derive(Serialize, Deserialize)]
enum Ask {
    /// Unless it is `direct`, the sender fetches URLs itself.
    Send {
        places: Vec<usize>,
        direct: bool,
    },
    Put(Vec<(usize, web::Request)>),
    Done,
}

/// Comes before each part, with its place and its length. Without a supply, the part's bytes follow.
type Heading = Option<(usize, u64, Option<Supply>)>;

/// Where a receiver puts parts.
pub trait Sink: Sync {
    fn take(&self, part: &Part<'_>, from: &mut dyn Read) -> io::Result<()>;

    /// Says whether the part's file is now a link to this one.
    fn link(&self, _part: &Part<'_>, _path: &Path) -> bool {
        false
    }
}

/// A part of a file that fails at its last bytes if the file has changed, so that a torn copy never looks whole.
struct Unchanged<'a>(io::Take<File>, &'a Entry);

impl Read for Unchanged<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (length, entry) = (self.0.read(buffer)?, self.1);
        if length == 0 || self.0.limit() == 0 {
            let own = self.0.get_ref().metadata()?;
            if own.len() != entry.size || entry.modified != 0 && crate::manifest::modified(&own) != entry.modified {
                return Err(entry.changed());
            }
        }
        Ok(length)
    }
}

impl Supply {
    pub fn open<'a>(&self, part: &Part<'a>) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::File(path) | Self::There { path, .. } if part.hash.is_empty() => {
                Box::new(Unchanged(open_at(path, part)?, part.entry))
            }
            Self::File(path) | Self::There { path, .. } => Box::new(open_at(path, part)?),
            Self::Blob(path) => Box::new(File::open(path).map_err(at(path))?),
            Self::Url { .. } if part.length == 0 => Box::new(io::empty()),
            Self::Url { request, is_blob } => {
                Box::new(request.get((!is_blob && !part.is_whole_file()).then_some((part.offset, part.length)))?)
            }
        })
    }
}

pub fn open_at(path: &Path, part: &Part<'_>) -> io::Result<io::Take<File>> {
    let mut file = File::open(path).map_err(at(path))?;
    file.seek(io::SeekFrom::Start(part.offset))?;
    Ok(file.take(part.length))
}

/// Gives a range of a file's bytes, from its parts and its holes.
pub fn read_file<'a>(
    entry: &'a Entry,
    range: std::ops::Range<u64>,
    locate: impl Fn(&Part<'_>) -> io::Result<Supply>,
    mut to: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (mut done, end) = (range.start, range.end.min(entry.size));
    let pieces =
        entry.pieces().into_iter().filter(|(offset, length, _)| offset + length > range.start && *offset < end);
    for (offset, length, hash) in pieces.chain([(end, 0, "")]) {
        while done < offset {
            let zeros = (offset - done).min(BUFFER as u64);
            to(&vec![0; zeros as usize])?;
            done += zeros;
        }
        let part: Part<'a> = Part { place: 0, entry, offset, length, hash };
        if length > 0 {
            part.copy(&mut locate(&part)?.open(&part)?, |within, block| {
                let cut = |at: u64| at.saturating_sub(offset + within).min(block.len() as u64) as usize;
                to(&block[cut(range.start)..cut(end)])
            })?;
            done = offset + length;
        }
    }
    Ok(())
}

/// Offers the manifest, and serves the receiver until it has given its verdict.
pub fn send(
    stream: &mut (impl Read + Write),
    manifest: io::Result<Vec<u8>>,
    locate: impl Fn(&Part<'_>) -> io::Result<Supply> + Sync,
) -> io::Result<()> {
    let bytes = manifest.inspect_err(|error| drop(frames::tell_error(stream, error)))?;
    frames::tell_bytes(stream, &bytes)?;
    let mut ask = hear(stream)?;
    let manifest = if matches!(ask, Ask::Done) { return Ok(()) } else { Manifest::parse(&bytes)? };
    loop {
        let served = match ask {
            Ask::Done => return Ok(()),
            Ask::Send { places, direct } => send_parts(stream, &manifest.pick(&places)?, direct, &locate),
            Ask::Put(requests) => tell(stream, &put_parts(&manifest, requests, &locate)?),
        };
        // A receiver that has hung up may have said why.
        let next = hear(stream);
        ask = if served.is_err() { next.and(served.map(|()| Ask::Done)) } else { next }?;
    }
}

/// Writes all that [`send`] would to a receiver that has nothing, which can then read it through [`Recorded`].
pub fn record(
    to: &mut impl Write,
    manifest: &[u8],
    locate: impl Fn(&Part<'_>) -> io::Result<Supply>,
) -> io::Result<()> {
    frames::tell_bytes(to, manifest)?;
    send_parts(to, &Manifest::parse(manifest)?.parts().collect::<Vec<_>>(), true, &locate)
}

fn send_parts(
    to: &mut impl Write,
    parts: &[Part<'_>],
    direct: bool,
    locate: &impl Fn(&Part<'_>) -> io::Result<Supply>,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(BUFFER, to);
    for part in parts {
        let supply = locate(part);
        let is_elsewhere =
            |supply: &&Supply| matches!(supply, Supply::There { .. }) || direct && matches!(supply, Supply::Url { .. });
        let elsewhere = supply.as_ref().ok().filter(is_elsewhere).cloned();
        tell(&mut out, &Some((part.place, part.length, &elsewhere)))?;
        if elsewhere.is_none() && part.length > 0 {
            // The receiver checks the hash.
            let (unhashed, mut is_broken) = (Part { hash: "", ..*part }, false);
            let write = |_, block: &[u8]| frames::send_block(&mut out, block).inspect_err(|_| is_broken = true);
            match supply.and_then(|supply| unhashed.copy(&mut supply.open(part)?, write)) {
                Err(error) if is_broken => return Err(error),
                Err(error) => frames::tell_error(&mut out, &error)?,
                Ok(()) => {}
            }
        }
    }
    tell(&mut out, &Heading::None)?;
    out.flush()
}

/// Runs `work` on several threads, for each item that `feed` sends. Once one has failed, the others are not tried.
fn in_parallel<I: Send, T: Send>(
    feed: impl FnOnce(&mpsc::SyncSender<I>) -> io::Result<()>,
    work: impl Fn(&I) -> io::Result<T> + Sync,
) -> io::Result<Vec<(I, Result<T, String>)>> {
    let (sender, items) = mpsc::sync_channel(0);
    let (items, failure) = (Mutex::new(items), OnceLock::<String>::new());
    let next = || items.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
    let attempt = |item: I| {
        let result = match failure.get() {
            Some(why) => Err(why.clone()),
            None => web::persist(|| work(&item)).map_err(|error| failure.get_or_init(|| error.to_string()).clone()),
        };
        (item, result)
    };
    std::thread::scope(|scope| {
        let worker = || std::iter::from_fn(&next).map(&attempt).collect::<Vec<_>>();
        let workers: Vec<_> = (0..web::AT_ONCE).map(|_| scope.spawn(worker)).collect();
        let fed = feed(&sender);
        drop(sender);
        let results = workers.into_iter().flat_map(|worker| worker.join().expect("a worker does not panic")).collect();
        fed.map(|()| results)
    })
}

/// Each part's entity tag, or why it was not stored.
pub type Tags = HashMap<usize, Result<String, String>>;

fn put_parts(
    manifest: &Manifest,
    requests: Vec<(usize, web::Request)>,
    locate: &(impl Fn(&Part<'_>) -> io::Result<Supply> + Sync),
) -> io::Result<Tags> {
    let (places, requests): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
    let parts = manifest.pick(&places)?;
    let put = |(part, request): &(Part<'_>, web::Request)| {
        // A bucket would keep any bytes under a chunk's name, but none of a request that breaks off.
        request.put(part.length, &mut part.checked(locate(part)?.open(part)?))
    };
    let feed = |workers: &mpsc::SyncSender<_>| {
        parts
            .into_iter()
            .zip(requests)
            .try_for_each(|item| workers.send(item))
            .or(Err(io::ErrorKind::BrokenPipe.into()))
    };
    Ok(in_parallel(feed, put)?.into_iter().map(|((part, _), tag)| (part.place, tag)).collect())
}

/// The receiver's side of a transfer.
pub struct Offer<'a, S> {
    stream: &'a mut S,
    /// The manifest, as it was sent.
    pub bytes: Vec<u8>,
    /// Whether to go to the paths and URLs that the sender names. A node does, but a server reads nothing on a node's word.
    pub follows: bool,
}

/// Hears an offer, and tells the sender what `take` has made of it.
pub fn receive<S: Read + Write, T>(
    stream: &mut S,
    take: impl FnOnce(&mut Offer<'_, S>, &Manifest) -> io::Result<T>,
) -> io::Result<T> {
    let mut offer = Offer { bytes: frames::hear_bytes(stream)?, stream, follows: false };
    let taken = Manifest::parse(&offer.bytes).and_then(|manifest| take(&mut offer, &manifest));
    let _ = match &taken {
        Ok(_) => tell(offer.stream, &Ask::Done),
        Err(error) => frames::tell_error(offer.stream, error),
    };
    taken
}

impl<S: Read + Write> Offer<'_, S> {
    /// Gives the parts to the sink. One that fails does not hold back the others, and its error comes at the end.
    pub fn fetch(&mut self, parts: &[Part<'_>], sink: &impl Sink) -> io::Result<()> {
        let (unreached, mut trouble) = self.fetch_once(parts, true, sink)?;
        if !unreached.is_empty() {
            // The sender may reach what this machine cannot.
            trouble = self.fetch_once(&unreached, false, sink)?.1.or(trouble);
        }
        trouble.map_or(Ok(()), Err)
    }

    /// Returns the parts whose URL has failed, and the first other error.
    fn fetch_once<'p>(
        &mut self,
        parts: &[Part<'p>],
        direct: bool,
        sink: &impl Sink,
    ) -> io::Result<(Vec<Part<'p>>, Option<io::Error>)> {
        if parts.is_empty() {
            return Ok((Vec::new(), None));
        }
        tell(self.stream, &Ask::Send { places: parts.iter().map(|part| part.place).collect(), direct })?;
        let follows = self.follows;
        let mut wanted: HashMap<usize, Part<'p>> = parts.iter().map(|part| (part.place, *part)).collect();
        let (mut from, mut trouble) = (BufReader::with_capacity(BUFFER, &mut *self.stream), None);
        let feed = |workers: &mpsc::SyncSender<(Part<'p>, Supply)>| {
            while let Some((place, length, supply)) = hear::<Heading>(&mut from)? {
                let Some(part) = wanted.remove(&place) else {
                    Blocks::new(&mut from, if supply.is_none() { length } else { 0 }).finish();
                    continue;
                };
                let taken = match supply {
                    None => {
                        let mut blocks = Blocks::new(&mut from, part.length);
                        let taken = sink.take(&part, &mut blocks);
                        blocks.finish();
                        taken
                    }
                    Some(_) if !follows => Err(invalid(format!("{} was not sent", part.entry.path))),
                    Some(Supply::There { path, may_link: true }) if sink.link(&part, &path) => Ok(()),
                    Some(there @ Supply::There { .. }) => {
                        there.open(&part).and_then(|mut file| sink.take(&part, &mut file))
                    }
                    Some(url) => workers.send((part, url)).or(Err(io::ErrorKind::BrokenPipe.into())),
                };
                trouble = trouble.take().or(taken.err());
            }
            Ok(())
        };
        let fetched = in_parallel(feed, |(part, url)| sink.take(part, &mut url.open(part)?))?;
        let withheld = wanted.values().next().map(|part| invalid(format!("{} was not sent", part.entry.path)));
        let unreached = fetched.into_iter().filter(|(_, result)| result.is_err()).map(|((part, _), _)| part);
        Ok((unreached.collect(), trouble.or(withheld)))
    }

    /// Has the sender put each part at its URL.
    pub fn put(&mut self, requests: Vec<(usize, web::Request)>) -> io::Result<Tags> {
        tell(self.stream, &Ask::Put(requests))?;
        hear(self.stream)
    }
}

/// A sender that takes no notice of what it is told.
pub struct Recorded<R>(pub R);

impl<R: Read> Read for Recorded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<R> Write for Recorded<R> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn send_folder(stream: &mut (impl Read + Write), root: &Path) -> io::Result<()> {
    let manifest = Manifest::scan(root).map(|manifest| manifest.to_bytes());
    send(stream, manifest, |part| Ok(Supply::File(root.join(&part.entry.path))))
}

impl<S: Read + Write> Offer<'_, S> {
    /// Stores the tree, and returns its id.
    pub fn store(&mut self, manifest: &Manifest, store: &ContentStore) -> io::Result<String> {
        let _held = store.hold()?;
        let missing = store.missing(manifest)?;
        let id = store.begin(&self.bytes, &missing)?;
        self.fetch(&missing, store)?;
        store.finish(&id, manifest).map(|()| id)
    }

    /// Puts the entries that `is_wanted` chooses into the folder, unless they are there already, and deletes nothing.
    /// Each file comes whole or not at all.
    pub fn overlay(&mut self, manifest: &Manifest, root: &Path, is_wanted: impl Fn(&Entry) -> bool) -> io::Result<()> {
        let present = Manifest::scan(root)?;
        let is_here = |entry: &Entry| present.get(&entry.path).is_some_and(|here| here.is_like(entry));
        let is_chosen = |entry: &Entry| entry.kind == Kind::Folder || is_wanted(entry) && !is_here(entry);
        let assembly = Assembly::open(root, manifest, is_chosen)?.for_later();
        let fetched = assembly.fill(self, &[]);
        assembly.hand_over(|tree| folder::move_outputs(tree, root)).and(fetched)
    }
}

#[cfg(test)]
mod tests;

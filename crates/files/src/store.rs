//! Trees that are kept by content, so that a file or a chunk travels and is stored once.
//!
//! A part waits in `arrived` until its tree is finished, and moves to `files` only once it is on the disk. A power cut may
//! leave zeros of the right size in its place, so it counts there only until the next boot.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::{LazyLock, Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use crate::{
    ARRIVING, Manifest, Part, at, folder, invalid, listing,
    transfer::{Offer, Sink, Supply},
    writing::{self, Writer},
};

/// Past this many new parts, one sync of the whole disk is faster than one for each.
const SYNC_SINGLY: usize = 32;
/// What has come of a larger file stays when its transfer breaks.
const WORTH_RESUMING: u64 = 32 << 20;
const NOTE_USE_EVERY: usize = 4 << 20;
const FOLDERS: [&str; 5] = ["partial", "whole", "files", "arrived", "drafts"];
static BOOT: LazyLock<String> = LazyLock::new(towline_system::boot);

#[derive(Clone, Debug)]
pub struct ContentStore {
    pub root: PathBuf,
    /// Where the marks are by which one user owns what it has sent.
    owned: Option<PathBuf>,
}

fn checked(hash: &str) -> io::Result<&str> {
    let is_hash = hash.len() == 64 && hash.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    is_hash.then_some(hash).ok_or_else(|| invalid("a hash is not 64 lowercase hexadecimal digits".into()))
}

impl ContentStore {
    /// The folder of the finished trees. A copy of the store that takes it first has all their parts.
    pub const WHOLE: &str = "whole";

    pub fn at(root: PathBuf) -> Self {
        Self { root, owned: None }
    }

    /// A view that has only what this user has sent, so that they can neither use nor find out what others have.
    pub fn of_owner(&self, user: &str) -> Self {
        Self {
            root: self.root.clone(),
            owned: Some(self.root.join("owners").join(&Manifest::id(user.as_bytes())[..32])),
        }
    }

    fn path(&self, folder: &str, hash: &str) -> io::Result<PathBuf> {
        Ok(self.root.join(folder).join(checked(hash)?))
    }

    fn owns(&self, folder: &str, hash: &str) -> bool {
        self.owned.as_ref().is_none_or(|owned| owned.join(folder).join(hash).exists())
    }

    fn claim(&self, folder: &str, hash: &str) -> io::Result<()> {
        let Some(owned) = self.owned.as_ref().filter(|_| !self.owns(folder, hash)) else { return Ok(()) };
        fs::create_dir_all(owned.join(folder))?;
        File::create(owned.join(folder).join(hash)).map(drop)
    }

    pub fn blob(&self, hash: &str) -> io::Result<PathBuf> {
        self.path("files", hash)
    }

    pub fn supply(&self, part: &Part<'_>) -> io::Result<Supply> {
        self.blob(part.hash).map(Supply::Blob)
    }

    fn arrival(&self, hash: &str) -> io::Result<PathBuf> {
        Ok(self.root.join("arrived").join(format!("{}.{}", checked(hash)?, *BOOT)))
    }

    /// Of a finished tree.
    pub fn has_part(&self, part: &Part<'_>) -> bool {
        self.has_at(self.blob(part.hash), part)
    }

    /// Looks once more at the end, since another transfer may move it meanwhile.
    fn is_here(&self, part: &Part<'_>) -> bool {
        self.has_part(part) || self.has_at(self.arrival(part.hash), part) || self.has_part(part)
    }

    fn has_at(&self, path: io::Result<PathBuf>, part: &Part<'_>) -> bool {
        path.and_then(fs::metadata).is_ok_and(|file| file.len() == part.length) && self.owns("files", part.hash)
    }

    /// Whether the tree is here with all its files. That counts as a use of it.
    pub fn has(&self, id: &str) -> bool {
        let whole = self.path("whole", id).and_then(File::open);
        whole.is_ok_and(|file| self.owns("whole", id) && file.set_modified(SystemTime::now()).is_ok())
    }

    pub fn manifest(&self, id: &str) -> io::Result<Manifest> {
        Manifest::parse(&self.manifest_bytes(id)?)
    }

    pub fn manifest_bytes(&self, id: &str) -> io::Result<Vec<u8>> {
        // Another user may have finished the tree that this one has begun.
        let is_own = || self.owns("whole", id) || self.owns("partial", id);
        let read = |folder| self.path(folder, id).ok().filter(|_| is_own()).and_then(|path| fs::read(path).ok());
        let missing = || io::Error::new(io::ErrorKind::NotFound, format!("the snapshot {id} is not stored"));
        checked(id).and_then(|_| ["whole", "partial", "whole"].into_iter().find_map(read).ok_or_else(missing))
    }

    /// The parts that are not here yet, each once.
    pub fn missing<'a>(&self, manifest: &'a Manifest) -> io::Result<Vec<Part<'a>>> {
        let mut seen = HashSet::new();
        let parts = manifest.parts().map(|part| checked(part.hash).map(|_| part));
        parts.filter(|part| !part.as_ref().is_ok_and(|part| self.is_here(part) || !seen.insert(part.hash))).collect()
    }

    /// Notes a tree whose parts are about to come, and returns its id.
    pub fn begin(&self, bytes: &[u8], missing: &[Part<'_>]) -> io::Result<String> {
        let id = Manifest::id(bytes);
        self.forget_earlier_boots();
        crate::check_room(&self.root, missing.iter().fold(0, |sum, part| part.length.saturating_add(sum)))?;
        let partial = self.path("partial", &id)?;
        self.write("", |file| file.write_all(bytes), |draft| fs::rename(draft, partial))?;
        self.claim("partial", &id).map(|()| id)
    }

    /// Makes what is read count as a use of the tree, so that an upload of hours is not taken for garbage.
    pub fn arriving<R: Read>(&self, id: &str, from: R) -> io::Result<impl Read + use<R>> {
        Ok(Arriving { from, manifests: [self.path("partial", id)?, self.path("whole", id)?], unnoted: 0 })
    }

    /// On a shared disk, another boot may be that of another machine.
    fn forget_earlier_boots(&self) {
        let others = listing(&self.root.join("arrived")).map(|item| item.path());
        let mut others = others.filter(|path| path.extension().unwrap_or_default() != BOOT.as_str()).peekable();
        if others.peek().is_some() && !towline_system::is_shared_disk(&self.root) {
            others.for_each(|path| drop(fs::remove_file(path)));
        }
    }

    /// Fetches parts that no job is waiting to read, which then need not be in the page cache.
    pub fn fetch_for_later(&self, offer: &mut Offer<'_, impl Read + Write>, parts: &[Part<'_>]) -> io::Result<()> {
        // A chunk fills only some of a block.
        Writer::run(6, |writer| offer.fetch(parts, &ForLater { store: self, writer: writer.into() }))
    }

    /// Makes the tree whole and durable, with the parts that have come for it, also in transfers that broke.
    pub fn finish(&self, id: &str, manifest: &Manifest) -> io::Result<()> {
        let (partial, whole) = (self.path("partial", id)?, self.path("whole", id)?);
        let sync = |path: &Path| File::open(path)?.sync_all();
        let all = fs::read_dir(self.root.join("arrived"))?.map(|item| Ok(item?.path()));
        let mut all: HashSet<PathBuf> = all.collect::<io::Result<_>>()?;
        let new: Vec<_> =
            manifest.parts().filter_map(|part| Some((all.take(&self.arrival(part.hash).ok()?)?, part))).collect();
        // Another transfer that has the part too may have moved it.
        let unless_moved = |result: io::Result<()>, part: &Part<'_>| {
            result.or_else(|error| {
                if error.kind() == io::ErrorKind::NotFound && self.has_part(part) { Ok(()) } else { Err(error) }
            })
        };
        if new.len() > SYNC_SINGLY {
            towline_system::sync_file_system(&self.root)?;
        } else {
            new.iter().try_for_each(|(path, part)| unless_moved(sync(path), part))?;
        }
        new.iter().try_for_each(|(path, part)| unless_moved(fs::rename(path, self.blob(part.hash)?), part))?;
        if !new.is_empty() {
            sync(&self.root.join("files"))?;
        }
        // Another transfer of the same tree may have finished first.
        let renamed = sync(&partial).and_then(|()| fs::rename(&partial, &whole));
        renamed.or_else(|error| if whole.exists() { Ok(()) } else { Err(error) })?;
        self.claim("whole", id)?;
        sync(&self.root.join("whole"))
    }

    /// Keeps a manifest whose parts lie elsewhere, or are here already.
    pub fn put_manifest(&self, manifest: &Manifest) -> io::Result<String> {
        let (_held, id) = (self.hold()?, self.begin(&manifest.to_bytes(), &[])?);
        self.finish(&id, manifest).map(|()| id)
    }

    /// Nothing is deleted while the result lives.
    pub fn hold(&self) -> io::Result<File> {
        self.lock(File::lock_shared)
    }

    pub fn lock(&self, how: fn(&File) -> io::Result<()>) -> io::Result<File> {
        for folder in FOLDERS.map(|name| self.root.join(name)) {
            fs::create_dir_all(&folder).map_err(at(&folder))?;
        }
        crate::lock(&self.root.join("lock"), how)
    }

    /// Deletes the trees that have not been used for a while and are not to be kept, and the parts that no other has.
    /// Returns the bytes freed, and the hashes of the parts in use. The caller must have the lock for itself.
    pub fn collect_garbage(&self, unused_for: Duration, keep: &HashSet<String>) -> io::Result<(u64, HashSet<String>)> {
        let is_recent = |item: &fs::DirEntry| {
            let age = item.metadata().and_then(|file| file.modified()).map(|at| at.elapsed().unwrap_or_default());
            age.is_ok_and(|age| age < unused_for)
        };
        self.forget_earlier_boots();
        let (mut used, mut freed) = (HashSet::new(), 0);
        for folder in FOLDERS {
            for item in listing(&self.root.join(folder)) {
                let name = item.file_name().to_string_lossy().into_owned();
                let hash = name.split('.').next().unwrap_or_default();
                let stays = match folder {
                    "files" => used.contains(hash),
                    "arrived" => used.contains(hash) && !self.blob(hash)?.exists(),
                    // A power cut may have left it torn.
                    "partial" if fs::read(item.path()).is_ok_and(|bytes| Manifest::id(&bytes) != name) => false,
                    _ => keep.contains(&name) || is_recent(&item),
                };
                if !stays {
                    freed += item.metadata().map_or(0, |file| file.len());
                    crate::remove(&item.path())?;
                } else if matches!(folder, "partial" | "whole") {
                    used.extend(self.manifest(&name)?.parts().map(|part| part.hash.to_owned()));
                }
            }
            let claims = listing(&self.root.join("owners")).flat_map(|owner| listing(&owner.path().join(folder)));
            // A part that is in use may still be on its way to `files`.
            let stays = |name: &OsStr| {
                self.root.join(folder).join(name).exists()
                    || folder == "files" && used.contains(&*name.to_string_lossy())
            };
            for claim in claims.filter(|claim| !stays(&claim.file_name())) {
                crate::remove(&claim.path())?;
            }
        }
        Ok((freed, used))
    }

    /// Begins the names of this user's drafts of the part.
    fn stem(&self, part: &Part<'_>) -> String {
        let owner = self.owned.as_deref().and_then(Path::file_name).unwrap_or_default();
        format!("{ARRIVING}{}-{}-", part.hash, owner.display())
    }

    fn drafts_of(&self, part: &Part<'_>) -> impl Iterator<Item = (u64, PathBuf)> {
        let stem = self.stem(part);
        let own = listing(&self.root.join("drafts"))
            .filter(move |item| item.file_name().to_string_lossy().starts_with(&stem));
        own.filter_map(|item| Some((item.metadata().ok()?.len(), item.path()))).collect::<Vec<_>>().into_iter()
    }

    /// How many of the part's first bytes a broken transfer has left.
    pub fn received(&self, part: &Part<'_>) -> u64 {
        self.drafts_of(part).map(|(length, _)| length.min(part.length)).max().unwrap_or(0)
    }

    /// Takes a part from the caller's own machine, less the first bytes that are here already.
    pub fn take_rest(&self, part: &Part<'_>, received: u64, rest: &mut dyn Read) -> io::Result<()> {
        if part.length < WORTH_RESUMING && received == 0 {
            return self.take(part, rest);
        }
        // One that is locked, or still empty, is of an upload that is going on.
        let drafts = self.drafts_of(part).filter(|(length, _)| *length > 0);
        let mut drafts: Vec<_> =
            drafts.filter_map(|(length, path)| Some((length, File::open(&path).ok()?, path))).collect();
        for (_, _, path) in
            drafts.iter().filter(|(_, file, _)| !matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
        {
            let _ = fs::remove_file(path);
        }
        drafts.retain(|(length, ..)| received > 0 && *length >= received);
        let beginning: Box<dyn Read> = match drafts.pop() {
            _ if received == 0 => Box::new(io::empty()),
            Some((_, file, _)) => Box::new(file.take(received)),
            None if self.is_here(part) => {
                return io::copy(&mut rest.take(part.length.saturating_sub(received)), &mut io::sink()).map(drop);
            }
            None => return Err(invalid(format!("the beginning of {} is gone; try again", part.entry.path))),
        };
        self.fill(&self.stem(part), part, &mut beginning.chain(rest))
    }

    fn fill(&self, stem: &str, part: &Part<'_>, from: &mut dyn Read) -> io::Result<()> {
        let fill = |file: &mut File| {
            if !stem.is_empty() {
                let _ = file.lock();
            }
            writing::write(part, from, file, 0, None).and_then(|()| end_in_hole(file, part.length))
        };
        self.write(stem, fill, |draft| self.admit(draft, part.hash))?;
        if part.is_whole_file() && part.length >= writing::LARGE {
            // The entry's time says that its hash is checked, so a job's input links to it without reading it again.
            let _ = File::open(self.arrival(part.hash)?).and_then(|file| folder::stamp(&file, part.entry));
        }
        Ok(())
    }

    /// One that has arrived already stays, since its transfer may have synced it.
    fn admit(&self, draft: &Path, hash: &str) -> io::Result<()> {
        let arrival = self.arrival(hash)?;
        if arrival.exists() { fs::remove_file(draft) } else { fs::rename(draft, arrival) }?;
        self.claim("files", hash)
    }

    fn new_draft(&self, stem: &str) -> PathBuf {
        self.root.join("drafts").join(format!("{stem}{}", fastrand::u64(..)))
    }

    /// A draft with a `stem` stays after a failure, unless its bytes are wrong or fill the disk.
    fn write(
        &self,
        stem: &str,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
        place: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let draft = self.new_draft(stem);
        let mut file = File::create_new(&draft).map_err(at(&draft))?;
        fill(&mut file).and_then(|()| place(&draft)).inspect_err(|error| {
            if stem.is_empty() || matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::StorageFull) {
                let _ = fs::remove_file(&draft);
            }
        })
    }
}

/// Zeros at a part's end were not written.
fn end_in_hole(file: &File, length: u64) -> io::Result<()> {
    if file.metadata()?.len() < length { file.set_len(length) } else { Ok(()) }
}

impl Sink for ContentStore {
    fn take(&self, part: &Part<'_>, from: &mut dyn Read) -> io::Result<()> {
        self.fill("", part, from)
    }
}

struct Arriving<R> {
    from: R,
    manifests: [PathBuf; 2],
    unnoted: usize,
}

impl<R: Read> Read for Arriving<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.from.read(buffer)?;
        self.unnoted += count;
        if self.unnoted >= NOTE_USE_EVERY {
            self.unnoted = 0;
            self.manifests.iter().flat_map(File::open).for_each(|file| drop(file.set_modified(SystemTime::now())));
        }
        Ok(count)
    }
}

struct ForLater<'a> {
    store: &'a ContentStore,
    writer: Mutex<Writer<'a>>,
}

/// Is deleted unless it has been renamed.
struct Draft(PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Sink for ForLater<'_> {
    fn take(&self, part: &Part<'_>, from: &mut dyn Read) -> io::Result<()> {
        let (store, hash, length) = (self.store, part.hash.to_owned(), part.length);
        if length < writing::LARGE {
            return store.take(part, from);
        }
        let draft = Draft(store.new_draft(""));
        let file = File::create_new(&draft.0).map_err(at(&draft.0))?;
        let uncached = towline_system::open_uncached(&draft.0);
        self.writer.lock().unwrap_or_else(PoisonError::into_inner).copy(part, from, move |block| {
            let Draft(draft) = &draft;
            block.write(&file, 0, uncached.as_ref())?;
            if block.end() < length {
                return Ok(());
            }
            end_in_hole(&file, length)?;
            store.admit(draft, &hash)
        })
    }
}

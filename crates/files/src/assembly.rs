//! A tree that is being put together beside its place. What has arrived stays when a transfer breaks, for the next to go on from.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Read, Seek, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use crate::{
    ARRIVING, Entry, Kind, Manifest, Part, at, folder, remove,
    transfer::{Offer, Sink, Supply},
    writing,
};

/// Smaller parts come again after a break, which costs less than noting each.
const WORTH_NOTING: u64 = 64 << 10;
const LOCK: &str = "lock";

pub struct Assembly<'a> {
    manifest: &'a Manifest,
    /// The entries that are to be made.
    chosen: HashSet<&'a str>,
    draft: PathBuf,
    /// The places of the parts that are there, and the file that keeps them across a break.
    done: Mutex<(HashSet<usize>, File)>,
    /// The files that are links to others.
    linked: Mutex<HashSet<String>>,
    is_for_later: bool,
    turn: File,
}

impl<'a> Assembly<'a> {
    /// `is_chosen` must take the folders that lead to what it takes.
    pub fn open(root: &Path, manifest: &'a Manifest, is_chosen: impl Fn(&Entry) -> bool) -> io::Result<Self> {
        let entries: Vec<&Entry> = manifest.entries().iter().filter(|entry| is_chosen(entry)).collect();
        let name = Manifest::id(&[root.as_os_str().as_encoded_bytes(), &manifest.to_bytes()].concat());
        let draft = root.with_file_name(format!("{ARRIVING}{}", &name[..24]));
        let turn = loop {
            // Whoever had the turn before may have deleted the draft.
            let turn = crate::lock(&draft.join(LOCK), File::lock)?;
            if fs::metadata(draft.join(LOCK)).ok().map(|named| named.ino()) == Some(turn.metadata()?.ino()) {
                break turn;
            }
        };
        // Parts are not synced one by one, so what was noted before a power cut does not count.
        let (journal, tree) = (draft.join(format!("parts-{}", towline_system::boot())), draft.join("tree"));
        let noted = fs::read_to_string(&journal).or_else(|_| remove(&tree).map(|()| String::new()))?;
        let noted: HashSet<usize> =
            noted.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')?.parse().ok()).collect();
        fs::create_dir_all(&tree).map_err(at(&tree))?;
        let begun: HashSet<&str> = manifest
            .parts()
            .filter(|part| noted.contains(&part.place) && tree.join(&part.entry.path).exists())
            .map(|part| part.entry.path.as_str())
            .collect();
        lay_out(&tree, entries.iter().copied().filter(|entry| !begun.contains(entry.path.as_str())))?;
        let done =
            manifest.parts().filter(|part| noted.contains(&part.place) && begun.contains(part.entry.path.as_str()));
        let done: HashSet<usize> = done.map(|part| part.place).collect();
        let mut journal = File::create(journal)?;
        journal.write_all(done.iter().map(|place| format!("{place}\n")).collect::<Vec<_>>().concat().as_bytes())?;
        let chosen = entries.iter().map(|entry| entry.path.as_str()).collect();
        Ok(Self {
            manifest,
            chosen,
            draft,
            done: Mutex::new((done, journal)),
            linked: Mutex::default(),
            is_for_later: false,
            turn,
        })
    }

    /// For files that no job is waiting to read, which then need not be in the page cache.
    pub fn for_later(self) -> Self {
        Self { is_for_later: true, ..self }
    }

    fn path(&self, entry: &Entry) -> PathBuf {
        self.draft.join("tree").join(&entry.path)
    }

    fn done(&self) -> MutexGuard<'_, (HashSet<usize>, File)> {
        self.done.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn linked(&self) -> MutexGuard<'_, HashSet<String>> {
        self.linked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn missing(&self) -> Vec<Part<'a>> {
        let (done, linked) = (self.done(), self.linked());
        let is_missing = |part: &Part<'_>| {
            self.chosen.contains(part.entry.path.as_str())
                && !done.0.contains(&part.place)
                && !linked.contains(&part.entry.path)
        };
        self.manifest.parts().filter(is_missing).collect()
    }

    /// Takes what it can from trees of this machine, each with its folder: whole files by a hard link, and chunks by a copy.
    pub fn reuse(&self, known: &[(PathBuf, Manifest)]) {
        let content =
            |entry: &'_ Entry| (entry.hash.clone(), entry.chunks.clone(), entry.version.clone(), entry.modified);
        let (mut files, mut chunks) = (HashMap::new(), HashMap::new());
        for (root, manifest) in known {
            let named = manifest.files().filter(|entry| entry.has_hashes() || !entry.version.is_empty());
            files.extend(named.map(|entry| (content(entry), (root, entry))));
            chunks.extend(manifest.parts().filter(|part| !part.hash.is_empty()).map(|part| (part.hash, (root, part))));
        }
        for part in self.missing() {
            let was_linked = self.linked().contains(&part.entry.path);
            let is_linked = was_linked
                || files.get(&content(part.entry)).is_some_and(|(root, entry)| {
                    part.entry.is_at(&root.join(&entry.path)) && self.put_link(part.entry, &root.join(&entry.path))
                });
            if let Some((root, other)) = chunks.get(part.hash).filter(|_| !is_linked) {
                let _ = self.copy(&part, &root.join(&other.entry.path), other);
            }
        }
    }

    /// The file may have changed, so the chunk is checked before any of it is written.
    fn copy(&self, part: &Part<'_>, path: &Path, other: &Part<'_>) -> io::Result<()> {
        let supply = Supply::File(path.into());
        other.copy(&mut supply.open(other)?, |_, _| Ok(()))?;
        self.take(part, &mut supply.open(other)?)
    }

    fn put_link(&self, entry: &Entry, from: &Path) -> bool {
        let link = self.draft.join("link");
        let is_linked = remove(&link)
            .and_then(|()| fs::hard_link(from, &link))
            .and_then(|()| fs::rename(&link, self.path(entry)))
            .is_ok();
        self.linked().extend(is_linked.then(|| entry.path.clone()));
        is_linked
    }

    /// Gets all that is missing: from the `known` trees, or else from the sender, and no chunk twice.
    pub fn fill(&self, offer: &mut Offer<'_, impl Read + Write>, known: &[(PathBuf, Manifest)]) -> io::Result<()> {
        self.reuse(known);
        let (mut firsts, mut wanted, mut repeats) = (HashMap::new(), Vec::new(), Vec::new());
        for part in self.missing() {
            match firsts.get(part.hash).filter(|_| !part.hash.is_empty()) {
                Some(first) => repeats.push((part, *first)),
                None => wanted.push(*firsts.entry(part.hash).insert_entry(part).get()),
            }
        }
        // Files on this machine may only be linked, so a lack of room counts only once a part does not fit.
        offer.fetch(&wanted, self)?;
        repeats
            .iter()
            .try_for_each(|(part, first): &(Part<'_>, Part<'_>)| self.copy(part, &self.path(first.entry), first))
    }

    /// Gives the folder with the whole files to `place`, which must move it. Others wait in the draft for another transfer.
    pub fn hand_over(self, place: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let unfinished: HashSet<&str> = self.missing().iter().map(|part| part.entry.path.as_str()).collect();
        let is_whole =
            |entry: &&Entry| self.chosen.contains(entry.path.as_str()) && !unfinished.contains(entry.path.as_str());
        let mut has_written = false;
        for entry in self.manifest.files().filter(is_whole).filter(|entry| !self.linked().contains(&entry.path)) {
            folder::stamp(&File::open(self.path(entry))?, entry)?;
            has_written = true;
        }
        if has_written {
            towline_system::sync_file_system(&self.draft)?;
        }
        if unfinished.is_empty() {
            return place(&self.draft.join("tree")).and(self.discard());
        }
        let whole = self.draft.join("whole");
        remove(&whole).and_then(|()| fs::create_dir(&whole))?;
        for entry in self.manifest.entries().iter().filter(is_whole) {
            let to = whole.join(&entry.path);
            if entry.kind == Kind::Folder { fs::create_dir(to) } else { fs::rename(self.path(entry), to) }?;
        }
        place(&whole)
    }

    /// NFS keeps a deleted file in its folder for as long as it is open, so the folder goes last.
    fn discard(self) -> io::Result<()> {
        let Self { draft, done, turn, .. } = self;
        drop(done);
        let mut others = crate::listing(&draft).filter(|item| item.file_name() != LOCK);
        others.try_for_each(|item| remove(&item.path())).and_then(|()| remove(&draft.join(LOCK)))?;
        // Another transfer may have begun in it.
        let _ = fs::remove_dir(&draft).or_else(|_| (drop(turn), fs::remove_dir(&draft)).1);
        Ok(())
    }
}

/// Makes the entries anew, with no bytes yet. All are deleted first, so one that is in the way has another name.
fn lay_out<'a>(tree: &Path, mut entries: impl Iterator<Item = &'a Entry> + Clone) -> io::Result<()> {
    if fs::read_dir(tree)?.next().is_some() {
        entries
            .clone()
            .filter(|entry| entry.kind != Kind::Folder)
            .try_for_each(|entry| remove(&tree.join(&entry.path)))?;
    }
    entries.try_for_each(|entry| {
        let path = tree.join(&entry.path);
        let size = |file: &mut File| if entry.pieces().is_empty() { file.set_len(entry.size) } else { Ok(()) };
        match folder::place(&path, entry, size) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            Err(_) if entry.kind != Kind::Folder || !path.symlink_metadata()?.is_dir() => {
                Err(io::Error::other(format!(
                    "this file system takes {} for another name among the files, as those that ignore case do; \
                 use another disk, or take that path by itself",
                    entry.path
                )))
            }
            _ => Ok(()),
        }
    })
}

impl Sink for Assembly<'_> {
    fn take(&self, part: &Part<'_>, from: &mut dyn Read) -> io::Result<()> {
        let path = self.path(part.entry);
        if self.linked().contains(&part.entry.path) {
            return Ok(());
        } else if part.length >= WORTH_NOTING {
            crate::check_room(&self.draft, part.length)?;
        }
        let file = File::options().write(true).open(&path).map_err(at(&path))?;
        // Here and not when it is made, so that one file that is too large for this disk holds back no other.
        if file.metadata()?.len() < part.entry.size {
            file.set_len(part.entry.size).map_err(at(&path))?;
        }
        let uncached = self.is_for_later.then(|| writing::open_uncached(&path, part)).flatten();
        let copied = writing::write(part, from, &file, part.offset, uncached.as_ref());
        if copied.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidData) {
            // The right bytes would leave wrong ones standing in their holes.
            (&file).seek(io::SeekFrom::Start(part.offset))?;
            io::copy(&mut io::repeat(0).take(part.length), &mut &file)?;
        }
        copied?;
        let mut done = self.done();
        done.0.insert(part.place);
        if part.length >= WORTH_NOTING { done.1.write_all(format!("{}\n", part.place).as_bytes()) } else { Ok(()) }
    }

    /// The file becomes read-only under both names. One of a content store gets the entry's time once its hash is checked.
    fn link(&self, part: &Part<'_>, path: &Path) -> bool {
        let entry = part.entry;
        let adopt = || {
            if !entry.is_at(path) && !entry.executable && crate::hash_file(path)? == entry.hash {
                folder::stamp(&File::open(path)?, entry)?;
            }
            let is_same = entry.is_at(path);
            if is_same {
                fs::set_permissions(
                    path,
                    PermissionsExt::from_mode(fs::metadata(path)?.permissions().mode() & !0o222),
                )?;
            }
            io::Result::Ok(is_same)
        };
        let is_linked = self.linked().contains(&entry.path);
        is_linked || adopt().is_ok_and(|is_same| is_same && self.put_link(entry, path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One path twice is what two names that differ in case are on a Mac's usual disk.
    #[test]
    fn two_entries_in_one_place_are_refused_unless_both_are_folders() {
        for (one, other) in
            [Kind::File, Kind::Folder, Kind::Link].map(|one| [(one, Kind::File), (one, Kind::Folder)]).concat()
        {
            let tree = tempfile::tempdir().unwrap();
            let entries =
                [one, other].map(|kind| Entry { path: "a".into(), kind, link: ".".into(), ..Entry::default() });
            for _try in 0..2 {
                let refusal =
                    lay_out(tree.path(), entries.iter()).err().map(|error| error.to_string().contains("ignore case"));
                assert_eq!(
                    refusal,
                    ((one, other) != (Kind::Folder, Kind::Folder)).then_some(true),
                    "{one:?} {other:?}"
                );
            }
        }
    }
}

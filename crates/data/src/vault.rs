//! The generations of one run's checkpoint that the server keeps, as chunks on its disk or in a bucket.
//!
//! Chunks come first, then a generation's manifest, and the ledger last. So the ledger names only what is whole.
//! All calls block.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use towline_core::{RunId, attempt::record::TaskId};
use towline_files::{
    ContentStore, Entry, Kind, Manifest, Part,
    checkpoint::{
        Change, Ended, Ending, Generation, KEPT, LEDGER, Ledger, Look, Saves, as_seen_by, earlier_saves, judge,
        last_moment, merge,
    },
    listing, lock, read_record, remove,
    transfer::{self, Sink, Supply},
    with_chunks, write_record,
};

use crate::{Bucket, Files};

/// The generation that the present attempt began with.
const BASE: &str = "base.json";
/// The last attempt whose end has been taken in, and whether that failed at once.
const COLLECTED: &str = "collected.json";
const REMAINS: &str = "remains-";

#[derive(Clone)]
pub struct Vault {
    run: RunId,
    root: PathBuf,
    store: ContentStore,
}

/// What one rank has left at its end. The tree has the chunks of the look's files.
#[derive(Serialize, Deserialize)]
pub struct Remains {
    pub look: Look,
    pub ended: Ended,
    pub tree: Manifest,
}

/// The right to change a vault, which one has at a time.
pub struct Turn<'a> {
    vault: &'a Vault,
    pub ledger: Ledger,
    _alone: File,
}

impl Vault {
    pub fn open(files: &Files, run: RunId) -> io::Result<Self> {
        let root = files.vault(run);
        let (vault, copies) =
            (Self { run, store: ContentStore::at(root.join("store")), root }, files.checkpoint_copies(run));
        if copies.exists() {
            vault.turn()?.take_copies(&copies)?;
        }
        Ok(vault)
    }

    /// The run's own folder for chunks, below a target's `artifact_store`.
    pub fn folder_in_bucket(run: RunId) -> String {
        format!(".checkpoints/{run}")
    }

    pub fn ledger(&self) -> io::Result<Ledger> {
        read_record(&self.root.join(LEDGER)).map(Option::unwrap_or_default)
    }

    /// Without opening the vault.
    pub fn ledger_of(files: &Files, run: RunId) -> io::Result<Ledger> {
        read_record(&files.vault(run).join(LEDGER)).map(Option::unwrap_or_default)
    }

    pub fn tree(&self, generation: Option<&Generation>) -> io::Result<Manifest> {
        generation.map_or(Ok(Manifest::default()), |generation| self.store.manifest(&generation.tree))
    }

    pub fn base(&self) -> io::Result<Manifest> {
        read_record(&self.root.join(BASE)).map(Option::unwrap_or_default)
    }

    fn collected(&self) -> (u32, bool) {
        read_record(&self.root.join(COLLECTED)).ok().flatten().unwrap_or_default()
    }

    pub fn is_collected(&self, attempt: u32) -> bool {
        self.collected().0 >= attempt
    }

    pub fn remains(&self, attempt: u32, rank: u32) -> io::Result<Option<Remains>> {
        read_record(&self.root.join(format!("{REMAINS}{attempt}-{rank}")))
    }

    pub fn put_remains(&self, task: TaskId, remains: &Remains) -> io::Result<()> {
        write_record(&self.root.join(format!("{REMAINS}{}-{}", task.attempt, task.rank)), remains)
    }

    /// No chunk is deleted while the result lives.
    pub fn hold(&self) -> io::Result<File> {
        lock(&self.root.join("lock"), File::lock_shared)
    }

    pub fn turn(&self) -> io::Result<Turn<'_>> {
        let alone = lock(&self.root.join("lock"), File::lock)?;
        Ok(Turn { vault: self, ledger: self.ledger()?, _alone: alone })
    }

    /// Stores the chunks that it lacks of a node's tree. Those that the node cannot put into the bucket come to the server.
    pub fn receive(&self, stream: &mut (impl Read + Write), bucket: Option<&Bucket>) -> io::Result<Manifest> {
        transfer::receive(stream, |offer, manifest| {
            let (_held, mut missing) = (self.store.hold()?, self.store.missing(manifest)?);
            if let Some((bucket, Ok(there))) = bucket.map(|bucket| (bucket, bucket.runtime.block_on(bucket.list()))) {
                missing.retain(|part| there.get(part.hash).is_none_or(|chunk| chunk.size != part.length));
                let arrived = bucket.take_parts(offer, &missing, |part| part.hash)?;
                missing.retain(|part| !arrived.contains(&part.place));
            }
            let id = self.store.begin(&offer.bytes, &missing)?;
            self.store.fetch_for_later(offer, &missing)?;
            self.store.finish(&id, manifest).map(|()| manifest.clone())
        })
    }

    /// Likewise from the server's own disk, where `locate` finds each file.
    pub fn take_in(&self, manifest: &Manifest, locate: impl Fn(&Entry) -> PathBuf + Sync) -> io::Result<Manifest> {
        let (manifest, _held) = (with_chunks(manifest.entries().to_vec(), &locate)?, self.store.hold()?);
        let missing = self.store.missing(&manifest)?;
        let id = self.store.begin(&manifest.to_bytes(), &missing)?;
        for part in &missing {
            self.store.take(part, &mut transfer::open_at(&locate(part.entry), part)?)?;
        }
        self.store.finish(&id, &manifest).map(|()| manifest)
    }

    /// Takes in what a rank has left, from a folder on the server, and concludes its attempt if it was the last.
    pub fn take_folder(&self, task: TaskId, ranks: u32, folder: &Path, ended: Ended) -> io::Result<Option<String>> {
        let (held, look) = (self.hold()?, ended.look(folder)?);
        let tree = self.take_in(&look.manifest()?, |entry| folder.join(&entry.path))?;
        self.put_remains(task, &Remains { look, ended, tree })?;
        drop(held);
        self.turn()?.conclude(task.attempt, ranks, None)
    }

    /// Takes in the last generations that each rank has made by itself, oldest first, and concludes their attempt with
    /// those of one moment. Each rank comes with whether it has lived to send its last.
    pub fn take_saves(&self, ended: &Ended, ranks: &[(Vec<PathBuf>, bool)]) -> io::Result<Option<String>> {
        let (held, base, mut all) = (self.hold()?, self.base()?, Vec::new());
        let whole = Ended { ending: Ending::Succeeded, ..Ended::default() };
        for (rank, (folders, is_final)) in (0..).zip(ranks) {
            let (given, mut saves, mut looks) =
                (as_seen_by(&base, rank)?, Saves { times: Vec::new(), is_final: *is_final }, Vec::new());
            for folder in folders {
                let look = whole.look(folder)?;
                if let Some(at) = Change::new(&look, &given).saved_at() {
                    saves.times.push(at);
                    looks.push((look, folder));
                }
            }
            all.push((saves, (given, looks)));
        }
        let (saves, ranks): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        let is_last = ended.ending == Ending::Succeeded || saves.iter().all(|own| own.times.is_empty());
        let chosen = if is_last {
            Some(saves.iter().map(|own| own.times.len().checked_sub(1)).collect())
        } else {
            last_moment(&saves)
        };
        for (rank, (given, mut looks)) in (0..).zip(ranks) {
            let (look, tree) =
                match chosen.as_ref().and_then(|all: &Vec<_>| all[rank as usize]).map(|at| looks.swap_remove(at)) {
                    Some((look, folder)) => {
                        let tree = self.take_in(&look.manifest()?, |entry| folder.join(&entry.path))?;
                        (look, tree)
                    }
                    None => (Look::unchanged(&given), given),
                };
            self.put_remains(
                TaskId { run: self.run, attempt: ended.attempt, rank },
                &Remains { look, ended: ended.clone(), tree },
            )?;
        }
        drop(held);
        let flaw = self.turn()?.conclude(ended.attempt, saves.len() as u32, None)?;
        Ok(flaw.or(chosen.is_none().then(|| "its nodes' last saves are not of one moment, and are not used".into())))
    }

    /// `bucket` is the generation's.
    pub fn supply(&self, part: &Part<'_>, bucket: Option<&Bucket>) -> io::Result<Supply> {
        match bucket.filter(|_| !self.store.has_part(part)) {
            Some(bucket) => Ok(Supply::Url { request: bucket.getting(part.hash, "")?, is_blob: true }),
            None => self.store.supply(part),
        }
    }
}

impl Turn<'_> {
    fn save(&self) -> io::Result<()> {
        write_record(&self.vault.root.join(LEDGER), &self.ledger)
    }

    /// Chooses the generation that the attempt gets.
    pub fn begin(&mut self, attempt: u32) -> io::Result<()> {
        if self.ledger.attempt >= attempt {
            return Ok(());
        }
        let (last, failed_at_once) = self.vault.collected();
        self.ledger.begin(attempt, failed_at_once && last == self.ledger.attempt);
        write_record(&self.vault.root.join(BASE), &self.vault.tree(self.ledger.current())?)?;
        self.save()
    }

    pub fn note_collected(&mut self, attempt: u32, failed_at_once: bool) -> io::Result<()> {
        self.ledger.attempt = attempt.max(self.ledger.attempt);
        self.save()?;
        write_record(&self.vault.root.join(COLLECTED), &(attempt, failed_at_once))?;
        let mut remains =
            listing(&self.vault.root).filter(|item| item.file_name().to_string_lossy().starts_with(REMAINS));
        remains.try_for_each(|item| remove(&item.path()))
    }

    /// Adds a generation that a node has made, or brings up to date the one that it has of that.
    pub fn adopt(&mut self, generation: Generation, tree: &Manifest, bucket: Option<&Bucket>) -> io::Result<()> {
        let known = self.ledger.generations.iter().find(|known| known.at == generation.at).cloned();
        self.commit(known.unwrap_or(Generation { number: self.ledger.next_number(), ..generation }), tree, bucket)
    }

    /// Makes a generation of a look at all ranks. `trees` have the chunks of each rank's files.
    pub fn keep(&mut self, look: &Look, trees: &[Manifest], ending: Ending, bucket: Option<&Bucket>) -> io::Result<()> {
        let as_sent = |seen: &towline_files::checkpoint::Seen| {
            let own = trees.get(seen.rank as usize).and_then(|tree| tree.get(seen.path_on_node()));
            match own.filter(|own| own.has_hashes()) {
                Some(own) => Ok(Entry { path: seen.entry.path.clone(), ..own.clone() }),
                None if seen.entry.kind == Kind::File => {
                    Err(io::Error::other(format!("{} was not sent", seen.entry.path)))
                }
                None => Ok(seen.entry.clone()),
            }
        };
        let tree = Manifest::new(look.0.values().map(as_sent).collect::<io::Result<_>>()?)?;
        let before = self.vault.tree(self.ledger.current())?;
        let change = Change::new(look, &before);
        if change.is_empty() {
            return Ok(());
        }
        let generation = self.ledger.next(&change, ending);
        self.ledger.learn(&change);
        self.commit(generation, &tree, bucket)
    }

    /// Once every rank's remains are in, keeps them if together they are whole. Otherwise says why not.
    pub fn conclude(&mut self, attempt: u32, ranks: u32, bucket: Option<&Bucket>) -> io::Result<Option<String>> {
        let all: Option<Vec<Remains>> =
            (0..ranks).map(|rank| self.vault.remains(attempt, rank)).collect::<io::Result<_>>()?;
        let Some(all) = all.filter(|_| self.ledger.attempt <= attempt) else { return Ok(None) };
        self.ledger.attempt = attempt;
        let ending = all.iter().map(|own| own.ended.ending).max().unwrap_or_default();
        let look = merge(&self.vault.base()?, &all.iter().map(|own| Some(&own.look)).collect::<Vec<_>>())?;
        let (before, habit) = (self.vault.tree(self.ledger.current())?, self.ledger.habit.clone());
        let verdict = judge(&look, &before, &habit, ending);
        let earlier = || earlier_saves(&look, &before).and_then(|look| judge(&look, &before, &habit, ending).ok());
        let failed_at_once = all.iter().any(|own| own.ended.failed_at_once);
        match (verdict.clone().ok().or_else(earlier), &verdict) {
            (Some(whole), _) => {
                self.keep(&whole, &all.into_iter().map(|own| own.tree).collect::<Vec<_>>(), ending, bucket)?
            }
            (None, flaw) => flaw.as_ref().err().into_iter().for_each(|flaw| self.ledger.turn_down(flaw)),
        }
        self.note_collected(attempt, failed_at_once).map(|()| verdict.err().map(|flaw| flaw.to_string()))
    }

    /// Makes another run's generation the first of this one. Chunks in a bucket are read where they are.
    pub fn seed(&mut self, source: &Vault, number: Option<u32>) -> io::Result<bool> {
        let (_theirs, ledger, _ours) = (source.hold()?, source.ledger()?, self.vault.store.hold()?);
        let chosen = ledger.generations.iter().find(|own| Some(own.number) == number.or(ledger.current));
        let Some(generation) = chosen.cloned() else { return Ok(false) };
        let tree = source.tree(Some(&generation))?;
        for part in self.vault.store.missing(&tree)?.iter().filter(|part| source.store.has_part(part)) {
            towline_files::folder::link_or_copy(&source.store.blob(part.hash)?, &self.vault.store.blob(part.hash)?)?;
        }
        self.vault.store.put_manifest(&tree)?;
        self.ledger
            .add(Generation { number: 1, attempt: 0, is_passed_over: false, is_unproven: false, ..generation }, KEPT);
        self.save().map(|()| true)
    }

    fn commit(&mut self, generation: Generation, tree: &Manifest, bucket: Option<&Bucket>) -> io::Result<()> {
        let Vault { store, root, run } = self.vault;
        store.put_manifest(tree)?;
        let place = bucket.map(|bucket| (bucket.url.clone(), bucket.target.clone()));
        self.ledger.add(Generation { bucket: place, ..generation.with(tree) }, KEPT);
        self.save()?;
        let mut kept: HashSet<String> = self.ledger.generations.iter().map(|own| own.tree.clone()).collect();
        for item in listing(root).filter(|item| item.file_name().to_string_lossy().starts_with(REMAINS)) {
            kept.extend(
                read_record::<Remains>(&item.path()).ok().flatten().map(|own| Manifest::id(&own.tree.to_bytes())),
            );
        }
        let (_, used) = store.lock(File::lock).and_then(|_alone| store.collect_garbage(Duration::ZERO, &kept))?;
        if let Some(bucket) = bucket.filter(|bucket| bucket.url.ends_with(&Vault::folder_in_bucket(*run))) {
            // What is left now goes with the next generation.
            let _ = bucket.runtime.block_on(async {
                let unused = bucket
                    .list()
                    .await?
                    .files()
                    .map(|chunk| chunk.path.clone())
                    .filter(|hash| !used.contains(hash))
                    .collect();
                bucket.delete(unused).await
            });
        }
        Ok(())
    }

    /// Format 5 has a copy of each rank's folder, and gave every node the newest version of each file.
    fn take_copies(&mut self, copies: &Path) -> io::Result<()> {
        let mut newest: HashMap<String, (Entry, PathBuf)> = HashMap::new();
        for copy in
            listing(copies).filter(|item| !item.file_name().to_string_lossy().starts_with('.')).map(|item| item.path())
        {
            for entry in Manifest::scan(&copy)?.entries() {
                if newest.get(&entry.path).is_none_or(|(other, _)| other.modified < entry.modified) {
                    newest.insert(entry.path.clone(), (entry.clone(), copy.join(&entry.path)));
                }
            }
        }
        if !newest.is_empty() && self.ledger.generations.is_empty() {
            let manifest = Manifest::with_folders(newest.values().map(|(entry, _)| entry.clone()))?;
            let tree = self.vault.take_in(&manifest, |entry| newest[&entry.path].1.clone())?;
            let at = tree.files().map(|entry| entry.modified / 1_000_000).max().unwrap_or(0);
            self.commit(Generation { number: 1, at, ..Generation::default() }, &tree, None)?;
        }
        remove(copies).and_then(|()| fs::create_dir_all(&self.vault.root))
    }
}

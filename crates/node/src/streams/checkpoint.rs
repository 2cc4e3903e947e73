//! Answers a server's questions about one run's checkpoint.

use std::{
    collections::HashSet,
    fs,
    io::{self, Read, Write},
    path::PathBuf,
};

use towline_files::{
    Assembly, Entry, Manifest,
    checkpoint::{Ended, Generation, Ledger, Look, Observer, Question, SET_ASIDE, Shelf, Shelved},
    folder, listing, read_record, remove,
    transfer::{self, Offer, Supply, answer, hear},
    with_chunks, write_record,
};
use towline_protocol::folder::NodeFolder;

use super::Stdio;
use crate::{process::Processes, tenancy::as_owner};

/// Has the chunks of the files that were last sent or received, so that those are not read again.
const KNOWN: &str = "known.json";
const SENDING: &str = "sending-";

struct Source {
    shelf: Shelf,
    observer: Observer,
    /// Holds the files that are to be sent, where the job does not change them.
    frozen: PathBuf,
    chosen: Manifest,
}

pub fn serve(node: &NodeFolder, run: &str) -> io::Result<()> {
    let (shelf, mut stream) = (Shelf::of(&node.checkpoint(run)), Stdio::open()?);
    // Beside the shelf, which may be another run's that is only read.
    let frozen = format!("{}.{SENDING}{}", shelf.live.display(), fastrand::u32(..)).into();
    let mut source = Source { observer: Observer::new(&shelf.live), shelf, frozen, chosen: Manifest::default() };
    let mut result = Ok(());
    while let Some(question) = result.as_ref().ok().and_then(|()| hear(&mut stream).ok()) {
        result = source.answer(question, &mut stream);
    }
    // The server has been told of any error.
    remove(&source.frozen)
}

impl Source {
    fn answer(&mut self, question: Question, stream: &mut Stdio) -> io::Result<()> {
        match question {
            Question::List => answer(stream, self.shelf.list().map(|(listing, _)| listing)).map(drop),
            Question::Choose(number) => answer(stream, self.choose(number)).map(drop),
            Question::Look(attempt) => answer(stream, self.look(attempt)).map(drop),
            Question::Freeze(paths) => answer(stream, self.freeze(&paths.into_iter().collect())).map(drop),
            Question::Last(ended) => answer(stream, self.last(*ended)).map(drop),
            Question::Send => {
                let manifest = self.with_chunks().map(|manifest| manifest.to_bytes());
                transfer::send(stream, manifest, |part| Ok(Supply::File(self.frozen.join(&part.entry.path))))
            }
            Question::Restore(ledger) => transfer::receive(stream, |offer, manifest| {
                restore(&self.shelf, ledger.map(|own| *own), offer, manifest)
            }),
            Question::Clear => answer(stream, remove(&self.shelf.root)),
        }
    }

    fn set_aside(&mut self, from: &std::path::Path, manifest: Manifest) -> io::Result<()> {
        remove(&self.frozen).and_then(|()| fs::create_dir_all(&self.frozen))?;
        folder::link_tree(from, &manifest, &self.frozen).map(|()| self.chosen = manifest)
    }

    fn choose(&mut self, number: Option<u32>) -> io::Result<Option<Generation>> {
        let Some(Shelved { generation, folder, manifest }) = self.shelf.list()?.0.choose(number) else {
            return Ok(None);
        };
        self.set_aside(&folder, manifest).map(|()| Some(generation))
    }

    fn ended(&self, attempt: u32) -> Option<Ended> {
        self.shelf.ended(&Ledger { attempt, ..Ledger::default() })
    }

    fn look(&mut self, attempt: u32) -> io::Result<Option<Look>> {
        self.observer.look(|| as_owner(|| Processes::writers(Processes::scan().all(), &self.shelf.live)))?;
        Ok(self.ended(attempt).is_none().then(|| self.observer.last.clone()))
    }

    fn freeze(&mut self, paths: &HashSet<String>) -> io::Result<bool> {
        let mut look = self.observer.last.clone();
        self.chosen = look.manifest()?.select(|entry| paths.contains(&entry.path));
        look.0.retain(|path, _| self.chosen.get(path).is_some());
        let before =
            Shelved { generation: Generation::default(), folder: PathBuf::new(), manifest: known(&self.shelf) };
        self.shelf.freeze(&look, &before, &self.frozen)
    }

    fn last(&mut self, otherwise: Ended) -> io::Result<(Look, Ended)> {
        let ended = self.ended(otherwise.attempt).unwrap_or(otherwise);
        let look = ended.look(&self.shelf.live)?;
        self.set_aside(&self.shelf.live.clone(), look.manifest()?).map(|()| (look, ended))
    }

    fn with_chunks(&self) -> io::Result<Manifest> {
        let known = known(&self.shelf);
        let as_known = |entry: &Entry| match known.get(&entry.path) {
            Some(known) if known.is_like(entry) && known.has_hashes() => {
                Entry { hash: known.hash.clone(), chunks: known.chunks.clone(), ..entry.clone() }
            }
            _ => entry.clone(),
        };
        let manifest =
            with_chunks(self.chosen.entries().iter().map(as_known).collect(), |entry| self.frozen.join(&entry.path))?;
        let rest = known.entries().iter().filter(|entry| entry.is_at(&self.shelf.live.join(&entry.path)));
        let all = Manifest::with_folders(manifest.entries().iter().chain(rest).cloned())?;
        // A full disk only costs the next copy some time.
        let _ = write_record(&self.shelf.root.join(KNOWN), &all);
        Ok(manifest)
    }
}

fn known(shelf: &Shelf) -> Manifest {
    read_record(&shelf.root.join(KNOWN)).ok().flatten().unwrap_or_default()
}

/// What the node has already is not sent again. What the folder held is set aside.
pub fn restore(
    shelf: &Shelf,
    ledger: Option<Ledger>,
    offer: &mut Offer<'_, impl Read + Write>,
    manifest: &Manifest,
) -> io::Result<()> {
    offer.follows = true;
    let (known, arrived) = (known(shelf), shelf.root.join("arrived"));
    let is_generation = |item: &fs::DirEntry| item.file_name().len() == 64;
    let shelved: Vec<PathBuf> = listing(&shelf.root).filter(is_generation).map(|item| item.path()).collect();
    // Without a ledger the job will write to these very files, so none may be a link to a generation.
    let trees = [&shelf.live].into_iter().chain(shelved.iter().filter(|_| ledger.is_some()));
    let assembly = Assembly::open(&arrived, manifest, |_| true)?;
    assembly.fill(offer, &trees.map(|root| (root.clone(), known.clone())).collect::<Vec<_>>())?;
    assembly.hand_over(|tree| remove(&arrived).and_then(|()| fs::rename(tree, &arrived)))?;

    let aside = shelf.root.join(SET_ASIDE);
    if listing(&shelf.live).next().is_some() {
        remove(&aside).and_then(|()| fs::rename(&shelf.live, &aside))?;
    }
    let (run, folder) = (shelf.live.file_name().unwrap_or_default(), shelf.live.parent().unwrap_or(&shelf.live));
    let left = format!("{}.{SENDING}", run.display());
    let stale = listing(folder).filter(|item| item.file_name().to_string_lossy().starts_with(&left));
    let own = listing(&shelf.root).filter(|item| ![&aside, &arrived].contains(&&item.path()));
    stale.chain(own).try_for_each(|item| remove(&item.path()))?;
    write_record(&shelf.root.join(KNOWN), manifest)?;
    let Some(mut ledger) = ledger else { return remove(&shelf.live).and_then(|()| fs::rename(arrived, &shelf.live)) };
    let tree = shelf.put_manifest(manifest)?;
    fs::rename(arrived, shelf.root.join(&tree))?;
    ledger.generations.iter_mut().for_each(|generation| generation.tree.clone_from(&tree));
    fs::create_dir_all(&shelf.live)?;
    shelf.put_ledger(&Ledger { is_restoring: true, ..ledger })
}

//! The snapshot of a workdir: its hashes, and the upload of what the server lacks.

pub mod freezing;
pub mod listing;

use std::{
    collections::HashMap,
    fs::{self, Metadata},
    io::{self, BufWriter, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use towline_api::{Home, Upload};
use towline_core::{Job, job::carried};
use towline_files::{Entry, Kind, Manifest, Part, hash_file, hash_files, transfer::Supply};

use self::listing::Rules;
use crate::{connection::Connection, output};

/// Small files are sent together in so many bytes. The blocks of a large one are no smaller, and so are not copied for that.
const CHUNK: usize = 128 << 10;
/// Fewer files than this are hashed faster than their hashes are looked up and stored.
const WORTH_CACHING: (usize, u64) = (50, 1 << 20);

/// Where its entries are on this machine.
#[derive(Clone, Default)]
struct Places {
    root: PathBuf,
    /// The job's `files`, by their paths in the snapshot.
    carried: Vec<(PathBuf, PathBuf)>,
    /// The bytes of files that a running job may be writing to, by their hashes.
    held: Arc<HashMap<String, Vec<u8>>>,
}

impl Places {
    fn of(&self, entry: &Entry) -> PathBuf {
        let carried = self.carried.iter().find_map(|(inside, source)| {
            let below = Path::new(&entry.path).strip_prefix(inside).ok()?;
            Some(if below.as_os_str().is_empty() { source.clone() } else { source.join(below) })
        });
        carried.unwrap_or_else(|| self.root.join(&entry.path))
    }
}

pub struct Snapshot {
    places: Places,
    pub manifest: Arc<Manifest>,
    bytes: bytes::Bytes,
    pub id: String,
    /// Paths of the workdir that an ignore rule has left out.
    pub ignored: Vec<String>,
    /// It is for this machine, and nothing is shipped.
    pub is_frozen: bool,
}

impl Snapshot {
    /// Of the workdir, if there is one to ship, and of the job's `files`.
    pub fn take(root: Option<&Path>, job: &Job, rules: &Rules, home: &Home) -> anyhow::Result<Self> {
        let mut entries = root.map(|root| hashed(root, rules, home)).transpose()?.unwrap_or_default();
        let ignored = root.map(|root| listing::ignored(root, &entries)).unwrap_or_default();
        let mut places = Places { root: root.map(Into::into).unwrap_or_default(), ..Places::default() };
        for (number, source) in job.carried_files() {
            let (source, inside) = (Path::new(source), format!("{}/{number}", carried::FOLDER));
            let top = Entry::describe(source, source, &fs::metadata(source)?)?
                .with_context(|| format!("{} is neither a file nor a folder", source.display()))?;
            if top.kind == Kind::Folder {
                entries.extend(
                    hashed(source, &Rules { ignore_file: None, ships_git: false, ..rules.clone() }, home)?
                        .into_iter()
                        .map(|entry| Entry { path: format!("{inside}/{}", entry.path), ..entry }),
                );
            }
            let hash = if top.kind == Kind::File { hash_file(source)? } else { String::new() };
            entries.push(Entry { path: inside.clone(), hash, modified: 0, ..top });
            places.carried.push((inside.into(), source.into()));
        }
        entries.extend(places.carried.first().map(|_| Entry {
            path: carried::FOLDER.into(),
            kind: Kind::Folder,
            ..Entry::default()
        }));
        Ok(Self { ignored, ..Self::of(entries, places)? })
    }

    /// Of a folder or a file, whole. Links give what they point at, since that may be anywhere.
    pub fn of_input(path: &Path, home: &Home) -> anyhow::Result<Self> {
        let root = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
        let mut entries = Vec::new();
        let walk = ignore::WalkBuilder::new(path).standard_filters(false).follow_links(true).build();
        for item in walk
            .filter(|item| item.as_ref().is_ok_and(|item| item.path() != root) || item.is_err())
            .take(towline_files::MAX_ENTRIES + 1)
        {
            let item = item.map_err(|error| match error {
                ignore::Error::WithPath { path, .. } if path.is_symlink() && !path.exists() => {
                    anyhow::anyhow!("the link {} points at nothing; mend it or remove it", path.display())
                }
                error => error.into(),
            });
            let item = item.with_context(|| format!("the input {} cannot be read", path.display()))?;
            let metadata = fs::metadata(item.path())?;
            entries.extend(Entry::describe(root, item.path(), &metadata)?.map(|entry| (entry, metadata)));
        }
        let too_many = || format!("the input {} cannot be used", path.display());
        Manifest::new(entries.iter().map(|(entry, _)| entry.clone()).collect()).with_context(too_many)?;
        Self::of(with_hashes(root, entries, home)?, Places { root: root.into(), ..Places::default() })
    }

    /// Of the code in a workdir on the server's own machine.
    pub fn freeze(root: &Path, rules: &Rules, scope: freezing::Scope, home: &Home) -> anyhow::Result<Self> {
        let (files, mut entries) = freezing::list(root, rules, scope, home.path());
        let (loose, firm): (Vec<_>, Vec<_>) = files.into_iter().partition(|(entry, _)| entry.loose);
        entries.extend(with_hashes(root, firm, home)?);
        let mut held = HashMap::new();
        for (bytes, entry) in
            loose.into_iter().filter_map(|(entry, _)| Some((fs::read(root.join(&entry.path)).ok()?, entry)))
        {
            let hash = Manifest::id(&bytes);
            entries.push(Entry { size: bytes.len() as u64, hash: hash.clone(), modified: 0, ..entry });
            held.insert(hash, bytes);
        }
        Ok(Self {
            is_frozen: true,
            ..Self::of(entries, Places { root: root.into(), carried: Vec::new(), held: held.into() })?
        })
    }

    fn of(entries: Vec<Entry>, places: Places) -> anyhow::Result<Self> {
        let manifest = Manifest::new(entries)?;
        let bytes = manifest.to_bytes();
        Ok(Self {
            places,
            manifest: manifest.into(),
            id: Manifest::id(&bytes),
            bytes: bytes.into(),
            ignored: Vec::new(),
            is_frozen: false,
        })
    }

    /// Counts as a use of it on the server. A server that is away meanwhile is for the upload to report.
    pub async fn renew(&self, connection: &Connection) {
        let _ = connection.client.begin_snapshot(self.bytes.clone()).await;
    }

    /// `check` is called first if there is much to send.
    pub async fn upload(
        &self,
        connection: &Connection,
        check: impl AsyncFnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let Upload { missing, received, .. } =
            connection.call(async |client| client.begin_snapshot(self.bytes.clone()).await).await?;
        if missing.is_empty() {
            return Ok(());
        }
        let size = self.manifest.pick(&missing)?.iter().map(|part| part.length).sum::<u64>() - received;
        if size > WORTH_CACHING.1 {
            check().await?;
        }
        let bar = output::transfer_bar("uploading", size);
        let (sender, mut chunks) = tokio::sync::mpsc::channel(4);
        let (places, manifest, progress) = (self.places.clone(), self.manifest.clone(), bar.clone());
        let reader = tokio::task::spawn_blocking(move || {
            let mut body = BufWriter::with_capacity(CHUNK, progress.wrap_write(Chunks(sender)));
            let places_line = serde_json::to_string(&missing)? + "\n";
            progress.inc_length(places_line.len() as u64);
            body.write_all(places_line.as_bytes())?;
            manifest.pick(&missing)?.into_iter().try_for_each(|part| {
                // The server checks the hash.
                let skipped = if part.place == missing[0] { received } else { 0 };
                let part = Part { hash: "", offset: skipped, length: part.length - skipped, ..part };
                let file = Supply::File(places.of(part.entry));
                match places.held.get(&part.entry.hash) {
                    Some(bytes) => body.write_all(&bytes[skipped as usize..]),
                    None => part.copy(&mut file.open(&part)?, |_, block| body.write_all(block)),
                }
            })?;
            body.flush()
        });
        let sent = connection
            .client
            .finish_snapshot(
                &self.id,
                received,
                futures_util::stream::poll_fn(move |context| chunks.poll_recv(context)),
            )
            .await;
        bar.finish_and_clear();
        match reader.await? {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(sent?),
        }
    }
}

fn hashed(root: &Path, rules: &Rules, home: &Home) -> anyhow::Result<Vec<Entry>> {
    let entries = listing::list(root, rules, home.path())?;
    listing::check_size(root, &entries)?;
    with_hashes(root, entries, home)
}

fn with_hashes(root: &Path, mut entries: Vec<(Entry, Metadata)>, home: &Home) -> anyhow::Result<Vec<Entry>> {
    let mut files: Vec<_> = entries.iter_mut().filter(|(entry, _)| entry.kind == Kind::File).collect();
    if files.len() < WORTH_CACHING.0 && files.iter().map(|(entry, _)| entry.size).sum::<u64>() < WORTH_CACHING.1 {
        hash_all(root, &mut files)?;
    } else {
        hash_with_cache(root, home, files)?;
    }
    Ok(entries.into_iter().map(|(entry, _)| Entry { modified: 0, ..entry }).collect())
}

struct Chunks(tokio::sync::mpsc::Sender<io::Result<bytes::Bytes>>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Ok(bytes.to_vec().into())).map(|()| bytes.len()).or(Err(io::ErrorKind::BrokenPipe.into()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn hash_all(root: &Path, files: &mut [&mut (Entry, Metadata)]) -> io::Result<()> {
    let hashes = hash_files(root, &files.iter().map(|(entry, _)| entry).collect::<Vec<_>>())?;
    files.iter_mut().zip(hashes).for_each(|((entry, _), hash)| entry.hash = hash);
    Ok(())
}

/// A file with the same inode, size and change time has the same bytes. Each line of the cache is `STAMP HASH`.
fn hash_with_cache(root: &Path, home: &Home, files: Vec<&mut (Entry, Metadata)>) -> io::Result<()> {
    let (name, began) =
        (format!("hashes/{}", &Manifest::id(root.as_os_str().as_encoded_bytes())[..16]), output::now().0);
    let stamp =
        |file: &Metadata| format!("{:x}-{:x}-{:x}.{:x}", file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    let text = fs::read_to_string(home.path().join(&name)).unwrap_or_default();
    let cache: HashMap<&str, &str> =
        text.lines().filter_map(|line| line.split_once(' ')).filter(|(_, hash)| hash.len() == 64).collect();
    let (mut lines, mut unknown) = (String::with_capacity(text.len()), Vec::new());
    for file in files {
        let stamp = stamp(&file.1);
        if let Some(hash) = cache.get(stamp.as_str()) {
            file.0.hash = (*hash).into();
            lines.extend([&stamp, " ", hash, "\n"]);
        } else {
            unknown.push(file);
        }
    }
    hash_all(root, &mut unknown)?;
    // A second change within one tick of the file system's clock would leave the stamp as it is.
    let has_settled = |file: &Metadata| {
        began - (file.ctime() * 1000 + file.ctime_nsec() / 1_000_000) > if file.ctime_nsec() == 0 { 2000 } else { 20 }
    };
    unknown.retain(|(_, file)| has_settled(file));
    if !unknown.is_empty() {
        lines.extend(unknown.iter().map(|(entry, file)| format!("{} {}\n", stamp(file), entry.hash)));
        let _ = fs::create_dir_all(home.path().join("hashes")).and_then(|()| home.write(&name, lines.as_bytes()));
    }
    Ok(())
}

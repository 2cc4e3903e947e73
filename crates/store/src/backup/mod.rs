//! A backup: one tar file with a header, the sealing key, each table as lines of JSON, the files, and an end mark.
//!
//! Nothing in it belongs to one kind of database, so it also moves an installation from one to the other.

mod restore;

use std::{
    fs::{self, File},
    io::{self, BufWriter, Read, Seek, Write},
    path::{Path, PathBuf},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use futures_util::TryStreamExt;
pub use restore::{Restoring, restore};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::{AnyConnection, AssertSqlSafe, Column, Row, any::AnyRow};
use towline_files::{
    ContentStore,
    checkpoint::{LEDGER, SHELF},
};

use crate::{
    Error, Result,
    database::{Database, FORMAT, select_setting},
    seal::{KEY_FILE, PROOF},
};

const HEADER: &str = "towline-backup.json";
const END: &str = "end";
/// Each with the format that brought it.
const TABLES: [(&str, usize); 16] = [
    ("settings", 1),
    ("submissions", 1),
    ("runs", 1),
    ("targets", 2),
    ("nodes", 2),
    ("tokens", 2),
    ("secrets", 2),
    ("usage", 2),
    ("machines", 3),
    ("credentials", 3),
    ("quotas", 4),
    ("team", 5),
    ("audit", 5),
    ("deliveries", 5),
    ("tallies", 7),
    ("token_counts", 8),
];
/// They open as much as the key does, and go with it.
const PRIVATE: [&str; 3] = ["tls-cert.pem", "tls-key.pem", "admin-token"];

#[derive(Serialize, Deserialize)]
struct Header {
    /// The database's.
    format: usize,
    key_proof: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Contents {
    pub runs: u64,
    pub files: u64,
    pub has_key: bool,
}

/// The server may be running. The tables are of one moment, and the files are no older.
pub async fn back_up(home: &Path, url: Option<&str>, to: &Path, with_key: bool) -> Result<Contents> {
    let (database, failed) = (Database::at(home, url)?, Error::file(to));
    let mut reader = database.readers.acquire().await?;
    let begin = if database.is_postgres() { "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" } else { "BEGIN" };
    sqlx::raw_sql(begin).execute(&mut *reader).await?;
    let format: i64 = sqlx::query_scalar("SELECT MAX(version) FROM _sqlx_migrations").fetch_one(&mut *reader).await?;
    let key_proof = select_setting(PROOF).fetch_one(&mut *reader).await?;
    let header = Header { format: format as usize, key_proof };
    header.check()?;

    let folder = to.parent().filter(|folder| *folder != "").unwrap_or(".".as_ref());
    let draft = tempfile::NamedTempFile::new_in(folder).map_err(&failed)?;
    let mut archive = Archive(tar::Builder::new(BufWriter::new(draft.as_file())));
    let mut contents = Contents { has_key: with_key, ..Contents::default() };
    archive.add_bytes(HEADER, &serde_json::to_vec(&header)?).map_err(&failed)?;
    if with_key {
        let key = home.join(KEY_FILE);
        archive.add_bytes(KEY_FILE, &fs::read(&key).map_err(Error::file(&key))?).map_err(&failed)?;
    }
    for (table, _) in TABLES.iter().filter(|(_, since)| *since <= header.format) {
        let mut lines = tempfile::tempfile_in(folder).map_err(&failed)?;
        let rows = dump(&mut reader, table, &lines).await?.map_err(&failed)?;
        contents.runs += if *table == "runs" { rows } else { 0 };
        lines.rewind().and_then(|()| archive.add_file(&Path::new("tables").join(table), &lines)).map_err(&failed)?;
    }
    sqlx::raw_sql("COMMIT").execute(&mut *reader).await?;
    for (from, below) in places(home, with_key)? {
        let from = from.canonicalize().unwrap_or(from);
        contents.files += archive.add_tree(&from, &Path::new("files").join(below)).map_err(Error::file(&from))?;
    }
    archive.finish().map_err(&failed)?;
    draft.as_file().sync_all().map_err(&failed)?;
    draft.persist(to).map_err(|error| failed(error.error))?;
    Ok(contents)
}

impl Header {
    fn check(&self) -> Result<()> {
        let format = self.format;
        let why = format!("the data has format {format}, which this program does not know; upgrade Towline");
        (1..=FORMAT).contains(&format).then_some(()).ok_or(Error::Refused(why))
    }
}

/// What is copied, and where it goes below a home. Running jobs' spools come before the logs that they turn into.
fn places(home: &Path, with_key: bool) -> Result<Vec<(PathBuf, PathBuf)>> {
    let files = towline_data::Files::open(home).map_err(Error::file(home))?;
    let folders = [files.logs.clone(), files.snapshots.root.clone()].into_iter().chain(files.result_folders());
    let others = PRIVATE.into_iter().filter(|_| with_key).map(|name| home.join(name));
    let below = |path: &PathBuf| path.strip_prefix(home).expect("it is in the home").to_owned();
    let spools = (files.local.spools(), below(&files.logs));
    Ok([spools].into_iter().chain(folders.chain(others).map(|path| (path.clone(), below(&path)))).collect())
}

/// The first line has the columns' names. Returns the number of rows.
async fn dump(reader: &mut AnyConnection, table: &str, to: &File) -> Result<io::Result<u64>> {
    let (mut rows, mut lines, mut count) =
        (sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(reader), BufWriter::new(to), 0);
    while let Some(row) = rows.try_next().await? {
        let names = (count == 0).then(|| row.columns().iter().map(Column::name).collect::<Value>());
        let values = (0..row.len()).map(|column| value(&row, column)).collect::<sqlx::Result<Value>>()?;
        if let Err(error) = names.into_iter().chain([values]).try_for_each(|line| writeln!(lines, "{line}")) {
            return Ok(Err(error));
        }
        count += 1;
    }
    Ok(lines.flush().map(|()| count))
}

/// Bytes are a list with their Base64 in it.
fn value(row: &AnyRow, column: usize) -> sqlx::Result<Value> {
    (row.try_get::<String, _>(column).map(Value::from))
        .or_else(|_| row.try_get::<i64, _>(column).map(Value::from))
        .or_else(|_| row.try_get::<Vec<u8>, _>(column).map(|bytes| json!([STANDARD.encode(bytes)])))
}

/// Whether the folder with this name in the archive is a vault or a shelf, and not a job's.
fn is_towlines(name: &Path) -> bool {
    let is_shelf = name.parent() == Some("files/node/checkpoints".as_ref()) && name.to_string_lossy().ends_with(SHELF);
    is_shelf || name.parent() == Some("files/checkpoints".as_ref())
}

struct Archive<W: Write>(tar::Builder<W>);

impl<W: Write> Archive<W> {
    fn add_bytes(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o600);
        header.set_size(bytes.len() as u64);
        self.0.append_data(&mut header, name, bytes)
    }

    fn finish(mut self) -> io::Result<()> {
        self.add_bytes(END, b"")?;
        self.0.into_inner()?.flush()
    }

    /// At the size that it has now, however it changes meanwhile.
    fn add_file(&mut self, name: &Path, file: &File) -> io::Result<()> {
        let (mut header, metadata) = (tar::Header::new_gnu(), file.metadata()?);
        header.set_metadata(&metadata);
        self.0.append_data(&mut header, name, file.chain(io::repeat(0)).take(metadata.len()))
    }

    /// Returns the number of files. Those that go meanwhile are passed over.
    fn add_tree(&mut self, from: &Path, name: &Path) -> io::Result<u64> {
        let mut add = || {
            let kind = fs::symlink_metadata(from)?.file_type();
            if kind.is_file() {
                return self.add_file(name, &File::open(from)?).map(|()| 1);
            } else if kind.is_symlink() || kind.is_dir() {
                self.0.follow_symlinks(false);
                self.0.append_path_with_name(from, name)?;
            }
            // A ledger names only whole generations, and none of those is deleted while its lock is held.
            let has_ledger = kind.is_dir() && from.join(LEDGER).exists() && is_towlines(name);
            // Likewise for snapshots.
            let has_lock = has_ledger || kind.is_dir() && name == Path::new("files/node/snapshots");
            let _held = has_lock.then(|| towline_files::lock(&from.join("lock"), File::lock_shared)).transpose()?;
            if has_ledger {
                self.add_file(&name.join(LEDGER), &File::open(from.join(LEDGER))?)?;
            }
            let mut items = if kind.is_dir() { fs::read_dir(from)?.collect::<io::Result<_>>()? } else { Vec::new() };
            items.retain(|item| !has_ledger || item.file_name() != LEDGER);
            items.sort_by_key(|item| item.file_name() != ContentStore::WHOLE);
            let counts = items.iter().map(|item| self.add_tree(&item.path(), &name.join(item.file_name())));
            counts.chain([Ok(has_ledger.into())]).sum()
        };
        add().or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(0) } else { Err(error) })
    }
}

#[cfg(test)]
mod tests {
    use towline_files::{Entry, Manifest, transfer::Sink};

    use super::*;

    /// Calls its function before each write.
    struct Busy<F>(Vec<u8>, F);

    impl<F: FnMut()> Write for Busy<F> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.1();
            self.0.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn snapshots_that_are_finished_during_a_backup_are_in_it_with_their_files_or_not_at_all() {
        let (home, restored) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (store, name, mut sent) = (ContentStore::at(home.path().into()), Path::new("files/node/snapshots"), 0_u8);
        let mut upload = || {
            sent = sent.saturating_add(1);
            let entry = Entry { path: "a".into(), size: 1, hash: Manifest::id(&[sent]), ..Entry::default() };
            let (_held, manifest) = (store.hold().unwrap(), Manifest::new(vec![entry]).unwrap());
            store.take(&manifest.parts().next().unwrap(), &mut &[sent][..]).unwrap();
            store.put_manifest(&manifest).unwrap();
        };
        upload();
        let mut archive = Archive(tar::Builder::new(Busy(Vec::new(), upload)));
        archive.add_tree(home.path(), name).unwrap();
        tar::Archive::new(&archive.0.into_inner().unwrap().0[..]).unpack(restored.path()).unwrap();
        let store = ContentStore::at(restored.path().join(name));
        let trees = towline_files::listing(&store.root.join(ContentStore::WHOLE));
        let lacking = trees.map(|tree| store.manifest(&tree.file_name().to_string_lossy()).unwrap());
        assert_eq!(lacking.map(|tree| store.missing(&tree).unwrap().len()).max(), Some(0));
    }
}

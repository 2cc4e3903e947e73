//! Connections and migrations, for SQLite and PostgreSQL alike.
//!
//! All writes take turns on one connection, so no writer ever meets a locked database.

use std::{
    path::{Path, PathBuf},
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use sqlx::{
    Any, AnyConnection, AnyPool, ConnectOptions, Connection, SqlStr,
    any::{AnyArguments, AnyConnectOptions, AnyPoolOptions},
    migrate::{MigrateError, Migration, MigrationType, Migrator},
};
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};
use towline_core::value::words::encoded;

use crate::{Error, Result};

/// A released migration never changes: its checksum is in every user's database.
const MIGRATIONS: &[(&str, &str)] = &[
    ("runs", include_str!("../migrations/1-runs.sql")),
    ("fleet", include_str!("../migrations/2-fleet.sql")),
    ("clouds", include_str!("../migrations/3-clouds.sql")),
    ("quotas", include_str!("../migrations/4-quotas.sql")),
    ("teams", include_str!("../migrations/5-teams.sql")),
    ("checkpoints", include_str!("../migrations/6-checkpoints.sql")),
    ("tallies", include_str!("../migrations/7-tallies.sql")),
    ("token counts", include_str!("../migrations/8-token-counts.sql")),
];

/// The PostgreSQL advisory lock that marks a database's one server: "towline" in ASCII.
const SERVER_LOCK: &str = "SELECT pg_advisory_lock(32773647720672869)";
const PATIENCE: Duration = Duration::from_secs(10);
const READERS: u32 = 4;
pub const LEASE: Duration = Duration::from_secs(10);
const EPOCH: &str = "SELECT value FROM settings WHERE name = 'epoch'";
pub const FORMAT: usize = MIGRATIONS.len();

pub type Query<'a> = sqlx::query::Query<'a, Any, AnyArguments>;
pub type TextQuery<'a> = sqlx::query::QueryScalar<'a, Any, String, AnyArguments>;

#[derive(Clone, Copy, PartialEq)]
enum Engine {
    Sqlite { shared_disk: bool },
    Postgres,
}

pub struct Database {
    url: String,
    /// SQLite's.
    file: Option<PathBuf>,
    engine: Engine,
    writer: Mutex<Option<AnyConnection>>,
    pub readers: AnyPool,
    /// On PostgreSQL. It grows with each server that opens the database.
    epoch: OnceLock<u64>,
    is_leased: AtomicBool,
}

impl Database {
    pub async fn open(home: &Path, url: Option<&str>) -> Result<Self> {
        let database = Self::at(home, url)?;
        database.prepare().await.map(|()| database)
    }

    /// Brings it up to date.
    pub async fn prepare(&self) -> Result<()> {
        self.migrate(&mut *self.writer().await?, FORMAT).await?;
        if self.is_postgres() {
            // By the clock too, so that it also grows when a backup is restored.
            let last: u64 = self.setting("epoch").await?.and_then(|text| text.parse().ok()).unwrap_or(0);
            let epoch = (last + 1).max(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
            self.set_setting("epoch", &epoch.to_string()).await?;
            let _ = self.epoch.set(epoch);
        }
        Ok(())
    }

    /// Whether no server has used it. That changes nothing in it.
    pub async fn is_empty(&self) -> Result<bool> {
        // SQLite would make the file, and delete a write-ahead log that it finds beside an empty one.
        if self.file.as_ref().is_some_and(|file| file.metadata().map_or(!file.exists(), |file| file.len() == 0)) {
            return Ok(true);
        }
        let tables = if self.is_postgres() {
            "SELECT COUNT(to_regclass('settings'))"
        } else {
            "SELECT COUNT(*) FROM sqlite_master WHERE name = 'settings'"
        };
        let tables: i64 = sqlx::query_scalar(tables).fetch_one(&mut *self.writer().await?).await?;
        Ok(tables == 0 || self.setting(crate::seal::PROOF).await?.is_none())
    }

    /// For messages.
    pub fn place(&self) -> String {
        self.file.as_ref().map_or_else(|| redact_url(&self.url), |file| file.display().to_string())
    }

    /// Connects to nothing yet.
    pub fn at(home: &Path, url: Option<&str>) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let file = home.join("towline.db");
        let (url, engine) = match url {
            Some(url) if url.starts_with("postgres://") || url.starts_with("postgresql://") => {
                (url.to_owned(), Engine::Postgres)
            }
            Some(_) => {
                let why = "the database must be a URL such as postgres://user:password@host/name";
                return Err(Error::Refused(why.into()));
            }
            None => (sqlite_url(&file), Engine::Sqlite { shared_disk: towline_system::is_shared_disk(home) }),
        };
        // Without lifetimes the pool needs no timer, so an idle server never wakes.
        let options = AnyPoolOptions::new().max_connections(READERS).idle_timeout(None).max_lifetime(None);
        let options = options.test_before_acquire(engine == Engine::Postgres).acquire_timeout(PATIENCE);
        // The kernel caches the file anyway, and every commit empties a reader's own cache.
        let options = options.after_connect(move |reader, _| {
            Box::pin(async move {
                if engine != Engine::Postgres {
                    sqlx::raw_sql("PRAGMA cache_size = -256").execute(reader).await?;
                }
                Ok(())
            })
        });
        let readers = options.connect_lazy(&url).map_err(|error| unreachable_database(&url, &error))?;
        Ok(Self {
            url,
            file: (engine != Engine::Postgres).then_some(file),
            engine,
            writer: Mutex::new(None),
            readers,
            epoch: OnceLock::new(),
            is_leased: AtomicBool::new(false),
        })
    }

    pub fn is_postgres(&self) -> bool {
        self.engine == Engine::Postgres
    }

    /// The parameters of so many rows. SQLite's have no numbers, since it searches through all of them for each.
    pub fn values(&self, rows: usize, columns: usize) -> String {
        let parameter = |place: usize| if self.is_postgres() { format!("${}", place + 1) } else { "?".into() };
        let row = |row: usize| (row * columns..(row + 1) * columns).map(parameter).collect::<Vec<_>>().join(",");
        format!("({})", (0..rows).map(row).collect::<Vec<_>>().join("),("))
    }

    /// Returns the epoch.
    pub async fn lease(&self) -> Result<u64> {
        let epoch =
            self.epoch.get().ok_or_else(|| Error::Refused("only PostgreSQL can serve several servers".into()))?;
        self.is_leased.store(true, Ordering::Relaxed);
        limit_silence(&mut *self.writer().await?).await.map(|()| *epoch)
    }

    pub fn engine(&self) -> &'static str {
        if self.engine == Engine::Postgres { "postgresql" } else { "sqlite" }
    }

    /// The connection for writing. On PostgreSQL it holds the server's lock, so the epoch that it has just read cannot
    /// change while it lives. One that was dropped is replaced.
    pub async fn writer(&self) -> Result<MappedMutexGuard<'_, AnyConnection>> {
        let mut writer = self.writer.lock().await;
        if let Some(connection) = writer.as_mut()
            && self.check_epoch(connection).await.is_err()
        {
            *writer = None;
        }
        if writer.is_none() {
            let mut connection = self.connect_writer().await?;
            self.check_epoch(&mut connection).await?;
            *writer = Some(connection);
        }
        Ok(MutexGuard::map(writer, |writer| writer.as_mut().expect("connected above")))
    }

    async fn check_epoch(&self, connection: &mut AnyConnection) -> Result<()> {
        let Some(own) = self.epoch.get() else { return Ok(()) };
        let current: String = sqlx::query_scalar(EPOCH).fetch_one(connection).await?;
        if current == own.to_string() { Ok(()) } else { Err(Error::Replaced) }
    }

    async fn connect_writer(&self) -> Result<AnyConnection> {
        let options: AnyConnectOptions = self.url.parse().map_err(|error| unreachable_database(&self.url, &error))?;
        // A standby waits for the lock again and again, which is not to fill its log.
        let options = options.log_slow_statements(log::LevelFilter::Warn, PATIENCE);
        let connecting = tokio::time::timeout(PATIENCE, options.connect());
        let mut connection = (connecting.await.map_err(|_| unreachable_database(&self.url, &"it did not answer"))?)
            .map_err(|error| unreachable_database(&self.url, &error))?;
        let setup = match self.engine {
            Engine::Sqlite { shared_disk: false } => {
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8388608"
            }
            // A write-ahead log needs shared memory, which network file systems do not give.
            Engine::Sqlite { shared_disk: true } => "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL",
            // Long enough for the session of a server that was just killed to end.
            Engine::Postgres => "SET lock_timeout = '3s'",
        };
        sqlx::raw_sql(setup).execute(&mut connection).await.map_err(|error| unreachable_database(&self.url, &error))?;
        if self.engine == Engine::Postgres && sqlx::raw_sql(SERVER_LOCK).execute(&mut connection).await.is_err() {
            return Err(Error::Taken(redact_url(&self.url)));
        } else if self.is_leased.load(Ordering::Relaxed) {
            limit_silence(&mut connection).await?;
        }
        Ok(connection)
    }

    /// Up to that format.
    pub async fn migrate(&self, connection: &mut AnyConnection, format: usize) -> Result<()> {
        let migration = |(version, (name, sql)): (i64, &(&'static str, &'static str))| {
            Migration::new(version, (*name).into(), MigrationType::Simple, SqlStr::from_static(sql), false)
        };
        let migrator = Migrator::with_migrations((1..).zip(&MIGRATIONS[..format]).map(migration).collect());
        migrator.run(connection).await.map_err(|error| match error {
            MigrateError::VersionMissing(version) => Error::Refused(format!(
                "the database has format {version}, and Towline {} reads only up to {FORMAT}; upgrade Towline",
                env!("CARGO_PKG_VERSION")
            )),
            error => Error::Refused(format!("{} cannot be brought up to date: {error}", redact_url(&self.url))),
        })
    }

    pub async fn setting(&self, name: &str) -> Result<Option<String>> {
        Ok(select_setting(name).fetch_optional(&mut *self.writer().await?).await?)
    }

    pub async fn set_setting(&self, name: &str, value: &str) -> Result<()> {
        put_setting(name, value).execute(&mut *self.writer().await?).await?;
        Ok(())
    }

    pub async fn close(&self) {
        self.readers.close().await;
        if let Some(writer) = self.writer.lock().await.take() {
            let _ = writer.close().await;
        }
    }
}

pub fn select_setting(name: &str) -> TextQuery<'_> {
    sqlx::query_scalar("SELECT value FROM settings WHERE name = $1").bind(name)
}

pub fn put_setting<'a>(name: &'a str, value: &'a str) -> Query<'a> {
    let sql =
        "INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = excluded.value";
    sqlx::query(sql).bind(name).bind(value)
}

async fn limit_silence(connection: &mut AnyConnection) -> Result<()> {
    let most = LEASE.as_millis();
    let limits = format!("SET idle_session_timeout = {most}; SET idle_in_transaction_session_timeout = {most}");
    let too_old = |error| Error::Refused(format!("`--shared` needs PostgreSQL 14 or later: {error}"));
    sqlx::raw_sql(sqlx::AssertSqlSafe(limits)).execute(connection).await.map(drop).map_err(too_old)
}

fn unreachable_database(url: &str, error: &dyn std::fmt::Display) -> Error {
    // The line is one of PostgreSQL's own source.
    let error = error.to_string();
    let why = error.split(" at line ").next().unwrap_or_default();
    Error::Refused(format!("cannot open the database {}: {why}", redact_url(url)))
}

/// The URL without its password and its options, which may hold one too.
pub fn redact_url(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return "(not a URL)".into() };
    let place = rest.rsplit_once('@').filter(|_| scheme != "sqlite").map_or(rest, |(_, place)| place);
    format!("{scheme}://{}", place.split('?').next().unwrap_or_default())
}

fn sqlite_url(file: &Path) -> String {
    format!("sqlite://{}?mode=rwc", encoded(file.as_os_str().as_encoded_bytes()).replace("%2F", "/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_are_not_shown() {
        for url in ["postgres://me:p@ss?@db:5432/runs", "postgres://db:5432/runs?password=secret"] {
            assert_eq!(redact_url(url), "postgres://db:5432/runs");
        }
    }

    #[tokio::test]
    async fn a_shared_disk_gets_no_write_ahead_log() {
        let home = tempfile::tempdir().unwrap();
        let mut database = Database::open(home.path(), None).await.unwrap();
        for (shared_disk, wanted) in [(false, "wal"), (true, "truncate")] {
            database.close().await;
            database.engine = Engine::Sqlite { shared_disk };
            let mode = sqlx::query_scalar::<_, String>("PRAGMA journal_mode");
            assert_eq!(mode.fetch_one(&mut *database.writer().await.unwrap()).await.unwrap(), wanted);
        }
    }
}

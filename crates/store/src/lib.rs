//! All that Towline keeps: the database with its migrations, logs, and sealed values. All SQL is here.

mod artifacts;
mod clouds;
mod database;
mod files;
mod fleet;
mod runs;
mod seal;
mod secrets;
mod usage;

use std::{io, path::Path};

pub use artifacts::Artifacts;
pub use clouds::Credential;
pub use database::redact_url;
pub use files::Files;
pub use fleet::{Holder, Token};
pub use runs::{Filter, Lookup};
pub use secrets::Scope;

use crate::{database::Database, seal::Sealer};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The message names the cure.
    #[error("{0}")]
    Refused(String),
    #[error("the database failed: {0}")]
    Database(sqlx::Error),
    #[error("the disk with Towline's home folder is full; free some space there (`towline doctor` names it)")]
    DiskFull,
    #[error("a stored record cannot be read: {0}")]
    Record(serde_json::Error),
    #[error("cannot use {path}: {error}")]
    File { path: String, error: io::Error },
}

impl Error {
    fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::File { path: path.display().to_string(), error }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let is_full = error.as_database_error().is_some_and(|error| error.code().is_some_and(|code| code == "13"));
        if is_full { Self::DiskFull } else { Self::Database(error) }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Record(error)
    }
}

pub type Result<T> = std::result::Result<T, Error>;

pub struct Store {
    database: Database,
    sealer: Sealer,
    pub files: Files,
}

impl Store {
    /// Opens the state in `home` and brings it up to date. Without a URL the database is a SQLite file there.
    pub async fn open(home: &Path, url: Option<&str>) -> Result<Self> {
        let files = Files::open(home)?;
        files.keep_reserve();
        let database = Database::open(home, url).await?;
        let sealer = Sealer::open(home, &database).await?;
        Ok(Self { database, sealer, files })
    }

    /// Names this database among others, as on a machine that several servers use.
    pub async fn installation(&self) -> Result<String> {
        const NAME: &str = "installation";
        if let Some(id) = self.database.setting(NAME).await? {
            return Ok(id);
        }
        let id = towline_core::RunId::from_random(fastrand::u64(..)).to_string();
        self.database.add_setting(NAME, &id).await.map(|()| id)
    }

    /// `sqlite` or `postgresql`.
    pub fn engine(&self) -> &'static str {
        self.database.engine()
    }

    pub async fn close(&self) {
        self.database.close().await;
    }
}

//! All that Towline keeps: the database with its migrations, logs, and sealed values. All SQL is here.

mod database;
mod logs;
mod runs;
mod seal;

use std::{io, path::Path};

pub use database::redact_url;
pub use logs::Logs;
pub use runs::{Filter, Lookup};

use crate::{database::Database, seal::Sealer};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The message names the cure.
    #[error("{0}")]
    Refused(String),
    #[error("the database failed: {0}")]
    Database(sqlx::Error),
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
        Self::Database(error)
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
    pub logs: Logs,
}

impl Store {
    /// Opens the state in `home` and brings it up to date. Without a URL the database is a SQLite file there.
    pub async fn open(home: &Path, url: Option<&str>) -> Result<Self> {
        let database = Database::open(home, url).await?;
        let sealer = Sealer::open(home, &database).await?;
        Ok(Self { database, sealer, logs: Logs::open(home)? })
    }

    /// `sqlite` or `postgresql`.
    pub fn engine(&self) -> &'static str {
        self.database.engine()
    }

    pub async fn close(&self) {
        self.database.close().await;
    }
}

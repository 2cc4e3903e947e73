//! Finding and deleting what is past its retention limit.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    path::{Path, PathBuf},
};

use futures_util::TryStreamExt;
use towline_core::{
    Run, RunId, Time,
    retention::{Kept, Retention},
    submission::Code,
};

use crate::{Files, Result, Store};

const SETTING: &str = "retention";

/// One run's files of one kind.
#[derive(Default)]
pub struct Pile {
    pub paths: Vec<PathBuf>,
    pub bytes: u64,
    pub written: Time,
}

fn weigh(path: &Path) -> io::Result<u64> {
    let own = fs::symlink_metadata(path)?;
    if own.is_dir() {
        Ok(fs::read_dir(path)?.flatten().filter_map(|item| weigh(&item.path()).ok()).sum())
    } else {
        Ok(own.len())
    }
}

impl Files {
    pub fn bytes_of(&self, run: &Run) -> u64 {
        self.all_of(run).filter_map(|path| weigh(&path).ok()).sum()
    }

    /// Logs, or outputs with checkpoints. The oldest first.
    pub fn piles(&self, kept: Kept) -> Vec<(RunId, Pile)> {
        let mut piles: HashMap<RunId, Pile> = HashMap::new();
        let folders = if kept == Kept::Logs { vec![self.logs.clone()] } else { self.result_folders() };
        for item in folders.iter().flat_map(fs::read_dir).flatten().flatten() {
            let run = item.file_name().to_str().and_then(|name| name.split('.').next()?.parse().ok());
            let Some((run, written)) = run.zip(item.metadata().and_then(|own| own.modified()).ok()) else { continue };
            let pile = piles.entry(run).or_default();
            (pile.bytes, pile.written) =
                (pile.bytes + weigh(&item.path()).unwrap_or(0), pile.written.max(written.into()));
            pile.paths.push(item.path());
        }
        let mut piles = Vec::from_iter(piles);
        piles.sort_by_key(|(_, pile)| pile.written);
        piles
    }
}

impl Store {
    pub async fn retention(&self) -> Result<Retention> {
        Ok(self.database.setting(SETTING).await?.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default())
    }

    pub async fn set_retention(&self, retention: &Retention) -> Result<()> {
        self.database.set_setting(SETTING, &serde_json::to_string(retention)?).await
    }

    /// The sweep, workflow or service that it is a part of, or else itself.
    pub async fn whole_of(&self, mut id: RunId) -> Result<Option<Run>> {
        loop {
            match self.run(id).await? {
                Some(Run { parent: Some(parent), .. }) => id = parent,
                whole => return Ok(whole),
            }
        }
    }

    /// Those that a retry could want, of all runs that had not ended by then.
    pub async fn snapshots_in_use(&self, since: Time) -> Result<HashSet<String>> {
        let own = "SELECT code, COALESCE(whole.record, own.record) FROM submissions JOIN runs own ON own.id = submissions.id \
                   LEFT JOIN runs whole ON whole.id = own.parent WHERE code LIKE '%\"snapshot\":\"%'";
        let (mut rows, mut used) =
            (sqlx::query_as::<_, (String, String)>(own).fetch(&self.database.readers), HashSet::new());
        while let Some((code, record)) = rows.try_next().await? {
            if serde_json::from_str::<Run>(&record)?.outcome.is_none_or(|outcome| outcome.at >= since) {
                used.extend(serde_json::from_str::<Code>(&code)?.snapshot);
            }
        }
        Ok(used)
    }

    /// Of the finished runs that have none since then. Returns how many runs those were.
    pub async fn remove_samples(&self, before: Time) -> Result<u64> {
        let old = "SELECT run FROM usage WHERE run NOT IN (SELECT id FROM runs WHERE finished = 0) GROUP BY run HAVING MAX(at) < $1";
        let runs: Vec<String> = sqlx::query_scalar(old).bind(before.0).fetch_all(&self.database.readers).await?;
        self.forget_samples(&runs);
        for run in &runs {
            sqlx::query("DELETE FROM usage WHERE run = $1")
                .bind(run)
                .execute(&mut *self.database.writer().await?)
                .await?;
        }
        Ok(runs.len() as u64)
    }

    /// The newest entry stays, so that no sequence number is given twice. Returns how many went.
    pub async fn remove_deeds(&self, before: Time) -> Result<u64> {
        let mut removed = 0;
        loop {
            let oldest = "SELECT sequence, record FROM audit WHERE sequence < (SELECT MAX(sequence) FROM audit) ORDER BY sequence LIMIT 1000";
            let rows: Vec<(i64, String)> = sqlx::query_as(oldest).fetch_all(&self.database.readers).await?;
            let is_old = |(_, record): &&(i64, String)| {
                serde_json::from_str::<crate::Deed>(record).is_ok_and(|deed| deed.at < before)
            };
            let Some((last, _)) = rows.iter().take_while(is_old).last() else { return Ok(removed) };
            let query = sqlx::query("DELETE FROM audit WHERE sequence <= $1").bind(last);
            removed += query.execute(&mut *self.database.writer().await?).await?.rows_affected();
        }
    }
}

//! Submissions and their runs.

use std::collections::HashMap;

use sqlx::{AnyConnection, AssertSqlSafe, Connection};
use towline_core::{Job, Run, RunId, Submission, cluster_state::Changes};

use crate::{
    Delivery, Error, Filter, Result, Store, clouds::write_machine, deliveries::add_deliveries, fleet::write_node,
    tallies::add_tallies,
};

/// Rows go in groups of a power of two up to this, so that a few prepared statements serve every commit.
const MOST_ROWS: usize = 32;
/// A shorter one is too likely a mistyped name.
const SHORTEST_PREFIX: usize = 4;
pub(crate) const COLUMNS: usize = 12;

#[derive(Debug, PartialEq)]
pub enum Lookup {
    Found(Box<Run>),
    /// Only other users have runs of that name. These are the newest of each, the newest first.
    Others(Vec<Run>),
    Ambiguous(Vec<Run>),
    Missing,
}

impl Store {
    /// Writes all of the changes, durably, or none.
    pub async fn commit(&self, changes: &Changes) -> Result<()> {
        self.commit_with(changes, &[]).await
    }

    /// Likewise, with what webhooks are to hear of them.
    pub async fn commit_with(&self, changes: &Changes, deliveries: &[Delivery]) -> Result<()> {
        match self.try_commit(changes, deliveries).await {
            Err(Error::DiskFull) if self.files.free_reserve() => self.try_commit(changes, deliveries).await,
            result => result,
        }
    }

    async fn try_commit(&self, changes: &Changes, deliveries: &[Delivery]) -> Result<()> {
        let mut writer = self.database.writer().await?;
        let mut transaction = writer.begin().await?;
        for submission in &changes.submissions {
            let id = submission.id.as_str();
            sqlx::query(
                "INSERT INTO submissions (id, job, sealed_environment, code, rental) VALUES ($1, $2, $3, $4, $5) \
                 ON CONFLICT (id) DO UPDATE SET job = excluded.job, sealed_environment = excluded.sealed_environment, \
                 code = excluded.code, rental = excluded.rental",
            )
            .bind(id)
            .bind(serde_json::to_string(&submission.job)?)
            .bind(self.sealer.seal(id, &serde_json::to_vec(&submission.environment)?))
            .bind(serde_json::to_string(&submission.code)?)
            .bind(serde_json::to_string(&submission.rental)?)
            .execute(&mut *transaction)
            .await?;
        }
        for (name, machine) in &changes.machines {
            write_machine(&mut transaction, name, machine.as_ref()).await?;
        }
        for (id, node) in &changes.nodes {
            write_node(&mut transaction, id, node.as_ref()).await?;
        }
        add_deliveries(&mut transaction, deliveries).await?;
        add_tallies(&mut transaction, &changes.used).await?;
        let mut runs = changes.runs.as_slice();
        while !runs.is_empty() {
            let (group, rest) = runs.split_at(MOST_ROWS.min(1 << runs.len().ilog2()));
            write_runs(&mut transaction, group, &self.database.values(group.len(), COLUMNS)).await?;
            runs = rest;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn keep_score(&self, id: RunId, score: (i64, Option<f64>)) -> Result<()> {
        let scored = |run: Run| Run { kept_score: Some(Box::new(score)), revision: run.revision + 1, ..run };
        self.commit(&Changes { runs: self.run(id).await?.map(scored).into_iter().collect(), ..Changes::default() })
            .await
    }

    /// Deletes a submission with all its runs.
    pub async fn remove(&self, id: RunId) -> Result<()> {
        self.files.keep_reserve();
        self.tally_loads().await?;
        let mut writer = self.database.writer().await?;
        let mut transaction = writer.begin().await?;
        for statement in [
            "DELETE FROM usage WHERE run IN (SELECT id FROM runs WHERE parent IN (SELECT id FROM runs WHERE parent = $1))",
            "DELETE FROM runs WHERE parent IN (SELECT id FROM runs WHERE parent = $1)",
            "DELETE FROM usage WHERE run = $1",
            "DELETE FROM usage WHERE run IN (SELECT id FROM runs WHERE parent = $1)",
            "DELETE FROM submissions WHERE id IN (SELECT id FROM runs WHERE parent = $1)",
            "DELETE FROM runs WHERE parent = $1",
            "DELETE FROM runs WHERE id = $1",
            "DELETE FROM submissions WHERE id = $1",
        ] {
            sqlx::query(statement).bind(id.as_str()).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn submission(&self, id: RunId) -> Result<Option<Submission>> {
        let query = sqlx::query_as("SELECT job, sealed_environment, code, rental FROM submissions WHERE id = $1")
            .bind(id.as_str());
        let row: Option<(String, Vec<u8>, String, String)> = query.fetch_optional(&self.database.readers).await?;
        let Some((job, sealed, code, rental)) = row else { return Ok(None) };
        let environment = serde_json::from_slice(&self.sealer.unseal(id.as_str(), &sealed)?)?;
        let job = serde_json::from_str(&job)?;
        let code = serde_json::from_str(&code)?;
        Ok(Some(Submission { id, job, environment, code, rental: serde_json::from_str(&rental)? }))
    }

    pub async fn job(&self, submission: RunId) -> Result<Option<Job>> {
        Ok(self.submission(submission).await?.map(|submission| submission.job))
    }

    /// Every submission that has not finished, oldest first, with its own run and then its unfinished members.
    pub async fn unfinished(&self) -> Result<Vec<(Submission, Vec<Run>)>> {
        let mut runs: Vec<Run> = self.records(sqlx::query_scalar("SELECT record FROM runs WHERE finished = 0")).await?;
        runs.sort_by_key(|run| run.sequence);
        let (mut all, mut places) = (Vec::new(), HashMap::new());
        for run in runs {
            if let Some(submission) = if run.submission() == run.id { self.submission(run.id).await? } else { None } {
                places.insert(run.id, all.len());
                all.push((submission, Vec::new()));
            }
            if let Some(&place) = places.get(&run.submission()) {
                all[place].1.push(run);
            }
        }
        Ok(all)
    }

    pub async fn last_sequence(&self) -> Result<u64> {
        let last = sqlx::query_scalar::<_, i64>("SELECT sequence FROM runs ORDER BY sequence DESC LIMIT 1");
        Ok(last.fetch_optional(&self.database.readers).await?.unwrap_or(0) as u64)
    }

    pub async fn run(&self, id: RunId) -> Result<Option<Run>> {
        Ok(self.records(sqlx::query_scalar("SELECT record FROM runs WHERE id = $1").bind(id.as_str())).await?.pop())
    }

    /// By id; else the newest of that name in the project, and of those the user's own; else by the start of an id. Only
    /// runs of the projects that are seen count.
    pub async fn find(
        &self,
        reference: &str,
        project: &str,
        user: &str,
        is_seen: impl Fn(&str) -> bool,
    ) -> Result<Lookup> {
        if reference.is_empty() || !reference.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return Ok(Lookup::Missing);
        }
        let reference = reference.to_ascii_lowercase();
        let mut found = match reference.parse() {
            Ok(id) => Vec::from_iter(self.run(id).await?),
            Err(_) => Vec::new(),
        };
        found.retain(|run| is_seen(&run.project));
        // PostgreSQL refuses text with a NUL, which no project has.
        if found.is_empty() && is_seen(project) && !project.contains('\0') {
            let own = "SELECT record FROM runs WHERE name = $1 AND project = $2 AND owner || '' IN ($3, '') ORDER BY sequence DESC LIMIT 1";
            found = self.records(sqlx::query_scalar(own).bind(&reference).bind(project).bind(user)).await?;
            let others = "SELECT record FROM runs WHERE sequence IN (SELECT MAX(sequence) FROM runs WHERE name = $1 AND project = $2 \
                          GROUP BY owner || '') ORDER BY sequence DESC LIMIT 6";
            if found.is_empty() {
                let others: Vec<Run> = self.records(sqlx::query_scalar(others).bind(&reference).bind(project)).await?;
                if !others.is_empty() {
                    return Ok(Lookup::Others(others));
                }
            }
        }
        let is_guess = found.is_empty() && reference.len() < SHORTEST_PREFIX;
        if found.is_empty() {
            // The lower bound lets the index serve, and LIKE holds in every collation.
            let begun = "SELECT record FROM runs WHERE id >= $1 AND id LIKE $2 ORDER BY id LIMIT 6";
            found = self.records(sqlx::query_scalar(begun).bind(&reference).bind(format!("{reference}%"))).await?;
        }
        found.retain(|run| is_seen(&run.project));
        Ok(match found.len() {
            0 => Lookup::Missing,
            1 if !is_guess => Lookup::Found(Box::new(found.remove(0))),
            _ => Lookup::Ambiguous(found),
        })
    }

    /// All of a sweep's members, a workflow's stages or a service's replicas, oldest first.
    pub async fn members(&self, parent: RunId) -> Result<Vec<Run>> {
        self.list(&Filter { parent: Some(parent), finished_too: true, limit: u32::MAX, ..Filter::default() }).await
    }

    /// The sweep's first member from `sequence` on that has output, or may yet have some.
    pub async fn next_member_to_read(&self, sweep: RunId, sequence: u64) -> Result<Option<Run>> {
        let query = sqlx::query_scalar(
            "SELECT record FROM runs WHERE parent = $1 AND sequence >= $2 AND finished <= has_output ORDER BY sequence LIMIT 1",
        );
        Ok(self.records(query.bind(sweep.as_str()).bind(sequence as i64)).await?.pop())
    }
}

/// Rows are matched by sequence number, so a new run that drew an old one's id fails instead of replacing it.
pub(crate) async fn write_runs(connection: &mut AnyConnection, runs: &[Run], values: &str) -> Result<()> {
    let sql = format!(
        "INSERT INTO runs (sequence, id, name, project, parent, finished, has_output, state, kind, owner, target, record) \
         VALUES {values} ON CONFLICT (sequence) DO UPDATE SET finished = excluded.finished, has_output = excluded.has_output, \
         state = excluded.state, kind = excluded.kind, owner = excluded.owner, target = excluded.target, record = excluded.record"
    );
    let mut query = sqlx::query(AssertSqlSafe(sql));
    for run in runs {
        let has_output = run.keyed_tasks().any(|(_, rank)| rank.end.as_ref().is_some_and(|end| end.log_bytes > 0));
        query = query
            .bind(run.sequence as i64)
            .bind(run.id.as_str())
            .bind(&run.name)
            .bind(&run.project)
            .bind(run.parent.as_ref().map_or("", RunId::as_str))
            .bind(i64::from(run.outcome.is_some()))
            .bind(i64::from(has_output))
            .bind(run.state().as_str())
            .bind(if run.members.is_some() && !run.is_workflow() { crate::SWEEP } else { run.summary.kind.as_str() })
            .bind(run.summary.user.as_deref().unwrap_or_default())
            .bind(run.target())
            .bind(serde_json::to_string(run)?);
    }
    query.execute(connection).await?;
    Ok(())
}

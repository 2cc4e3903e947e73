//! Deleting finished runs, and what they have left: on request, and by the retention limits.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use towline_api::{Collected, PAGE};
use towline_core::{
    Period, Run, RunId, Time,
    attempt::end::Shortfall,
    team::retention::{Kept, Limit},
    team::tenant::Tenancy,
};
use towline_data::Vault;
use towline_store::Filter;

use crate::{
    App,
    controller::Change,
    error::{Error, Result, blocking},
    now, objectives,
};

/// A snapshot this new may be about to be submitted.
const TOO_NEW_TO_COLLECT: Duration = Duration::from_hours(1);
/// The first time too, so that a limit that was mistyped can still be mended.
const EVERY: Duration = Duration::from_hours(1);

fn ago(age: Period) -> Time {
    Time(now().0.saturating_sub_unsigned(age.0))
}

/// A notebook's files are its user's work, so no limit takes them.
fn has_ended(run: &Run, before: Time) -> bool {
    !run.summary.kind.keeps_files() && run.outcome.as_ref().is_some_and(|outcome| outcome.at < before)
}

/// Runs until the server stops, and sleeps for good while there is no limit.
pub async fn keep(app: Arc<App>) {
    loop {
        let is_limited = !app.store.retention().await.is_ok_and(|retention| retention.0.is_empty());
        let pause = if is_limited { EVERY } else { Duration::MAX };
        if tokio::time::timeout(pause, app.retention_changed.notified()).await.is_err() {
            match collect(&app).await {
                Ok(collected) => tracing::info!("retention: {collected:?}"),
                Err(error) => tracing::warn!("the retention limits could not be applied: {error}"),
            }
        }
    }
}

pub async fn collect(app: &App) -> Result<Collected> {
    let (retention, mut collected) = (app.store.retention().await?, Collected::default());
    for (&kept, &limit) in &retention.0 {
        let count = match (kept, limit) {
            (Kept::Runs, Limit::Age(age)) => remove_runs(app, ago(age), &mut collected.freed_bytes).await?,
            (Kept::Metrics, Limit::Age(age)) => app.store.remove_samples(ago(age)).await?,
            (Kept::Audit, Limit::Age(age)) => app.store.remove_deeds(ago(age)).await?,
            (Kept::Logs | Kept::Outputs, _) => remove_piles(app, kept, limit, &mut collected.freed_bytes).await?,
            _ => continue,
        };
        collected.removed.insert(kept.to_string(), count);
    }
    // The lock comes first, since a backup may hold it for hours, in which more snapshots come into use.
    let snapshots = app.store.files.snapshots.clone();
    let (alone, snapshots) = blocking(move || Ok((snapshots.lock(std::fs::File::lock)?, snapshots))).await?;
    let in_use = app.store.snapshots_in_use(retention.age(Kept::Snapshots).map_or(Time(0), ago)).await?;
    let collect = move || {
        let _alone = alone;
        Ok(snapshots.collect_garbage(TOO_NEW_TO_COLLECT, &in_use)?.0)
    };
    collected.freed_bytes += blocking(collect).await?;
    crate::memory::give_back();
    Ok(collected)
}

async fn remove_runs(app: &App, before: Time, freed: &mut u64) -> Result<u64> {
    let (mut filter, mut count) = (Filter { finished_too: true, limit: PAGE, ..Filter::default() }, 0);
    loop {
        let page = app.store.list(&filter).await?;
        for run in page.iter().filter(|run| has_ended(run, before)) {
            match remove_run(app, run, false).await {
                // It has just been retried, or its node has the only copy of its outputs.
                Err(Error::Conflict(_) | Error::Unforced(_)) => {}
                removed => (count, *freed) = (count + 1, *freed + removed?.bytes),
            }
        }
        match page.last().filter(|last| last.submitted_at < before) {
            Some(last) => filter.after = last.sequence,
            None => return Ok(count),
        }
    }
}

/// Returns of how many runs.
async fn remove_piles(app: &App, kept: Kept, limit: Limit, freed: &mut u64) -> Result<u64> {
    let files = app.store.files.clone();
    let piles = blocking(move || Ok(files.piles(kept))).await?;
    let (before, mut excess) = match limit {
        Limit::Age(age) => (ago(age), u64::MAX),
        Limit::Size(most) => (now(), piles.iter().map(|(_, pile)| pile.bytes).sum::<u64>().saturating_sub(most.0)),
    };
    let (mut count, read) = (0, app.controller.look(|state| state.runs_read()).await?);
    for (run, pile) in piles.into_iter().take_while(|(_, pile)| pile.written < before) {
        let is_only_copy =
            kept == Kept::Outputs && app.store.run(run).await?.is_some_and(|run| only_copy_on(app, &run).is_some());
        let is_read = |whole: &Run| kept == Kept::Outputs && [run, whole.id].iter().any(|id| read.contains_key(id));
        let is_free = |whole: Run| has_ended(&whole, before) && !is_read(&whole);
        if excess > 0 && !is_only_copy && app.store.whole_of(run).await?.is_some_and(is_free) {
            if kept == Kept::Outputs {
                clear_chunks(app, run).await;
            } else if let Err(error) = keep_score(app, run).await {
                tracing::warn!("the log of {run} stays, since its score cannot be kept: {error}");
                continue;
            }
            blocking(move || Ok(pile.paths.iter().try_for_each(|path| towline_files::remove(path))?)).await?;
            (count, *freed, excess) = (count + 1, *freed + pile.bytes, excess.saturating_sub(pile.bytes));
        }
    }
    Ok(count)
}

/// Or its sweep would get another winner when the metrics go.
async fn keep_score(app: &App, id: RunId) -> Result<()> {
    match objectives::score(&app.metrics, &app.reread(id).await?).await? {
        Some(score) => app.controller.change(Change::KeepScore(id, score)).await,
        None => Ok(()),
    }
}

/// The node that has outputs of the run which never reached the server, unless that node is gone.
fn only_copy_on<'a>(app: &App, run: &'a Run) -> Option<&'a str> {
    let is_there = |node: &&str| {
        run.attempts.last().is_some_and(|last| last.rent.is_none()) || app.fleet.executor.host(node).is_some()
    };
    let kept = crate::view::shortfalls(run, app).filter(|(_, shortfall)| **shortfall != Shortfall::Lost);
    kept.map(|(rank, _)| rank.allocation.node.as_str()).find(is_there)
}

pub struct Removed {
    /// On the server.
    pub bytes: u64,
    /// What had to be left.
    pub warnings: Vec<String>,
}

/// With its members.
pub async fn remove_run(app: &App, run: &Run, force: bool) -> Result<Removed> {
    let mut runs = app.store.members(run.id).await?;
    for sweep in runs.iter().filter(|stage| stage.members.is_some()).map(|stage| stage.id).collect::<Vec<_>>() {
        runs.extend(app.store.members(sweep).await?);
    }
    runs.push(run.clone());
    let only_copy =
        runs.iter().filter(|_| !force && run.outcome.is_some()).find_map(|run| Some((run, only_copy_on(app, run)?)));
    if let Some((own, node)) = only_copy {
        let cure = format!("fetch them with `towline outputs {}`, or add `--force` to lose them", own.id);
        return Err(Error::Unforced(format!("{node} has the only copy of outputs of {}; {cure}", own.label())));
    }
    if run.summary.kind == towline_core::job::Kind::Dev && run.outcome.is_some() && run.started_at().is_some() && !force
    {
        let cure = format!("fetch them with `towline outputs {} --checkpoints`, or add `--force` to lose them", run.id);
        return Err(Error::Unforced(format!("the files of {} would go with it; {cure}", run.label())));
    }
    let read = app.controller.look(|state| state.runs_read()).await?;
    if let Some((own, reader)) = runs.iter().filter(|_| !force).find_map(|run| Some((run, read.get(&run.id)?))) {
        let reader = app.store.run(*reader).await?.map_or(reader.to_string(), |reader| reader.label());
        let cure = "let it end or cancel it, or add `--force` to let it fail";
        return Err(Error::Unforced(format!("{reader} still needs the results of {}; {cure}", own.label())));
    }
    app.controller.change(Change::Remove(run.id)).await?;
    let mut warnings = Vec::new();
    for run in runs
        .iter()
        .filter(|run| {
            run.attempts.iter().any(|attempt| attempt.tasks[0].allocation.node != towline_core::job::LOCAL_TARGET)
        })
        .collect::<Vec<_>>()
    {
        warnings.extend(clear_chunks(app, run.id).await);
    }
    // Before the local node deletes its share.
    let files = app.store.files.clone();
    let (bytes, runs) = blocking(move || Ok((runs.iter().map(|run| files.bytes_of(run)).sum(), runs))).await?;
    let mut on_nodes: BTreeMap<&str, (Vec<RunId>, BTreeSet<&str>)> = BTreeMap::new();
    // A rented machine's files go with it.
    let own = runs.iter().flat_map(|run| {
        run.attempts.iter().filter(|attempt| attempt.rent.is_none()).flat_map(|attempt| attempt.keyed_tasks(run.id))
    });
    for (task, rank) in own {
        let (ids, logins) = on_nodes.entry(&rank.allocation.node).or_default();
        ids.push(task.run);
        if let Some(Tenancy::Login(account)) = rank.allocation.tenancy.as_deref() {
            logins.insert(account);
        }
    }
    // What the members of a sweep share is under its own id.
    for (ids, _) in on_nodes.values_mut() {
        ids.extend(run.stages().iter().chain([&run.id]));
    }
    let forgotten =
        futures_util::future::join_all(on_nodes.iter().map(|(node, (runs, logins))| forget(app, node, runs, logins)))
            .await;
    warnings.extend(forgotten.into_iter().flatten());
    let files = app.store.files.clone();
    let left =
        blocking(move || Ok(runs.iter().map(|run| files.remove(run)).fold(Ok(()), std::io::Result::and))).await?;
    warnings.extend(left.err().map(|error| format!("some of its files are left: {error}")));
    Ok(Removed { bytes, warnings })
}

/// Deletes the chunks that the run's checkpoint has in buckets, which are of no use without the vault. Says so if some are left.
async fn clear_chunks(app: &App, run: RunId) -> Option<String> {
    let ledger = Vault::ledger_of(&app.store.files, run).ok()?;
    let places: BTreeSet<_> = ledger.generations.into_iter().filter_map(|own| own.bucket).collect();
    for (url, target) in places.into_iter().filter(|(url, _)| url.ends_with(&Vault::folder_in_bucket(run))) {
        if let Err(error) = async { app.fleet.executor.bucket(&url, &target).await?.clear().await }.await {
            return Some(format!("its checkpoint is left in the bucket: {error}"));
        }
    }
    None
}

/// Says so if the node may still have files of the runs.
async fn forget(app: &App, node: &str, runs: &[RunId], logins: &BTreeSet<&str>) -> Option<String> {
    let host = app.fleet.executor.host(node).filter(|_| app.published.online.borrow().contains(node));
    let forgotten = async { host?.forget(runs, logins).await.ok() };
    forgotten.await.is_none().then(|| format!("{node} cannot be reached, so its checkpoints there are left"))
}

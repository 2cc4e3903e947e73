//! Sweeps with an objective: their members' scores, their winners, and stopping those that fall behind.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::broadcast::error::RecvError;
use towline_api::{self as api, MetricsQuery};
use towline_core::{Run, RunId, State, job::objective::Objective, run::halving::Halving};

use crate::{
    App,
    controller::Change,
    error::{Error, Result},
    executor::Provisions,
    metrics::{Metrics, Part},
};

/// Looking takes at most one part in so many of the time, so that jobs which write all the time cost little.
const DUTY: u32 = 10;
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Of a member's values. No rung lies beyond, so that a look never reads more.
const MOST_VALUES: u64 = 200_000;

pub async fn score(metrics: &Metrics, run: &Run) -> Result<Option<api::Score>> {
    let Some(objective) = run.summary.objective.as_ref().filter(|_| !run.is_group() && run.started_at().is_some())
    else {
        return Ok(None);
    };
    let query = MetricsQuery { names: Some(objective.metric.clone()), ..MetricsQuery::default() };
    let own = metrics.overview(run, &query).await?.metrics.pop();
    let own = own.map(|own| (own.last_step, Some(own.last.0).filter(|value| value.is_finite())));
    Ok(own.or(run.kept_score.as_deref().copied()).map(|(step, value)| api::Score { step, value }))
}

impl Provisions {
    /// Of the members that have succeeded, the one with the best score; of equals, the first.
    pub async fn best(&self, sweep: &Run) -> Result<Option<Run>> {
        let Some(objective) = sweep.summary.objective.as_ref().filter(|_| sweep.members.is_some()) else {
            return Ok(None);
        };
        let mut best: Option<(f64, Run)> = None;
        for member in self.store.members(sweep.id).await?.into_iter().filter(|run| run.state() == State::Succeeded) {
            let value = score(&self.metrics, &member).await?.and_then(|score| score.value);
            let is_better =
                |value: &f64| best.as_ref().is_none_or(|(known, _)| objective.goal.compare(*value, *known).is_lt());
            if let Some(value) = value.filter(is_better) {
                best = Some((value, member));
            }
        }
        Ok(best.map(|(_, run)| run))
    }

    /// The run whose outputs stand for this one's: a sweep's winner, or else itself.
    pub async fn standing_for(&self, run: Run) -> Result<Run> {
        let Some(objective) = run.summary.objective.as_ref().filter(|_| run.members.is_some()) else { return Ok(run) };
        let lack = || {
            format!("{} has no winner, since no member has ended with a number for `{}`", run.label(), objective.metric)
        };
        self.best(&run).await?.ok_or_else(|| Error::Invalid(lack()))
    }
}

/// What is known of one sweep with `early_stop`.
#[derive(Default)]
struct Search {
    objective: Objective,
    halving: Halving,
    /// The members that had begun and not ended at the last look.
    going: HashSet<RunId>,
    /// Those that had ended.
    ended: HashSet<RunId>,
}

impl Search {
    async fn observe(&mut self, app: &App, member: &Run) -> Result<()> {
        let part = Part { most: Some(MOST_VALUES), ..Part::default() };
        let points = app.metrics.series(member, &self.objective.metric, part).await?;
        self.halving.observe(member, &points.into_iter().map(|(_, value)| value).collect::<Vec<_>>());
        self.ended.remove(&member.id);
        if member.outcome.is_some() { &mut self.ended } else { &mut self.going }.insert(member.id);
        Ok(())
    }

    async fn catch_up(&mut self, app: &App, sweep: RunId) -> Result<()> {
        for member in app.store.members(sweep).await? {
            if member.outcome.is_some() && !self.ended.contains(&member.id) {
                self.observe(app, &member).await?;
            }
        }
        Ok(())
    }
}

/// Runs until the server stops.
pub async fn stop_early(app: Arc<App>) {
    let (mut news, mut searches) = (app.metrics.subscribe(), HashMap::new());
    loop {
        let began = Instant::now();
        if let Err(error) = Box::pin(look(&app, &mut searches)).await {
            tracing::warn!("no member of a sweep is stopped early this time, since {}", error.message());
            searches.clear();
        }
        let least = if searches.is_empty() { SHORTEST_PAUSE * DUTY } else { SHORTEST_PAUSE };
        tokio::time::sleep((began.elapsed() * DUTY).clamp(least, LONGEST_PAUSE)).await;
        // A member's start may be recorded only after its points have come, so a search is also looked at unasked.
        let patience = if searches.is_empty() { Duration::MAX } else { LONGEST_PAUSE };
        if tokio::time::timeout(patience, news.recv()).await == Ok(Err(RecvError::Closed)) {
            return;
        }
        news = news.resubscribe();
    }
}

async fn look(app: &App, searches: &mut HashMap<RunId, Search>) -> Result<()> {
    let seen = app.controller.look(|state| {
        let sweeps = state.unfinished().filter(|run| run.summary.stops_early);
        let see = |sweep: &Run| {
            let (objective, counts) = (*sweep.summary.objective.clone()?, sweep.members.as_ref()?.counts);
            Some((
                sweep.id,
                (objective, state.going_members(sweep.id), counts.total() - counts.queued - counts.running),
            ))
        };
        sweeps.filter_map(see).collect::<HashMap<_, _>>()
    });
    let seen = seen.await?;
    searches.retain(|sweep, _| seen.contains_key(sweep));
    for (sweep, (objective, members, ended)) in seen {
        let search = searches.entry(sweep).or_insert_with(|| Search { objective, ..Search::default() });
        for id in members.into_iter().chain(std::mem::take(&mut search.going)).collect::<HashSet<_>>() {
            search.observe(app, &app.reread(id).await?).await?;
        }
        // The server has just started, or a member has begun and ended between two looks.
        if (search.ended.len() as u64) < ended {
            search.catch_up(app, sweep).await?;
        }
        let behind = search.halving.behind(search.objective.goal);
        if !behind.is_empty() {
            app.controller.change(Change::StopEarly(behind)).await?;
        }
    }
    Ok(())
}

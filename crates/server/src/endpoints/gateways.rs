//! The gateways that are connected, and what they have found together.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    time::{Instant, timeout, timeout_at},
};
use towline_core::{
    RunId,
    attempt::record::TaskId,
    rollout::{Finding, scaler::Load},
};

use crate::{App, controller::Change};

/// A gateway outlives its link. After a start, or a link's end, one with requests in flight gets this long to come back and say so.
const GATHERING: Duration = Duration::from_secs(5);
/// A request waits this long for the gateways of this machine to have its change, and for one to start.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(20));

/// Answered once the gateway has all that the server knows now. With `true`, also the other way round.
pub type Ask = (bool, oneshot::Sender<()>);

pub struct Linked {
    pub id: String,
    pub is_here: bool,
    pub asks: mpsc::UnboundedSender<Ask>,
    pub findings: HashMap<TaskId, Finding>,
    pub loads: HashMap<RunId, Load>,
}

#[derive(Default)]
struct State {
    /// By a number for each link, since a gateway may be back before its last link has ended.
    linked: HashMap<u64, Linked>,
    links: u64,
    /// The id and the process of the one that this server has started.
    own: Option<(String, u32)>,
    /// None until the server has begun to wait for them.
    gathered_at: Option<Instant>,
}

impl State {
    fn has_own(&self) -> bool {
        self.own.as_ref().is_some_and(|(id, _)| self.linked.values().any(|linked| linked.id == *id))
    }

    fn verdict(&self, task: TaskId, now: Instant) -> Option<Finding> {
        let all: Vec<_> = self.linked.values().map(|linked| linked.findings.get(&task)).collect();
        let are_all_here = self.gathered_at.is_some_and(|at| at <= now) && self.has_own();
        Finding::of_all(&all).filter(|found| *found != Finding::Drained || are_all_here)
    }
}

#[derive(Default)]
pub struct Gateways {
    /// Its receivers are woken only when a gateway comes or goes.
    state: watch::Sender<State>,
    pub has_load: Notify,
}

impl Gateways {
    fn quietly<T: Default>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut result = T::default();
        self.state.send_if_modified(|state| {
            result = change(state);
            false
        });
        result
    }

    pub(super) fn expect(&self, own: Option<(String, u32)>) {
        self.state.send_modify(|state| state.own = own);
    }

    pub(super) fn link(&self, linked: Linked) -> u64 {
        let mut number = 0;
        self.state.send_modify(|state| {
            state.links += 1;
            number = state.links;
            state.linked.insert(number, linked);
        });
        number
    }

    pub(super) fn unlink(&self, link: u64) {
        self.state.send_modify(|state| {
            state.linked.remove(&link);
            state.gathered_at = Some(Instant::now() + GATHERING);
        });
    }

    pub(super) fn edit(&self, link: u64, change: impl FnOnce(&mut Linked)) {
        self.quietly(|state| state.linked.get_mut(&link).map(change));
    }

    /// The process of the server's own, once that is connected, and how many are.
    pub fn describe(&self) -> (Option<u32>, usize) {
        let state = self.state.borrow();
        (state.own.as_ref().filter(|_| state.has_own()).map(|(_, pid)| *pid), state.linked.len())
    }

    /// Of all gateways, since the last call.
    pub(super) fn take_load(&self, service: RunId) -> Load {
        let take = |own: &mut Load| std::mem::replace(own, Load { peak: own.in_flight, ..*own });
        self.quietly(|state| {
            state
                .linked
                .values_mut()
                .filter_map(|linked| linked.loads.get_mut(&service))
                .map(take)
                .fold(Load::default(), Load::with)
        })
    }

    pub async fn await_own(&self) {
        let _ = timeout(PATIENCE.1, self.state.subscribe().wait_for(State::has_own)).await;
    }

    async fn ask(&self, wants_counts: bool) {
        let ask = |linked: &Linked| {
            let (done, answer) = oneshot::channel();
            linked.asks.send((wants_counts, done)).ok().map(|()| answer)
        };
        let answers: Vec<_> =
            self.state.borrow().linked.values().filter(|linked| linked.is_here).filter_map(ask).collect();
        if !answers.is_empty() {
            let _ = timeout(PATIENCE.0, join_all(answers)).await;
        }
    }

    /// Returns when the gateways of this machine go by every change so far, so that a reply can say that it holds.
    pub async fn settle(&self) {
        self.ask(false).await;
    }

    /// Returns when the tokens that they have counted so far are stored.
    pub async fn collect_counts(&self) {
        self.ask(true).await;
    }
}

pub(super) async fn judge(app: &App, task: TaskId) {
    let verdict = app.endpoints.gateways.state.borrow().verdict(task, Instant::now());
    if let Some(finding) = verdict {
        let _ = app.controller.change(Change::Checked(task, finding)).await;
    }
}

/// A replica has drained once, so that is weighed again whenever a gateway comes or goes.
pub(super) async fn allow_drains(app: &App) {
    let gateways = &app.endpoints.gateways;
    let patience = if app.published.served.borrow().is_empty() { Duration::ZERO } else { GATHERING };
    gateways.quietly(|state| state.gathered_at = state.gathered_at.max(Some(Instant::now() + patience)));
    let mut state = gateways.state.subscribe();
    loop {
        let gathered_at = state.borrow_and_update().gathered_at.unwrap_or_else(Instant::now);
        if timeout_at(gathered_at, state.changed()).await.is_ok() {
            continue;
        }
        let drained: HashSet<TaskId> = {
            let state = state.borrow();
            let findings = state.linked.values().flat_map(|linked| &linked.findings);
            findings.filter(|(_, found)| **found == Finding::Drained).map(|(task, _)| *task).collect()
        };
        for task in drained {
            judge(app, task).await;
        }
        let _ = state.changed().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gateway_whose_link_has_ended_may_still_have_requests() {
        let (gateways, task) = (Gateways::default(), "abcdefghjk.1.0".parse::<TaskId>().unwrap());
        let link = |id: &str, finding| {
            let (asks, findings) = (mpsc::unbounded_channel().0, [(task, finding)].into());
            gateways.link(Linked { id: id.into(), is_here: true, asks, findings, loads: HashMap::new() })
        };
        let has_drained = |at| gateways.state.borrow().verdict(task, at) == Some(Finding::Drained);
        gateways.quietly(|state| state.gathered_at = Some(Instant::now()));
        gateways.expect(Some(("new".into(), 1)));
        link("new", Finding::Drained);
        let old = link("old", Finding::Healthy { takes_any_port: true });
        assert!(!has_drained(Instant::now() + GATHERING));

        // A server that stops ends the links one by one.
        let ended_at = Instant::now();
        gateways.unlink(old);
        assert!(!has_drained(ended_at));
        assert!(has_drained(Instant::now() + GATHERING));
    }
}

//! One machine's way from the launch to the cloud's word that it is gone.

use super::Errand;
use crate::{
    Period, Reason, RunId, Time,
    board::Board,
    cloud::{Address, Condition, Fault, FaultKind, Machine, Phase, Seen},
    node::Node,
    run::{Cause, End, Part, Stop},
    words::count,
};

/// A cloud that keeps failing is asked at least this often.
const LONGEST_PAUSE: Period = Period::seconds(60);

/// What need not outlive the server.
#[derive(Debug, Default)]
pub(super) struct Watch {
    /// An errand about it is under way.
    pub is_busy: bool,
    next_errand: Time,
    /// Until then, a cloud that does not show it may be lagging.
    may_lag_until: Time,
    was_missed: bool,
    failures: u32,
    reached_at: Option<Address>,
    offline_since: Option<Time>,
    last_turn: Option<Time>,
    /// The server was away for long enough that it may have ended its own bill.
    may_have_left: bool,
    pub ssh_said: Option<String>,
}

impl Watch {
    pub fn restored(machine: &Machine, now: Time) -> Self {
        // Its launch may have been on its way until a moment ago.
        let since = if machine.id.is_none() { now } else { now.min(machine.asked_at + machine.patience.start_timeout) };
        let may_lag_until = if machine.was_seen { machine.asked_at } else { since } + machine.patience.listing_lag;
        Self { may_lag_until, may_have_left: true, ..Self::default() }
    }

    /// It may have gone long ago, and the cloud has not been asked yet.
    pub fn is_in_doubt(&self) -> bool {
        self.may_have_left && self.next_errand == Time(0)
    }

    pub fn hurry(&mut self, now: Time) {
        self.next_errand = now;
    }
}

impl Board {
    pub(super) fn parts_on(&self, name: &str) -> Vec<Part> {
        self.live_parts().into_iter().filter(|(_, node)| node == name).map(|(part, _)| part).collect()
    }

    pub fn ssh_said(&self, name: &str) -> Option<&str> {
        self.rentals.watches.get(name)?.ssh_said.as_deref()
    }

    /// From here on it takes no work, and is deleted as often as it takes.
    pub(in crate::board) fn end_machine(&mut self, name: &str, why: String, loss: Option<Cause>, now: Time) {
        if self.rentals.machines.get(name).is_some_and(|machine| machine.phase < Phase::Ending) {
            let machine = self.rentals.change(name);
            (machine.phase, machine.why_ended, machine.loss) = (Phase::Ending, Some(why), loss);
            self.rentals.watch(name).next_errand = now;
            self.drain(name, true);
        }
    }

    /// Cancels what runs on the machine or waits for it, since that would only rent another.
    pub fn terminate_machine(&mut self, name: &str, now: Time) {
        let Some(machine) = self.rentals.machines.get(name) else { return };
        let is_single =
            |id: &RunId| self.runs.get(id).is_some_and(|run| run.members.is_none() && run.live_attempt().is_none());
        let waiting = machine.rented_for.filter(|id| machine.phase < Phase::Ready && is_single(id));
        for run in self.parts_on(name).into_iter().map(|part| part.run).chain(waiting) {
            self.cancel(run, Stop::Kill, now);
        }
        self.end_machine(name, "it was terminated on request".into(), Some(Cause::Stopped), now);
    }

    /// Also cancels all that would rent next.
    pub fn terminate_all(&mut self, target: Option<&str>, now: Time) {
        let is_meant = |name: &str| target.is_none_or(|target| target == name);
        let names: Vec<String> = self
            .machines()
            .filter(|machine| is_meant(&machine.offer.target))
            .map(|machine| machine.name.clone())
            .collect();
        let would_rent = |id: &RunId| {
            let entry = &self.entries[id];
            entry.request.targets.iter().any(|name| self.is_cloud(name) && is_meant(name))
                && (!entry.waiting.is_empty()
                    || self.runs[id].serving.is_some()
                    || self.runs[id].renting.is_some()
                    || self.movable(entry).next().is_some())
        };
        for id in self.rentals.renters.iter().map(|order| order.submission).filter(would_rent).collect::<Vec<_>>() {
            self.cancel(id, Stop::Kill, now);
        }
        for name in names {
            self.terminate_machine(&name, now);
        }
    }

    pub(super) fn enforce_times(&mut self, name: &str, now: Time) {
        let machine = self.rentals.machines[name].clone();
        let is_online = self.nodes.get(name).is_some_and(|node| node.online);
        let (patience, watch) = (machine.patience, self.rentals.watch(name));
        watch.offline_since = (!is_online).then(|| watch.offline_since.unwrap_or(now));
        watch.may_have_left |= watch
            .offline_since
            .is_some_and(|since| machine.phase == Phase::Ready && since + patience.abandon_after <= now);
        // A long gap between two turns shows that the server's own machine has slept.
        watch.may_have_left |= watch.last_turn.replace(now).is_some_and(|last| last + patience.abandon_after <= now);
        let (offline_since, said) = (watch.offline_since, watch.ssh_said.clone());
        self.rentals.wake(now + Period(patience.abandon_after.0 / 2));
        if machine.phase < Phase::Ready && self.rentals.is_due(machine.asked_at + patience.start_timeout, now) {
            let said = said.or(machine.trouble).map(|said| format!(": {said}")).unwrap_or_default();
            self.start_failed(name, &format!("did not start within {}{said}", patience.start_timeout), None, now);
        } else if let Some(since) = offline_since.filter(|_| machine.phase == Phase::Ready)
            && self.rentals.is_due(since + patience.abandon_after, now)
            && self.rentals.is_due(self.needed_until(name).max(machine.holds_until().unwrap_or_default()), now)
        {
            let why = format!("it was out of contact for {}", now.since(since).rounded());
            self.end_machine(name, why, None, now);
        }
    }

    /// Until when a job may be running there, or its results be waiting.
    fn needed_until(&self, name: &str) -> Time {
        let until = |part: Part| {
            let (run, rank) = (&self.runs[&part.run], self.live_rank(part)?);
            let attempt = run.live_attempt().filter(|attempt| attempt.stop.is_none() && run.replica.is_none())?;
            let stay = attempt.rent.as_ref()?.longest_stay(&self.entries[&run.submission()].submission.job);
            // It may have started without the server's hearing of it.
            Some(rank.started_at.unwrap_or(attempt.rent.as_ref()?.since) + stay)
        };
        self.parts_on(name).into_iter().filter_map(until).max().unwrap_or_default()
    }

    pub(super) fn send_errand(&mut self, name: &str, now: Time) {
        let machine = self.rentals.machines[name].clone();
        let (is_online, watch) = (self.nodes.get(name).is_some_and(|node| node.online), self.rentals.watch(name));
        let (is_busy, next_errand) = (watch.is_busy, watch.next_errand);
        if machine.phase < Phase::Ending && machine.address.is_some() && watch.reached_at != machine.address {
            watch.reached_at.clone_from(&machine.address);
            self.rentals.errands.push(Errand::Reach(machine.clone()));
        }
        if is_busy || machine.phase == Phase::Ready && is_online || !self.rentals.is_due(next_errand, now) {
            return;
        }
        self.rentals.watch(name).is_busy = true;
        let held = machine.holds.keys().filter_map(|part| part.parse().ok());
        let parts = self.parts_on(name).into_iter().chain(held).collect();
        self.rentals.errands.push(match machine.phase {
            Phase::Ending => Errand::Terminate(machine, parts),
            _ => Errand::Look(machine),
        });
    }

    /// Notes that an errand is back, and when the next may go.
    fn heard(&mut self, name: &str, fault: Option<&Fault>, now: Time) {
        let (machine, trouble) = (self.rentals.machines[name].clone(), fault.map(ToString::to_string));
        let watch = self.rentals.watch(name);
        (watch.is_busy, watch.failures) = (false, if fault.is_some() { watch.failures + 1 } else { 0 });
        let slowness = if machine.phase == Phase::Ready || machine.address.is_some() && machine.phase == Phase::Booting
        {
            4
        } else {
            1
        };
        watch.next_errand =
            now + Period((machine.patience.poll.0 * slowness) << watch.failures.min(4)).min(LONGEST_PAUSE);
        if machine.trouble != trouble {
            self.rentals.change(name).trouble = trouble;
        }
    }

    pub(super) fn launched(&mut self, name: &str, result: Result<String, Fault>, now: Time) {
        self.heard(name, None, now);
        let machine = self.rentals.machines[name].clone();
        let watch = self.rentals.watch(name);
        watch.may_lag_until = now + machine.patience.listing_lag;
        if machine.phase == Phase::Ending {
            watch.next_errand = now;
        }
        match result {
            Ok(id) => self.exists(name, id, now),
            Err(fault) if fault.kind == FaultKind::Unknown => {
                let message =
                    format!("the launch of {name} may or may not have happened, so it is looked for: {fault}");
                self.note_rental(machine.rented_for, message, now);
            }
            Err(fault) => {
                let is_worth_a_record = self.offer_failed(&machine, &fault, now);
                self.end_machine(name, String::new(), None, now);
                self.rentals.change(name).why_ended = Some(format!("it was not launched: {fault}"));
                if !fault.leaves_remains {
                    self.close(name, now, now);
                    self.rentals.machines.retain(|other, _| is_worth_a_record || other != name);
                }
            }
        }
    }

    fn exists(&mut self, name: &str, id: String, now: Time) {
        if self.rentals.machines[name].id.is_none() {
            let machine = self.rentals.change(name);
            (machine.id, machine.phase) = (Some(id), machine.phase.max(Phase::Booting));
            let message = format!("rented {} at {} an hour, as {name}", machine.offer.describe(), machine.offer.price);
            let rented_for = machine.rented_for;
            self.note_rental(rented_for, message, now);
        }
    }

    pub(super) fn seen(&mut self, name: &str, result: Result<Option<Seen>, Fault>, now: Time) {
        self.heard(name, result.as_ref().err(), now);
        let (machine, watch) = (self.rentals.machines[name].clone(), self.rentals.watch(name));
        if machine.phase == Phase::Ending {
            watch.next_errand = now;
        }
        let Ok(seen) = result else { return };
        let was_missed = std::mem::replace(&mut watch.was_missed, seen.is_none());
        match seen {
            Some(Seen { id, condition, address, .. }) => {
                self.exists(name, id, now);
                if !machine.was_seen || address.is_some() && address != machine.address {
                    let machine = self.rentals.change(name);
                    (machine.was_seen, machine.address) = (true, address.or(machine.address.take()));
                }
                if let Condition::Down(why, cause) | Condition::Gone(why, cause) = condition {
                    self.went_down(name, &why, cause, now);
                }
            }
            None if !was_missed || now < watch.may_lag_until => {}
            None if machine.id.is_none() => {
                self.offer_failed(&machine, &Fault::new(FaultKind::Busy, "the launch was not answered"), now);
                self.end_machine(name, "its launch was not answered, and it never appeared".into(), None, now);
            }
            None => self.went_down(name, "it is gone", None, now),
        }
    }

    fn went_down(&mut self, name: &str, why: &str, cause: Option<Cause>, now: Time) {
        let (machine, may_have_left) = (self.rentals.machines[name].clone(), self.rentals.watch(name).may_have_left);
        let said = format!("{} says that {why}", machine.account.provider.title());
        if machine.phase == Phase::Ending {
            return;
        } else if machine.phase < Phase::Ready && cause == Some(Cause::Refused) {
            self.offer_failed(&machine, &Fault::new(FaultKind::NoCapacity, why), now);
            // It never had hardware, so it has cost nothing.
            self.charge_until(name, machine.asked_at);
            self.rentals.change(name).offer.price = crate::cloud::Usd(0.0);
            return self.end_machine(name, said, None, now);
        } else if machine.phase < Phase::Ready {
            return self.start_failed(name, &format!("did not start: {said}"), None, now);
        }
        let held_until = |part: &Part| {
            let rent = self.runs[&part.run].live_attempt()?.rent.as_ref()?;
            Some(rent.since + rent.hold.0.max(machine.patience.abandon_after))
        };
        let could_expire = may_have_left && self.parts_on(name).iter().filter_map(held_until).all(|until| until <= now);
        let loss = match cause {
            Some(Cause::ResultsExpired) | None if could_expire && (cause.is_some() || !machine.offer.spot) => {
                Cause::ResultsExpired
            }
            Some(Cause::Preempted) => Cause::Preempted,
            None if machine.offer.spot => Cause::Preempted,
            _ => Cause::Lost,
        };
        let why = match loss {
            Cause::ResultsExpired => format!("it ended while Towline was away; {said}"),
            Cause::Preempted => format!("it was taken back; {said}"),
            _ => said,
        };
        self.rentals.change(name).end_is_estimated = may_have_left;
        self.end_machine(name, why, Some(loss), now);
    }

    pub(super) fn start_up_failed(&mut self, name: &str, said: &str, now: Time) {
        if self.rentals.machines[name].phase < Phase::Ready {
            self.start_failed(name, &format!("failed in its start-up script: {said}"), Some(Reason::SetupFailed), now);
        }
    }

    /// A rented node has at least what its offer said, so that what it was rented for fits.
    pub(in crate::board) fn machine_connected(&mut self, node: &mut Node, now: Time) {
        let Some(machine) = self.rentals.machines.get(&node.id).cloned() else { return };
        let (offer, watch) = (&machine.offer, self.rentals.watch(&node.id));
        (watch.may_have_left, watch.ssh_said, watch.next_errand) = (false, None, watch.next_errand.min(now));
        if machine.phase < Phase::Ready && node.gpus.len() < offer.gpus as usize {
            let notices: String = node.notices.iter().flat_map(|notice| ["; ", notice]).collect();
            let why =
                format!("shows {} of the {} that were rented{notices}", count(node.gpus.len(), "GPU"), offer.gpus);
            return self.start_failed(&machine.name, &why, None, now);
        }
        node.gpus = node.gpus.drain(..).take(offer.gpus as usize).map(|gpu| offer.gpu(gpu.id)).collect();
        (node.cpus, node.memory) = (node.cpus.max(offer.cpus), node.memory.max(offer.memory));
        node.reach.address = machine.address.and_then(|address| address.private);
        if machine.phase < Phase::Ready {
            let changed = self.rentals.change(&node.id);
            (changed.phase, changed.ready_at, changed.was_seen) = (Phase::Ready, Some(now), true);
        }
        if machine.trouble.is_some() && machine.phase < Phase::Ending {
            self.rentals.change(&node.id).trouble = None;
        }
    }

    /// What a part's end means for its machine, and what the terms of its rent mean for the end.
    pub(in crate::board) fn rented_part_ended(&mut self, part: Part, end: &mut End, now: Time) {
        let (run, Some(rank)) = (&self.runs[&part.run], self.live_rank(part)) else { return };
        let Some(rent) = run.live_attempt().and_then(|attempt| attempt.rent.clone()) else { return };
        let (name, submission, took) =
            (rank.claim.node.clone(), run.submission(), end.at.since(rank.started_at.unwrap_or(now)));
        let Some(offer) = self.rentals.machines.get(&name).map(|machine| machine.offer.clone()) else { return };
        match end.cause {
            Some(Cause::MaxDuration) if rent.is_cut_by_cost => end.cause = Some(Cause::MaxCost),
            Some(Cause::MaxDuration) => end.detail = Some(format!("reached its max_duration of {}", rent.max_duration)),
            Some(Cause::IdleTimeout) => {
                end.detail = Some(format!("wrote nothing for {}, its idle_timeout", rent.idle_timeout))
            }
            Some(Cause::Preempted) => {
                end.resumes = true;
                self.shun(submission, &offer);
                self.drain(&name, true);
                if self.parts_on(&name).len() == 1 {
                    self.end_machine(&name, "it was taken back".into(), end.cause, now);
                }
            }
            _ => {}
        }
        let machine = self.rentals.change(&name);
        machine.attempts += u32::from(end.cause != Some(Cause::Withdrawn));
        if end.outputs_left {
            machine.holds.insert(part.to_string(), now + rent.hold_after(took));
        }
    }

    /// The results that it was kept for have been fetched after all.
    pub fn results_fetched(&mut self, name: &str, part: Part) {
        if self.rentals.machines.contains_key(name) {
            self.rentals.change(name).holds.remove(&part.to_string());
            self.tell(name, part, crate::board::Verb::Release);
        }
    }

    pub(super) fn terminated(&mut self, name: &str, result: Result<Option<Vec<(Part, End)>>, Fault>, now: Time) {
        self.heard(name, result.as_ref().err(), now);
        let (machine, may_lag_until) = (self.rentals.machines[name].clone(), self.rentals.watch(name).may_lag_until);
        let saved = match result {
            Ok(None) if !machine.was_seen => return self.rentals.change(name).was_seen = true,
            Ok(Some(saved)) if machine.was_seen || now >= may_lag_until => saved,
            _ => return,
        };
        let last_sign = saved.iter().map(|(_, end)| end.at).max().unwrap_or(self.needed_until(name));
        let latest = last_sign.max(machine.holds_until().unwrap_or_default()) + machine.patience.abandon_after;
        let ended_at = if machine.end_is_estimated && last_sign > Time(0) { latest.min(now) } else { now };
        self.charge_until(name, ended_at);
        for (part, end) in saved.into_iter().filter(|(part, _)| self.live_rank(*part).is_some()).collect::<Vec<_>>() {
            self.end(part, end, now);
        }
        let (cause, why) = (machine.loss.unwrap_or(Cause::Lost), machine.why_ended.unwrap_or_default());
        let what = match cause {
            Cause::Preempted => "was preempted",
            Cause::ResultsExpired => "left no results",
            _ => "was lost",
        };
        for part in self.parts_on(name) {
            let Some(rank) = self.live_rank(part) else { continue };
            let cause = if rank.started_at.is_none() && machine.end_is_estimated {
                // The server went away before it heard of a start, so there was most likely none.
                if self.runs[&part.run].summary.nodes == 1 { Cause::Withdrawn } else { Cause::Preempted }
            } else if self.runs[&part.run].live_attempt().is_some_and(|attempt| attempt.stop.is_some()) {
                Cause::Stopped
            } else {
                cause
            };
            self.end(part, End::because(cause, now, Some(&format!("{what} with its machine: {why}"))), now);
        }
        self.close(name, ended_at, now);
    }

    fn close(&mut self, name: &str, ended_at: Time, now: Time) {
        let machine = self.rentals.change(name);
        (machine.phase, machine.ended_at, machine.trouble) = (Phase::Ended, Some(ended_at), None);
        let errand = Errand::Forget(machine.clone());
        self.rentals.errands.push(errand);
        self.remove_node(name, now);
    }
}

//! Which waiting run goes on which rented machine, which machines are lacking, and which nobody wants.

use std::collections::{BTreeMap, HashMap};

use crate::{
    Run, RunId, Time,
    board::{Board, Entry},
    cloud::{DEFAULT_SPILL_AFTER, Machine, Phase},
    node::Claim,
    placement::{Request, Rooms},
    run::{EventKind, Stop, Wait},
};

#[derive(Default)]
struct Demand {
    /// Runs, and the room that is ready for them.
    placed: Vec<(RunId, Vec<Claim>)>,
    /// Machines, each with the submission that waits for it.
    awaited: HashMap<String, RunId>,
    /// Submissions with a run that no machine has room for.
    lacking: Vec<RunId>,
    /// When more runs may spill over.
    spills: Vec<Time>,
}

impl Board {
    /// Returns the machines that are waited for, and by which submission.
    pub(super) fn meet_demand(&mut self, now: Time) -> HashMap<String, RunId> {
        loop {
            let Demand { placed, awaited, lacking, spills } = self.demand(now);
            for (run, claims) in placed {
                if self.runs[&run].live_attempt().is_some() {
                    self.stop(run, Stop::Recall, now);
                } else {
                    self.assign(run, self.nodes[&claims[0].node].target.clone(), self.last_lane + 1, claims, now);
                }
            }
            self.release_unwanted(&awaited, now);
            let mut waits = BTreeMap::new();
            // The next round sees each launch as room to come, so a sweep gets as many machines as it can fill.
            if lacking.iter().any(|&id| self.hunt(id, &awaited, now).map_err(|wait| waits.insert(id, wait)).is_ok()) {
                continue;
            }
            for at in spills {
                self.rentals.wake(at);
            }
            self.say_what_is_awaited(&awaited, waits, now);
            return awaited;
        }
    }

    fn demand(&self, now: Time) -> Demand {
        let (mut demand, mut rooms, mut ledger) = (Demand::default(), self.rented_rooms(), self.ledger());
        for entry in self.rentals.renters.iter().filter_map(|order| self.renter(order.submission)) {
            let id = entry.submission.id;
            for run in self.movable(entry) {
                let spills_at = self.spills_at(entry, run);
                if now < spills_at {
                    demand.spills.push(spills_at);
                    break;
                }
                // One in a cluster's queue is counted already.
                if run.live_attempt().is_none() {
                    if ledger.admit(&self.runs[&id], entry) == 0 {
                        break;
                    }
                    ledger.take(&self.runs[&id], entry);
                }
                let ready = self.rented_room(&rooms, entry, true, now);
                let Some(claims) = ready.clone().or_else(|| self.rented_room(&rooms, entry, false, now)) else {
                    demand.lacking.push(id);
                    break;
                };
                rooms.take(&claims);
                demand.awaited.extend(claims.iter().map(|claim| (claim.node.clone(), id)));
                demand.placed.extend(ready.map(|claims| (run.id, claims)));
            }
        }
        demand
    }

    fn rented_rooms(&self) -> Rooms<'_> {
        let mut rooms = Rooms::empty(self.machines().filter_map(|machine| self.nodes.get(&machine.name)));
        for lane in self.lanes.values() {
            rooms.take(&lane.claims);
        }
        rooms
    }

    /// Its runs that wait here, or in a cluster's queue. One keeps its place there until a machine is ready for it.
    pub(super) fn movable<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = &'a Run> {
        let is_held = |run: &&Run| {
            run.live_attempt().is_some_and(|attempt| {
                attempt.ticket.is_some()
                    && attempt.started_at().is_none()
                    && matches!(attempt.stop, None | Some(Stop::Recall))
            })
        };
        let handed = entry.lanes.iter().map(|lane| &self.runs[&self.lanes[lane].runs[0]]).filter(is_held);
        let going = entry.lanes.len() - handed.clone().count();
        let allowed =
            entry.submission.job.max_parallel.map_or(usize::MAX, |most| (most as usize).saturating_sub(going));
        let is_ready = !self.runs[&entry.submission.id].is_held();
        entry.waiting.iter().map(|(_, run)| &self.runs[run]).chain(handed).take(if is_ready { allowed } else { 0 })
    }

    /// When the targets before its first cloud have had their time.
    pub(in crate::board) fn spills_at(&self, entry: &Entry, run: &Run) -> Time {
        let earlier: Vec<String> =
            entry.request.targets.iter().take_while(|name| !self.is_cloud(name)).cloned().collect();
        let was_rented = run.attempts.last().is_some_and(|attempt| attempt.rent.is_some());
        if earlier.is_empty()
            || was_rented
            || self.never_fits(&Request { targets: earlier, ..entry.request.clone() }).is_some()
        {
            return Time(0);
        }
        let events = run.events.iter().chain(&self.runs[&run.submission()].events);
        let queued = events.filter(|event| matches!(event.kind, EventKind::Ready | EventKind::Retrying));
        let since = queued.map(|event| event.at).max().unwrap_or(run.submitted_at);
        since + entry.submission.job.spill_after.unwrap_or(DEFAULT_SPILL_AFTER)
    }

    /// Whether a machine stands ready for the run, which is then not to be handed to a cluster.
    pub(in crate::board) fn has_rented_room(&self, entry: &Entry, run: RunId, now: Time) -> bool {
        entry.submission.rental.is_some()
            && now >= self.spills_at(entry, &self.runs[&run])
            && self.rented_room(&self.rented_rooms(), entry, true, now).is_some()
    }

    /// On machines that share a network.
    fn rented_room(&self, rooms: &Rooms<'_>, entry: &Entry, must_be_ready: bool, now: Time) -> Option<Vec<Claim>> {
        let is_ready = |machine: &Machine| !must_be_ready || self.takes_work(&self.nodes[&machine.name]);
        let usable: Vec<&Machine> =
            self.machines().filter(|machine| self.admits(machine, entry, now) && is_ready(machine)).collect();
        let places = usable
            .iter()
            .enumerate()
            .filter(|(at, one)| !usable[..*at].iter().any(|other| other.offer.is_beside(&one.offer)));
        places.into_iter().find_map(|(_, first)| {
            let beside =
                |name: &str| usable.iter().any(|other| other.name == name && other.offer.is_beside(&first.offer));
            let request = Request { targets: vec![first.offer.target.clone()], ..entry.request.clone() };
            rooms.only(beside).find(&request, None)
        })
    }

    /// Whether the run could have rented this machine itself, and would be done before the cloud deletes it.
    pub(in crate::board) fn admits(&self, machine: &Machine, entry: &Entry, now: Time) -> bool {
        let (job, offer) = (&entry.submission.job, &machine.offer);
        let (Some(rental), Some(target)) = (&entry.submission.rental, self.rentals.clouds.get(&offer.target)) else {
            return false;
        };
        machine.phase < Phase::Ending
            && machine.holds_until().is_none()
            && self.nodes.get(&machine.name).is_some_and(|node| !node.drained)
            && (!self.rentals.spent_budgets.contains_key(job.project()) || self.was_just_rented_for(machine, entry))
            && entry.request.targets.contains(&offer.target)
            && machine.account == target.account(rental.credentials.get(&target.name).cloned())
            && machine.image == target.machine_image(job)
            && (machine.has_engine || target.rents_containers() || job.image_on(target).is_none())
            && offer.fits(&job.resources)
            && offer.price.times(job.resources.nodes) <= rental.max_price
            && machine
                .deadline
                .is_none_or(|deadline| job.kind.is_service() || now + target.longest_stay(job) <= deadline)
    }

    /// It has had no run yet, so the run that it was rented for still gets it when the budget runs out meanwhile.
    fn was_just_rented_for(&self, machine: &Machine, entry: &Entry) -> bool {
        machine.rented_for == Some(entry.submission.id)
            && machine.attempts == 0
            && self.holders().all(|(_, claim)| claim.node != machine.name)
    }

    fn release_unwanted(&mut self, awaited: &HashMap<String, RunId>, now: Time) {
        let live: Vec<Machine> = self.machines().filter(|machine| machine.phase < Phase::Ending).cloned().collect();
        for machine in live {
            let name = &machine.name;
            let is_wanted = awaited.contains_key(name) || self.holders().any(|(_, claim)| claim.node == *name);
            let idle_since = (!is_wanted).then(|| machine.idle_since.unwrap_or(now));
            if idle_since != machine.idle_since {
                self.rentals.change(name).idle_since = idle_since;
            }
            let Some(idle_since) = idle_since else { continue };
            let lacks_others = |entry: &Entry| entry.request.resources.nodes > 1 && entry.lanes.is_empty();
            if machine.phase == Phase::Booting
                && machine.rented_for.and_then(|id| self.renter(id)).is_some_and(lacks_others)
            {
                self.start_failed(name, "came without the other machines of its run", None, now);
                continue;
            }
            let keep_warm = self.rentals.clouds.get(&machine.offer.target).map(|target| target.cloud.keep_warm());
            let (until, why) = match keep_warm {
                _ if let Some(until) = machine.holds_until() => (until, "its results were not fetched in time".into()),
                _ if machine.phase != Phase::Ready => (now, "no run wanted it any more when it was starting".into()),
                _ if self.nodes[name].drained => (now, "it was drained".into()),
                Some(None) => continue,
                Some(Some(warm)) if warm.0 > 0 => (idle_since + warm, format!("it was idle for {warm}")),
                _ => (now, "its work was done".into()),
            };
            if self.rentals.is_due(until, now) {
                self.end_machine(name, why, None, now);
            }
        }
    }

    fn say_what_is_awaited(&mut self, awaited: &HashMap<String, RunId>, mut waits: BTreeMap<RunId, Wait>, now: Time) {
        for machine in self.machines().filter(|machine| !self.nodes.get(&machine.name).is_some_and(|node| node.online))
        {
            let doing = match (machine.phase, &machine.address) {
                (Phase::Launching, _) => "asking for",
                (_, None) => "starting",
                _ => "waiting for SSH on",
            };
            let meaning = format!("{doing} {} at {} an hour", machine.offer.describe(), machine.offer.price);
            waits.extend(awaited.get(&machine.name).map(|id| (*id, Wait::new(Wait::STARTING, meaning))));
        }
        for id in self.rentals.renters.iter().map(|order| order.submission).collect::<Vec<_>>() {
            let wait = waits.remove(&id).map(Box::new);
            if self.runs[&id].renting != wait {
                self.update(id, now, |run, _| run.renting = wait);
            }
        }
    }
}

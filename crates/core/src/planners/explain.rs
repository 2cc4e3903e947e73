//! Why a run waits, from what each planner knows.

use super::Planners;
use crate::{
    Bytes, Cpus, Period, Run, RunId, State, Time,
    attempt::{
        record::{Attempt, Stop, Task},
        wait::Wait,
    },
    cluster_state::Entry,
    fleet::node::{GpuState, Node},
    queue::placement::{Capacity, Request},
    run::diagnosis::{Diagnosis, Explanation},
    value::words::{count, list},
};

/// How many nodes or runs an explanation lists.
const LISTED: usize = 5;

impl Planners {
    /// Why an unfinished run is not running, or how it is getting on.
    pub fn explain(&self, id: RunId, now: Time) -> Option<Explanation> {
        let run = self.runs.get(&id).filter(|run| run.outcome.is_none())?;
        let entry = &self.entries[&run.submission()];
        let top = &self.runs[&run.submission()];
        Some(if let Some(explanation) = top.explain_approval() {
            explanation
        } else if let Some(hold) = top.hold.as_ref().filter(|_| run.is_group() || run.state() == State::Queued) {
            let who = if hold.is_imposed { "An admin lets it" } else { "Let it" };
            Explanation::new(Diagnosis::Held, format!("It is held by {}.", hold.by))
                .next(format!("{who} go on with `towline release {}`.", top.id))
        } else if let Some(timetable) = &run.timetable {
            let explanation =
                Explanation::new(Diagnosis::Schedule, format!("It is a schedule, and {}.", timetable.describe()));
            Explanation { details: Vec::from_iter(timetable.trouble.clone()), ..explanation }
                .next(format!("`towline events {id}` lists its runs."))
        } else if !top.waits_for.is_empty() {
            self.explain_dependencies(&top.waits_for)
        } else if let Some(explanation) = self.explain_holdup(run, now) {
            explanation
        } else if run.is_workflow() {
            self.explain_workflow(run, now)
        } else if run.serving.is_some() {
            self.explain_service(run, now)
        } else if let Some(explanation) = self.explain_quota(run, entry) {
            explanation
        } else if let Some(explanation) = self.explain_health(run, now) {
            explanation
        } else if let Some(wait) =
            top.renting.as_ref().filter(|_| run.members.is_some() || run.live_attempt().is_none())
        {
            self.explain_rental(run, wait, now)
        } else if let Some(explanation) = self.explain_handle(run, entry, now) {
            explanation
        } else if run.state() == State::Queued && run.live_attempt().is_none_or(|attempt| attempt.handle.is_none())
            || run.members.is_some() && entry.queued() > 0
        {
            self.explain_queue(run, entry, now)
        } else {
            let mut explanation = self.explain_progress(run, entry, now);
            explanation.details.extend(self.nodes.get(run.target()).and_then(Node::staleness));
            explanation
        })
    }

    /// For a paused retry, a stall, idle GPUs, output that is held back, and a wait for nodes after a restore.
    fn explain_holdup(&self, run: &Run, now: Time) -> Option<Explanation> {
        if let Some(member) = run.members.as_ref().and_then(|members| self.runs.get(members.held.first()?)) {
            let own = self.explain_holdup(member, now)?;
            return Some(Explanation { summary: format!("{}: {}", member.label(), own.summary), ..own });
        } else if let Some((until, last)) =
            run.paused_until.zip(run.attempts.last().and_then(|last| last.outcome.as_ref()))
        {
            let left = until.since(now).rounded();
            let summary =
                format!("Its last attempt failed at once ({}), so the next waits for {left} more.", last.message);
            let advice = format!("See what went wrong with `towline logs {}`.", run.id);
            return Some(Explanation::new(Diagnosis::RetryPause, summary).next(advice));
        } else if run.state() == State::Queued && self.awaits_word(&self.entries[&run.submission()]) {
            let summary = "The server was restored from a backup, and waits up to two minutes for nodes to say whether they have run it since.";
            return Some(Explanation::new(Diagnosis::OutOfContact, summary.into()));
        }
        if let Some(member) = run.members.as_ref().and_then(|members| self.runs.get(members.stalled.first()?)) {
            let own = self.explain_holdup(member, now)?;
            return Some(Explanation { summary: format!("{}: {}", member.label(), own.summary), ..own });
        } else if let Some(since) = run.stalled_since() {
            let summary = format!(
                "It has stalled: it has written nothing for {}, and its stacks do not move.",
                now.since(since).rounded()
            );
            let advice = format!("`towline stacks {0}` shows every process, and `towline cancel {0}` ends it.", run.id);
            return Some(Explanation::new(Diagnosis::Stalled, summary).next(advice));
        }
        if let Some(until) = run.live_attempt().filter(|own| own.stop.is_none()).and_then(|own| own.idle_until) {
            let summary =
                format!("Its GPUs do nothing, so it is stopped in {}. Its files are kept.", until.since(now).rounded());
            return Some(
                Explanation::new(Diagnosis::GpuIdle, summary).next("Any work on one of its GPUs keeps it going."),
            );
        }
        let holdup = run.live_attempt()?.tasks.iter().find_map(Task::holdup)?;
        let advice = format!(
            "Free some space, as `towline rm` and `towline gc` do; or end it with `towline cancel {}`.",
            run.id
        );
        Some(Explanation::new(Diagnosis::DiskFull, format!("It is running, but {holdup}.")).next(advice))
    }

    fn explain_rental(&self, run: &Run, wait: &Wait, now: Time) -> Explanation {
        let own = self.renting.machines().filter(|machine| machine.rented_for == Some(run.submission())).take(LISTED);
        let details = own.map(|machine| {
            let said =
                machine.trouble.as_deref().or(self.renting.ssh_said(&machine.name)).map(|said| format!(": {said}"));
            let age = now.since(machine.asked_at).rounded();
            format!("{} was asked for {age} ago, and is {}{}", machine.name, machine.phase, said.unwrap_or_default())
        });
        let waits = format!("It waits, since {}.", wait.meaning.trim_end_matches('.'));
        let (cause, summary) = match wait.reason() {
            None => (Diagnosis::Provisioning, format!("Towline is {}.", wait.meaning)),
            Some(crate::Reason::Budget) => (Diagnosis::Budget, waits),
            Some(_) => (Diagnosis::NoCapacity, waits),
        };
        Explanation { details: details.collect(), next: wait.advice.clone(), ..Explanation::new(cause, summary) }
    }

    fn explain_dependencies(&self, waits_for: &[RunId]) -> Explanation {
        let runs = waits_for.iter().filter_map(|id| self.runs.get(id)).take(LISTED);
        let named = list(runs.map(|run| format!("{}, which is {}", run.label(), run.state())), "and");
        let advice = format!("See how that is going with `towline why {}`.", waits_for[0]);
        let explanation = Explanation::new(Diagnosis::Dependency, format!("It waits for {named}."));
        Explanation { blockers: waits_for.to_vec(), ..explanation }.next(advice)
    }

    fn explain_progress(&self, run: &Run, entry: &Entry, now: Time) -> Explanation {
        let tasks = run.live_attempt().into_iter().flat_map(|attempt| &attempt.tasks).filter(|rank| rank.end.is_none());
        let mut silent: Vec<&str> =
            tasks.map(|rank| rank.allocation.node.as_str()).filter(|id| !self.is_online(id)).collect();
        silent.dedup();
        if !silent.is_empty() {
            let summary =
                format!("Towline is out of contact with {}. The job may well be going on there.", list(&silent, "and"));
            let leased = silent.iter().find_map(|id| self.nodes.get(*id)?.lease);
            let details = Vec::from_iter(leased.map(|lease| {
                format!(
                    "its lease is {lease}: unless contact is back by then, the node kills it, and `retries` applies"
                )
            }));
            let stop = run.live_attempt().and_then(|attempt| attempt.stop);
            let may_go_on = run.state() != State::Stopping
                || matches!(stop, Some(Stop::RankFailed | Stop::Preempt | Stop::Reclaim));
            let (verb, effect) = if !may_go_on || entry.submission.job.kind.is_service() {
                ("cancel", "ends the run without it")
            } else {
                ("retry", "starts the run elsewhere")
            };
            let cure = format!("If it is gone for good, `towline {verb} --force {}` {effect}.", run.id);
            return Explanation { details, ..Explanation::new(Diagnosis::OutOfContact, summary) }
                .next(format!("Check the machine with `towline nodes`. {cure}"));
        }
        if run.state() == State::Stopping {
            let summary =
                format!("It got SIGTERM, and has a grace period of {} to end.", entry.submission.job.limits.grace());
            return Explanation::new(Diagnosis::Stopping, summary)
                .next(format!("End it at once with `towline cancel --now {}`.", run.id));
        }
        if run.state() == State::Starting
            && let Some(attempt) = run.live_attempt()
        {
            let doing = attempt.tasks.iter().find_map(|rank| rank.step.as_deref().filter(|_| rank.preparing));
            let doing = doing.unwrap_or("its code, inputs and checkpoint are on their way");
            return Explanation::new(Diagnosis::Running, format!("It is starting: {doing}."));
        }
        let since = run.live_attempt().map_or(run.started_at(), Attempt::started_at);
        let summary = since.map_or("It is starting.".into(), |since| {
            format!("It has been running for {}.", now.since(since).rounded())
        });
        Explanation::new(Diagnosis::Running, summary).next(format!("Follow it with `towline logs -f {}`.", run.id))
    }

    fn explain_queue(&self, run: &Run, entry: &Entry, now: Time) -> Explanation {
        let (place, age) = (self.place_of(run, entry), now.since(run.submitted_at).rounded());
        let reserved = self.reservations(now).into_iter().map(|reservation| reservation.submission);
        let reserved_for: Vec<RunId> = reserved.take_while(|id| *id != entry.order.submission).collect();
        let (mut explanation, position) = (self.explain_obstacle(entry, &reserved_for, now), place.ahead.len() + 1);
        explanation.summary =
            format!("It is number {position} in the queue, submitted {age} ago. {}", explanation.summary);
        explanation.position = Some(position as u64);
        explanation.details.extend(place.reasons);
        if matches!(explanation.cause, Diagnosis::NoCapacity | Diagnosis::Reserved) {
            explanation.expected_start = self.likely_start(entry, &place.ahead, now);
            let basis = "going by limits and by how long runs have taken";
            explanation.details.push(match explanation.expected_start.map(|at| at.since(now).0 / 60_000) {
                None => {
                    "when it is likely to start is not known, since what is in its way has no `max_duration`".into()
                }
                Some(0) => format!("it is likely to start within a minute, {basis}"),
                Some(minutes) => {
                    format!("it is likely to start in about {}, {basis}", Period::seconds(minutes * 60).rounded())
                }
            });
        }
        if let Some(cloud) = entry.request.targets.iter().find(|target| self.cloud(target).is_some()) {
            let left = crate::renting::Renting::spills_at(self, entry, run).since(now);
            let spill = (left.0 > 0).then(|| format!("in {} it rents a machine on `{cloud}`", left.rounded()));
            explanation.details.extend(spill);
        }
        explanation
    }

    fn explain_absence(&self, request: &Request) -> Explanation {
        if let Some(why) = self.never_fits(request) {
            return Explanation::new(Diagnosis::NeverFits, format!("It cannot start: {why}."))
                .next("Cancel it and ask for less.");
        }
        let targets = list(request.targets.iter().filter(|target| self.cloud(target).is_none()), "or");
        let nodes: Vec<&Node> = self.nodes().filter(|node| request.may_use(node)).collect();
        if nodes.is_empty() {
            return Explanation::new(Diagnosis::OutOfContact, format!("No machine has joined {targets}.")).next(
                format!("Add one with `towline targets registration-code create --target {}`.", request.targets[0]),
            );
        }
        let absence = |node: &&Node| {
            let own = request.avoids.contains(&node.id).then(|| "has just failed to start it".into());
            let own = own.or(request
                .barred
                .contains(&node.id)
                .then(|| "cannot keep users apart, and serves another project".into()));
            let stray = (!self.takes_work(node)).then(|| "is ending a task that was given up".into());
            Some(format!("{} {}", node.id, node.absence().or(own).or(stray)?))
        };
        let details = nodes.iter().filter_map(absence).take(LISTED).collect();
        let summary = format!("Too few machines of {targets} take work.");
        Explanation { details, ..Explanation::new(Diagnosis::OutOfContact, summary) }
            .next("Check them with `towline nodes`.")
    }

    fn explain_obstacle(&self, entry: &Entry, reserved_for: &[RunId], now: Time) -> Explanation {
        let request = &entry.request;
        if let Some(most) = entry.submission.job.max_parallel.filter(|_| entry.startable() == 0) {
            let summary = format!("Its sweep has {} going, which is its max_parallel.", count(most, "run"));
            return Explanation::new(Diagnosis::MaxParallel, summary);
        }
        let working = || self.nodes().filter(|node| self.takes_work(node));
        let hindered: Vec<_> = working().flat_map(|node| hindered_gpus(node, request)).take(LISTED).collect();
        if !request.could_fit(working()) {
            return match hindered.first().filter(|_| request.could_ever_fit(working())) {
                Some((state, _)) => {
                    explain_hindrance(*state, request, hindered.into_iter().map(|(_, words)| words).collect())
                }
                None => self.explain_absence(request),
            };
        }
        let capacities = self.free_capacities();
        let needs = request.resources.describe();
        if let (Some(first), Some(_)) = (reserved_for.first(), capacities.find(request, None)) {
            let first = self.runs[first].label();
            let summary = format!("It needs {needs}. What is free is set aside for {first}, which is ahead of it.");
            return Explanation { blockers: reserved_for.to_vec(), ..Explanation::new(Diagnosis::Reserved, summary) }
                .next(
                    "It starts after that run, or at once if its `max_duration` shows that it will have ended in time.",
                );
        }
        let mut explanation = Explanation::new(Diagnosis::NoCapacity, format!("It needs {needs}."));
        let is_meant = |node: &Node| node.is_meant_by(&request.resources) && request.may_use(node);
        let capacities: Vec<&Capacity<'_>> = capacities.iter().filter(|capacity| is_meant(capacity.node)).collect();
        explanation.details.extend(capacities.iter().take(LISTED).map(|capacity| shortage(capacity, request)));
        explanation.details.extend(hindered.into_iter().map(|(_, words)| words));
        for (holder, allocation) in self.holders().filter(|(_, own)| self.node(&own.node).is_some_and(is_meant)) {
            if explanation.blockers.len() < LISTED {
                let since = holder.live_attempt().and_then(Attempt::started_at).unwrap_or(now);
                let held_for = now.since(since).rounded();
                let detail = format!("{} has held {} for {held_for}", holder.label(), allocation.describe());
                explanation.details.push(detail);
            }
            if !explanation.blockers.contains(&holder.id) {
                explanation.blockers.push(holder.id);
            }
        }
        explanation
            .next("It starts by itself when there is capacity. To free some, end a run with `towline cancel RUN`.")
    }
}

/// The node's GPUs that would do for the request and that it does not get, each with the reason in words.
fn hindered_gpus<'a>(node: &'a Node, request: &'a Request) -> impl Iterator<Item = (GpuState, String)> + 'a {
    let is_meant = request.resources.cards() > 0 && request.may_use(node) && node.is_meant_by(&request.resources);
    node.gpus.iter().filter(move |gpu| is_meant && request.part_of(node, gpu).is_some()).filter_map(|gpu| {
        let avoided =
            request.keeps_off(&node.id, &gpu.id).then(|| "has just failed it with an error of the hardware".into());
        let why = node.describe_hindrance(gpu).or(avoided)?;
        Some((node.hindrance(gpu).unwrap_or(GpuState::Sick), format!("GPU {} of {} {why}", gpu.id, node.id)))
    })
}

fn explain_hindrance(state: GpuState, request: &Request, details: Vec<String>) -> Explanation {
    let summary = format!("It needs {}, and too few GPUs take work.", request.resources.describe());
    let (cause, advice) = match state {
        GpuState::Foreign => (Diagnosis::ForeignProcess, "It starts by itself when that process has ended."),
        GpuState::Sick => {
            (Diagnosis::SickGpu, "Have the card reset, and then run `towline nodes resume NODE --gpu N`.")
        }
        _ => (Diagnosis::NoCapacity, "An admin lets it take work again with `towline nodes resume NODE --gpu N`."),
    };
    Explanation { details, ..Explanation::new(cause, summary) }.next(advice)
}

/// What one node lacks for the request.
fn shortage(capacity: &Capacity<'_>, request: &Request) -> String {
    let (node, resources) = (capacity.node, &request.resources);
    let part = capacity.offers(request).map(|(.., part)| part).next().filter(|part| part.is_share());
    let (cpus, memory) = node.reservation(resources, part.unwrap_or(resources.cards().into()));
    let (free_cpus, free_memory) = (Cpus(capacity.cpus.max(0) as u64), Bytes(capacity.memory.max(0) as u64));
    let (suitable, free_gpus) =
        (node.gpus.iter().filter_map(|gpu| request.part_of(node, gpu)), capacity.offers(request).count());
    let share = |asked: bool, amount: String, key: &str| {
        if asked || resources.cards() == 0 {
            String::new()
        } else {
            format!(" (its GPUs' share is {amount}; set `{key}` to ask for less)")
        }
    };
    let lack = if let Some(absence) = node.absence() {
        return format!("{} {absence}", node.id);
    } else if let Some(port) = request.port.filter(|port| capacity.taken_ports.contains(port)) {
        format!("given port {port} to another run (a program that listens on $PORT can share a node)")
    } else if free_gpus < resources.cards() as usize {
        let all = count(suitable.count(), "GPU");
        if resources.shares_a_card() {
            format!("no room for it on its {all}")
        } else {
            format!("{free_gpus} of {all} free")
        }
    } else if free_cpus < cpus {
        let note = share(resources.cpus.is_some(), cpus.to_string(), "cpus");
        format!("{free_cpus} of {} free{note}", count(node.cpus, "CPU"))
    } else if free_memory < memory {
        let note = share(resources.memory.is_some(), memory.rounded(), "memory");
        format!("{} of {} of memory free{note}", free_memory.rounded(), node.memory.rounded())
    } else {
        "capacity".into()
    };
    format!("{} has {lack}", node.id)
}

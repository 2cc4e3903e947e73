//! Charging machines' time to runs, and stopping runs at their `max_cost`.

use std::collections::BTreeMap;

use super::machines::Watch;
use crate::{
    Reason, RunId, Time,
    board::Board,
    cloud::{HOLD, Machine, Payer, Rent, Stint, Usd},
    node::Claim,
    run::{Outcome, Stop},
};

impl Board {
    /// None unless the claims are on rented machines.
    pub(in crate::board) fn rent_for(&self, run: RunId, claims: &[Claim], now: Time) -> Option<Box<Rent>> {
        let first = self.rentals.machines.get(&claims[0].node)?;
        let price = |claim: &Claim| {
            let (machine, node) = (self.rentals.machines.get(&claim.node)?, self.nodes.get(&claim.node)?);
            let gpus = claim.gpus.len() as f64 / node.gpus.len().max(1) as f64;
            Some(machine.offer.price.0 * gpus.max(claim.cpus.0 as f64 / node.cpus.0.max(1) as f64))
        };
        let submission = self.runs[&run].submission();
        let (job, top) = (&self.entries[&submission].submission.job, &self.runs[&submission]);
        // A run that is alone may be the only one on its machines, and then pays for all of them.
        let price = if top.members.is_none() {
            first.offer.price.times(claims.len() as u32)
        } else {
            Usd(claims.iter().filter_map(price).sum())
        };
        let hold = self.rentals.clouds.get(&first.offer.target).map_or(HOLD, |target| target.cloud.hold());
        Some(Box::new(Rent { since: now, ..Rent::new(job, hold, price, self.spent(submission, now)) }))
    }

    /// The runs on a machine share its price by what they hold. Until one is there, the one that awaits it pays.
    pub(super) fn charge(&mut self, name: &str, awaited_by: Option<RunId>, now: Time) {
        let mut weights: BTreeMap<RunId, f64> = BTreeMap::new();
        for (run, claim) in self.holders().filter(|(_, claim)| claim.node == name) {
            *weights.entry(run.submission()).or_default() += claim.cpus.0.max(1) as f64;
        }
        weights.extend(awaited_by.filter(|id| weights.is_empty() && self.renter(*id).is_some()).map(|id| (id, 1.0)));
        let total: f64 = weights.values().sum();
        let payer = |(run, weight): (RunId, f64)| Payer {
            run,
            name: self.runs[&run].name.clone(),
            project: self.runs[&run].project.clone(),
            share: weight / total,
        };
        let (payers, machine): (Vec<Payer>, _) =
            (weights.into_iter().map(payer).collect(), &self.rentals.machines[name]);
        match machine.stints.last() {
            None if machine.id.is_some() || machine.was_seen => self.begin_stint(name, payers, machine.asked_at),
            Some(last) if last.payers != payers => self.begin_stint(name, payers, now),
            _ => {}
        }
    }

    pub(super) fn charge_until(&mut self, name: &str, end: Time) {
        if let Some(last) = self.rentals.machines[name].stints.last().filter(|last| !last.payers.is_empty()) {
            self.begin_stint(name, Vec::new(), end.max(last.from));
        }
    }

    fn begin_stint(&mut self, name: &str, payers: Vec<Payer>, from: Time) {
        let machine = self.rentals.change(name);
        let before =
            machine.stints.last().into_iter().flat_map(|last| &last.payers).map(|payer| (payer.run, -payer.share));
        let shares: Vec<(RunId, f64)> = before.chain(payers.iter().map(|payer| (payer.run, payer.share))).collect();
        let price = machine.offer.price;
        machine.stints.push(Stint { from, payers });
        for (run, share) in shares {
            let parent = self.runs.get(&run).and_then(|run| run.parent);
            for run in [run].into_iter().chain(parent).filter(|run| self.runs.contains_key(run)).collect::<Vec<_>>() {
                self.update(run, from, |run, _| run.meter.get_or_insert_default().change(Usd(price.0 * share), from));
            }
        }
    }

    /// Of its `max_cost`. A stage has no more left than its workflow has.
    fn spent(&self, submission: RunId, now: Time) -> Usd {
        let (top, limit) = (&self.runs[&submission], |id| self.entries.get(&id)?.submission.job.limits.max_cost);
        let with_others = || {
            let workflow = top.workflow()?;
            Some(limit(submission)?.0 - limit(workflow)?.0 + self.runs[&workflow].cost(now).0)
        };
        Usd(top.cost(now).0.max(with_others().unwrap_or_default()))
    }

    /// Each with its limit and what is left of that.
    fn budgets(&self, now: Time) -> Vec<(RunId, Usd, Usd)> {
        let budget = |id: RunId| {
            let most = self.renter(id)?.submission.job.limits.max_cost?;
            Some((id, most, Usd(most.0 - self.spent(id, now).0)))
        };
        self.rentals.renters.iter().filter_map(|order| budget(order.submission)).collect()
    }

    pub(super) fn enforce_budgets(&mut self, now: Time) {
        // Until a machine's end is known, the meter counts all the time that the server was away.
        let is_unsettled = |machine: &&Machine| {
            machine.end_is_estimated || self.rentals.watches.get(&machine.name).is_some_and(Watch::is_in_doubt)
        };
        let whole = |id: RunId| self.runs.get(&id).and_then(crate::Run::workflow).unwrap_or(id);
        let unsettled: Vec<RunId> = self
            .machines()
            .filter(is_unsettled)
            .filter_map(|machine| machine.stints.last())
            .flat_map(|stint| &stint.payers)
            .map(|payer| whole(payer.run))
            .collect();
        let mut budgets = self.budgets(now);
        budgets.retain(|(id, _, left)| left.0 <= 1e-9 && !unsettled.contains(&whole(*id)));
        for (id, most, _) in budgets {
            let lanes = self.entries[&id].lanes.iter().flat_map(|lane| self.lanes[lane].runs.iter().rev());
            for run in lanes.copied().collect::<Vec<_>>() {
                if self.runs[&run].live_attempt().is_some_and(|attempt| attempt.rent.is_some()) {
                    self.stop(run, Stop::MaxCost, now);
                }
            }
            let outcome = Outcome::failed(now, Reason::MaxCost, format!("reached its max_cost of {most}"));
            self.fail_waiting(id, &outcome);
            if self.runs[&id].serving.is_some() {
                self.end_service(id, outcome, Stop::Cancel, now);
            }
        }
    }

    pub(super) fn await_budgets(&mut self, now: Time) {
        for (id, _, left) in self.budgets(now) {
            let payer = self.runs[&id].workflow().and_then(|id| self.runs.get(&id)).unwrap_or(&self.runs[&id]);
            if let Some(meter) = payer.meter.as_ref().filter(|meter| meter.rate.0 > 0.0 && left.0 > 1e-9) {
                self.rentals.wake(now + left.lasts(meter.rate));
            }
        }
    }
}

//! Money, and who a machine's time is charged to.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::Machine;
use crate::{BadValue, Period, RunId, Time, words::quoted};

const HOUR: f64 = 3_600_000.0;
const DAY: i64 = 86_400_000;

/// US dollars, or dollars an hour.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Usd(pub f64);

crate::schema_as!(Usd, {"type": ["number", "string"], "examples": [25, "$2.50"]});

impl Usd {
    pub fn times(self, number: u32) -> Self {
        Self::to_millionths(self.0 * f64::from(number))
    }

    /// So that three times 0.1 is within a limit of 0.3, and a limit has few enough digits to come back from JSON.
    fn to_millionths(amount: f64) -> Self {
        Self((amount * 1e6).round() / 1e6)
    }

    /// What this price comes to. It is negative if `to` is the earlier.
    pub fn between(self, from: Time, to: Time) -> Self {
        Self(self.0 * (to.0 - from.0) as f64 / HOUR)
    }

    pub fn over(self, period: Period) -> Self {
        self.between(Time(0), Time(0) + period)
    }

    /// How long this amount lasts at a price.
    pub fn lasts(self, price: Self) -> Period {
        Period((self.0 / price.0 * HOUR).ceil().clamp(0.0, 1e14) as u64)
    }
}

impl FromStr for Usd {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let amount = text.trim().trim_start_matches('$').parse().ok().filter(|amount| (1e-6..=1e9).contains(amount));
        amount.map(Self::to_millionths).ok_or_else(|| {
            BadValue(format!("{} is not an amount of dollars above zero; write it as 25 or 2.50", quoted(text)))
        })
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = if (0.00005..0.01).contains(&self.0) { 4 } else { 2 };
        write!(f, "${:.digits$}", self.0.max(0.0))
    }
}

/// What a run has cost. It is written only when the rate changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Meter {
    spent: Usd,
    pub rate: Usd,
    since: Time,
}

impl Meter {
    pub fn at(&self, now: Time) -> Usd {
        Usd((self.spent.0 + self.rate.between(self.since, now).0).max(0.0))
    }

    /// `at` may lie before an earlier change, since a machine's start and end are learnt late.
    pub fn change(&mut self, by: Usd, at: Time) {
        self.spent.0 += self.rate.between(self.since, at).0;
        (self.rate.0, self.since) = (Some(self.rate.0 + by.0).filter(|rate| *rate > 1e-9).unwrap_or(0.0), at);
    }
}

/// Lasts until the next. Without payers the machine is idle.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stint {
    pub from: Time,
    pub payers: Vec<Payer>,
}

/// A run or a sweep. The names outlive it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Payer {
    pub run: RunId,
    pub name: String,
    pub project: String,
    pub share: f64,
}

/// One payer's part of one day (UTC) of a machine.
pub struct Charge<'a> {
    pub day: Time,
    pub project: &'a str,
    pub payer: Option<&'a Payer>,
    pub hours: f64,
    pub cost: Usd,
}

impl Machine {
    pub fn cost(&self, now: Time) -> Usd {
        Usd(self.charges(Time(0), now).iter().map(|charge| charge.cost.0).sum::<f64>() + 0.0)
    }

    /// Idle time goes to the project that used the machine last.
    pub fn charges(&self, since: Time, now: Time) -> Vec<Charge<'_>> {
        let (mut charges, mut project, end) = (Vec::new(), self.project.as_str(), self.ended_at.unwrap_or(now));
        let ends = self.stints.iter().skip(1).map(|next| next.from.min(end)).chain([end]);
        for (stint, end) in self.stints.iter().zip(ends) {
            project = stint.payers.last().map_or(project, |payer| &payer.project);
            let mut from = stint.from.max(since);
            while from < end {
                let day = Time(from.0 / DAY * DAY);
                let to = end.min(Time(day.0 + DAY));
                for payer in stint.payers.iter().map(Some).chain(stint.payers.is_empty().then_some(None)) {
                    let hours = to.since(from).0 as f64 / HOUR * payer.map_or(1.0, |payer| payer.share);
                    let project = payer.map_or(project, |payer| &payer.project);
                    charges.push(Charge { day, project, payer, hours, cost: Usd(self.offer.price.0 * hours) });
                }
                from = to;
            }
        }
        charges
    }
}

//! What a job would rent, at which price and on which terms.

use futures_util::future::join_all;
use serde_json::Value;
use towline_api::Quote;
use towline_core::{
    Job, Period,
    attempt::rent::Rent,
    cloud::{
        machine::{Fault, FaultKind, Machine},
        offer::Offer,
    },
    job::submission::Rental,
    target::{Settings, cloud::DEFAULT_SPILL_AFTER},
    value::{
        money::Usd,
        words::{count, list},
    },
};
use towline_providers::Order;

use super::credentials::{self, Environment, Grant};
use crate::{
    App,
    error::{Error, Result},
    now, view,
};

/// Without `max_price`, an offer that is sold out gives way to those that cost up to this many times as much.
const LEEWAY: u32 = 2;

pub struct Quoted {
    pub quote: Quote,
    /// By target.
    pub grants: Vec<(String, Grant)>,
}

impl Quoted {
    pub fn rental(&self, job: &Job, agreed: Usd) -> Rental {
        let named =
            self.grants.iter().filter_map(|(target, grant)| Some((target.clone(), grant.account.credential.clone()?)));
        let max_price = job.limits.max_price.filter(|own| *own < agreed).unwrap_or(agreed);
        Rental { max_price, credentials: named.collect() }
    }
}

struct Asked<'a> {
    target: &'a Settings,
    grant: Grant,
    offers: Result<Vec<Offer>, Fault>,
}

/// A credential that is invalid stops the submission. One that is unknown does not.
async fn ask<'a>(app: &App, job: &Job, target: &'a Settings, environment: &Environment) -> Result<Asked<'a>> {
    let invalid = |fault: Fault| {
        Error::Invalid(format!("`{}` cannot rent, since its credential is invalid: {fault}", target.name))
    };
    let grant = credentials::grant(app, target, environment).await.map_err(invalid)?;
    let checked = grant.provider.check().await;
    super::validity::hear(app, &grant.account, &checked);
    if let Err(fault) = checked
        && fault.kind == FaultKind::Denied
    {
        let variable = target.traits().key_variable.filter(|_| grant.is_callers());
        let source =
            variable.map(|name| format!("; the key is your {name}, which wins over a stored one")).unwrap_or_default();
        return Err(invalid(Fault { message: fault.message + &source, ..fault }));
    }
    grant
        .provider
        .check_guard(target)
        .map_err(|fault| Error::Invalid(format!("`{}` cannot rent, since {fault}", target.name)))?;
    let offers = app.clouds.offers(&*grant.provider, &grant.account, target, &job.resources).await;
    Ok(Asked { target, grant, offers: offers.and_then(|offers| super::rentable(app, offers)) })
}

pub async fn quote(app: &App, job: &Job, targets: &[Settings], environment: &Environment) -> Result<Quoted> {
    let clouds: Vec<&Settings> = targets.iter().filter(|target| target.is_cloud()).collect();
    for key in clouds.iter().filter_map(|target| target.backend.rented().ssh.ssh_key.as_ref()) {
        super::reach::public_half(key).await.map_err(|error| Error::Invalid(format!("{error:#}")))?;
    }
    let asked = join_all(clouds.iter().map(|target| ask(app, job, target, environment))).await;
    let asked = asked.into_iter().collect::<Result<Vec<_>>>()?;
    let total = |offer: &Offer| offer.price.times(job.resources.nodes);
    let is_allowed = |offer: &&Offer| job.limits.max_price.is_none_or(|most| total(offer) <= most);
    let best: Vec<(&Asked<'_>, &Offer)> =
        asked.iter().filter_map(|one| Some((one, one.offers.iter().flatten().find(is_allowed)?))).collect();
    let choice = best.iter().find(|(_, offer)| !offer.sold_out).or(best.first()).copied();
    let may_pass = asked.iter().any(|one| one.offers.as_ref().is_err_and(Fault::may_pass));
    if choice.is_none() && !(may_pass && job.limits.max_price.is_some()) {
        return Err(Error::Invalid(asked.iter().map(|one| why_none(job, one)).collect::<Vec<_>>().join("; and ")));
    }
    let max_price =
        job.limits.max_price.unwrap_or(choice.map(|(_, offer)| total(offer)).unwrap_or_default().times(LEEWAY));
    let (first, offer) = choice.map_or((&asked[0], None), |(one, offer)| (one, Some(offer)));
    let earlier: Vec<&str> =
        targets.iter().take_while(|target| !target.is_cloud()).map(|target| target.name.as_str()).collect();
    let unanswered = asked
        .iter()
        .filter_map(|one| Some(format!("`{}` has named no price: {}", one.target.name, one.offers.as_ref().err()?)));
    let mut warnings: Vec<String> =
        asked.iter().filter_map(|one| one.grant.provider.caveat(one.target)).chain(unanswered).collect();
    warnings.dedup();
    let quote = Quote {
        offer: offer.map(view::clouds::offer),
        max_price: max_price.0,
        terms: terms(job, first.target, offer, max_price, &earlier),
        warnings,
        request: offer.map(|offer| request(app, job, first, offer)).unwrap_or_default(),
    };
    Ok(Quoted { quote, grants: asked.into_iter().map(|one| (one.target.name.clone(), one.grant)).collect() })
}

fn why_none(job: &Job, Asked { target, offers, .. }: &Asked<'_>) -> String {
    let (name, cloud, wanted) = (&target.name, target.cloud(), &job.resources);
    match offers.as_ref().map(|offers| offers.iter().min_by(|one, other| one.price.0.total_cmp(&other.price.0))) {
        Err(fault) if fault.may_pass() => {
            format!("`{name}` names no price: {fault}; try again, or set `--max-price` to let the run wait")
        }
        Err(fault) => format!("`{name}` names no price: {fault}"),
        Ok(Some(offer)) => {
            let cheapest = format!("{} at {} an hour", offer.describe(), offer.price.times(wanted.nodes));
            let most = job.limits.max_price.unwrap_or_default();
            format!("the cheapest on `{name}` is {cheapest}, and max_price is {most}; raise that")
        }
        Ok(None) => {
            let kind = cloud.instance_type.as_ref().map(|name| format!(" of the type {name}")).unwrap_or_default();
            let regions = Some(list(&wanted.regions, "or")).filter(|_| !wanted.regions.is_empty());
            let place = regions.as_deref().or(cloud.region()).map(|region| format!(" in {region}")).unwrap_or_default();
            let spot = if wanted.spot { "spot " } else { "" };
            format!("`{name}` has no {spot}offer{kind}{place} with {}; see `towline offers`", wanted.describe())
        }
    }
}

fn terms(
    job: &Job,
    target: &Settings,
    offer: Option<&Offer>,
    max_price: Usd,
    earlier: &[&str],
) -> Vec<(String, String)> {
    let (nodes, cloud) = (job.resources.nodes, target.cloud());
    let price = offer.map_or(max_price, |offer| offer.price.times(nodes));
    let rent = Rent::new(job, cloud.hold(), Usd(0.0), Usd(0.0));
    let machine = offer.map_or("the cheapest that fits, once the cloud answers".into(), |offer| {
        let several = if nodes > 1 { format!("{nodes} × ") } else { String::new() };
        let stock = if offer.sold_out { ", which is sold out now" } else { "" };
        format!("{several}{}{stock}", offer.describe())
    });
    let dearer =
        if max_price > price { format!("; up to {max_price} if that is not to be had") } else { String::new() };
    let budget = job.limits.max_cost.map(|most| format!(", {most} in all")).unwrap_or_default();
    let hold = match rent.hold {
        (least, most) if least == most => least.to_string(),
        (least, most) => format!("as long as it ran ({least} to {most})"),
    };
    let saved = if target.artifact_store.is_some() { "saved to the artifact store, or else " } else { "" };
    let after = match cloud.keep_warm() {
        Some(Period(0)) => "it is terminated".into(),
        Some(warm) => format!("it is kept warm for {warm}"),
        None => "it is kept until `towline instances terminate`, since auto_terminate is off".into(),
    };
    let mut terms = Vec::new();
    if !earlier.is_empty() {
        let wait = job.spill_after.unwrap_or(DEFAULT_SPILL_AFTER);
        terms.push(("only if", format!("there is no capacity on {} for {wait}", list(earlier, "or"))));
    }
    terms.push(("machine", machine));
    if let Some(offer) = offer.filter(|_| nodes > 1) {
        terms.push(("network", offer.fast_network.map_or("the cloud's ordinary one".into(), |fast| fast.to_string())));
    }
    terms.push(("price", format!("{price} an hour{dearer}")));
    let attempt_cost = price.over(rent.max_duration);
    if !job.sweep.is_empty() {
        let (most, runs) = (cloud.max_instances(nodes), job.sweep.size());
        let machines = format!("up to {} ({} an hour)", count(most, "machine"), price.times(most / nodes));
        let at_limit = job.limits.max_cost.unwrap_or(attempt_cost.times(runs as u32));
        terms.push(("sweep", format!("{}, on {machines}; {at_limit} if all reach their limits", count(runs, "run"))));
    }
    let (limits, away) = if job.kind.is_service() {
        let most = job.service.replicas.bounds().1;
        let limits = format!("up to {} ({} a day) until it is deleted", count(most, "replica"), price.times(most * 24));
        (limits, format!("nothing reaches it, and its machines end after {}", target.patience().abandon_after))
    } else {
        let longest = hours(rent.max_duration);
        let work = if rent.counts_work { " or work" } else { "" };
        let limits = format!("{longest} for an attempt ({attempt_cost}), {} without output{work}", rent.idle_timeout);
        let kept = if target.stops_machines(job.resources.spot) {
            let disks =
                offer.map(|offer| format!(", at {} a day", offer.disk_price.times(24 * nodes))).unwrap_or_default();
            format!("kept on the stopped machine's disk{disks}")
        } else {
            format!("held for {hold}, which is billed and counts towards max_cost")
        };
        (limits, format!("the job goes on, and its results are {saved}{kept}"))
    };
    terms.extend([("limits", limits + &budget), ("afterwards", after), ("server away", away)]);
    terms.into_iter().map(|(name, words)| (name.into(), words)).collect()
}

/// `72h`, where `Display` has `3d`.
fn hours(period: Period) -> String {
    if period.0.is_multiple_of(3_600_000) { format!("{}h", period.0 / 3_600_000) } else { period.to_string() }
}

fn request(app: &App, job: &Job, Asked { target, grant, .. }: &Asked<'_>, offer: &Offer) -> Value {
    let name = Machine::prefix(&app.fleet.installation) + "example";
    let machine = Machine { name, ..Machine::ordered(job, target, offer, now()) };
    let order = Order {
        machine: &machine,
        target,
        installation: &app.fleet.installation,
        public_key: "<the server's public key>",
        users_key: target.backend.rented().ssh.ssh_key.as_ref().map(|_| "<the public half of ssh_key>"),
    };
    grant.provider.request(&order, &Value::Null)
}

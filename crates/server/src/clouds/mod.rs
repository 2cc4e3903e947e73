//! The server's dealings with clouds. The cluster state decides; this carries out, and answers.

mod cloud_actions;
pub mod credentials;
pub mod orphans;
pub mod quote;
mod reach;
pub mod validity;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::sync::{Notify, OnceCell, mpsc};
use towline_core::{
    Run, RunId,
    cloud::{
        machine::{Account, Fault, FaultKind},
        offer::Offer,
    },
    job::Resources,
    planners::Planners,
    renting::CloudAction,
    target::Settings,
};
use towline_protocol::locked;
use towline_providers::{Access, Provider};

use crate::App;

/// A quote, the submission that follows it and the first launch all want the same offers.
const OFFERS_KEPT: Duration = Duration::from_mins(1);

type Search = (Account, Settings, Resources);
type Connected = (Access, Arc<dyn Provider>);

/// What the controller publishes, so that nobody need ask the cluster state for it.
#[derive(Default, PartialEq)]
pub struct Rented {
    pub credentials: BTreeSet<String>,
    /// By machine, each with what it was rented for.
    alarms: Vec<(String, Option<RunId>, String)>,
}

impl Rented {
    pub fn of(Planners { state, renting, .. }: &Planners) -> Self {
        let alarms =
            renting.machines().filter_map(|machine| Some((machine.name.clone(), machine.rented_for, machine.alarm()?)));
        Self { credentials: renting.credentials_in_use(state), alarms: alarms.collect() }
    }

    pub fn alarms_of(&self, run: &Run) -> Vec<String> {
        let is_its = |name: &String, rented_for| {
            rented_for == Some(run.id) || run.keyed_tasks().any(|(_, rank)| rank.allocation.node == *name)
        };
        let own = self.alarms.iter().filter(|(name, rented_for, _)| is_its(name, *rented_for));
        own.map(|(.., alarm)| alarm.clone()).collect()
    }
}

#[derive(Default)]
pub struct Clouds {
    /// Each keeps its tokens, and its pace.
    providers: Mutex<HashMap<Account, Connected>>,
    offers: Mutex<Vec<(Search, Instant, Vec<Offer>)>>,
    public_key: OnceCell<String>,
    /// Held from the sealing of a caller's key until its run is in the cluster state, and while such keys are dropped.
    pub sealing: tokio::sync::Mutex<()>,
    /// There are other accounts to look for orphans in than before.
    pub changed: Notify,
    /// Whether each account's last call was denied, until `validity` has looked.
    denials: Mutex<HashMap<Account, bool>>,
    heard: Notify,
}

impl Clouds {
    fn provider(&self, account: &Account, access: Access) -> Arc<dyn Provider> {
        let mut providers = locked(&self.providers);
        if providers.get(account).is_none_or(|(known, _)| *known != access) {
            providers.insert(account.clone(), (access.clone(), towline_providers::connect(account.provider, access)));
        }
        providers[account].1.clone()
    }

    pub async fn offers(
        &self,
        provider: &(dyn Provider + 'static),
        account: &Account,
        target: &Settings,
        wanted: &Resources,
    ) -> Result<Vec<Offer>, Fault> {
        let search = (account.clone(), target.clone(), wanted.clone());
        let life = |(_, target, _): &Search| OFFERS_KEPT.min(Duration::from(target.monitor_interval()) * 3);
        locked(&self.offers).retain(|(search, at, _)| at.elapsed() < life(search));
        let kept = locked(&self.offers).iter().find(|(other, ..)| *other == search).map(|(.., offers)| offers.clone());
        if let Some(offers) = kept {
            return Ok(offers);
        }
        let (began, offers) = (Instant::now(), provider.offers(target, wanted).await?);
        locked(&self.offers).push((search, began, offers.clone()));
        Ok(offers)
    }
}

/// Those with a node program. Any other machine would bill until its start timed out.
fn rentable(app: &App, offers: Vec<Offer>) -> Result<Vec<Offer>, Fault> {
    let (programs, architectures) = (app.fleet.programs(), offers.iter().map(Offer::architecture));
    let lacking: HashMap<_, _> = architectures
        .collect::<BTreeSet<_>>()
        .into_iter()
        .filter_map(|own| Some((own, programs.of(own).err()?)))
        .collect();
    let (kept, others): (Vec<_>, Vec<_>) =
        offers.into_iter().partition(|own| !lacking.contains_key(own.architecture()));
    match others.first().filter(|_| kept.is_empty()) {
        Some(offer) => {
            let why = format!("{} cannot be rented, since {}", offer.describe(), lacking[offer.architecture()]);
            Err(Fault::new(FaultKind::Refused, why))
        }
        None => Ok(kept),
    }
}

/// Runs until the server stops.
pub async fn serve(app: Arc<App>, cloud_actions: mpsc::UnboundedReceiver<CloudAction>) {
    tokio::join!(
        cloud_actions::run_all(&app, cloud_actions),
        orphans::now_and_then(&app),
        validity::follow(&app),
        credentials::drop_when_unused(&app)
    );
}

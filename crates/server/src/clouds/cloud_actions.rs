//! Runs the cluster state's cloud actions, each by itself, and gives it the answers.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::{sync::mpsc, task::JoinSet};
use towline_core::{
    attempt::{end::End, record::TaskId},
    cloud::{
        machine::{Account, Fault, FaultKind, Machine},
        offer::Offer,
    },
    job::Resources,
    renting::{Answer, CloudAction},
    target::Settings,
};
use towline_providers::Order;

use super::{
    credentials::{self, ask_about, provider},
    reach, validity,
};
use crate::{App, controller::Change};

pub async fn run_all(app: &Arc<App>, mut cloud_actions: mpsc::UnboundedReceiver<CloudAction>) {
    let mut running = JoinSet::new();
    loop {
        let cloud_action = tokio::select! {
            Some(cloud_action) = cloud_actions.recv() => cloud_action,
            Some(_) = running.join_next() => continue,
            else => return,
        };
        // In their order, so that no connection outlives its machine.
        match &cloud_action {
            CloudAction::Reach(machine) => reach::connect(app, machine),
            CloudAction::Forget(machine) => reach::disconnect(app, machine),
            _ => {}
        }
        let app = app.clone();
        running.spawn(async move {
            if let Some(answer) = run(&app, cloud_action).await {
                let _ = app.controller.change(Change::Answer(Box::new(answer))).await;
            }
        });
    }
}

async fn run(app: &App, cloud_action: CloudAction) -> Option<Answer> {
    Some(match cloud_action {
        CloudAction::Offers { submission, wanted, targets } => Answer::Offers(
            submission,
            join_all(targets.into_iter().map(|(target, account)| offers(app, target, account, &wanted))).await,
        ),
        CloudAction::Launch(machine, target) => {
            Answer::Launched(machine.name.clone(), launch(app, &machine, &target).await)
        }
        CloudAction::Look(machine) => {
            let machine = &machine;
            let seen = ask_about(app, machine, |provider| async move { provider.find(machine).await }).await;
            if seen.is_err() {
                validity::hear(app, &machine.account, &seen);
            }
            Answer::Seen(machine.name.clone(), seen.map(|seen| seen.map(Box::new)))
        }
        CloudAction::Wake(machine, size) => {
            let machine = &machine;
            let woken = ask_about(app, machine, |provider| async move { provider.wake(machine, size).await }).await;
            Answer::Woken(machine.name.clone(), woken)
        }
        CloudAction::Terminate(machine, tasks) => {
            Answer::Terminated(machine.name.clone(), terminate(app, &machine, tasks).await)
        }
        CloudAction::Forget(machine) => {
            credentials::drop_for(app, &machine).await;
            if machine.ready_at.is_some() {
                reach::site(app, &machine).clear_held().await;
            }
            return None;
        }
        CloudAction::Reach(_) => return None,
    })
}

async fn offers(app: &App, target: Settings, account: Account, wanted: &Resources) -> Result<Vec<Offer>, Fault> {
    super::rentable(app, app.clouds.offers(&*provider(app, &account).await?, &account, &target, wanted).await?)
}

async fn launch(app: &App, machine: &Machine, target: &Settings) -> Result<String, Fault> {
    let denied = |error| Fault::new(FaultKind::Denied, format!("{error:#}"));
    let public_key = reach::public_key(app).await.map_err(denied)?;
    let users_key = match &target.backend.rented().ssh.ssh_key {
        Some(key) => Some(reach::public_half(key).await.map_err(denied)?),
        None => None,
    };
    let order =
        Order { machine, target, installation: &app.fleet.installation, public_key, users_key: users_key.as_deref() };
    credentials::keep_for(app, machine).await?;
    let result = provider(app, &machine.account).await?.launch(&order).await;
    validity::hear(app, &machine.account, &result);
    tracing::info!("launch of {} as {}: {result:?}", machine.offer.describe(), machine.name);
    result
}

async fn terminate(app: &App, machine: &Machine, tasks: Vec<TaskId>) -> Result<Option<Vec<(TaskId, End)>>, Fault> {
    let is_gone = ask_about(app, machine, |provider| async move { provider.terminate(machine).await }).await;
    if !is_gone.inspect_err(|fault| tracing::warn!("{} cannot be terminated yet: {fault}", machine.name))? {
        return Ok(None);
    }
    let (site, mut saved) = (reach::site(app, machine), Vec::new());
    for task in tasks {
        let unfetched = |error| {
            Fault::new(FaultKind::Busy, format!("it is gone, but what it may have saved cannot be fetched: {error}"))
        };
        saved.extend(site.salvage(task).await.map_err(unfetched)?.map(|end| (task, end)));
    }
    Ok(Some(saved))
}

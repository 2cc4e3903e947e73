//! Webhooks. A message is stored with the change that it tells of, and posted until it is taken.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use towline_core::{
    Period, Run, Time,
    board::Changes,
    cloud::{Machine, Phase},
    team::Occasion,
    words::root_cause,
};
use towline_store::{Delivery, Scope};

use crate::{App, error::Result, now, team::Team};

/// The name of a webhook's one secret.
pub const URL: &str = "url";
const PATIENCE: Duration = Duration::from_secs(10);
/// The pause after a failure doubles from the one to the other.
const BACK_OFF: (Period, Period) = (Period::seconds(1), Period::seconds(900));
const GIVE_UP_AFTER: Period = Period::seconds(86_400);
/// Longer than a month, in which a budget is told of once.
const REMEMBERED: Period = Period::seconds(40 * 86_400);
const AT_ONCE: u32 = 16;

pub struct Message {
    pub occasion: Occasion,
    /// A second message with the same key is not sent.
    pub key: String,
    pub project: String,
    pub text: String,
    pub details: Value,
}

impl Message {
    pub fn deliveries(&self, team: &Team) -> Vec<Delivery> {
        let (roster, id) = (team.roster(), format!("{}/{}", self.occasion, self.key));
        // Slack reads these three signs as markup, with which a name could call a whole channel.
        let text = self.text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let body = json!({"text": format!("Towline: {text}"), "id": id, "event": self.occasion, "project": self.project, "details": self.details});
        let listeners = roster.webhooks.values().filter(|webhook| {
            webhook.events.contains(&self.occasion) && webhook.project.as_ref().is_none_or(|own| *own == self.project)
        });
        let deliveries = listeners.map(|webhook| Delivery {
            id: format!("{}/{}/{id}", webhook.name, webhook.created_at.0),
            webhook: webhook.name.clone(),
            body: body.clone(),
            made: now(),
            due: now(),
            ..Delivery::default()
        });
        deliveries.collect()
    }

    fn of_run(run: &Run) -> Option<Self> {
        let outcome = run.outcome.as_ref().filter(|_| run.parent.is_none())?;
        Some(Self {
            occasion: Occasion::RunEnded,
            key: format!("{}/{}", run.id, outcome.at.0),
            project: run.project.clone(),
            text: format!("{} in project {} {}", run.label(), run.project, outcome.summary()),
            details: json!({
                "id": run.id, "name": run.name, "user": run.summary.user, "state": outcome.state, "reason": outcome.reason,
                "exit_code": outcome.exit_code, "cost_usd": run.cost(outcome.at),
            }),
        })
    }

    fn of_machine(machine: &Machine) -> Option<Self> {
        Some(Self {
            occasion: Occasion::MachineStuck,
            key: machine.name.clone(),
            project: machine.project.clone(),
            text: machine.alarm().filter(|_| machine.phase == Phase::Ending)?,
            details: json!({"name": machine.name, "id": machine.id, "provider": machine.account.provider, "usd_per_hour": machine.offer.price}),
        })
    }
}

/// What is to be told of one turn of the board.
pub fn deliveries(team: &Team, changes: &Changes) -> Vec<Delivery> {
    if team.roster().webhooks.is_empty() {
        return Vec::new();
    }
    let mut all: Vec<_> =
        changes.runs.iter().filter_map(Message::of_run).flat_map(|message| message.deliveries(team)).collect();
    for machine in changes.rentals.machines.iter().filter_map(|(_, machine)| machine.as_ref()) {
        // One refusal is common, so a machine gets a few more tries first.
        let (due, name) = (now() + Period(machine.patience.poll.0 * 3), Some(machine.name.clone()));
        let own = Message::of_machine(machine).into_iter().flat_map(|message| message.deliveries(team));
        all.extend(own.map(|delivery| Delivery { due, machine: name.clone(), ..delivery }));
    }
    all
}

/// An error that has a status is an answer. None names the URL.
pub async fn post(app: &App, webhook: &str, body: &Value) -> Result<Option<reqwest::Result<()>>> {
    let Some(url) = app.store.secrets(&Scope::Webhook(webhook.into())).await?.remove(URL) else { return Ok(None) };
    let posted = async { outside_client()?.post(url).json(body).send().await?.error_for_status().map(drop) };
    Ok(Some(posted.await.map_err(reqwest::Error::without_url)))
}

/// For services that are no cloud.
pub fn outside_client() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder().timeout(PATIENCE).build()
}

async fn deliver(app: &App, mut delivery: Delivery) -> Result<()> {
    let machine = match &delivery.machine {
        Some(name) => app.store.machine(name).await?,
        None => None,
    };
    let is_void = machine.is_some_and(|machine| machine.phase == Phase::Ended);
    let posted = if is_void { None } else { post(app, &delivery.webhook, &delivery.body).await? };
    if let Some(Err(error)) = posted {
        let why = root_cause(&error);
        if now().since(delivery.made) < GIVE_UP_AFTER {
            delivery.due = now() + Period(BACK_OFF.0.0 << delivery.tries.min(16)).min(BACK_OFF.1);
            (delivery.tries, delivery.trouble) = (delivery.tries + 1, Some(why));
            return Ok(app.store.postpone_delivery(&delivery).await?);
        }
        tracing::warn!("the webhook `{}` never took {}: {why}", delivery.webhook, delivery.body["text"]);
    }
    Ok(app.store.close_delivery(&delivery.id, Time(now().0 - REMEMBERED.0 as i64)).await?)
}

/// Returns how long until the next is due.
async fn deliver_due(app: &App) -> Result<Duration> {
    let (due, later): (Vec<_>, Vec<_>) =
        app.store.deliveries(AT_ONCE).await?.into_iter().partition(|delivery| delivery.due <= now());
    if due.is_empty() {
        return Ok(later.first().map_or(Duration::MAX, |next| next.due.since(now()).into()));
    }
    let results = futures_util::future::join_all(due.into_iter().map(|delivery| deliver(app, delivery))).await;
    results.into_iter().collect::<Result<()>>().map(|()| Duration::ZERO)
}

/// Runs until the server stops.
pub async fn serve(app: Arc<App>) {
    loop {
        let nap = deliver_due(&app).await.unwrap_or(PATIENCE);
        let _ = tokio::time::timeout(nap, app.controller.posted.notified()).await;
    }
}

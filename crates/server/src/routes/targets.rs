//! Routes about targets.

use std::time::Duration;

use axum::{
    Json,
    extract::{Path, Query, State},
    http::StatusCode,
};
use serde_json::{Map, Value};
use towline_api::{self as api, Failure, Force, Node, TargetSettings};
use towline_core::{
    job::LOCAL_TARGET,
    target::{Settings, Target},
};

use super::{
    Shared,
    nodes::{self, Survey},
};
use crate::{
    App,
    error::{Error, Result},
    fleet,
};

const TEST_PATIENCE: Duration = Duration::from_secs(45);

async fn described(app: &App, target: &Target) -> Result<api::Target> {
    let survey = nodes::survey(app, std::slice::from_ref(target)).await?.remove(0);
    Ok(shown(app, target, survey))
}

fn shown(app: &App, target: &Target, Survey { nodes, queues, trouble }: Survey) -> api::Target {
    let nodes = nodes.iter();
    let online = nodes.clone().filter(|node| node.online);
    let cluster = app.fleet.gateway(&target.settings).filter(|_| target.settings.is_cluster());
    let mut settings = as_map(&cluster.map_or_else(|| target.settings.clone(), |cluster| cluster.settings()));
    settings.retain(|key, _| key != "name" && key != "type");
    api::Target {
        id: target.id.clone(),
        name: target.settings.name.clone(),
        kind: target.settings.kind.to_string(),
        state: if online.clone().count() > 0 { "online" } else { "offline" }.into(),
        nodes: nodes.count(),
        online_nodes: online.clone().count(),
        gpus: online.clone().map(|node| node.gpus.len()).sum(),
        free_gpus: online.map(|node| node.free_gpus).sum(),
        queues,
        trouble,
        created_at: target.created_at,
        settings,
    }
}

fn as_map(settings: &Settings) -> Map<String, Value> {
    serde_json::from_value(serde_json::json!(settings)).expect("settings are an object")
}

/// As in a JSON merge patch.
fn merge(into: &mut Map<String, Value>, changes: Map<String, Value>) {
    for (key, value) in changes {
        match value {
            Value::Null => drop(into.shift_remove(&key)),
            Value::Object(inner) => {
                let mut merged = into.get(&key).and_then(Value::as_object).cloned().unwrap_or_default();
                merge(&mut merged, inner);
                into.insert(key, merged.into());
            }
            value => drop(into.insert(key, value)),
        }
    }
}

fn changed(settings: &Settings, changes: TargetSettings) -> Result<Settings> {
    let mut all = as_map(settings);
    merge(&mut all, changes.0);
    let settings: Settings = serde_json::from_value(all.into()).map_err(|error| Error::Invalid(error.to_string()))?;
    settings.check().map_err(|error| Error::Invalid(error.message))?;
    match settings.ssh_config.as_deref().filter(|config| !std::path::Path::new(config).is_file()) {
        Some(config) => Err(Error::Invalid(format!("{config} is not a file on the server's machine, where ssh runs"))),
        None => Ok(settings),
    }
}

/// Lists the targets.
#[utoipa::path(get, path = "/targets", responses((status = OK, body = Vec<api::Target>)))]
pub async fn list(State(app): Shared) -> Result<Json<Vec<api::Target>>> {
    let targets = app.fleet.targets();
    Ok(Json(
        targets
            .iter()
            .zip(nodes::survey(&app, &targets).await?)
            .map(|(target, survey)| shown(&app, target, survey))
            .collect(),
    ))
}

/// Makes a target.
#[utoipa::path(post, path = "/targets", request_body = TargetSettings, responses((status = CREATED, body = api::Target), (status = "4XX", body = Failure)))]
pub async fn create(
    State(app): Shared,
    Json(settings): Json<TargetSettings>,
) -> Result<(StatusCode, Json<api::Target>)> {
    let settings = changed(&Settings::default(), settings)?;
    let changing = app.fleet.changing.lock().await;
    let name = &settings.name;
    if app.fleet.settings(name).is_some() {
        return Err(Error::Conflict(format!(
            "there is a target `{name}` already; change it with `towline targets update {name}`"
        )));
    }
    let target = make(&app, settings).await?;
    drop(changing);
    Ok((StatusCode::CREATED, Json(described(&app, &target).await?)))
}

async fn make(app: &App, settings: Settings) -> Result<Target> {
    if settings.is_local() && !app.fleet.local_is_on {
        return Err(Error::Invalid("`local` is off on this server, so no target can run jobs on its machine".into()));
    }
    let target = fleet::new_target(settings);
    fleet::put_target(app, target.clone()).await.map(|()| target)
}

async fn replace(app: &App, before: Target, settings: Settings) -> Result<Target> {
    if (&settings.name, settings.kind) != (&before.settings.name, before.settings.kind) {
        return Err(Error::Invalid(format!(
            "the name and type of `{}` cannot be changed; delete it, or make another",
            before.settings.name
        )));
    }
    // The agents would look in the new folder, and take what runs from the old one as lost.
    let is_busy = nodes::own_nodes(app).await?.iter().any(|node| node.target == settings.name && !node.runs.is_empty());
    if is_busy
        && (settings.folder != before.settings.folder
            || settings.is_cluster() && settings.hosts.len() != before.settings.hosts.len())
    {
        return Err(Error::Conflict(
            "its folder cannot change while it has runs; wait for them, or cancel them".into(),
        ));
    }
    let target = Target { settings, ..before };
    fleet::put_target(app, target.clone()).await.map(|()| target)
}

/// Makes the target, or gives it exactly these settings. If it has them already, nothing happens.
#[utoipa::path(put, path = "/targets/{target}", params(("target" = String, Path)), request_body = TargetSettings, responses((status = OK, body = api::Target), (status = "4XX", body = Failure)))]
pub async fn put(
    State(app): Shared,
    Path(name): Path<String>,
    Json(settings): Json<TargetSettings>,
) -> Result<Json<api::Target>> {
    let settings = changed(&Settings { name, ..Settings::default() }, settings)?;
    let changing = app.fleet.changing.lock().await;
    let target = match app.fleet.settings(&settings.name).map(|known| app.fleet.find(&known.name)).transpose()? {
        Some(before) if before.settings == settings => before,
        Some(before) => replace(&app, before, settings).await?,
        None => make(&app, settings).await?,
    };
    drop(changing);
    described(&app, &target).await.map(Json)
}

/// Shows a target, named by its id, its name or the start of its id.
#[utoipa::path(get, path = "/targets/{target}", params(("target" = String, Path)), responses((status = OK, body = api::Target), (status = "4XX", body = Failure)))]
pub async fn show(State(app): Shared, Path(target): Path<String>) -> Result<Json<api::Target>> {
    described(&app, &app.fleet.find(&target)?).await.map(Json)
}

/// Changes a target. Its nodes reconnect, and running jobs go on.
#[utoipa::path(patch, path = "/targets/{target}", params(("target" = String, Path)), request_body = TargetSettings, responses((status = OK, body = api::Target), (status = "4XX", body = Failure)))]
pub async fn update(
    State(app): Shared,
    Path(target): Path<String>,
    Json(changes): Json<TargetSettings>,
) -> Result<Json<api::Target>> {
    let changing = app.fleet.changing.lock().await;
    let before = app.fleet.find(&target)?;
    let settings = changed(&before.settings, changes)?;
    let target = replace(&app, before, settings).await?;
    drop(changing);
    described(&app, &target).await.map(Json)
}

/// Deletes a target with its nodes and secrets.
#[utoipa::path(delete, path = "/targets/{target}", params(("target" = String, Path), Force), responses((status = OK, body = api::Target), (status = "4XX", body = Failure)))]
pub async fn delete(
    State(app): Shared,
    Path(target): Path<String>,
    Query(Force { force }): Query<Force>,
) -> Result<Json<api::Target>> {
    let _changing = app.fleet.changing.lock().await;
    let target = app.fleet.find(&target)?;
    if target.settings.name == LOCAL_TARGET {
        return Err(Error::Invalid(
            "`local` cannot be deleted; to keep work off it, run `towline nodes drain local`".into(),
        ));
    }
    fleet::remove_target(&app, &target, force.unwrap_or(false)).await?;
    Ok(Json(shown(&app, &target, Survey::default())))
}

/// Tries to reach the target's hosts that are offline, and lists its nodes once each has answered or failed.
#[utoipa::path(post, path = "/targets/{target}/test", params(("target" = String, Path)), responses((status = OK, body = Vec<Node>), (status = "4XX", body = Failure)))]
pub async fn test(State(app): Shared, Path(target): Path<String>) -> Result<Json<Vec<Node>>> {
    let target = app.fleet.find(&target)?;
    let mut hosts = fleet::nodes_of(&app, &target.settings.name).await?;
    hosts.retain(|node| node.host.is_some() || node.is_cluster);
    for node in &hosts {
        if !node.online && app.fleet.troubles.borrow().contains_key(&node.id) {
            app.fleet.reach(node);
        }
    }
    fleet::await_nodes(&app, &hosts.into_iter().map(|node| node.id).collect::<Vec<_>>(), TEST_PATIENCE).await;
    Ok(Json(nodes::survey(&app, &[target]).await?.remove(0).nodes))
}

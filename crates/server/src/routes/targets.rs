//! Routes about targets and their nodes.

use std::time::Duration;

use axum::{
    Json,
    extract::{Path, Query, State},
    http::StatusCode,
};
use serde_json::{Map, Value};
use towline_api::{self as api, Failure, Force, Node, NodeChange, TargetSettings};
use towline_core::{
    target::{Settings, Target},
    words::{nearest, quoted},
};

use super::Shared;
use crate::{
    App,
    controller::Change,
    error::{Error, Result},
    fleet, view,
};

const TEST_PATIENCE: Duration = Duration::from_secs(45);

async fn all_nodes(app: &App) -> Result<Vec<Node>> {
    app.controller.knows_nodes().await?;
    let (mut nodes, targets) = (app.controller.look(view::nodes).await?, app.fleet.targets());
    nodes.retain(|node| targets.iter().any(|target| target.settings.name == node.target));
    for node in nodes.iter_mut().filter(|node| !node.online) {
        node.trouble = app.fleet.troubles.borrow().get(&node.name).cloned();
    }
    Ok(nodes)
}

fn shown(target: &Target, nodes: &[Node]) -> api::Target {
    let nodes = nodes.iter().filter(|node| node.target == target.settings.name);
    let online = nodes.clone().filter(|node| node.online);
    let mut settings = as_map(&target.settings);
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
    settings.check().map_err(|error| Error::Invalid(error.0))?;
    match settings.ssh_config.as_deref().filter(|config| !std::path::Path::new(config).is_file()) {
        Some(config) => Err(Error::Invalid(format!("{config} is not a file on the server's machine, where ssh runs"))),
        None => Ok(settings),
    }
}

/// Lists the targets.
#[utoipa::path(get, path = "/targets", responses((status = OK, body = Vec<api::Target>)))]
pub async fn list(State(app): Shared) -> Result<Json<Vec<api::Target>>> {
    let nodes = all_nodes(&app).await?;
    Ok(Json(app.fleet.targets().iter().map(|target| shown(target, &nodes)).collect()))
}

/// Makes a target.
#[utoipa::path(post, path = "/targets", request_body = TargetSettings, responses((status = CREATED, body = api::Target), (status = "4XX", body = Failure)))]
pub async fn create(
    State(app): Shared,
    Json(settings): Json<TargetSettings>,
) -> Result<(StatusCode, Json<api::Target>)> {
    let target = fleet::new_target(changed(&Settings::default(), settings)?);
    let _changing = app.fleet.changing.lock().await;
    let name = &target.settings.name;
    if target.settings.is_local() {
        return Err(Error::Invalid(
            "there is one `local` target already; for other machines use `dedicated` or `ssh`".into(),
        ));
    } else if app.fleet.settings(name).is_some() {
        return Err(Error::Conflict(format!(
            "there is a target `{name}` already; change it with `towline targets update {name}`"
        )));
    }
    fleet::put_target(&app, target.clone()).await?;
    Ok((StatusCode::CREATED, Json(shown(&target, &all_nodes(&app).await?))))
}

/// Shows a target, named by its id, its name or the start of its id.
#[utoipa::path(get, path = "/targets/{target}", params(("target" = String, Path)), responses((status = OK, body = api::Target), (status = "4XX", body = Failure)))]
pub async fn show(State(app): Shared, Path(target): Path<String>) -> Result<Json<api::Target>> {
    Ok(Json(shown(&app.fleet.find(&target)?, &all_nodes(&app).await?)))
}

/// Changes a target. Its nodes reconnect, and running jobs go on.
#[utoipa::path(patch, path = "/targets/{target}", params(("target" = String, Path)), request_body = TargetSettings, responses((status = OK, body = api::Target), (status = "4XX", body = Failure)))]
pub async fn update(
    State(app): Shared,
    Path(target): Path<String>,
    Json(changes): Json<TargetSettings>,
) -> Result<Json<api::Target>> {
    let _changing = app.fleet.changing.lock().await;
    let before = app.fleet.find(&target)?;
    let target = Target { settings: changed(&before.settings, changes)?, ..before.clone() };
    if (&target.settings.name, target.settings.kind) != (&before.settings.name, before.settings.kind) {
        return Err(Error::Invalid("a target's name and type cannot be changed; make another".into()));
    }
    // The agents would look in the new folder, and take what runs from the old one as lost.
    let is_busy =
        all_nodes(&app).await?.iter().any(|node| node.target == target.settings.name && !node.runs.is_empty());
    if target.settings.folder != before.settings.folder && is_busy {
        return Err(Error::Conflict("its folder cannot change while it has runs; drain its nodes first".into()));
    }
    fleet::put_target(&app, target.clone()).await?;
    Ok(Json(shown(&target, &all_nodes(&app).await?)))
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
    if target.settings.is_local() {
        return Err(Error::Invalid(
            "`local` cannot be deleted; to keep work off it, run `towline nodes drain local`".into(),
        ));
    }
    fleet::remove_target(&app, &target, force.unwrap_or(false)).await?;
    Ok(Json(shown(&target, &[])))
}

/// Tries to reach the target's hosts that are offline, and lists its nodes once each has answered or failed.
#[utoipa::path(post, path = "/targets/{target}/test", params(("target" = String, Path)), responses((status = OK, body = Vec<Node>), (status = "4XX", body = Failure)))]
pub async fn test(State(app): Shared, Path(target): Path<String>) -> Result<Json<Vec<Node>>> {
    let name = app.fleet.find(&target)?.settings.name;
    let mut hosts = fleet::nodes_of(&app, &name).await?;
    hosts.retain(|node| node.host.is_some());
    let (mut troubles, mut online) = (app.fleet.troubles.subscribe(), app.controller.online.clone());
    let failed: Vec<_> = hosts.iter().filter(|node| !node.online && troubles.borrow().contains_key(&node.id)).collect();
    for node in failed {
        app.fleet.reach(node);
    }
    let settled = async {
        while hosts.iter().any(|node| !online.borrow().contains(&node.id) && !troubles.borrow().contains_key(&node.id))
        {
            tokio::select! {
                _ = troubles.changed() => {}
                _ = online.changed() => {}
            }
        }
    };
    let _ = tokio::time::timeout(TEST_PATIENCE, settled).await;
    Ok(Json(all_nodes(&app).await?.into_iter().filter(|node| node.target == name).collect()))
}

/// Lists the machines, with what is free on each.
#[utoipa::path(get, path = "/nodes", responses((status = OK, body = Vec<Node>)))]
pub async fn nodes(State(app): Shared) -> Result<Json<Vec<Node>>> {
    all_nodes(&app).await.map(Json)
}

async fn find_node(app: &App, name: &str) -> Result<Node> {
    let nodes = all_nodes(app).await?;
    nodes.iter().find(|node| node.name.eq_ignore_ascii_case(name)).cloned().ok_or_else(|| {
        let cure =
            nearest(name, nodes.iter().map(|node| node.name.as_str())).map(|near| format!("did you mean `{near}`?"));
        Error::NotFound(format!(
            "there is no node {}; {}",
            quoted(name),
            cure.unwrap_or("`towline nodes` lists them".into())
        ))
    })
}

/// Drains a node, or lets it take work again.
#[utoipa::path(patch, path = "/nodes/{node}", params(("node" = String, Path)), request_body = NodeChange, responses((status = OK, body = Node), (status = "4XX", body = Failure)))]
pub async fn change_node(
    State(app): Shared,
    Path(name): Path<String>,
    Json(change): Json<NodeChange>,
) -> Result<Json<Node>> {
    app.controller.change(Change::Drain(find_node(&app, &name).await?.name, change.drained)).await?;
    find_node(&app, &name).await.map(Json)
}

/// Removes a dedicated node, and revokes its agent's credential.
#[utoipa::path(delete, path = "/nodes/{node}", params(("node" = String, Path), Force), responses((status = OK, body = Node), (status = "4XX", body = Failure)))]
pub async fn remove_node(
    State(app): Shared,
    Path(name): Path<String>,
    Query(Force { force }): Query<Force>,
) -> Result<Json<Node>> {
    let _changing = app.fleet.changing.lock().await;
    let shown = find_node(&app, &name).await?;
    let mut target = app.fleet.find(&shown.target)?;
    let mut nodes = fleet::nodes_of(&app, &shown.target).await?;
    nodes.retain(|node| node.id == shown.name);
    target.settings.hosts.retain(|host| nodes.iter().all(|node| node.host.as_ref() != Some(host)));
    if target.settings.is_local() || target.settings.check().is_err() {
        return Err(Error::Invalid(format!("{name} is all that its target has; drain it, or delete the target")));
    }
    fleet::remove_nodes(&app, &nodes, force.unwrap_or(false)).await?;
    if nodes.iter().any(|node| node.host.is_some()) {
        fleet::put_target(&app, target).await?;
    }
    Ok(Json(shown))
}

//! Routes that change how a run stands in the queue.

use axum::Json;
use towline_api::{self as api, Failure, RunChange, Scope};
use towline_core::{Run, job::Priority, run::Hold};

use super::{Named, RunPath, Shared, accept::lacks_high};
use crate::{
    App,
    auth::Caller,
    controller::Change,
    error::{Error, Result},
    view,
};

/// Or a member could get ahead of their colleagues.
async fn change_own(app: &App, caller: &Caller, run: &Run, change: Change) -> Result<Json<api::Run>> {
    let refusal = |_| Error::Forbidden(format!("only its submitter or an admin may move {} in the queue", run.label()));
    caller.must_own(run).map_err(refusal)?;
    app.controller.change_for(&caller.name, change).await?;
    Ok(Json(view::run(&app.reread(run.id).await?, app)))
}

/// Keeps a queued run, or what is queued of a sweep or a workflow, from starting.
#[utoipa::path(post, path = "/runs/{run}/hold", params(RunPath, Scope), responses((status = OK, body = api::Run), (status = "4XX", body = Failure)))]
pub async fn hold(app: Shared, caller: Caller, Named(run): Named) -> Result<Json<api::Run>> {
    let hold = Hold { by: caller.name.clone(), is_imposed: run.summary.user.as_ref() != Some(&caller.name) };
    change_own(&app, &caller, &run, Change::Hold(run.id, hold)).await
}

/// Lets a held run start. It has kept its age.
#[utoipa::path(post, path = "/runs/{run}/release", params(RunPath, Scope), responses((status = OK, body = api::Run), (status = "4XX", body = Failure)))]
pub async fn release(app: Shared, caller: Caller, Named(run): Named) -> Result<Json<api::Run>> {
    change_own(&app, &caller, &run, Change::Release(run.id, caller.is_admin)).await
}

/// Gives a queued run, a sweep or a workflow another priority.
#[utoipa::path(patch, path = "/runs/{run}", operation_id = "update_run", params(RunPath, Scope), request_body = RunChange, responses((status = OK, body = api::Run), (status = "4XX", body = Failure)))]
pub async fn update(
    app: Shared,
    caller: Caller,
    Named(run): Named,
    Json(change): Json<RunChange>,
) -> Result<Json<api::Run>> {
    if change.priority == Priority::High && !caller.may_use_high() {
        return Err(Error::Forbidden(lacks_high(&caller)));
    }
    change_own(&app, &caller, &run, Change::Priority(run.id, change.priority, caller.name.clone(), caller.is_admin))
        .await
}

//! Taking a job in, or saying what taking it would do.

use std::{path::Path, sync::Arc};

use axum::{Json, extract::State, http::StatusCode};
use towline_api::{Failure, Plan, PlannedCommand, Submit, Submitted};
use towline_core::{
    RunId, Submission,
    job::LOCAL_TARGET,
    launch,
    placement::Request,
    submission::{Environment, GitState},
    words::{count, quoted},
};
use towline_formats::Source;

use super::{Shared, find};
use crate::{
    App,
    controller::Change,
    error::{Error, Result},
    view,
};

/// Submits a job. It is on disk before the reply.
#[utoipa::path(post, path = "/runs", request_body = Submit, responses((status = CREATED, body = Submitted), (status = "4XX", body = Failure)))]
pub async fn submit(State(app): Shared, Json(mut request): Json<Submit>) -> Result<(StatusCode, Json<Submitted>)> {
    let git = request.git.take().map(|git| GitState {
        commit: git.commit.chars().filter(char::is_ascii_hexdigit).take(64).collect(),
        dirty: git.dirty,
    });
    let (submission, after) = accept(&app, request).await?;
    let (id, notices) = (submission.id, notices(&app, &submission).await?);
    app.controller.change(Change::Submit { submission, git, after }).await?;
    let run = find(&app, id.as_str(), None).await?;
    Ok((StatusCode::CREATED, Json(Submitted { run: view::run(&run, &app.store.logs.local), notices })))
}

/// Says what submitting a job would do, and submits nothing.
#[utoipa::path(post, path = "/plans", request_body = Submit, responses((status = OK, body = Plan), (status = "4XX", body = Failure)))]
pub async fn plan(State(app): Shared, Json(request): Json<Submit>) -> Result<Json<Plan>> {
    let (submission, _) = accept(&app, request).await?;
    let (job, need) = (&submission.job, Request::of(&submission));
    let setup = job.setup.clone().map(|script| PlannedCommand { name: "setup".into(), script });
    let steps = launch::steps(job).map(|(name, command)| PlannedCommand {
        name: name.map_or("run".into(), |name| format!("step {name}")),
        script: command.to_shell(),
    });
    Ok(Json(Plan {
        name: job.name(),
        targets: need.targets.clone(),
        runs: job.sweep.size(),
        resources: job.resources.describe(),
        job: serde_json::to_value(job).expect("a job is plain data"),
        commands: setup.into_iter().chain(steps).collect(),
        notices: notices(&app, &submission).await?,
        refusal: app.controller.look(move |board| board.never_fits(&need)).await?,
    }))
}

/// Checks all that can be checked without the queue, and finds the runs in `after`.
async fn accept(app: &App, request: Submit) -> Result<(Arc<Submission>, Vec<RunId>)> {
    let invalid = |error: &dyn std::fmt::Display| Error::Invalid(error.to_string());
    let source = Source::decode("job".into(), request.job.get().as_bytes()).map_err(|error| invalid(&error))?;
    let job = towline_formats::read_jobs(&source, None).map_err(|error| Error::Invalid(error.brief()))?.remove(0);
    let id = match request.id {
        Some(id) => id.parse().map_err(|error| invalid(&error))?,
        None => RunId::from_random(fastrand::u64(..)),
    };
    let submission = Submission { id, job, environment: Environment(request.environment) };
    let job = &submission.job;
    if let Some(unknown) = submission.targets().find(|target| *target != LOCAL_TARGET) {
        return Err(Error::Invalid(format!("there is no target {}; use `{LOCAL_TARGET}`", quoted(unknown))));
    }
    let workdir = job.workdir.as_deref().unwrap_or_default();
    if !Path::new(workdir).is_absolute() || !Path::new(workdir).is_dir() {
        return Err(Error::Invalid(format!(
            "the workdir {} is not a folder; give the whole path of one",
            quoted(workdir)
        )));
    }
    if let Some((name, _)) =
        job.env.iter().find(|(name, value)| value.is_none() && !submission.environment.0.contains_key(*name))
    {
        return Err(Error::Invalid(format!(
            "`env` takes `{name}` from the caller, where it is not set; export it, or give it a value"
        )));
    }
    let mut after = Vec::new();
    for reference in &job.after {
        after.push(find(app, reference, Some(job.project())).await?.id);
    }
    after.sort_unstable();
    after.dedup();
    app.controller.knows_nodes().await?;
    Ok((Arc::new(submission), after))
}

async fn notices(app: &App, submission: &Submission) -> Result<Vec<String>> {
    if submission.job.resources.gpus > 0 {
        return Ok(Vec::new());
    }
    let target = submission.targets().next().unwrap_or(LOCAL_TARGET).to_owned();
    let look = app.controller.look(move |board| {
        let gpus: usize = board.nodes().filter(|node| node.target == target).map(|node| node.gpus.len()).sum();
        (gpus > 0).then(|| {
            format!(
                "this job asks for no GPU and will see none; `{target}` has {}, so add `--gpus 1` if it needs one",
                count(gpus, "GPU")
            )
        })
    });
    Ok(look.await?.into_iter().collect())
}

//! Taking a job in, or saying what taking it would do.

use std::{path::Path, sync::Arc};

use axum::{Extension, Json, extract::State, http::StatusCode};
use towline_api::{Failure, Plan, PlannedCommand, Submit, Submitted};
use towline_core::{
    Job, RunId, Submission,
    cloud::Usd,
    job::{Command, Kind, LOCAL_TARGET, StartIn},
    launch,
    service::NOTEBOOK_TOKEN,
    submission::{Code, Environment, GitState},
    target::Settings,
    words::{count, quoted},
};
use towline_formats::Source;

use super::{Shared, find};
use crate::{
    App,
    auth::{self, Caller},
    clouds::{
        credentials::{self, Grant},
        quote::quote,
    },
    controller::{Change, Handing, objection},
    error::{Error, Result},
    fleet, view,
};

/// Submits a job. It is on disk before the reply.
#[utoipa::path(post, path = "/runs", request_body = Submit, responses((status = CREATED, body = Submitted), (status = "4XX", body = Failure)))]
pub async fn submit(
    State(app): Shared,
    caller: Option<Extension<Caller>>,
    Json(request): Json<Submit>,
) -> Result<(StatusCode, Json<Submitted>)> {
    let agreed = request.agreed_price.map(|price| price.to_string().parse::<Usd>()).transpose()?;
    let is_applied = request.apply;
    let Accepted { mut submission, git, after, notices, targets, environment } =
        accept(&app, request, caller.is_none()).await?;
    let mut grants = Vec::new();
    if targets.iter().any(Settings::is_cloud) {
        let agreed = agreed.ok_or(Error::Unconfirmed)?;
        let quoted = quote(&app, &submission.job, &targets, &environment).await?;
        Arc::make_mut(&mut submission).rental = Some(quoted.rental(&submission.job, agreed));
        grants = quoted.grants;
    }
    if submission.code.snapshot.as_ref().is_some_and(|id| !app.store.files.snapshots.has(id)) {
        return Err(Error::MissingSnapshot);
    }
    if let Some(why) = refusal(&app, &submission).await {
        return Err(Error::Invalid(why));
    }
    let (missing_secret, user) = (missing_secret(&app, &submission).await?, app.user(caller.as_deref()));
    let reserved =
        submission.job.kind.has_endpoint().then(|| app.endpoints.reserve(&app, &submission.job)).transpose()?;
    let handing = Handing {
        submission,
        git,
        after,
        missing_secret,
        user,
        port: reserved.as_ref().map(|held| held.port),
        is_applied,
    };
    let (answer, answered) = tokio::sync::oneshot::channel();
    let change = Change::Submit(Box::new(handing), answer);
    if grants.is_empty() {
        app.controller.change(change).await?;
    } else {
        let submitted = submit_renting(&app, change, targets, &grants).await;
        submitted.and(credentials::drop_unused(&app).await)?;
    }
    let (id, effect) = answered.await.map_err(|error| Error::Internal(error.to_string()))?;
    let run = find(&app, id.as_str(), None).await?;
    Ok((StatusCode::CREATED, Json(Submitted { run: view::run(&run, &app), effect: effect.into(), notices })))
}

/// Makes the targets that were only implied, and keeps the caller's keys for as long as the run needs them.
async fn submit_renting(app: &App, change: Change, targets: Vec<Settings>, grants: &[(String, Grant)]) -> Result<()> {
    for target in targets {
        let _changing = app.fleet.changing.lock().await;
        if app.fleet.settings(&target.name).is_none() {
            fleet::put_target(app, fleet::new_target(target)).await?;
        }
    }
    let _sealing = app.clouds.sealing.lock().await;
    for (_, grant) in grants {
        grant.seal(app).await?;
    }
    app.controller.change(change).await
}

/// Says what submitting a job would do, and submits nothing.
#[utoipa::path(post, path = "/plans", request_body = Submit, responses((status = OK, body = Plan), (status = "4XX", body = Failure)))]
pub async fn plan(
    State(app): Shared,
    caller: Option<Extension<Caller>>,
    Json(request): Json<Submit>,
) -> Result<Json<Plan>> {
    let Accepted { submission, notices, targets, environment, .. } = accept(&app, request, caller.is_none()).await?;
    let (job, asked, user) = (&submission.job, submission.clone(), app.user(caller.as_deref()));
    let setup = job.setup.clone().map(|script| PlannedCommand { name: "setup".into(), script });
    let steps = launch::steps(job).map(|(name, command)| PlannedCommand {
        name: name.map_or("run".into(), |name| format!("step {name}")),
        script: command.to_shell(),
    });
    let entrypoint = job.use_entrypoint.then(|| PlannedCommand {
        name: "run".into(),
        script: format!("<the image's ENTRYPOINT> {}", job.run.as_ref().map_or("<its CMD>".into(), Command::to_shell)),
    });
    let first = targets[0].clone();
    let rents = targets.iter().any(Settings::is_cloud);
    let quote = if rents { Some(quote(&app, job, &targets, &environment).await?.quote) } else { None };
    let script = match fleet::cluster(&app, &first).await {
        Some(cluster) => Some(cluster.script(&submission).await?),
        None => None,
    };
    Ok(Json(Plan {
        script,
        quote,
        name: job.name(),
        targets: submission.targets().map(Into::into).collect(),
        runs: job.sweep.size(),
        resources: job.resources.describe(),
        job: serde_json::to_value(job).expect("a job is plain data"),
        commands: setup.into_iter().chain(steps.filter(|_| !job.use_entrypoint)).chain(entrypoint).collect(),
        image: job.image_on(&first).map(Into::into),
        notices: notices
            .into_iter()
            .chain(missing_secret(&app, &submission).await?.map(|why| format!("it {why}")))
            .collect(),
        refusal: app.controller.look(move |board| objection(board, &asked, &user)).await?.or(refusal(
            &app,
            &submission,
        )
        .await),
    }))
}

struct Accepted {
    submission: Arc<Submission>,
    git: Option<GitState>,
    after: Vec<RunId>,
    notices: Vec<String>,
    targets: Vec<Settings>,
    /// The caller's, where cloud keys may come from it.
    environment: credentials::Environment,
}

/// Has each cluster check the job and choose its nodes. Only the first target may change what the job asks for.
async fn settle(app: &App, job: &mut Job, targets: &[Settings]) -> Result<Vec<String>> {
    let mut notices = Vec::new();
    for (place, target) in targets.iter().enumerate() {
        let (Some(cluster), asked) = (fleet::cluster(app, target).await, job.resources.clone()) else { continue };
        let said = cluster.settle(job).await?;
        if place == 0 {
            notices = said;
        } else if std::mem::replace(&mut job.resources, asked).nodes != job.resources.nodes {
            return Err(Error::Invalid(format!(
                "the nodes named for `{}` are not as many as `resources.nodes`; make them agree",
                target.name
            )));
        }
    }
    job.problems().into_iter().next().map_or(Ok(notices), |problem| Err(Error::Invalid(problem.message)))
}

/// Checks all that can be checked without the queue, and finds the runs in `after`. Only a caller on the Unix socket
/// is known to share the server's files.
async fn accept(app: &App, request: Submit, is_here: bool) -> Result<Accepted> {
    let source =
        Source::decode("job".into(), request.job.get().as_bytes()).map_err(|error| Error::Invalid(error.brief()))?;
    let mut job = towline_formats::read_jobs(&source, None).map_err(|error| Error::Invalid(error.brief()))?.remove(0);
    let id = request.id.map_or_else(|| Ok(RunId::from_random(fastrand::u64(..))), |id| id.parse())?;
    let named =
        Some(std::mem::take(&mut job.target)).filter(|named| !named.is_empty()).unwrap_or(vec![LOCAL_TARGET.into()]);
    let mut targets = Vec::new();
    for reference in named {
        let target = app.fleet.find_or_imply(&reference).map_err(Error::into_invalid)?;
        job.check_on(&target)?;
        if !job.target.contains(&target.name) {
            job.target.push(target.name.clone());
            targets.push(target);
        }
    }
    job.take_runtime_of(&targets[0]);
    let mut notices = settle(app, &mut job, &targets).await?;
    let keys =
        if targets.iter().any(Settings::is_cloud) { app.personal(request.environment.clone()) } else { [].into() };
    let in_place =
        is_here && job.git.is_none() && job.start_in == StartIn::Workdir && targets.iter().any(Settings::is_local);
    let workdir = job.workdir.as_deref().unwrap_or_default();
    if in_place && !(Path::new(workdir).is_absolute() && Path::new(workdir).is_dir()) {
        return Err(Error::Invalid(format!(
            "the workdir {} is not a folder; give the whole path of one",
            quoted(workdir)
        )));
    }
    let mut environment = request.environment;
    if let Some((name, _)) = job.env.iter().find(|(name, value)| value.is_none() && !environment.contains_key(*name)) {
        return Err(Error::Invalid(format!(
            "`env` takes `{name}` from the caller, where it is not set; export it, or give it a value"
        )));
    }
    environment.retain(|name, _| in_place || job.env.get(name) == Some(&None));
    if job.kind == Kind::Notebook && !job.env.contains_key(NOTEBOOK_TOKEN) {
        environment.insert(NOTEBOOK_TOKEN.into(), auth::random_word()?);
    }
    if job.kind == Kind::Notebook && job.written_token().is_some_and(|token| token.is_empty()) {
        notices
            .push("its command switches Jupyter's token off, so anyone who reaches its endpoint can run code".into());
    }
    let git = request.git.map(|git| GitState {
        commit: git.commit.chars().filter(char::is_ascii_hexdigit).take(64).collect(),
        dirty: git.dirty,
    });
    let commit = git.as_ref().filter(|git| job.git.is_some() && !git.commit.is_empty()).map(|git| git.commit.clone());
    let submission = Submission {
        id,
        job,
        environment: Environment(environment),
        code: Code { in_place, snapshot: request.snapshot, commit },
        rental: None,
    };
    let job = &submission.job;
    let mut after = Vec::new();
    for reference in &job.after {
        after.push(find(app, reference, Some(job.project())).await?.id);
    }
    after.sort_unstable();
    after.dedup();
    app.controller.knows_nodes().await?;
    notices.extend(unasked_gpus(app, &submission).await?);
    Ok(Accepted { submission: Arc::new(submission), git, after, notices, targets, environment: keys })
}

/// Why one of its clusters would not take it.
async fn refusal(app: &App, submission: &Arc<Submission>) -> Option<String> {
    for target in submission.targets().filter_map(|name| app.fleet.settings(name)) {
        if let Some(cluster) = fleet::cluster(app, &target).await
            && let Some(why) = cluster.refusal(submission).await
        {
            return Some(why);
        }
    }
    None
}

/// Why the run would fail on any of its targets, told now and not after its wait in the queue.
async fn missing_secret(app: &App, submission: &Submission) -> Result<Option<String>> {
    let mut first = None;
    for target in submission.targets().filter_map(|name| app.fleet.find_or_imply(name).ok()) {
        match app.store.secrets_for(&submission.job, &target).await {
            Ok(_) => return Ok(None),
            Err(towline_store::Error::Refused(why)) => first = first.or(Some(why)),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(first)
}

async fn unasked_gpus(app: &App, submission: &Submission) -> Result<Vec<String>> {
    if submission.job.resources.gpus > 0 || submission.job.kind == Kind::Compute {
        return Ok(Vec::new());
    }
    let target = submission.targets().next().unwrap_or(LOCAL_TARGET).to_owned();
    let look = app.controller.look(move |board| {
        let gpus: usize = board.nodes().filter(|node| node.serves(&target)).map(|node| node.gpus.len()).sum();
        (gpus > 0).then(|| {
            format!(
                "this job asks for no GPU and will see none; `{target}` has {}, so add `--gpus 1` if it needs one",
                count(gpus, "GPU")
            )
        })
    });
    Ok(look.await?.into_iter().collect())
}

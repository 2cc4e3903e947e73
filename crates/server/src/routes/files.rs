//! Routes that carry code in and outputs out.

use std::{
    collections::{BTreeMap, HashSet},
    io::{self, BufRead, Read},
    path::PathBuf,
    sync::Arc,
};

use axum::{
    Json,
    body::{Body, HttpBody},
    extract::{Path, Query, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use futures_util::TryStreamExt;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};
use towline_api::{Failure, Folder, OutputPath, Scope, Upload};
use towline_core::{Run, check::check_below, words::quoted};
use towline_files::{Entry, MAX_MANIFEST, Manifest, transfer::pick};
use towline_protocol::folder::NodeFolder;
use towline_schedulers::agents::Agent;
use towline_store::Artifacts;

use super::{Named, RunPath, Shared};
use crate::{
    App,
    error::{Error, Result, blocking},
};

const CHUNK: usize = 256 << 10;

fn refused(error: io::Error) -> Error {
    let is_callers =
        matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound);
    if is_callers { Error::Invalid(error.to_string()) } else { error.into() }
}

/// Begins a snapshot of code from its manifest, and says which files the server lacks.
#[utoipa::path(post, path = "/snapshots", request_body = Vec<Object>, responses((status = OK, body = Upload), (status = "4XX", body = Failure)))]
pub async fn begin(State(app): Shared, body: Body) -> Result<Json<Upload>> {
    let bytes = axum::body::to_bytes(body, MAX_MANIFEST)
        .await
        .map_err(|error| Error::Invalid(format!("the manifest cannot be read: {error}")))?;
    let begin = move || {
        let snapshots = &app.store.files.snapshots;
        if let Some(id) = Some(Manifest::id(&bytes)).filter(|id| snapshots.has(id)) {
            return Ok(Json(Upload { id, missing: Vec::new() }));
        }
        let (id, missing) = snapshots.begin(&bytes, &Manifest::parse(&bytes)?)?;
        if missing.is_empty() {
            snapshots.finish(&id, &[], &mut io::empty())?;
        }
        Ok(Json(Upload { id, missing }))
    };
    blocking(move || begin().map_err(refused)).await
}

/// Finishes a snapshot. The body is the list of missing files as one line of JSON, and then their bytes.
#[utoipa::path(
    put, path = "/snapshots/{id}", params(("id" = String, Path)), request_body(content_type = "application/octet-stream"),
    responses((status = NO_CONTENT), (status = "4XX", body = Failure))
)]
pub async fn finish(State(app): Shared, Path(id): Path<String>, body: Body) -> Result<StatusCode> {
    let mut body = SyncIoBridge::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
    let mut finish = move || {
        let (snapshots, mut line) = (&app.store.files.snapshots, Vec::new());
        (&mut body).take(MAX_MANIFEST as u64).read_until(b'\n', &mut line)?;
        let (manifest, sent): (_, Vec<usize>) = (snapshots.manifest(&id)?, serde_json::from_slice(&line)?);
        let sent = pick(&manifest, &sent)?;
        let hashes: HashSet<&String> = sent.iter().map(|entry| &entry.hash).collect();
        if let Some(entry) = manifest
            .files()
            .find(|entry| !hashes.contains(&entry.hash) && !snapshots.blob(entry).is_ok_and(|blob| blob.exists()))
        {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("{} is missing, and is not among the files sent", entry.path),
            ));
        }
        snapshots.finish(&id, &sent, &mut body)
    };
    blocking(move || finish().map_err(refused)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The bucket that the run's outputs went to, if they did.
async fn artifacts(app: &App, run: &Run) -> Result<Option<Artifacts>> {
    let mut attempts = run.attempts.iter().rev();
    let found = attempts.find_map(|attempt| {
        Some((attempt.ranks.iter().find_map(|rank| rank.end.as_ref()?.artifacts.as_ref())?, &attempt.target))
    });
    Ok(match found {
        Some((url, target)) => Some(app.store.artifacts(url, target).await?),
        None => None,
    })
}

/// Whether what it ran on goes when it ends.
fn was_temporary(app: &App, run: &Run) -> bool {
    run.outcome.is_some() && run.attempts.last().is_some_and(|attempt| attempt.rent.is_some())
        || app.fleet.settings(run.target()).is_some_and(|target| target.has_pods())
}

/// The server's own folder of a run's files. A pod's checkpoint is there for as long as a retry could want it.
fn collected(app: &App, run: &Run, which: Folder) -> PathBuf {
    if which.checkpoints == Some(true) {
        app.store.files.checkpoint_copies(run.id).join("0")
    } else {
        app.store.files.local.output(run.id.as_str())
    }
}

/// The folder and the way to it, if it is not one that the server has collected.
fn left_on_node(app: &App, run: &Run, which: Folder) -> Result<Option<(Arc<Agent>, String)>> {
    let Some(attempt) = run.attempts.last().filter(|_| !was_temporary(app, run)) else { return Ok(None) };
    let claim = &attempt.ranks[0].claim;
    let node =
        if claim.folder.is_empty() { app.store.files.local.clone() } else { NodeFolder(claim.folder.clone().into()) };
    let checkpoints =
        (which.checkpoints == Some(true)).then(|| node.checkpoint(run.id.as_str()).to_string_lossy().into());
    let Some(folder) = checkpoints.or(attempt.output_dir.clone()) else { return Ok(None) };
    let offline = || Error::Conflict(format!("{} is offline; the files are in {folder} there", claim.node));
    Ok(Some((app.fleet.agent(&claim.node).ok_or_else(offline)?, folder)))
}

fn out_of_reach(agent: &Agent) -> impl Fn(io::Error) -> Error {
    |error| Error::Conflict(format!("the files on {} cannot be reached: {error}", agent.node))
}

/// Writes a file below the target's `output_path`, such as a scenario's report.
#[utoipa::path(
    put, path = "/targets/{target}/results", params(("target" = String, Path), OutputPath), request_body(content_type = "application/octet-stream"),
    responses((status = NO_CONTENT), (status = "4XX", body = Failure))
)]
pub async fn put_result(
    State(app): Shared,
    caller: crate::auth::Caller,
    Path(target): Path<String>,
    Query(OutputPath { path }): Query<OutputPath>,
    body: Body,
) -> Result<StatusCode> {
    check_below(&path)?;
    let target = super::find_target(&app, &caller, &target)?.settings;
    // It gives no more than a job there would, so it takes what that takes.
    if !caller.is_admin
        && (target.approval.is_some()
            || !caller
                .roles
                .keys()
                .any(|project| target.is_open_to(project) && caller.is(towline_core::team::Role::Member, project)))
    {
        return Err(Error::Forbidden(format!("`{}` may not write to `{}` without a job", caller.name, target.name)));
    }
    let size = body.size_hint().exact().ok_or_else(|| Error::Invalid("the request needs a Content-Length".into()))?;
    let lacking = || Error::Invalid(format!("`{}` has no `output_path`", target.name));
    let agent = app.fleet.gateway(&target).ok_or_else(lacking)?;
    let root = if target.is_cluster() { agent.settings().output_path } else { target.output_path.clone() }
        .ok_or_else(lacking)?;
    let bytes = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    agent.write_file(format!("{root}/{path}"), size, bytes).await.map_err(out_of_reach(&agent))?;
    Ok(StatusCode::NO_CONTENT)
}

/// Lists a run's outputs: objects with `path`, `kind` (`folder`, `link`, or none for a file), `size` and `link`.
#[utoipa::path(get, path = "/runs/{run}/outputs", params(RunPath, Scope, Folder), responses((status = OK, body = Vec<Object>), (status = "4XX", body = Failure)))]
pub async fn outputs(State(app): Shared, Named(run): Named, Query(which): Query<Folder>) -> Result<Json<Vec<Entry>>> {
    if let Some((agent, folder)) = left_on_node(&app, &run, which)? {
        return Ok(Json(agent.list_folder(&folder).await.map_err(out_of_reach(&agent))?.entries().to_vec()));
    }
    let last = run.attempts.last().into_iter().flat_map(|attempt| attempt.parts(run.id));
    for (part, rank) in
        last.filter(|(_, rank)| rank.end.as_ref().is_some_and(|end| end.outputs_left)).collect::<Vec<_>>()
    {
        // The run's warning says that they are missing, if this fails too.
        if let Some(agent) = app.fleet.agent(&rank.claim.node)
            && agent.fetch_outputs(part).await.is_ok()
        {
            app.controller.change(crate::controller::Change::ResultsFetched(agent.node.clone(), part)).await?;
        }
    }
    let mut entries = Vec::new();
    if let Some(artifacts) = artifacts(&app, &run).await?.filter(|_| which.checkpoints != Some(true)) {
        entries = artifacts.list().await?;
    }
    let folder = collected(&app, &run, which);
    entries.extend_from_slice(blocking(move || Ok(Manifest::scan(&folder)?)).await?.entries());
    entries.retain(|entry| !entry.path.split('/').any(|name| name.starts_with(towline_files::ARRIVING)));
    Ok(Json(
        entries
            .into_iter()
            .map(|entry| (entry.path.clone(), entry))
            .collect::<BTreeMap<_, _>>()
            .into_values()
            .collect(),
    ))
}

/// Gives one file of a run's outputs.
#[utoipa::path(
    get, path = "/runs/{run}/output", params(RunPath, Scope, Folder, OutputPath),
    responses((status = OK, content_type = "application/octet-stream"), (status = "4XX", body = Failure))
)]
pub async fn output(
    State(app): Shared,
    Named(run): Named,
    Query(OutputPath { path }): Query<OutputPath>,
    Query(which): Query<Folder>,
) -> Result<impl IntoResponse> {
    let missing = || Error::NotFound(format!("{} has no output {}", run.label(), quoted(&path)));
    if let Some((agent, folder)) = left_on_node(&app, &run, which)? {
        let stream = agent.read_file(&folder, &path).await.map_err(out_of_reach(&agent))?.ok_or_else(missing)?;
        let bytes = ReaderStream::with_capacity(stream.socket()?, CHUNK).inspect_ok(move |_| _ = &stream);
        return Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(bytes)));
    }
    let folder = collected(&app, &run, which);
    // A job may have left a link to any file of the server.
    let inside = folder.canonicalize().ok().and_then(|folder| {
        folder.join(&path).canonicalize().ok().filter(|file| file.starts_with(folder) && file.is_file())
    });
    let body = if let Some(file) = inside {
        Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::open(file).await?, CHUNK))
    } else {
        Body::from_stream(artifacts(&app, &run).await?.ok_or_else(missing)?.read(&path).await?)
    };
    Ok(([(CONTENT_TYPE, "application/octet-stream")], body))
}

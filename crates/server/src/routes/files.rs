//! Routes that carry code and reports in.

use std::io::{self, BufRead, Read};

use axum::{
    Json,
    body::{Body, HttpBody},
    extract::{Path, Query, State},
    http::StatusCode,
};
use futures_util::TryStreamExt;
use tokio_util::io::StreamReader;
use towline_api::{Failure, OutputPath, Resumption, Upload};
use towline_core::{target::Settings, team::Role, value::name::check_below};
use towline_drivers::host::Host;
use towline_files::{ContentStore, MAX_MANIFEST, Manifest};

use super::Shared;
use crate::{
    App,
    auth::Caller,
    batches,
    error::{Error, Result, blocking},
};

fn refused(error: io::Error) -> Error {
    let is_callers =
        matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound);
    if is_callers { Error::Invalid(error.to_string()) } else { error.into() }
}

/// The snapshots as the caller sees them. A member can neither use nor find out about files that others have sent.
pub fn snapshots_of(app: &App, caller: &Caller) -> ContentStore {
    let all = &app.store.files.snapshots;
    if caller.is_admin { all.clone() } else { all.of_owner(&caller.name) }
}

/// Begins a snapshot of code or of an input from its manifest, and says which files the server lacks.
#[utoipa::path(post, path = "/snapshots", request_body = Vec<Object>, responses((status = OK, body = Upload), (status = "4XX", body = Failure)))]
pub async fn begin(State(app): Shared, caller: Caller, body: Body) -> Result<Json<Upload>> {
    let bytes = axum::body::to_bytes(body, MAX_MANIFEST)
        .await
        .map_err(|error| Error::Invalid(format!("the manifest cannot be read: {error}")))?;
    let begin = move || {
        let snapshots = snapshots_of(&app, &caller);
        let (_held, manifest) = (snapshots.hold()?, Manifest::parse(&bytes)?);
        if let Some(entry) = manifest.files().find(|entry| !entry.chunks.is_empty()) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("{} has chunks; give it one hash", entry.path),
            ));
        }
        // A stored snapshot may have lost files, and sending it again is to mend that.
        if let Some(id) = Some(Manifest::id(&bytes)).filter(|id| snapshots.has(id))
            && manifest.parts().all(|part| snapshots.has_part(&part))
        {
            return Ok(Json(Upload { id, missing: Vec::new(), received: 0 }));
        }
        let missing = snapshots.missing(&manifest)?;
        let id = snapshots.begin(&bytes, &missing)?;
        if missing.is_empty() {
            snapshots.finish(&id, &manifest)?;
        }
        let received = missing.first().map_or(0, |part| snapshots.received(part));
        Ok(Json(Upload { id, missing: missing.iter().map(|part| part.place).collect(), received }))
    };
    blocking(move || begin().map_err(refused)).await
}

/// Finishes a snapshot. The body is the list of missing files as one line of JSON, and then their bytes.
#[utoipa::path(
    put, path = "/snapshots/{id}", params(("id" = String, Path), Resumption), request_body(content_type = "application/octet-stream"),
    responses((status = NO_CONTENT), (status = "4XX", body = Failure))
)]
pub async fn finish(
    State(app): Shared,
    caller: Caller,
    Path(id): Path<String>,
    Query(Resumption { mut skipped }): Query<Resumption>,
    body: Body,
) -> Result<StatusCode> {
    let mut body = batches::reader(body);
    let mut finish = move || {
        let (snapshots, mut line) = (snapshots_of(&app, &caller), Vec::new());
        (&mut body).take(MAX_MANIFEST as u64).read_until(b'\n', &mut line)?;
        let (manifest, sent): (_, Vec<usize>) = (snapshots.manifest(&id)?, serde_json::from_slice(&line)?);
        let (sent, mut body) = (manifest.pick(&sent)?, snapshots.arriving(&id, &mut body)?);
        // Each file stays once it has come, so an upload that breaks goes on from there.
        sent.iter().try_for_each(|part| snapshots.take_rest(part, skipped.take().unwrap_or(0), &mut body))?;
        let _held = snapshots.hold()?;
        if let Some(part) = snapshots.missing(&manifest)?.first() {
            let why = format!("{} is missing, and is not among the files sent", part.entry.path);
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        snapshots.finish(&id, &manifest)?;
        // A reply before the body's last chunk would break the sender's pipe.
        body.read(&mut [0]).map(drop)
    };
    blocking(move || finish().map_err(refused)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub fn out_of_reach(host: &Host) -> impl Fn(io::Error) -> Error {
    |error| Error::Conflict(format!("the files on {} cannot be reached: {error}", host.node))
}

/// Writes a file below the target's `output_path`, such as a scenario's report.
#[utoipa::path(
    put, path = "/targets/{target}/results", params(("target" = String, Path), OutputPath), request_body(content_type = "application/octet-stream"),
    responses((status = NO_CONTENT), (status = "4XX", body = Failure))
)]
pub async fn put_result(
    State(app): Shared,
    caller: Caller,
    Path(target): Path<String>,
    Query(OutputPath { path }): Query<OutputPath>,
    body: Body,
) -> Result<StatusCode> {
    check_below(&path)?;
    let target = super::find_target(&app, &caller, &target)?.settings;
    check_writer(&caller, &target)?;
    let size = body.size_hint().exact().ok_or_else(|| Error::Invalid("the request needs a Content-Length".into()))?;
    write_result(&app, &target, &path, size, StreamReader::new(body.into_data_stream().map_err(io::Error::other)))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Writing there gives no more than a job would, so it takes what that takes.
pub fn check_writer(caller: &Caller, target: &Settings) -> Result<()> {
    let is_member =
        || caller.roles.keys().any(|project| target.is_open_to(project) && caller.is(Role::Member, project));
    let refusal = || Error::Forbidden(format!("`{}` may not write to `{}` without a job", caller.name, target.name));
    (caller.is_admin || target.approval.is_none() && is_member()).then_some(()).ok_or_else(refusal)
}

/// The target's `output_path`, as a whole path.
pub fn results_root(app: &App, target: &Settings) -> Option<String> {
    let cluster = app.fleet.driver_of(target).filter(|_| target.is_cluster());
    cluster.map_or_else(|| target.output_path.clone(), |cluster| cluster.settings().common.output_path)
}

pub async fn write_result(
    app: &App,
    target: &Settings,
    path: &str,
    size: u64,
    bytes: impl tokio::io::AsyncRead + Send + Unpin,
) -> Result<()> {
    let lacking = || Error::Invalid(format!("`{}` has no `output_path`", target.name));
    let driver = app.fleet.driver_of(target).ok_or_else(lacking)?;
    let (host, root) = driver.host().zip(results_root(app, target)).ok_or_else(lacking)?;
    host.write_file(format!("{root}/{path}"), size, bytes).await.map_err(out_of_reach(host))
}

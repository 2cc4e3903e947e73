//! Routes that list and give a run's outputs, its checkpoint and its leftovers.

use std::{collections::BTreeMap, fs::File, io, os::unix::fs::FileExt, path::PathBuf, sync::Arc};

use axum::{
    Json,
    body::Body,
    extract::{Query, State},
    http::header::CONTENT_TYPE,
    response::IntoResponse,
};
use futures_util::TryStreamExt;
use tokio_util::io::ReaderStream;
use towline_api::{Failure, Folder, OutputPath, Scope, Span};
use towline_core::{Run, attempt::record::TaskId, value::words::quoted};
use towline_drivers::host::Host;
use towline_files::{Entry, Kind, Manifest};
use towline_protocol::folder::NodeFolder;

use super::{
    Named, RunPath, Shared,
    checkpoints::{Opened, find_checkpoint, read_chunks},
    files::out_of_reach,
};
use crate::{
    App,
    error::{Error, Result, blocking},
};

const CHUNK: usize = 256 << 10;
/// A download keeps about this much of its file in the page cache, so that it evicts nothing else.
const CACHED: u64 = 16 << 20;

/// The folder and the way to it, if its outputs stay where it ran.
fn left_on_node(app: &App, run: &Run) -> Result<Option<(Arc<Host>, String)>> {
    let Some(attempt) = run.attempts.last() else { return Ok(None) };
    let (node, Some(folder)) = (&attempt.tasks[0].allocation.node, attempt.output_dir.clone()) else { return Ok(None) };
    let offline = || Error::Conflict(format!("{node} is offline; the files are in {folder} there"));
    Ok(Some((app.fleet.executor.host(node).ok_or_else(offline)?, folder)))
}

/// One task's leftovers.
struct Source {
    task: TaskId,
    /// Where they are in the listing: empty, or a path that ends in a slash.
    below: String,
    folder: PathBuf,
    /// None for those that have come to the server.
    node: Option<String>,
}

/// Those of the last attempt's first node come last, since theirs is the top folder.
fn leftovers(app: &App, run: &Run) -> Vec<Source> {
    let source =
        |(task, rank, own): (TaskId, &towline_core::attempt::record::Task, &towline_core::attempt::end::Leftovers)| {
            let attempt = if task.attempt as usize == run.attempts.len() {
                String::new()
            } else {
                format!("attempt-{}/", task.attempt)
            };
            let below = if task.rank == 0 { attempt } else { format!("{attempt}node-{}/", task.rank) };
            let home = Some(&rank.allocation.folder)
                .filter(|folder| !folder.is_empty())
                .map_or(app.store.files.local.clone(), |folder| NodeFolder(folder.into()));
            let folder =
                if own.travel { app.store.files.leftovers(task) } else { home.workdirs().join(task.to_string()) };
            Source { task, below, folder, node: (!own.travel).then(|| rank.allocation.node.clone()) }
        };
    let mut all: Vec<Source> = run.leftovers().map(source).collect();
    all.sort_by_key(|source| std::cmp::Reverse(source.below.len()));
    all
}

impl Source {
    fn host(&self, app: &App) -> Result<Option<Arc<Host>>> {
        let offline =
            |node| Error::Conflict(format!("{node} is offline; the files are in {} there", self.folder.display()));
        self.node.as_ref().map(|node| app.fleet.executor.host(node).ok_or_else(|| offline(node))).transpose()
    }
}

async fn list_leftovers(app: &App, run: &Run) -> Result<Vec<Entry>> {
    let mut all = BTreeMap::new();
    for source in leftovers(app, run) {
        let found = if let Some(host) = source.host(app)? {
            host.list_leftovers(source.task, run.summary.snapshot.clone()).await.map_err(out_of_reach(&host))?
        } else {
            blocking(move || Ok(Manifest::scan(&source.folder)?)).await?
        };
        let folders = source.below.match_indices('/').map(|(at, _)| Entry {
            path: source.below[..at].into(),
            kind: Kind::Folder,
            ..Entry::default()
        });
        let own = found
            .entries()
            .iter()
            .map(|entry| Entry { path: format!("{}{}", source.below, entry.path), ..entry.clone() });
        for entry in folders.filter(|_| !found.entries().is_empty()).chain(own) {
            all.entry(entry.path.clone()).or_insert(entry);
        }
    }
    Ok(all.into_values().collect())
}

/// Lists a run's outputs: objects with `path`, `kind` (`folder`, `link`, or none for a file), `size` and `link`.
#[utoipa::path(get, path = "/runs/{run}/outputs", params(RunPath, Scope, Folder), responses((status = OK, body = Vec<Object>), (status = "4XX", body = Failure)))]
pub async fn outputs(State(app): Shared, Named(run): Named, Query(which): Query<Folder>) -> Result<Json<Vec<Entry>>> {
    list_outputs(&app, &run, which).await.map(Json)
}

pub async fn list_outputs(app: &App, run: &Run, which: Folder) -> Result<Vec<Entry>> {
    if which.leftovers == Some(true) {
        return list_leftovers(app, run).await;
    }
    let last = run.attempts.last().into_iter().flat_map(|attempt| attempt.keyed_tasks(run.id));
    let left = last.filter_map(|(task, rank)| Some((task, rank, rank.end.as_ref().filter(|end| end.outputs_left)?)));
    for (task, rank, end) in left.collect::<Vec<_>>() {
        // The run's warning says that they are missing, if this fails too.
        if let Some(host) = app.fleet.executor.host(&rank.allocation.node)
            && host.fetch_late(task, end).await.is_ok()
        {
            app.controller.change(crate::controller::Change::ResultsFetched(host.node.clone(), task)).await?;
        }
    }
    if which.checkpoints == Some(true) {
        app.generations.close(run.id);
        return find_checkpoint(app, run).await?.choose(run, which.generation)?.list(run).await;
    } else if let Some((host, folder)) = left_on_node(app, run)? {
        return Ok(host.list_folder(run.id, &folder).await.map_err(out_of_reach(&host))?.entries().to_vec());
    }
    let objects = app.fleet.executor.outputs_in_bucket(run).await?.map(|(manifest, _)| manifest).unwrap_or_default();
    let mut entries: Vec<Entry> =
        objects.entries().iter().map(|entry| Entry { version: String::new(), ..entry.clone() }).collect();
    let folder = app.store.files.local.output(run.id.as_str());
    entries.extend_from_slice(blocking(move || Ok(Manifest::scan(&folder)?)).await?.entries());
    entries.retain(|entry| !entry.path.split('/').any(|name| name.starts_with(towline_files::ARRIVING)));
    Ok(entries.into_iter().map(|entry| (entry.path.clone(), entry)).collect::<BTreeMap<_, _>>().into_values().collect())
}

/// Gives one file of a run's outputs, or a part of one.
#[utoipa::path(
    get, path = "/runs/{run}/output", params(RunPath, Scope, Folder, OutputPath, Span),
    responses((status = OK, content_type = "application/octet-stream"), (status = "4XX", body = Failure))
)]
pub async fn output(
    State(app): Shared,
    Named(run): Named,
    Query(OutputPath { path }): Query<OutputPath>,
    Query(which): Query<Folder>,
    Query(span): Query<Span>,
) -> Result<impl IntoResponse> {
    Ok(([(CONTENT_TYPE, "application/octet-stream")], read_output(&app, &run, &path, which, span).await?))
}

pub async fn read_output(app: &App, run: &Run, path: &str, which: Folder, span: Span) -> Result<Body> {
    let start = span.offset.unwrap_or(0).min(i64::MAX as u64);
    let end = start.saturating_add(span.length.unwrap_or(u64::MAX));
    let missing = || Error::NotFound(format!("{} has no output {}", run.label(), quoted(path)));
    let (on_node, folder, path) = if which.leftovers == Some(true) {
        let source =
            leftovers(app, run).into_iter().find(|source| path.starts_with(&source.below)).ok_or_else(missing)?;
        let on_node = source.host(app)?.map(|host| (host, source.folder.to_string_lossy().into()));
        (on_node, source.folder, &path[source.below.len()..])
    } else if which.checkpoints == Some(true) {
        match &*app.generations.open(app, run, which.generation).await? {
            Opened::Folder(host, folder) => (Some((host.clone(), folder.clone())), PathBuf::new(), path),
            Opened::Chunks(vault, bucket, tree) => {
                return read_chunks(vault.clone(), bucket.clone(), tree, path, (start, end)).ok_or_else(missing);
            }
        }
    } else {
        (left_on_node(app, run)?, app.store.files.local.output(run.id.as_str()), path)
    };
    if let Some((host, folder)) = on_node {
        let stream = host
            .read_file(run.id, &folder, path, (start, end))
            .await
            .map_err(out_of_reach(&host))?
            .ok_or_else(missing)?;
        let bytes = ReaderStream::with_capacity(stream.socket()?, CHUNK).inspect_ok(move |_| _ = &stream);
        return Ok(Body::from_stream(bytes));
    }
    // A job may have left a link to any file of the server.
    let inside = folder.canonicalize().ok().and_then(|folder| {
        folder.join(path).canonicalize().ok().filter(|file| file.starts_with(folder) && file.is_file())
    });
    let body = if let Some(file) = inside {
        let file = File::open(file)?;
        let end = end.min(file.metadata()?.len());
        read_once(file, start.min(end), end)
    } else {
        Body::from_stream(app.fleet.executor.artifacts(run).await?.ok_or_else(missing)?.read(path, start..end).await?)
    };
    Ok(body)
}

fn read_once(file: File, start: u64, end: u64) -> Body {
    let next = move |file: File, at: u64| {
        let mut chunk = vec![0; (end - at).min(CHUNK as u64) as usize];
        let length = file.read_at(&mut chunk, at)?;
        let after = at + length as u64;
        if after / CACHED > at / CACHED && after - start >= CACHED {
            towline_system::evict(&file, start, after - start);
        }
        chunk.truncate(length);
        io::Result::Ok((length > 0).then_some((chunk, (file, after))))
    };
    Body::from_stream(futures_util::stream::try_unfold((file, start), move |(file, at)| async move {
        tokio::task::spawn_blocking(move || next(file, at)).await?
    }))
}

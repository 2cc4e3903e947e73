//! `outputs`, `files` and `gc`: what travels to and from the server.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use towline_api::{Folder, Home, Run, log::NOT_KEPT};
use towline_core::{Bytes, words::count};
use towline_files::{ARRIVING, Entry, Kind, Manifest, folder};

use super::{Exit, ps::list_all};
use crate::{
    connection::Connection,
    output::{self, plain},
    snapshot::listing,
};

const AT_ONCE: usize = 4;

pub async fn outputs(
    connection: &Connection,
    reference: &str,
    which: Folder,
    to: Option<PathBuf>,
    list: bool,
    json: bool,
) -> Exit {
    let top = connection.call(async |client| client.run(reference).await).await?;
    let runs = members(connection, top.clone(), PathBuf::new()).await?;
    let to = to.unwrap_or_else(|| format!("{}-{}", top.name, top.id).into());
    let mut all = Vec::new();
    for (run, below) in runs.iter().filter(|(run, _)| run.started_at.is_some()) {
        run.warnings.iter().for_each(|warning| output::warn(format!("{}: {}", run.name, plain(warning))));
        // The check refuses any path that would lead out of the folder.
        let manifest = Manifest::new(connection.call(async |client| client.outputs(&run.id, which).await).await?)?;

        if !list && !manifest.entries().is_empty() {
            download(connection, run, which, &manifest, &to.join(below)).await?;
        }
        all.extend(manifest.files().map(|entry| (below.join(&entry.path), entry.size)));
    }
    if !top.is_finished() && top.scheduler_job.is_none() && which.checkpoints.is_none() {
        output::warn(format!("{} is {}, and outputs are collected when an attempt ends", top.label(), top.state));
    }
    let total = format!("{} ({})", count(all.len(), "file"), Bytes(all.iter().map(|(_, size)| size).sum()).rounded());
    let files: Vec<_> = all.iter().map(|(path, size)| serde_json::json!({"path": path, "size": size})).collect();
    output::json_or(json, &files, || match all.as_slice() {
        [] if which.checkpoints.is_some() => {
            output::say(format!("{} has written nothing to $TOWLINE_CHECKPOINT_DIR, or it {NOT_KEPT}", top.label()))
        }
        [] if !top.warnings.is_empty() => output::say("no outputs came back"),
        [] if runs.iter().flat_map(|(run, _)| &run.lineage.outputs).any(|made| made.files > 0) => {
            output::say(format!("what {} made {NOT_KEPT}; `towline retention` shows the limits", top.label()))
        }
        [] => output::say(format!(
            "{} has no outputs; a job names them in `outputs`, or writes to $TOWLINE_OUTPUT_DIR",
            top.label()
        )),
        _ if list => output::table(
            &[],
            all.iter().map(|(path, size)| vec![Bytes(*size).rounded(), plain(&path.to_string_lossy())]).collect(),
        ),
        _ => output::say(format!("wrote {total} to {}", to.display())),
    });
    Ok(0)
}

/// The runs that do its work, each with its folder. A stage that is asked for by itself needs none.
async fn members(connection: &Connection, run: Run, below: PathBuf) -> anyhow::Result<Vec<(Run, PathBuf)>> {
    let own = |run: &Run| {
        run.stage
            .as_ref()
            .filter(|name| !name.contains(['/', '.']))
            .cloned()
            .unwrap_or_else(|| towline_core::name::slug(&run.name))
    };
    if run.counts.is_none() {
        let is_asked_for = below.as_os_str().is_empty() && run.parent.is_some() && run.stage.is_none();
        let below = if is_asked_for { own(&run).into() } else { below };
        return Ok(vec![(run, below)]);
    }
    let mut all = Vec::new();
    for member in
        list_all(connection, towline_api::Listing { all: Some(true), parent: Some(run.id), ..Default::default() })
            .await?
    {
        let below = below.join(own(&member));
        all.extend(Box::pin(members(connection, member, below)).await?);
    }
    Ok(all)
}

/// Into a folder of its own first, so that no file is left half-written and none is written through a link.
pub async fn download(
    connection: &Connection,
    run: &Run,
    which: Folder,
    manifest: &Manifest,
    to: &Path,
) -> anyhow::Result<()> {
    let staging = to.join(format!("{ARRIVING}{}", std::process::id()));
    fs::create_dir_all(&staging).with_context(|| format!("cannot write in {}", to.display()))?;
    let bar = output::transfer_bar("downloading", manifest.files().map(|entry| entry.size).sum());
    let fetch = async {
        manifest.entries().iter().try_for_each(|entry| folder::place(&staging.join(&entry.path), entry, |_| Ok(())))?;
        let files = manifest
            .files()
            .filter(|entry| entry.size > 0)
            .map(|entry| download_file(connection, run, which, entry, &staging, &bar));
        stream::iter(files).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        anyhow::Ok(folder::move_into(&staging, &to.canonicalize()?)?)
    };
    let result = fetch.await;
    bar.finish_and_clear();
    towline_files::remove(&staging)?;
    result
}

async fn download_file(
    connection: &Connection,
    run: &Run,
    which: Folder,
    entry: &Entry,
    folder: &Path,
    bar: &ProgressBar,
) -> anyhow::Result<()> {
    let mut file = fs::File::options().write(true).open(folder.join(&entry.path))?;
    let mut body = connection.call(async |client| client.output(&run.id, which, &entry.path).await).await?;
    while let Some(chunk) = body.chunk().await? {
        file.write_all(&chunk).with_context(|| format!("cannot write {}", entry.path))?;
        bar.inc(chunk.len() as u64);
    }
    ensure!(
        !run.is_finished() || file.metadata()?.len() == entry.size,
        "{} did not arrive whole; try again",
        entry.path
    );
    Ok(())
}

pub fn files(workdir: &Path, json: bool) -> Exit {
    let root = workdir.canonicalize().with_context(|| format!("the workdir {} cannot be used", workdir.display()))?;
    let entries = listing::list(&root, Home::open()?.path())?;
    let mut paths: Vec<&str> =
        entries.iter().filter(|(entry, _)| entry.kind != Kind::Folder).map(|(entry, _)| entry.path.as_str()).collect();
    paths.sort_unstable();
    output::json_or(json, &paths, || paths.iter().map(|path| plain(path)).for_each(output::print));
    listing::check_size(&root, &entries)?;
    output::say(format!(
        "{}, {}",
        count(paths.len(), "file"),
        Bytes(entries.iter().map(|(entry, _)| entry.size).sum()).rounded()
    ));
    Ok(0)
}

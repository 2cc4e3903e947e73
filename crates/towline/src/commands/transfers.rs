//! `outputs`, `checkpoints` and `files`: what travels to and from the server.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use towline_api::{Checkpoint, Folder, Home, Run};
use towline_core::{Bytes, job::LOCAL_TARGET, value::words::count};
use towline_files::{Entry, Kind, Manifest};

use super::{Exit, download::download, ps::list_all};
use crate::{
    connection::Connection,
    output::{self, plain},
    snapshot::listing,
};

/// What of a run is asked for.
#[derive(Default)]
pub struct Wanted {
    pub which: Folder,
    /// None for all. Each is a path in the whole listing, or in each member's.
    pub paths: Vec<PathBuf>,
}

/// What a wanted path may be in the listing of the member with this folder.
fn readings(member: &Path, wanted: &Path) -> Vec<String> {
    let wanted: PathBuf = wanted.components().filter(|part| *part != std::path::Component::CurDir).collect();
    let inside = if member.starts_with(&wanted) { Ok(Path::new("")) } else { wanted.strip_prefix(member) };
    inside.into_iter().chain([&*wanted]).map(|path| path.to_string_lossy().into()).collect()
}

/// What has come of one run.
struct Fetched {
    /// With their sizes.
    files: Vec<(PathBuf, u64)>,
    /// The wanted paths that it has.
    found: Vec<PathBuf>,
    is_whole: bool,
}

pub async fn checkpoints(connection: &Connection, reference: &str, json: bool) -> Exit {
    let all = connection.call(async |client| client.checkpoints(reference).await).await?;
    let row = |own: &Checkpoint| {
        let note = if own.passed_over {
            "passed over: an attempt failed at once on it"
        } else if own.current {
            "current"
        } else {
            ""
        };
        let size = output::files(own.files, own.bytes);
        output::cells(&[&own.generation, &output::moment(own.saved_at), &own.attempt, &size, &note])
    };
    if all.is_empty() && !json {
        output::say(format!("{reference} has no checkpoint; a job saves to $TOWLINE_CHECKPOINT_DIR"));
    } else {
        output::json_or_table(json, &all, &["GENERATION", "SAVED", "ATTEMPT", "SIZE", ""], row);
    }
    Ok(0)
}

/// With `leftovers`, those come beside the outputs.
pub async fn outputs(
    connection: &Connection,
    reference: &str,
    wanted: Wanted,
    to: Option<PathBuf>,
    list: bool,
    json: bool,
) -> Exit {
    let top = connection.run_that_works(reference).await?;
    let runs = members(connection, top.clone(), PathBuf::new()).await?;
    let to = to.unwrap_or_else(|| format!("{}-{}", top.name, top.id).into());
    let (mut all, mut is_whole, which, mut unmatched) = (Vec::new(), true, wanted.which, wanted.paths.clone());
    for (run, below) in runs.iter().filter(|(run, _)| run.started_at.is_some() || run.scenario) {
        match fetch(connection, run, &wanted, below, (!list).then(|| to.join(below)).as_deref()).await {
            Ok(Fetched { files, found, is_whole: has_all }) => {
                unmatched.retain(|path| !found.contains(path));
                all.extend(files.into_iter().map(|(path, size)| (below.join(path), size)));
                is_whole &= has_all;
            }
            // One member's trouble does not keep the others' outputs back.
            Err(error) if runs.len() > 1 => is_whole = (false, output::error(&error.context(run.label()))).0,
            Err(error) => return Err(error),
        }
    }
    if let Some(path) = unmatched.first().filter(|_| is_whole && unmatched == wanted.paths) {
        anyhow::bail!(
            "{} has no file at {}; `towline outputs {}{} --list` shows what it has",
            top.label(),
            path.display(),
            top.id,
            if which.checkpoints.is_some() { " --checkpoints" } else { "" }
        );
    }
    for path in &unmatched {
        is_whole = (false, output::warn(format!("there is no file at {}", path.display()))).0;
    }
    // A test's folder on its target has the scenario's files about it too.
    let mut seen = std::collections::HashSet::new();
    all.retain(|(path, _)| !top.scenario || seen.insert(path.clone()));
    if !top.is_finished() && top.scheduler_job.is_none() && which.checkpoints.is_none() {
        output::warn(format!("{} is {}, and outputs are collected when an attempt ends", top.label(), top.state));
        is_whole &= list;
    }
    let total = format!("{} ({})", count(all.len(), "file"), Bytes(all.iter().map(|(_, size)| size).sum()).rounded());
    let files: Vec<_> = all.iter().map(|(path, size)| serde_json::json!({"path": path, "size": size})).collect();
    output::json_or(json, &files, || match all.as_slice() {
        [] if !wanted.paths.is_empty() && is_whole => output::say("there are only empty folders or links there"),
        [] if which.checkpoints.is_some() => output::say(format!(
            "{} has written nothing to $TOWLINE_CHECKPOINT_DIR, or it is no longer kept",
            top.label()
        )),
        [] if top.kind.keeps_files() => {
            output::say(format!("{} has no outputs; `--checkpoints` fetches the files that it keeps", top.label()))
        }
        [] if !is_whole || !top.warnings.is_empty() => output::say("no outputs came back"),
        [] => output::say(format!(
            "{} has no outputs; a job names them in `outputs`, or writes to $TOWLINE_OUTPUT_DIR{}",
            top.label(),
            if top.target == LOCAL_TARGET && connection.remote.is_none() {
                ". Its other files are in its workdir"
            } else {
                ""
            }
        )),
        _ if list => output::table(
            &[],
            all.iter().map(|(path, size)| vec![Bytes(*size).rounded(), plain(&path.to_string_lossy())]).collect(),
        ),
        _ => output::say(format!("wrote {total} to {}", to.display())),
    });
    output::leftovers(&top)
        .filter(|_| which.leftovers.is_none() && which.checkpoints.is_none())
        .into_iter()
        .for_each(output::say);
    ensure!(is_whole, "not all outputs of {} have come; the lines above say why", top.label());
    Ok(0)
}

/// Without a folder it only lists them.
async fn fetch(
    connection: &Connection,
    run: &Run,
    Wanted { which, paths }: &Wanted,
    member: &Path,
    to: Option<&Path>,
) -> anyhow::Result<Fetched> {
    let mut which = *which;
    if which.checkpoints.is_some() && which.generation.is_none() && !run.is_finished() {
        // All files are to be of one generation, though the job goes on saving.
        let all = connection.call(async |client| client.checkpoints(&run.id).await).await.unwrap_or_default();
        which.generation = all.iter().find(|own| own.current).map(|own| own.generation);
    }
    let mut found = Vec::new();
    let mut take = async |which: Folder, taken: &Manifest| {
        // The check refuses any path that would lead out of the folder.
        let manifest = Manifest::new(connection.call(async |client| client.outputs(&run.id, which).await).await?)?;
        let has = |own: &String| manifest.get(own).is_some() || manifest.resolve(own).is_some();
        found.extend(paths.iter().filter(|path| readings(member, path).iter().any(has)).cloned());
        let own: Vec<String> = paths.iter().flat_map(|path| readings(member, path)).collect();
        let manifest = if paths.is_empty() { manifest } else { manifest.part(&own)? };
        let clashes = |entry: &Entry| {
            taken.get(&entry.path).is_some_and(|other| (other.kind, entry.kind) != (Kind::Folder, Kind::Folder))
        };
        let below = PathBuf::from(if manifest.entries().iter().any(clashes) { "workdir" } else { "" });
        if let Some(to) = to.filter(|_| !manifest.entries().is_empty()) {
            download(connection, run, which, &manifest, &to.join(&below)).await?;
        }
        anyhow::Ok((manifest.files().map(|entry| (below.join(&entry.path), entry.size)).collect::<Vec<_>>(), manifest))
    };
    let (mut files, outputs) = take(Folder { leftovers: None, ..which }, &Manifest::default()).await?;
    // The listing has made the server try again for what had not arrived.
    let run =
        if run.outputs_incomplete { &connection.call(async |client| client.run(&run.id).await).await? } else { run };
    run.warnings.iter().for_each(|warning| output::warn(format!("{}: {}", run.name, plain(warning))));
    if which.checkpoints.is_some() {
        return Ok(Fetched { files, found, is_whole: true });
    }
    let is_gone = files.is_empty()
        && paths.is_empty()
        && !run.outputs_incomplete
        && run.lineage.outputs.iter().any(|made| made.files > 0);
    if is_gone {
        output::warn(format!("what {} made is no longer kept; `towline retention` shows the limits", run.label()));
    }
    let mut is_whole = !run.outputs_incomplete && !is_gone;
    if run.leftovers.is_some() && which.leftovers.is_some() {
        let left = take(which, &outputs).await?.0;
        if left.is_empty() && paths.is_empty() {
            output::warn(format!("what {} left in its workdir is no longer kept", run.label()));
            is_whole = false;
        }
        files.extend(left);
    }
    Ok(Fetched { files, found, is_whole })
}

/// The runs that do its work, each with its folder. A stage that is asked for by itself needs none.
async fn members(connection: &Connection, run: Run, below: PathBuf) -> anyhow::Result<Vec<(Run, PathBuf)>> {
    let own = |run: &Run| {
        run.stage
            .as_ref()
            .filter(|name| towline_core::value::name::check_below(name).is_ok())
            .cloned()
            .unwrap_or_else(|| towline_core::value::name::slug(&run.name))
    };
    if run.counts.is_none() {
        let is_asked_for = below.as_os_str().is_empty() && run.parent.is_some() && run.stage.is_none();
        let below = if is_asked_for { own(&run).into() } else { below };
        return Ok(vec![(run, below)]);
    }
    let mut all = Vec::from_iter(run.scenario.then(|| (Run { leftovers: None, ..run.clone() }, below.clone())));
    for member in
        list_all(connection, towline_api::Listing { all: Some(true), parent: Some(run.id), ..Default::default() })
            .await?
    {
        let below = below.join(own(&member));
        all.extend(Box::pin(members(connection, member, below)).await?);
    }
    Ok(all)
}

pub fn files(workdir: &Path, json: bool) -> Exit {
    let root = workdir.canonicalize().with_context(|| format!("the workdir {} cannot be used", workdir.display()))?;
    let entries = listing::list(&root, &listing::Rules::default(), Home::open()?.path())?;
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

//! Handing a job to the server: its code, and the question before anything is rented.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::bail;
use futures_util::future::OptionFuture;
use towline_api::{ClientError, ErrorCode, StageCode, Submit, Submitted};
use towline_core::{
    Job,
    job::{LOCAL_TARGET, inputs::Source},
};

use super::{interrupts::Interrupts, offers};
use crate::{
    connection::Connection,
    git, output,
    prepare::Prepared,
    snapshot::{Snapshot, freezing::Scope},
};

/// The server collects snapshots that no run has and that were last used an hour ago.
const RENEW_EVERY: Duration = Duration::from_mins(10);

pub struct Handing {
    pub request: Submit,
    /// The job's, or each different one of a workflow's stages.
    pub snapshots: Vec<Snapshot>,
    /// Those of its inputs that are paths of this machine, by path.
    inputs: BTreeMap<String, Snapshot>,
}

impl Handing {
    pub async fn new(prepared: Prepared, connection: &Connection, apply: bool) -> anyhow::Result<Self> {
        let request = Submit { apply, ..Submit::of(&prepared.job, fastrand::u64(..))? };
        let mut handing = Self { request, snapshots: Vec::new(), inputs: BTreeMap::new() };
        if prepared.job.stages.is_empty() {
            let StageCode { git, snapshot, ignored, inputs } =
                handing.code(&prepared.job, &prepared, connection).await?;
            handing.request = Submit { git, snapshot, ignored, inputs, ..handing.request };
        }
        for (name, stage) in &prepared.job.stages {
            let code = handing.code(stage, &prepared, connection).await?;
            handing.request.stages.insert(name.clone(), code);
        }
        let Prepared { job, mut environment, .. } = prepared;
        environment.retain(|name, _| connection.remote.is_none() || job.takes_from_caller(name));
        handing.request.environment = environment;
        Ok(handing)
    }

    async fn code(&mut self, job: &Job, prepared: &Prepared, connection: &Connection) -> anyhow::Result<StageCode> {
        let git = match &job.git {
            Some(repository) => git::resolve(repository).await,
            None => job.workdir.as_deref().and_then(|workdir| git::state(Path::new(workdir))),
        };
        let snapshot = snapshot(job, prepared, connection, self.request.apply)?;
        let ignored = snapshot.as_ref().map(|snapshot| snapshot.ignored.clone()).unwrap_or_default();
        let id = snapshot.as_ref().map(|snapshot| snapshot.id.clone());
        self.snapshots.extend(snapshot.filter(|own| self.snapshots.iter().all(|other| other.id != own.id)));
        let mut inputs = BTreeMap::new();
        for (name, source) in job.sources() {
            let Source::Path(path) = source else { continue };
            if !self.inputs.contains_key(&path) {
                self.inputs.insert(path.clone(), Snapshot::of_input(path.as_ref(), &connection.home)?);
            }
            inputs.insert(name.clone(), self.inputs[&path].id.clone());
        }
        Ok(StageCode { git, snapshot: id, ignored, inputs })
    }

    /// For a caller that `follows` the run, signals are caught from before the submission, so that none leaves a job
    /// behind that nobody was told of.
    pub async fn send(
        self,
        connection: &Connection,
        yes: bool,
        follows: bool,
    ) -> anyhow::Result<(Option<Interrupts>, Submitted)> {
        let Self { request, snapshots, inputs } = self;
        let snapshots: Vec<_> = snapshots.iter().chain(inputs.values()).collect();
        // A large input, or the question of the price, may take hours.
        let renewing = async {
            loop {
                tokio::time::sleep(RENEW_EVERY).await;
                for snapshot in &snapshots {
                    snapshot.renew(connection).await;
                }
            }
        };
        tokio::select! {
            submitted = submit(request, &snapshots, connection, yes, follows) => submitted,
            never = renewing => never,
        }
    }
}

async fn submit(
    mut request: Submit,
    snapshots: &[&Snapshot],
    connection: &Connection,
    yes: bool,
    follows: bool,
) -> anyhow::Result<(Option<Interrupts>, Submitted)> {
    for snapshot in snapshots {
        // A job that would be refused is told so before its code is uploaded.
        let check = async || {
            connection
                .call(async |client| client.plan(&request).await)
                .await?
                .refusal
                .map_or(Ok(()), |why| Err(output::refusal(ErrorCode::Invalid, why)))
        };
        snapshot.upload(connection, check).await?;
    }
    loop {
        let interrupts = follows.then(Interrupts::catch).transpose()?;
        match connection.call(async |client| client.submit(&request).await).await {
            Err(error) if request.agreed_price.is_none() && is_unconfirmed(&error) => {
                let asking = async {
                    let quote =
                        connection.call(async |client| client.plan(&request).await).await?.quote.unwrap_or_default();
                    tokio::task::spawn_blocking(move || offers::confirm(&quote, yes)).await?
                };
                let agreed = tokio::select! {
                    agreed = asking => agreed?,
                    Some(()) = OptionFuture::from(interrupts.map(Interrupts::first)) => bail!("nothing was rented"),
                };
                request.agreed_price = Some(agreed);
            }
            result => {
                return Ok((interrupts, result.inspect(|submitted| submitted.notices.iter().for_each(output::warn))?));
            }
        }
    }
}

fn is_unconfirmed(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ClientError::Refused(failure)) if failure.error == ErrorCode::Unconfirmed)
}

/// Of the workdir and the job's `files`; or, for a job that stays on this machine, of the code that is to be frozen.
fn snapshot(job: &Job, prepared: &Prepared, connection: &Connection, apply: bool) -> anyhow::Result<Option<Snapshot>> {
    let carries = job.carried_files().next().is_some();
    let travels = carries || connection.remote.is_some() || job.target.iter().any(|target| target != LOCAL_TARGET);
    let mut workdir = job.workdir.as_deref().map(Path::new);
    let is_home = |workdir: &Path| {
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        home.is_some_and(|home| home.starts_with(workdir)) || workdir.parent().is_none()
    };
    let mut rules = prepared.rules.clone();
    // An input that lies in the workdir travels once, as an input.
    let inputs =
        job.sources().filter_map(|(_, source)| if let Source::Path(path) = source { Some(path) } else { None });
    rules.without.extend(inputs.filter(|path| travels && Some(path) != job.workdir.as_ref()).map(Into::into));
    // Otherwise a change of `replicas` would be a change of the code, and replace them all.
    rules
        .without
        .extend(prepared.file.as_ref().filter(|_| job.kind.is_service()).and_then(|file| file.canonicalize().ok()));
    if !travels {
        let freeze = |workdir: &Path| {
            // Files that a run has written must not make `apply` take the code for new.
            let scope = Scope { has_loose: !apply && !job.kind.is_service(), is_top_only: is_home(workdir) };
            Snapshot::freeze(workdir, &rules, scope, &connection.home)
        };
        return workdir.filter(|_| job.freezes_code()).map(freeze).transpose();
    } else if let Some(workdir) = workdir.take_if(|workdir| !prepared.named_workdir && is_home(workdir)) {
        output::warn(format!(
            "{} is not shipped unless `--workdir` names it, so the job starts in an empty folder",
            workdir.display()
        ));
    }
    (workdir.is_some() || carries).then(|| Snapshot::take(workdir, job, &rules, &connection.home)).transpose()
}

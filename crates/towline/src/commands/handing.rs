//! Handing a job to the server: its code, and the question before anything is rented.

use std::path::Path;

use anyhow::bail;
use futures_util::future::OptionFuture;
use towline_api::{ClientError, Submit, Submitted, UNCONFIRMED};
use towline_core::{RunId, job::LOCAL_TARGET};

use super::{interrupts::Interrupts, offers};
use crate::{connection::Connection, git, job_flags::Prepared, output, snapshot::Snapshot};

pub struct Handing {
    pub request: Submit,
    pub snapshot: Option<Snapshot>,
}

impl Handing {
    pub async fn new(prepared: Prepared, connection: &Connection) -> anyhow::Result<Self> {
        let snapshot = snapshot(&prepared, connection)?;
        let Prepared { job, mut environment, .. } = prepared;
        environment.retain(|name, _| connection.remote.is_none() || job.env.get(name) == Some(&None));
        let git = match &job.git {
            Some(repository) => git::resolve(repository).await,
            None => job.workdir.as_deref().and_then(|workdir| git::state(Path::new(workdir))),
        };
        let request = Submit {
            agreed_price: None,
            apply: false,
            id: Some(RunId::from_random(fastrand::u64(..)).to_string()),
            job: serde_json::value::to_raw_value(&job)?,
            environment,
            git,
            snapshot: snapshot.as_ref().map(|snapshot| snapshot.id.clone()),
        };
        Ok(Self { request, snapshot })
    }

    /// For a caller that `follows` the run, signals are caught from before the submission, so that none leaves a job
    /// behind that nobody was told of.
    pub async fn send(
        self,
        connection: &Connection,
        yes: bool,
        follows: bool,
    ) -> anyhow::Result<(Option<Interrupts>, Submitted)> {
        let Self { mut request, snapshot } = self;
        if let Some(snapshot) = &snapshot {
            // A job that would be refused is told so before its code is uploaded.
            let check = async || {
                connection
                    .call(async |client| client.plan(&request).await)
                    .await?
                    .refusal
                    .map_or(Ok(()), |why| bail!(why))
            };
            snapshot.upload(connection, check).await?;
        }
        loop {
            let interrupts = follows.then(Interrupts::catch).transpose()?;
            match connection.call(async |client| client.submit(&request).await).await {
                Err(error) if request.agreed_price.is_none() && is_unconfirmed(&error) => {
                    let asking = async {
                        let quote = connection
                            .call(async |client| client.plan(&request).await)
                            .await?
                            .quote
                            .unwrap_or_default();
                        tokio::task::spawn_blocking(move || offers::confirm(&quote, yes)).await?
                    };
                    let agreed = tokio::select! {
                        agreed = asking => agreed?,
                        Some(()) = OptionFuture::from(interrupts.map(Interrupts::first)) => bail!("nothing was rented"),
                    };
                    request.agreed_price = Some(agreed);
                }
                result => {
                    return Ok((
                        interrupts,
                        result.inspect(|submitted| submitted.notices.iter().for_each(output::warn))?,
                    ));
                }
            }
        }
    }
}

fn is_unconfirmed(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ClientError::Refused(failure)) if failure.error == UNCONFIRMED)
}

/// Of the workdir, if the job may run where that is not.
fn snapshot(prepared: &Prepared, connection: &Connection) -> anyhow::Result<Option<Snapshot>> {
    let travels = connection.remote.is_some() || prepared.job.target.iter().any(|target| target != LOCAL_TARGET);
    let Some(workdir) = prepared.job.workdir.as_deref().map(Path::new).filter(|_| travels) else { return Ok(None) };
    let is_home =
        std::env::home_dir().and_then(|home| home.canonicalize().ok()).is_some_and(|home| home.starts_with(workdir));
    if !prepared.named_workdir && (is_home || workdir.parent().is_none()) {
        output::warn(format!(
            "{} is not shipped unless `--workdir` names it, so the job starts in an empty folder",
            workdir.display()
        ));
        return Ok(None);
    }
    // Otherwise a change of `replicas` would be a change of the code, and replace them all.
    let own_file =
        prepared.file.as_ref().filter(|_| prepared.job.kind.is_service()).and_then(|file| file.canonicalize().ok());
    Snapshot::take(workdir, own_file.as_deref(), &connection.home).map(Some)
}

//! What the cluster state says of services, for their endpoints.

use serde::{Deserialize, Serialize};

use crate::{
    Period, Run, RunId, State,
    attempt::record::TaskId,
    cluster_state::ClusterState,
    job::{
        Kind,
        service::{Protocol, Service},
    },
    run::serving::Serving,
};

/// After this many failures in a row, requests are no longer held for the next try.
const HOPELESS: u32 = 3;

/// What an endpoint needs to know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Served {
    pub id: RunId,
    pub name: String,
    pub project: String,
    pub port: u16,
    /// With the replicas that hold now.
    pub service: Service,
    pub is_notebook: bool,
    /// The project's address for models leads to it too.
    pub is_model: bool,
    pub submitter: Option<String>,
    pub submitted_at: crate::Time,
    pub wanted: u32,
    /// Why a request is not to wait for a replica.
    pub refusal: Option<String>,
    pub replicas: Vec<ServedReplica>,
}

/// Who may call an endpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access<'a> {
    Anyone,
    /// With a token.
    Members,
    /// Members, through `port-forward`, since plain TCP has no place for a token.
    Forwarded,
    /// And admins.
    Submitter(Option<&'a str>),
}

impl Served {
    /// A personal daemon's endpoints are on loopback, and it has no users to take a right from.
    pub fn access(&self, is_team: bool) -> Access<'_> {
        match self.service.protocol() {
            _ if self.is_notebook && is_team => Access::Submitter(self.submitter.as_deref()),
            _ if self.is_notebook || self.service.is_open() => Access::Anyone,
            Protocol::Http => Access::Members,
            Protocol::Tcp if is_team => Access::Forwarded,
            Protocol::Tcp => Access::Anyone,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServedReplica {
    pub task: TaskId,
    pub node: String,
    pub health_check: Option<String>,
    pub check_every: Period,
    /// Some gateway has found it healthy.
    #[serde(default)]
    pub is_ready: bool,
    pub is_retired: bool,
}

impl Run {
    pub fn is_model(&self) -> bool {
        self.summary.kind == Kind::Inference && matches!(self.endpoint, Some((Protocol::Http, _)))
    }
}

impl ClusterState {
    /// The replicas whose submissions `Rollouts::restore_proven` wants.
    pub fn proven_replicas(&self) -> Vec<(RunId, RunId)> {
        self.unfinished().filter_map(|run| Some((run.id, run.serving.as_ref()?.proven?.1))).collect()
    }

    /// The services and notebooks that have not ended.
    pub fn with_endpoints(&self) -> impl Iterator<Item = &Run> {
        self.services.keys().map(|id| &*self.runs[id]).filter(|run| run.outcome.is_none())
    }

    pub(crate) fn serving(&self, id: RunId) -> &Serving {
        self.runs[&id].serving.as_deref().expect("it is a service")
    }

    /// A service's unfinished replicas, oldest first.
    pub(crate) fn replicas(&self, service: RunId) -> Vec<&Run> {
        let mut replicas: Vec<&Run> = self.services[&service].iter().map(|id| &*self.runs[id]).collect();
        replicas.sort_by_key(|run| run.sequence);
        replicas
    }

    /// Whether any of these runs is one that [`Self::endpoints`] tells of.
    pub fn touches_endpoints(runs: &[Run]) -> bool {
        runs.iter().any(|run| run.summary.kind.has_endpoint())
    }

    /// In the order of their ids.
    pub fn endpoints(&self) -> Vec<Served> {
        let replica = |run: &Run| {
            let (task, rank) =
                run.live_attempt().filter(|_| run.state() == State::Running)?.keyed_tasks(run.id).next()?;
            let service = &self.entries[&run.id].submission.job.service;
            let (health_check, check_every) = (service.health_check.clone(), service.check_every());
            let node = rank.allocation.node.clone();
            let (is_ready, is_retired) = (run.is_ready(), run.is_retired());
            Some(ServedReplica { task, node, health_check, check_every, is_ready, is_retired })
        };
        let served = |id: &RunId| {
            let (run, job) = (&*self.runs[id], &self.entries[id].submission.job);
            let serving = run.serving.as_deref();
            let refusal = serving.and_then(|serving| match &serving.last_failure {
                _ if serving.ending.is_some() => Some("it is stopping".into()),
                _ if serving.replicas.bounds().1 == 0 => {
                    Some("it is scaled to zero; `towline scale` changes that".into())
                }
                Some((_, last)) if serving.failures >= HOPELESS => {
                    Some(format!("its replicas keep failing; the last one {}", last.message))
                }
                _ => None,
            });
            let replicas = serving.map(|serving| serving.replicas).unwrap_or_default();
            Some(Served {
                id: *id,
                name: run.name.clone(),
                project: run.project.clone(),
                port: run.endpoint?.1,
                service: Service { replicas, ..job.service.clone() },
                is_notebook: job.kind == Kind::Notebook,
                // One that stops would keep a model's name from its successor.
                is_model: run.is_model() && serving.is_none_or(|serving| serving.ending.is_none()),
                submitted_at: run.submitted_at,
                submitter: run.summary.user.clone(),
                wanted: serving.map_or(1, |serving| serving.wanted),
                refusal,
                replicas: self.replicas(*id).into_iter().chain([run]).filter_map(replica).collect(),
            })
        };
        self.services.keys().filter_map(served).collect()
    }
}

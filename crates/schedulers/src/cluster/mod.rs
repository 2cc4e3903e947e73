//! Clusters: back ends with a queue and a scheduler of their own. One connection stands for all their machines.

pub(crate) mod answer;
pub(crate) mod archive;
pub(crate) mod desk;
pub(crate) mod inventory;
pub(crate) mod log;
pub(crate) mod spec;

use std::{io, sync::Arc};

use futures_util::future::BoxFuture;
pub use inventory::{Inventory, Machine, Queue};
use towline_core::{
    BadValue, Job, RunId, Submission,
    board::Launch,
    name::member_name,
    node::Claim,
    pool::LabelChanges,
    quota::Quota,
    run::Part,
    target::{Settings, TargetType},
};
use towline_protocol::service::Service;
use towline_store::Artifacts;

use crate::agents::{Agent, Stream};

/// The last inventory, and why there is no newer one.
pub type Seen = (Option<Arc<Inventory>>, Option<String>);

/// One kind of cluster. All but `converse` must do without a connection.
pub(crate) trait Cluster: Sync {
    fn converse<'a>(&self, agent: &'a Arc<Agent>) -> BoxFuture<'a, io::Result<()>>;
    fn inventory<'a>(&self, agent: &'a Agent) -> BoxFuture<'a, Seen>;
    fn settle<'a>(&self, agent: &'a Agent, job: &'a mut Job) -> BoxFuture<'a, Result<Vec<String>, BadValue>>;
    fn script<'a>(&self, agent: &'a Agent, submission: &'a Arc<Submission>) -> BoxFuture<'a, Result<String, BadValue>>;
    fn refusal<'a>(&self, _agent: &'a Agent, _submission: &'a Arc<Submission>) -> BoxFuture<'a, Option<String>> {
        Box::pin(std::future::ready(None))
    }
    fn enter<'a>(&self, agent: &'a Agent, key: String, service: Service) -> BoxFuture<'a, io::Result<Stream>>;

    /// Writes into the settings what must not change with the server's surroundings.
    fn pin(&self, _target: &mut Settings, _replaced: Option<&Settings>) -> Result<(), BadValue> {
        Ok(())
    }

    /// None where a runner leads to the part.
    fn way_to(&self, _agent: &Agent, _part: Part) -> Option<io::Result<Arc<dyn crate::way::Way>>> {
        None
    }

    /// None where Towline cannot change its nodes.
    fn label<'a>(
        &self,
        _agent: &'a Agent,
        _node: &'a str,
        _changes: &'a LabelChanges,
    ) -> Option<BoxFuture<'a, Result<(), BadValue>>> {
        None
    }

    /// Has the cluster keep the project to its quota too, where it can.
    fn set_quota<'a>(
        &self,
        _agent: &'a Agent,
        _project: &'a str,
        _quota: Option<&'a Quota>,
    ) -> BoxFuture<'a, Result<(), BadValue>> {
        Box::pin(std::future::ready(Ok(())))
    }
}

pub(crate) fn of(target: &Settings) -> Option<&'static dyn Cluster> {
    match target.kind {
        TargetType::Slurm | TargetType::Lsf => Some(&crate::batch::BatchSystem),
        TargetType::Kubernetes => Some(&crate::kubernetes::Kubernetes),
        TargetType::RunAi => Some(&crate::runai::RunAi),
        _ => None,
    }
}

/// For settings that are about to be stored.
pub fn pin(target: &mut Settings, replaced: Option<&Settings>) -> Result<(), BadValue> {
    of(target).map_or(Ok(()), |cluster| cluster.pin(target, replaced))
}

/// The GPU type that a pool gave one of a cluster's machines.
pub fn given_gpu_type(details: &serde_json::Map<String, serde_json::Value>) -> Option<&str> {
    details.get("labels")?[crate::kubernetes::GPU_TYPE].as_str()
}

/// These are for a cluster's agent only.
impl Agent {
    fn cluster(&self) -> &'static dyn Cluster {
        of(&self.target).expect("the target is a cluster")
    }

    /// With what is free now.
    pub async fn inventory(&self) -> Seen {
        self.cluster().inventory(self).await
    }

    /// Refuses a job that its cluster could never run, chooses its nodes, and returns notices.
    pub async fn settle(&self, job: &mut Job) -> Result<Vec<String>, BadValue> {
        self.cluster().settle(self, job).await
    }

    pub async fn label(&self, node: &str, changes: &LabelChanges) -> Result<(), BadValue> {
        let theirs =
            || BadValue(format!("{node} is a node of `{}`, whose admins choose its pool and labels", self.target.name));
        self.cluster().label(self, node, changes).ok_or_else(theirs)?.await
    }

    pub async fn set_quota(&self, project: &str, quota: Option<&Quota>) -> Result<(), BadValue> {
        self.cluster().set_quota(self, project, quota).await
    }

    /// What the cluster would be sent for a settled submission.
    pub async fn script(&self, submission: &Arc<Submission>) -> Result<String, BadValue> {
        self.cluster().script(self, submission).await
    }

    /// Why the cluster says that it would not take that, where it can be asked.
    pub async fn refusal(&self, submission: &Arc<Submission>) -> Option<String> {
        self.cluster().refusal(self, submission).await
    }
}

/// What a submission's first run would be started with.
pub(crate) fn first_launch(submission: &Arc<Submission>, target: &Settings) -> (Part, Launch) {
    let job = &submission.job;
    let launch = Launch {
        submission: submission.clone(),
        name: if job.sweep.is_empty() { job.name() } else { member_name(&job.name(), 1) },
        params: job.sweep.params(0),
        target: target.name.clone(),
        lane: 0,
        claim: Claim::default(),
        peers: vec![towline_core::network::Reach::default(); job.resources.nodes as usize],
        node_memory: towline_core::Bytes(0),
        port: None,
        cluster_job: None,
        rent: None,
        service: job.kind.is_service().then_some((submission.id, 1)),
    };
    (Part { run: submission.id, attempt: 1, rank: 0 }, launch)
}

/// A folder of the target's bucket for what pods fetch or bring by themselves. None if it has no bucket.
pub(crate) async fn staged(agent: &Agent, folder: &str) -> io::Result<Option<Artifacts>> {
    let Some(bucket) = &agent.target.artifact_store else { return Ok(None) };
    let url = format!("{}/towline-staged/{folder}", bucket.trim_end_matches('/'));
    agent.store.artifacts(&url, &agent.target.name).await.map(Some).map_err(io::Error::other)
}

pub(crate) async fn unstage(agent: &Agent, run: RunId) {
    if let Ok(Some(bucket)) = staged(agent, run.as_str()).await
        && let Err(error) = bucket.clear().await
    {
        tracing::warn!("what was staged for {run} is left in the bucket: {error}");
    }
}

//! Kubernetes, with its own Jobs or Volcano's.
//!
//! A run has one Job at a time, and its pods serve one attempt after another. Nothing is installed in the cluster, and
//! no pod calls the server: the node program goes in over `exec`, and what the cluster does comes from watches.

mod admin;
mod api;
mod attended;
mod bare;
mod deployment;
mod exec;
mod logs;
mod manifest;
mod mirror;
mod nodes;
mod objects;
mod reasons;
mod replica;
mod staging;
mod template;
mod workload;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::{BoxFuture, join_all};
use http::Method;
pub use nodes::GPU_TYPE;
use serde_json::Value;
use tokio::{
    sync::{OnceCell, Semaphore},
    time::{Instant, timeout},
};
use towline_core::{
    BadValue, Job, Submission, network::Reach, node::Node, pool::LabelChanges, quota::Quota, run::Part,
    target::Settings, words::encoded,
};
use towline_protocol::{locked, pod::FOLDER, service::Service};

use self::{
    api::{Answer, Api, Failure},
    exec::PodDoor,
    manifest::Blueprint,
    mirror::Mirror,
    nodes::Layout,
    objects::{INSTALLATION, Kind, Object, TARGET},
    workload::Workload,
};
use crate::{
    agents::{Agent, Stream, Transport},
    cluster::{
        Cluster, Inventory, Seen,
        desk::{Desk, Handed},
        first_launch,
    },
};

/// How old the list of nodes may be: for most jobs, and for those that choose among nodes.
const LAYOUT_AGE: (Duration, Duration) = (Duration::from_mins(1), Duration::from_secs(2));
/// How long a user waits for an answer that Towline can do without.
const PATIENCE: Duration = Duration::from_secs(5);
/// Jobs that are being made at once.
const TURNS: usize = 8;
const NO_VOLCANO: &str =
    "the cluster has no Volcano; install it, or run with Kubernetes' own scheduler by adding `--scheduler default`";

pub(crate) struct Kubernetes;

struct Session {
    agent: Arc<Agent>,
    api: Api,
    desk: Desk,
    installation: String,
    /// For the labels of all that is this target's.
    selector: String,
    mirrors: Mutex<HashMap<String, Arc<Mirror>>>,
    /// Why each watch fails.
    troubles: Mutex<BTreeMap<String, String>>,
    layout: tokio::sync::Mutex<Option<(Instant, Arc<Layout>)>>,
    inventory: Mutex<Option<Arc<Inventory>>>,
    /// The pod of each part that is running, and its namespace.
    doors: Mutex<HashMap<Part, (String, String)>>,
    services: deployment::Services,
    turns: Semaphore,
    program_staged: OnceCell<()>,
}

impl Session {
    async fn converse(agent: &Arc<Agent>) -> io::Result<()> {
        let api = Api::connect(&agent.target).await?;
        // Unlike the version, this is not told to just anyone.
        api.send::<serde::de::IgnoredAny>(Method::GET, "/api", None).await?;
        let ((desk, inbox), installation) =
            (Desk::new(agent), agent.store.installation().await.map_err(io::Error::other)?);
        let node = Node {
            reach: Reach { hostname: api.server().await, ..Reach::default() },
            folder: FOLDER.into(),
            ..Node::default()
        };
        let session = Arc::new(Self {
            agent: agent.clone(),
            api,
            desk,
            selector: format!("{INSTALLATION}={installation},{TARGET}={}", agent.target.name),
            installation,
            mirrors: Mutex::default(),
            troubles: Mutex::default(),
            layout: tokio::sync::Mutex::default(),
            inventory: Mutex::default(),
            doors: Mutex::default(),
            services: deployment::Services::default(),
            turns: Semaphore::new(TURNS),
            program_staged: OnceCell::new(),
        });
        let _presence = session.desk.open(&session, node, HashSet::new());
        session.desk.spawn(session.clone().delete_strays());
        let follow = |handed: Handed| {
            let session = session.clone();
            session.services.remember(&handed);
            async move {
                if handed.launch.service.is_some() {
                    return Box::pin(replica::follow(session, handed)).await;
                }
                let workload = Workload::new(session, handed).await;
                if workload.plan.job().use_entrypoint {
                    Box::pin(bare::follow(workload)).await
                } else {
                    Box::pin(attended::follow(workload)).await
                }
            }
        };
        session.desk.hand_out(inbox, follow).await;
        Ok(())
    }

    /// The Jobs of runs that have ended, or gone elsewhere, without the cluster hearing of it.
    async fn delete_strays(self: Arc<Self>) {
        let namespaces = match &self.agent.target.namespace {
            Some(pinned) => vec![pinned.clone()],
            None => self.agent.store.projects().await.unwrap_or_default(),
        };
        for namespace in &namespaces {
            let listed = self.deployments(namespace, None).await.unwrap_or_default();
            listed.iter().filter_map(Object::run).for_each(|service| self.look_after(namespace, service));
        }
        for (namespace, kind) in
            namespaces.iter().flat_map(|namespace| [(namespace, Kind::Job), (namespace, Kind::VolcanoJob)])
        {
            let collection = kind.collection(namespace);
            let listed = self.api.list(&format!("{collection}?labelSelector={}", encoded(&self.selector))).await;
            for job in listed.map(|(jobs, _)| jobs).unwrap_or_default() {
                if let Some(run) = job.run()
                    && self.desk.live(run).await.is_none()
                    && self.api.delete(&collection, &job, None).await.is_ok()
                {
                    crate::cluster::unstage(&self.agent, run).await;
                }
            }
        }
    }

    fn mirror(&self, namespace: &str) -> Arc<Mirror> {
        locked(&self.mirrors).entry(namespace.into()).or_insert_with(|| Arc::new(Mirror::new(namespace))).clone()
    }

    /// Events and pod groups only explain a wait, so an account may do without them. Nothing that the cluster says is
    /// final for a run that it may have.
    async fn follow(self: &Arc<Self>, mirror: &Arc<Mirror>, kind: Kind, is_new: bool) -> Answer<()> {
        let kinds =
            [kind, Kind::Pod, Kind::Event].into_iter().chain((kind == Kind::VolcanoJob).then_some(Kind::PodGroup));
        let answers = join_all(kinds.map(|kind| mirror.follow(self, kind))).await;
        answers.into_iter().take(2).collect::<Answer<()>>().map_err(|failure| match failure.code {
            _ if !is_new => Failure::silence(failure),
            404 if kind == Kind::VolcanoJob => Failure { message: NO_VOLCANO.into(), ..failure },
            _ => failure,
        })
    }

    fn set_trouble(&self, watch: &str, why: Option<String>) {
        let mut troubles = locked(&self.troubles);
        let before = troubles.values().next().cloned();
        drop(why.map_or(troubles.remove(watch), |why| troubles.insert(watch.into(), why)));
        if troubles.values().next() != before.as_ref() {
            self.desk.set_stale(troubles.values().next().cloned());
        }
    }

    async fn layout_within(&self, age: Duration) -> Answer<Arc<Layout>> {
        let mut known = self.layout.lock().await;
        if let Some((_, layout)) = known.as_ref().filter(|(at, _)| at.elapsed() < age) {
            return Ok(layout.clone());
        }
        Ok(known.insert((Instant::now(), Arc::new(Layout::fetch(&self.api).await?))).1.clone())
    }

    async fn layout(&self, job: &Job) -> Answer<Arc<Layout>> {
        let wanted = &job.resources;
        let chooses = !wanted.gpu_type.is_empty()
            || wanted.pool.is_some()
            || wanted.ib.is_some()
            || job.priority != <_>::default();
        self.layout_within(if chooses { LAYOUT_AGE.1 } else { LAYOUT_AGE.0 }).await
    }

    /// A Job of this run that is there already counts as made. Failures are put in the user's terms.
    async fn create(&self, plan: &Blueprint, body: &Value, is_trial: bool) -> Answer<Object> {
        let (namespace, collection) = (plan.namespace(), plan.kind().collection(plan.namespace()));
        let path = format!("{collection}?fieldValidation=Strict{}", if is_trial { "&dryRun=All" } else { "" });
        let failure = match self.api.send(Method::POST, &path, Some(body)).await {
            Ok(job) => return Ok(job),
            Err(failure) => failure,
        };
        let lacks_volcano = async || {
            plan.options().is_volcano() && matches!(self.api.get("/apis/batch.volcano.sh/v1alpha1").await, Ok(None))
        };
        let message = match failure.code {
            409 => match self.api.get(&format!("{collection}/{}", plan.name())).await? {
                Some(job) if job.run() == Some(plan.part.run) && !job.is_being_deleted() => return Ok(job),
                // The last run of this name has ended, and its Job is about to go.
                Some(job) if job.label(INSTALLATION) != Some(&self.installation) => {
                    let (name, (noun, kind)) = (
                        plan.name(),
                        match plan.kind() {
                            Kind::Deployment => ("Deployment", "deployment"),
                            Kind::VolcanoJob => ("Job", "vcjob"),
                            _ => ("Job", "job"),
                        },
                    );
                    format!(
                        "`{namespace}` has a {noun} `{name}` already; run this one under another `--name`, or after `kubectl -n {namespace} delete {kind} {name}`"
                    )
                }
                _ => return Err(Failure::silence(format!("an earlier `{}` is still there", plan.name()))),
            },
            403 | 404 if lacks_volcano().await => NO_VOLCANO.into(),
            404 if plan.target.namespace.is_some() => {
                format!("the cluster has no namespace `{namespace}`; make it, or change the target's `--namespace`")
            }
            404 => format!(
                "the cluster has no namespace `{namespace}` for this project; make it, use another `--project`, or give the target a `--namespace`"
            ),
            403 if failure.message.contains("exceeded quota") || failure.message.contains("being terminated") => {
                return Err(Failure::silence(reasons::brief(&failure.message)));
            }
            _ => reasons::brief(&failure.message),
        };
        Err(Failure { message, ..failure })
    }
}

/// What the submission's first run would be, and what is known of the cluster's nodes.
async fn draft(agent: &Agent, submission: &Arc<Submission>) -> Result<(Blueprint, Value), BadValue> {
    let (part, launch) = first_launch(submission, &agent.target);
    let installation = agent.store.installation().await.map_err(|error| BadValue(error.to_string()))?;
    let mut plan = Blueprint::new(part, launch, &agent.target, &installation);
    plan.secrets = agent.secrets_for(&plan.launch, &plan.target).await.unwrap_or_default();
    // A plan is asked for before the code is uploaded.
    let is_here = submission.code.snapshot.as_ref().is_none_or(|id| agent.store.files.snapshots.has(id));
    plan.code = if is_here {
        deployment::packed_code(agent, submission).await.map_err(BadValue)?
    } else {
        plan.is_service().then(Vec::new)
    };
    let layout = known_layout(agent, &submission.job).await;
    let workload = if plan.is_service() {
        plan.deployment(&layout, submission.job.service.replicas.clamp(1))
    } else {
        plan.workload(&layout)
    };
    let workload = workload.map_err(|end| BadValue(end.detail.unwrap_or_default()))?;
    Ok((plan, workload))
}

async fn known_layout(agent: &Agent, job: &Job) -> Arc<Layout> {
    let Some(session) = agent.session::<Session>() else { return Arc::default() };
    timeout(PATIENCE, session.layout(job)).await.ok().and_then(Result::ok).unwrap_or_default()
}

impl Cluster for Kubernetes {
    fn converse<'a>(&self, agent: &'a Arc<Agent>) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(Session::converse(agent))
    }

    /// Whoever switches kubectl to another cluster does not mean to move the target's runs.
    fn pin(&self, target: &mut Settings, replaced: Option<&Settings>) -> Result<(), BadValue> {
        target.context = target.context.take().or_else(|| replaced?.context.clone());
        target.context = api::context(target).map_err(BadValue)?;
        Ok(())
    }

    fn inventory<'a>(&self, agent: &'a Agent) -> BoxFuture<'a, Seen> {
        Box::pin(async {
            let Some(session) = agent.session::<Session>() else { return (None, None) };
            let take = async {
                session.layout_within(Duration::ZERO).await?.inventory(&session.api, &agent.target.kubernetes).await
            };
            let taken = timeout(PATIENCE, take)
                .await
                .unwrap_or(Err(Failure::silence(format!("Kubernetes has not answered within {PATIENCE:?}"))));
            let (trouble, mut known) = (taken.as_ref().err().map(ToString::to_string), locked(&session.inventory));
            *known = taken.ok().map(Arc::new).or(known.take());
            (known.clone(), trouble)
        })
    }

    fn settle<'a>(&self, agent: &'a Agent, job: &'a mut Job) -> BoxFuture<'a, Result<Vec<String>, BadValue>> {
        Box::pin(async {
            let (target, options) = (&agent.target, job.kubernetes_on(&agent.target));
            let mut notices = known_layout(agent, job).await.notices(job, &options, &target.name)?;
            let expanded = target.env.iter().filter(|(_, value)| job.use_entrypoint && value.contains('$'));
            notices.extend(expanded.map(|(name, _)| {
                format!("the target's `{name}` is left out, since no shell expands it before an image's entrypoint")
            }));
            Ok(notices)
        })
    }

    fn script<'a>(&self, agent: &'a Agent, submission: &'a Arc<Submission>) -> BoxFuture<'a, Result<String, BadValue>> {
        Box::pin(async {
            let (plan, workload) = draft(agent, submission).await?;
            let notes = [
                (!submission.job.sweep.is_empty(), "# This is the sweep's first run. Each of the others is like it.\n"),
                (
                    plan.has_runner(),
                    "# Its pods wait for the server, which gives them the runner, the code and the commands.\n",
                ),
                (
                    plan.can_restart_alone() || plan.registry_login().is_some() || plan.code.is_some(),
                    "# The Secrets that Towline would make are not shown.\n",
                ),
            ];
            let yaml = |object: &Value| serde_saphyr::to_string(object).expect("an object is plain data");
            let objects: Vec<String> = std::iter::once(workload)
                .chain(if plan.is_service() { Some(plan.front(&[])) } else { plan.service(None) })
                .map(|object| yaml(&object))
                .collect();
            Ok(notes.iter().filter(|(holds, _)| *holds).map(|(_, note)| *note).collect::<String>()
                + &objects.join("---\n"))
        })
    }

    fn refusal<'a>(&self, agent: &'a Agent, submission: &'a Arc<Submission>) -> BoxFuture<'a, Option<String>> {
        Box::pin(async {
            let (plan, workload) = match draft(agent, submission).await {
                Ok(draft) => draft,
                Err(error) => return submission.job.kind.is_service().then_some(error.0),
            };
            let session = agent.session::<Session>()?;
            let failure = timeout(PATIENCE, session.create(&plan, &workload, true)).await.ok()?.err()?;
            failure.is_final().then(|| format!("`{}` does not take the job: {failure}", agent.target.name))
        })
    }

    fn way_to(&self, agent: &Agent, part: Part) -> Option<io::Result<Arc<dyn crate::way::Way>>> {
        agent.session::<Session>()?.services.way_to(part).map(Ok)
    }

    fn label<'a>(
        &self,
        agent: &'a Agent,
        node: &'a str,
        changes: &'a LabelChanges,
    ) -> Option<BoxFuture<'a, Result<(), BadValue>>> {
        Some(Box::pin(admin::label(agent, node, changes)))
    }

    fn set_quota<'a>(
        &self,
        agent: &'a Agent,
        project: &'a str,
        quota: Option<&'a Quota>,
    ) -> BoxFuture<'a, Result<(), BadValue>> {
        Box::pin(admin::set_quota(agent, project, quota))
    }

    fn enter<'a>(&self, agent: &'a Agent, key: String, service: Service) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async move {
            let session = agent.session::<Session>().ok_or_else(|| io::Error::other("it is offline"))?;
            let place = key.parse().ok().and_then(|part| locked(&session.doors).get(&part).cloned());
            let lacking = || {
                io::Error::new(
                    io::ErrorKind::Unsupported,
                    "the server has no runner in that pod; for a replica, or a job with `use_entrypoint`, use kubectl",
                )
            };
            let (pod, namespace) = place.ok_or_else(lacking)?;
            PodDoor { session, namespace, pod }.open(service).await
        })
    }
}

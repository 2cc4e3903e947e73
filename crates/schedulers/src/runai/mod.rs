//! NVIDIA Run:ai, through its REST API.
//!
//! Nothing can be sent into its pods, so a shell script stands in for the runner, and ends its log with how the job has
//! ended. One request lists all of a project's workloads.

mod api;
mod attempt;
mod gateway;
mod logs;
mod parcels;
mod records;
mod request;
mod script;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::{
    sync::{Notify, Semaphore, watch},
    time::{Instant, sleep, timeout},
};
use towline_core::{
    BadValue, Job, Submission,
    network::Reach,
    node::Node,
    run::Part,
    words::{list, quoted},
};
use towline_protocol::{locked, service::Service};

use self::{
    api::Api,
    parcels::Route,
    records::Workload,
    request::{Project, Request},
};
use crate::{
    agents::{Agent, Stream},
    cluster::{
        Cluster, Inventory, Seen,
        answer::{Answer, Failure},
        desk::Desk,
        first_launch,
    },
    way::Way,
};

/// The least time between two lists. After a change they come this often, and then ever less so.
const HURRIED: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(5);
/// Workloads that are being submitted at once.
const TURNS: usize = 4;

pub(crate) struct RunAi;

struct Session {
    agent: Arc<Agent>,
    api: Api,
    desk: Desk,
    installation: String,
    project: Project,
    /// The cluster's own URL, where the logs are.
    domain: String,
    /// By id. One that Run:ai does not know is deleted, and has no name.
    tracked: Mutex<HashMap<String, watch::Sender<Workload>>>,
    /// Where Run:ai serves each replica and notebook.
    ways: Mutex<HashMap<Part, Arc<dyn Way>>>,
    hurry: Notify,
    turns: Semaphore,
    inventory: Mutex<Option<Arc<Inventory>>>,
}

async fn find_project(api: &Api, agent: &Agent) -> Answer<(Project, String)> {
    let text = |record: &Value, key: &str| record[key].as_str().map_or_else(|| record[key].to_string(), Into::into);
    let (wanted, cluster) = (agent.target.project_id.clone().unwrap_or_default(), &agent.target.cluster_id);
    let all: Vec<Value> = api.list("org-unit/projects", "projects", &[]).await?;
    let all: Vec<Project> = all
        .iter()
        .map(|one| Project { id: text(one, "id"), name: text(one, "name"), cluster: text(one, "clusterId") })
        .collect();
    let is_wanted = |one: &&Project| {
        (one.id == wanted || one.name == wanted) && cluster.as_ref().is_none_or(|cluster| *cluster == one.cluster)
    };
    let project = all.iter().find(is_wanted).ok_or_else(|| {
        let known = all.iter().take(10).map(|one| format!("{} ({} on cluster {})", one.name, one.id, one.cluster));
        let cure = if all.is_empty() {
            "give the application an access rule on it".into()
        } else {
            format!("it has {}", list(known, "and"))
        };
        let place = cluster.as_ref().map(|cluster| format!(" on cluster {cluster}")).unwrap_or_default();
        Failure::silence(format!("the application sees no project {}{place}; {cure}", quoted(&wanted)))
    })?;
    // Without the domain there are no logs, which each run then says.
    let clusters: Vec<Value> =
        api.get("clusters").await.or_else(|failure| if failure.is_final() { Ok(Vec::new()) } else { Err(failure) })?;
    let domain =
        clusters.iter().find(|one| one["uuid"] == project.cluster.as_str()).and_then(|one| one["domain"].as_str());
    let domain = domain.or(agent.target.base_url.as_deref()).unwrap_or_default().trim_end_matches('/');
    Ok((project.clone(), if domain.contains("://") { domain.into() } else { format!("https://{domain}") }))
}

impl Session {
    async fn converse(agent: &Arc<Agent>) -> io::Result<()> {
        let api = Api::new(agent)?;
        let ((project, domain), (desk, inbox)) = (find_project(&api, agent).await?, Desk::new(agent));
        let node = Node { reach: Reach { hostname: domain.clone(), ..Reach::default() }, ..Node::default() };
        let session = Arc::new(Self {
            agent: agent.clone(),
            api,
            desk,
            installation: agent.store.installation().await.map_err(io::Error::other)?,
            project,
            domain,
            tracked: Mutex::default(),
            ways: Mutex::default(),
            hurry: Notify::new(),
            turns: Semaphore::new(TURNS),
            inventory: Mutex::default(),
        });
        let _presence = session.desk.open(&session, node, HashSet::new());
        session.desk.spawn(session.clone().delete_strays());
        session.desk.spawn(session.clone().poll());
        session.desk.hand_out(inbox, |handed| Box::pin(attempt::follow(session.clone(), handed))).await;
        Ok(())
    }

    fn in_project(&self) -> String {
        format!("projectId=={}", self.project.id)
    }

    /// Those of attempts that have ended without Run:ai hearing of it.
    async fn delete_strays(self: Arc<Self>) {
        let all: Vec<Workload> =
            self.api.list("workloads", "workloads", &[self.in_project()]).await.unwrap_or_default();
        let own = format!("{}/{}/", self.installation, self.agent.target.name);
        for workload in all.iter().filter(|workload| !workload.is_deleted()) {
            let Some(part) = workload.owner.as_ref().and_then(|owner| owner.strip_prefix(&own)?.parse::<Part>().ok())
            else {
                continue;
            };
            if self.desk.live(part.run).await.is_none_or(|run| run.attempt_number() != part.attempt) {
                let kind = workload.kind.to_lowercase();
                let kind = if kind == "distributed" { kind } else { kind + "s" };
                let _ = self.api.delete(&format!("workloads/{kind}/{}", workload.id)).await;
            }
        }
    }

    async fn poll(self: Arc<Self>) {
        let (mut stirred, mut trouble) = (Instant::now(), None);
        loop {
            let pause = (stirred.elapsed() / 4).min(self.agent.target.monitor_interval().into());
            if timeout(pause, self.hurry.notified()).await.is_ok() {
                stirred = Instant::now();
            }
            let now = self.ask().await.err().map(|failure| failure.message);
            if std::mem::replace(&mut trouble, now) != trouble {
                self.desk.set_stale(trouble.clone());
            }
            sleep(HURRIED).await;
        }
    }

    /// A workload that the list lacks is asked about by itself, once it has ended.
    async fn ask(&self) -> Answer<()> {
        locked(&self.tracked).retain(|_, news| !news.is_closed());
        let tracked: Vec<_> = locked(&self.tracked).iter().map(|(id, news)| (id.clone(), news.clone())).collect();
        if tracked.is_empty() {
            return Ok(());
        }
        let filters = [self.in_project(), "phase!=Completed".into(), "phase!=Failed".into()];
        let listed: Vec<Workload> = self.api.list("workloads", "workloads", &filters).await?;
        let mut listed: HashMap<String, Workload> =
            listed.into_iter().map(|workload| (workload.id.clone(), workload)).collect();
        let mut result = Ok(());
        for (id, news) in tracked {
            let workload = match listed.remove(&id) {
                Some(workload) => workload,
                None => match self.api.get(&format!("workloads/{id}")).await {
                    Err(failure) if failure.code == 404 => {
                        Workload { deleted_at: Some(String::new()), ..news.borrow().clone() }
                    }
                    Err(failure) => {
                        result = Err(failure);
                        continue;
                    }
                    Ok(workload) => workload,
                },
            };
            news.send_if_modified(|known| std::mem::replace(known, workload) != *known);
        }
        result
    }

    async fn take_inventory(&self) -> Seen {
        let (cluster, silence) =
            (&self.project.cluster, || Failure::silence(format!("Run:ai has not answered within {PATIENCE:?}")));
        let nodes = async {
            match self.api.list("nodes", "nodes", &[format!("clusterUuid=={cluster}")]).await {
                Err(failure) if failure.code == 404 => {
                    self.api.list(&format!("clusters/{cluster}/nodes"), "nodes", &[]).await
                }
                other => other,
            }
        };
        let (machines, notice) = match timeout(PATIENCE, nodes).await.unwrap_or_else(|_| Err(silence())) {
            Ok(nodes) => (
                nodes.into_iter().map(records::machine).collect(),
                "Run:ai does not say which GPUs are in use, so all are shown as free",
            ),
            Err(failure) if failure.is_final() => {
                (Vec::new(), "its machines are not shown, since the application may not list nodes")
            }
            Err(failure) => return (locked(&self.inventory).clone(), Some(failure.message)),
        };
        (
            Some(
                locked(&self.inventory)
                    .insert(Arc::new(Inventory { machines, notice: Some(notice.into()), ..Inventory::default() }))
                    .clone(),
            ),
            None,
        )
    }

    /// Empty for a job that takes any.
    async fn gpu_types(&self, job: &Job) -> BTreeSet<String> {
        if job.resources.gpu_type.is_empty() {
            return BTreeSet::new();
        }
        let known = locked(&self.inventory).clone();
        let inventory = if known.is_some() { known } else { self.take_inventory().await.0 };
        inventory
            .iter()
            .flat_map(|inventory| &inventory.machines)
            .filter_map(|machine| machine.gpus.first().cloned())
            .collect()
    }
}

impl Cluster for RunAi {
    fn converse<'a>(&self, agent: &'a Arc<Agent>) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(Session::converse(agent))
    }

    fn inventory<'a>(&self, agent: &'a Agent) -> BoxFuture<'a, Seen> {
        Box::pin(async {
            if let Some(session) = agent.session::<Session>() { session.take_inventory().await } else { (None, None) }
        })
    }

    fn settle<'a>(&self, agent: &'a Agent, job: &'a mut Job) -> BoxFuture<'a, Result<Vec<String>, BadValue>> {
        let has_store = agent.target.carries_files() || job.runai.pvc.is_some() || agent.target.runai.pvc.is_some();
        let notices = [
            (job.retries > 0 && !has_store && !job.use_entrypoint).then(|| {
                format!(
                    "a retry will find no checkpoint, since `{}` has no `--pvc`, `--server-url` or `--artifact-store`",
                    agent.target.name
                )
            }),
            (!job.kubernetes.secrets.is_empty())
                .then(|| "the cluster's own Secrets are not masked in the log on Run:ai".into()),
        ];
        Box::pin(std::future::ready(Ok(notices.into_iter().flatten().collect())))
    }

    fn script<'a>(&self, agent: &'a Agent, submission: &'a Arc<Submission>) -> BoxFuture<'a, Result<String, BadValue>> {
        Box::pin(async {
            let ((part, launch), session, target) =
                (first_launch(submission, &agent.target), agent.session::<Session>(), &agent.target);
            let (id, cluster) =
                (target.project_id.clone().unwrap_or_default(), target.cluster_id.clone().unwrap_or_default());
            let request = Request {
                part,
                launch: &launch,
                target,
                project: &session
                    .as_ref()
                    .map_or(Project { id, cluster, ..Project::default() }, |session| session.project.clone()),
                installation: &agent.store.installation().await.unwrap_or_default(),
                secrets: &agent.secrets_for(&launch, target).await.unwrap_or_default(),
                route: &Route::default(),
                gpu_types: &if let Some(session) = &session {
                    session.gpu_types(&submission.job).await
                } else {
                    BTreeSet::new()
                },
            };
            let body = serde_saphyr::to_string(&request.body().map_err(BadValue)?).expect("a request is plain data");
            Ok(format!(
                "# POST /api/v1/workloads/{}, without the URLs of its files\n{body}",
                request::kind(&submission.job)
            ))
        })
    }

    fn refusal<'a>(&self, agent: &'a Agent, submission: &'a Arc<Submission>) -> BoxFuture<'a, Option<String>> {
        Box::pin(async {
            let secrets = agent.store.secrets_for(submission, &agent.target).await.unwrap_or_default();
            request::refusal(agent, submission, &secrets)
        })
    }

    fn way_to(&self, agent: &Agent, part: Part) -> Option<io::Result<Arc<dyn Way>>> {
        let way = agent.session::<Session>().and_then(|session| locked(&session.ways).get(&part).cloned());
        Some(way.ok_or_else(|| io::Error::other("Run:ai has given it no URL yet")))
    }

    fn enter<'a>(&self, _: &'a Agent, _: String, _: Service) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(std::future::ready(Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "Run:ai's API has no way into a pod; use its own `runai` command",
        ))))
    }
}

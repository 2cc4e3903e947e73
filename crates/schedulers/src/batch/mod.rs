//! Clusters with a batch system, reached through a login node.
//!
//! The jobs say what they do in a folder that all nodes share. The scheduler is asked only what they cannot know: why
//! one waits, and what has ended one from outside.

#[cfg(test)]
mod fuzz;
mod login;
mod lsf;
mod place;
mod poll;
mod request;
mod script;
mod session;
mod slurm;
mod submit;
mod track;
mod verdict;

use std::{io, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use towline_core::{
    BadValue, Job, Submission,
    run::{Cause, Wait},
    target::{Settings, TargetType},
};
use towline_protocol::{
    service::{CONNECTED, Service},
    task::{Task, Variables},
};

use self::{
    login::Answer,
    request::Nodes,
    script::{Order, Script},
    session::Session,
};
use crate::{
    agents::{Agent, Stream},
    cluster::{Cluster, Inventory, Machine, Queue, Seen, inventory},
};

/// Partitions and their machines rarely change.
const LAYOUT_AGE: Duration = Duration::from_mins(10);
const USE_AGE: Duration = Duration::from_secs(2);

fn system(kind: TargetType) -> &'static dyn System {
    if kind == TargetType::Lsf { &lsf::Lsf } else { &slurm::Slurm }
}

/// All that differs between batch systems. It writes commands and reads their answers, and runs none.
trait System: Sync {
    fn name(&self) -> &'static str;
    /// Checks the job against the cluster, writes the nodes it is to have into it, and returns notices.
    fn settle(&self, job: &mut Job, target: &Settings, nodes: &Nodes<'_>) -> Result<Vec<String>, BadValue>;
    /// The hosts that a settled job names.
    fn chosen_hosts(&self, job: &Job) -> Vec<String>;
    fn script(&self, order: &Order<'_>) -> Script;
    /// Takes out of a task what the script does for it.
    fn adapt(&self, task: &mut Task, order: &Order<'_>);
    fn largest_array(&self, inventory: Option<&Inventory>) -> usize;

    fn submit(&self, script: &str, path: &str) -> Command;
    fn read_submission(&self, answer: &Answer, target: &Settings) -> Handed;
    /// One command for all of the user's jobs.
    fn list(&self, user: u32) -> Command;
    fn read_list(&self, answer: &Answer) -> Result<Vec<Row>, String>;
    /// Asks the accounts about jobs that have ended, where the system keeps such.
    fn history(&self, _ids: &[&str], _inventory: Option<&Inventory>) -> Option<Command> {
        None
    }
    fn read_history(&self, _answer: &Answer) -> Vec<Row> {
        Vec::new()
    }
    fn cancel(&self, ids: &[String]) -> Command;
    /// Whether the command may well work if it is tried again.
    fn is_transient(&self, answer: &Answer, target: &Settings) -> bool;
    /// `known` is what the last survey found.
    fn survey(&self, known: Option<&Inventory>) -> Vec<Command>;
    fn read_survey(&self, answers: &[Answer], known: Option<&Inventory>) -> Result<Inventory, String>;
}

#[derive(Default)]
struct Command {
    line: Vec<String>,
    input: String,
    env: Variables,
}

impl Command {
    fn new<'a>(words: impl IntoIterator<Item = &'a str>) -> Self {
        Self { line: words.into_iter().map(Into::into).collect(), ..Self::default() }
    }
}

/// What has become of a submission.
#[derive(Clone, Debug, PartialEq)]
enum Handed {
    Taken(String),
    Refused(String),
    /// The user has as many jobs as are allowed.
    Full(String),
    /// It may be in the queue.
    Unsure(String),
}

/// One job, or one member of an array, as the scheduler lists it.
#[derive(Clone, Debug, PartialEq)]
struct Row {
    id: String,
    name: String,
    /// Its place in an array.
    index: usize,
    phase: Phase,
}

#[derive(Clone, Debug, PartialEq)]
enum Phase {
    /// Without a reason until the scheduler has looked at it.
    Waiting(Option<Wait>),
    Running,
    /// Suspended, or in a state that Towline does not know.
    Held(Wait),
    Ended(Ending),
}

#[derive(Clone, Debug, PartialEq)]
struct Ending {
    /// The scheduler's own word.
    state: String,
    /// What the scheduler has done to it, and how to say so. None if it exited.
    cause: Option<(Cause, String)>,
    succeeded: bool,
}

pub(crate) struct BatchSystem;

impl Cluster for BatchSystem {
    fn converse<'a>(&self, agent: &'a Arc<Agent>) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(Session::converse(agent))
    }

    fn inventory<'a>(&self, agent: &'a Agent) -> BoxFuture<'a, Seen> {
        Box::pin(async {
            let Some(session) = agent.session::<Session>() else { return (None, None) };
            let inventory = session.inventory(USE_AGE).await;
            (inventory, session.survey.borrow().trouble.clone())
        })
    }

    fn settle<'a>(&self, agent: &'a Agent, job: &'a mut Job) -> BoxFuture<'a, Result<Vec<String>, BadValue>> {
        Box::pin(agent.settle_batch(job))
    }

    fn script<'a>(&self, agent: &'a Agent, submission: &'a Arc<Submission>) -> BoxFuture<'a, Result<String, BadValue>> {
        Box::pin(async { Ok(agent.batch_script(submission).await) })
    }

    fn enter<'a>(&self, agent: &'a Agent, key: String, service: Service) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async {
            let stream = agent.transport.open(Service::Relay { key, service: Box::new(service) }).await?;
            match stream.line().await.unwrap_or("the job has ended".into()) {
                line if line == CONNECTED => Ok(stream),
                why => Err(io::Error::other(why)),
            }
        })
    }
}

impl Agent {
    /// The target's settings, with whole paths once its login node has said where its home is.
    pub fn settings(&self) -> Settings {
        self.session::<Session>().map_or_else(|| self.target.clone(), |session| session.target.clone())
    }

    async fn settle_batch(&self, job: &mut Job) -> Result<Vec<String>, BadValue> {
        let (system, session, target) = (system(self.target.kind), self.session::<Session>(), self.settings());
        let taken = session.as_ref().map(|session| session.taken_hosts()).unwrap_or_default();
        let mut result = Ok(Vec::new());
        for age in [LAYOUT_AGE, USE_AGE] {
            let (inventory, mut settled) =
                (if let Some(session) = &session { session.inventory(age).await } else { None }, job.clone());
            result = system.settle(&mut settled, &target, &Nodes { inventory: inventory.as_deref(), taken: &taken });
            // Choosing among nodes, and refusing, are worth a fresh look.
            if age == USE_AGE || result.is_ok() && system.chosen_hosts(&settled).is_empty() {
                *job = settled;
                break;
            }
        }
        result
    }

    async fn batch_script(&self, submission: &Submission) -> String {
        let (system, session, target) = (system(self.target.kind), self.session::<Session>(), self.settings());
        let inventory = if let Some(session) = &session { session.inventory(LAYOUT_AGE).await } else { None };
        let unknown = format!("{}/{}-ID", target.folder.as_deref().unwrap_or("~/.towline/nodes"), target.name);
        let (folder, program) =
            session.as_ref().map_or((unknown.clone(), format!("{unknown}/towline-node")), |session| {
                (session.hello.folder.clone(), session.hello.program.clone())
            });
        let size = (submission.job.sweep.size() as usize).clamp(1, system.largest_array(inventory.as_deref()));
        let tag = script::tag(submission.id, 1);
        let order = Order {
            job: &submission.job,
            target: &target,
            inventory: inventory.as_deref(),
            home: "~",
            folder: &folder,
            program: &program,
            tag: &tag,
            size,
        };
        system.script(&order).text
    }
}

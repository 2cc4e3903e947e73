//! Puts runs into batches, and each batch into the scheduler's queue exactly once.
//!
//! A batch's files are written first, and its job has a name of its own. So after a crash or a lost reply, the files
//! say what may have been submitted, and the queue says whether it was.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use futures_util::future::try_join_all;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use towline_core::{
    RunId, Time,
    board::{Launch, Report},
    run::{Cause, End, Part, Ticket, Wait},
};
use towline_protocol::{
    batch::{Batch, BatchFolder},
    locked,
    login::{Ask, Found},
    now,
    task::Task,
};

use super::{
    Handed, LAYOUT_AGE, Session,
    place::{self, Place},
    script::{self, Order, Script},
};
use crate::Cancel;

/// A sweep's members come one by one, and this long after the last they have all come.
const GATHERING: Duration = Duration::from_millis(50);
/// A submission that has timed out may still be on its way. It is looked for so often, this far apart.
const SEARCH: (u32, Duration) = (2, Duration::from_secs(3));

pub struct Waiting {
    pub part: Part,
    pub launch: Box<Launch>,
    pub stop: watch::Receiver<Option<Cancel>>,
    /// The code of the reason that it was last said to wait for.
    pub held: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Unsure(String),
    /// With its id, unless only its work has been seen.
    Taken(Option<String>),
    Refused(String),
}

pub struct Submitted {
    pub tag: String,
    pub batch: Batch,
    pub standing: watch::Sender<Standing>,
    searching: std::sync::Once,
}

impl Submitted {
    fn new(tag: String, batch: Batch, standing: Standing) -> Arc<Self> {
        Arc::new(Self { tag, batch, standing: watch::Sender::new(standing), searching: std::sync::Once::new() })
    }

    pub fn left_by_earlier(batches: Vec<Found>) -> HashMap<RunId, Vec<Place>> {
        let mut places: HashMap<RunId, Vec<Place>> = HashMap::new();
        for Found { tag, batch, id, seats } in batches {
            let standing = id.map_or(Standing::Unsure("the connection broke as it was submitted".into()), |id| {
                Standing::Taken(Some(id))
            });
            let submitted = Self::new(tag, batch, standing);
            for (index, is_usable) in seats {
                if let Some(run) = submitted.batch.seats.get(index).and_then(|(run, _)| run.parse().ok()) {
                    places.entry(run).or_default().push(Place { submitted: submitted.clone(), index, run, is_usable });
                }
            }
        }
        places
    }

    fn folder(&self, session: &Session) -> BatchFolder {
        BatchFolder(session.folder.batches().join(&self.tag))
    }

    async fn taken(&self, session: &Session, id: String) {
        let _ = session.login.write([(self.folder(session).id(), Some(id.clone()))]).await;
        self.standing.send_replace(Standing::Taken(Some(id)));
    }
}

#[derive(Default)]
pub struct Submitter {
    waiting: Mutex<Vec<Waiting>>,
    /// How many runs of each submission the scheduler has.
    out: Mutex<HashMap<RunId, usize>>,
    changed: Notify,
}

impl Submitter {
    pub fn add(&self, waiting: Waiting) {
        locked(&self.waiting).push(waiting);
        self.changed.notify_one();
    }

    pub fn withdraw(&self, session: &Session, run: RunId) {
        for waiting in locked(&self.waiting).extract_if(.., |waiting| waiting.part.run == run) {
            session.end_unbegun(&waiting, &End::because(Cause::Withdrawn, Time(now()), None));
        }
    }

    pub fn track(&self, session: &Arc<Session>, waiting: Waiting, place: Place) {
        let (submission, own) = (waiting.launch.submission.id, session.clone());
        *locked(&self.out).entry(submission).or_default() += 1;
        if matches!(*place.submitted.standing.borrow(), Standing::Unsure(_)) {
            place
                .submitted
                .searching
                .call_once(|| session.desk.spawn(search(session.clone(), Arc::downgrade(&place.submitted))));
        }
        session.desk.spawn(async move {
            place::follow(&own, waiting, place).await;
            let mut out = locked(&own.submitter.out);
            *out.entry(submission).or_insert(1) -= 1;
            out.retain(|_, number| *number > 0);
            own.submitter.changed.notify_one();
        });
    }

    pub async fn run(&self, session: &Arc<Session>) {
        let mut most = usize::MAX;
        loop {
            self.gather().await;
            let inventory = session.inventory(LAYOUT_AGE).await;
            let largest = session.system.largest_array(inventory.as_deref());
            let group = self.next_group(session, largest.min(most), largest > 1);
            let size = group.len();
            if size == 0 {
                self.changed.notified().await;
            } else if let Some((why, group)) = submit(session, group).await {
                // A smaller array may still fit under the site's limit.
                most = (size / 2).max(1);
                let (stopped, kept): (Vec<_>, Vec<_>) =
                    group.into_iter().partition(|waiting| waiting.stop.borrow().is_some());
                for waiting in stopped {
                    session.end_unbegun(&waiting, &End::because(Cause::Withdrawn, Time(now()), None));
                }
                locked(&self.waiting).splice(..0, kept);
                if size == 1 {
                    let meaning = format!(
                        "the cluster takes no more of this user's jobs for now, and Towline keeps trying ({why})"
                    );
                    hold(session, &mut locked(&self.waiting), "SubmitLimit", &meaning);
                    sleep(session.target.monitor_interval().into()).await;
                }
            } else {
                most = most.saturating_mul(2);
            }
        }
    }

    async fn gather(&self) {
        let mut known = 0;
        loop {
            let members = locked(&self.waiting).iter().filter(|waiting| !waiting.launch.params.is_empty()).count();
            if members <= std::mem::replace(&mut known, members) {
                return;
            }
            sleep(GATHERING).await;
        }
    }

    /// The first runs that may go. An array keeps to `max_parallel` by itself, but knows nothing of other arrays.
    fn next_group(&self, session: &Session, most: usize, has_arrays: bool) -> Vec<Waiting> {
        let (mut waiting, out, mut seen) = (locked(&self.waiting), locked(&self.out), HashSet::new());
        let room = |launch: &Launch| {
            let (id, limit) =
                (launch.submission.id, launch.submission.job.max_parallel.map_or(usize::MAX, |limit| limit as usize));
            let free = limit.saturating_sub(out.get(&id).copied().unwrap_or(0));
            let left = waiting.iter().filter(|other| other.launch.submission.id == id).count();
            let room = if !has_arrays || left <= free {
                free
            } else if out.contains_key(&id) {
                0
            } else {
                left
            };
            (room > 0).then_some((id, room.min(most)))
        };
        let Some((id, room)) = waiting
            .iter()
            .filter(|first| seen.insert(first.launch.submission.id))
            .find_map(|first| room(&first.launch))
        else {
            hold(session, &mut waiting, "MaxParallel", "its sweep has as many runs there as its max_parallel allows");
            return Vec::new();
        };
        let group = waiting.extract_if(.., |waiting| waiting.launch.submission.id == id).take(room).collect();
        // A sweep that goes one by one lets the others have their turn.
        waiting.sort_by_key(|waiting| waiting.launch.submission.id == id);
        group
    }
}

fn hold(session: &Session, all: &mut [Waiting], code: &'static str, meaning: &str) {
    for waiting in all.iter_mut().filter(|waiting| waiting.held != Some(code)) {
        waiting.held = Some(code);
        let wait = Wait { code: code.into(), meaning: meaning.into(), ..Wait::default() };
        session.desk.report(waiting.part, Report::Queued(Ticket { job: None, wait: Some(wait) }));
    }
}

/// Gives the runs back, with the reason, if the cluster is full.
async fn submit(session: &Arc<Session>, group: Vec<Waiting>) -> Option<(String, Vec<Waiting>)> {
    let mut staged = Vec::new();
    for waiting in group {
        match session.results.stage(waiting.part, &waiting.launch, &session.target).await {
            Ok(task) => staged.push((waiting, task)),
            Err(end) => session.end_unbegun(&waiting, &end),
        }
    }
    let (group, mut tasks): (Vec<Waiting>, Vec<Box<Task>>) = staged.into_iter().unzip();
    let (first, inventory) = (group.first()?, session.known_inventory());
    let tag = script::tag(first.launch.submission.id, first.part.attempt);
    let order = Order {
        job: &first.launch.submission.job,
        target: &session.target,
        inventory: inventory.as_deref(),
        home: &session.hello.home,
        folder: &session.hello.folder,
        program: &session.hello.program,
        tag: &tag,
        size: group.len(),
    };
    let mut script = session.system.script(&order);
    script.batch.seats = group.iter().map(|waiting| (waiting.part.run.to_string(), waiting.part.attempt)).collect();
    for (waiting, task) in group.iter().zip(&mut tasks) {
        session.system.adapt(task, &order);
        let folder = task.output_dir.get_or_insert_with(|| session.folder.output(&task.run).to_string_lossy().into());
        session.desk.report(waiting.part, Report::KeepsOutputs(folder.clone()));
        if let Some(setup) =
            task.setup.as_mut().filter(|setup| setup.contains("conda") && order.job.image_on(order.target).is_none())
        {
            setup.insert_str(0, script::CONDA);
        }
    }
    let submitted = Submitted::new(tag.clone(), script.batch.clone(), Standing::Taken(None));
    let places: Vec<Place> = (group.iter().enumerate())
        .map(|(index, waiting)| Place { submitted: submitted.clone(), index, run: waiting.part.run, is_usable: true })
        .collect();
    let handed = match write(session, &submitted, &script, &tasks).await {
        Ok(()) => hand_in(session, &submitted, &script.text).await,
        Err(error) => Handed::Refused(format!("its files cannot be written: {error}")),
    };
    match handed {
        Handed::Taken(id) => submitted.taken(session, id).await,
        Handed::Unsure(why) => drop(submitted.standing.send_replace(Standing::Unsure(why))),
        Handed::Refused(why) => drop(submitted.standing.send_replace(Standing::Refused(why))),
        Handed::Full(why) => {
            let _ = session.login.write([(submitted.folder(session).0, None)]).await;
            return Some((why, group));
        }
    }
    group.into_iter().zip(places).for_each(|(waiting, place)| session.submitter.track(session, waiting, place));
    None
}

async fn write(session: &Session, submitted: &Submitted, script: &Script, tasks: &[Box<Task>]) -> io::Result<()> {
    const SEATS_AT_ONCE: usize = 20;
    let folder = submitted.folder(session);
    let seats = tasks.chunks(SEATS_AT_ONCE).enumerate().map(async |(chunk, tasks)| {
        let files = |(at, task)| {
            let seat = session.folder.seat(&format!("{}/{}", submitted.tag, chunk * SEATS_AT_ONCE + at));
            [(seat.orders(), Some(String::new())), (seat.task(), serde_json::to_string(task).ok())]
        };
        session.login.write(tasks.iter().enumerate().flat_map(files).collect::<Vec<_>>()).await
    });
    try_join_all(seats).await?;
    session
        .login
        .write([
            (folder.script(), Some(script.text.clone())),
            (folder.manifest(), serde_json::to_string(&script.batch).ok()),
        ])
        .await
}

async fn hand_in(session: &Session, submitted: &Submitted, script: &str) -> Handed {
    let command = session.system.submit(script, &submitted.folder(session).script().to_string_lossy());
    session.system.read_submission(&session.run(command, 2).await, &session.target)
}

/// Finds a batch in the queue, or submits it again. It ends once no run of the batch is wanted.
async fn search(session: Arc<Session>, submitted: Weak<Submitted>) {
    let mut misses = 0;
    loop {
        let listing = session.poller.fresh().await;
        let Some(submitted) =
            submitted.upgrade().filter(|submitted| matches!(*submitted.standing.borrow(), Standing::Unsure(_)))
        else {
            return;
        };
        let batch = &submitted.batch;
        if let Some(row) = (0..batch.seats.len()).find_map(|index| listing.row(&batch.name, index)) {
            return submitted.taken(&session, row.id.split('_').next().unwrap_or_default().into()).await;
        }
        misses += 1;
        if misses > SEARCH.0 && submitted.standing.receiver_count() > 0 {
            misses = 0;
            let read = Ask::Read { path: submitted.folder(&session).script(), offset: 0, length: u64::MAX };
            let Ok(text) = session.login.files(read).await else { continue };
            match hand_in(&session, &submitted, &String::from_utf8_lossy(&text)).await {
                Handed::Taken(id) => return submitted.taken(&session, id).await,
                Handed::Refused(why) => return drop(submitted.standing.send_replace(Standing::Refused(why))),
                Handed::Full(_) | Handed::Unsure(_) => {}
            }
        }
        drop(submitted);
        sleep(SEARCH.1).await;
    }
}

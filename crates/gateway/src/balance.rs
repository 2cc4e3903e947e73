//! Which replica gets a request: the healthy one with the fewest in flight. Without any, the request waits.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool, AtomicI64, AtomicU32, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Duration,
};

use tokio::{
    sync::{Notify, OnceCell, watch},
    time::{Instant, timeout, timeout_at},
};
use towline_core::{
    attempt::record::TaskId,
    rollout::endpoints::{Served, ServedReplica},
};
use towline_drivers::upstream::{Socket, Upstream};
use towline_protocol::locked;

use crate::{models::prefixes::Prefixes, relay::Idle};

/// Requests that wait for a replica.
const MOST_HELD: u32 = 4096;
const CONNECTING: Duration = Duration::from_secs(10);
/// Replicas that one request is tried on.
const TRIES: u32 = 20;
/// A favourite is passed over once it has this many more requests than twice those of the idlest replica.
const MUCH_BUSIER: u32 = 4;

pub struct Balancer {
    state: Mutex<(Arc<Served>, Vec<Arc<Replica>>)>,
    /// Wakes the requests that wait.
    pub changed: Notify,
    /// Stirred when who may call it has changed.
    pub access: watch::Sender<()>,
    /// Wakes the reports of its load.
    pub stir: Notify,
    /// What its replicas last called their models.
    pub models: Mutex<Vec<String>>,
    pub prefixes: Mutex<Prefixes>,
    in_flight: AtomicU32,
    peak: AtomicU32,
    turn: AtomicUsize,
}

pub struct Replica {
    pub backend: ServedReplica,
    /// Present while it is healthy.
    pub upstream: Mutex<Option<Arc<dyn Upstream>>>,
    pub idle: Idle,
    pub models: OnceCell<Vec<String>>,
    pub is_retired: AtomicBool,
    pub is_gone: AtomicBool,
    pub load: AtomicU32,
    /// When bytes last came from it, in milliseconds.
    spoke_at: AtomicI64,
    /// Wakes its health check.
    pub poke: Notify,
}

impl Replica {
    pub fn note_bytes(&self) {
        self.spoke_at.store(crate::now().0, Relaxed);
    }

    pub fn has_spoken_within(&self, time: Duration) -> bool {
        Duration::from(crate::now().since(towline_core::Time(self.spoke_at.load(Relaxed)))) < time
    }

    fn retire(&self) {
        self.is_retired.store(true, SeqCst);
        self.poke.notify_one();
    }

    /// It gets no request until it has passed a check.
    pub fn sideline(&self) {
        *locked(&self.upstream) = None;
        self.poke.notify_one();
    }
}

/// Another gateway may have reached a retired replica's successor first. This one goes on with the old until it has too,
/// since it finds no new way while the server is away.
fn retire_due(served: &Served, replicas: &[Arc<Replica>]) {
    let due: HashSet<TaskId> = served.replicas.iter().filter(|own| own.is_retired).map(|own| own.task).collect();
    let is_due = |replica: &&Arc<Replica>| due.contains(&replica.backend.task);
    let has_successor = served.replicas.iter().any(|own| own.is_ready && !own.is_retired);
    if !has_successor || replicas.iter().any(|replica| !is_due(&replica) && locked(&replica.upstream).is_some()) {
        replicas.iter().filter(is_due).for_each(|replica| replica.retire());
    }
}

impl Balancer {
    /// It has no replicas until [`Self::update`].
    pub fn new(served: &Served) -> Self {
        Self {
            state: Mutex::new((Arc::new(Served { replicas: Vec::new(), ..served.clone() }), Vec::new())),
            models: Mutex::default(),
            prefixes: Mutex::default(),
            changed: Notify::new(),
            access: watch::Sender::default(),
            stir: Notify::new(),
            in_flight: AtomicU32::new(0),
            peak: AtomicU32::new(0),
            turn: AtomicUsize::new(0),
        }
    }

    pub fn served(&self) -> Arc<Served> {
        locked(&self.state).0.clone()
    }

    /// Returns the replicas that are new.
    pub fn update(&self, served: Served) -> Vec<Arc<Replica>> {
        let (known, replicas) = &mut *locked(&self.state);
        if **known == served {
            return Vec::new();
        }
        let mut unknown: HashMap<_, _> = served.replicas.iter().map(|backend| (backend.task, backend)).collect();
        replicas.retain(|replica| {
            let backend = unknown.remove(&replica.backend.task);
            if backend.is_none() {
                replica.is_gone.store(true, SeqCst);
                replica.retire();
            }
            backend.is_some()
        });
        let is_new = |backend: &&ServedReplica| unknown.contains_key(&backend.task);
        let replica = |backend: &ServedReplica| Replica {
            backend: backend.clone(),
            upstream: Mutex::default(),
            idle: Idle::default(),
            models: OnceCell::new(),
            is_retired: backend.is_retired.into(),
            is_gone: false.into(),
            load: AtomicU32::new(0),
            spoke_at: AtomicI64::new(0),
            poke: Notify::new(),
        };
        let new: Vec<Arc<Replica>> = served.replicas.iter().filter(is_new).map(replica).map(Arc::new).collect();
        replicas.extend(new.clone());
        retire_due(&served, replicas);
        if std::mem::replace(known, Arc::new(served)).service.auth != known.service.auth {
            self.access.send_replace(());
        }
        self.changed.notify_waiters();
        self.stir.notify_one();
        new
    }

    pub fn note_healthy(&self) {
        let (served, replicas) = &*locked(&self.state);
        retire_due(served, replicas);
        self.changed.notify_waiters();
    }

    /// The most requests at once since the last call, and those in flight now.
    pub fn take_peak(&self) -> (u32, u32) {
        let in_flight = self.in_flight.load(SeqCst);
        (self.peak.swap(in_flight, SeqCst), in_flight)
    }

    /// The ways to the replicas that take requests.
    pub fn healthy(&self) -> Vec<Arc<dyn Upstream>> {
        let replicas = &locked(&self.state).1;
        replicas
            .iter()
            .filter(|own| !own.is_retired.load(SeqCst))
            .filter_map(|own| locked(&own.upstream).clone())
            .collect()
    }

    pub fn is_starting(&self) -> bool {
        let replicas = &locked(&self.state).1;
        !replicas.is_empty()
            && replicas.iter().all(|replica| locked(&replica.upstream).is_none() && !replica.is_retired.load(SeqCst))
    }

    pub fn enter(self: &Arc<Self>) -> Flight {
        if self.peak.fetch_max(self.in_flight.fetch_add(1, SeqCst) + 1, SeqCst) == 0 {
            self.stir.notify_one();
        }
        Flight { balancer: self.clone(), tries: 0, favourite: None }
    }

    /// The load is raised under the lock that retires a replica, so none that has drained gets another request.
    fn pick(&self, favourite: Option<TaskId>) -> Option<Lease> {
        let (replicas, first) = (&locked(&self.state).1, self.turn.fetch_add(1, SeqCst));
        let in_turn = (0..replicas.len()).map(|step| &replicas[first.wrapping_add(step) % replicas.len()]);
        let usable = in_turn.filter(|replica| !replica.is_retired.load(SeqCst) && locked(&replica.upstream).is_some());
        let idlest = usable.clone().min_by_key(|replica| replica.load.load(SeqCst))?;
        let has_room = |own: &&Arc<Replica>| own.load.load(SeqCst) < 2 * idlest.load.load(SeqCst) + MUCH_BUSIER;
        let favourite = favourite.and_then(|task| usable.clone().find(|own| own.backend.task == task));
        let replica = favourite.filter(has_room).unwrap_or(idlest).clone();
        let upstream = locked(&replica.upstream).clone()?;
        replica.load.fetch_add(1, SeqCst);
        Some(Lease { replica, upstream })
    }
}

/// One request or TCP connection, from its arrival to its end.
pub struct Flight {
    balancer: Arc<Balancer>,
    tries: u32,
    /// The replica that has seen the beginning of its prompt.
    pub favourite: Option<TaskId>,
}

impl Flight {
    /// Or else why there is no replica.
    pub async fn lease(&mut self) -> Result<Lease, String> {
        self.tries += 1;
        if self.tries > TRIES {
            return Err("its replicas drop the connection".into());
        } else if let Some(lease) = self.balancer.pick(self.favourite) {
            return Ok(lease);
        }
        let (balancer, began) = (&self.balancer, Instant::now());
        loop {
            let (changed, served) = (balancer.changed.notified(), balancer.served());
            let patience = served.service.start_timeout();
            if let Some(lease) = balancer.pick(self.favourite) {
                return Ok(lease);
            } else if let Some(refusal) = &served.refusal {
                return Err(refusal.clone());
            } else if balancer.in_flight.load(SeqCst) > MOST_HELD {
                return Err(format!("{MOST_HELD} requests wait for a replica already"));
            }
            timeout_at(began + patience.into(), changed)
                .await
                .map_err(|_| format!("no replica became ready within {patience}"))?;
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.balancer.in_flight.fetch_sub(1, SeqCst);
    }
}

/// A request's share of one replica.
pub struct Lease {
    pub replica: Arc<Replica>,
    pub upstream: Arc<dyn Upstream>,
}

impl Lease {
    pub async fn dial(&self) -> Option<Socket> {
        let socket = timeout(CONNECTING, self.upstream.dial()).await.ok().and_then(Result::ok);
        if socket.is_none() {
            self.replica.sideline();
        }
        // The socket is kept in the replica's own pool, so it must not keep the replica.
        let replica = Arc::downgrade(&self.replica);
        let note =
            move |bytes: &[u8]| drop(replica.upgrade().filter(|_| !bytes.is_empty()).inspect(|own| own.note_bytes()));
        Some(Box::new(tokio_util::io::InspectReader::new(socket?, note)))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.replica.load.fetch_sub(1, SeqCst) == 1 && self.replica.is_retired.load(SeqCst) {
            self.replica.poke.notify_one();
        }
    }
}

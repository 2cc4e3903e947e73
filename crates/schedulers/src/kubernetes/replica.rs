//! One replica of a service. It takes a pod of its version's Deployment as its own, and ends with that pod's container.

use std::{io, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, OptionFuture};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use towline_core::{
    Time,
    board::Report,
    run::{Cause, End, Part, Ticket, Wait},
};
use towline_protocol::{locked, now};

use super::{
    Session,
    bare::copy_log,
    deployment::packed_code,
    exec::PodDoor,
    manifest::Blueprint,
    mirror::{Known, Mirror, View},
    objects::{Kind, MAIN, Object},
    reasons::{self, Holdup},
    workload::{Setback, ends},
};
use crate::{
    Cancel,
    agents::Spools,
    cluster::{
        desk::{Handed, end},
        log::LogCopy,
    },
    way::{Socket, Way},
};

const LOOK_AGAIN: Duration = Duration::from_secs(2);
const LAST_LINES: Duration = Duration::from_secs(5);

struct Replica {
    session: Arc<Session>,
    part: Part,
    plan: Blueprint,
    mirror: Arc<Mirror>,
    view: watch::Receiver<View>,
    /// Its job is its pod.
    ticket: Ticket,
    has_started: bool,
    has_objects: bool,
    /// How often its container had been restarted when it was first seen running.
    restarts: Option<u32>,
    copier: JoinSet<()>,
    is_over: watch::Sender<bool>,
    stuck_since: Option<Instant>,
}

pub async fn follow(session: Arc<Session>, Handed { part, launch, mut stop }: Handed) {
    let ticket = Ticket { job: launch.cluster_job.clone(), wait: None };
    let plan = Blueprint::new(part, *launch, &session.agent.target, &session.installation);
    let (mirror, service) = (session.mirror(plan.namespace()), plan.part.run);
    let mut replica = Replica {
        has_started: session.desk.progress(part, 1).await.0[0],
        session: session.clone(),
        part,
        plan,
        view: mirror.view(service),
        mirror: mirror.clone(),
        ticket,
        has_objects: false,
        restarts: None,
        copier: JoinSet::new(),
        is_over: watch::Sender::new(false),
        stuck_since: None,
    };
    let mut end = loop {
        let order = *stop.borrow_and_update();
        let is_settled = match replica.step(order).await {
            Ok(Some(end)) => break end,
            Ok(None) => replica.restarts.is_some(),
            Err(Setback::Ends(end)) => break *end,
            Err(Setback::Passing(why)) => {
                replica.tell(Some(Wait::new("Unanswered", format!("{why}; Towline keeps trying"))));
                false
            }
        };
        tokio::select! {
            Ok(()) = replica.view.changed() => {}
            Ok(()) = stop.changed() => {}
            Some(()) = OptionFuture::from((!is_settled).then(|| sleep(LOOK_AGAIN))) => {}
        }
    };
    locked(&session.services.ways).remove(&part);
    replica.is_over.send_replace(true);
    let _ = timeout(LAST_LINES, replica.copier.join_next()).await;
    while replica.has_objects && matches!(replica.give_pod_up(None).await, Err(Setback::Passing(_))) {
        sleep(LOOK_AGAIN).await;
    }
    end.log_bytes = Spools::length(&session.agent.store.files.logs, part);
    session.desk.finish(part, vec![end]).await;
    locked(&session.services.claims).retain(|_, holder| *holder != part);
    locked(&session.services.leaving).remove(&part);
    drop(replica);
    mirror.count(service, []);
}

fn pod_named(view: &View, name: &str) -> Option<Known> {
    view.objects.values().find(|known| known.kind == Kind::Pod && known.object.metadata.name == name).cloned()
}

impl Replica {
    fn tell(&mut self, wait: Option<Wait>) {
        if std::mem::replace(&mut self.ticket.wait, wait) != self.ticket.wait {
            self.session.desk.report(self.part, Report::Queued(self.ticket.clone()));
        }
    }

    fn pod(&self) -> Option<Known> {
        pod_named(&self.view.borrow(), self.ticket.job.as_ref()?.split_once('/')?.1)
    }

    /// Takes a pod that no other replica has, if there is one.
    fn claim(&mut self) {
        let (namespace, mut claims) = (&self.mirror.namespace, locked(&self.session.services.claims));
        let is_free = |pod: &&Known| {
            pod.kind == Kind::Pod
                && !pod.is_gone
                && !pod.object.is_being_deleted()
                && !pod.object.is_dead()
                && pod.object.first_attempt() == self.plan.part.attempt
        };
        let view = self.view.borrow();
        let job = view
            .objects
            .values()
            .filter(is_free)
            .map(|pod| format!("{namespace}/{}", pod.object.metadata.name))
            .find(|job| !claims.contains_key(job));
        claims.extend(job.clone().map(|job| (job, self.part)));
        if job != self.ticket.job {
            self.ticket = Ticket { job, wait: None };
            self.session.desk.report(self.part, Report::Queued(self.ticket.clone()));
        }
    }

    async fn make_objects(&mut self) -> Result<(), Setback> {
        let (session, namespace, service) = (self.session.clone(), self.mirror.namespace.clone(), self.plan.part.run);
        let failed = |why: String| ends(Cause::StartFailed, &format!("could not start, since {why}"));
        self.plan.secrets =
            session.agent.secrets_for(&self.plan.launch, &self.plan.target).await.map_err(Setback::Ends)?;
        self.plan.code = packed_code(&session.agent, &self.plan.launch.submission).await.map_err(failed)?;
        let body = self.plan.deployment(&*session.layout(self.plan.job()).await?, 0).map_err(Setback::Ends)?;
        let own = session.create(&self.plan, &body, false).await?;
        session.look_after(&namespace, service);
        for secret in self.plan.given_secrets(&own).map_err(failed)? {
            session.api.apply(&format!("/api/v1/namespaces/{namespace}/secrets"), &secret).await?;
        }
        let all = session.resize(&namespace, service).await?;
        Ok(session.api.apply(&format!("/api/v1/namespaces/{namespace}/services"), &self.plan.front(&all)).await?)
    }

    /// The pod goes first and the Deployment shrinks after, since it would not choose this pod by itself.
    async fn give_pod_up(&mut self, grace_seconds: Option<u32>) -> Result<(), Setback> {
        if let Some(pod) =
            self.pod().filter(|pod| !pod.is_gone && (!pod.object.is_being_deleted() || grace_seconds.is_some()))
        {
            self.session.api.delete(&Kind::Pod.collection(&self.mirror.namespace), &pod.object, grace_seconds).await?;
            let is_going = |view: &View| {
                pod_named(view, &pod.object.metadata.name)
                    .is_none_or(|pod| pod.is_gone || pod.object.is_being_deleted())
            };
            let _ = timeout(LAST_LINES, self.view.clone().wait_for(is_going)).await;
        }
        locked(&self.session.services.leaving).insert(self.part);
        self.session.resize(&self.mirror.namespace, self.plan.part.run).await?;
        Ok(())
    }

    async fn step(&mut self, stop: Option<Cancel>) -> Result<Option<End>, Setback> {
        let _ = self.mirror.follow(&self.session, Kind::Event).await;
        self.mirror.follow(&self.session, Kind::Pod).await?;
        if !self.has_objects && self.ticket.job.is_none() && stop.is_none() {
            self.make_objects().await?;
        }
        self.has_objects = true;
        if self.restarts.is_none() {
            self.plan.secrets = self
                .session
                .agent
                .store
                .known_secrets(&self.plan.launch.submission, &self.plan.target)
                .await
                .map_err(io::Error::other)?;
        }
        self.session.look_after(&self.mirror.namespace, self.plan.part.run);
        self.view.mark_unchanged();
        let is_lost = |pod: &Known| pod.is_gone || pod.object.is_being_deleted() && !self.has_started;
        let Some(pod) = self.pod().filter(|pod| !is_lost(pod)) else { return self.do_without_pod(stop).await };
        let main =
            pod.object.status.container_statuses.iter().find(|status| status.name == MAIN).cloned().unwrap_or_default();
        let has_crashed = main.last_state.terminated.is_some()
            && (main.state.waiting.is_some() || self.restarts.is_some_and(|seen| main.restart_count > seen));
        let is_dead = has_crashed || pod.object.is_dead();
        if self.restarts.is_none() && (is_dead && !main.name.is_empty() || main.state.running.is_some()) {
            self.begin(&pod.object, main.restart_count)?;
        }
        if is_dead {
            let mut dead = Object::clone(&pod.object);
            for status in dead.status.container_statuses.iter_mut().filter(|status| has_crashed && status.name == MAIN)
            {
                status.state = status.last_state.clone();
            }
            let end = reasons::of_death(&Known::with(&pod, dead), self.plan.job(), &self.mirror);
            return Ok(Some(if stop.is_some() {
                End { cause: Some(Cause::Stopped), detail: None, ..end }
            } else {
                end
            }));
        } else if let Some(stop) = stop {
            let must_kill =
                stop == Cancel::Now && pod.object.metadata.deletion_grace_period_seconds.is_none_or(|grace| grace > 1);
            if must_kill || !locked(&self.session.services.leaving).contains(&self.part) {
                self.give_pod_up(must_kill.then_some(1)).await?;
            }
        } else if self.restarts.is_none() {
            self.wait(reasons::of_pod(&pod.object, &self.mirror))?;
        } else {
            self.tell(None);
        }
        Ok(None)
    }

    async fn do_without_pod(&mut self, stop: Option<Cancel>) -> Result<Option<End>, Setback> {
        if stop.is_some() {
            return Ok(Some(end(if self.has_started { Cause::Stopped } else { Cause::Withdrawn }, None)));
        } else if self.has_started {
            // Its next attempt takes the pod that the Deployment makes in this one's place.
            self.has_objects = false;
            return Ok(Some(end(Cause::Preempted, Some("lost its pod"))));
        }
        self.claim();
        if self.ticket.job.is_some() {
            self.view.mark_changed();
            return Ok(None);
        }
        let path = format!("{}/{}", Kind::Deployment.collection(&self.mirror.namespace), self.plan.name());
        let deployment = self.session.api.get(&path).await?;
        self.has_objects = deployment.is_some();
        let refusal = deployment.as_ref().and_then(|deployment| deployment.condition("ReplicaFailure", "True"));
        self.wait(refusal.map(|condition| reasons::of_refusal(&condition.message, &self.mirror.namespace)))
            .map(|()| None)
    }

    fn wait(&mut self, holdup: Option<Holdup>) -> Result<(), Setback> {
        if let Some(Holdup { wait, ends: Some((cause, is_hopeless)) }) = &holdup {
            let since = *self.stuck_since.get_or_insert_with(Instant::now);
            if *is_hopeless || since.elapsed() >= self.plan.options().start_timeout().into() {
                return Err(ends(*cause, &format!("could not start, since {}", wait.meaning)));
            }
        }
        self.tell(holdup.map(|holdup| holdup.wait));
        Ok(())
    }

    fn begin(&mut self, pod: &Object, restarts: u32) -> io::Result<()> {
        let door = PodDoor {
            session: self.session.clone(),
            namespace: self.mirror.namespace.clone(),
            pod: pod.metadata.name.clone(),
        };
        let copy = LogCopy::open(&self.session.agent.store.files.logs, self.part, &self.plan.secrets.iter().collect())?;
        self.copier.spawn(copy_log(
            door.clone(),
            copy,
            self.is_over.subscribe(),
            Arc::new(watch::Sender::new(Instant::now())),
        ));
        let way = Forward {
            session: Arc::downgrade(&self.session),
            namespace: door.namespace,
            pod: door.pod,
            port: self.plan.job().port_in_pod(),
            view: self.view.clone(),
            has_check: self.plan.job().service.health_check.is_some(),
        };
        locked(&self.session.services.ways).insert(self.part, Arc::new(way));
        self.session.desk.report_start(self.part, &self.plan.job().resources, &pod.spec.node_name, Time(now()));
        (self.has_started, self.restarts, self.ticket.wait) = (true, Some(restarts), None);
        Ok(())
    }
}

struct Forward {
    session: std::sync::Weak<Session>,
    namespace: String,
    pod: String,
    port: u16,
    /// A port is forwarded whether or not anything listens there, so without a health check the kubelet's word counts.
    has_check: bool,
    view: watch::Receiver<View>,
}

impl Way for Forward {
    fn dial(&self) -> BoxFuture<'_, io::Result<Socket>> {
        Box::pin(async {
            if !self.has_check && !self.is_published() {
                return Err(io::Error::other(format!("its pod takes no connection on port {}", self.port)));
            }
            let session = self.session.upgrade().ok_or_else(|| io::Error::other("its cluster is offline"))?;
            Ok(session.api.forward(&self.namespace, &self.pod, self.port).await?)
        })
    }

    fn is_published(&self) -> bool {
        pod_named(&self.view.borrow(), &self.pod).is_some_and(|pod| pod.object.condition("Ready", "True").is_some())
    }

    fn is_broken(&self) -> bool {
        self.session
            .upgrade()
            .is_none_or(|own| own.agent.session::<Session>().is_none_or(|current| !Arc::ptr_eq(&own, &current)))
    }
}

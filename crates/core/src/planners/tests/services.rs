//! Seeded random histories of one service.

use super::*;
use crate::{
    Period,
    job::{Kind, service::Replicas},
    rollout::Finding,
};

/// A version whose number is odd never becomes healthy.
fn service(version: u32, replicas: u32) -> Job {
    let mut job = Job { kind: Kind::Inference, name: Some("web".into()), setup: Some(version.to_string()), ..job(1) };
    job.service.replicas = Replicas::Fixed(replicas);
    job
}

impl World {
    /// Does what its program or its endpoint would do next.
    fn attend(&mut self, task: TaskId) {
        let is_broken = self.running[&task].submission.job.setup.as_ref().unwrap().parse::<u32>().unwrap() % 2 == 1;
        if is_broken || self.asked_to_stop.contains(&task) {
            self.exit(task, 1);
        } else if self.stored[&task.run].is_retired() {
            self.planners.rollouts.checked(&mut self.planners.state, task, Finding::Drained, self.now);
        } else {
            self.planners.rollouts.checked(
                &mut self.planners.state,
                task,
                Finding::Healthy { takes_any_port: true },
                self.now,
            );
        }
    }

    fn come_to_rest(&mut self) {
        for _ in 0..60 {
            self.now = self.now + Period::seconds(10);
            self.settle();
            for task in self.running.keys().copied().collect::<Vec<_>>() {
                self.attend(task);
            }
        }
    }

    fn update(&mut self, id: RunId, job: Job) {
        self.commit();
        self.planners.rollouts.apply(
            &mut self.planners.state,
            Submission { job, ..Submission::clone(&self.submissions[&id]) },
            false,
            self.now,
        );
    }

    fn in_service(&self) -> usize {
        self.stored.values().filter(|run| run.is_ready() && !run.is_retired()).count()
    }
}

#[test]
fn updates_keep_a_service_answering_and_end_with_a_version_that_works() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (replicas, has_faults) = (random.u32(1..=4), seed % 2 == 0);
        let mut world = World::new(2, 2);
        let id = world.submit(service(0, replicas));
        world.come_to_rest();
        for step in 1..300 {
            match (random.u32(..100), random.choice(world.running.keys().copied())) {
                (0..2, _) => world.update(id, service(step, replicas)),
                (2, _) if has_faults => world.restart_server(),
                (3, Some(task)) if has_faults => world.exit(task, 1),
                (4..14, _) => world.now = world.now + Period::seconds(3),
                (14..50, Some(task)) => world.attend(task),
                (50..75, _) => world.commit(),
                _ => drop(world.deliver_one()),
            }
            // With all four GPUs taken, one replica at a time makes capacity.
            assert!(has_faults || world.in_service() >= replicas.min(3) as usize, "seed {seed}, step {step}");
        }
        world.come_to_rest();
        let serving = world.stored[&id].serving.clone().unwrap();
        assert!(serving.is_settled() && world.running.len() == replicas as usize, "seed {seed}: {serving:?}");
        assert!(
            world.running.values().all(|launch| launch.submission.job == world.submissions[&id].job),
            "seed {seed}"
        );

        world.planners.state.cancel(id, Stop::Cancel, world.now);
        world.come_to_rest();
        assert!(
            world.states([id]) == [Cancelled] && world.running.is_empty() && world.planners.state.runs.is_empty(),
            "seed {seed}"
        );
    }
}

#[test]
fn replicas_spread_over_the_nodes_also_beside_other_runs() {
    let mut world = World::new(3, 8);
    world.submit(job(4));
    world.submit(service(0, 5));
    let mut on_each: BTreeMap<&str, usize> = BTreeMap::new();
    for launch in world.running.values().filter(|launch| launch.submission.job.kind == Kind::Inference) {
        *on_each.entry(&launch.allocation.node).or_default() += 1;
    }
    let mut numbers: Vec<usize> = on_each.into_values().collect();
    numbers.sort_unstable();
    assert_eq!(numbers, [1, 2, 2]);
}

#[test]
fn a_service_that_stops_is_no_longer_among_the_models() {
    let mut world = World::new(1, 8);
    let id = world.submit(service(0, 1));
    world.come_to_rest();
    world.stored.get_mut(&id).unwrap().endpoint = Some((crate::job::service::Protocol::Http, 8000));
    world.restart_server();
    assert!(world.planners.state.endpoints()[0].is_model);
    world.planners.state.cancel(id, crate::attempt::record::Stop::Cancel, world.now);
    world.settle();
    assert!(!world.planners.state.endpoints()[0].is_model);
}

#[test]
fn an_unhealthy_replica_is_replaced_at_once_and_stopped_only_when_its_answers_are_over() {
    for drains in [true, false] {
        let mut world = World::new(1, 8);
        world.submit(service(0, 1));
        world.come_to_rest();
        let task = *world.running.keys().next().unwrap();
        let pass = |world: &mut World, finding: Option<Finding>, seconds| {
            if let Some(finding) = finding {
                world.planners.rollouts.checked(&mut world.planners.state, task, finding, world.now);
            }
            world.settle();
            world.now = world.now + Period::seconds(seconds);
            world.settle();
            (world.running.len(), world.asked_to_stop.contains(&task))
        };
        assert_eq!(
            pass(&mut world, Some(Finding::Unhealthy { why: "500".into(), is_answering: true }), 60),
            (2, false)
        );
        assert_eq!(pass(&mut world, drains.then_some(Finding::Drained), if drains { 1 } else { 121 }), (2, true));
    }
}

#[test]
fn a_replica_on_a_cluster_gets_a_successor_in_time_and_serves_until_that_is_ready() {
    let mut world = World { clusters: vec![FakeDriver::new(TargetType::Slurm)], ..World::default() };
    world.reconnect();
    let id = world.submit(Job { target: vec!["slurm".into()], ..service(0, 1) });
    let replicas = |world: &World| world.planners.state.replicas(id).iter().map(|run| run.id).collect::<Vec<_>>();
    let start = |world: &mut World, run: RunId| {
        world.clusters[0].jobs.get_mut(&run).unwrap().status.lifetime = Some(Period::seconds(3600));
        world.clusters[0].befall(run, fake_driver::Happening::GetsNodes, world.now);
        world.settle();
        world.pass(100);
        let (task, healthy) = (TaskId { run, attempt: 1, rank: 0 }, Finding::Healthy { takes_any_port: true });
        world.planners.rollouts.checked(&mut world.planners.state, task, healthy, world.now);
        world.settle();
    };
    let first = replicas(&world)[0];
    start(&mut world, first);
    // Twice its start, its time to drain, and a tenth of its life are 680 s.
    world.pass(3600 - 100 - 690);
    assert_eq!(replicas(&world), [first]);
    world.pass(20);
    let second = replicas(&world)[1];
    world.pass(300);
    assert!(!world.stored[&first].is_retired() && replicas(&world).len() == 2);
    start(&mut world, second);
    assert!(world.stored[&first].is_retired() && world.in_service() == 1);
}

#[test]
fn one_gateways_word_keeps_a_replica_and_it_has_drained_only_by_the_word_of_all() {
    let ill = |is_answering| Finding::Unhealthy { why: String::new(), is_answering };
    let (well, drained) = (Finding::Healthy { takes_any_port: true }, Finding::Drained);
    for (all, verdict) in [
        ([Some(&well), Some(&ill(true))], Some(&well)),
        ([Some(&ill(true)), Some(&ill(false))], Some(&ill(true))),
        ([Some(&drained), Some(&ill(false))], None),
        ([Some(&drained), None], None),
        ([Some(&drained), Some(&drained)], Some(&drained)),
    ] {
        assert_eq!(Finding::of_all(&all).as_ref(), verdict);
    }
}

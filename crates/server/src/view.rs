//! The model as the API shows it.

use towline_api as api;
use towline_core::{Cpus, Reason, Run, State, board::Board, job::Kind};
use towline_protocol::folder::NodeFolder;

pub fn run(run: &Run, folder: &NodeFolder) -> api::Run {
    let outcome = run.outcome.as_ref();
    let (reason, message) = standing(run);
    let attempt = run.attempts.last().filter(|_| run.state() != State::Queued);
    let placement = attempt.iter().flat_map(|attempt| &attempt.ranks).map(|rank| api::Placement {
        node: rank.claim.node.clone(),
        gpus: rank.claim.gpus.clone(),
        cpus: rank.claim.cpus.as_f64(),
        memory_bytes: rank.claim.memory.0,
    });
    let own = |path: std::path::PathBuf| run.members.is_none().then(|| path.to_string_lossy().into_owned());
    api::Run {
        id: run.id.to_string(),
        name: run.name.clone(),
        kind: Kind::Training.to_string(),
        project: run.project.clone(),
        target: run.target().into(),
        state: run.state().to_string(),
        reason: reason.map(|reason| reason.to_string()),
        message,
        exit_code: outcome.and_then(|outcome| outcome.exit_code),
        signal: outcome.and_then(|outcome| outcome.signal.clone()),
        attempt: run.attempt_number(),
        submitted_at: run.submitted_at,
        started_at: run.started_at(),
        finished_at: outcome.map(|outcome| outcome.at),
        cost_usd: 0.0,
        endpoint: None,
        description: run.description.clone(),
        priority: run.summary.priority.to_string(),
        nodes: run.summary.nodes,
        gpus: run.summary.gpus,
        placement: placement.collect(),
        git: run.summary.git.as_ref().map(|git| api::Git { commit: git.commit.clone(), dirty: git.dirty }),
        waits_for: run.waits_for.iter().map(ToString::to_string).collect(),
        parent: run.parent.map(|parent| parent.to_string()),
        params: run.params.clone(),
        counts: run.members.as_ref().map(|members| members.counts).map(|counts| api::Counts {
            total: counts.total(),
            queued: counts.queued,
            running: counts.running,
            succeeded: counts.succeeded,
            failed: counts.failed,
            cancelled: counts.cancelled,
        }),
        checkpoint_dir: own(folder.checkpoint(run.id.as_str())),
        output_dir: own(folder.output(run.id.as_str())),
        sequence: run.sequence,
    }
}

fn standing(run: &Run) -> (Option<Reason>, Option<String>) {
    match (&run.outcome, run.waits_for.first()) {
        (Some(outcome), _) if outcome.state == State::Cancelled => (outcome.reason, Some(outcome.summary())),
        (Some(outcome), _) => (outcome.reason, Some(outcome.message.clone())),
        (None, Some(first)) => (Some(Reason::Dependency), Some(format!("waits for {first}"))),
        _ if run.state() == State::Queued => (Some(Reason::NoCapacity), Some("waits for room".into())),
        _ => (None, run.live_attempt().and_then(|attempt| attempt.ranks[0].step.clone())),
    }
}

pub fn nodes(board: &Board) -> Vec<api::Node> {
    let rooms = board.free_rooms();
    let describe = |room: &towline_core::placement::Room<'_>| {
        let node = room.node;
        let holders: Vec<_> = board.holders().filter(|(_, claim)| claim.node == node.id).collect();
        let gpu = |gpu: &towline_core::gpu::Gpu| api::Gpu {
            id: gpu.id.clone(),
            model: gpu.model.clone(),
            memory_bytes: gpu.memory.map(|memory| memory.0),
            run: holders.iter().find(|(_, claim)| claim.gpus.contains(&gpu.id)).map(|(run, _)| run.id.to_string()),
        };
        api::Node {
            name: node.id.clone(),
            target: node.target.clone(),
            hostname: node.hostname.clone(),
            state: if node.online { "online" } else { "offline" }.into(),
            cpus: node.cpus.as_f64(),
            free_cpus: Cpus(room.cpus.max(0) as u64).as_f64(),
            memory_bytes: node.memory.0,
            free_memory_bytes: room.memory.max(0) as u64,
            gpus: node.gpus.iter().map(gpu).collect(),
            free_gpus: room.gpus.len(),
            runs: holders.iter().map(|(run, _)| run.id.to_string()).collect(),
            notices: node.notices.clone(),
            agent_pid: node.agent_pid,
        }
    };
    rooms.iter().map(describe).collect()
}

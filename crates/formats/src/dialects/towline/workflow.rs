//! `kind: workflow`. Each stage is read as a whole job, with the top level's fields under its own.

use towline_core::{Job, job::Kind, workflow::MAX_STAGES};

use super::job;
use crate::{
    reader::Reader,
    tree::{Entry, Node},
};

pub const WORKFLOW_ONLY: [&str; 4] = ["name", "project", "unique", "stages"];
/// A stage may have these too, but does not get the workflow's.
const NOT_INHERITED: [&str; 4] = ["kind", "description", "after", "needs"];
/// Their keys are defaults one by one.
const SECTIONS: [&str; 9] = ["env", "files", "resources", "limits", "wandb", "slurm", "lsf", "kubernetes", "runai"];
/// A stage that has the one does not get the other.
const RIVALS: [(&str, &str); 5] =
    [("run", "steps"), ("steps", "run"), ("git", "workdir"), ("workdir", "git"), ("steps", "runtime")];

pub fn read(document: &Node, reader: &mut Reader) -> Job {
    let (mut own, mut defaults) = (Vec::new(), Vec::new());
    for entry in document.entries().iter().filter(|entry| &*entry.key != "stages") {
        if WORKFLOW_ONLY.contains(&&*entry.key) || NOT_INHERITED.contains(&&*entry.key) {
            own.push(entry.clone());
        } else if &*entry.key == "limits" && entry.value.is_map() {
            let (cost, rest): (Vec<_>, _) =
                entry.value.entries().iter().cloned().partition(|limit| &*limit.key == "max_cost");
            own.push(Entry { value: entry.value.with(cost), ..entry.clone() });
            defaults.push(Entry { value: entry.value.with(rest), ..entry.clone() });
        } else {
            defaults.push(entry.clone());
        }
    }
    let (mut workflow, defaults) = (job(&document.with(own), reader), document.with(defaults));
    if document.get("kind").is_none() {
        workflow.kind = Kind::Workflow;
    }
    let stages = document.get("stages").expect("that makes it a workflow");
    // One more than the limit is enough to be refused.
    for entry in reader.entries(stages, "stages: {train: {run: python train.py}}").iter().take(MAX_STAGES + 1) {
        let short = || entry.value.with([Entry { key: "run".into(), ..entry.clone() }]);
        let stage = if entry.value.is_map() { entry.value.clone() } else { short() };
        let (misplaced, rest): (Vec<_>, Vec<_>) =
            stage.entries().iter().cloned().partition(|own| WORKFLOW_ONLY.contains(&&*own.key));
        for own in misplaced {
            reader.error::<()>(
                &own.key_span,
                &format!("a stage has no `{}` of its own; move it to the top level", own.key),
            );
        }
        workflow.stages.insert(entry.key.to_string(), job(&over(&stage.with(rest), &defaults, true), reader));
    }
    workflow
}

fn over(own: &Node, defaults: &Node, is_top: bool) -> Node {
    let sets_type =
        own.get("gpus").and_then(Node::as_text).is_some_and(|gpus| gpus.parse::<u32>().is_err() || gpus == "0");
    let is_replaced = |key: &str| {
        let has_rival = RIVALS.iter().any(|(one, other)| *other == key && own.get(one).is_some());
        own.get(key).is_some() || if is_top { has_rival } else { key == "gpu_type" && sets_type }
    };
    let merged = |entry: &Entry| match defaults.get(&entry.key) {
        Some(below) if is_top && SECTIONS.contains(&&*entry.key) && below.is_map() && entry.value.is_map() => {
            Entry { value: over(&entry.value, below, false), ..entry.clone() }
        }
        _ => entry.clone(),
    };
    let kept = defaults.entries().iter().filter(|entry| !is_replaced(&entry.key)).cloned();
    own.with(kept.chain(own.entries().iter().map(merged)))
}

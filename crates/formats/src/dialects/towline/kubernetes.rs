//! The `kubernetes` and `runai` sections of jobs and targets.

use towline_core::{
    kubernetes::{InitContainer, Kubernetes, SecretKey},
    options::Patch,
    runai::RunAi,
};

use crate::{
    reader::{Reader, Section},
    tree::Node,
};

pub static KUBERNETES: Section = Section {
    synonyms: &[
        ("priorityClassName", "priority_class"),
        ("serviceAccountName", "service_account"),
        ("nodeSelector", "node_selector"),
        ("kueue", "queue"),
        ("kueue_queue", "queue"),
        ("patch", "pod_patch"),
        ("pod_template", "pod_patch"),
        ("claim", "pvc"),
    ],
    related: &[&super::target::PLACE],
    ..Section::plain("`kubernetes`", Kubernetes::KEYS)
};
pub static RUNAI: Section = Section {
    synonyms: &[("patch", "spec_patch"), ("spec", "spec_patch"), ("node_pool", "resources.pool")],
    related: &[&super::target::PLACE],
    ..Section::plain("`runai`", RunAi::KEYS)
};
static TOLERATION: Section =
    Section::plain("a toleration", &["key", "operator", "value", "effect", "tolerationSeconds"]);
/// Kubernetes takes them only in this letter case. Any others are for it to judge.
const TOLERATION_WORDS: [&str; 5] = ["Exists", "Equal", "NoSchedule", "PreferNoSchedule", "NoExecute"];
static SECRET: Section = Section::plain("a Secret's key", &["name", "key"]);
static INIT: Section =
    Section { synonyms: &[("command", "run")], ..Section::plain("an init container", &["image", "run"]) };

pub fn read(node: &Node, reader: &mut Reader) -> Kubernetes {
    let mut section = Kubernetes::default();
    for (key, node) in reader.fields(node, &KUBERNETES, "kubernetes: {scheduler: volcano}") {
        match key {
            "scheduler" => section.scheduler = reader.parsed(node),
            "queue" => section.queue = reader.text(node),
            "priority_class" => section.priority_class = reader.text(node),
            "service_account" => section.service_account = reader.text(node),
            "gpu_device" => section.gpu_device = reader.text(node),
            "ib_device" => section.ib_device = reader.text(node),
            "gpus_per_node" => section.gpus_per_node = reader.count(node),
            "host_network" => section.host_network = reader.yes_or_no(node),
            "pvc" => section.pvc = reader.text(node),
            "helper_image" => section.helper_image = reader.text(node),
            "collect_within" => section.collect_within = reader.parsed(node),
            "start_timeout" => section.start_timeout = reader.parsed(node),
            "secrets" => section.secrets = reader.map(node, "secrets: {HF_TOKEN: {name: hub, key: token}}", secret),
            "init_containers" => {
                section.init_containers = node.items().iter().filter_map(|item| init_container(reader, item)).collect()
            }
            "node_selector" => section.node_selector = reader.map(node, "node_selector: {zone: a}", Reader::text),
            "tolerations" => section.tolerations = node.items().iter().map(|item| toleration(reader, item)).collect(),
            "pod_patch" => section.pod_patch = reader.patch(node, "pod_patch: {spec: {runtimeClassName: nvidia}}"),
            _ => unreachable!("`{key}` is listed but not read"),
        }
    }
    section
}

pub fn runai(node: &Node, reader: &mut Reader) -> RunAi {
    let mut section = RunAi::default();
    for (key, node) in reader.fields(node, &RUNAI, "runai: {preemptible: true}") {
        match key {
            "priority_class" => section.priority_class = reader.text(node),
            "preemptible" => section.preemptible = reader.yes_or_no(node),
            "node_type" => section.node_type = reader.text(node),
            "gpus_per_node" => section.gpus_per_node = reader.count(node),
            "pvc" => section.pvc = reader.text(node),
            "spec_patch" => section.spec_patch = reader.patch(node, "spec_patch: {security: {runAsUid: 1000}}"),
            _ => unreachable!("`{key}` is listed but not read"),
        }
    }
    section
}

fn toleration(reader: &mut Reader, node: &Node) -> Patch {
    let fields = reader.fields(node, &TOLERATION, "{key: nvidia.com/gpu, operator: Exists}");
    let field = |(key, node): (&str, &Node)| {
        let value = match key {
            "tolerationSeconds" => reader.count(node)?.into(),
            "operator" | "effect" => {
                let text = reader.text(node)?;
                TOLERATION_WORDS.into_iter().find(|word| word.eq_ignore_ascii_case(&text)).unwrap_or(&text).into()
            }
            _ => reader.text(node)?.into(),
        };
        Some((key.into(), value))
    };
    fields.into_iter().filter_map(field).collect()
}

fn secret(reader: &mut Reader, node: &Node) -> Option<SecretKey> {
    reader.fields(node, &SECRET, "{name: hub, key: token}");
    reader.require(node, SECRET.keys, "this secret");
    Some(SecretKey { name: reader.text(node.get("name")?)?, key: reader.text(node.get("key")?)? })
}

fn init_container(reader: &mut Reader, node: &Node) -> Option<InitContainer> {
    reader.fields(node, &INIT, "{image: busybox, run: [sleep, 1]}");
    reader.require(node, &["image"], "this container");
    let words = |run: &Node| {
        run.as_text().map_or_else(|| reader.texts(run), |script| ["sh", "-ec", script].map(Into::into).into())
    };
    let run = node.get("run").map(words).unwrap_or_default();
    Some(InitContainer { image: reader.text(node.get("image")?)?, run })
}

//! The `kubernetes` section of a job.

use towline_core::kubernetes::{InitContainer, Kubernetes, SecretKey};

use crate::{
    reader::{Reader, Section},
    tree::Node,
};

pub static KUBERNETES: Section =
    Section::plain("`kubernetes`", &["scheduler", "queue", "ib_device", "secrets", "init_containers"]);
static SECRET: Section = Section::plain("a Secret's key", &["name", "key"]);
static INIT: Section =
    Section { synonyms: &[("command", "run")], ..Section::plain("an init container", &["image", "run"]) };

pub fn read(node: &Node, reader: &mut Reader) -> Kubernetes {
    let mut section = Kubernetes::default();
    for (key, node) in reader.fields(node, &KUBERNETES, "kubernetes: {scheduler: volcano}") {
        match key {
            "scheduler" => section.scheduler = reader.parsed(node).unwrap_or_default(),
            "queue" => section.queue = reader.text(node),
            "ib_device" => section.ib_device = reader.text(node),
            "secrets" => section.secrets = reader.map(node, "secrets: {HF_TOKEN: {name: hub, key: token}}", secret),
            _ => {
                section.init_containers = node.items().iter().filter_map(|item| init_container(reader, item)).collect()
            }
        }
    }
    section
}

fn secret(reader: &mut Reader, node: &Node) -> Option<SecretKey> {
    reader.fields(node, &SECRET, "{name: hub, key: token}");
    reader.require(node, SECRET.keys, "this secret");
    Some(SecretKey { name: reader.text(node.get("name")?)?, key: reader.text(node.get("key")?)? })
}

fn init_container(reader: &mut Reader, node: &Node) -> Option<InitContainer> {
    reader.fields(node, &INIT, "{image: busybox, run: [sleep, 1]}");
    reader.require(node, &["image"], "this container");
    let run = node.get("run").map(|run| reader.texts(run)).unwrap_or_default();
    Some(InitContainer { image: reader.text(node.get("image")?)?, run })
}

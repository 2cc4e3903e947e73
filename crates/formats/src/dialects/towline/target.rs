//! `kind: target`.

use towline_core::{
    BadValue,
    target::{Settings, TargetType},
    words::quoted,
};

use super::batch;
use crate::{
    TargetFile,
    dialects::cloudai::system,
    reader::{Reader, Section},
    tree::Node,
};

static TARGET: Section = Section {
    synonyms: &[
        ("install_path", "folder"),
        ("global_env_vars", "env"),
        ("scheduler", "type"),
        ("poll_interval", "monitor_interval"),
    ],
    related: &[&batch::SLURM, &batch::LSF],
    ..Section::plain(
        "a target",
        &[
            "kind",
            "name",
            "type",
            "description",
            "host",
            "hosts",
            "ssh_config",
            "folder",
            "env",
            "image",
            "engine",
            "artifact_store",
            "network",
            "check_in",
            "lease",
            "checkpoint_every",
            "monitor_interval",
            "output_path",
            "hf_home",
            "reports",
            "data_repository",
            "slurm",
            "lsf",
        ],
    )
};

pub fn read(document: &Node, reader: &mut Reader) -> TargetFile {
    let (mut target, mut kind, before) = (Settings::default(), None, reader.diagnostics.len());
    let network = |text: &str| {
        text.trim().parse().map_err(|_| BadValue(format!("{} is not a network; write it as 10.0.0.0/24", quoted(text))))
    };
    reader.require(document, &["name"], "the target");
    for (key, node) in reader.fields(document, &TARGET, "name: hpc") {
        match key {
            "kind" => {}
            "name" => target.name = reader.text(node).unwrap_or_default(),
            "type" => kind = reader.parsed(node),
            "description" => target.description = reader.text(node),
            "host" | "hosts" => target.hosts.extend(reader.texts(node)),
            "ssh_config" => target.ssh_config = reader.text(node),
            "folder" => target.folder = reader.text(node),
            "env" => target.env = reader.map(node, "env: {NCCL_DEBUG: WARN}", Reader::text),
            "image" => target.image = reader.text(node),
            "engine" => target.engine = reader.parsed(node),
            "artifact_store" => target.artifact_store = reader.text(node),
            "network" => target.network = reader.parsed_with(node, network),
            "check_in" => target.check_in = reader.parsed(node),
            "lease" => target.lease = reader.parsed(node),
            "checkpoint_every" => target.checkpoint_every = reader.parsed(node),
            "monitor_interval" => target.monitor_interval = reader.parsed(node),
            "output_path" => target.output_path = reader.text(node),
            "hf_home" => target.hf_home = reader.text(node),
            "reports" => target.reports = system::reports(node, reader),
            "data_repository" => target.data_repository = system::repository(node, reader),
            "slurm" => target.slurm = batch::slurm(node, reader),
            "lsf" => target.lsf = batch::lsf(node, reader),
            _ => unreachable!("`{key}` is listed but not read"),
        }
    }
    target.kind = kind.unwrap_or(if target.hosts.is_empty() { TargetType::Dedicated } else { TargetType::Ssh });
    if reader.diagnostics.len() == before {
        reader.check_target(&target, |path| {
            document.locate(&if path[0] == "hosts" && document.get("host").is_some() {
                vec!["host".into()]
            } else {
                path.to_vec()
            })
        });
    }
    TargetFile { settings: target, ..TargetFile::default() }
}

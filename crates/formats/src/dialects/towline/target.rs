//! `kind: target`.

use towline_core::{
    BadValue,
    target::{Settings, TargetType},
    words::quoted,
};

use super::{batch, cloud, kubernetes};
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
    related: &[&batch::SLURM, &batch::LSF, &kubernetes::KUBERNETES, &kubernetes::RUNAI, &cloud::CLOUD],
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
            "ssh_key",
            "kubeconfig",
            "context",
            "namespace",
            "base_url",
            "app_id",
            "project_id",
            "cluster_id",
            "user_email",
            "ca_file",
            "server_url",
            "app_secret",
            "folder",
            "env",
            "image",
            "engine",
            "artifact_store",
            "network",
            "check_in",
            "lease",
            "preempt",
            "allow_privileged",
            "checkpoint_every",
            "projects",
            "approval",
            "approvers",
            "allowed_mounts",
            "allowed_patches",
            "monitor_interval",
            "output_path",
            "hf_home",
            "reports",
            "data_repository",
            "wandb",
            "slurm",
            "lsf",
            "kubernetes",
            "runai",
            "cloud",
        ],
    )
};

/// For the message about one of these in a section.
pub static PLACE: Section = Section::plain(
    "the top level of a target",
    &[
        "kubeconfig",
        "context",
        "namespace",
        "base_url",
        "app_id",
        "project_id",
        "cluster_id",
        "user_email",
        "ca_file",
        "server_url",
        "app_secret",
    ],
);

pub fn read(document: &Node, reader: &mut Reader) -> TargetFile {
    let (mut target, mut kind, before) = (Settings::default(), None, reader.diagnostics.len());
    let mut app_secret = None;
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
            "ssh_key" => target.ssh_key = reader.text(node),
            "wandb" => target.wandb = super::wandb(node, reader),
            "allow_privileged" => target.allow_privileged = reader.yes_or_no(node).unwrap_or_default(),
            "projects" => target.projects = reader.texts(node),
            "approvers" => target.approvers = reader.texts(node),
            "allowed_mounts" => target.allowed_mounts = reader.texts(node),
            "allowed_patches" => target.allowed_patches = reader.texts(node),
            "approval" => target.approval = reader.parsed(node),
            "kubeconfig" => target.kubeconfig = reader.text(node),
            "context" => target.context = reader.text(node),
            "namespace" => target.namespace = reader.text(node),
            "base_url" => target.base_url = reader.text(node),
            "app_id" => target.app_id = reader.text(node),
            "project_id" => target.project_id = reader.text(node),
            "cluster_id" => target.cluster_id = reader.text(node),
            "user_email" => target.user_email = reader.text(node),
            "ca_file" => target.ca_file = reader.text(node),
            "server_url" => target.server_url = reader.text(node),
            "app_secret" => app_secret = reader.text(node),
            "folder" => target.folder = reader.text(node),
            "env" => target.env = reader.map(node, "env: {NCCL_DEBUG: WARN}", Reader::text),
            "image" => target.image = reader.text(node),
            "engine" => target.engine = reader.parsed(node),
            "artifact_store" => target.artifact_store = reader.text(node),
            "network" => target.network = reader.parsed_with(node, network),
            "check_in" => target.check_in = reader.parsed(node),
            "lease" => target.lease = reader.parsed(node),
            "preempt" => target.preempt = reader.yes_or_no(node).unwrap_or_default(),
            "checkpoint_every" => target.checkpoint_every = reader.parsed(node),
            "monitor_interval" => target.monitor_interval = reader.parsed(node),
            "output_path" => target.output_path = reader.text(node),
            "hf_home" => target.hf_home = reader.text(node),
            "reports" => target.reports = system::reports(node, reader),
            "data_repository" => target.data_repository = system::repository(node, reader),
            "slurm" => target.slurm = batch::slurm(node, reader),
            "lsf" => target.lsf = batch::lsf(node, reader),
            "kubernetes" => target.kubernetes = kubernetes::read(node, reader),
            "runai" => target.runai = kubernetes::runai(node, reader),
            "cloud" => *target.cloud = cloud::read(node, reader),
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
    TargetFile { settings: target, app_secret, ..TargetFile::default() }
}

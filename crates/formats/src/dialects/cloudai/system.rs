//! System files, which become targets.

use indexmap::IndexMap;
use towline_core::{
    BadValue, Period,
    batch::{GresStyle, Groups, Lsf, Slurm},
    name::slug,
    target::{Engine, Repository, Settings, TargetType},
    words::place_among,
};

use super::host_lists;
use crate::{
    TargetFile,
    reader::{Reader, Section},
    tree::{Node, Value},
};

macro_rules! system {
    ($name:literal, [$($key:literal),*]) => {
        Section::plain($name, &["name", "scheduler", "install_path", "output_path", "hf_home_path", "global_env_vars", "monitor_interval", $($key),*])
    };
}

/// Each scheduler's keys, and those of them that it must have.
static SCHEDULERS: [(&str, Section, &[&str]); 5] = [
    (
        "slurm",
        system!(
            "a Slurm system",
            [
                "default_partition",
                "partitions",
                "account",
                "distribution",
                "mpi",
                "gpus_per_node",
                "ntasks_per_node",
                "cache_docker_images_locally",
                "extra_srun_args",
                "extra_sbatch_args",
                "container_mount_home",
                "data_repository",
                "reports",
                "extra_transient_status_errors",
                "status_retry_pause_seconds"
            ]
        ),
        &["default_partition", "partitions"],
    ),
    ("lsf", system!("an LSF system", ["queues", "account", "project_name", "default_queue", "app", "os_version"]), &[]),
    ("standalone", system!("a standalone system", []), &[]),
    (
        "kubernetes",
        system!("a Kubernetes system", ["kube_config_path", "default_namespace", "gpus_per_node", "use_host_network"]),
        &["kube_config_path", "default_namespace"],
    ),
    (
        "runai",
        system!(
            "a Run:ai system",
            ["base_url", "app_id", "app_secret", "project_id", "cluster_id", "user_email", "gpus_per_node", "nodes"]
        ),
        &["base_url", "app_id", "app_secret", "project_id", "cluster_id", "user_email"],
    ),
];
static PARTITION: Section = Section::plain("a partition or queue", &["name", "groups"]);
static GROUP: Section = Section::plain("a group", &["name", "nodes"]);
static REPORTS: Section = Section::plain(
    "`reports`",
    &[
        "per_test",
        "status",
        "dse",
        "tarball",
        "nccl_comparison",
        "osu_bench_comparison",
        "nixl_bench_summary",
        "nixl_ep_comparison",
        "ai_dynamo_comparison",
        "vllm_comparison",
        "sglang_comparison",
        "moe_benchmark_throughput",
    ],
);
static REPORT: Section = Section::plain("a report", &["enable", "group_by"]);
const USUAL_INTERVAL: Period = Period::seconds(60);
/// What CloudAI asks for on each node, unless the file says otherwise.
const KUBERNETES_GPUS: u32 = 1;
const RUNAI_GPUS: u32 = 8;

pub fn read(document: &Node, reader: &mut Reader) -> TargetFile {
    reader.require(document, &["name", "scheduler", "install_path", "output_path"], "the system");
    let known = |text: &str| {
        place_among(text, "scheduler", &SCHEDULERS.each_ref().map(|(name, ..)| *name)).map(|at| &SCHEDULERS[at])
    };
    reader.entries(document, "scheduler = \"slurm\"");
    let Some((scheduler, section, required)) =
        document.get("scheduler").and_then(|node| reader.parsed_with(node, known))
    else {
        return TargetFile::default();
    };
    reader.require(document, required, "the system");
    let mut file = TargetFile { is_foreign: true, ..TargetFile::default() };
    for (key, node) in reader.fields(document, section, "") {
        match key {
            "app_secret" => file.app_secret = reader.text(node),
            _ => setting(key, node, reader, &mut file.settings),
        }
    }
    let target = &mut file.settings;
    target.hf_home = target.hf_home.take().or(target.folder.as_ref().map(|folder| format!("{folder}/huggingface")));
    target.monitor_interval.get_or_insert(USUAL_INTERVAL);
    match *scheduler {
        "slurm" => {
            (target.kind, target.engine) = (TargetType::Slurm, Some(Engine::Pyxis));
            let slurm = &mut target.slurm;
            slurm.gres_style = slurm.gpus_per_node.map(|_| GresStyle::Both);
            let mut words =
                slurm.extra_srun_args.iter().flat_map(|line| line.split([' ', '='])).filter(|word| !word.is_empty());
            slurm.reservation = words.find(|word| *word == "--reservation").and_then(|_| words.next()).map(Into::into);
        }
        "lsf" => (target.kind, target.lsf.account) = (TargetType::Lsf, target.slurm.account.take()),
        other => {
            // These need nothing installed, and only Run:ai has to be asked how its jobs are.
            let (gpus, interval) = (target.slurm.gpus_per_node.take(), target.monitor_interval.take());
            (target.kind, target.folder) = (other.parse().unwrap_or(TargetType::Local), None);
            if target.has_pods() {
                // The paths are those of the machine that runs CloudAI, and no pod sees them.
                (target.output_path, target.hf_home) = (None, None);
            }
            match target.kind {
                TargetType::Kubernetes => target.kubernetes.gpus_per_node = gpus.or(Some(KUBERNETES_GPUS)),
                TargetType::RunAi => {
                    (target.runai.gpus_per_node, target.monitor_interval) = (gpus.or(Some(RUNAI_GPUS)), interval)
                }
                _ => {}
            }
            let cards = target.env.shift_remove("CUDA_VISIBLE_DEVICES");
            file.warnings.extend(
                cards.map(|_| "CUDA_VISIBLE_DEVICES is left out, since each job is given GPUs of its own".into()),
            );
        }
    }
    if reader.diagnostics.is_empty() {
        reader.check_target(&file.settings, |path| document.locate(&[own_key(path).into()]));
    }
    file
}

fn setting(key: &str, node: &Node, reader: &mut Reader, target: &mut Settings) {
    let seconds = |reader: &mut Reader| reader.count(node).map(|seconds| Period::seconds(seconds.into()));
    let (slurm, lsf) = (&mut target.slurm, &mut target.lsf);
    match key {
        "name" => target.name = slug(&reader.text(node).unwrap_or_default()),
        "install_path" => target.folder = reader.text(node),
        "output_path" => target.output_path = reader.text(node),
        "hf_home_path" => target.hf_home = reader.text(node),
        "global_env_vars" => target.env = reader.map(node, "NCCL_DEBUG = \"WARN\"", Reader::text),
        "monitor_interval" => {
            target.monitor_interval = seconds(reader).map(|period| period.clamp(Period(100), Period::seconds(3600)))
        }
        "reports" => target.reports = reports(node, reader),
        "data_repository" => target.data_repository = repository(node, reader),
        "default_partition" => slurm.partition = reader.text(node),
        "partitions" => slurm.groups = groups(node, reader),
        "account" => slurm.account = reader.text(node),
        "distribution" => slurm.distribution = reader.text(node),
        "mpi" => slurm.mpi = reader.text(node),
        "gpus_per_node" => slurm.gpus_per_node = reader.count(node),
        "ntasks_per_node" => slurm.ntasks_per_node = reader.count(node),
        "cache_docker_images_locally" => slurm.cache_images = reader.yes_or_no(node),
        "extra_srun_args" => slurm.extra_srun_args = reader.texts(node),
        "extra_sbatch_args" => slurm.extra_sbatch_args = reader.texts(node),
        "container_mount_home" => slurm.container_mount_home = reader.yes_or_no(node),
        "extra_transient_status_errors" => slurm.extra_transient_status_errors = reader.texts(node),
        "status_retry_pause_seconds" => slurm.status_retry_pause = seconds(reader),
        "queues" => lsf.groups = groups(node, reader),
        "project_name" => lsf.project = reader.text(node),
        "default_queue" => lsf.queue = reader.text(node),
        "app" => lsf.app = reader.text(node),
        "os_version" => lsf.os_version = reader.text(node),
        "kube_config_path" => target.kubeconfig = reader.text(node).filter(|path| !path.trim().is_empty()),
        "default_namespace" => target.namespace = reader.text(node),
        "use_host_network" => target.kubernetes.host_network = reader.yes_or_no(node),
        "base_url" => target.base_url = reader.text(node),
        "app_id" => target.app_id = reader.text(node),
        "project_id" => target.project_id = reader.text(node),
        "cluster_id" => target.cluster_id = reader.text(node),
        "user_email" => target.user_email = reader.text(node),
        "nodes" => node.items().iter().for_each(|item| _ = reader.entries(item, "[[nodes]]")),
        _ => drop(reader.text(node)),
    }
}

/// A system's settings, and those of the target that it updates for which the file has no field.
pub fn system_over(file: Settings, before: Settings) -> Settings {
    let (slurm, lsf) = (before.slurm, before.lsf);
    Settings {
        description: before.description,
        hosts: before.hosts,
        ssh_config: before.ssh_config,
        image: before.image,
        engine: before.engine.or(file.engine),
        artifact_store: before.artifact_store,
        network: before.network,
        check_in: before.check_in,
        checkpoint_every: before.checkpoint_every,
        kubeconfig: file.kubeconfig.or(before.kubeconfig),
        context: before.context,
        ca_file: before.ca_file,
        server_url: before.server_url,
        kubernetes: file.kubernetes.over(&before.kubernetes),
        runai: file.runai.over(&before.runai),
        slurm: Slurm {
            qos: slurm.qos,
            constraint: slurm.constraint,
            nodelist: slurm.nodelist,
            exclude: slurm.exclude,
            time_limit: slurm.time_limit,
            ..file.slurm
        },
        lsf: Lsf {
            hosts: lsf.hosts,
            exclude: lsf.exclude,
            gpus_per_node: lsf.gpus_per_node,
            time_limit: lsf.time_limit,
            memory_per_slot: lsf.memory_per_slot,
            extra_bsub_args: lsf.extra_bsub_args,
            ..file.lsf
        },
        ..file
    }
}

/// What the file calls a target's setting.
fn own_key(path: &[String]) -> &str {
    match path.last().map_or("", String::as_str) {
        "env" => "global_env_vars",
        "folder" => "install_path",
        "hf_home" => "hf_home_path",
        "kubeconfig" => "kube_config_path",
        "namespace" => "default_namespace",
        "partition" => "default_partition",
        "queue" => "default_queue",
        "project" => "project_name",
        "reservation" => "extra_srun_args",
        "groups" if path[0] == "lsf" => "queues",
        "groups" => "partitions",
        same => same,
    }
}

fn groups(partitions: &Node, reader: &mut Reader) -> Groups {
    let mut groups = Groups::new();
    let name =
        |node: &Node, reader: &mut Reader| node.get("name").and_then(|name| reader.text(name)).unwrap_or_default();
    for partition in partitions.items() {
        reader.fields(partition, &PARTITION, "[[partitions]]");
        reader.require(partition, &["name"], "this one");
        for group in partition.get("groups").map(Node::items).unwrap_or_default() {
            reader.fields(group, &GROUP, "[[partitions.groups]]");
            reader.require(group, &["name", "nodes"], "this group");
            let key = format!("{}:{}", name(partition, reader), name(group, reader));
            groups
                .entry(key)
                .or_default()
                .extend(group.get("nodes").map(|nodes| host_lists(nodes, reader)).unwrap_or_default());
        }
    }
    groups
}

/// Each is true or false, or a table with `enable`.
pub fn reports(node: &Node, reader: &mut Reader) -> IndexMap<String, bool> {
    let mut reports = IndexMap::new();
    for (name, report) in reader.fields(node, &REPORTS, "tarball = { enable = false }") {
        let switch = if matches!(report.value, Value::Map(_)) {
            reader.fields(report, &REPORT, "").into_iter().find(|(key, _)| *key == "enable").map(|(_, node)| node)
        } else {
            Some(report)
        };
        reports.extend(switch.and_then(|switch| reader.yes_or_no(switch)).map(|is_on| (name.into(), is_on)));
    }
    reports
}

pub fn repository(node: &Node, reader: &mut Reader) -> Option<Repository> {
    reader.entries(node, "endpoint = \"https://example.com/results\"");
    reader.require(node, &["endpoint"], "`data_repository`");
    let without_password = |text: &str| match text.split('/').nth(2) {
        Some(host) if host.contains('@') => {
            Err(BadValue("this URL holds a login, which would be stored and shown; take it out".into()))
        }
        _ => Ok(text.to_owned()),
    };
    let verify_certs = node.get("verify_certs").and_then(|switch| reader.yes_or_no(switch)).unwrap_or(true);
    Some(Repository { endpoint: reader.parsed_with(node.get("endpoint")?, without_password)?, verify_certs })
}

//! The `slurm` and `lsf` sections of jobs and targets.

use towline_core::batch::{Groups, Lsf, Slurm};

use crate::{
    reader::{Reader, Section},
    tree::Node,
};

pub static SLURM: Section = Section {
    synonyms: &[
        ("nodes", "nodelist"),
        ("exclude_nodes", "exclude"),
        ("time", "time_limit"),
        ("queue", "partition"),
        ("gres", "gres_style"),
        ("cache_docker_images_locally", "cache_images"),
    ],
    ..Section::plain("`slurm`", Slurm::KEYS)
};

pub static LSF: Section = Section {
    synonyms: &[
        ("host_group", "hosts"),
        ("host_groups", "hosts"),
        ("nodelist", "hosts"),
        ("partition", "queue"),
        ("time", "time_limit"),
    ],
    ..Section::plain("`lsf`", Lsf::KEYS)
};

fn groups(node: &Node, reader: &mut Reader) -> Groups {
    reader.map(node, "groups: {\"gpu:rack1\": \"node[01-08]\"}", |reader, hosts| Some(reader.texts(hosts)))
}

pub fn slurm(node: &Node, reader: &mut Reader) -> Slurm {
    let mut slurm = Slurm::default();
    for (key, node) in reader.fields(node, &SLURM, "slurm: {partition: gpu}") {
        match key {
            "partition" => slurm.partition = reader.text(node),
            "account" => slurm.account = reader.text(node),
            "qos" => slurm.qos = reader.text(node),
            "reservation" => slurm.reservation = reader.text(node),
            "constraint" => slurm.constraint = reader.text(node),
            "gpus_per_node" => slurm.gpus_per_node = reader.count(node),
            "gres_style" => slurm.gres_style = reader.parsed(node),
            "ntasks_per_node" => slurm.ntasks_per_node = reader.count(node),
            "distribution" => slurm.distribution = reader.text(node),
            "mpi" => slurm.mpi = reader.text(node),
            "nodelist" => slurm.nodelist = reader.texts(node),
            "time_limit" => slurm.time_limit = reader.parsed(node),
            "launch" => slurm.launch = reader.parsed(node),
            "container_mount_home" => slurm.container_mount_home = reader.yes_or_no(node),
            "cache_images" => slurm.cache_images = reader.yes_or_no(node),
            "groups" => slurm.groups = groups(node, reader),
            "status_retry_pause" => slurm.status_retry_pause = reader.parsed(node),
            "exclude" => slurm.exclude = reader.texts(node),
            "extra_sbatch_args" => slurm.extra_sbatch_args = reader.texts(node),
            "extra_srun_args" => slurm.extra_srun_args = reader.texts(node),
            "extra_transient_status_errors" => slurm.extra_transient_status_errors = reader.texts(node),
            _ => unreachable!("`{key}` is listed but not read"),
        }
    }
    slurm
}

pub fn lsf(node: &Node, reader: &mut Reader) -> Lsf {
    let mut lsf = Lsf::default();
    for (key, node) in reader.fields(node, &LSF, "lsf: {queue: gpu}") {
        match key {
            "queue" => lsf.queue = reader.text(node),
            "project" => lsf.project = reader.text(node),
            "account" => lsf.account = reader.text(node),
            "app" => lsf.app = reader.text(node),
            "os_version" => lsf.os_version = reader.text(node),
            "hosts" => lsf.hosts = reader.texts(node),
            "gpus_per_node" => lsf.gpus_per_node = reader.count(node),
            "time_limit" => lsf.time_limit = reader.parsed(node),
            "launch" => lsf.launch = reader.parsed(node),
            "memory_per_slot" => lsf.memory_per_slot = reader.yes_or_no(node),
            "groups" => lsf.groups = groups(node, reader),
            "exclude" => lsf.exclude = reader.texts(node),
            "extra_bsub_args" => lsf.extra_bsub_args = reader.texts(node),
            _ => unreachable!("`{key}` is listed but not read"),
        }
    }
    lsf
}

//! What jobs and targets can say to a cluster on the command line. The doc comments are the help.

use clap::Args;
use towline_core::{
    Period,
    job::options::{
        batch::{GresStyle, Groups, Launch, Lsf, Slurm, TimeLimit},
        kubernetes::{Kubernetes, Scheduler},
        runai::RunAi,
    },
};

use super::heading::{CLUSTER, LSF, PODS, SLURM};

#[derive(Args)]
#[command(next_help_heading = CLUSTER)]
pub struct ClusterFlags {
    /// Slurm's partition, or the queue of LSF, Volcano or Kueue
    #[arg(long, visible_alias = "queue", value_name = "NAME")]
    partition: Option<String>,
    /// The account that the cluster charges
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    /// What a job gets that asks for no GPU
    #[arg(long, value_name = "N")]
    gpus_per_node: Option<u32>,
    /// Hosts such as gpu[01-04], an LSF host group, or PARTITION:GROUP:N
    #[arg(long, visible_alias = "host-group", value_name = "HOSTS")]
    nodelist: Vec<String>,
    /// Hosts to keep away from
    #[arg(long, alias = "exclude-nodes", value_name = "HOSTS")]
    exclude: Vec<String>,
    /// Name a group of hosts
    #[arg(long, value_name = "PARTITION:GROUP=HOSTS", value_parser = group)]
    group: Vec<(String, String)>,
    /// The time to ask the scheduler for [default: the job's max duration]
    #[arg(long, alias = "time", value_name = "TIME")]
    time_limit: Option<TimeLimit>,
    /// With `once` the job runs on its first node alone, and calls srun or blaunch itself
    #[arg(long, value_name = "HOW")]
    launch: Option<Launch>,

    /// As `sbatch --qos` takes it
    #[arg(long, help_heading = SLURM, value_name = "NAME")]
    qos: Option<String>,
    /// The cluster, where the login node serves several
    #[arg(long, help_heading = SLURM, value_name = "NAME")]
    slurm_cluster: Option<String>,
    /// As `sbatch --reservation` takes it
    #[arg(long, help_heading = SLURM, value_name = "NAME")]
    reservation: Option<String>,
    /// As `sbatch --constraint` takes it
    #[arg(long, help_heading = SLURM, value_name = "FEATURES")]
    constraint: Option<String>,
    #[arg(long, help_heading = SLURM, value_name = "STYLE", help = "How GPUs are asked for: gres, gpus_per_node, both or none [default: gres]")]
    gres_style: Option<GresStyle>,
    /// As `sbatch --ntasks-per-node` takes it
    #[arg(long, help_heading = SLURM, value_name = "N")]
    ntasks_per_node: Option<u32>,
    /// As `sbatch --distribution` takes it
    #[arg(long, help_heading = SLURM, value_name = "METHOD")]
    distribution: Option<String>,
    /// As `srun --mpi` takes it
    #[arg(long, help_heading = SLURM, value_name = "TYPE")]
    mpi: Option<String>,
    /// One more #SBATCH line
    #[arg(long, help_heading = SLURM, alias = "extra-sbatch-args", allow_hyphen_values = true, value_name = "OPTION")]
    sbatch_arg: Vec<String>,
    /// More options for srun
    #[arg(long, help_heading = SLURM, alias = "extra-srun-args", allow_hyphen_values = true, value_name = "OPTIONS")]
    srun_arg: Vec<String>,
    /// Let containers see the home folder
    #[arg(long, help_heading = SLURM)]
    container_mount_home: bool,
    /// Import each image once, to the shared file system
    #[arg(long, help_heading = SLURM)]
    cache_images: bool,

    /// As `bsub -P` takes it
    #[arg(long, help_heading = LSF, value_name = "NAME")]
    lsf_project: Option<String>,
    /// As `bsub -app` takes it
    #[arg(long, help_heading = LSF, value_name = "PROFILE")]
    app: Option<String>,
    /// The host group of that system
    #[arg(long, help_heading = LSF, value_name = "GROUP")]
    os_version: Option<String>,
    /// The site counts reserved memory for each slot
    #[arg(long, help_heading = LSF)]
    memory_per_slot: bool,
    /// One more #BSUB line
    #[arg(long, help_heading = LSF, alias = "extra-bsub-args", allow_hyphen_values = true, value_name = "OPTION")]
    bsub_arg: Vec<String>,

    /// default or volcano
    #[arg(long, help_heading = PODS)]
    scheduler: Option<Scheduler>,
    /// The pods' priority class
    #[arg(long, help_heading = PODS, value_name = "NAME")]
    priority_class: Option<String>,
    /// The pods' service account
    #[arg(long, help_heading = PODS, value_name = "NAME")]
    service_account: Option<String>,
    /// A label that the nodes must have
    #[arg(long, help_heading = PODS, value_name = "K=V", value_parser = label)]
    node_selector: Vec<(String, String)>,
    /// The extended resource that InfiniBand devices are counted in
    #[arg(long, help_heading = PODS, value_name = "RESOURCE")]
    ib_device: Option<String>,
    /// A volume claim for checkpoints, which also lets pods restart without the server
    #[arg(long, help_heading = PODS, value_name = "NAME")]
    pvc: Option<String>,
    /// An image with sh, for jobs whose own has none
    #[arg(long, help_heading = PODS, value_name = "IMAGE")]
    helper_image: Option<String>,
    /// How long a pod waits for the server [default: 6h]
    #[arg(long, help_heading = PODS, value_name = "TIME")]
    collect_within: Option<Period>,
    /// How long a pod may keep failing to start [default: 3m], or a rented machine may take [default: 20m]
    #[arg(long, help_heading = PODS, value_name = "TIME")]
    start_timeout: Option<Period>,
}

fn group(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, hosts)| (name.into(), hosts.into())).ok_or("write it as gpu:rack1=node[01-08]")
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write it as zone=a")
}

impl ClusterFlags {
    fn groups(&self) -> Groups {
        self.group.iter().map(|(name, hosts)| (name.clone(), vec![hosts.clone()])).collect()
    }

    /// Without `shared`, only what the other system does not have.
    pub fn slurm(&self, shared: bool) -> Slurm {
        let own = Slurm {
            cluster: self.slurm_cluster.clone(),
            qos: self.qos.clone(),
            reservation: self.reservation.clone(),
            constraint: self.constraint.clone(),
            gres_style: self.gres_style,
            ntasks_per_node: self.ntasks_per_node,
            distribution: self.distribution.clone(),
            mpi: self.mpi.clone(),
            extra_sbatch_args: self.sbatch_arg.clone(),
            extra_srun_args: self.srun_arg.clone(),
            container_mount_home: self.container_mount_home.then_some(true),
            cache_images: self.cache_images.then_some(true),
            ..Slurm::default()
        };
        if !shared {
            return own;
        }
        Slurm {
            partition: self.partition.clone(),
            account: self.account.clone(),
            gpus_per_node: self.gpus_per_node,
            nodelist: self.nodelist.clone(),
            exclude: self.exclude.clone(),
            groups: self.groups(),
            time_limit: self.time_limit,
            launch: self.launch,
            ..own
        }
    }

    /// Likewise.
    pub fn kubernetes(&self, shared: bool) -> Kubernetes {
        let own = Kubernetes {
            scheduler: self.scheduler,
            service_account: self.service_account.clone(),
            node_selector: self.node_selector.iter().cloned().collect(),
            ib_device: self.ib_device.clone(),
            helper_image: self.helper_image.clone(),
            collect_within: self.collect_within,
            start_timeout: self.start_timeout,
            ..Kubernetes::default()
        };
        let RunAi { priority_class, gpus_per_node, pvc, .. } = if shared { self.runai(true) } else { return own };
        Kubernetes { queue: self.partition.clone(), priority_class, gpus_per_node, pvc, ..own }
    }

    /// It has nothing of its own, so without `shared` it gets what no batch system has.
    pub fn runai(&self, shared: bool) -> RunAi {
        let gpus_per_node = self.gpus_per_node.filter(|_| shared);
        RunAi { priority_class: self.priority_class.clone(), pvc: self.pvc.clone(), gpus_per_node, ..RunAi::default() }
    }

    /// Likewise.
    pub fn lsf(&self, shared: bool) -> Lsf {
        let own = Lsf {
            project: self.lsf_project.clone(),
            app: self.app.clone(),
            os_version: self.os_version.clone(),
            memory_per_slot: self.memory_per_slot.then_some(true),
            extra_bsub_args: self.bsub_arg.clone(),
            ..Lsf::default()
        };
        if !shared {
            return own;
        }
        let Slurm { partition, account, gpus_per_node, nodelist, exclude, groups, time_limit, launch, .. } =
            self.slurm(true);
        Lsf { queue: partition, account, gpus_per_node, hosts: nodelist, exclude, groups, time_limit, launch, ..own }
    }
}

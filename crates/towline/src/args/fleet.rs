//! The commands that an admin sets machines up with. The doc comments are the help.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use towline_core::{
    Period,
    target::kind::{Engine, TargetType},
};

use super::heading::{PODS, RUNAI};

#[derive(Subcommand)]
pub enum TargetsCommand {
    /// Make a target
    Create {
        /// Lowercase letters, digits and hyphens
        #[arg(long)]
        name: String,
        #[arg(long = "type", value_name = "TYPE", help = format!("dedicated (the default: machines that dial in), local, ssh, slurm, lsf, kubernetes, runai, {}", super::clouds_in_words()))]
        named: Option<TargetType>,
        /// dedicated, or on-demand for a cloud
        #[arg(long)]
        kind: Option<super::TargetKind>,
        #[command(flatten)]
        settings: Box<TargetFlags>,
    },
    /// Make or update a target from a file. Flags add what the file cannot say, such as `--host`
    Import {
        file: PathBuf,
        /// [default: the file's]
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        settings: Box<TargetFlags>,
    },
    /// List the targets
    #[command(visible_alias = "ls")]
    List,
    /// Show a target with its nodes
    Show { target: String },
    /// Change a target's settings. Running jobs go on
    Update {
        target: String,
        #[command(flatten)]
        settings: Box<TargetFlags>,
        /// Take a setting away: image, lease, env.NAME, slurm.qos
        #[arg(long, value_name = "SETTING")]
        unset: Vec<String>,
    },
    /// Delete a target with its nodes and secrets
    Delete {
        target: String,
        /// Also if it has runs. They are killed, or given up if their node is offline
        #[arg(long)]
        force: bool,
    },
    /// Reach each of a target's nodes, run a small job on its cluster, or ask its cloud, and say what is wrong
    Test { target: String },
    /// List a cloud target's launches, with their cost and why each ended
    Instances { target: String },
    /// Let a machine join a dedicated target
    #[command(subcommand)]
    RegistrationCode(CodeCommand),
}

#[derive(Subcommand)]
pub enum CodeCommand {
    /// Print a code that works once
    Create {
        #[arg(long)]
        target: String,
        /// [default: 1h]
        #[arg(long, value_name = "TIME")]
        expires_in: Option<Period>,
    },
}

#[derive(Args)]
pub struct TargetFlags {
    #[arg(long, value_name = "TEXT")]
    pub description: Option<String>,
    /// An SSH host or a cluster's login node, as ssh takes it. In an update, these replace the earlier ones
    #[arg(long, value_delimiter = ',')]
    pub host: Vec<String>,
    /// The server's ssh reads this file instead of ~/.ssh/config
    #[arg(long, value_name = "FILE")]
    pub ssh_config: Option<PathBuf>,
    /// The private key for SSH hosts; on a cloud, one that may also log in to its machines
    #[arg(long, value_name = "FILE")]
    pub ssh_key: Option<PathBuf>,
    /// Track every training with Weights & Biases, in this project
    #[arg(long, value_name = "NAME")]
    pub wandb_project: Option<String>,
    #[arg(long, value_name = "NAME")]
    pub wandb_entity: Option<String>,
    /// Let jobs ask for containers with every right over their node
    #[arg(long, num_args = 0..=1, default_missing_value = "true", value_name = "BOOL")]
    pub allow_privileged: Option<bool>,
    /// How users' jobs are kept apart: `on`, `logins` for each user's own SSH login, or `off` for one account [default: on]
    #[arg(long, value_name = "HOW")]
    pub isolation: Option<towline_core::team::tenant::Isolation>,
    /// Where SSH hosts and clusters keep code, checkpoints and logs [default: ~/.towline/nodes]
    #[arg(long, value_name = "DIR")]
    pub folder: Option<String>,
    /// A variable for every job. $NAME in its value is expanded on the node
    #[arg(short, long, value_name = "K=V")]
    pub env: Vec<String>,
    /// The image of jobs that name none
    #[arg(long)]
    pub image: Option<String>,
    /// docker, podman, apptainer or pyxis [default: the first that works]
    #[arg(long)]
    pub engine: Option<Engine>,
    /// Put outputs in a bucket: `s3://BUCKET/PREFIX`, or likewise `gs://` or `az://`
    #[arg(long, value_name = "URL")]
    pub artifact_store: Option<String>,
    /// The network that a run's nodes talk over: 10.0.0.0/24
    #[arg(long, value_name = "CIDR", value_parser = super::network)]
    pub network: Option<ipnet::IpNet>,
    /// How often nodes are asked for a word; after three silences one is offline [default: 10s]
    #[arg(long, value_name = "TIME")]
    pub check_in: Option<Period>,
    /// Kill a job whose node is out of contact this long, so that it can be retried elsewhere
    #[arg(long, value_name = "TIME")]
    pub lease: Option<Period>,
    /// Let `high` runs take the capacity of `low` ones, which go back to the queue
    #[arg(long, num_args = 0..=1, default_missing_value = "true", value_name = "BOOL")]
    pub preempt: Option<bool>,
    /// The least time between two copies of a checkpoint; 0 for only at the end [default: each save]
    #[arg(long, value_name = "TIME")]
    pub checkpoint_every: Option<Period>,
    /// How often a cluster's scheduler is asked about its jobs [default: 20s]
    #[arg(long, alias = "poll-interval", value_name = "TIME")]
    pub monitor_interval: Option<Period>,
    /// Where runs get their output folders, on a cluster or this machine
    #[arg(long, value_name = "DIR")]
    pub output_path: Option<String>,
    #[arg(long, value_name = "DIR", help = "Every job's HF_HOME, which containers see too")]
    pub hf_home: Option<String>,
    /// On the server's machine [default: kubectl's, or the account of the server's own pod]
    #[arg(long, help_heading = PODS, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// [default: the one that is current now]
    #[arg(long, help_heading = PODS, value_name = "NAME")]
    pub context: Option<String>,
    /// [default: the one named like each run's project]
    #[arg(long, help_heading = PODS, value_name = "NAME")]
    pub namespace: Option<String>,
    /// The control plane
    #[arg(long, help_heading = RUNAI, value_name = "URL")]
    pub base_url: Option<String>,
    #[arg(long, help_heading = RUNAI, value_name = "ID")]
    pub app_id: Option<String>,
    #[arg(long, help_heading = RUNAI, value_name = "SECRET", help = "It is sealed, and never shown [default for a new target: $RUNAI_APP_SECRET]")]
    pub app_secret: Option<String>,
    /// The project's id or name
    #[arg(long, help_heading = RUNAI, value_name = "ID")]
    pub project_id: Option<String>,
    /// [default: the project's]
    #[arg(long, help_heading = RUNAI, value_name = "ID")]
    pub cluster_id: Option<String>,
    /// Noted on each workload
    #[arg(long, help_heading = RUNAI, value_name = "ADDRESS")]
    pub user_email: Option<String>,
    /// A private authority's certificate, on the server's machine
    #[arg(long, help_heading = RUNAI, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// Where pods reach this server, for code, outputs and secrets
    #[arg(long, help_heading = RUNAI, value_name = "URL")]
    pub server_url: Option<String>,
    #[command(flatten)]
    pub policy: super::PolicyFlags,
    #[command(flatten)]
    pub queue: super::QueueFlags,
    #[command(flatten)]
    pub cluster: super::ClusterFlags,
    #[command(flatten)]
    pub cloud: super::CloudFlags,
}

#[derive(Subcommand)]
pub enum NodesCommand {
    /// Let a node finish its runs, and give it no new ones
    Drain {
        node: String,
        /// Only this GPU: its number or its UUID
        #[arg(long, value_name = "N")]
        gpu: Option<String>,
        /// The same as `nodes resume`
        #[arg(long)]
        undo: bool,
    },
    /// Let a drained node, or a drained or sick GPU, take work again
    #[command(alias = "undrain")]
    Resume {
        node: String,
        /// Only this GPU: its number or its UUID
        #[arg(long, value_name = "N")]
        gpu: Option<String>,
    },
    /// Set a node's labels, which `--label` and `resources.labels` choose by
    Label {
        node: String,
        /// KEY=VALUE, or KEY- to take one away
        #[arg(required = true, value_name = "LABEL")]
        labels: Vec<String>,
    },
    /// Remove a node, and revoke its agent's credential
    #[command(visible_alias = "revoke")]
    Remove {
        node: String,
        /// Also if it has runs. They are killed, or given up if their node is offline
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
pub struct SecretsArgs {
    #[command(subcommand)]
    pub command: SecretsCommand,
    /// The target that the secrets belong to. Or give --project, whose value wins
    #[arg(long, global = true)]
    pub target: Option<String>,
    /// They are your own: only your runs get them, in every project, and their value wins
    #[arg(long, global = true)]
    pub mine: bool,
}

#[derive(Subcommand)]
pub enum SecretsCommand {
    /// Set or rotate secrets
    Set {
        /// With a name alone, the value is asked for or read from stdin. With none, stdin has K=V lines
        #[arg(value_name = "K=V")]
        pairs: Vec<String>,
        /// A file of K=V lines; or, after a name alone, that secret's value
        #[arg(long, visible_alias = "from-file", alias = "env-file")]
        file: Option<PathBuf>,
        /// Replace a key of W&B or of a cloud also by one that is invalid
        #[arg(long)]
        force: bool,
    },
    /// List the names. Values are never shown
    #[command(visible_alias = "ls")]
    List,
    /// Delete secrets
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Ask nothing
        #[arg(short, long, hide = true)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct LoginArgs {
    /// The server's URL
    #[arg(required_unless_present = "flag")]
    pub server: Option<String>,
    #[arg(long = "server", id = "flag", hide = true, conflicts_with = "server")]
    pub flag: Option<String>,
    /// Otherwise it is read from stdin, or you sign on, or it is asked for. `-` always asks
    #[arg(long, env = "TOWLINE_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// Sign on through the server's provider, without looking for a token
    #[arg(long)]
    pub sign_on: bool,
    /// Sign on, and trust the server's own certificate by this fingerprint, which `sign-on show` gives
    #[arg(long, value_name = "HEX")]
    pub fingerprint: Option<String>,
    /// Allow plain HTTP to another machine
    #[arg(long)]
    pub insecure_http: bool,
}

#[derive(Args)]
pub struct AgentArgs {
    /// The server's URL. It is remembered
    #[arg(long, value_name = "URL")]
    pub server: Option<String>,
    /// A registration code. Only the first start needs one
    #[arg(long, env = "TOWLINE_CODE", hide_env_values = true)]
    pub code: Option<String>,
    /// The node's name when it joins [default: its host name]
    #[arg(long)]
    pub name: Option<String>,
    /// Where a run's other nodes reach this one. It is remembered
    #[arg(long, value_name = "IP")]
    pub address: Option<String>,
    /// Allow plain HTTP to another machine
    #[arg(long)]
    pub insecure_http: bool,
    /// Run jobs as this account, which cannot read the agent's credential. It is remembered
    #[arg(long, value_name = "USER")]
    pub run_as: Option<String>,
    /// Where that account keeps code, checkpoints and logs [default: .towline/agent in its home]
    #[arg(long, value_name = "DIR", requires = "run_as")]
    pub folder: Option<PathBuf>,
    /// Go on as a systemd unit, which starts at boot [default: system for root, otherwise user]
    #[arg(long, value_name = "SCOPE", num_args = 0..=1, default_missing_value = "auto", hide_possible_values = true)]
    pub install: Option<UnitScope>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum UnitScope {
    Auto,
    System,
    User,
}

//! The commands and their flags. The doc comments are the help.

mod clouds;
mod cluster;
mod fleet;
mod gateway;
pub mod heading;
mod metrics;
mod queue;
mod sign_on;
mod ssh;
mod team;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use towline_core::{Period, job::Priority};
use towline_formats::Dialect;

use crate::job_flags::JobFlags;

pub use clouds::*;
pub use cluster::ClusterFlags;
pub use fleet::*;
pub use gateway::{GatewayArgs, network};
pub use metrics::*;
pub use queue::*;
pub use sign_on::*;
pub use ssh::*;
pub use team::*;

/// One job file, any compute, nothing left running.
#[derive(Parser)]
#[command(
    name = "towline",
    version,
    max_term_width = 110,
    after_help = "RUN is a run's id, the start of its id, or the name of one of your own."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    #[arg(
        long,
        global = true,
        value_name = "NAME",
        help = "The project that runs are named and listed in [env: TOWLINE_PROJECT]"
    )]
    pub project: Option<String>,
    /// Print Towline's own words and errors as JSON too, one object on each line of stderr
    #[arg(long, global = true, hide_short_help = true)]
    pub json_messages: bool,
    /// Use this machine's own server, whatever the login
    #[arg(long, global = true, hide_short_help = true)]
    pub own_server: bool,
}

impl Global {
    pub fn project(&self) -> Option<String> {
        self.project.clone().or_else(|| variable("TOWLINE_PROJECT"))
    }
}

/// A variable that is set and not empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a towline.yaml for the project in this folder
    Init {
        /// The Python or shell script to run [default: the one that looks most like a training]
        script: Option<String>,
    },
    /// Submit a job and follow it; exits with the job's exit code
    Run(Box<RunArgs>),
    /// List the runs that are queued or going, or those of a sweep, a workflow or a service
    #[command(visible_alias = "ls")]
    Ps(PsArgs),
    /// Print the id of a sweep's winner
    Best { sweep: String },
    /// Show one run
    Status { run: String },
    /// Print a run's output
    Logs(LogsArgs),
    /// Print or plot what a run has measured, such as its loss
    Metrics(MetricsArgs),
    /// Say why a run waits or why it failed, and what to do
    Why { run: String },
    /// List what has happened to a run
    Events { run: String },
    /// Wait for runs to finish; exits with the first failing one's exit code
    Wait {
        #[arg(required = true, value_name = "RUN")]
        runs: Vec<String>,
        /// Give up after this long, with exit code 124. The runs go on
        #[arg(long, value_name = "TIME")]
        timeout: Option<Period>,
    },
    /// Stop runs: SIGTERM, then SIGKILL after the grace period
    Cancel {
        #[arg(required_unless_present = "all", conflicts_with = "all", value_name = "RUN")]
        runs: Vec<String>,
        /// Every run of yours that `towline ps` lists; for an admin, everyone's
        #[arg(long)]
        all: bool,
        /// SIGKILL at once
        #[arg(long)]
        now: bool,
        /// Do not wait for word from nodes that are out of contact. They kill it when they are back
        #[arg(long)]
        force: bool,
    },
    /// Keep queued runs from starting. Of a sweep or a workflow, what has begun goes on
    Hold {
        #[arg(required = true, value_name = "RUN")]
        runs: Vec<String>,
    },
    /// Let held runs start
    Release {
        #[arg(required = true, value_name = "RUN")]
        runs: Vec<String>,
    },
    /// Give queued runs another priority
    Update {
        #[arg(required = true, value_name = "RUN")]
        runs: Vec<String>,
        /// high, medium or low
        #[arg(long)]
        priority: Priority,
    },
    /// Queue a failed or cancelled run again, with its checkpoints; go on with a workflow; or restart a service's replicas
    Retry {
        run: String,
        /// Also if its node is out of contact, where it may still be running
        #[arg(long)]
        force: bool,
    },
    /// Delete finished runs with their logs, checkpoints and outputs
    Rm {
        #[arg(required = true, value_name = "RUN")]
        runs: Vec<String>,
        /// Also if a node has the only copy of outputs that failed to arrive
        #[arg(long)]
        force: bool,
    },
    /// Fetch a run's outputs; a sweep or a workflow gets a folder for each member. Exits with 1 unless all have come
    Outputs {
        run: String,
        /// Only these files and folders
        #[arg(value_name = "PATH")]
        paths: Vec<PathBuf>,
        /// [default: NAME-ID]
        #[arg(long, value_name = "DIR")]
        to: Option<PathBuf>,
        /// Only list them
        #[arg(long, conflicts_with = "to")]
        list: bool,
        /// Its checkpoint instead, with the files of all its nodes
        #[arg(long)]
        checkpoints: bool,
        /// The checkpoint with this number [default: the current one]
        #[arg(long, value_name = "N", requires = "checkpoints")]
        generation: Option<u32>,
        /// Also the files that it left in its copy of the workdir, without naming them in `outputs`
        #[arg(long, conflicts_with = "checkpoints")]
        all: bool,
    },
    /// List the generations of a run's checkpoint
    Checkpoints { run: String },
    /// Wait for room, and open a shell there. The run ends with it
    Shell(Box<ShellArgs>),
    /// Go back to the terminal of a shell, or of a run that was started with -it
    Attach { run: String },
    /// Run a command, or a shell, beside a job, once that runs
    Exec {
        run: String,
        /// The node's rank [default: 0]
        #[arg(long, value_name = "N")]
        node: Option<u32>,
        #[arg(trailing_var_arg = true)]
        command: Vec<String>,
    },
    #[command(flatten)]
    Ssh(SshCommand),
    /// Reach a port of a running job; prints the address on this machine
    PortForward {
        run: String,
        /// PORT, or LOCAL:REMOTE
        port: String,
        /// The node's rank [default: 0]
        #[arg(long, value_name = "N")]
        node: Option<u32>,
    },
    /// Show the GPU, CPU and memory use of running jobs, or the history of one
    Top {
        run: Option<String>,
        /// Print once, also at a terminal
        #[arg(long)]
        once: bool,
    },
    /// Print where each Python process of a run is, with equal stacks grouped and the odd rank named
    Stacks { run: String },
    /// List the GPUs, each with its state, its load and its holders
    Gpus,
    /// List the files of a workdir that would be shipped
    Files {
        #[arg(default_value = ".")]
        workdir: PathBuf,
    },
    /// List the machines and what is free on each, or change one
    Nodes {
        #[command(subcommand)]
        command: Option<NodesCommand>,
    },
    /// Manage the groups of machines that jobs run on
    #[command(subcommand)]
    Targets(TargetsCommand),
    /// Make the services, notebooks, pools, quotas and targets that files describe, or bring them up to date
    Apply(Box<ApplyArgs>),
    /// Undo `apply`
    Delete {
        #[command(flatten)]
        manifests: Manifests,
        /// Also targets and pools that have runs. Services are killed at once
        #[arg(long)]
        force: bool,
    },
    /// Set a service's replicas
    Scale {
        run: String,
        /// A number, or MIN..MAX to follow the load
        #[arg(value_name = "N")]
        replicas: String,
    },
    /// Start JupyterLab, and print its URL. One of the same name that has ended is opened again, with its files
    Notebook(Box<NotebookArgs>),
    /// List the pools, with their GPUs
    Pools,
    /// List the quotas, with what is in use
    Quotas,
    /// Report who has held and used how many GPU-hours, how long they waited, and what it cost
    Usage(UsageArgs),
    /// Replay jobs through the queue on simulated time; needs no server
    Simulate(SimulateArgs),
    /// Manage the secrets of a target or a project, or your own
    Secrets(SecretsArgs),
    /// Compare the clouds' prices
    Offers(OffersArgs),
    /// List the rented machines, or terminate them
    Instances(InstancesArgs),
    /// Report what rented machines have cost
    Cost {
        /// [default: all four]
        #[arg(long, value_delimiter = ',')]
        by: Vec<Grouping>,
        /// A day, or a time back [default: 30d]
        #[arg(long, value_name = "WHEN")]
        since: Option<String>,
    },
    /// Find and terminate machines that no run accounts for; exits with 1 if one may be left
    Reconcile,
    /// Manage the keys and roles that machines are rented with
    #[command(subcommand)]
    Credentials(CredentialsCommand),
    /// Make this machine a node of a dedicated target
    Agent(AgentArgs),
    /// Serve a team's endpoints from this machine too
    Gateway(GatewayArgs),
    /// Send later commands to a team's server
    Login(LoginArgs),
    /// Go back to this machine's own server
    Logout,
    /// Manage the tokens that a server takes
    #[command(subcommand)]
    Tokens(TokensCommand),
    /// Manage the users of a team's server
    #[command(subcommand)]
    Users(UsersCommand),
    /// Set up single sign-on by OpenID Connect
    #[command(subcommand)]
    SignOn(SignOnCommand),
    /// Manage the projects and their budgets
    #[command(subcommand)]
    Projects(ProjectsCommand),
    /// Say who the server takes you for
    Whoami,
    /// List the runs that wait for approval, or show one with its file, commit and price
    Approvals { run: Option<String> },
    /// Let someone else's run start
    Approve {
        run: String,
        #[arg(short = 'm', long, value_name = "TEXT")]
        comment: Option<String>,
    },
    /// Fail a run that waits for approval
    Reject {
        run: String,
        /// Why
        #[arg(short = 'm', long, value_name = "TEXT")]
        comment: String,
    },
    /// Manage the URLs that are told of runs' ends, idle GPUs, budgets and machines that will not terminate
    #[command(subcommand)]
    Webhooks(WebhooksCommand),
    /// List who did what
    Audit(AuditArgs),
    /// Open the dashboard in a browser, signed in
    Dashboard {
        /// Only print the link, which works once
        #[arg(long, alias = "no-browser")]
        no_open: bool,
        /// Of loopback, for a personal daemon [default: a free one]
        #[arg(long)]
        port: Option<u16>,
    },
    /// Show or set how much is kept of finished runs: an age such as 90d, or `forever`
    Retention(RetentionArgs),
    /// Delete what is past those limits, and shipped code that no run needs any more
    Gc,
    /// Check the files of jobs, targets and scenarios; needs no server
    Validate {
        #[arg(value_name = "FILE", default_value = DEFAULT_FILE)]
        files: Vec<PathBuf>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        scenario: ScenarioFiles,
    },
    /// Print a job file in Towline's own form; needs no server
    Convert {
        #[arg(default_value = DEFAULT_FILE)]
        file: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Print the JSON Schema of a job file
    Schema,
    /// Check this installation
    Doctor,
    /// Start, stop or inspect the server. Other commands start it when they need it
    #[command(subcommand)]
    Server(ServerCommand),
    /// Print a script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Print the node program, for a server that has none for this machine's architecture
    #[command(hide = true)]
    NodeProgram,
    /// What the server runs on a node
    #[command(hide = true)]
    Node {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

pub const DEFAULT_FILE: &str = "towline.yaml";

#[derive(Args)]
pub struct Format {
    /// Read the file as this dialect, whatever it looks like
    #[arg(long = "format", value_name = "DIALECT")]
    pub dialect: Option<Dialect>,
}

#[derive(Args)]
pub struct Manifests {
    /// Or - for standard input
    #[arg(short, long = "file", required = true, num_args = 1.., value_name = "FILE")]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
#[command(next_help_heading = "A scenario")]
pub struct ScenarioFiles {
    /// The folder with the tests that it names
    #[arg(long, value_name = "DIR")]
    pub tests_dir: Option<PathBuf>,
    /// The folder with its hooks
    #[arg(long, value_name = "DIR", default_value = "conf/hook")]
    pub hook_dir: PathBuf,
}

#[derive(Args)]
#[command(override_usage = "towline run [OPTIONS] [FILE] [-- COMMAND...]")]
pub struct RunArgs {
    /// The job file, or - for standard input [default: towline.yaml, unless there is a command]
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// What to run, instead of the file's `run`. One quoted word is a shell script
    #[arg(last = true)]
    pub command: Vec<String>,
    /// Print the run's id and return
    #[arg(short, long)]
    pub detach: bool,
    /// Give it a terminal, and attach to that; also written -it
    #[arg(short, short_alias = 'i', long, action = clap::ArgAction::Count)]
    pub terminal: u8,
    /// When this process of this machine ends, cancel the run and terminate its machines
    #[arg(long, value_name = "PID")]
    pub tied_to: Option<u32>,
    /// Print what would run, and submit nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Rent without asking
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub job: JobFlags,
    #[command(flatten)]
    pub scenario: ScenarioFiles,
    /// Keep a copy of its results here [default: ./results, unless the target has an output path]
    #[arg(long, value_name = "DIR")]
    pub output_dir: Option<PathBuf>,
}

#[derive(Args)]
pub struct ApplyArgs {
    #[command(flatten)]
    pub manifests: Manifests,
    /// Wait until each service is ready; exits with 1 if one fails, or its update is given up
    #[arg(short, long)]
    pub wait: bool,
    /// Rent without asking
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub job: JobFlags,
}

#[derive(Args)]
pub struct NotebookArgs {
    /// Print its URL without waiting until it is ready
    #[arg(short, long)]
    pub detach: bool,
    /// Rent without asking
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub job: JobFlags,
}

#[derive(Args)]
pub struct ShellArgs {
    /// Rent without asking
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub job: JobFlags,
}

#[derive(Args)]
pub struct PsArgs {
    /// List this sweep's members, this workflow's stages, or this service's replicas
    pub sweep: Option<String>,
    /// Finished runs too
    #[arg(short, long)]
    pub all: bool,
    /// Only this user's
    #[arg(short, long, value_name = "NAME")]
    pub user: Option<String>,
    /// Keep the list up to date until Ctrl-C
    #[arg(short, long)]
    pub watch: bool,
}

#[derive(Args)]
pub struct LogsArgs {
    pub run: String,
    /// Go on until the run has finished
    #[arg(short, long)]
    pub follow: bool,
    /// Only this node, by its rank
    #[arg(long, value_name = "N")]
    pub node: Option<u32>,
    /// Only this replica of a service, by the number that ends its name
    #[arg(long, value_name = "N")]
    pub replica: Option<u32>,
    /// Only this stage of a workflow, or this step of a job
    #[arg(long, visible_alias = "step", value_name = "NAME", conflicts_with = "replica")]
    pub stage: Option<String>,
    /// Only the last N lines
    #[arg(short = 'n', long, value_name = "N")]
    pub tail: Option<u64>,
}

#[derive(Subcommand)]
pub enum ServerCommand {
    /// Start the server
    Start(StartArgs),
    /// Stop the server. Running jobs go on, and queued ones wait for the next start
    Stop,
    /// Say whether the server runs; exits with 1 if it does not
    Status,
    /// Write all that this machine's server keeps to one file. The server may be running
    Backup {
        /// [default: towline-DATE.tar]
        file: Option<PathBuf>,
        /// Leave out the key that opens its secrets, the TLS key and the admin's token
        #[arg(long)]
        without_key: bool,
    },
    /// Put a backup in place, also in another kind of database. A running server is stopped, and started again
    Restore(RestoreArgs),
}

#[derive(Args)]
#[expect(clippy::struct_excessive_bools, reason = "they are flags")]
pub struct StartArgs {
    /// Serve a team on HOST:PORT, or `off`. It is remembered for later starts, with the flags that go with it
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Use TLS on loopback too
    #[arg(long, requires = "listen")]
    pub tls: bool,
    /// A PEM certificate chain [default: the server makes its own]
    #[arg(long, value_name = "FILE", requires_all = ["listen", "tls_key"])]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Use plain HTTP beyond loopback, as behind a proxy that adds TLS
    #[arg(long, requires = "listen", conflicts_with_all = ["tls", "tls_cert"])]
    pub insecure_http: bool,
    /// The URL that clients use, if it is not this machine's name and port
    #[arg(long, requires = "listen")]
    pub url: Option<String>,
    /// Keep the `local` target on. Any member can then run commands as the server's user
    #[arg(long, requires = "listen")]
    pub local: bool,
    /// The address or network of a proxy before the endpoints, whose forwarding headers hold. Can be repeated
    #[arg(long, value_name = "CIDR", requires = "listen", value_parser = network)]
    pub trusted_proxy: Vec<ipnet::IpNet>,
    /// A postgres:// URL, or `sqlite`. It is remembered for later starts
    #[arg(long, value_name = "URL", env = "TOWLINE_DATABASE", hide_env_values = true)]
    pub database: Option<String>,
    /// A folder for logs and files that other servers on this PostgreSQL database have too; or `off`. One of them
    /// leads, and the others stand by. It is remembered for later starts
    #[arg(long, value_name = "DIR")]
    pub shared: Option<PathBuf>,
    /// Stay in the foreground, and log to stderr
    #[arg(long)]
    pub foreground: bool,
    /// Be the daemon of the command that started this one
    #[arg(long, hide = true)]
    pub detached: bool,
}

pub fn clouds_in_words() -> String {
    towline_core::value::words::list(towline_core::target::catalogue::CATALOGUE.iter().map(|cloud| cloud.kind), "or")
}

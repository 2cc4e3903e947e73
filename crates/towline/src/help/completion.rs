//! Completion in a shell. The shell's script calls this program, which asks the server for names.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context;
use clap::{Arg, Command, CommandFactory};
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate, Shell, env::Shells};
use towline_api::{Client, ClientError, Listing};
use towline_core::{job::Priority, target::kind::TargetType};

use crate::{
    args::{Cli, Global},
    connection::Connection,
    output,
};

/// The script sets it to its shell's name.
const VARIABLE: &str = "TOWLINE_COMPLETE";
/// Someone is typing.
const PATIENCE: Duration = Duration::from_secs(2);

/// Each name with what is said beside it.
type Names = Result<BTreeMap<String, String>, ClientError>;

/// Nothing if the server is away. It is not started for this.
fn ask(question: impl AsyncFnOnce(&Client) -> Names) -> Vec<CompletionCandidate> {
    towline_api::tls::choose_provider();
    let answer = || {
        let connection = Connection::passive(&Global::default()).ok()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
        let answer = runtime.block_on(async { tokio::time::timeout(PATIENCE, question(&connection.client)).await });
        runtime.shutdown_background();
        answer.ok()?.ok()
    };
    let candidate = |(name, note): (String, String)| CompletionCandidate::new(name).help(Some(note.into()));
    answer().unwrap_or_default().into_iter().map(candidate).collect()
}

async fn runs(client: &Client) -> Names {
    let project = Global::default().project();
    let newest = client.list(&Listing { all: Some(true), newest: Some(true), project, ..Listing::default() }).await?;
    Ok(newest.into_iter().rev().map(|run| (run.name, run.state.to_string())).collect())
}

async fn targets(client: &Client) -> Names {
    Ok(client.targets().await?.into_iter().map(|target| (target.name, target.kind.to_string())).collect())
}

fn words(all: &'static [&str]) -> ArgValueCandidates {
    ArgValueCandidates::new(move || all.iter().map(CompletionCandidate::new).collect::<Vec<_>>())
}

fn with_names(command: Command) -> Command {
    let complete = |arg: Arg| match (arg.get_id().as_str(), arg.is_positional()) {
        ("run" | "runs" | "sweep", true) | ("after" | "resume_from", _) => {
            arg.add(ArgValueCandidates::new(|| ask(runs)))
        }
        ("priority", _) => arg.add(words(Priority::WORDS)),
        _ if arg.get_long() == Some("type") => arg.add(words(TargetType::WORDS)),
        ("target", _) => arg.add(ArgValueCandidates::new(|| ask(targets))),
        _ => arg,
    };
    command.mut_args(complete).mut_subcommands(with_names)
}

/// Answers and exits, if a shell's script has called.
pub fn answer_shell() {
    CompleteEnv::with_factory(|| with_names(Cli::command())).var(VARIABLE).complete();
}

pub fn print_script(shell: Shell) -> anyhow::Result<()> {
    let (shells, mut script) = (Shells::builtins(), Vec::new());
    let completer = shells.completer(&shell.to_string()).with_context(|| format!("{shell} cannot be completed in"))?;
    completer.write_registration(VARIABLE, "towline", "towline", "towline", &mut script)?;
    output::print_exactly(&script);
    Ok(())
}

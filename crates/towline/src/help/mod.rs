//! What help shows. `-h` fits on a screen, and `--help` has all that applies.
//!
//! It is shaped only once help is asked for, so other commands do not pay for it.

mod commands;
pub mod completion;
mod targets;
pub mod typed;

use std::{error::Error, num::ParseIntError};

use clap::{
    Arg, Args, Command, CommandFactory, FromArgMatches, Parser,
    error::{ContextKind, ContextValue, ErrorKind},
};

use crate::args::{Cli, Global, PsArgs, RunArgs};

/// Separated by spaces, like every list of flags here.
const USUAL: &str = "yes name target image input gpus cpus memory env max-duration";
const REPEATS: &str = "sweep samples minimize maximize early-stop max-parallel schedule timezone";
const LAUNCHERS: &str = "runtime workers worker-retries";
const FOR_TARGETS: &str = "slurm-cluster";

/// A command, the flags of its `-h`, and those that do not apply to it.
const JOB_COMMANDS: [(&str, [&str; 2], &[&str]); 4] = [
    ("run", [USUAL, "detach terminal dry-run nodes retries sweep resume-from output set"], &[FOR_TARGETS]),
    ("shell", [USUAL, ""], &[FOR_TARGETS, REPEATS, LAUNCHERS]),
    ("notebook", [USUAL, "detach"], &[FOR_TARGETS, REPEATS, LAUNCHERS]),
    ("apply", [USUAL, "file wait set"], &[FOR_TARGETS]),
];

fn is_in(list: &str, arg: &Arg) -> bool {
    list.split(' ').any(|name| Some(name) == arg.get_long())
}

/// A hidden flag is still taken, so that whoever types it is told why it cannot be used.
fn show_only(command: Command, is_shown: impl Fn(&Arg) -> bool) -> Command {
    command.mut_args(|arg| if arg.is_positional() || is_shown(&arg) { arg } else { arg.hide(true) })
}

fn shaped(words: &[String]) -> Command {
    let is_short = !words.iter().any(|word| word == "--help" || word == "help");
    let mut root = Cli::command().mut_args(|arg| {
        let is_rare = arg.is_hide_short_help_set();
        // With no difference between its two forms, clap gives each flag one line.
        arg.hide_short_help(false).hide(is_rare && is_short)
    });
    for (name, brief, foreign) in JOB_COMMANDS {
        let is_shown = |arg: &Arg| {
            let is_in_any = |lists: &[&str]| lists.iter().any(|list| is_in(list, arg));
            if is_short { is_in_any(&brief) } else { !is_in_any(foreign) }
        };
        root = root.mut_subcommand(name, |command| show_only(command, is_shown));
    }
    let explain = |arg: Arg| {
        let is_bare = ["run", "runs", "sweep"].contains(&arg.get_id().as_str()) && arg.get_help().is_none();
        if is_bare { arg.help("A run's name, its id or the start of that") } else { arg }
    };
    root = root.mut_subcommands(|command| command.mut_args(explain));
    root = root.mut_subcommand("targets", |command| targets::shaped(command, words, is_short));
    commands::grouped(commands::with_examples(root, "towline", is_short), is_short)
}

pub fn command_line() -> Vec<String> {
    std::env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect()
}

/// Declaring every command takes over a third of the time of `ps`, so the commonest are first tried by themselves.
fn parse_daily() -> Option<Cli> {
    let own = std::env::args_os().skip(1).find_map(|word| match word.to_str()? {
        "run" => Some(RunArgs::augment_args(Command::new("run"))),
        "ps" => Some(PsArgs::augment_args(Command::new("ps"))),
        _ => None,
    })?;
    let matches = Global::augment_args(Command::new("towline")).subcommand(own).try_get_matches().ok()?;
    Cli::from_arg_matches(&matches).ok()
}

fn taking_negative_numbers(command: Command) -> Command {
    let allow = |arg: Arg| {
        let has_value = arg.get_action().takes_values() && arg.get_num_args().is_none_or(|count| count.takes_values());
        arg.allow_negative_numbers(has_value)
    };
    command.mut_args(allow).mut_subcommands(taking_negative_numbers)
}

/// Says what to write instead, where clap does not.
fn with_cure(mut error: clap::Error) -> clap::Error {
    // In `--gpus -1` the value is wrong, but clap finds an unknown flag.
    if error.kind() == ErrorKind::UnknownArgument {
        error = taking_negative_numbers(Cli::command()).try_get_matches().err().unwrap_or(error);
    }
    if error.source().is_some_and(<dyn Error>::is::<ParseIntError>) {
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec!["write a whole number, such as 2".into()]));
    }
    let unknown = error.get(ContextKind::InvalidSubcommand).map(ToString::to_string);
    let unknown = unknown.filter(|word| command_line().first() == Some(word));
    if let Some(meant) = unknown.as_deref().and_then(commands::meant_by) {
        error.insert(ContextKind::SuggestedSubcommand, ContextValue::String(meant.into()));
    }
    error
}

/// Exits if the command line is wrong, or asks for help.
pub fn parse() -> Cli {
    parse_daily().map_or_else(Cli::try_parse, Ok).unwrap_or_else(|error| {
        if ![ErrorKind::DisplayHelp, ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand].contains(&error.kind()) {
            with_cure(error).exit()
        }
        shaped(&command_line()).try_get_matches().err().unwrap_or(error).exit()
    })
}

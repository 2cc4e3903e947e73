//! The commands' groups and examples.

use std::fmt::Write;

use clap::Command;

/// The daily ones come first.
const GROUPS: [(&str, &str); 9] = [
    ("Every day", "init run ps logs why status cancel outputs shell dashboard"),
    ("Looking at runs", "metrics best events top stacks checkpoints wait files"),
    ("Changing runs", "retry hold release update rm"),
    ("Inside a run", "exec attach ssh ssh-config port-forward"),
    ("Services", "apply delete scale notebook gateway"),
    ("Machines", "targets nodes gpus agent pools quotas usage simulate"),
    ("Clouds", "offers instances cost credentials reconcile"),
    ("A team", "login logout whoami secrets tokens users projects sign-on approvals approve reject webhooks audit"),
    ("This installation", "server doctor retention gc validate convert schema completions"),
];

/// What a command is called in other tools. These are only suggested, so that a guess stops or starts nothing.
const OTHER_NAMES: [(&str, &str); 4] = [
    ("run", "submit launch sbatch bsub"),
    ("ps", "jobs queue squeue bjobs"),
    ("cancel", "stop kill down scancel bkill"),
    ("nodes", "sinfo bhosts"),
];

pub fn meant_by(word: &str) -> Option<&'static str> {
    OTHER_NAMES.iter().find(|(_, others)| others.split(' ').any(|other| other == word)).map(|(own, _)| *own)
}

/// Each is shown with the command that it begins with, and with those above that.
const EXAMPLES: &[&str] = &[
    "init",
    "run --gpus 1 -- python train.py",
    "run -d --target hpc --max-duration 12h",
    "run --sweep LR=1e-4,3e-4 -- python train.py --lr '$LR'",
    "ps --watch",
    "ps --all --user ml-1",
    "logs train -f",
    "logs train --tail 50 --node 1",
    "why train",
    "status train --json",
    "cancel train",
    "outputs train --to results",
    "shell --gpus 1 --target rack",
    "dashboard --no-open",
    "metrics train loss --plot",
    "best search",
    "wait train --timeout 1h",
    "update train --priority low",
    "exec train -- nvidia-smi",
    "ssh train",
    "port-forward train 6006",
    "apply -f service.yaml --wait",
    "delete -f service.yaml",
    "scale web 1..4",
    "notebook --gpus 1 --target rack",
    "targets create --name rack --type ssh --host gpu-1 --host gpu-2",
    "targets create --name hpc --type slurm --host login.example.edu --partition gpu",
    "targets update rack --max-duration 2d",
    "nodes drain gpu-1",
    "agent --server https://towline.example.org:7433 --code CODE --install",
    "usage --by user --since 7d",
    "offers --gpus H100:8",
    "cost --by project",
    "credentials add runpod --key env://RUNPOD_API_KEY",
    "login https://towline.example.org:7433",
    "secrets set --mine HF_TOKEN",
    "tokens create laptop --expires-in 90d",
    "users create ml-1 --member vision",
    "projects create vision --budget 500",
    "server start --listen 0.0.0.0:7433",
    "validate towline.yaml",
    "completions bash",
];

/// `path` is the words that lead to the command.
pub fn with_examples(command: Command, path: &str, is_short: bool) -> Command {
    let command = command.mut_subcommands(|own| {
        let path = format!("{path} {}", own.get_name());
        with_examples(own, &path, is_short)
    });
    let lines = EXAMPLES.iter().map(|example| format!("  towline {example} "));
    let own: Vec<String> = lines.filter(|line| line.starts_with(&format!("  {path} "))).take(3).collect();
    let title = command.get_styles().get_header();
    let examples = own.iter().fold(format!("{title}Examples:{title:#}"), |all, line| all + "\n" + line.trim_end());
    let is_cut = is_short && command.get_arguments().filter(|arg| arg.is_hide_set()).count() > 2;
    let parts = [
        (!own.is_empty()).then_some(examples),
        command.get_after_help().map(ToString::to_string),
        is_cut.then(|| format!("`{path} --help` lists every flag.")),
    ];
    let after = parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n");
    if after.is_empty() { command } else { command.after_help(after) }
}

pub fn grouped(root: Command, is_short: bool) -> Command {
    let (title, literal) = (root.get_styles().get_header(), root.get_styles().get_literal());
    let mut list = String::new();
    for (place, (group, names)) in GROUPS.into_iter().enumerate() {
        if is_short && place > 0 {
            let _ = writeln!(list, "{title}{group}:{title:#} {}", names.replace(' ', ", "));
            continue;
        }
        let _ = writeln!(list, "{title}{group}:{title:#}");
        for name in names.split(' ') {
            let about = root.find_subcommand(name).and_then(Command::get_about).map(ToString::to_string);
            let about = about.unwrap_or_default();
            let gist = about.split(". ").next().and_then(|sentence| sentence.split("; ").next()).unwrap_or_default();
            let _ = writeln!(list, "  {literal}{name:13}{literal:#} {gist}");
        }
        list.push('\n');
    }
    let list = list.trim_end();
    let template = format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{list}\n\n{title}Options:{title:#}\n{{options}}{{after-help}}"
    );
    root.help_template(template)
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::args::Cli;

    #[test]
    fn each_command_is_in_one_group() {
        let root = Cli::command();
        let mut shown: Vec<&str> =
            root.get_subcommands().filter(|own| !own.is_hide_set()).map(Command::get_name).collect();
        let mut grouped: Vec<&str> = GROUPS.iter().flat_map(|(_, names)| names.split(' ')).collect();
        shown.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(grouped, shown);
    }

    #[test]
    fn each_example_is_a_command_line() {
        for example in EXAMPLES {
            let parsed = Cli::try_parse_from(shlex::split(&format!("towline {example}")).unwrap());
            assert_eq!(parsed.err().map(|error| error.to_string()), None, "{example}");
        }
    }
}

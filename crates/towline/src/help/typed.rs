//! Errors name fields, as job files and the API have them. Who typed a flag is told of that flag.

use clap::{Args, Command};

use crate::args::{ClusterFlags, heading};

/// The flags whose field has another name.
const FIELDS: [(&str, &str); 7] = [
    ("ami-id", "machine_image"),
    ("host", "hosts"),
    ("input", "inputs"),
    ("output", "outputs"),
    ("secret", "secrets"),
    ("security-group-id", "security_groups"),
    ("subnet-id", "subnets"),
];
/// The commands whose flags stand for fields.
const COMMANDS: [&str; 5] = ["run", "shell", "notebook", "apply", "targets"];

/// The sections of a target's settings that a flag may go to.
fn sections(flag: &str) -> &'static [&'static str] {
    let all = ClusterFlags::augment_args(Command::new(""));
    let is_it = |arg: &&clap::Arg| {
        arg.get_long().into_iter().chain(arg.get_all_aliases().into_iter().flatten()).any(|own| own == flag)
    };
    match all.get_arguments().find(is_it).and_then(clap::Arg::get_help_heading) {
        Some(heading::CLUSTER) => &["slurm", "lsf", "kubernetes"],
        Some(heading::SLURM) => &["slurm"],
        Some(heading::LSF) => &["lsf"],
        Some(heading::PODS) => &["kubernetes", "runai"],
        _ => &[],
    }
}

pub fn in_typed_words(message: String, line: &[String]) -> String {
    let own = line.iter().take_while(|word| *word != "--").flat_map(|word| word.split('='));
    let words: Vec<&str> = own.collect();
    if !words.iter().any(|word| COMMANDS.contains(word)) {
        return message;
    }
    words.iter().filter_map(|word| word.strip_prefix("--")).fold(message, |message, flag| {
        let field =
            FIELDS.iter().find(|(own, _)| *own == flag).map_or(flag.replace('-', "_"), |(_, own)| (*own).into());
        let as_flag =
            |message: String, section| message.replace(&format!("this `{section}`"), &format!("this `--{flag}`"));
        let message = sections(flag).iter().fold(message, as_flag);
        // The message may quote a value that is spelt like the field.
        if words.contains(&field.as_str()) {
            message
        } else {
            message.replace(&format!("`{field}`"), &format!("`--{flag}`"))
        }
    })
}

//! `validate`, `convert`, `schema` and `completions`: the commands that need no server.

use std::path::{Path, PathBuf};

use clap::CommandFactory;
use serde_json::json;
use towline_core::Job;
use towline_formats::{Dialect, Invalid, Source};

use super::Exit;
use crate::{args::Cli, output};

fn read(file: &Path, dialect: Option<Dialect>) -> Result<Vec<Job>, Invalid> {
    towline_formats::read_jobs(&Source::open(file)?, dialect)
}

pub fn validate(files: &[PathBuf], dialect: Option<Dialect>, json: bool) -> u8 {
    let results: Vec<_> = files.iter().map(|file| (file.display(), read(file, dialect).err())).collect();
    if json {
        let errors = |invalid: &Invalid| {
            let error = |diagnostic| {
                let (line, column) = invalid.place(diagnostic).unzip();
                json!({"line": line, "column": column, "message": diagnostic.message, "help": diagnostic.help})
            };
            invalid.diagnostics.iter().map(error).collect::<Vec<_>>()
        };
        let reports = results.iter().map(|(file, invalid)| {
            json!({"file": file.to_string(), "valid": invalid.is_none(), "errors": invalid.as_ref().map(errors).unwrap_or_default()})
        });
        output::json(&reports.collect::<Vec<_>>());
    } else {
        for (file, invalid) in &results {
            match invalid {
                None => output::print(format!("{file}: {}", output::paint(output::GREEN, "ok"))),
                Some(invalid) => output::stderr(invalid.styled() + "\n"),
            }
        }
    }
    results.iter().any(|(_, invalid)| invalid.is_some()).into()
}

pub fn convert(file: &Path, dialect: Option<Dialect>, json: bool) -> Exit {
    let jobs = read(file, dialect)?;
    if json {
        output::json(&jobs);
    } else {
        output::print_exactly(towline_formats::to_yaml(&jobs).as_bytes());
    }
    Ok(0)
}

pub fn schema() -> u8 {
    output::json(&towline_formats::schema());
    0
}

pub fn completions(shell: clap_complete::Shell) -> u8 {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "towline", &mut script);
    output::print_exactly(&script);
    0
}

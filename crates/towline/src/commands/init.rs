//! `init`: a first job file, from what the project's own files show.

use std::{
    fmt::Write as _,
    fs::File,
    io::{Read, Write},
    path::Path,
};

use anyhow::{Context, bail};
use serde_json::json;
use towline_core::value::{name::slug, words::list};

use super::Exit;
use crate::{
    args::DEFAULT_FILE,
    output,
    prepare::{is_sbatch_script, usual_file},
};

/// The most exact first.
const ENVIRONMENTS: [&str; 5] =
    ["uv.lock", "requirements.txt", "environment.yml", "environment.yaml", "pyproject.toml"];
/// Words in the names of scripts, the likeliest first.
const PURPOSES: [&str; 5] = ["train", "tune", "fit", "main", "run"];
/// What in a script asks for a launcher, the most telling first. Lightning starts its own workers.
const LAUNCHERS: [(&str, &str); 5] = [
    ("deepspeed.initialize", "deepspeed"),
    ("init_process_group", "torchrun"),
    ("Accelerator(", "accelerate"),
    ("TrainingArguments", "torchrun"),
    ("SFTConfig", "torchrun"),
];
const GPU_LIBRARIES: [&str; 9] =
    ["torch", "jax", "tensorflow", "keras", "transformers", "lightning", "accelerate", "deepspeed", "trl"];
const SECRETS: [&str; 2] = ["HF_TOKEN", "WANDB_API_KEY"];
const MOST_BYTES: u64 = 1 << 20;
const MOST_ENTRIES: usize = 5000;

fn start_of(file: &str) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(file).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into()
}

/// Those in the top two levels that git would not ignore, the likeliest to be the training first.
fn scripts() -> Vec<String> {
    let is_own = |entry: &ignore::DirEntry| !["tests", "test", "docs"].iter().any(|name| entry.file_name() == *name);
    let walk = ignore::WalkBuilder::new(".").max_depth(Some(2)).require_git(false).filter_entry(is_own).build();
    let files = walk.flatten().filter(|entry| entry.path().extension().is_some_and(|end| end == "py"));
    let rank = |entry: ignore::DirEntry| {
        let (path, name) = (entry.path().strip_prefix(".").ok()?.to_str()?, entry.file_name().to_str()?);
        let purpose = PURPOSES.iter().position(|word| name.contains(word));
        let is_module = !start_of(path).contains("__main__");
        let is_named_so = purpose.is_some_and(|at| name == format!("{}.py", PURPOSES[at]));
        let counts = name != "setup.py" && (purpose.is_some() || !is_module);
        counts.then(|| {
            (is_module && !is_named_so, purpose.unwrap_or(PURPOSES.len()), entry.depth(), path.len(), path.to_owned())
        })
    };
    let mut ranked: Vec<_> = files.filter(|entry| entry.path().is_file()).take(MOST_ENTRIES).filter_map(rank).collect();
    ranked.sort();
    ranked.into_iter().map(|(.., path)| path).collect()
}

/// The shell scripts at the top, which may be how the project is started today.
fn starters() -> Vec<String> {
    let names = towline_files::listing(".".as_ref()).filter_map(|item| item.file_name().into_string().ok());
    let is_script = |name: &String| [".sh", ".sbatch", ".slurm"].iter().any(|end| name.ends_with(end));
    let mut all: Vec<String> = names.filter(|name| is_script(name) && Path::new(name).is_file()).collect();
    all.sort();
    all
}

fn imports(source: &str, library: &str) -> bool {
    let statements = source.lines().filter_map(|line| line.trim_start().split('#').next());
    let mut modules = statements.filter_map(|line| line.strip_prefix("import ").or(line.strip_prefix("from ")));
    modules.any(|names| names.split([' ', '.', ',', '_']).any(|name| name == library))
}

/// As a YAML scalar.
fn scalar(text: &str) -> String {
    towline_formats::to_yaml(&[json!(text)]).trim().into()
}

fn job_file(script: &str) -> anyhow::Result<String> {
    let (source, folder) = (start_of(script), std::env::current_dir()?);
    let name = slug(&folder.file_name().unwrap_or_default().to_string_lossy());
    let has_packages =
        |file: &&str| Path::new(file).is_file() && (*file != "pyproject.toml" || start_of(file).contains("[project]"));
    let is_python = script.ends_with(".py");
    let launcher = LAUNCHERS.iter().find(|(sign, _)| is_python && source.contains(sign)).map(|(_, runtime)| runtime);
    let uses = |library: &&str| if is_python { imports(&source, library) } else { source.contains(library) };
    let gpus = u8::from(GPU_LIBRARIES.iter().any(uses));

    let mut text = String::from("# `towline run` runs this file. A flag such as `--gpus 2` overrides it.\n");
    writeln!(text, "name: {}", scalar(if name.is_empty() { "job" } else { &name }))?;
    let environment = ENVIRONMENTS.into_iter().find(has_packages);
    if let Some(file) = environment {
        writeln!(text, "environment: {file}    # each node builds it once")?;
    }
    let start = if let Some(runtime) = launcher {
        writeln!(text, "runtime: {runtime}    # one worker for each GPU")?;
        ""
    } else if !is_python {
        "bash "
    } else if environment.is_some() {
        "python "
    } else {
        "python3 "
    };
    let script = if script.starts_with('-') { format!("./{script}") } else { script.into() };
    writeln!(text, "run: {}", scalar(&format!("{start}{}", shlex::try_quote(&script)?)))?;
    writeln!(text, "resources: {{gpus: {gpus}}}")?;
    text.push_str("# What it writes to $TOWLINE_OUTPUT_DIR is kept. A retry finds $TOWLINE_CHECKPOINT_DIR as it was last saved.\n");
    text.push_str("# retries: 2\n# limits: {max_duration: 12h}\n");
    if Path::new("data").is_dir() {
        text.push_str("# inputs: {data: data}    # sent to each node once, as $TOWLINE_INPUTS_DIR/data\n");
    }
    let secrets: Vec<&str> = SECRETS.into_iter().filter(|name| source.contains(name)).collect();
    if !secrets.is_empty() {
        writeln!(text, "# secrets: [{}]    # after `towline secrets set --mine NAME`", secrets.join(", "))?;
    }
    Ok(text)
}

pub fn init(script: Option<String>, as_json: bool) -> Exit {
    if let Some(file) = usual_file() {
        bail!("there is a {file} already; edit that, or move it away");
    }
    let starters = if script.is_none() { starters() } else { Vec::new() };
    let found = script.map_or_else(scripts, |script| vec![script]);
    let Some((script, others)) = found.split_first() else {
        bail!(
            "this folder has no Python script that looks like a program; name one, as in `towline init src/train.py`"
        );
    };
    anyhow::ensure!(Path::new(script).is_file(), "there is no file {script} here; give its path from this folder");
    if is_sbatch_script(script.as_ref()) {
        bail!("{script} is a job file as it is; start it with `towline run {script}`");
    } else if !script.ends_with(".py") && !script.ends_with(".sh") {
        bail!("{script} ends neither in .py nor in .sh; name such a script, or try `towline run -- COMMAND`");
    }
    let text = job_file(script)?;
    let written = File::create_new(DEFAULT_FILE).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {DEFAULT_FILE}"))?;
    output::json_or(as_json, &json!({"file": DEFAULT_FILE, "script": script}), || {
        output::print_exactly(text.as_bytes())
    });
    if !others.is_empty() {
        output::say(format!("it runs {script}, and not {}", list(others.iter().take(3), "or")));
    }
    for file in starters.iter().filter(|file| start_of(file).contains(script)).take(3) {
        output::say(if is_sbatch_script(file.as_ref()) {
            format!("nothing is taken from {file}, which `towline run {file}` runs as it is")
        } else {
            format!("nothing is taken from {file}; to run that, write `run: bash {file}` and take out `runtime`")
        });
    }
    output::say(format!("wrote {DEFAULT_FILE}; add the script's arguments there, and start it with `towline run`"));
    Ok(0)
}

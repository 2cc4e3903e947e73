//! Help, completion and `init`: what a newcomer meets first.

use crate::sandbox::{GATE, Sandbox, TOWLINE, has};

const SCREEN: usize = 50;
const TYPES: &str = "local dedicated ssh slurm lsf kubernetes runai aws gcp azure runpod lambda vast";

/// The first words of the lines that are indented by `indent`.
fn entries(help: &str, indents: &[usize]) -> Vec<String> {
    let own = help.lines().filter(|line| indents.contains(&(line.len() - line.trim_start().len())));
    own.map(|line| line.trim().split("  ").next().unwrap().into()).collect()
}

#[test]
fn short_help_fits_on_a_screen_and_begins_with_the_daily_commands() {
    let user = Sandbox::new();
    let commands = entries(&user.ok("--help"), &[2]).into_iter().filter(|entry| !entry.contains(' '));
    let targets = TYPES.split(' ').map(|kind| format!("targets create --type {kind}"));
    let all: Vec<String> = commands.chain(targets).chain(["targets update".into(), String::new()]).collect();
    assert!(all.len() > 70 && all[..3] == ["init", "run", "ps"], "{all:?}");
    for command in all {
        let help = user.ok(&format!("{command} -h"));
        assert!(help.lines().count() <= SCREEN, "{help}");
    }
    has(&user.ok("run -h"), &["--gpus", "Examples:\n  towline run --gpus 1", "`towline run --help` lists every flag"]);
    has(&user.fails("", 2), &["Every day:", "Clouds: offers, "]);
    assert!(user.ok("run --help").contains("--sweep") && !user.ok("notebook --help").contains("--sweep"));
    assert!(!user.ok("run --help").contains("--slurm-cluster"));
    assert!(!user.home().exists());
}

#[test]
fn each_type_of_target_shows_flags_that_it_takes() {
    let user = Sandbox::new();
    let slurm = user.ok("targets create --type=slurm -h");
    assert!(slurm.contains("--qos") && !slurm.contains("--region") && !slurm.contains("--bsub-arg"), "{slurm}");
    let value = |flag: &str| match flag.split_once(" <").map_or("", |(_, value)| value.trim_end_matches('>')) {
        "" => "",
        "TIME" => "1h",
        "CIDR" => "10.0.0.0/24",
        "BOOL" => "true",
        "K=V" => "A=1",
        "PARTITION:GROUP=HOSTS" => "a:b=c",
        "ENGINE" => "podman",
        "STYLE" => "both",
        "ORDER" => "age",
        "SCHEDULER" => "volcano",
        "RUNTIME" => "torchrun",
        "SIZE" => "9Gi",
        "HOW" if flag.contains("launch") => "once",
        "HOW" => "off",
        _ => "1",
    };
    let others = ["--name", "--type", "--kind", "--help", "--idle-timeout", "--auto-shutdown"];
    for kind in TYPES.split(' ') {
        let help = user.ok(&format!("targets create --type {kind} --help"));
        let flags = entries(help.split("Global options").next().unwrap(), &[2, 6]).into_iter().filter_map(|entry| {
            let flag = entry.split(' ').find(|word| word.starts_with("--") && !others.contains(word))?;
            Some(format!("{flag} {}", value(&entry)))
        });
        let flags = flags.collect::<Vec<_>>();
        assert!(flags.len() > 15, "{help}");
        // The name is checked once all settings have been found to be of that type, and nothing is reached.
        has(
            &user.fails(&format!("targets create --type {kind} {} --name Bad_Name", flags.join(" ")), 1),
            &["`bad-name`"],
        );
    }
}

#[test]
fn an_error_names_the_flag_or_the_field_that_was_written() {
    let user = Sandbox::new();
    has(&user.fails("run --max-parallel=2 -- true", 125), &["`--max-parallel` limits a sweep"]);
    has(&user.fails("targets create --name pods --type runpod --subnet-id x", 1), &["`--subnet-id` is for AWS"]);
    has(&user.fails("run --nodes 1 --resume-from nodes -- true", 125), &["no run `nodes`"]);
    user.write("towline.yaml", "run: train\nmax_parallel: 2");
    has(&user.fails("run", 125), &["`max_parallel` limits a sweep"]);
    // By itself it would read as a limit for jobs, and keep machines billing.
    has(&user.fails("targets create --name pods --type runpod --idle-timeout 30", 2), &["--auto-shutdown"]);
}

#[test]
fn a_wrong_number_is_told_what_to_be() {
    let user = Sandbox::new();
    has(&user.fails("run --retries two -- true", 2), &["'two' for '--retries", "write a whole number"]);
    has(&user.fails("logs train --tail 1.5", 2), &["'1.5' for '--tail", "write a whole number"]);
    has(&user.fails("run --gpus -1 -- true", 2), &["'-1' for '--gpus", "a part of one card"]);
    has(&user.fails("run --gpu 1 -- true", 2), &["unexpected argument '--gpu'", "'--gpus'"]);
}

#[test]
fn another_tools_word_leads_to_the_command_for_it() {
    let user = Sandbox::new();
    for (typed, meant) in [("stop train", "'cancel'"), ("sbatch job.sh", "'run'"), ("squeue", "'ps'")] {
        has(&user.fails(typed, 2), &[meant]);
    }
    assert!(!user.fails("targets stop", 2).contains("cancel"));
    has(&user.fails("run --cpus 9000 -- true", 125), &["asks for 9000 CPUs", "ask for less"]);
}

#[test]
fn bash_completes_flags_runs_and_targets() {
    let user = Sandbox::new();
    user.install("towline", &format!(r#"exec {TOWLINE} "$@""#));
    user.write(
        "tab",
        r#"source <(towline completions bash)
           COMP_WORDS=(towline "$@") COMP_CWORD=$# COMP_TYPE=9
           $(complete -p towline | sed 's/.*-F //; s/ .*//') towline "${!#}" 2>/dev/null
           echo "${COMPREPLY[*]}""#,
    );
    let tab = |words: &str| user.shell(&format!("bash tab {words}"));
    assert_eq!([tab("run --max-par"), tab("logs tr")], ["--max-parallel", ""]);
    assert!(!user.home().join("towline.sock").exists());
    user.ok("run --name train -- true");
    user.ok("run --name other -- true");
    user.ok("targets create --name rack");
    assert_eq!([tab("logs tr"), tab("cancel train o")], ["train", "other"]);
    assert_eq!([tab("run --target r"), tab("targets show r")], ["rack", "rack"]);
    assert_eq!([tab("run --priority l"), tab("targets create --type sl")], ["low", "slurm"]);
}

#[test]
fn ps_goes_on_watching_and_does_not_undo_a_stop() {
    let user = Sandbox::new();
    let run = user.submit("--name watched", GATE);
    let watcher = user.spawn("ps --all --watch");
    watcher.stdout.shows("running");
    user.ok("server stop");
    watcher.stderr.shows("the server was stopped");
    user.fails("server status", 1);
    user.write("gate", "");
    user.finished(&run);
    watcher.stdout.shows("succeeded");
}

#[test]
fn init_writes_a_file_that_runs_and_overwrites_none() {
    let user = Sandbox::new();
    has(&user.fails("init", 1), &["no Python script", "towline init src/train.py"]);
    user.write("trainer.py", "class Trainer: ...");
    user.write("tests/train.py", "");
    user.write("my: scripts/fine tune.py", b"# caf\xc3\xa9\r\nif __name__ == '__main__': print('tuned')\r\n");
    has(&user.towline("init").err(), &["it runs my: scripts/fine tune.py, and not trainer.py"]);
    assert_eq!(user.ok("run"), "tuned\n");
    let before = user.read("towline.yaml");
    has(&user.fails("init trainer.py", 1), &["already"]);
    assert_eq!(user.read("towline.yaml"), before);
}

#[test]
fn init_knows_shell_scripts_and_other_job_files() {
    let user = Sandbox::new();
    user.write("train.py", "print('trained')");
    user.write("run.sh", "python3 train.py; echo after");
    user.write("job.sbatch", "#!/bin/bash\n#SBATCH --time=1\npython3 train.py");
    user.write("notes.txt", "");
    has(&user.fails("init job.sbatch", 1), &["towline run job.sbatch"]);
    has(&user.fails("init notes.txt", 1), &["neither in .py nor in .sh"]);
    has(&user.towline("init").err(), &["towline run job.sbatch", "run: bash run.sh"]);
    user.shell("mv towline.yaml towline.yml");
    has(&user.fails("init", 1), &["towline.yml already"]);
    user.shell("rm towline.yml; $TOWLINE init run.sh");
    assert_eq!(user.ok("run"), "trained\nafter\n");
}

#[test]
fn a_clusters_flags_are_not_passed_over_in_silence() {
    let user = Sandbox::new();
    for flags in ["--partition gpu", "--time 30", "--app big"] {
        has(&user.towline(&format!("run {flags} -- true")).err(), &["`local` is no cluster", "--max-duration"]);
    }
    for flag in ["--partition", "--qos", "--app", "--service-account"] {
        has(&user.fails(&format!("targets create --name a {flag} x"), 1), &[&format!("this `{flag}` is not for")]);
    }
}

#[test]
fn init_finds_the_environment_the_launcher_and_the_need_for_a_gpu() {
    for (source, runtime, gpus) in [
        ("import torch.distributed as dist\ndist.init_process_group()", "torchrun", 1),
        ("from transformers import TrainingArguments", "torchrun", 1),
        ("from accelerate import Accelerator\nAccelerator()", "accelerate", 1),
        ("import os, deepspeed\ndeepspeed.initialize()", "deepspeed", 1),
        ("import pytorch_lightning as pl", "shell", 1),
        ("import sklearn  # no torch", "shell", 0),
    ] {
        let user = Sandbox::new();
        for file in ["pyproject.toml", "requirements.txt", "main.py"] {
            user.write(file, "");
        }
        user.write("train.py", source);
        user.ok("init");
        let job = &user.json("convert")[0];
        let found = (job["runtime"].as_str().unwrap_or("shell"), job["resources"]["gpus"].as_u64().unwrap_or(0));
        assert_eq!((found, job["environment"].as_str()), ((runtime, gpus), Some("requirements.txt")), "{source}");
        assert!(job["run"].as_str().unwrap().ends_with("train.py"), "{job}");
    }
}

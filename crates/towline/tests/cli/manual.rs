//! The manual's own examples. Those that need a cluster, a cloud or a terminal are only parsed.

use std::fs;

use crate::sandbox::{Sandbox, TOWLINE, has};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn pages() -> Vec<String> {
    let pages = Sandbox::new().shell(&format!("cd {ROOT}; ls *.md docs/*.md"));
    pages.lines().map(Into::into).collect()
}

/// Prose and fenced blocks take turns.
fn pieces(page: &str) -> Vec<String> {
    fs::read_to_string(format!("{ROOT}/{page}")).unwrap().split("```").map(Into::into).collect()
}

fn blocks(page: &str, language: &str) -> Vec<String> {
    let fenced = pieces(page).into_iter().skip(1).step_by(2);
    fenced.filter_map(|block| Some(block.strip_prefix(language)?.strip_prefix('\n')?.to_owned())).collect()
}

#[track_caller]
fn block(page: &str, language: &str, words: &str) -> String {
    blocks(page, language).into_iter().find(|block| block.contains(words)).expect(words)
}

/// With `towline` on the PATH, and a `python` that says how it was called.
fn reader() -> Sandbox {
    let user = Sandbox::new();
    user.install("towline", &format!(r#"exec {TOWLINE} "$@""#));
    user.install("python", r#"mkdir -p model; echo "python $* on [$CUDA_VISIBLE_DEVICES] with [$LR]""#);
    user
}

#[track_caller]
fn follow(user: &Sandbox, page: &str, words: &str) -> String {
    user.shell(&block(page, "sh", words))
}

#[test]
fn every_command_and_flag_that_the_manual_names_exists() {
    let (user, mut commands) = (Sandbox::new(), std::collections::BTreeSet::new());
    for page in pages() {
        for block in blocks(&page, "sh") {
            commands.extend(block.replace("\\\n", "").lines().map(String::from));
        }
        for prose in pieces(&page).iter().step_by(2) {
            commands.extend(prose.split('`').skip(1).step_by(2).map(|code| code.replace('\n', " ")));
        }
    }
    commands.retain(|command| command.starts_with("towline ") && !command.starts_with("towline COMMAND"));
    assert!(commands.len() > 100, "{commands:?}");
    let is_unknown = |command: &&String| {
        let before = |text: &str, end: &str| text.split(end).next().unwrap().to_owned();
        let own = [" -- ", " #", " >"]
            .iter()
            .fold(command["towline ".len()..].replace(['[', ']'], ""), |own, end| before(&own, end));
        let said = user.towline(&format!("{own} --help")).err();
        said.contains("unexpected argument") || said.contains("unrecognized subcommand")
    };
    let misspelt = ["towline pss", "towline ps --al"].map(String::from);
    assert_eq!(commands.iter().chain(&misspelt).filter(is_unknown).collect::<Vec<_>>(), misspelt.each_ref());
}

#[test]
fn every_file_in_the_manual_is_valid() {
    let user = Sandbox::new();
    let files: Vec<String> = pages().iter().flat_map(|page| blocks(page, "yaml")).collect();
    assert!(files.len() > 8);
    for file in files {
        let is_whole = file.contains("run:") || file.contains("kind:");
        user.write("job.yaml", if is_whole { file } else { format!("run: train\n{file}") });
        user.ok("validate job.yaml");
    }
}

#[test]
fn the_readmes_first_steps_work() {
    let user = reader();
    has(&follow(&user, "README.md", "towline ps"), &["python train.py on [0,1]"]);
    user.finished("train");
    has(&user.ok("logs train"), &["with [1e-4]", "with [3e-4]"]);
    user.write("towline.yaml", block("README.md", "yaml", "torchrun"));
    user.install("torchrun", r#"echo "torchrun $*""#);
    has(&user.ok("run"), &["torchrun", "train.py --lr 3e-4"]);
}

#[test]
fn an_admin_can_follow_the_pages_on_sharing_users_and_operations() {
    let user = reader();
    user.ok("projects create speech");
    user.ok("targets create --name burst");
    user.shell(&block("docs/users.md", "sh", "projects create").replace("--approval 100", "--approval always"));
    has(&user.ok("users list"), &["ml-1", "vision", "speech"]);

    let node = user.json("nodes")[0]["name"].as_str().unwrap().to_owned();
    let here = |text: String| text.replace("gpu-1, gpu-2", &node).replace("gpu-1", &node).replace("H100", "A100");
    user.write("sharing.yaml", here(block("docs/sharing.md", "yaml", "pool")));
    has(&follow(&user, "docs/sharing.md", "apply"), &["training", "vision", "python train.py on [0,1,2,3]"]);
    user.ok("delete -f sharing.yaml");
    user.shell("printf '#!/bin/sh\necho trained' >train; chmod +x train");
    has(&user.shell(&here(block("docs/sharing.md", "sh", "label"))), &["trained"]);

    follow(&user, "docs/operations.md", "retention");
    has(&user.ok("retention"), &["730d"]);
    let backup = block("docs/operations.md", "sh", "nightly.tar");
    user.shell(&backup.replace("towline server restore", "export TOWLINE_HOME=$HOME/new; towline server restore"));
    has(&user.shell("export TOWLINE_HOME=$HOME/new; towline users list; towline server stop"), &["ml-1"]);
}

#[test]
fn the_examples_of_a_workflow_and_of_the_api_run() {
    let user = reader();
    user.write("flow.yaml", block("docs/workflows.md", "yaml", "stages").replace("hpc", "local").replace('8', "4"));
    has(&user.ok("run flow.yaml"), &["python prepare.py --to /", "/prepare on [0,1,2,3] with [3e-4]"]);
    let example = block("docs/server.md", "sh", "curl").replace("~/.towline", "$TOWLINE_HOME");
    assert!(user.shell(&example).ends_with("}hello"));
}

//! Runs the suites in python/tests against this build, each with a home of its own.

use std::process::Command;

use crate::{
    sandbox::{Done, Sandbox, TOWLINE},
    serving,
};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../python");

pub fn python(user: &Sandbox) -> Command {
    let mut command = user.program("python3");
    command.arg("-B").env("PYTHONPATH", SOURCE).env("TOWLINE_PROGRAM", TOWLINE);
    command
}

fn suite(name: &str) {
    let Some(user) = serving::local() else { return };
    let done: Done = python(&user).args(["-W", "error", &format!("{SOURCE}/tests/{name}.py")]).output().unwrap().into();
    assert!(done.code == 0 && !done.err().contains("Ran 0 tests"), "{}{}", done.out(), done.err());
}

#[test]
fn the_sdk() {
    suite("test_sdk");
}

#[test]
fn gpu_train_s_api() {
    suite("test_gpu_train");
}

//! Builds the node program, statically linked, so that `towline` can carry it to any Linux machine or image.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

fn main() {
    for input in ["../files", "../node", "../protocol", "../../Cargo.lock", "../../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let target = env::var("TARGET").expect("cargo sets it");
    // Beside the profiles' own folders, so that they all share one build.
    let shared = out.ancestors().skip(1).take(6).find(|folder| folder.join("CACHEDIR.TAG").exists());
    let folder = shared.unwrap_or(&out).join("node-program");
    let is_static = build(&folder, &target, "-Ctarget-feature=+crt-static");
    if !is_static {
        println!(
            "cargo::warning=the node program is linked dynamically, and runs only where this machine's C library does; install the static one (glibc-static) and build again"
        );
        assert!(build(&folder, &target, ""), "the node program does not build");
    }
    fs::copy(folder.join(target).join("node/towline-node"), out.join("towline-node")).expect("the program was built");
}

fn build(folder: &Path, target: &str, flags: &str) -> bool {
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets it"));
    cargo.args(["build", "--locked", "--profile=node", "--package=towline-node", "--target", target]);
    cargo.arg("--target-dir").arg(folder).env("CARGO_BUILD_BUILD_DIR", folder).env("CARGO_ENCODED_RUSTFLAGS", flags);
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").status().is_ok_and(|status| status.success())
}

//! Puts node programs into `towline`, which carries them to any Linux machine or image.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// A folder that `release/node-programs.sh` has filled. Without it, one is built for this machine.
const BUILT_BEFORE: &str = "TOWLINE_NODE_PROGRAMS";

fn main() {
    println!("cargo::rerun-if-env-changed={BUILT_BEFORE}");
    // For the tests that need a real GPU, which are ignored elsewhere.
    println!("cargo::rustc-check-cfg=cfg(has_gpu)");
    if fs::exists("/dev/nvidiactl").unwrap_or(false) {
        println!("cargo::rustc-cfg=has_gpu");
    }
    if from_cargo("PROFILE") == "debug" && from_cargo("CARGO_CFG_TARGET_ENV") == "gnu" {
        // Tests start the program thousands of times, and relocating an unoptimised one takes a third of a command.
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
    let out = PathBuf::from(from_cargo("OUT_DIR"));
    let own = (from_cargo("CARGO_CFG_TARGET_OS") == "linux").then(|| from_cargo("CARGO_CFG_TARGET_ARCH"));
    let mut programs = match (env::var_os(BUILT_BEFORE), &own) {
        (Some(folder), _) => built_before(folder.as_ref()),
        (None, Some(own)) => vec![(own.clone(), build(&out))],
        (None, None) => {
            panic!("node programs are built on Linux: set {BUILT_BEFORE} as docs/5-internals/releasing.md says")
        }
    };
    let usual = own.unwrap_or("x86_64".into());
    programs.sort_by_key(|(architecture, _)| (*architecture != usual, architecture.clone()));
    assert!(programs.first().is_some_and(|(first, _)| *first == usual), "{BUILT_BEFORE} has no towline-node-{usual}");
    let entry = |(architecture, path): &(String, PathBuf)| {
        format!("({architecture:?}, include_bytes!({:?}))", path.to_string_lossy())
    };
    let list = programs.iter().map(entry).collect::<Vec<_>>().join(", ");
    fs::write(out.join("node_programs.rs"), format!("&[{list}]")).expect("the build folder can be written to");
}

fn from_cargo(name: &str) -> String {
    env::var(name).expect("cargo sets it")
}

fn built_before(folder: &Path) -> Vec<(String, PathBuf)> {
    println!("cargo::rerun-if-changed={}", folder.display());
    assert!(folder.is_absolute(), "{BUILT_BEFORE} must be an absolute path");
    let program =
        |item: fs::DirEntry| Some((item.file_name().to_str()?.strip_prefix("towline-node-")?.into(), item.path()));
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(program).collect()
}

fn build(out: &Path) -> PathBuf {
    for input in ["../files", "../node", "../protocol", "../system", "../../Cargo.lock", "../../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let (target, profile) =
        (from_cargo("TARGET"), if from_cargo("PROFILE") == "release" { "node" } else { "node-dev" });
    // The node program's build folder lies beside the profiles' own, so that tests and clippy share one build.
    let shared = out.ancestors().skip(1).take(6).find(|folder| folder.join("CACHEDIR.TAG").exists());
    let folder = shared.unwrap_or(out).join("node-program");
    let status = Command::new(from_cargo("CARGO"))
        .args(["build", "--locked", "--profile", profile, "--package=towline-node", "--target", &target])
        .args(["--features", "towline-files/ring"])
        .arg("--target-dir")
        .arg(&folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "the node program does not build. It needs the static C library: libc6-dev on Debian, glibc-static on Fedora"
    );
    let copy = out.join("towline-node");
    fs::copy(folder.join(target).join(profile).join("towline-node"), &copy).expect("the program was built");
    copy
}

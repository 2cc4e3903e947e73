//! The state of the repository that a workdir lies in.

use std::{path::Path, process::Command};

use towline_api::Git;

use crate::output;

/// None outside a repository, and before its first commit.
pub fn state(workdir: &Path) -> Option<Git> {
    workdir.ancestors().find(|folder| folder.join(".git").exists())?;
    let mut git = Command::new("git");
    git.args(["--no-optional-locks", "status", "--porcelain=v2", "--branch", "--no-ahead-behind"]).current_dir(workdir);
    let status = match git.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").output() {
        Ok(done) if done.status.success() => Ok(String::from_utf8_lossy(&done.stdout).into_owned()),
        Ok(done) => Err(String::from_utf8_lossy(&done.stderr).lines().next().unwrap_or_default().to_owned()),
        Err(error) => Err(error.to_string()),
    };
    let status =
        status.map_err(|why| output::warn(format!("the commit is not recorded, since git failed: {why}"))).ok()?;
    let commit =
        status.lines().find_map(|line| line.strip_prefix("# branch.oid ")).filter(|commit| *commit != "(initial)")?;
    Some(Git { commit: commit.into(), dirty: status.lines().any(|line| !line.starts_with('#')) })
}

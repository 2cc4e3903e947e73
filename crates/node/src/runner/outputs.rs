//! Gathers the files that a job names in `outputs` into its output folder.

use std::{fs, io, path::Path};

use towline_files::{folder, remove};
use towline_protocol::task::{Code, Task};

/// Says what could not be gathered. The workdir must be the current folder.
pub fn gather(task: &Task, to: &Path) -> Option<String> {
    let mut troubles = Vec::new();
    for pattern in &task.outputs {
        let literal = Path::new(pattern.trim_end_matches('/'));
        let found: Vec<_> = if literal.exists() {
            vec![literal.to_owned()]
        } else {
            glob::glob(pattern).into_iter().flatten().flatten().collect()
        };
        if found.is_empty() && !to.join(literal).exists() {
            troubles.push(format!("the output {pattern} was not found"));
        }
        // A workdir in place is the user's, so nothing is taken out of it.
        let failures = found.iter().filter_map(|path| take(path, &to.join(path), task.code != Code::InPlace).err());
        troubles.extend(failures.take(1).map(|error| format!("the output {pattern} could not be kept: {error}")));
    }
    (!troubles.is_empty()).then(|| troubles.join("; "))
}

fn take(from: &Path, to: &Path, may_move: bool) -> io::Result<()> {
    let to: std::path::PathBuf = to.components().collect();
    fs::create_dir_all(to.parent().unwrap_or(&to))?;
    if from.canonicalize()? == to {
        return Ok(());
    }
    // What lies behind a link may be anyone's.
    if may_move && !from.ancestors().any(Path::is_symlink) && from.file_name().is_some() {
        return folder::move_into(from, &to);
    }
    let draft = to.with_file_name(format!(".gathering-{}", std::process::id()));
    folder::copy(from, &draft).and_then(|()| folder::move_into(&draft, &to)).and(remove(&draft))
}

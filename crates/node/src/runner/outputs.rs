//! Gathers the files that a job names in `outputs` into its output folder.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use towline_files::{Manifest, folder, remove};
use towline_protocol::task::{Code, Task};

/// Says what could not be gathered, one trouble on each line. The workdir must be the current folder.
pub fn gather(task: &Task, to: &Path, began: SystemTime) -> Option<String> {
    let (mut troubles, mut taken, mut left_out) = (Vec::new(), HashSet::new(), Vec::new());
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
        for path in found {
            let place: PathBuf = to.join(&path).components().collect();
            if place.ancestors().any(|above| taken.contains(above))
                || path.canonicalize().is_ok_and(|path| path == place)
            {
                continue;
            }
            let was_written =
                fs::metadata(&place).is_ok_and(|there| there.is_file() && there.modified().is_ok_and(|at| at >= began));
            // A workdir in place is the user's, so nothing is taken out of it.
            match if was_written {
                Err(io::Error::other("the job wrote that name to $TOWLINE_OUTPUT_DIR too"))
            } else {
                take(&path, &place, task.code != Code::InPlace)
            } {
                Ok(unread) => left_out.extend(unread),
                Err(error) => troubles.push(format!("the output {} stays in the workdir: {error}", path.display())),
            }
            taken.insert(place);
        }
    }
    left_out.extend(Manifest::scan(to).map(|manifest| manifest.left_out).unwrap_or_default());
    let why = "stays on its node: it cannot be read, or its name is not UTF-8";
    troubles.extend(left_out.iter().map(|path| format!("the output {} {why}", path.display())));
    let more = troubles.len().checked_sub(MOST_TROUBLES).filter(|more| *more > 0);
    troubles.truncate(MOST_TROUBLES);
    troubles.extend(more.map(|more| format!("and {more} more outputs had trouble")));
    (!troubles.is_empty()).then(|| troubles.join("\n"))
}

const MOST_TROUBLES: usize = 5;

/// Returns what had to be left out.
fn take(from: &Path, to: &Path, may_move: bool) -> io::Result<Vec<PathBuf>> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    // What lies behind a link may be anyone's.
    if may_move && !from.ancestors().any(Path::is_symlink) && from.file_name().is_some() {
        return folder::move_into(from, to).map(|()| Vec::new());
    }
    let draft = to.with_file_name(format!(".gathering-{}", std::process::id()));
    let copied = folder::copy(from, &draft).and_then(|left_out| folder::move_into(&draft, to).map(|()| left_out));
    remove(&draft).and(copied)
}

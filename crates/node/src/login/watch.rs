//! Tells the server what the ranks have written. No notice of a change crosses a shared file system, so it looks.

use std::{
    collections::HashMap,
    fs, io,
    sync::{Condvar, Mutex},
    time::{Duration, Instant},
};

use towline_protocol::{batch::Progress, folder::NodeFolder, locked, login::Tell};

use super::{names, tell};
use crate::batch::pause;

const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Looks are spaced so that they take at most one part in this many of the time.
const DUTY: u32 = 10;

pub struct Watcher {
    node: NodeFolder,
    seen: Mutex<HashMap<String, Seen>>,
    /// When a job was last submitted, or did more than measure itself.
    stirred: Mutex<Instant>,
    woken: Condvar,
}

struct Seen {
    progress: Progress,
    stirred: Instant,
    due: Instant,
}

impl Watcher {
    pub fn new(node: &NodeFolder) -> Self {
        Self { node: node.clone(), seen: Mutex::default(), stirred: Mutex::new(Instant::now()), woken: Condvar::new() }
    }

    pub fn wake(&self) {
        *locked(&self.stirred) = Instant::now();
        self.woken.notify_one();
    }

    /// Rests while there is no job.
    pub fn keep_looking(&self) {
        loop {
            let began = Instant::now();
            let _ = self.look(None);
            let stirred = locked(&self.stirred);
            if names(&self.node.batches()).next().is_none() && stirred.elapsed() > LONGEST_PAUSE {
                drop(self.woken.wait(stirred));
            } else {
                let rest = pause(*stirred, LONGEST_PAUSE).max((began.elapsed() * DUTY).min(LONGEST_PAUSE * 5));
                drop(stirred);
                std::thread::sleep(rest.min(LONGEST_PAUSE / 4));
                let stirred = locked(&self.stirred);
                drop(self.woken.wait_timeout(stirred, rest.saturating_sub(LONGEST_PAUSE / 4)));
            }
        }
    }

    /// At the ranks of one run, or else at all that are due.
    pub fn look(&self, run: Option<&str>) -> io::Result<()> {
        let (mut seen, folder) = (locked(&self.seen), self.node.progress());
        let mut keys: Vec<String> =
            fs::read_dir(&folder)?.flatten().filter_map(|item| item.file_name().into_string().ok()).collect();
        keys.sort_unstable();
        seen.retain(|key, _| keys.binary_search(key).is_ok());
        let now = Instant::now();
        for key in keys.into_iter().filter(|key| !key.starts_with('.') && run.is_none_or(|run| key.starts_with(run))) {
            let known = seen.get(&key);
            if run.is_none() && known.is_some_and(|known| known.due > now) {
                continue;
            }
            let Ok(progress) = crate::batch::read_json::<Progress>(&folder.join(&key)) else { continue };
            let is_same =
                |known: &&Seen| Progress { sample: progress.sample.clone(), ..known.progress.clone() } == progress;
            let stirred = known.filter(is_same).map_or(now, |known| known.stirred);
            if known.is_none_or(|known| known.progress != progress) {
                tell(&Tell::Progress { key: key.clone(), progress: Box::new(progress.clone()) }, &[])?;
            }
            let mut latest = locked(&self.stirred);
            *latest = stirred.max(*latest);
            seen.insert(key, Seen { progress, stirred, due: now + pause(stirred, LONGEST_PAUSE) });
        }
        Ok(())
    }
}

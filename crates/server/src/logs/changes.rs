//! Wakes followers when a log file grows. One inotify instance serves all, since a user may have only a few.

use std::{
    collections::HashMap,
    fs::File,
    os::fd::AsRawFd,
    sync::{Arc, Mutex},
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor},
};
use tokio::sync::watch;
use towline_protocol::locked;

/// Where inotify cannot be had, followers look this often.
const POLL: Duration = Duration::from_millis(100);

pub struct FileChanges(Option<Arc<Shared>>);

struct Shared {
    inotify: Inotify,
    watched: Mutex<HashMap<WatchDescriptor, watch::Sender<()>>>,
}

impl FileChanges {
    pub fn start() -> Self {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC).ok();
        let shared = inotify.map(|inotify| Arc::new(Shared { inotify, watched: Mutex::default() }));
        if let Some(shared) = shared.clone() {
            std::thread::spawn(move || shared.deliver());
        }
        Self(shared)
    }

    /// Follows the open file, also when it is renamed.
    pub fn watch(&self, file: &File) -> FileWatch {
        self.watch_for(file, AddWatchFlags::IN_MODIFY)
    }

    /// Never returns where inotify cannot be had.
    pub async fn deleted(&self, file: &File) {
        let mut watch = self.watch_for(file, AddWatchFlags::IN_ATTRIB);
        while watch.0.is_some() {
            if file.metadata().is_ok_and(|file| std::os::unix::fs::MetadataExt::nlink(&file) == 0) {
                return;
            }
            watch.changed().await;
        }
        std::future::pending().await
    }

    fn watch_for(&self, file: &File, change: AddWatchFlags) -> FileWatch {
        FileWatch(self.0.as_ref().and_then(|shared| {
            let mut watched = locked(&shared.watched);
            let path = format!("/proc/self/fd/{}", file.as_raw_fd());
            let descriptor = shared.inotify.add_watch(path.as_str(), change).ok()?;
            Some((shared.clone(), descriptor, watched.entry(descriptor).or_default().subscribe()))
        }))
    }
}

impl Shared {
    fn deliver(&self) {
        while let Ok(events) =
            self.inotify.read_events().or_else(|errno| if errno == Errno::EINTR { Ok(Vec::new()) } else { Err(errno) })
        {
            let watched = locked(&self.watched);
            for event in events {
                if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
                    watched.values().for_each(|sender| sender.send_replace(()));
                } else if let Some(sender) = watched.get(&event.wd) {
                    sender.send_replace(());
                }
            }
        }
    }
}

pub struct FileWatch(Option<(Arc<Shared>, WatchDescriptor, watch::Receiver<()>)>);

impl FileWatch {
    pub async fn changed(&mut self) {
        match &mut self.0 {
            Some((.., receiver)) => drop(receiver.changed().await),
            None => tokio::time::sleep(POLL).await,
        }
    }
}

impl Drop for FileWatch {
    fn drop(&mut self) {
        let Some((shared, descriptor, receiver)) = self.0.take() else { return };
        let mut watched = locked(&shared.watched);
        drop(receiver);
        if watched.get(&descriptor).is_some_and(watch::Sender::is_closed) {
            watched.remove(&descriptor);
            let _ = shared.inotify.rm_watch(descriptor);
        }
    }
}

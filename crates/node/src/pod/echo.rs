//! Repeats the pod's latest spool in the container's own log, for `kubectl logs` and for a server that comes too late.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::PathBuf,
};

use towline_protocol::{
    folder::NodeFolder,
    message::{Cause, Exit},
    pod::{heading, read_key},
    spool::{Kind, Reader, Record, Started},
};

/// Blocks in one go, so that a flood of output holds up no signal.
const MOST_AT_ONCE: usize = 64;

pub struct Echo {
    pub key: String,
    pub attempt: u32,
    pub started: Option<Started>,
    pub exit: Option<Exit>,
    path: PathBuf,
    spool: File,
    offset: u64,
}

impl Echo {
    /// Of the newest spool, if that is of a later attempt than `known`.
    pub fn after(node: &NodeFolder, known: u32) -> Option<Self> {
        let keys = fs::read_dir(node.spools()).ok()?.flatten().filter_map(|item| item.file_name().into_string().ok());
        let (attempt, key) =
            keys.filter_map(|key| Some((read_key(&key)?.0, key))).max().filter(|(attempt, _)| *attempt > known)?;
        let path = node.spools().join(&key);
        Some(Self { key, attempt, started: None, exit: None, spool: File::open(&path).ok()?, path, offset: 0 })
    }

    /// Says whether there is more. Both streams go to stdout, which keeps their order.
    pub fn advance(&mut self) -> io::Result<bool> {
        let mut out = io::stdout().lock();
        for _ in 0..MOST_AT_ONCE {
            let batch = Reader(&self.spool).batch(self.offset)?;
            if std::mem::replace(&mut self.offset, batch.end) == batch.end {
                return out.flush().map(|()| false);
            }
            for frame in batch.frames() {
                match frame.record() {
                    Some(Record::Started(started)) => {
                        self.started = Some(started);
                        out.write_all(heading(self.attempt).as_bytes())?;
                    }
                    Some(Record::Exit(exit)) => self.exit = Some(exit),
                    _ if frame.kind == Kind::Record => {}
                    _ => out.write_all(frame.payload)?,
                }
            }
        }
        out.flush().map(|()| true)
    }

    /// Its runner holds the lock. One that has written nothing yet is about to, and must find the lock free.
    pub fn is_running(&self) -> bool {
        let is_locked = || self.spool.try_lock_shared().map(|()| self.spool.unlock()).is_err();
        !self.is_collected() && self.exit.is_none() && (self.started.is_none() || is_locked())
    }

    pub fn has_ended_by_itself(&self) -> bool {
        Reader(&self.spool).exit().ok().flatten().is_some_and(|exit| !is_imposed(&exit))
    }

    /// The server deletes a spool once it has recorded the end.
    pub fn is_collected(&self) -> bool {
        !self.path.exists()
    }
}

pub fn is_imposed(exit: &Exit) -> bool {
    matches!(exit.cause, Some(Cause::Stopped | Cause::Preempted))
}

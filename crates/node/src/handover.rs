//! The line between an agent and a runner that it forked.
//!
//! A fork and an exit cost as much as a short task does, so a runner that has finished one takes the next of its
//! slot, if that is already waiting. The line closing tells it to end instead.

use std::{
    fs::File,
    io::{self, IoSlice, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::net::UnixStream,
    },
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{ControlMessage, MsgFlags, sendmsg},
};
use towline_protocol::{spool::Started, task::TaskSpec};

pub struct Line(UnixStream);

impl Line {
    pub fn pair() -> io::Result<(Self, Self)> {
        UnixStream::pair().map(|(one, other)| (Self(one), Self(other)))
    }

    /// The spool goes along still locked, so the task never looks abandoned.
    pub fn give(&mut self, task: &TaskSpec, started: &Started, spool: &File) -> io::Result<()> {
        let json = serde_json::to_vec(&(task, started))?;
        let message = [&(json.len() as u64).to_le_bytes()[..], &json].concat();
        let files = [spool.as_raw_fd()];
        let rights = [ControlMessage::ScmRights(&files)];
        let sent = sendmsg::<()>(self.0.as_raw_fd(), &[IoSlice::new(&message)], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
        self.0.write_all(&message[sent..])
    }

    /// Says that the last task has ended, and waits for the next.
    pub fn ask_for_more(&mut self) -> Option<(TaskSpec, Started, File)> {
        self.0.write_all(&[0]).ok()?;
        // A read would be woken for nothing when the agent takes that byte.
        let _ = poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        let mut length = [0; 8];
        let spool = crate::system::receive_file(self.0.as_fd(), &mut length)?;
        let mut json = vec![0; u64::from_le_bytes(length) as usize];
        self.0.read_exact(&mut json).ok()?;
        serde_json::from_slice(&json).ok().map(|(task, started)| (task, started, spool))
    }

    /// Whether the runner asks for more. Otherwise it has died.
    pub fn is_asking(&mut self) -> bool {
        self.0.read_exact(&mut [0]).is_ok()
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

//! Keeps tasks off each other's ports, also those of other agents and schedulers on the machine.

use std::{
    fs, io,
    ops::Range,
    os::{
        fd::AsRawFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use nix::{
    sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, socket},
    unistd::Pid,
};
use towline_files::listing;
use towline_protocol::spool::Started;

use crate::process::{Process, Processes, field};

/// Below the ports that the kernel gives to outgoing connections, which could take one before the job binds it.
pub const RENDEZVOUS: Range<u16> = 20_000..29_000;
pub const SERVING: Range<u16> = 29_600..32_700;
/// Lower ids are those of daemons, which may listen for a job.
const FIRST_PERSON: u64 = 1000;

/// A port that no other task is given while this lives. A job may load for minutes before it binds its port.
pub struct Claim {
    pub port: u16,
    /// Abstract socket names belong to a network namespace, as ports do, and go with their last process.
    _name: Option<UnixDatagram>,
}

impl Claim {
    /// On a port that nothing is bound to.
    pub fn any(ports: Range<u16>) -> io::Result<Self> {
        let probe = socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
        std::iter::repeat_with(|| fastrand::u16(ports.clone()))
            .take(1000)
            .filter_map(|port| Some(Self { port, _name: Some(name(port).ok()?) }))
            .find(|claim| bind(probe.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, claim.port)).is_ok())
            .ok_or_else(|| io::Error::other(format!("no port from {} to {} is free", ports.start, ports.end - 1)))
    }

    /// On a port that is chosen already. Another rank of the run may hold it.
    pub fn on(port: u16) -> Self {
        Self { port, _name: name(port).ok() }
    }
}

fn name(port: u16) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("towline-port-{port}"))?)
}

/// A listening socket's user and inode.
#[derive(Debug, PartialEq)]
struct Listener(u64, u64);

/// `table` is in the form of `/proc/net/tcp`.
fn listeners(table: &str, port: u16) -> impl Iterator<Item = Listener> {
    const LISTEN: &str = "0A";
    let ending = format!(":{port:04X}");
    table.lines().filter_map(move |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, LISTEN, _, _, _, user, _, inode, ..] if local.ends_with(&ending) => {
            Some(Listener(user.parse().ok()?, inode.parse().ok()?))
        }
        _ => None,
    })
}

/// A process's user, and in how many process namespaces it is.
fn identity(pid: Pid) -> Option<(u64, usize)> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let ids = status.lines().find(|line| line.starts_with("NSpid:")).unwrap_or_default();
    Some((field(&status, "Uid:")?, ids.split_whitespace().count()))
}

/// Whether another user or run has taken one of the task's ports. In doubt it is the task's.
pub fn is_a_strangers(port: u16, key: &str, started: &Started) -> bool {
    let tables = ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default());
    let (tables, processes) = (tables.concat(), Processes::scan());
    let (own, depth) =
        (processes.descendants(Pid::from_raw(started.pid)), identity(Pid::this()).map(|(_, depth)| depth));
    // A container that the job has started is not below it, and may run as anyone.
    let may_be_own = |user| {
        let is_near = |process: &Process, its| own.iter().any(|own| own.pid == process.pid) || Some(its) > depth;
        let is_of_job =
            |process: Process| identity(process.pid).is_some_and(|(its, deep)| its == user && is_near(&process, deep));
        user < FIRST_PERSON || started.has_container || processes.all().any(is_of_job)
    };
    let holds = |process: &Process, inode| {
        let socket = format!("socket:[{inode}]");
        let mut files = listing(format!("/proc/{}/fd", process.pid).as_ref());
        files.any(|file| fs::read_link(file.path()).is_ok_and(|link| link.as_os_str() == socket.as_str()))
    };
    let is_of_another_run = |process: &Process| {
        process.variable("TOWLINE_RUN_ID").is_some() && !processes.is_of_task(*process, key, started)
    };
    let mut listeners = listeners(&tables, port).peekable();
    listeners.peek().is_some()
        && listeners.all(|Listener(user, inode)| {
            !may_be_own(user) || processes.all().any(|process| is_of_another_run(&process) && holds(&process, inode))
        })
}

#[cfg(test)]
mod tests {
    use std::{net::TcpListener, os::unix::fs::MetadataExt};

    use super::*;

    #[test]
    fn a_port_is_not_given_twice_before_it_is_bound() {
        let first = Claim::any(SERVING).unwrap();
        let only = first.port..first.port + 1;
        assert!(Claim::any(only.clone()).is_err_and(|error| error.to_string().contains("is free")));
        let _job = TcpListener::bind(("127.0.0.1", first.port)).unwrap();
        drop(first);
        assert!(Claim::any(only).is_err());
    }

    #[test]
    fn the_kernels_table_gives_a_listeners_user_and_inode() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let _connected = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = fs::metadata(format!("/proc/self/fd/{}", listener.as_raw_fd())).unwrap();
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        let found: Vec<Listener> = listeners(&table, listener.local_addr().unwrap().port()).collect();
        assert_eq!(found, [Listener(socket.uid().into(), socket.ino())]);
    }
}

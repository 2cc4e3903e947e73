//! Clients' connections, which the server and a gateway can cut whatever they carry: a reply's body, or a WebSocket.
//!
//! One is cut when its caller loses the right to it, or when that caller has too many that take no data.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, IoSlice},
    os::fd::{AsRawFd, RawFd},
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use nix::sys::socket::{Shutdown, shutdown};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    task::AbortHandle,
};
use towline_protocol::locked;

use crate::read_ahead::ReadAhead;

/// For one caller. Each holds a megabyte or two of buffers.
const MOST_STALLED: usize = 128;

/// The connections whose last write had to wait.
#[derive(Default)]
pub struct Stalled(Mutex<Stalls>);

#[derive(Default)]
struct Stalls {
    count: u64,
    /// The longest stalled first.
    by_caller: HashMap<String, BTreeMap<u64, Connection>>,
}

#[derive(Clone)]
pub struct Connection(Arc<Shared>);

struct Shared {
    is_cut: AtomicBool,
    state: Mutex<State>,
}

struct State {
    /// None once the socket is closed, and its number may be another's.
    socket: Option<RawFd>,
    /// Who made its latest request.
    caller: Option<(String, Arc<Stalled>)>,
    cutter: Option<AbortHandle>,
}

impl Connection {
    /// A request begins. Behind a proxy, the one before may have been another caller's.
    pub fn begin(&self, caller: Option<&str>, stalled: &Arc<Stalled>) {
        let mut state = locked(&self.0.state);
        state.cutter.take().inspect(AbortHandle::abort);
        state.caller = caller.map(|name| (name.into(), stalled.clone()));
    }

    /// In place of any earlier condition.
    pub fn cut_when(&self, condition: impl Future + Send + 'static) {
        let (mut state, connection) = (locked(&self.0.state), self.clone());
        if state.socket.is_some() {
            let cutter = tokio::spawn(async move {
                condition.await;
                connection.cut();
            });
            state.cutter.replace(cutter.abort_handle()).inspect(AbortHandle::abort);
        }
    }

    fn cut(&self) {
        self.0.is_cut.store(true, Relaxed);
        // This wakes whoever waits to read or to write.
        if let Some(socket) = locked(&self.0.state).socket {
            let _ = shutdown(socket, Shutdown::Both);
        }
    }

    fn check(&self) -> io::Result<()> {
        if self.0.is_cut.load(Relaxed) { Err(io::ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    }

    fn stall(&self) -> Option<Stall> {
        let (caller, stalled) = locked(&self.0.state).caller.clone()?;
        let (number, surplus) = {
            let Stalls { count, by_caller } = &mut *locked(&stalled.0);
            *count += 1;
            let own = by_caller.entry(caller.clone()).or_default();
            own.insert(*count, self.clone());
            (*count, if own.len() > MOST_STALLED { own.pop_first() } else { None })
        };
        surplus.inspect(|(_, longest)| longest.cut());
        Some(Stall { stalled, caller, number })
    }
}

/// A connection counts as stalled until this is dropped.
struct Stall {
    stalled: Arc<Stalled>,
    caller: String,
    number: u64,
}

impl Drop for Stall {
    fn drop(&mut self) {
        let by_caller = &mut locked(&self.stalled.0).by_caller;
        if let Some(own) = by_caller.get_mut(&self.caller) {
            own.remove(&self.number);
            if own.is_empty() {
                by_caller.remove(&self.caller);
            }
        }
    }
}

/// A socket whose reads and writes fail once its connection is cut.
pub struct Cuttable<S> {
    socket: S,
    pub connection: Connection,
    stall: Option<Stall>,
    ahead: ReadAhead,
}

impl<S: AsRawFd> Cuttable<S> {
    pub fn new(socket: S) -> Self {
        let state = Mutex::new(State { socket: Some(socket.as_raw_fd()), caller: None, cutter: None });
        let connection = Connection(Arc::new(Shared { is_cut: false.into(), state }));
        Self { socket, connection, stall: None, ahead: ReadAhead::default() }
    }
}

impl<S> Cuttable<S> {
    fn write(&mut self, write: impl FnOnce(&mut S) -> Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        self.connection.check()?;
        let written = write(&mut self.socket);
        self.stall = if written.is_pending() { self.stall.take().or_else(|| self.connection.stall()) } else { None };
        written
    }
}

impl<S> Drop for Cuttable<S> {
    fn drop(&mut self) {
        let mut state = locked(&self.connection.0.state);
        state.socket = None;
        state.cutter.take().inspect(AbortHandle::abort);
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Cuttable<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.connection.check()?;
        let Self { socket, ahead, .. } = self.get_mut();
        ahead.poll_read(Pin::new(socket), context, to)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Cuttable<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.write(|socket| Pin::new(socket).poll_write(context, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write(|socket| Pin::new(socket).poll_write_vectored(context, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

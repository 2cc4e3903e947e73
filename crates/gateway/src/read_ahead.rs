//! rustls reads 4 KiB at a time, which costs a large upload a system call for each. A fixed buffer would weigh on every
//! idle connection, so this one lasts only while more is waiting.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, ReadBuf};

const AHEAD: usize = 128 << 10;

#[derive(Default)]
pub struct ReadAhead {
    unread: BytesMut,
    /// The last read has filled its caller's buffer.
    has_more: bool,
}

impl ReadAhead {
    pub fn poll_read(
        &mut self,
        socket: Pin<&mut impl AsyncRead>,
        context: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() && (!self.has_more || to.remaining() >= AHEAD) {
            *self = Self::default();
            ready!(socket.poll_read(context, to))?;
        } else {
            if self.unread.is_empty() {
                self.unread.reserve(AHEAD);
                let read = tokio_util::io::poll_read_buf(socket, context, &mut self.unread);
                if read.is_pending() {
                    *self = Self::default();
                }
                ready!(read)?;
            }
            let length = self.unread.len().min(to.remaining());
            to.put_slice(&self.unread[..length]);
            self.unread.advance(length);
        }
        self.has_more = to.remaining() == 0;
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use futures_util::FutureExt;
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[test]
    fn bytes_keep_their_order_and_a_connection_that_waits_holds_no_buffer() {
        let ((mut far, mut near), mut ahead) = (tokio::io::duplex(4 * AHEAD), ReadAhead::default());
        let mut context = Context::from_waker(Waker::noop());
        for size in [1, 4096, 4097, AHEAD + 4096, 3 * AHEAD + 5] {
            let sent: Vec<u8> = (0..=250).cycle().take(size).collect();
            let (mut got, mut piece) = (Vec::new(), [0; 4096]);
            far.write_all(&sent).now_or_never().unwrap().unwrap();
            loop {
                let mut to = ReadBuf::new(&mut piece);
                let Poll::Ready(read) = ahead.poll_read(Pin::new(&mut near), &mut context, &mut to) else { break };
                read.unwrap();
                got.extend_from_slice(to.filled());
                assert_eq!(ahead.unread.is_empty(), got.len() == size || (got.len() - 4096).is_multiple_of(AHEAD));
            }
            assert!(got == sent, "{size}");
            assert_eq!(ahead.unread.capacity(), 0);
        }
    }
}

//! Carries a byte stream over a WebSocket: binary messages, with an empty one for the end of one direction.

use std::pin::pin;

use bytes::{Bytes, BytesMut};
use futures_util::{Sink, SinkExt, Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const CHUNK: usize = 128 << 10;
/// No message of a bridge is larger.
pub const LARGEST_MESSAGE: usize = 1 << 20;
/// The WebSocket library clears all of it before each read, which small messages would pay for.
pub const READ_BUFFER: usize = 16 << 10;

/// Returns when both directions have ended, or when either side has gone.
pub async fn bridge(local: impl AsyncRead + AsyncWrite, far: impl Sink<Bytes>, arriving: impl Stream<Item = Bytes>) {
    let (mut from, mut to) = tokio::io::split(local);
    let (mut far, mut arriving) = (pin!(far), pin!(arriving));
    let mut outward = pin!(async {
        let mut chunk = BytesMut::new();
        loop {
            chunk.reserve(CHUNK);
            let length = (&mut from).take(CHUNK as u64).read_buf(&mut chunk).await.unwrap_or(0);
            if far.send(chunk.split().freeze()).await.is_err() || length == 0 {
                return;
            }
        }
    });
    // Says whether the far side is still there.
    let mut inward = pin!(async {
        while let Some(bytes) = arriving.next().await {
            if bytes.is_empty() || to.write_all(&bytes).await.is_err() {
                let _ = to.shutdown().await;
                return true;
            }
        }
        false
    });
    let far_is_there = tokio::select! {
        () = &mut outward => {
            inward.await;
            return;
        }
        is_there = &mut inward => is_there,
    };
    if far_is_there {
        outward.await;
    }
}

//! A large request's body, for a thread that blocks. It comes one TLS record at a time, and each would wake that thread.

use std::{
    io::{self, BufRead},
    pin::pin,
};

use axum::body::Body;
use bytes::BytesMut;
use futures_util::TryStreamExt;
use tokio::{io::AsyncReadExt, sync::mpsc};
use tokio_util::io::{StreamReader, SyncIoBridge};

const BATCH: usize = 256 << 10;
const WAITING: usize = 2;

/// What has come before a break is given first, and then the error.
pub fn reader(body: Body) -> impl BufRead {
    let (sender, mut batches) = mpsc::channel(WAITING);
    tokio::spawn(async move {
        let mut from = pin!(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
        // One more is being read, and one filled. New memory for each would cost more than all the copying.
        let mut buffers: [BytesMut; WAITING + 2] = Default::default();
        for turn in (0..buffers.len()).cycle() {
            let (batch, mut read) = (&mut buffers[turn], Ok(1));
            batch.reserve(BATCH);
            while batch.len() < BATCH && matches!(read, Ok(1..)) {
                read = tokio::select! {
                    read = from.read_buf(batch) => read,
                    () = sender.closed() => return,
                };
            }
            let _ = sender.send(Ok(batch.split().freeze())).await;
            match read {
                Ok(0) => return,
                Ok(_) => {}
                Err(error) => return drop(sender.send(Err(error)).await),
            }
        }
    });
    SyncIoBridge::new(StreamReader::new(futures_util::stream::poll_fn(move |context| batches.poll_recv(context))))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[tokio::test]
    async fn all_bytes_come_in_order_and_a_break_after_them() {
        for (size, breaks) in [0, 1, BATCH, 9 * BATCH + 7].into_iter().flat_map(|size| [(size, false), (size, true)]) {
            let sent: Vec<u8> = (0..=250).cycle().take(size).collect();
            let pieces: Vec<_> = sent.chunks(10_000).map(|piece| Ok(piece.to_vec())).collect();
            let pieces = pieces.into_iter().chain(breaks.then(|| Err(io::Error::other("cut"))));
            let (mut reader, mut got) = (reader(Body::from_stream(futures_util::stream::iter(pieces))), Vec::new());
            let read = tokio::task::spawn_blocking(move || (reader.read_to_end(&mut got).is_err(), got));
            assert!(read.await.unwrap() == (breaks, sent), "{size} {breaks}");
        }
    }
}

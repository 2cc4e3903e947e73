//! A container's own log, for what no runner has sent.

use std::{io, pin::Pin};

use futures_util::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use memchr::memmem;
use towline_core::run::Part;
use towline_protocol::{pod::heading, task::Variables};

use super::{
    exec::PodDoor,
    objects::{Kind, MAIN},
};
use crate::cluster::log::{LogCopy, SEARCHED};

async fn open(door: &PodDoor, query: &str) -> io::Result<Pin<Box<dyn AsyncBufRead + Send>>> {
    let path = format!("{}/{}/log?container={MAIN}&{query}", Kind::Pod.collection(&door.namespace), door.pod);
    Ok(door.session.api.stream(&path).await?)
}

async fn so_far(door: &PodDoor) -> io::Result<Vec<u8>> {
    let mut log = Vec::new();
    open(door, &format!("limitBytes={SEARCHED}")).await?.read_to_end(&mut log).await?;
    // The kubelet says this with a status of 200.
    if log.starts_with(b"unable to retrieve container logs for ") {
        Err(io::ErrorKind::NotFound.into())
    } else {
        Ok(log)
    }
}

/// Adds what a dead pod's keeper has repeated and the spool lacks. Its runner has masked that already.
pub async fn recover(door: &PodDoor, part: Part) -> io::Result<()> {
    let (log, heading) = (so_far(door).await?, heading(part.attempt));
    let own = &log[memmem::rfind(&log, heading.as_bytes()).map_or(0, |at| at + heading.len())..];
    let mut copy = LogCopy::open(&door.session.agent.store.files.logs, part, &Variables::default())?;
    copy.begin(own).and_then(|()| copy.take(own, true))?;
    copy.close().map(drop)
}

/// Returns when the stream ends, which the container need not have.
pub async fn follow(door: &PodDoor, copy: &mut LogCopy, heard: impl Fn()) -> io::Result<()> {
    let known = if copy.is_empty()? { Vec::new() } else { so_far(door).await? };
    copy.begin(&known)?;
    let mut stream = open(door, "follow=1").await?;
    while let bytes @ [_, ..] = stream.fill_buf().await? {
        let length = bytes.len();
        copy.take(bytes, false)?;
        stream.consume_unpin(length);
        heard();
    }
    Ok(())
}

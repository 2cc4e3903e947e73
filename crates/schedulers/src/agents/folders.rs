//! Folders that stay on their node, and are read or written there one file at a time.

use std::io::{self, Read};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use towline_files::{MAX_MANIFEST, Manifest};
use towline_protocol::service::Service;

use super::{Agent, Stream};

impl Agent {
    pub async fn list_folder(&self, path: &str) -> io::Result<Manifest> {
        let read = |socket: &mut std::os::unix::net::UnixStream| {
            let mut bytes = Vec::new();
            socket.take(MAX_MANIFEST as u64).read_to_end(&mut bytes)?;
            if bytes.is_empty() { Err(io::Error::other("the folder cannot be read")) } else { Manifest::parse(&bytes) }
        };
        self.transport.open(Service::ListFolder { path: path.into() }).await?.blocking(read).await
    }

    /// The stream that carries the file's bytes. None if the folder has no such file.
    pub async fn read_file(&self, folder: &str, path: &str) -> io::Result<Option<Stream>> {
        let stream = self.transport.open(Service::SendFile { folder: folder.into(), path: path.into() }).await?;
        Ok(stream.line().await.is_ok().then_some(stream))
    }

    pub async fn write_file(&self, path: String, size: u64, bytes: impl AsyncRead + Unpin) -> io::Result<()> {
        let stream = self.transport.open(Service::ReceiveFile { path }).await?;
        let mut socket = stream.socket()?;
        socket.write_all(format!("{size}\n").as_bytes()).await?;
        if tokio::io::copy(&mut bytes.take(size), &mut socket).await? < size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Some(stream.line().await?)
            .filter(|error| !error.is_empty())
            .map_or(Ok(()), |error| Err(io::Error::other(error)))
    }
}

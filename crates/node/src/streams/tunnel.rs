//! Carries all of an endpoint's connections to one task over one stream.

use std::{
    fs::File,
    future::poll_fn,
    io::{self, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::socket::{setsockopt, sockopt},
};
use rustls::{ClientConfig, RootCertStore, crypto::CryptoProvider};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpStream, unix::pipe},
    time::{sleep, timeout},
};
use tokio_rustls::TlsConnector;
use tokio_util::compat::FuturesAsyncReadCompatExt;
use towline_protocol::{
    folder::NodeFolder,
    message::encode,
    spool::Reader,
    stream::{CONNECTED, Invitation, Listening},
    tunnel,
};

use super::{Stdio, read_line};
use crate::ports;

const LOOK_AGAIN: Duration = Duration::from_millis(50);
/// Telling one apart takes a look at every process.
const AFTER_A_STRANGER: Duration = Duration::from_millis(500);
const DIALLING: Duration = Duration::from_secs(4);
const LONGEST_INVITATION: usize = 16 << 10;

pub fn loopbacks(port: u16) -> [SocketAddr; 2] {
    [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
}

pub fn serve(node: &NodeFolder, key: &str) -> io::Result<()> {
    let spool = File::open(node.spools().join(key))?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(carry(&spool, key))
}

async fn listening(spool: &File, key: &str) -> io::Result<Option<Listening>> {
    let started = Reader(spool).started()?.unwrap_or_default();
    for (place, &port) in started.serves_on.iter().enumerate() {
        for address in loopbacks(port) {
            let answers = async || TcpStream::connect(address).await.is_ok();
            if !answers().await {
                continue;
            }
            if ports::is_a_strangers(port, key, &started) {
                sleep(AFTER_A_STRANGER).await;
            // A stranger that has left meanwhile is not seen.
            } else if answers().await {
                return Ok(Some(Listening { address, is_given: place == 0, echoes: true }));
            }
        }
    }
    Ok(None)
}

async fn carry(spool: &File, key: &str) -> io::Result<()> {
    let own = |file: BorrowedFd<'_>| {
        fcntl(file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        file.try_clone_to_owned()
    };
    let mut input = pipe::Receiver::from_owned_fd_unchecked(own(io::stdin().as_fd())?)?;
    let mut output = pipe::Sender::from_owned_fd_unchecked(own(io::stdout().as_fd())?)?;
    let found = loop {
        if let Some(found) = listening(spool, key).await? {
            break found;
        }
        // The server says nothing before the line, so this is its end.
        if timeout(LOOK_AGAIN, input.read_u8()).await.is_ok() {
            return Ok(());
        }
    };
    let mut line = Vec::new();
    encode(&found, &mut line);
    output.write_all(&line).await?;

    multiplex(input, output, found).await
}

pub fn dial_back(node: &NodeFolder, key: &str) -> io::Result<()> {
    let (spool, mut stream) = (File::open(node.spools().join(key))?, Stdio::open()?);
    let invitation = serde_json::from_str(&read_line(&mut stream, LONGEST_INVITATION)?)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let found = listening(&spool, key).await?.ok_or_else(|| io::Error::other("it listens on no port"))?;
        let socket = dial(&invitation).await.inspect_err(|error| drop(writeln!(stream, "{error}")))?;
        writeln!(stream, "{CONNECTED}")?;
        let (input, output) = tokio::io::split(socket);
        multiplex(input, output, found).await
    })
}

async fn dial(invitation: &Invitation) -> io::Result<impl AsyncRead + AsyncWrite + Send + use<>> {
    towline_files::web::choose_provider();
    let mut roots = RootCertStore::empty();
    roots.add(invitation.certificate.clone().into()).map_err(io::Error::other)?;
    let provider = CryptoProvider::get_default().ok_or_else(|| io::Error::other("this program has no TLS"))?;
    let config = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    let tls = TlsConnector::from(Arc::new(config.with_root_certificates(roots).with_no_client_auth()));
    let connect = async |host: &str| {
        let socket = TcpStream::connect((host.trim_matches(['[', ']']), invitation.port)).await?;
        socket.set_nodelay(true)?;
        setsockopt(&socket, sockopt::KeepAlive, &true)?;
        let name = Invitation::NAME.try_into().map_err(io::Error::other)?;
        let mut socket = tls.connect(name, BufReader::with_capacity(tunnel::BUFFER, socket)).await?;
        socket.write_all(invitation.secret.as_bytes()).await?;
        socket.flush().await.map(|()| socket)
    };
    let own = std::env::var(Invitation::SERVER_HOST).ok().filter(|_| invitation.is_beside_server);
    let host = own.as_ref().unwrap_or(&invitation.host);
    let dialled = timeout(DIALLING, connect(host)).await.map_err(io::Error::from).flatten();
    dialled
        .map_err(|error| io::Error::other(format!("its node cannot reach port {} of {host}: {error}", invitation.port)))
}

async fn multiplex(
    input: impl AsyncRead + Unpin,
    output: impl AsyncWrite + Send + Unpin + 'static,
    found: Listening,
) -> io::Result<()> {
    let mut tunnel = tunnel::open(input, output, yamux::Mode::Server);
    if let Some(Ok(stream)) = poll_fn(|context| tunnel.poll_next_inbound(context)).await {
        let (mut from, mut to) = tokio::io::split(stream.compat());
        tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
    }
    while let Some(Ok(stream)) = poll_fn(|context| tunnel.poll_next_inbound(context)).await {
        tokio::spawn(async move {
            let (mut stream, mut socket) = (stream.compat(), TcpStream::connect(found.address).await?);
            socket.set_nodelay(true)?;
            stream.write_u8(0).await?;
            tokio::io::copy_bidirectional_with_sizes(&mut stream, &mut socket, 32 << 10, 32 << 10).await
        });
    }
    Ok(())
}

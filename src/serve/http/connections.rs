//! Accepts connections and drives them. `axum::serve` has no limits on headers or time, so this uses hyper itself.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const MAX_CONNECTIONS: usize = 1000;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// It also closes an idle connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// A client that takes no data for so long is dropped, which frees its answer.
const WRITE_TIMEOUT: Duration = Duration::from_secs(300);
/// Closing a socket with unread data resets it, and a client that is still sending would lose our refusal.
const LINGER: Duration = Duration::from_secs(2);
/// At the end, how long clients have to read their last answers.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// An address that is ours, but that refuses connections until the model has loaded.
pub struct Socket(TcpSocket);

impl Socket {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        Ok(Self(socket))
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Needs a runtime's context.
    pub fn listen(self) -> io::Result<TcpListener> {
        self.0.listen(MAX_CONNECTIONS as u32)
    }
}

/// Runs until `ending` changes or is dropped.
pub async fn serve_connections(listener: TcpListener, router: Router, mut ending: watch::Receiver<()>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => _ = connections.spawn(drive(stream, router.clone(), ending.clone())),
                // The process is out of file descriptors, until a connection ends.
                Err(_) => sleep(Duration::from_millis(50)).await,
            },
            Some(_) = connections.join_next() => {}
            _ = ending.changed() => break,
        }
    }
    drop(listener);
    let _ = timeout(FLUSH_TIMEOUT, async { while connections.join_next().await.is_some() {} }).await;
}

/// When the client leaves, hyper drops the handler or the stream, and that calls the request off.
async fn drive(mut stream: TcpStream, router: Router, mut ending: watch::Receiver<()>) {
    // A socket that takes no options has already been closed, which the first read will find.
    let _ = stream.set_nodelay(true).and_then(|()| set_write_timeout(&stream));
    {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_header_size(MAX_HEADER_BYTES);
        let mut connection =
            pin!(builder.serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(router)));
        tokio::select! {
            _ = &mut connection => {}
            _ = ending.changed() => {
                connection.as_mut().graceful_shutdown();
                return drop(connection.await);
            }
        }
    }
    let _ = stream.shutdown().await;
    let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}

fn set_write_timeout(stream: &TcpStream) -> io::Result<()> {
    let milliseconds = WRITE_TIMEOUT.as_millis() as libc::c_uint;
    let (value, size) = ((&raw const milliseconds).cast(), size_of_val(&milliseconds) as libc::socklen_t);
    // SAFETY: the descriptor is open, and `value` points at `size` bytes that outlive the call.
    let status =
        unsafe { libc::setsockopt(stream.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, value, size) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

//! A TCP connection whose first bytes can be looked at before they are taken.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, SockRef, TcpKeepalive, Type};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;

use super::buffer::{BLOCK, Buffer};
use super::descriptors::CountedSocket;

/// TLS with a client.
pub(crate) type DownstreamTls = tokio_rustls::server::TlsStream<Socket>;
/// TLS with a backend.
pub(crate) type UpstreamTls = tokio_rustls::client::TlsStream<Socket>;

/// Reads in large pieces, since rustls asks for 4 KiB at a time and each ask would be a system call.
pub(crate) struct Socket {
    stream: TcpStream,
    unread: Buffer,
    counted: CountedSocket,
}

impl Socket {
    pub(crate) fn new(stream: TcpStream) -> Self {
        // Fails only on a connection that is already gone, which the first read reports.
        let _ = stream.set_nodelay(true);
        Self { stream, unread: Buffer::default(), counted: CountedSocket::default() }
    }

    /// Adds to `unread`, and returns how many bytes came: 0 at the end of the stream. The caller sets the limit.
    pub(crate) async fn read_ahead(&mut self) -> io::Result<usize> {
        poll_fn(|cx| {
            let result = self.unread.poll_read_from(cx, &mut self.stream);
            if result.is_pending() {
                self.unread.shrink();
            }
            result
        })
        .await
    }

    /// Bytes that have arrived and that the next read will give.
    pub(crate) fn unread(&self) -> &[u8] {
        self.unread.bytes()
    }

    pub(crate) fn consume(&mut self, count: usize) {
        self.unread.consume(count);
    }

    pub(crate) fn stream(&self) -> &TcpStream {
        &self.stream
    }

    pub(crate) fn into_parts(self) -> (TcpStream, Buffer, CountedSocket) {
        (self.stream, self.unread, self.counted)
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.unread.is_empty() {
            ready!(this.unread.poll_read_from(cx, &mut this.stream))?;
        }
        let count = this.unread.len().min(out.remaining());
        out.put_slice(&this.unread.bytes()[..count]);
        this.unread.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match slices {
            // `send` takes a shorter way through the kernel than `writev`.
            [only] => Pin::new(&mut self.stream).poll_write(cx, only),
            _ => Pin::new(&mut self.stream).poll_write_vectored(cx, slices),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// Finds a peer that vanished from a quiet connection, and keeps NAT entries on the way alive.
pub(crate) fn keep_alive(socket: SockRef<'_>) -> io::Result<()> {
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)),
    )
}

/// Keeps the kernel from queuing megabytes for a peer that reads slowly, behind which a client's pings would wait.
/// Bytes in flight do not count, so a long, fast path is still filled.
pub(crate) fn limit_unsent(socket: &TcpStream) {
    // Fails only on a connection that is already gone, which the next read reports.
    let _ = SockRef::from(socket).set_tcp_notsent_lowat(BLOCK as u32);
}

pub(crate) fn unlimit_unsent(socket: &TcpStream) {
    // Zero stands for the host's default.
    let _ = SockRef::from(socket).set_tcp_notsent_lowat(0);
}

/// Fixes the receive buffer, which the kernel would grow to megabytes. It can be fixed again, but never grows again.
pub(crate) fn fix_unread(socket: &TcpStream, bytes: usize) {
    // Fails only on a connection that is already gone.
    let _ = SockRef::from(socket).set_recv_buffer_size(bytes);
}

/// The most that `fix_unread` can set, which is the host's `net.core.rmem_max`. Zero if that cannot be learned.
pub(crate) fn max_unread() -> usize {
    static MAX: LazyLock<io::Result<usize>> = LazyLock::new(|| {
        let socket = socket2::Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_recv_buffer_size(i32::MAX as usize)?;
        // The kernel reports twice the size, since it adds room for its own bookkeeping.
        Ok(socket.recv_buffer_size()? / 2)
    });
    *MAX.as_ref().unwrap_or(&0)
}

/// Asks the kernel, which knows before any of our tasks does.
pub(crate) fn peer_has_closed(socket: &impl AsFd) -> bool {
    let mut asked = [PollFd::new(socket, PollFlags::RDHUP)];
    rustix::io::retry_on_intr(|| poll(&mut asked, Some(&Timespec::default()))) != Ok(0)
}

/// Closes without a reset, which would destroy our last answer if the peer is still sending.
pub(crate) async fn linger(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    let close = async {
        stream.shutdown().await?;
        let mut discarded = Buffer::default();
        while poll_fn(|cx| discarded.poll_read_from(cx, &mut stream)).await? > 0 {
            discarded.consume(usize::MAX);
        }
        io::Result::Ok(())
    };
    let _ = tokio::time::timeout(Duration::from_secs(2), close).await;
}

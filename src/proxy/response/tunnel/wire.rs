//! Moves bytes between one connection and its side of a port-forward's session.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite};

use crate::k8s::port_forward::{Session, Side};
use crate::net::{BLOCK, Buffer};

/// TLS gives one record of at most 16 KiB a read. They are gathered up to this, so that, framed anew, they fit a block.
const GATHERED: usize = BLOCK - 40 * 1024;

pub(super) struct Wire<S> {
    pub stream: S,
    pub side: Side,
    /// Read before the session began, and still to be given to it.
    pub early: Buffer,
    /// Its last bytes have been read.
    pub has_ended: bool,
    /// Bytes that have been read from it, and written to it.
    pub bytes: (u64, u64),
    unflushed: bool,
    write_failed: bool,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Wire<S> {
    pub(super) fn new((stream, early): (S, Buffer), side: Side) -> Self {
        Self { stream, side, early, has_ended: false, bytes: (0, 0), unflushed: false, write_failed: false }
    }

    /// What has arrived, which may be nothing. Also says whether more may be there at once.
    pub(super) fn read(&mut self, cx: &mut Context<'_>) -> (Buffer, bool) {
        let (mut input, mut has_more) = (std::mem::take(&mut self.early), true);
        while has_more && input.len() < GATHERED {
            let read = input.poll_read_from(cx, &mut self.stream);
            has_more = matches!(read, Poll::Ready(Ok(1..)));
            self.has_ended = read.is_ready() && !has_more;
        }
        self.bytes.0 += input.len() as u64;
        (input, has_more)
    }

    /// Ready once the side's output is gone. A peer that cannot be written to is still read, for what it has sent.
    pub(super) fn poll_send(&mut self, cx: &mut Context<'_>, session: &mut Session) -> Poll<()> {
        self.write_failed = self.write_failed || ready!(self.poll_write(cx, session)).is_err();
        session.consume(self.side, usize::MAX);
        Poll::Ready(())
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, session: &mut Session) -> Poll<io::Result<()>> {
        while let output @ [_, ..] = session.output(self.side) {
            let written = ready!(Pin::new(&mut self.stream).poll_write(cx, output))?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            session.consume(self.side, written);
            (self.bytes.1, self.unflushed) = (self.bytes.1 + written as u64, true);
        }
        if self.unflushed {
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }
}

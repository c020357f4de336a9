//! Gathers what h2 writes in one turn into few TLS records and one system call, and ends a turn that has read enough.
//!
//! h2 flushes after each DATA frame. So its flushes are ignored, and the task that polls the connection calls
//! `poll_send` when h2 has had its turn.

#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{BLOCK, Buffer};

/// The most plaintext in a TLS record.
const RECORD: usize = 16 * 1024;
/// With the records' own bytes, this fits the buffer limit that connections give rustls.
const WRITE_AT_ONCE: usize = BLOCK - RECORD;
/// h2 reads until the socket is empty, which can be megabytes. After this much the streams get a turn, so that they
/// find their data in the CPU's cache, and a small response does not wait for a large one. A turn's last read
/// usually goes less than a record past this, so that all of it still leaves in one write.
const READ_PER_TURN: usize = WRITE_AT_ONCE - RECORD;

/// A TLS stream that can encrypt now and write later.
pub(crate) trait Encrypt: AsyncWrite + Unpin {
    /// Takes as much as its buffer has room for. The next flush writes it.
    fn encrypt(&mut self, plaintext: &[IoSlice<'_>]) -> io::Result<usize>;
}

impl<T: AsyncRead + AsyncWrite + Unpin> Encrypt for tokio_rustls::server::TlsStream<T> {
    fn encrypt(&mut self, plaintext: &[IoSlice<'_>]) -> io::Result<usize> {
        self.get_mut().1.writer().write_vectored(plaintext)
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> Encrypt for tokio_rustls::client::TlsStream<T> {
    fn encrypt(&mut self, plaintext: &[IoSlice<'_>]) -> io::Result<usize> {
        self.get_mut().1.writer().write_vectored(plaintext)
    }
}

pub(crate) struct BatchedWriter<T>(Rc<RefCell<Inner<T>>>);

struct Inner<T> {
    stream: T,
    /// Less than a record.
    batch: Buffer,
    /// Bytes encrypted since the last flush.
    unflushed: usize,
    read_this_turn: usize,
    has_read: bool,
}

impl<T: Encrypt> BatchedWriter<T> {
    pub(crate) fn new(stream: T) -> Self {
        let batch = Buffer::default();
        Self(Rc::new(RefCell::new(Inner { stream, batch, unflushed: 0, read_this_turn: 0, has_read: false })))
    }

    /// Whether anything has been read since the last call.
    pub(crate) fn take_has_read(&self) -> bool {
        std::mem::take(&mut self.0.borrow_mut().has_read)
    }

    pub(crate) fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let inner = &mut *self.0.borrow_mut();
        while !inner.batch.is_empty() {
            ready!(inner.poll_encrypt(cx, &[]))?;
        }
        inner.poll_flush(cx)
    }
}

impl<T: Encrypt> Inner<T> {
    /// Encrypts the batch and then `more`, as far as there is room. Returns how much of `more` it took.
    fn poll_encrypt(&mut self, cx: &mut Context<'_>, more: &[u8]) -> Poll<io::Result<usize>> {
        if self.unflushed + self.batch.len() + more.len() > WRITE_AT_ONCE {
            ready!(self.poll_flush(cx))?;
        }
        let batched = self.batch.len();
        let taken = self.stream.encrypt(&[IoSlice::new(self.batch.bytes()), IoSlice::new(more)])?;
        self.batch.consume(taken);
        self.unflushed += taken.max(1);
        if taken == 0 {
            // TLS's own messages have filled its buffer.
            ready!(self.poll_flush(cx))?;
        }
        Poll::Ready(Ok(taken.saturating_sub(batched)))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.unflushed > 0 {
            let Poll::Ready(()) = Pin::new(&mut self.stream).poll_flush(cx)? else {
                self.batch.shrink();
                return Poll::Pending;
            };
            self.unflushed = 0;
        }
        Poll::Ready(Ok(()))
    }

    /// Whole records are encrypted from where they are. Only a remainder is copied, to go with what comes next.
    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        while self.batch.len() + bytes.len() >= RECORD {
            if let taken @ 1.. = ready!(self.poll_encrypt(cx, &bytes[..RECORD - self.batch.len()]))? {
                return Poll::Ready(Ok(taken));
            }
        }
        self.batch.extend(bytes);
        Poll::Ready(Ok(bytes.len()))
    }
}

impl<T> Clone for BatchedWriter<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for BatchedWriter<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let inner = &mut *self.0.borrow_mut();
        let read_so_far = std::mem::take(&mut inner.read_this_turn);
        if read_so_far >= READ_PER_TURN {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = out.filled().len();
        let result = ready!(Pin::new(&mut inner.stream).poll_read(cx, out));
        inner.read_this_turn = read_so_far + out.filled().len() - before;
        inner.has_read = true;
        Poll::Ready(result)
    }
}

impl<T: Encrypt> AsyncWrite for BatchedWriter<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0.borrow_mut().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let inner = &mut *self.0.borrow_mut();
        let mut total = 0;
        for slice in slices {
            let mut rest = &slice[..];
            while !rest.is_empty() {
                let Poll::Ready(taken) = inner.poll_write(cx, rest)? else {
                    return if total == 0 { Poll::Pending } else { Poll::Ready(Ok(total)) };
                };
                (rest, total) = (&rest[taken..], total + taken);
            }
        }
        Poll::Ready(Ok(total))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.0.borrow_mut().stream).poll_shutdown(cx)
    }
}

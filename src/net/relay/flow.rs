//! One direction of a relay.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::{Inspector, RelayStream};
use crate::net::splice::Pipe;
use crate::net::{BLOCK, Buffer};

/// A read this large marks a bulk transfer. Below it, copying is cheaper than splicing.
const BULK: usize = 32 * 1024;
/// After this many rounds a busy flow lets the worker's other connections have a turn.
const MAX_ROUNDS: usize = 4;

pub(crate) struct Flow {
    buffer: Buffer,
    /// How much of the buffer may be written.
    released: usize,
    pipe: Option<Pipe>,
    sent: u64,
    source: ReadState,
    sink: WriteState,
    bulk: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum ReadState {
    Open,
    Ended,
    Failed,
}

#[derive(Clone, Copy, PartialEq)]
enum WriteState {
    Flushed,
    Unflushed,
    Shut,
    /// The source is still read, so that a peer that writes before it reads gets on to its reading.
    Failed,
}

/// An `Inspector`, as one direction sees it.
pub(crate) trait Direction {
    fn sent(&mut self, buffer: &mut Buffer, from: usize) -> usize;
    fn ended(&mut self, buffer: &mut Buffer, from: usize);
    fn interject(&mut self) -> Vec<u8>;
}

pub(crate) struct Up<'a, I>(pub &'a mut I);
pub(crate) struct Down<'a, I>(pub &'a mut I);

impl<I: Inspector> Direction for Up<'_, I> {
    fn sent(&mut self, buffer: &mut Buffer, from: usize) -> usize {
        self.0.client_sent(buffer, from)
    }

    fn ended(&mut self, _: &mut Buffer, _: usize) {
        self.0.client_ended();
    }

    fn interject(&mut self) -> Vec<u8> {
        Vec::new()
    }
}

impl<I: Inspector> Direction for Down<'_, I> {
    fn sent(&mut self, buffer: &mut Buffer, from: usize) -> usize {
        self.0.backend_sent(buffer, from)
    }

    fn ended(&mut self, buffer: &mut Buffer, from: usize) {
        self.0.backend_ended(buffer, from);
    }

    fn interject(&mut self) -> Vec<u8> {
        self.0.interject()
    }
}

impl Flow {
    pub(crate) fn new(buffer: Buffer) -> Self {
        Self {
            buffer,
            released: 0,
            pipe: None,
            sent: 0,
            source: ReadState::Open,
            sink: WriteState::Flushed,
            bulk: false,
        }
    }

    /// Moves what can be moved now, and arranges a wake-up for the rest.
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut impl RelayStream,
        to: &mut impl RelayStream,
        view: &mut impl Direction,
    ) {
        let mut drained = false;
        for _ in 0..MAX_ROUNDS {
            match self.poll_write(cx, to) {
                Poll::Pending => return self.buffer.shrink(),
                Poll::Ready(Err(_)) => self.sink = WriteState::Failed,
                Poll::Ready(Ok(())) => {}
            }
            if self.interject(view) {
                continue;
            }
            if drained || self.read_ended() {
                return self.buffer.shrink();
            }
            drained = self.poll_read(cx, from, to.plain().is_some(), view).is_pending();
        }
        cx.waker().wake_by_ref();
    }

    /// Puts the inspector's own bytes before any that it holds back. False if it has none.
    fn interject(&mut self, view: &mut impl Direction) -> bool {
        let own = if self.read_ended() || self.is_discarding() { Vec::new() } else { view.interject() };
        if !own.is_empty() {
            let all = [&own, self.buffer.bytes()].concat();
            self.buffer.replace_tail(0, &all);
            self.released = own.len();
        }
        !own.is_empty()
    }

    /// Ready when the source may have more at once, or has ended.
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut impl RelayStream,
        plain_sink: bool,
        view: &mut impl Direction,
    ) -> Poll<()> {
        if self.sink == WriteState::Failed {
            self.buffer.consume(usize::MAX);
            (self.released, self.pipe, self.bulk) = (0, None, false);
        }
        let before = self.buffer.len();
        let result = if self.bulk
            && plain_sink
            && before == 0
            && let Some(socket) = from.plain()
            && let Some(mut pipe) = Pipe::borrow()
        {
            let result = pipe.poll_fill(cx, socket);
            if let Poll::Ready(Ok(count @ 1..)) = result {
                self.sent += count as u64;
                self.bulk = count >= BULK / 8;
                self.pipe = Some(pipe);
            } else {
                pipe.give_back();
            }
            result
        } else {
            // TLS gives one record a read; gathering them makes the write large.
            let mut result = self.buffer.poll_read_from(cx, from);
            while matches!(result, Poll::Ready(Ok(1..))) && self.buffer.len() < BLOCK - 16 * 1024 {
                result = self.buffer.poll_read_from(cx, from);
            }
            if self.buffer.len() > before {
                self.bulk = self.buffer.len() - before >= BULK;
                self.inspect(view);
            }
            result
        };
        match ready!(result) {
            Ok(1..) => {}
            Ok(0) => self.end(ReadState::Ended, view),
            // A FIN without close_notify, which in a tunnel is an ordinary half-close.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => self.end(ReadState::Ended, view),
            Err(_) => self.end(ReadState::Failed, view),
        }
        Poll::Ready(())
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, to: &mut impl RelayStream) -> Poll<io::Result<()>> {
        if matches!(self.sink, WriteState::Shut | WriteState::Failed) {
            return Poll::Ready(Ok(()));
        }
        if let (Some(pipe), Some(socket)) = (&mut self.pipe, to.plain()) {
            ready!(pipe.poll_empty(cx, socket))?;
            self.pipe.take().into_iter().for_each(Pipe::give_back);
        }
        while self.released > 0 {
            let written = ready!(Pin::new(&mut *to).poll_write(cx, &self.buffer.bytes()[..self.released]))?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.buffer.consume(written);
            self.released -= written;
            self.sent += written as u64;
            self.sink = WriteState::Unflushed;
        }
        if self.read_ended() {
            // A peer that has closed already cannot be told of the end, and has missed nothing.
            let _ = ready!(Pin::new(to).poll_shutdown(cx));
            self.sink = WriteState::Shut;
        } else if self.sink == WriteState::Unflushed {
            ready!(Pin::new(to).poll_flush(cx))?;
            self.sink = WriteState::Flushed;
        }
        Poll::Ready(Ok(()))
    }

    pub(crate) fn inspect(&mut self, view: &mut impl Direction) {
        if self.sink != WriteState::Failed && self.buffer.len() > self.released {
            self.released = view.sent(&mut self.buffer, self.released);
        }
    }

    fn end(&mut self, how: ReadState, view: &mut impl Direction) {
        if self.source == ReadState::Open && self.sink != WriteState::Failed {
            view.ended(&mut self.buffer, self.released);
            self.released = self.buffer.len();
        }
        self.source = how;
    }

    pub(crate) fn fail_read(&mut self, view: &mut impl Direction) {
        self.end(ReadState::Failed, view);
    }

    /// Stops writing. False if it had stopped already.
    pub(crate) fn discard(&mut self) -> bool {
        std::mem::replace(&mut self.sink, WriteState::Failed) != WriteState::Failed
    }

    pub(crate) fn is_backlogged(&self) -> bool {
        self.sink == WriteState::Unflushed
            || self.sink == WriteState::Flushed && (self.released > 0 || self.pipe.is_some())
    }

    pub(crate) fn is_discarding(&self) -> bool {
        self.sink == WriteState::Failed
    }

    pub(crate) fn read_ended(&self) -> bool {
        self.source != ReadState::Open
    }

    pub(crate) fn read_failed(&self) -> bool {
        self.source == ReadState::Failed
    }

    pub(crate) fn is_done(&self) -> bool {
        self.read_ended() && matches!(self.sink, WriteState::Shut | WriteState::Failed)
    }

    pub(crate) fn sent(&self) -> u64 {
        self.sent
    }
}

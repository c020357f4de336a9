//! HTTP bodies, the same over either version and on either side.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Body, Frame};

pub(crate) enum Chunk {
    Data(Bytes),
    /// These end the body too.
    Trailers(Box<HeaderMap>),
    End,
}

/// The body stopped before its end. Whoever passes it on must abort too.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the body was cut")]
pub(crate) struct Cut;

pub(crate) type Polled = Poll<Result<Chunk, Cut>>;

/// A body whose receiver is not keeping up.
#[derive(Clone, Copy)]
pub(crate) struct Backpressure {
    /// Bytes that wait for the receiver.
    pub buffered: usize,
    /// Bytes that it has taken so far.
    pub written: u64,
}

pub(crate) trait BodySource {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled;

    /// Whether `End` is known to come next.
    fn is_end(&self) -> bool;

    /// Called in place of `poll_chunk` while the receiver has no room. Returns how many bytes wait here.
    fn stall(&mut self, _cx: &mut Context<'_>) -> usize {
        0
    }
}

/// A body that a peer sends us, or one of our own.
pub(crate) enum InboundBody {
    Whole(Bytes),
    Http1(hyper::body::Incoming),
    Http2(h2::RecvStream, Option<Box<Backlog>>),
}

/// What arrived during a stall. In h2's own queue, each tiny frame would cost hundreds of bytes and count against
/// the whole connection. Here they cost their length, which the stream's window bounds.
#[derive(Default)]
pub(crate) struct Backlog {
    data: BytesMut,
    cut: bool,
}

impl Backlog {
    /// In parts, so that the window reopens no faster than the receiver takes them.
    fn next_chunk(&mut self) -> Bytes {
        const MAX_CHUNK: usize = 64 * 1024;
        if self.data.len() > MAX_CHUNK { self.data.split_to(MAX_CHUNK) } else { std::mem::take(&mut self.data) }
            .freeze()
    }
}

impl InboundBody {
    pub(crate) fn http1(body: hyper::body::Incoming) -> Self {
        if body.is_end_stream() { Self::Whole(Bytes::new()) } else { Self::Http1(body) }
    }

    pub(crate) fn http2(stream: h2::RecvStream) -> Self {
        if stream.is_end_stream() { Self::Whole(Bytes::new()) } else { Self::Http2(stream, None) }
    }
}

impl BodySource for InboundBody {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        Poll::Ready(match self {
            Self::Whole(bytes) if bytes.is_empty() => Ok(Chunk::End),
            Self::Whole(bytes) => Ok(Chunk::Data(std::mem::take(bytes))),
            Self::Http1(body) => match ready!(Pin::new(body).poll_frame(cx)).transpose().map_err(|_| Cut)? {
                Some(frame) => Ok(frame.into_data().map(Chunk::Data).unwrap_or_else(|frame| {
                    frame.into_trailers().map_or(Chunk::End, |trailers| Chunk::Trailers(trailers.into()))
                })),
                None => Ok(Chunk::End),
            },
            Self::Http2(stream, backlog) => {
                let data = match backlog {
                    Some(held) if !held.data.is_empty() => Some(held.next_chunk()),
                    Some(held) if held.cut => return Poll::Ready(Err(Cut)),
                    _ => ready!(stream.poll_data(cx)).transpose().map_err(|_| Cut)?,
                };
                match data {
                    Some(data) => {
                        // Fails only for a stream that has ended, which needs no more window.
                        let _ = stream.flow_control().release_capacity(data.len());
                        Ok(Chunk::Data(data))
                    }
                    None => ready!(stream.poll_trailers(cx))
                        .map(|trailers| trailers.map_or(Chunk::End, |trailers| Chunk::Trailers(trailers.into())))
                        .map_err(|_| Cut),
                }
            }
        })
    }

    fn is_end(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Http1(body) => body.is_end_stream(),
            Self::Http2(stream, backlog) => {
                backlog.as_ref().is_none_or(|held| held.data.is_empty() && !held.cut) && stream.is_end_stream()
            }
        }
    }

    fn stall(&mut self, cx: &mut Context<'_>) -> usize {
        let Self::Http2(stream, backlog) = self else { return 0 };
        while let Poll::Ready(Some(result)) = stream.poll_data(cx) {
            let backlog = backlog.get_or_insert_default();
            let Ok(data) = result else {
                backlog.cut = true;
                break;
            };
            backlog.data.extend_from_slice(&data);
        }
        backlog.as_ref().map_or(0, |backlog| backlog.data.len())
    }
}

/// A source as hyper takes it.
pub(crate) struct HyperBody<S> {
    source: S,
    state: BodyState,
}

#[derive(PartialEq)]
enum BodyState {
    Open,
    /// hyper drops what it has not written when a body fails, so it gets one turn to write first.
    Failing,
    Ended,
}

impl<S> HyperBody<S> {
    pub(crate) fn new(source: S) -> Self {
        Self { source, state: BodyState::Open }
    }
}

impl<S: BodySource + Unpin> Body for HyperBody<S> {
    type Data = Bytes;
    type Error = Cut;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Cut>>> {
        let frame = match self.state {
            BodyState::Failing => return Poll::Ready(Some(Err(Cut))),
            BodyState::Ended => None,
            BodyState::Open => match ready!(self.source.poll_chunk(cx)) {
                Ok(Chunk::Data(data)) => return Poll::Ready(Some(Ok(Frame::data(data)))),
                Ok(Chunk::Trailers(trailers)) => Some(Frame::trailers(*trailers)),
                Ok(Chunk::End) => None,
                Err(Cut) => {
                    self.state = BodyState::Failing;
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
            },
        };
        self.state = BodyState::Ended;
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.state == BodyState::Ended || self.state == BodyState::Open && self.source.is_end()
    }
}

//! HTTP/2 connections to backends, which many clients share.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use h2::client::SendRequest;
use h2::{Ping, Reason};
use http::{Request, Response, Version};

use super::replay_body::ReplayReader;
use super::stall::Stall;
use crate::failure::Failure;
use crate::net::body::{BodySource, InboundBody};
use crate::net::sender::{BodySender, QueuedData};
use crate::net::{BatchedWriter, Task, UpstreamTls, spawn_task};
use crate::upstream::backend::Backend;
use crate::upstream::pool::Pool;
use crate::upstream::timing::CANCELLED_SLOT_REST;
use crate::work::{Entry, Placement, WorkKind};

pub(crate) const MAX_RESPONSE_HEAD: usize = (1 << 20) + (64 << 10);
/// What one stalled reader can make us hold.
const STREAM_WINDOW: u32 = 512 * 1024;
/// The most that the protocol allows, so that stalled streams can never use it up and stop the others.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// For a backend that sets no limit, or a very high one.
const MAX_STREAMS: usize = 250;
/// Watches leave one stream in this many to short requests, which would otherwise wait for a handshake just when
/// thousands of watches keep the backend busy with theirs.
const STREAMS_PER_RESERVED: usize = 50;
/// Under this stream limit, a reserve would cost too many more connections.
const MIN_STREAMS_FOR_RESERVE: usize = 8;

pub(crate) struct Http2Conn {
    sender: SendRequest<QueuedData>,
    stall: Rc<Stall>,
    open: Cell<usize>,
    idle_since: Cell<Instant>,
    /// When its resting slots were cancelled, oldest first. `None` where only the client that cancels can suffer.
    cancelled: Option<RefCell<VecDeque<Instant>>>,
}

/// One of a connection's streams, which is free again when this is dropped.
pub(crate) struct StreamSlot {
    connection: Rc<Http2Conn>,
    sender: Option<SendRequest<QueuedData>>,
    /// The backend is working on it, so dropping it cancels.
    running: bool,
}

impl Http2Conn {
    pub(super) async fn start(
        pool: &Arc<Pool>,
        backend: &Arc<Backend>,
        stream: UpstreamTls,
        is_shared: bool,
    ) -> Result<Rc<Self>, h2::Error> {
        let stream = BatchedWriter::new(stream);
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(MAX_RESPONSE_HEAD as u32)
            .enable_push(false)
            // Clients may cancel any number of watches, and frames that were on their way then are no offence.
            .max_concurrent_reset_streams(4 * MAX_STREAMS)
            .max_local_error_reset_streams(None)
            .handshake(stream.clone())
            .await?;
        let mut pings = connection.ping_pong().ok_or(Reason::INTERNAL_ERROR)?;
        let reads = stream.clone();
        let mut driver = Box::pin(poll_fn(move |cx| {
            let result = Pin::new(&mut connection).poll(cx);
            // After a failed write, the read side still has whatever the backend said last, and then fails too.
            let _ = stream.poll_send(cx);
            result
        }));
        // The answer comes after the backend's settings, so the stream limit is known before the first request.
        tokio::select! {
            biased;
            pong = pings.ping(Ping::opaque()) => { pong?; }
            ended = &mut driver => return Err(ended.err().unwrap_or(Reason::CONNECT_ERROR.into())),
        }
        let entry = Entry::placed(Placement::new(backend.id, WorkKind::Request));
        let (pool, backend) = (pool.clone(), backend.clone());
        let stall = Rc::<Stall>::default();
        let supervisor = stall.clone();
        // The driver has a task to itself, since each read and write polls all that shares it.
        let mut driver = tokio::task::spawn_local(driver);
        tokio::task::spawn_local(async move {
            tokio::select! {
                biased;
                _ = &mut driver => {}
                _ = poll_fn(|cx| entry.poll_command(cx)) => {}
                () = supervisor.supervise(pings, &backend, || reads.take_has_read()) => {}
                () = supervisor.follow(&pool) => {}
            }
            driver.abort();
            backend.request_probe();
        });
        Ok(Rc::new(Self {
            sender,
            stall,
            open: Cell::new(0),
            idle_since: Cell::new(Instant::now()),
            cancelled: is_shared.then(RefCell::default),
        }))
    }

    /// None when the connection is full, stalled or closing.
    pub(super) fn checkout(self: &Rc<Self>, is_long_lived: bool) -> Option<StreamSlot> {
        let most = self.sender.current_max_send_streams().clamp(1, MAX_STREAMS);
        let leaves_reserve = is_long_lived && most >= MIN_STREAMS_FOR_RESERVE;
        let limit = if leaves_reserve { most - most.div_ceil(STREAMS_PER_RESERVED) } else { most };
        if self.stall.is_stalled() || self.open.get() + self.resting_slots() >= limit {
            return None;
        }
        let sender = self.usable_sender()?;
        self.open.update(|open| open + 1);
        Some(StreamSlot { connection: self.clone(), sender: Some(sender), running: false })
    }

    fn resting_slots(&self) -> usize {
        let Some(cancelled) = &self.cancelled else { return 0 };
        let mut cancelled = cancelled.borrow_mut();
        while cancelled.pop_front_if(|when| when.elapsed() >= CANCELLED_SLOT_REST).is_some() {}
        cancelled.len()
    }

    pub(super) fn is_worth_keeping(&self, idle_timeout: Duration) -> bool {
        self.usable_sender().is_some() && (self.open.get() > 0 || self.idle_since.get().elapsed() < idle_timeout)
    }

    /// A fresh clone has no stream of its own to wait for, so it is ready unless the connection is closing.
    fn usable_sender(&self) -> Option<SendRequest<QueuedData>> {
        let mut sender = self.sender.clone();
        matches!(sender.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Ok(()))).then_some(sender)
    }
}

impl StreamSlot {
    pub(super) fn stall(&self) -> Rc<Stall> {
        self.connection.stall.clone()
    }

    /// The task sends what is left of the request's body.
    pub(super) async fn send(
        &mut self,
        request: Request<ReplayReader>,
    ) -> Result<(Response<InboundBody>, Option<Task>), Failure> {
        let (mut head, mut body) = request.into_parts();
        head.version = Version::HTTP_2;
        let mut sender = self.sender.take().ok_or(Failure::NotTaken)?;
        let (response, stream) =
            sender.send_request(Request::from_parts(head, ()), body.is_end()).map_err(|_| Failure::NotTaken)?;
        drop(sender);
        self.running = true;
        // Most bodies have come with their head. They leave with it too, and need no task.
        let mut sender = (!body.is_end()).then(|| BodySender::new(stream));
        sender.take_if(|sender| sender.poll_send(&mut Context::from_waker(Waker::noop()), &mut body).is_ready());
        let upload = sender.map(|mut sender| spawn_task(poll_fn(move |cx| sender.poll_send(cx, &mut body))));
        let response = response.await.map_err(|error| {
            self.running = false;
            // h2 gives a GOAWAY only to the streams past the last one that the backend took.
            let ignored = error.is_remote() && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM));
            if ignored { Failure::NotTaken } else { Failure::broken(&error) }
        })?;
        Ok((response.map(InboundBody::http2), upload))
    }

    /// The backend has ended the response, whole or not.
    pub(super) fn note_end(&mut self) {
        self.running = false;
    }
}

impl Drop for StreamSlot {
    fn drop(&mut self) {
        if self.running
            && let Some(cancelled) = &self.connection.cancelled
        {
            cancelled.borrow_mut().push_back(Instant::now());
        }
        self.connection.open.update(|open| open - 1);
        if self.connection.open.get() == 0 {
            self.connection.idle_since.set(Instant::now());
        }
    }
}

//! Three apiservers that fail, with bodies that are split and cut anywhere, and a client of a mover.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Deref;
use std::rc::Rc;
use std::str::FromStr;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::Uri;
use tokio::time::{Instant, sleep};

use super::super::cursor::Cursor;
use super::super::source::{Answer, MoveTarget, ResumeError, Source};
use super::super::stream::Mover;
use crate::k8s::watch::Encoding;
use crate::net::body::{BodySource, Chunk, Cut, Polled};
use crate::telemetry::access::End;
use crate::telemetry::metrics::WatchMove;
use crate::upstream::{BackendId, BackendState, WorkKind};
use crate::work::{Command, Mobility};

/// What the apiservers serve.
pub(super) trait Model: Default + 'static {
    fn answer(world: &Rc<World<Self>>, server: u64, uri: &Uri) -> Producer;
}

/// Adds what is new to a response's bytes, and says whether the response is over.
pub(super) type Producer = Box<dyn FnMut(&mut Context<'_>, &mut VecDeque<u8>) -> bool>;

#[derive(Default)]
pub(super) struct World<M> {
    model: M,
    random: RefCell<fastrand::Rng>,
    /// The client's.
    uri: RefCell<Uri>,
    pub encoding: Cell<Option<Encoding>>,
    pub servers: [Server; 3],
    pub denied: Cell<bool>,
    pub here: Cell<u64>,
    pub moves: Cell<usize>,
    /// The queries that the mover has sent.
    pub opened: RefCell<Vec<String>>,
    command: Cell<Option<Command>>,
    wakers: RefCell<Vec<Waker>>,
}

#[derive(Default)]
pub(super) struct Server {
    pub health: Cell<Health>,
    pub streams_taken: Cell<usize>,
    pub started: Cell<Option<Instant>>,
    /// Streams from an earlier life end, cleanly or not.
    life: Cell<(u64, bool)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Health {
    #[default]
    Ready,
    Draining,
    Frozen,
    Down,
}

#[derive(Default)]
pub(super) struct Client {
    pub received: RefCell<Vec<u8>>,
    /// When, and whether cleanly.
    pub ended: Cell<Option<(Instant, bool)>>,
    pub stalled: Cell<bool>,
}

pub(super) fn simulate<T>(test: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).build_local(Default::default()).unwrap().block_on(test)
}

pub(super) fn parameter<T: FromStr>(uri: &Uri, name: &str) -> Option<T> {
    form_urlencoded::parse(uri.query()?.as_bytes()).find(|(key, _)| key == name)?.1.parse().ok()
}

pub(super) async fn pass(milliseconds: u64) {
    sleep(Duration::from_millis(milliseconds)).await;
}

impl Client {
    pub(super) fn ended_cleanly(&self) -> Option<bool> {
        self.ended.get().map(|(_, cleanly)| cleanly)
    }
}

impl<M> Deref for World<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.model
    }
}

impl<M: Model> World<M> {
    pub(super) fn seeded(seed: u64) -> Rc<Self> {
        Rc::new(Self { random: fastrand::Rng::with_seed(seed).into(), ..Self::default() })
    }

    /// The client asks for `uri`, and the first server is asked for `sent`.
    pub(super) fn connect(self: &Rc<Self>, uri: Uri, sent: &Uri, cursor: impl Cursor) -> Rc<Client> {
        self.uri.replace(uri);
        let client = Rc::new(Client::default());
        let (mut mover, reader) = (Mover::new(self.clone(), self.stream(0, sent), cursor), client.clone());
        tokio::task::spawn_local(poll_fn(move |cx| {
            while !reader.stalled.get() {
                match std::task::ready!(mover.poll_chunk(cx)) {
                    Ok(Chunk::Data(data)) => reader.received.borrow_mut().extend(data),
                    end => {
                        reader.ended.set(Some((Instant::now(), end.is_ok())));
                        return Poll::Ready(());
                    }
                }
            }
            mover.stall(cx);
            Poll::Pending
        }));
        client
    }

    pub(super) fn roll(&self, sides: u64) -> u64 {
        self.random.borrow_mut().u64(..sides)
    }

    pub(super) fn end_streams(&self, server: u64, cleanly: bool) {
        self.servers[server as usize].life.update(|(life, _)| (life + 1, cleanly));
        self.wake();
    }

    pub(super) fn health(&self, server: u64) -> Health {
        self.servers[server as usize].health.get()
    }

    pub(super) fn set(&self, server: u64, health: Health) {
        self.servers[server as usize].health.set(health);
        self.wake();
    }

    pub(super) fn send(&self, command: Command) {
        self.command.set(Some(command));
        self.wake();
    }

    pub(super) fn wake(&self) {
        self.wakers.take().into_iter().for_each(Waker::wake);
    }

    fn listen(&self, cx: &Context<'_>) {
        let mut wakers = self.wakers.borrow_mut();
        if !wakers.iter().any(|waker| waker.will_wake(cx.waker())) {
            wakers.push(cx.waker().clone());
        }
    }

    fn stream(self: &Rc<Self>, server: u64, uri: &Uri) -> Stream<M> {
        let (life, produce) = (self.servers[server as usize].life.get().0, M::answer(self, server, uri));
        Stream { world: self.clone(), server, life, produce, pending: VecDeque::new(), is_over: false }
    }
}

pub(super) struct Stream<M> {
    world: Rc<World<M>>,
    server: u64,
    life: u64,
    produce: Producer,
    pending: VecDeque<u8>,
    is_over: bool,
}

impl<M: Model> BodySource for Stream<M> {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        let world = &self.world;
        world.listen(cx);
        let (life, cleanly) = world.servers[self.server as usize].life.get();
        if life != self.life && (self.pending.is_empty() || !cleanly && world.roll(2) == 0) {
            return Poll::Ready(if cleanly { Ok(Chunk::End) } else { Err(Cut) });
        }
        if world.health(self.server) == Health::Frozen {
            return Poll::Pending;
        }
        if life == self.life && !self.is_over {
            self.is_over = (self.produce)(cx, &mut self.pending);
        }
        if self.pending.is_empty() {
            return if self.is_over { Poll::Ready(Ok(Chunk::End)) } else { Poll::Pending };
        }
        // A part of an item now and the rest a moment later, so that faults can fall in between.
        if world.roll(4) == 0 {
            let waker = cx.waker().clone();
            tokio::task::spawn_local(async move {
                pass(20).await;
                waker.wake()
            });
            return Poll::Pending;
        }
        let count =
            if world.roll(2) == 0 { self.pending.len() } else { 1 + world.roll(self.pending.len() as u64) as usize };
        Poll::Ready(Ok(Chunk::Data(Bytes::from_iter(self.pending.drain(..count)))))
    }

    fn is_end(&self) -> bool {
        false
    }
}

impl<M: Model> Source for Rc<World<M>> {
    type Body = Stream<M>;
    type Guard = u64;

    async fn open(
        &self,
        BackendId(server): BackendId,
        rewrite: impl FnOnce(&Uri) -> Option<Uri>,
        _: WorkKind,
    ) -> Result<Answer<Self>, ResumeError> {
        let uri = rewrite(&self.uri.borrow()).unwrap();
        self.opened.borrow_mut().push(uri.query().unwrap().into());
        pass(self.roll(30)).await;
        match self.health(server) {
            Health::Frozen => std::future::pending().await,
            Health::Down => return Err(ResumeError::Unavailable),
            _ if self.denied.get() => return Err(ResumeError::Denied),
            _ => self.servers[server as usize].streams_taken.update(|count| count + 1),
        }
        Ok(Answer { body: self.stream(server, &uri), encoding: self.encoding.get(), guard: server })
    }

    fn targets(&self) -> Vec<MoveTarget> {
        let mut ready: Vec<_> = (0..3).filter(|server| self.health(*server) == Health::Ready).collect();
        self.random.borrow_mut().shuffle(&mut ready);
        let target = |id| MoveTarget { id: BackendId(id), history_since: self.servers[id as usize].started.get() };
        ready.into_iter().map(target).collect()
    }

    fn backend(&self) -> BackendId {
        BackendId(self.here.get())
    }

    fn state(&self) -> BackendState {
        match self.health(self.here.get()) {
            Health::Ready => BackendState::Ready,
            Health::Draining | Health::Down => BackendState::Draining,
            Health::Frozen => BackendState::Unreachable,
        }
    }

    async fn probe(&self) -> BackendState {
        pass(5).await;
        self.state()
    }

    fn move_delay(&self) -> Duration {
        Duration::from_millis(self.roll(50))
    }

    fn transfer(&self, guard: u64, why: Option<WatchMove>) {
        self.here.set(guard);
        self.moves.update(|moves| moves + usize::from(why.is_some()));
    }

    fn note_refusal(&self, _: BackendId, _: ResumeError) {}

    fn note_end(&self, _: End) {}

    fn set_mobility(&self, _: Mobility) {}

    fn poll_command(&self, cx: &mut Context<'_>) -> Poll<Command> {
        self.listen(cx);
        self.command.take().map_or(Poll::Pending, Poll::Ready)
    }
}

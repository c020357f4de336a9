//! A store, as far as a watch can tell: history that starts at an apiserver's restart, bookmarks, and 410s that come late.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use http::Uri;
use tokio::time::{Instant, sleep};

use super::world::{Health, Model, Producer, World, parameter};
use crate::k8s::watch::samples::{self, Sample};
use crate::k8s::watch::{Encoding, WatchQuery};

#[derive(Default)]
pub(super) struct Store {
    pub revision: Cell<u64>,
    /// The events that the watch's selector matches.
    pub history: RefCell<Vec<(&'static str, u64)>>,
    /// Where each server's history starts.
    pub oldest: [Cell<u64>; 3],
    /// Whether several deletions can share a version, as after a range deletion.
    pub batches: Cell<bool>,
    /// Whether the selector matches one object, which is then in the version of its last event.
    pub has_one_object: Cell<bool>,
    pub streaming_lists: Cell<StreamingLists>,
    bookmarks: Cell<u64>,
}

/// What bookmarks do to a watch of the current state.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum StreamingLists {
    #[default]
    Off,
    On,
    /// As with an old etcd.
    Refused,
}

/// Objects that exist before the watch, in no order, as a watch without a version gets them.
pub(super) const EXISTING: [u64; 3] = [70, 20, 90];

impl World<Store> {
    pub(super) fn with_store(seed: u64, encoding: Encoding) -> Rc<Self> {
        let world = Self::seeded(seed);
        world.revision.set(100);
        world.encoding.set(Some(encoding));
        world
    }

    pub(super) fn write(&self, selected: bool) {
        self.revision.update(|revision| revision + 1);
        let kind = match ["ADDED", "MODIFIED", "DELETED"][self.roll(3) as usize] {
            _ if self.has_one_object.get() && self.objects().is_empty() => "ADDED",
            "ADDED" if self.has_one_object.get() => "MODIFIED",
            kind => kind,
        };
        let count = if kind == "DELETED" && self.batches.get() { 1 + self.roll(4) } else { 1 };
        self.history.borrow_mut().extend((0..count).filter(|_| selected).map(|_| (kind, self.revision.get())));
        self.wake();
    }

    pub(super) fn bookmark(&self) {
        self.bookmarks.update(|count| count + 1);
        self.wake();
    }

    pub(super) fn start(&self, server: u64) {
        self.oldest[server as usize].set(self.revision.get());
        self.servers[server as usize].started.set(Some(Instant::now()));
        self.set(server, Health::Ready);
    }

    /// The versions of the objects that exist. Of several, only until the first write.
    pub(super) fn objects(&self) -> Vec<u64> {
        match self.history.borrow().last() {
            _ if !self.has_one_object.get() => EXISTING.into(),
            None => EXISTING[..1].into(),
            Some(("DELETED", _)) => Vec::new(),
            Some((_, version)) => vec![*version],
        }
    }
}

impl Model for Store {
    fn answer(world: &Rc<World<Self>>, server: u64, uri: &Uri) -> Producer {
        let (world, query) = (world.clone(), WatchQuery::of(uri));
        let after = parameter::<u64>(uri, "resourceVersion").filter(|after| *after > 0);
        let mut position = after.unwrap_or(world.revision.get());
        let (mut due, mut is_over) = (Vec::new(), false);
        if after.is_none() {
            due.extend(world.objects().into_iter().map(|version| Sample::new("ADDED", version)));
            match world.streaming_lists.get() {
                StreamingLists::On if query.wants_bookmarks => due.push(Sample::new("BOOKMARK", position)),
                StreamingLists::Refused if query.wants_bookmarks => {
                    (due, is_over) = (vec![Sample::new("ERROR", 500)], true)
                }
                _ => {}
            }
        }
        // Usually at once; sometimes after the watch has been taken for good.
        let delay = Duration::from_millis(if world.roll(5) == 0 { 700 } else { 1 });
        let mut refusal = (position < world.oldest[server as usize].get()).then(|| Box::pin(sleep(delay)));
        let mut last_bookmark = query.timeout.map(|time| Box::pin(sleep(time.saturating_sub(Duration::from_secs(2)))));
        let mut bookmarks = world.bookmarks.get();
        Box::new(move |cx, bytes| {
            if let Some(refusal) = &mut refusal {
                is_over = refusal.as_mut().poll(cx).is_ready();
                due.extend(is_over.then(Sample::expired));
            } else if !is_over {
                let history = world.history.borrow();
                let new = history.iter().filter(|(_, version)| *version > position);
                due.extend(new.map(|(kind, version)| Sample::new(kind, *version)));
                position = position.max(world.revision.get());
                let is_last = last_bookmark.take_if(|timer| timer.as_mut().poll(cx).is_ready()).is_some();
                let is_due = std::mem::replace(&mut bookmarks, world.bookmarks.get()) != bookmarks || is_last;
                due.extend((is_due && query.wants_bookmarks).then(|| Sample::new("BOOKMARK", position)));
            }
            bytes.extend(due.drain(..).flat_map(|sample| samples::encode(world.encoding.get().unwrap(), sample)));
            is_over
        })
    }
}

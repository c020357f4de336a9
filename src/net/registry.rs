//! A list of what is open, through which one thread sends commands to tasks on others.
//!
//! A command replaces one that was not yet taken, so the sender repeats it until it has been carried out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;
use slab::Slab;

use super::Guarded;

/// `T` describes an entry, and `C` is a command to it.
pub(crate) struct Registry<T, C>(Arc<Guarded<Entries<T, C>>>);

type Entries<T, C> = Slab<Arc<Registered<T, C>>>;

/// An entry, as the sender of commands sees it.
pub(crate) struct Registered<T, C> {
    pub info: T,
    has_command: AtomicBool,
    command: Guarded<Option<C>>,
    waker: AtomicWaker,
}

/// An entry, as its own task sees it. Dropping this removes the entry.
pub(crate) struct Registration<T, C> {
    registry: Registry<T, C>,
    key: usize,
    entry: Arc<Registered<T, C>>,
}

impl<T, C> Registry<T, C> {
    pub(crate) fn register(&self, info: T) -> Registration<T, C> {
        let entry = Arc::new(Registered {
            info,
            has_command: false.into(),
            command: Guarded::new(None),
            waker: AtomicWaker::new(),
        });
        let key = self.0.lock().insert(entry.clone());
        Registration { registry: Self(self.0.clone()), key, entry }
    }

    pub(crate) fn entries(&self) -> Vec<Arc<Registered<T, C>>> {
        self.0.lock().iter().map(|(_, entry)| entry.clone()).collect()
    }

    fn remove(&self, key: usize) {
        let mut entries = self.0.lock();
        entries.remove(key);
        if entries.is_empty() {
            *entries = Slab::new();
        }
    }
}

impl<T, C> Default for Registry<T, C> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T, C> Registered<T, C> {
    pub(crate) fn send(&self, command: C) {
        *self.command.lock() = Some(command);
        self.has_command.store(true, Ordering::Release);
        self.waker.wake();
    }
}

impl<T, C> Registration<T, C> {
    pub(crate) fn info(&self) -> &T {
        &self.entry.info
    }

    /// Lists it in another registry instead.
    pub(crate) fn transfer(&mut self, to: &Registry<T, C>) {
        let key = to.0.lock().insert(self.entry.clone());
        self.registry.remove(self.key);
        (self.registry, self.key) = (Registry(to.0.clone()), key);
    }

    /// To the task that polls this registration.
    pub(crate) fn send(&self, command: C) {
        self.entry.send(command);
    }

    pub(crate) fn poll_command(&self, cx: &mut Context<'_>) -> Poll<C> {
        let entry = &self.entry;
        entry.waker.register(cx.waker());
        if !entry.has_command.load(Ordering::Acquire) {
            return Poll::Pending;
        }
        entry.has_command.store(false, Ordering::SeqCst);
        entry.command.lock().take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T, C> Drop for Registration<T, C> {
    fn drop(&mut self) {
        // The waker keeps its task's memory, and the sender of commands may hold the entry a while longer.
        self.entry.waker.take();
        self.registry.remove(self.key);
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn a_transferred_entry_is_listed_once_and_keeps_its_command() {
        let (old, new) = (Registry::<u8, char>::default(), Registry::default());
        let listed = |registry: &Registry<u8, char>| Vec::from_iter(registry.entries().iter().map(|entry| entry.info));
        let (_stays, mut moves, _was_there) = (old.register(1), old.register(2), new.register(3));
        old.entries()[1].send('x');
        moves.transfer(&new);
        assert_eq!((listed(&old), listed(&new)), (vec![1], vec![3, 2]));
        assert_eq!(moves.poll_command(&mut Context::from_waker(Waker::noop())), Poll::Ready('x'));
        moves.transfer(&new);
        assert_eq!(listed(&new), [3, 2]);
        drop(moves);
        assert_eq!((listed(&old), listed(&new)), (vec![1], vec![3]));
    }
}

//! Small tools for tasks and shared state.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio_util::task::AbortOnDropHandle;

/// A task on this thread, which ends when this is dropped.
pub(crate) type Task = AbortOnDropHandle<()>;

pub(crate) fn spawn_task(future: impl Future<Output = ()> + 'static) -> Task {
    Task::new(tokio::task::spawn_local(future))
}

/// A mutex that outlives a panic: one failed connection must not take the others along.
#[derive(Default)]
pub(crate) struct Guarded<T>(Mutex<T>);

impl<T> Guarded<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

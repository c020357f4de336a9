//! State that every request reads and that seldom changes.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, MutexGuard};

use arc_swap::{ArcSwap, Guard};

use super::Guarded;

/// Readers take no lock, so no worker waits for another. Writers take turns, and each publishes a copy.
#[derive(Default)]
pub(crate) struct Published<T> {
    draft: Guarded<T>,
    current: ArcSwap<T>,
}

/// Readers see the changes when this is dropped.
pub(crate) struct Edit<'a, T: Clone> {
    draft: MutexGuard<'a, T>,
    current: &'a ArcSwap<T>,
}

impl<T: Clone> Published<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { current: ArcSwap::from_pointee(value.clone()), draft: Guarded::new(value) }
    }

    pub(crate) fn load(&self) -> Guard<Arc<T>> {
        self.current.load()
    }

    pub(crate) fn edit(&self) -> Edit<'_, T> {
        Edit { draft: self.draft.lock(), current: &self.current }
    }
}

impl<T: Clone> Deref for Edit<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.draft
    }
}

impl<T: Clone> DerefMut for Edit<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.draft
    }
}

impl<T: Clone> Drop for Edit<'_, T> {
    fn drop(&mut self) {
        self.current.store(Arc::new(self.draft.clone()));
        // What the writer reads next is read after the change can be seen.
        fence(SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_see_an_edit_whole_and_do_not_wait_for_it() {
        let pair = Published::new((0, 0));
        let mut edit = pair.edit();
        edit.0 = 1;
        assert_eq!(**pair.load(), (0, 0));
        edit.1 = 1;
        drop(edit);
        assert_eq!(**pair.load(), (1, 1));
    }
}

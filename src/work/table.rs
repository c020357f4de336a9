//! A worker's part of the table, and a piece of work's own entry in it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use slab::Slab;

use super::command::{Command, CutReason};
use super::denial::Denial;
use super::placement::Placement;

thread_local! {
    static TABLE: RefCell<Table> = const { RefCell::new(Table { rows: Slab::new(), opened: 0 }) };
}

struct Table {
    rows: Slab<Row>,
    opened: u64,
}

struct Row {
    work: Weak<dyn Work>,
    serial: u64,
    /// A copy of the entry's, so that a sample passes over idle streams without reading them.
    is_sampled: bool,
}

/// Finds a row for as long as it has the same work.
#[derive(Clone, Copy)]
pub(super) struct RowId {
    key: usize,
    serial: u64,
}

pub(crate) trait Work: Any {
    fn entry(&self) -> &Entry;

    /// What it must do now that the access rules or its listener may have changed.
    fn review(&self) -> Option<Command> {
        None
    }

    /// Charges its client for what it has used. Returns whether it must be sampled again.
    fn sample(&self, _now: Instant) -> bool {
        false
    }
}

/// Keeps work listed until it is dropped, and holds its latest command. One task polls it.
pub(crate) struct Entry {
    key: usize,
    is_sampled: Cell<bool>,
    inbox: RefCell<(Option<Command>, Option<Waker>)>,
    /// Present for long-lived work on a backend.
    placement: RefCell<Option<Box<Placement>>>,
}

/// Lists what `make` builds round the entry.
pub(crate) fn open<W: Work>(make: impl FnOnce(Entry) -> W) -> Rc<W> {
    Rc::new_cyclic(|work: &Weak<W>| {
        let key = TABLE.with_borrow_mut(|table| {
            table.opened += 1;
            table.rows.insert(Row { work: work.clone(), serial: table.opened, is_sampled: false })
        });
        make(Entry { key, is_sampled: Cell::new(false), inbox: RefCell::default(), placement: RefCell::default() })
    })
}

/// Samples all that has asked for it. Each worker calls this once a second.
pub(crate) fn sample() {
    let now = Instant::now();
    for work in rows(|row| row.is_sampled).into_iter().filter_map(find) {
        if !work.sample(now) {
            work.entry().set_sampled(false);
        }
    }
    TABLE.with_borrow_mut(|Table { rows, .. }| {
        if rows.len() < rows.capacity() / 4 {
            rows.shrink_to_fit();
        }
    });
}

/// The rows whose serial number is above `count`, and the latest serial number.
pub(super) fn opened_after(count: u64) -> (Vec<RowId>, u64) {
    (rows(|row| row.serial > count), TABLE.with_borrow(|table| table.opened))
}

fn rows(is_wanted: impl Fn(&Row) -> bool) -> Vec<RowId> {
    TABLE.with_borrow(|table| {
        let wanted = table.rows.iter().filter(|(_, row)| is_wanted(row));
        wanted.map(|(key, row)| RowId { key, serial: row.serial }).collect()
    })
}

pub(super) fn find(id: RowId) -> Option<Rc<dyn Work>> {
    TABLE.with_borrow(|table| table.rows.get(id.key).filter(|row| row.serial == id.serial)?.work.upgrade())
}

impl Entry {
    /// For work that is nothing but its place on a backend.
    pub(crate) fn placed(placement: Placement) -> Rc<Self> {
        let entry = open(|entry| entry);
        entry.set_placement(Some(placement));
        entry
    }

    pub(crate) fn send(&self, command: Command) {
        if let Command::Rebalance(to) = command {
            self.edit_placement(|placement| placement.told_to_go = Some((to, tokio::time::Instant::now())));
        }
        let (waiting, waker) = &mut *self.inbox.borrow_mut();
        if waiting.as_ref().is_none_or(|waiting| waiting.urgency() <= command.urgency()) {
            *waiting = Some(command);
        }
        waker.take().into_iter().for_each(Waker::wake);
    }

    /// Takes the command. A denial stays, so that whichever part of a request is waiting finds it.
    pub(crate) fn poll_command(&self, cx: &mut Context<'_>) -> Poll<Command> {
        match self.poll_denied(cx) {
            Poll::Ready(denial) => Poll::Ready(Command::Cut(CutReason::Denied(denial))),
            Poll::Pending => self.inbox.borrow_mut().0.take().map_or(Poll::Pending, Poll::Ready),
        }
    }

    /// For work that obeys no other command. Ready from then on.
    pub(crate) fn poll_denied(&self, cx: &mut Context<'_>) -> Poll<Arc<Denial>> {
        self.inbox.borrow_mut().1.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
        self.denial().map_or(Poll::Pending, Poll::Ready)
    }

    pub(super) fn denial(&self) -> Option<Arc<Denial>> {
        match &self.inbox.borrow().0 {
            Some(Command::Cut(CutReason::Denied(denial))) => Some(denial.clone()),
            _ => None,
        }
    }

    pub(crate) fn set_placement(&self, placement: Option<Placement>) {
        self.placement.replace(placement.map(Box::new));
    }

    /// `None` if it has no placement.
    pub(crate) fn edit_placement<T>(&self, edit: impl FnOnce(&mut Placement) -> T) -> Option<T> {
        self.placement.borrow_mut().as_deref_mut().map(edit)
    }

    pub(crate) fn is_sampled(&self) -> bool {
        self.is_sampled.get()
    }

    pub(crate) fn set_sampled(&self, is_sampled: bool) {
        if self.is_sampled.replace(is_sampled) != is_sampled {
            TABLE.with_borrow_mut(|table| table.rows[self.key].is_sampled = is_sampled);
        }
    }
}

impl Work for Entry {
    fn entry(&self) -> &Entry {
        self
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // The table is gone if the thread is ending.
        let _ = TABLE.try_with(|table| table.borrow_mut().rows.remove(self.key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::work::BackendId;

    fn taken(entry: &Entry) -> String {
        format!("{:?}", entry.poll_command(&mut Context::from_waker(Waker::noop())))
    }

    #[test]
    fn no_command_replaces_a_more_urgent_one_and_only_a_denial_stays() {
        let entry = open(|entry| entry);
        entry.send(Command::Cut(CutReason::Closed));
        entry.send(Command::Leave { from: BackendId(0), or_end: false });
        entry.send(Command::Cut(CutReason::Silent));
        assert_eq!([taken(&entry), taken(&entry)], ["Ready(Cut(Closed))", "Pending"]);
        entry.send(Command::Cut(CutReason::Denied(Denial::Address.into())));
        entry.send(Command::Cut(CutReason::Shutdown));
        assert_eq!([taken(&entry), taken(&entry)], ["Ready(Cut(Denied(Address)))"; 2]);
    }

    #[test]
    fn work_that_takes_an_ended_ones_row_is_not_found_in_its_name() {
        let ended = open(|entry| entry);
        let (key, [id]) = (ended.key, opened_after(0).0[..].try_into().unwrap());
        assert!(find(id).is_some());
        drop(ended);
        let next = open(|entry| entry);
        assert!(next.key == key && find(id).is_none());
    }
}

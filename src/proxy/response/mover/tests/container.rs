//! A container's log, as far as a client can tell: lines that are out of order, identical or unfinished, files that are
//! replaced, and node agents that are no kubelet.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, UNIX_EPOCH};

use http::Uri;

use super::world::{Model, Producer, World, parameter};

/// What a node agent puts before a line of this time, when it is asked for timestamps.
pub(super) type Stamp = fn(u64) -> String;

#[derive(Default)]
pub(super) struct Container {
    /// Of all files and all runs of the container.
    records: RefCell<Vec<Record>>,
    /// The node's, in milliseconds.
    pub clock: Cell<u64>,
    /// The first record of the current file.
    file_start: Cell<usize>,
    /// Where each finished run of the container ends.
    run_ends: RefCell<Vec<usize>>,
    /// None for the kubelet.
    pub agent: Cell<Option<Stamp>>,
}

/// A line of the runtime's file. A long line of the container's takes several.
struct Record {
    time: u64,
    text: String,
}

/// The kubelet's `ReadLogs`.
#[derive(Clone)]
pub(super) struct Reader {
    next: usize,
    run: usize,
    timestamps: bool,
    is_inside_line: bool,
}

impl World<Container> {
    pub(super) fn with_container(seed: u64) -> Rc<Self> {
        let world = Self::seeded(seed);
        world.clock.set(1_000_000);
        world
    }

    pub(super) fn write(&self, later: u64, text: &str) {
        self.clock.update(|clock| clock + later);
        self.write_at(self.clock.get(), text);
    }

    pub(super) fn write_at(&self, time: u64, text: &str) {
        self.records.borrow_mut().push(Record { time, text: text.into() });
        self.wake();
    }

    /// Whoever follows the old file goes on with the new one.
    pub(super) fn rotate(&self) {
        self.file_start.set(self.records.borrow().len());
        self.clock.update(|clock| clock + 1);
    }

    pub(super) fn restart_container(&self) {
        self.rotate();
        self.run_ends.borrow_mut().push(self.file_start.get());
        self.wake();
    }

    pub(super) fn reader(&self, uri: &Uri) -> Reader {
        let tail = parameter(uri, "tailLines").unwrap_or(usize::MAX);
        let next = self.records.borrow().len().saturating_sub(tail).max(self.file_start.get());
        Reader {
            next,
            run: self.run_ends.borrow().len(),
            timestamps: parameter(uri, "timestamps") == Some(true),
            is_inside_line: false,
        }
    }
}

impl Reader {
    /// What is new, and whether the container has ended.
    pub(super) fn read(&mut self, world: &Container) -> (String, bool) {
        let (records, end) = (world.records.borrow(), world.run_ends.borrow().get(self.run).copied());
        let mut output = String::new();
        for Record { time, text } in &records[self.next..end.unwrap_or(records.len())] {
            if self.timestamps && !self.is_inside_line {
                output += &world.agent.get().unwrap_or(kubelet)(*time);
            }
            output += text;
            (self.next, self.is_inside_line) = (self.next + 1, !text.ends_with('\n'));
        }
        (output, end.is_some())
    }
}

fn kubelet(time: u64) -> String {
    format!("{} ", humantime::format_rfc3339_nanos(UNIX_EPOCH + Duration::from_millis(time)))
}

impl Model for Container {
    fn answer(world: &Rc<World<Self>>, _: u64, uri: &Uri) -> Producer {
        let (mut reader, world) = (world.reader(uri), world.clone());
        Box::new(move |_, bytes| {
            let (new, has_ended) = reader.read(&world);
            bytes.extend(new.bytes());
            has_ended
        })
    }
}

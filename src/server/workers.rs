//! The threads that carry traffic.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::runtime::{Builder, Handle, LocalOptions, LocalRuntime};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::proxy::{self, Accepted, ListenerState};
use crate::telemetry::panics;
use crate::upstream::connection;
use crate::work;

pub(crate) struct Workers {
    workers: Vec<Worker>,
}

struct Worker {
    /// Bounded by the limit on handshakes.
    queue: UnboundedSender<Accepted>,
    connections: Arc<AtomicUsize>,
    runtime: Handle,
}

impl Workers {
    pub(crate) fn start(count: usize) -> io::Result<Self> {
        Ok(Self { workers: (0..count).map(Worker::start).collect::<io::Result<_>>()? })
    }

    /// Gives a connection to the worker that has the fewest, unless it is refused at a limit.
    pub(crate) fn assign(&self, stream: TcpStream, peer: SocketAddr, listener: &Arc<ListenerState>) {
        if let Some(worker) = self.workers.iter().min_by_key(|worker| worker.connections.load(Relaxed))
            && let Some(accepted) = Accepted::admit(stream, peer, listener, &worker.connections)
        {
            let _ = worker.queue.send(accepted);
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.workers.len()
    }

    pub(crate) fn connections(&self) -> usize {
        self.workers.iter().map(|worker| worker.connections.load(Relaxed)).sum()
    }

    pub(crate) fn tasks(&self) -> usize {
        self.workers.iter().map(|worker| worker.runtime.metrics().num_alive_tasks()).sum()
    }
}

impl Worker {
    fn start(number: usize) -> io::Result<Self> {
        let (queue, incoming) = unbounded_channel();
        let (report, started) = mpsc::channel();
        panics::spawn_critical_thread(format!("worker-{number}"), move || match runtime() {
            Ok(runtime) => {
                let _ = report.send(Ok(runtime.handle().clone()));
                runtime.block_on(serve(incoming));
            }
            Err(error) => drop(report.send(Err(error))),
        })?;
        Ok(Self { queue, connections: Arc::default(), runtime: started.recv().map_err(io::Error::other)?? })
    }
}

pub(super) fn runtime() -> io::Result<LocalRuntime> {
    Builder::new_current_thread().enable_all().build_local(LocalOptions::default())
}

async fn serve(mut incoming: UnboundedReceiver<Accepted>) {
    tokio::task::spawn_local(panics::critical("table of open work", work::serve_visits()));
    let mut sweeps = tokio::time::interval(Duration::from_secs(1));
    let mut trimmer = MemoryTrimmer::default();
    loop {
        tokio::select! {
            accepted = incoming.recv() => match accepted {
                Some(accepted) => proxy::spawn(accepted),
                None => return,
            },
            _ = sweeps.tick() => {
                connection::sweep();
                work::sample();
                crate::telemetry::clients::publish();
                crate::net::close_spare_pipes();
                trimmer.tick();
            }
        }
    }
}

/// Gives a worker's free memory back to the system when its load has dropped. By itself, the allocator does that only
/// while it is being used.
#[derive(Default)]
struct MemoryTrimmer {
    peak_tasks: usize,
    ticks: u32,
}

impl MemoryTrimmer {
    /// Memory is also returned after this many ticks, for a burst between two of them, or one that left its tasks alive.
    const MAX_TICKS: u32 = 10;

    fn tick(&mut self) {
        let tasks = Handle::current().metrics().num_alive_tasks();
        (self.peak_tasks, self.ticks) = (self.peak_tasks.max(tasks), self.ticks + 1);
        if self.peak_tasks - tasks > (self.peak_tasks / 4).max(16) || self.ticks == Self::MAX_TICKS {
            crate::net::free_spare_blocks();
            mimalloc::collect(true);
            *self = Self::default();
        }
    }
}

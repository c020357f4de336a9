//! What the control thread holds, and how a configuration is put into effect.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use tokio::sync::{Mutex, Notify};

use super::access::Blocks;
use super::control_socket::ControlSocket;
use super::drains::Drains;
use super::listen_socket::{self, ListenSocket, SocketKey};
use super::predecessor::{PredecessorConn, PredecessorLoad};
use super::state_file::{Commanded, StateFile};
use super::workers::Workers;
use crate::config::{Config, PoolKind};
use crate::net::Task;
use crate::proxy::{ListenerState, Routing};
use crate::telemetry::{access, log};
use crate::upstream::{self, Pool, PoolManager};
use crate::work;

/// Bounds the work of closing a port while connections keep arriving.
const MAX_BACKLOG_ON_CLOSE: usize = 4096;

pub(super) struct Process {
    pub started: Instant,
    pub workers: Workers,
    pub phase: Cell<ProcessPhase>,
    /// SIGQUIT has freed the ports for another program.
    pub has_quit: Cell<bool>,
    /// A port that another program holds is waited for, and is no error. Only during the start.
    pub waits_for_ports: Cell<bool>,
    /// Held through a reload or a handover.
    pub changing: Mutex<()>,
    /// Told when the ports have gone to a successor, or have been closed.
    pub left_ports: Notify,
    pub binary: Option<PathBuf>,
    pub control: RefCell<Option<ControlSocket>>,
    pub drains: Drains,
    pub blocks: Blocks,
    pub state_file: StateFile,
    /// The latest reload changed the settings, a certificate or a revocation list.
    pub reload_changed: Cell<bool>,
    /// The latest reload was refused, so the file is not what runs.
    pub stale_file: Cell<bool>,
    /// The latest renewal of certificates was refused.
    pub stale_certificates: Cell<bool>,
    pub successor: Cell<Option<u32>>,
    /// The process that this one took over from, while that finishes its streams.
    pub predecessor: Mutex<Option<PredecessorConn>>,
    /// What that process still carries, as it last said.
    pub predecessor_load: RefCell<Option<PredecessorLoad>>,
    config: RefCell<Arc<Config>>,
    /// One for each pool, including pools that were removed and still have streams.
    managers: RefCell<Vec<PoolManager>>,
    pub ports: RefCell<Vec<OpenPort>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ProcessPhase {
    Serving,
    /// Finishing what is open, after a signal or a handover.
    Stopping,
}

/// A socket, and its listener's index in the configuration unless it is the admin port's.
type AssignedSocket = (Rc<ListenSocket>, Option<usize>);

/// A listening socket, and what it leads to.
pub(super) struct OpenPort {
    pub socket: Rc<ListenSocket>,
    /// Absent for the admin port.
    pub listener: Option<(Arc<str>, Arc<ListenerState>)>,
    pub accepting: Option<Task>,
}

impl Process {
    /// It has no pools and no ports until `config` is applied.
    pub(super) fn new(config: Arc<Config>, binary: Option<PathBuf>) -> Result<Self, String> {
        Ok(Self {
            started: Instant::now(),
            workers: Workers::start(config.worker_count())
                .map_err(|error| format!("cannot start the workers: {error}"))?,
            phase: Cell::new(ProcessPhase::Serving),
            has_quit: Cell::new(false),
            waits_for_ports: Cell::new(false),
            changing: Mutex::new(()),
            left_ports: Notify::new(),
            binary,
            control: RefCell::new(None),
            drains: Drains::default(),
            blocks: Blocks::default(),
            state_file: StateFile::default(),
            reload_changed: Cell::new(false),
            stale_file: Cell::new(false),
            stale_certificates: Cell::new(false),
            successor: Cell::new(None),
            predecessor: Mutex::new(None),
            predecessor_load: RefCell::new(None),
            config: RefCell::new(config),
            managers: RefCell::default(),
            ports: RefCell::default(),
        })
    }

    /// Does `apply`, and also applies the log settings.
    pub(crate) async fn apply_file(
        &self,
        config: Arc<Config>,
        access_log: Option<access::Destination>,
        inherited: Vec<(SocketKey, OwnedFd)>,
    ) -> Result<(), String> {
        self.apply(config.clone(), inherited).await?;
        access::set(access_log);
        log::set_level(config.log.level);
        Ok(())
    }

    /// Puts all of `config` into effect, or none of it. New listeners take no connection until `accept::start` is called.
    pub(crate) async fn apply(&self, config: Arc<Config>, inherited: Vec<(SocketKey, OwnedFd)>) -> Result<(), String> {
        let sockets = self.sockets_for(&config, inherited)?;
        let own: Vec<_> =
            sockets.iter().filter(|(_, listener)| listener.is_some()).map(|(socket, _)| socket.address).collect();
        let found = join_all(config.pools.iter().map(|pool| upstream::resolve(pool, &own))).await;
        if self.phase.get() != ProcessPhase::Serving {
            return Err("this process is stopping".into());
        }

        // Nothing can fail from here on.
        self.blocks.enact(&config);
        let pools: Vec<_> = config
            .pools
            .iter()
            .zip(&found)
            .map(|(settings, found)| {
                let pool = self.pool(&settings.name).unwrap_or_else(|| {
                    let pool = Arc::new(Pool::new(settings.clone(), config.timeouts));
                    self.managers.borrow_mut().push(PoolManager::start(pool.clone()));
                    pool
                });
                pool.configure(settings.clone(), config.timeouts, own.clone(), found);
                pool
            })
            .collect();
        let mut old = self.ports.take();
        let ports = sockets.into_iter().map(|(socket, listener)| {
            let kept = old
                .iter()
                .position(|port| Rc::ptr_eq(&port.socket, &socket) && port.listener.is_some() == listener.is_some());
            let mut port =
                kept.map_or(OpenPort { socket, listener: None, accepting: None }, |index| old.swap_remove(index));
            port.listener = listener.map(|index| {
                let (listener, pools) = (config.listeners[index].clone(), pools.clone());
                let (name, routing) = (
                    listener.name.clone(),
                    Arc::new(Routing { listener, pools, limits: config.limits, timeouts: config.timeouts }),
                );
                match port.listener.take() {
                    Some((_, state)) => {
                        state.reroute(routing);
                        (name, state)
                    }
                    None => (name, Arc::new(ListenerState::new(routing))),
                }
            });
            port
        });
        self.ports.replace(ports.collect());
        old.into_iter().for_each(|port| self.close_port(port, true));
        self.pools()
            .iter()
            .filter(|pool| !pools.iter().any(|kept| Arc::ptr_eq(kept, pool)))
            .for_each(|pool| pool.close());
        self.config.replace(config);
        drop(work::review());
        Ok(())
    }

    /// A socket for each address. Those that are open or inherited are used again.
    fn sockets_for(
        &self,
        config: &Config,
        mut inherited: Vec<(SocketKey, OwnedFd)>,
    ) -> Result<Vec<AssignedSocket>, String> {
        let listeners = config
            .listeners
            .iter()
            .enumerate()
            .map(|(index, listener)| (&listener.addresses, &*listener.name, Some(index)));
        let wanted: Vec<_> = listeners
            .chain(config.admin.iter().map(|admin| (&admin.addresses, "", None)))
            .flat_map(|(addresses, name, listener)| {
                addresses.iter().enumerate().map(move |(nth, address)| (SocketKey::new(*address, name, nth), listener))
            })
            .collect();
        let addresses: Vec<_> = wanted.iter().map(|(key, _)| key.address).collect();
        let open = self.sockets();
        let ours: Vec<_> =
            open.iter().map(|socket| socket.address).chain(inherited.iter().map(|(key, _)| key.address)).collect();
        let socket = |key: SocketKey| {
            let address = key.address;
            let kept = open.iter().find(|socket| socket.key == key);
            let socket = match (kept, inherited.iter().position(|(known, _)| *known == key)) {
                (Some(socket), _) => Ok(socket.clone()),
                (None, Some(index)) => ListenSocket::adopt(key, inherited.swap_remove(index).1).map(Rc::new),
                (None, None) => ListenSocket::bind(key, &addresses, self.waits_for_ports.get()).map(Rc::new),
            };
            let socket = socket.map_err(|error| listen_socket::explain(&error, address, &ours))?;
            socket.check_families(&addresses).map(|()| socket)
        };
        let (keys, listeners): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();
        Ok(keys.into_iter().map(socket).collect::<Result<Vec<_>, _>>()?.into_iter().zip(listeners).collect())
    }

    /// Stops accepting, and asks open connections to finish.
    pub(crate) fn leave_ports(&self) {
        self.phase.set(ProcessPhase::Stopping);
        self.ports.take().into_iter().for_each(|port| self.close_port(port, self.successor.get().is_none()));
        drop(work::review());
        self.left_ports.notify_one();
    }

    /// Unless a successor keeps the socket open, closing it resets the connections in its backlog. `accept_backlog`
    /// takes those in first.
    fn close_port(&self, port: OpenPort, accept_backlog: bool) {
        let Some((_, state)) = port.listener else { return };
        state.close();
        if !accept_backlog {
            return;
        }
        for (stream, peer) in std::iter::from_fn(|| port.socket.accept_now().ok()).take(MAX_BACKLOG_ON_CLOSE) {
            self.workers.assign(stream, peer, &state);
        }
    }

    pub(crate) fn commanded(&self) -> Commanded {
        Commanded { drains: self.drains.list(&self.pools()), blocks: self.blocks.list() }
    }

    /// Brings the state file up to date, unless that is now a successor's. Returns whether there is such a file.
    pub(crate) async fn save_state(&self, is_by_command: bool) -> Result<bool, String> {
        let config = self.config();
        if self.successor.get().is_none() {
            self.state_file.save(&config, || self.commanded(), is_by_command).await;
        }
        self.state_file.error().map_or(Ok(config.state_dir.is_some()), Err)
    }

    pub(crate) fn has_predecessor(&self) -> bool {
        self.predecessor.try_lock().ok().is_none_or(|conn| conn.as_ref().is_some_and(|conn| !conn.has_ended()))
    }

    pub(crate) fn forget_empty_pools(&self) {
        self.managers.borrow_mut().retain(|manager| !(manager.pool.is_closed() && manager.pool.backends().is_empty()));
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    pub(crate) fn pools(&self) -> Vec<Arc<Pool>> {
        self.managers.borrow().iter().map(|manager| manager.pool.clone()).collect()
    }

    pub(crate) fn pool(&self, name: &str) -> Option<Arc<Pool>> {
        self.pools().into_iter().find(|pool| &*pool.name == name)
    }

    pub(crate) fn sockets(&self) -> Vec<Rc<ListenSocket>> {
        self.ports.borrow().iter().map(|port| port.socket.clone()).collect()
    }

    /// The addresses as bound: the listeners', with their names, and the admin port's.
    pub(crate) fn addresses(&self) -> (Vec<(Arc<str>, SocketAddr)>, Vec<SocketAddr>) {
        let ports = self.ports.borrow();
        let listeners = ports.iter().filter_map(|port| Some((port.listener.as_ref()?.0.clone(), port.socket.address)));
        (
            listeners.collect(),
            ports.iter().filter(|port| port.listener.is_none()).map(|port| port.socket.address).collect(),
        )
    }

    /// The addresses that another program still holds.
    pub(crate) fn awaited_ports(&self) -> Vec<SocketAddr> {
        self.sockets().iter().filter(|socket| socket.descriptor().is_none()).map(|socket| socket.address).collect()
    }

    /// Whether keepalived should keep the address here. It should after a handover, since the successor has the ports.
    pub(crate) fn is_live(&self) -> bool {
        self.phase.get() == ProcessPhase::Serving || self.successor.get().is_some()
    }

    /// Whether an outer balancer should send clients here. Other pools count only where there is no apiserver pool.
    pub(crate) fn is_ready(&self) -> bool {
        let pools: Vec<_> = self.pools().into_iter().filter(|pool| !pool.is_closed()).collect();
        let has_apiservers = pools.iter().any(|pool| pool.config().kind == PoolKind::Apiserver);
        let mut counted = pools.iter().filter(|pool| !has_apiservers || pool.config().kind == PoolKind::Apiserver);
        self.phase.get() == ProcessPhase::Serving && counted.any(|pool| pool.has_backend_in_service())
    }
}

/// Blocks for a few seconds at most.
pub(super) fn open_access_log(config: &Config) -> Result<Option<access::Destination>, String> {
    let fix = "give log.access a path in a directory that exists and that apilb's user can write to";
    access::open(&config.log.access).map_err(|error| format!("cannot open the access log: {error}\nfix: {fix}"))
}

//! Looks after one pool from the control thread: runs its probes and checks, resolves its names again, and sends the
//! commands that `evacuate`, `refresh` and `rebalance` decide on. `spare` keeps new work off slow backends.

mod evacuate;
mod monitor;
mod rebalance;
mod refresh;
mod spare;

use std::collections::HashMap;
use std::sync::Arc;

use tokio::time::{MissedTickBehavior, interval, sleep};

use self::evacuate::Evacuator;
use self::rebalance::Rebalancer;
use self::refresh::Refresher;
use super::backend::{BackendId, WorkKind};
use super::outlier::OutlierDetector;
use super::pool::Pool;
use super::protection::Episode;
use super::resolve::resolve;
use super::timing::{RECONCILE_INTERVAL, RESOLVE_INTERVAL};
use super::{discovery, front_proxy, version};
use crate::config::{Balance, Host};
use crate::net::{Task, spawn_task};
use crate::telemetry::panics::critical;

pub(crate) struct PoolManager {
    pub pool: Arc<Pool>,
    _tasks: [Task; 3],
}

impl PoolManager {
    pub(crate) fn start(pool: Arc<Pool>) -> Self {
        let manager = spawn_task(critical("pool manager", reconcile(pool.clone())));
        let discovery = spawn_task(critical("discovery", discovery::follow(pool.clone())));
        Self { _tasks: [manager, discovery, spawn_task(critical("resolver", follow_names(pool.clone())))], pool }
    }
}

async fn follow_names(pool: Arc<Pool>) {
    loop {
        sleep(RESOLVE_INTERVAL).await;
        let settings = Arc::clone(&pool.settings());
        let has_names = settings.config.backends.iter().any(|backend| matches!(backend.address.host, Host::Name(_)));
        if has_names && !pool.is_closed() {
            pool.set_addresses(&resolve(&settings.config, &settings.own_addresses).await);
        }
    }
}

async fn reconcile(pool: Arc<Pool>) {
    let mut monitors = HashMap::new();
    let (mut evacuator, mut refresher, mut rebalancer) =
        (Evacuator::default(), Refresher::default(), Rebalancer::default());
    let (mut episode, mut outliers) = (Episode::default(), OutlierDetector::default());
    let mut ticks = interval(RECONCILE_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        start_monitors(&pool, &mut monitors);
        tokio::select! {
            _ = ticks.tick() => {}
            () = pool.changed.notified() => continue,
        }
        let backends: Vec<_> = pool.backends().into_iter().map(|backend| (backend.status(), backend)).collect();
        pool.tick_protection(&pool.backends(), &mut episode);
        spare::tick(&mut outliers, &pool, &backends);
        let config = pool.config();
        let watches = || pool.streams().into_iter().filter(|stream| stream.info.kind == WorkKind::Watch).collect();
        // The most urgent comes last, since a later command replaces an earlier one.
        if config.move_watches {
            if config.balance == Balance::Request {
                rebalancer.tick(&backends, watches);
            }
            refresher.tick(&backends, watches);
        }
        evacuator.tick(&pool, &backends);
    }
}

/// Starts the tasks of new backends, and forgets removed ones that are empty.
fn start_monitors(pool: &Arc<Pool>, monitors: &mut HashMap<BackendId, [Task; 3]>) {
    pool.backends.edit().retain(|backend| backend.status.load().removed.is_none() || !backend.is_empty());
    let backends = pool.backends();
    monitors.retain(|id, _| backends.iter().any(|backend| backend.id == *id));
    for backend in backends {
        monitors.entry(backend.id).or_insert_with(|| {
            let monitor = spawn_task(critical("health monitor", monitor::monitor(pool.clone(), backend.clone())));
            let version = spawn_task(critical("version reader", version::follow(pool.clone(), backend.clone())));
            [monitor, version, spawn_task(critical("front-proxy check", front_proxy::supervise(pool.clone(), backend)))]
        });
    }
}

//! Looks after one pool from the control thread: runs its probes and checks, resolves its names again, and sends the
//! commands that `evacuate`, `refresh` and `rebalance` decide on. `spare` keeps new work off slow backends.

mod evacuate;
mod monitor;
mod rebalance;
mod refresh;
mod spare;

use std::collections::HashMap;
use std::sync::Arc;

use tokio::time::{Interval, MissedTickBehavior, interval, sleep};

use self::evacuate::Evacuator;
use self::rebalance::Rebalancer;
use self::refresh::Refresher;
use super::backend::{Backend, BackendId, BackendStatus, WorkKind};
use super::outlier::OutlierDetector;
use super::pool::Pool;
use super::protection::Episode;
use super::resolve::resolve;
use super::timing::{RECONCILE_INTERVAL, RESOLVE_INTERVAL};
use super::{discovery, front_proxy, version};
use crate::config::{Balance, Host};
use crate::net::{Task, spawn_task};
use crate::telemetry::panics::critical;
use crate::work;

pub(crate) struct PoolManager {
    pub pool: Arc<Pool>,
    _tasks: [Task; 4],
}

impl PoolManager {
    pub(crate) fn start(pool: Arc<Pool>) -> Self {
        let manager = spawn_task(critical("pool manager", reconcile(pool.clone())));
        let steering = spawn_task(critical("stream steering", steer(pool.clone())));
        let discovery = spawn_task(critical("discovery", discovery::follow(pool.clone())));
        let resolver = spawn_task(critical("resolver", follow_names(pool.clone())));
        Self { _tasks: [manager, steering, discovery, resolver], pool }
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
    let (mut monitors, mut ticks) = (HashMap::new(), ticks());
    let (mut episode, mut outliers) = (Episode::default(), OutlierDetector::default());
    loop {
        start_monitors(&pool, &mut monitors);
        tokio::select! {
            _ = ticks.tick() => {}
            () = pool.changed.notified() => continue,
        }
        pool.tick_protection(&pool.backends(), &mut episode);
        spare::tick(&mut outliers, &pool, &statuses(&pool));
    }
}

/// A task of its own, since it waits for the workers, and protection must not.
async fn steer(pool: Arc<Pool>) {
    let (mut evacuator, mut refresher, mut rebalancer, mut ticks) =
        (Evacuator::default(), Refresher::default(), Rebalancer::default(), ticks());
    loop {
        ticks.tick().await;
        let (backends, config) = (statuses(&pool), pool.config());
        let watches = async || {
            let ours: Vec<_> = backends.iter().map(|(_, backend)| backend.id).collect();
            work::list(move |work| work.kind == WorkKind::Watch && ours.contains(&work.backend)).await
        };
        if config.move_watches {
            if config.balance == Balance::Request {
                rebalancer.tick(&backends, watches).await;
            }
            refresher.tick(&backends, watches).await;
        }
        evacuator.tick(&pool, &statuses(&pool)).await;
    }
}

fn ticks() -> Interval {
    let mut ticks = interval(RECONCILE_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

fn statuses(pool: &Pool) -> Vec<(BackendStatus, Arc<Backend>)> {
    pool.backends().into_iter().map(|backend| (backend.status(), backend)).collect()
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

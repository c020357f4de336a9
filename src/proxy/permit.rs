//! The access rules in force, and the permits of what is open under them.
//!
//! Each request and each passthrough connection holds a permit, listed on its worker. When the rules change, every
//! worker reviews its list, and wakes the holders that are now denied. So they end whatever they are waiting for: a
//! backend, a place in a queue, or a client that does not read.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};
use std::time::SystemTime;

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use slab::Slab;
use tokio::sync::{mpsc, oneshot};

use super::denial::{Denial, DenialEffect, RuleHits, RuleId};
use super::downstream::{ConnInfo, DownstreamConn};
use super::identity::Presented;
use super::listener::ListenerState;
use crate::acl::{AccessRules, BlockList, Claimant};
use crate::k8s::review::UserInfo;
use crate::net::Guarded;
use crate::who::{NODES, Who};

/// A review lets other tasks run after this many permits.
const REVIEW_BATCH: usize = 512;

static RULES: LazyLock<ArcSwap<AccessRules>> = LazyLock::new(ArcSwap::default);
/// Rises after each change of `RULES`.
static RULES_REVISION: AtomicU64 = AtomicU64::new(0);
/// Rises when a token has got a name that a rule has too.
static NAMES_REVISION: AtomicU64 = AtomicU64::new(0);
static REVIEWERS: Guarded<Vec<mpsc::UnboundedSender<Review>>> = Guarded::new(Vec::new());

thread_local! {
    static PERMITS: RefCell<Slab<PermitState>> = const { RefCell::new(Slab::new()) };
}

/// A key into this thread's `PERMITS`.
pub(crate) struct Permit(usize, PhantomData<Rc<()>>);

struct PermitState {
    holder: PermitHolder,
    withdrawn: Option<Box<Denial>>,
    waker: Option<Waker>,
}

#[derive(Clone)]
pub(crate) enum PermitHolder {
    Request(Rc<DownstreamConn>, Rc<Presented>),
    Passthrough(Rc<PassthroughClient>),
}

/// All that is known of a client whose TLS we do not terminate.
pub(crate) struct PassthroughClient {
    pub info: ConnInfo,
    pub listener: Arc<ListenerState>,
    pub pool: Arc<str>,
}

/// A job for each worker, and where its count goes.
struct Review {
    /// With this, nothing ends: the nodes' requests that these rules would end are counted.
    trial: Option<Arc<Trial>>,
    count: oneshot::Sender<usize>,
}

/// Rules that are not in force yet.
struct Trial {
    list: BlockList,
    /// Absent where they would hold for every pool.
    pool: Option<Arc<str>>,
}

pub(crate) fn rules_in_force() -> Arc<AccessRules> {
    RULES.load_full()
}

pub(crate) fn rules_revision() -> u64 {
    RULES_REVISION.load(SeqCst)
}

/// Holds for new requests at once, and for open ones after `review_permits`. For the control thread only.
pub(crate) fn update_rules(newer: AccessRules) {
    let rules = Arc::new(RULES.load().updated_by(newer));
    if rules == rules_in_force() {
        return;
    }
    RULES.store(rules.clone());
    RULES_REVISION.fetch_add(1, SeqCst);
    RuleHits::retain(|RuleId { pool, who }| match pool {
        None => rules.commanded.get(who).is_some(),
        Some(pool) => rules.pools.get(pool).is_some_and(|pool| pool.block.get(who).is_some()),
    });
}

/// Ends all that the rules now deny, whether the result is awaited or not. It is the number of those.
pub(crate) fn review_permits() -> impl Future<Output = usize> {
    review_on_each_worker(None)
}

/// For a name that a rule has, and that an apiserver has just given to a token: ends what that token has open.
pub(crate) fn review_for_new_name() {
    NAMES_REVISION.fetch_add(1, SeqCst);
    drop(review_permits());
}

/// How many open requests of nodes a list would end, in one pool or in all.
pub(crate) fn count_node_requests_hit(list: BlockList, pool: Option<Arc<str>>) -> impl Future<Output = usize> {
    review_on_each_worker(Some(Arc::new(Trial { list, pool })))
}

fn review_on_each_worker(trial: Option<Arc<Trial>>) -> impl Future<Output = usize> {
    let ask = |reviewer: &mpsc::UnboundedSender<Review>| {
        let (count, answer) = oneshot::channel();
        let _ = reviewer.send(Review { trial: trial.clone(), count });
        answer
    };
    let answers = join_all(REVIEWERS.lock().iter().map(ask).collect::<Vec<_>>());
    async { answers.await.into_iter().flatten().sum() }
}

/// A task for each worker, to be made before it takes a connection.
pub(crate) fn reviewer() -> impl Future<Output = ()> {
    let (sender, mut reviews) = mpsc::unbounded_channel::<Review>();
    REVIEWERS.lock().push(sender);
    async move {
        while let Some(Review { trial, count }) = reviews.recv().await {
            let keys: Vec<_> = PERMITS.with_borrow(|permits| permits.iter().map(|(key, _)| key).collect());
            let mut total = 0;
            for batch in keys.chunks(REVIEW_BATCH) {
                total += batch.iter().filter(|&&key| review(key, trial.as_deref()).is_some()).count();
                tokio::task::yield_now().await;
            }
            let _ = count.send(total);
        }
    }
}

/// `Some` if the permit counts in this review.
fn review(key: usize, trial: Option<&Trial>) -> Option<()> {
    let holder = PERMITS.with_borrow(|permits| {
        permits.get(key).filter(|state| state.withdrawn.is_none()).map(|state| state.holder.clone())
    })?;
    if let Some(Trial { list, pool }) = trial {
        let is_in_pool = pool.as_ref().is_none_or(|pool| pool == holder.connection().2);
        let is_node = holder.user().is_some_and(|user| user.is_in(NODES));
        return (is_in_pool && is_node && list.find(&holder.claimant(), SystemTime::now()).is_some()).then_some(());
    }
    let denial = holder.judge().err()?;
    holder.report(&denial, DenialEffect::Ended);
    PERMITS.with_borrow_mut(|permits| {
        permits[key].withdrawn = Some(Box::new(denial));
        permits[key].waker.take().into_iter().for_each(Waker::wake);
    });
    Some(())
}

impl PermitHolder {
    /// Counts and logs a refusal.
    pub(crate) fn admit(self) -> Result<Permit, Denial> {
        self.judge().inspect_err(|denial| self.report(denial, DenialEffect::Refused))?;
        let state = PermitState { holder: self, withdrawn: None, waker: None };
        Ok(Permit(PERMITS.with_borrow_mut(|permits| permits.insert(state)), PhantomData))
    }

    /// A connection's requests mostly present the same, so the rules are looked up once for them all.
    pub(crate) fn judge(&self) -> Result<(), Denial> {
        let Self::Request(conn, presented) = self else { return self.look_up() };
        let revisions = (rules_revision() + NAMES_REVISION.load(SeqCst), conn.listener().revision());
        let mut verdict = presented.verdict.borrow_mut();
        match &*verdict {
            Some((known, result)) if *known == revisions && !result.as_ref().is_err_and(Denial::has_lapsed) => {
                result.clone()
            }
            _ => verdict.insert((revisions, self.look_up())).1.clone(),
        }
    }

    pub(crate) fn report(&self, denial: &Denial, effect: DenialEffect) {
        let (ConnInfo { peer, listener, sni, .. }, ..) = self.connection();
        let who = self.user().map(|user| Who::User(user.name.clone()));
        denial.report(effect, *peer, listener, sni.as_deref(), who);
    }

    fn user(&self) -> Option<Arc<UserInfo>> {
        if let Self::Request(_, presented) = self { presented.identity.user_info() } else { None }
    }

    pub(crate) fn look_up(&self) -> Result<(), Denial> {
        let (revision, rules) = (rules_revision(), RULES.load());
        let (info, listener, pool) = self.connection();
        let filters = rules.listeners.get(&listener.routing().listener.name);
        if filters.is_some_and(|filters| !filters.admits(info.sni.as_deref(), info.peer.ip())) {
            return Err(Denial::Address);
        }
        if let (Self::Request(conn, presented), Some(pool)) = (self, rules.pools.get(pool))
            && presented.identity.user().is_some()
            && let Some(why) = conn.revocation(&pool.revocations, revision)
        {
            return Err(Denial::Revoked(why));
        }
        for (pool, list) in rules.block_lists(pool).filter(|(_, list)| !list.rules().is_empty()) {
            if let Some(rule) = list.find(&self.claimant(), SystemTime::now()) {
                return Err(Denial::Blocked {
                    rule: RuleId { pool: pool.cloned(), who: rule.who.clone() },
                    until: rule.until,
                });
            }
        }
        Ok(())
    }

    fn connection(&self) -> (&ConnInfo, &ListenerState, &Arc<str>) {
        match self {
            Self::Request(conn, _) => (&conn.info, conn.listener(), &conn.pool.name),
            Self::Passthrough(client) => (&client.info, &client.listener, &client.pool),
        }
    }

    fn claimant(&self) -> Claimant {
        let address = self.connection().0.peer.ip();
        let Self::Request(conn, presented) = self else {
            return Claimant { names: Vec::new(), address, agent: Vec::new() };
        };
        let names = conn.certificate_names().iter().cloned().chain(presented.names()).collect();
        Claimant { names, address, agent: presented.agent.clone() }
    }
}

impl Permit {
    /// Ready, from then on, once a review has denied its holder.
    pub(crate) fn poll_withdrawn(&self, cx: &mut Context<'_>) -> Poll<Denial> {
        PERMITS.with_borrow_mut(|permits| {
            let state = &mut permits[self.0];
            if let Some(denial) = &state.withdrawn {
                return Poll::Ready((**denial).clone());
            }
            state.waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
            Poll::Pending
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        // The list is gone if the thread is ending.
        let _state = PERMITS.try_with(|permits| permits.borrow_mut().remove(self.0));
    }
}

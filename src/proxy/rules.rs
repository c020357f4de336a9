//! The access rules in force, and what they say of a client.
//!
//! They are asked when a request or a passthrough connection begins, and again at each `work::review`. So what a new
//! rule denies ends whatever it is waiting for: a backend, a place in a queue, or a client that does not read.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use arc_swap::ArcSwap;

use super::downstream::{ConnInfo, DownstreamConn};
use super::identity::Presented;
use super::listener::ListenerState;
use crate::acl::{AccessRules, BlockList, Claimant};
use crate::k8s::review::UserInfo;
use crate::who::{NODES, Who};
use crate::work::{self, Command, CutReason, Denial, DenialEffect, Entry, RuleHits, RuleId, Work};

static RULES: LazyLock<ArcSwap<AccessRules>> = LazyLock::new(ArcSwap::default);
/// Rises after each change of `RULES`.
static RULES_REVISION: AtomicU64 = AtomicU64::new(0);
/// Rises when a token has got a name that a rule has too.
static NAMES_REVISION: AtomicU64 = AtomicU64::new(0);

/// Whom the rules judge.
#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
    Request(&'a DownstreamConn, &'a Presented),
    Passthrough(&'a PassthroughClient),
}

/// All that is known of a client whose TLS we do not terminate.
pub(crate) struct PassthroughClient {
    pub info: ConnInfo,
    pub listener: Arc<ListenerState>,
    pub pool: Arc<str>,
    pub entry: Entry,
}

pub(crate) fn rules_in_force() -> Arc<AccessRules> {
    RULES.load_full()
}

pub(crate) fn rules_revision() -> u64 {
    RULES_REVISION.load(SeqCst)
}

/// Holds for new requests at once, and for open ones after `work::review`. For the control thread only.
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

/// For a name that a rule has, and that an apiserver has just given to a token: ends what that token has open.
///
/// Clients cause these, and drains and moves wait behind a review. So one runs at a time, for all names that came before it.
pub(crate) fn review_for_new_name() {
    static UNREVIEWED: AtomicU64 = AtomicU64::new(0);
    NAMES_REVISION.fetch_add(1, SeqCst);
    if UNREVIEWED.fetch_add(1, SeqCst) > 0 {
        return;
    }
    tokio::task::spawn_local(async {
        loop {
            let names = UNREVIEWED.load(SeqCst);
            work::review().await;
            if UNREVIEWED.fetch_sub(names, SeqCst) == names {
                return;
            }
        }
    });
}

impl<'a> Subject<'a> {
    /// For new work. Counts and logs a refusal.
    pub(crate) fn admit(self) -> Result<(), Arc<Denial>> {
        self.judge().inspect_err(|denial| self.report(denial, DenialEffect::Refused))
    }

    /// For open work. Counts and logs its end.
    pub(crate) fn review(self) -> Option<Command> {
        let denial = self.judge().err()?;
        self.report(&denial, DenialEffect::Ended);
        Some(Command::Cut(CutReason::Denied(denial)))
    }

    /// Whether it is a node that rules which are not in force yet would deny. Without a `pool` they hold for all.
    pub(crate) fn is_node_hit_by(self, list: &BlockList, pool: Option<&Arc<str>>) -> bool {
        pool.is_none_or(|pool| pool == self.connection().2)
            && self.user().is_some_and(|user| user.is_in(NODES))
            && list.find(&self.claimant(), SystemTime::now()).is_some()
    }

    /// A connection's requests mostly present the same, so the rules are looked up once for them all.
    pub(crate) fn judge(self) -> Result<(), Arc<Denial>> {
        let Self::Request(conn, presented) = self else { return Ok(self.look_up()?) };
        let revisions = (rules_revision() + NAMES_REVISION.load(SeqCst), conn.listener().revision());
        let mut verdict = presented.verdict.borrow_mut();
        match &*verdict {
            Some((known, result)) if *known == revisions && !result.as_ref().is_err_and(|why| why.has_lapsed()) => {
                result.clone()
            }
            _ => verdict.insert((revisions, self.look_up().map_err(Arc::new))).1.clone(),
        }
    }

    pub(crate) fn report(self, denial: &Denial, effect: DenialEffect) {
        let (ConnInfo { peer, listener, sni, .. }, ..) = self.connection();
        let who = self.user().map(|user| Who::User(user.name.clone()));
        denial.report(effect, *peer, listener, sni.as_deref(), who);
    }

    fn user(self) -> Option<Arc<UserInfo>> {
        if let Self::Request(_, presented) = self { presented.identity.user_info() } else { None }
    }

    pub(crate) fn look_up(self) -> Result<(), Denial> {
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

    fn connection(self) -> (&'a ConnInfo, &'a ListenerState, &'a Arc<str>) {
        match self {
            Self::Request(conn, _) => (&conn.info, conn.listener(), &conn.pool.name),
            Self::Passthrough(client) => (&client.info, &client.listener, &client.pool),
        }
    }

    fn claimant(self) -> Claimant {
        let address = self.connection().0.peer.ip();
        let Self::Request(conn, presented) = self else {
            return Claimant { names: Vec::new(), address, agent: Vec::new() };
        };
        let names = conn.certificate_names().iter().cloned().chain(presented.names()).collect();
        Claimant { names, address, agent: presented.agent.clone() }
    }
}

impl Work for PassthroughClient {
    fn entry(&self) -> &Entry {
        &self.entry
    }

    fn review(&self) -> Option<Command> {
        Subject::Passthrough(self).review()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    struct Counted(Entry, Cell<usize>);

    impl Work for Counted {
        fn entry(&self) -> &Entry {
            &self.0
        }

        fn review(&self) -> Option<Command> {
            self.1.update(|count| count + 1);
            None
        }
    }

    #[tokio::test(flavor = "local")]
    async fn a_flood_of_new_names_shares_its_reviews_and_a_later_name_gets_its_own() {
        tokio::task::spawn_local(work::serve_visits());
        let counted = work::open(|entry| Counted(entry, Cell::new(0)));
        for reviews in 1..=2 {
            (0..100).for_each(|_| review_for_new_name());
            while counted.1.get() < reviews {
                tokio::task::yield_now().await;
            }
            work::list(|_| false).await;
            assert_eq!(counted.1.get(), reviews);
        }
    }
}

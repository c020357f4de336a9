//! What a pool's apiservers have shown of each bearer token: whether they accept it, and whose it is.
//!
//! One 401 makes an apiserver close the HTTP/2 connection that it came on, so only accepted tokens share connections.
//! Nothing here grants anything: the apiserver still judges each request.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Instant;

use quick_cache::unsync::Cache;
use tokio::sync::{Notify, Semaphore};

use super::timing::{NAME_LIFETIME, NAME_WAIT, REVIEW_RETRY};
use crate::k8s::review::UserInfo;
use crate::net::{Guarded, Published};
use crate::pacing::Backoff;

const MAX_ACCEPTED: usize = 65_536;
/// Anybody can make these up, so they have a cache of their own.
const MAX_UNPROVEN: usize = 4096;
const CONCURRENT_REVIEWS: usize = 8;
/// Nobody waits for an accepted token's review, so many can queue. Requests do wait for an unproven token's.
const MAX_QUEUED_ACCEPTED: usize = 4096;
const MAX_QUEUED_UNPROVEN: usize = 64;

/// A token's hash under the table's secret key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TokenHash(u64);

pub(crate) struct Tokens {
    key: RandomState,
    table: Guarded<Table>,
    accepted_reviews: ReviewQueue,
    unproven_reviews: ReviewQueue,
}

struct Table {
    accepted: Cache<TokenHash, Arc<TokenRecord>>,
    unproven: Cache<TokenHash, Arc<TokenRecord>>,
    /// The issuers of this cluster's service accounts: a review has agreed with the claims of a token from each.
    issuers: HashSet<u64>,
}

/// Limits reviews, so that made-up or rotating tokens cannot multiply the load.
pub(crate) struct ReviewQueue {
    pub places: Arc<Semaphore>,
    pub turns: Semaphore,
}

/// Shared by all who use the token, and kept by them when the table forgets it.
pub(crate) struct TokenRecord {
    pub hash: TokenHash,
    /// The service account that the token claims to be, with the hash of its issuer.
    account: Option<(u64, Arc<UserInfo>)>,
    state: Published<TokenState>,
    /// Told when its review has ended, or has become needless.
    reviewed: Notify,
}

#[derive(Clone)]
struct TokenState {
    standing: Standing,
    /// It outlasts a 401, since a rule must still find the streams that the token has opened.
    user: Option<Arc<UserInfo>>,
    review: Review,
    retries: Backoff,
}

/// What the latest answer showed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    Unproven,
    Accepted,
    Refused,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Review {
    Wanted,
    /// Requests wait for a token's first review. They do not wait again for the repeat of one that has failed lately.
    Running {
        is_repeat: bool,
    },
    /// Until then no other is made.
    Done(Instant),
    /// The token is named by its claims.
    Needless,
}

impl Default for Tokens {
    fn default() -> Self {
        let queue =
            |places| ReviewQueue { places: Semaphore::new(places).into(), turns: Semaphore::new(CONCURRENT_REVIEWS) };
        let table =
            Table { accepted: Cache::new(MAX_ACCEPTED), unproven: Cache::new(MAX_UNPROVEN), issuers: HashSet::new() };
        Self {
            key: RandomState::new(),
            table: Guarded::new(table),
            accepted_reviews: queue(MAX_QUEUED_ACCEPTED),
            unproven_reviews: queue(MAX_QUEUED_UNPROVEN),
        }
    }
}

impl Tokens {
    pub(crate) fn hash(&self, token: &[u8]) -> TokenHash {
        TokenHash(self.key.hash_one(token))
    }

    /// `account` is the service account that the token claims to be, with its issuer.
    pub(crate) fn record(&self, hash: TokenHash, account: Option<(&str, UserInfo)>) -> Arc<TokenRecord> {
        let account = account.map(|(issuer, user)| (self.key.hash_one(issuer), Arc::new(user)));
        let mut table = self.table.lock();
        if let Some(known) = table.accepted.get(&hash).or_else(|| table.unproven.get(&hash)) {
            return known.clone();
        }
        let state =
            TokenState { standing: Standing::Unproven, user: None, review: Review::Wanted, retries: REVIEW_RETRY };
        let record = Arc::new(TokenRecord { hash, account, state: Published::new(state), reviewed: Notify::new() });
        record.name_by_claims(&table.issuers);
        table.unproven.insert(hash, record.clone());
        record
    }

    /// Only for an answer that had to authenticate the token.
    pub(crate) fn note_accepted(&self, record: &Arc<TokenRecord>) {
        if record.standing() == Standing::Accepted {
            return;
        }
        let mut table = self.table.lock();
        table.unproven.remove(&record.hash);
        table.accepted.insert(record.hash, record.clone());
        record.name_by_claims(&table.issuers);
        let mut state = record.state.edit();
        if state.standing == Standing::Refused && state.user.is_none() && !state.review.is_running() {
            state.review = Review::Wanted;
        }
        state.standing = Standing::Accepted;
    }

    pub(crate) fn review_queue(&self, is_accepted: bool) -> &ReviewQueue {
        if is_accepted { &self.accepted_reviews } else { &self.unproven_reviews }
    }

    /// Ends what `begin_review` began.
    pub(crate) fn end_review(&self, record: &TokenRecord, found: Option<UserInfo>, now: Instant) {
        if let (Some(found), Some((issuer, claimed))) = (&found, &record.account)
            && found.name == claimed.name
            && let mut table = self.table.lock()
            && table.issuers.insert(*issuer)
        {
            let records = table.accepted.iter().chain(table.unproven.iter());
            records.for_each(|(_, other)| other.name_by_claims(&table.issuers));
        }
        let mut state = record.state.edit();
        let is_whole = found.as_ref().is_some_and(|found| found.groups.is_some());
        if state.review.is_running() {
            // A name alone does not replace the groups of an earlier review.
            let is_news =
                |found: &UserInfo| is_whole || state.user.as_ref().is_none_or(|known| known.name != found.name);
            state.user = found.filter(is_news).map(Arc::new).or(state.user.take());
            let pause = if is_whole { NAME_LIFETIME } else { state.retries.next_pause() };
            state.review = Review::Done(now + pause);
        }
        drop(state);
        record.reviewed.notify_waiters();
    }

    /// How many accepted tokens are in use, or were lately, with no name; and how many with no groups.
    pub(crate) fn unnamed(&self, now: Instant) -> Unnamed {
        let mut unnamed = Unnamed::default();
        for (_, record) in self.table.lock().accepted.iter() {
            let state = record.state.load();
            if state.is_lately_reviewed(now) || Arc::strong_count(record) > 1 {
                unnamed.without_name += usize::from(state.user.is_none());
                unnamed.without_groups += usize::from(record.lacks_groups());
            }
        }
        unnamed
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Unnamed {
    pub without_name: usize,
    /// Includes those without a name.
    pub without_groups: usize,
}

impl TokenRecord {
    pub(crate) fn standing(&self) -> Standing {
        self.state.load().standing
    }

    pub(crate) fn note_refused(&self) {
        if self.standing() != Standing::Refused {
            self.state.edit().standing = Standing::Refused;
        }
    }

    /// Whom the apiserver takes the token for, if it accepts it. Enough to refuse a request by, not to credit one.
    pub(crate) fn user(&self) -> Option<Arc<UserInfo>> {
        self.state.load().user.clone()
    }

    /// True also if it has no name.
    pub(crate) fn lacks_groups(&self) -> bool {
        self.state.load().user.as_ref().is_none_or(|user| user.groups.is_none())
    }

    pub(crate) fn wants_review(&self, now: Instant) -> bool {
        self.state.load().review.is_due(now)
    }

    /// False if no review is due. True must be followed by `Tokens::end_review`.
    pub(crate) fn begin_review(&self, now: Instant) -> bool {
        let mut state = self.state.edit();
        let is_due = state.review.is_due(now);
        if is_due {
            let is_repeat = state.is_lately_reviewed(now);
            state.review = Review::Running { is_repeat };
        }
        is_due
    }

    pub(crate) fn is_in_review(&self) -> bool {
        self.state.load().review.is_running()
    }

    pub(crate) fn awaits_name(&self) -> bool {
        let state = self.state.load();
        state.review == Review::Running { is_repeat: false } && state.user.is_none()
    }

    /// Returns when it no longer awaits its name, or after `NAME_WAIT`.
    pub(crate) async fn until_reviewed(&self) {
        let reviewed = self.reviewed.notified();
        if self.awaits_name() {
            let _ = tokio::time::timeout(NAME_WAIT, reviewed).await;
        }
    }

    fn name_by_claims(&self, issuers: &HashSet<u64>) {
        if let Some((_, claimed)) = self.account.as_ref().filter(|(issuer, _)| issuers.contains(issuer)) {
            let mut state = self.state.edit();
            (state.user, state.review) = (Some(claimed.clone()), Review::Needless);
            drop(state);
            self.reviewed.notify_waiters();
        }
    }
}

impl TokenState {
    /// Whether the token is accepted, and its next review is not long overdue, as it is for one that is out of use.
    fn is_lately_reviewed(&self, now: Instant) -> bool {
        self.standing == Standing::Accepted && matches!(self.review, Review::Done(due) if now < due + NAME_LIFETIME)
    }
}

impl Review {
    fn is_running(self) -> bool {
        matches!(self, Self::Running { .. })
    }

    fn is_due(self, now: Instant) -> bool {
        self == Self::Wanted || matches!(self, Self::Done(due) if due <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user(name: &str) -> UserInfo {
        UserInfo { name: name.into(), groups: Some(Vec::new()) }
    }

    fn account(tokens: &Tokens, issuer: &str, name: &str) -> Arc<TokenRecord> {
        tokens.record(tokens.hash(format!("{issuer}{name}").as_bytes()), Some((issuer, user(name))))
    }

    #[test]
    fn one_review_that_agrees_names_all_of_an_issuers_accounts_and_one_that_does_not_names_none() {
        let (tokens, now) = (Tokens::default(), Instant::now());
        let earlier = ["ours", "theirs"].map(|issuer| account(&tokens, issuer, "earlier"));
        for (issuer, found) in [("ours", "first"), ("theirs", "prefix:first")] {
            let first = account(&tokens, issuer, "first");
            assert!(first.begin_review(now) && !first.begin_review(now));
            tokens.end_review(&first, Some(user(found)), now);
            assert_eq!(&*first.user().unwrap().name, found);
        }
        let later = ["ours", "theirs"].map(|issuer| account(&tokens, issuer, "later"));
        for [ours, theirs] in [earlier, later] {
            assert_eq!([&ours, &theirs].map(|record| record.user().is_some()), [true, false]);
            assert_eq!([&ours, &theirs].map(|record| record.wants_review(now)), [false, true]);
        }
    }

    #[test]
    fn made_up_tokens_do_not_evict_accepted_ones() {
        let tokens = Tokens::default();
        let record = |number: usize| tokens.record(tokens.hash(&number.to_ne_bytes()), None);
        (0..20_000).for_each(|number| tokens.note_accepted(&record(number)));
        (20_000..100_000).for_each(|number| drop((record(number), record(number))));
        assert!((0..20_000).all(|number| record(number).standing() == Standing::Accepted));
    }

    #[test]
    fn a_failed_review_keeps_what_was_known_and_is_counted_until_one_succeeds() {
        let (tokens, mut now) = (Tokens::default(), Instant::now());
        let record = tokens.record(tokens.hash(b"opaque"), None);
        tokens.note_accepted(&record);
        let name_alone = || Some(UserInfo { groups: None, ..user("carol") });
        for (found, counts) in
            [(None, (1, 1)), (name_alone(), (0, 1)), (Some(user("carol")), (0, 0)), (name_alone(), (0, 0))]
        {
            assert!(record.begin_review(now));
            assert_eq!(record.awaits_name(), counts == (1, 1), "only the first review is waited for");
            tokens.end_review(&record, found, now);
            let Unnamed { without_name, without_groups } = tokens.unnamed(now);
            assert_eq!(((without_name, without_groups), record.wants_review(now)), (counts, false));
            now += NAME_LIFETIME;
        }
    }
}

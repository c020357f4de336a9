//! The name phase: learns from the apiserver whether it accepts a request's token, and whose that is.
//!
//! Admission can block a review, so a name is never needed to get in. One that comes late ends what a rule denies.

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::rc::{Rc, Weak};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::join_all;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri};
use quick_cache::unsync::Cache;
use serde_json::Value;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::Span;

use super::call::{Call, Forwarded, Phases};
use super::identify::AuthContext;
use crate::k8s::identity::possible_tokens;
use crate::k8s::jwt::Jwt;
use crate::k8s::request::{Class, RequestInfo};
use crate::k8s::review::{IMPERSONATION, LIVEZ, REVIEW, REVIEWS, UserInfo};
use crate::k8s::status::has_passed_authentication;
use crate::net::body::InboundBody;
use crate::proxy::context::{Initiator, NameRetry, RequestContext};
use crate::proxy::downstream::DownstreamConn;
use crate::proxy::identity::{Identity, names_of};
use crate::proxy::rules;
use crate::telemetry::Throttle;
use crate::upstream::connection::ReplayBody;
use crate::upstream::timing::{REVIEW_PATIENCE, REVIEW_SPACING, REVIEW_TIMEOUT, URGENT_REVIEW_PATIENCE};
use crate::upstream::{Backend, PickHints, Standing, TokenRecord, WorkKind};

/// Of a review's answer. A user can have thousands of groups.
const MAX_ANSWER_BYTES: usize = 1 << 20;

const MAX_SHARED_RETRIES: usize = 1024;

type SharedRetry = Weak<dyn Fn(&Rc<DownstreamConn>) -> bool>;

thread_local! {
    /// A retry holds its token, which can be a kilobyte, so streams with the same token and host share one.
    static SHARED_RETRIES: RefCell<Cache<u64, SharedRetry>> = RefCell::new(Cache::new(MAX_SHARED_RETRIES));
}

/// Asks for one token's name, in the name of a connection that has sent it.
#[derive(Clone)]
struct Reviewer<P> {
    record: Arc<TokenRecord>,
    /// The token, as it was issued.
    authorization: HeaderValue,
    /// A request's target, for its host.
    uri: Uri,
    phases: P,
}

/// Has the request's tokens reviewed, and waits briefly for that.
pub(super) async fn wait(call: &Call, phases: impl Phases) {
    join_all(Reviewer::all(call, phases).map(async |reviewer| {
        reviewer.start(&call.context.conn, None);
        reviewer.record.until_reviewed().await;
    }))
    .await;
}

/// Records what an answer shows of the request's token, and has the token reviewed if its name is due.
pub(super) fn note_answer(call: &Call, auth: &AuthContext, answer: Option<&Forwarded>, phases: impl Phases) {
    let Some(Forwarded { response, in_flight, .. }) = answer else { return };
    let (context, status) = (&call.context, response.status());
    let is_authenticated = has_passed_authentication(&context.method, response);
    match &auth.identity {
        Identity::Token(token) if status == StatusCode::UNAUTHORIZED => return token.record.note_refused(),
        Identity::Token(token) if is_authenticated => context.conn.pool.tokens.note_accepted(&token.record),
        _ => {}
    }
    let is_stream = is_authenticated && context.info.class != Class::Short;
    let is_wanted = match &auth.identity {
        Identity::Token(token) => {
            token.record.wants_review(context.started) || is_stream && token.record.lacks_groups()
        }
        identity => matches!(identity, Identity::UnclearToken),
    };
    // A 403 or a 404 probably came from behind authentication too, and the review will tell.
    if is_wanted && (is_authenticated || matches!(status, StatusCode::FORBIDDEN | StatusCode::NOT_FOUND)) {
        let reviewers: Vec<_> = Reviewer::all(call, phases).collect();
        reviewers.iter().for_each(|reviewer| reviewer.start(&context.conn, Some(in_flight.backend())));
        if is_stream {
            context.name_retries.set(reviewers.into_iter().map(Reviewer::into_retry).collect());
        }
    }
}

impl<P: Phases> Reviewer<P> {
    /// One for each of a request's tokens.
    fn all(Call { head, context, .. }: &Call, phases: P) -> impl Iterator<Item = Self> {
        possible_tokens(&head.headers).filter_map(move |sent| {
            let issued = Jwt::parse(&sent).map_or_else(|| sent.to_vec(), |jwt| jwt.compact());
            let uri = Uri::builder().scheme("https").authority(head.uri.authority()?.as_str()).path_and_query("/");
            Some(Self {
                record: context.conn.token(&sent).record.clone(),
                authorization: HeaderValue::from_bytes(&[b"Bearer ", &*issued].concat()).ok()?,
                uri: uri.build().ok()?,
                phases: phases.clone(),
            })
        })
    }

    /// A failed review is repeated at the token's next request, and a stream's client may never make one.
    fn into_retry(self) -> NameRetry {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let hash = HASHER.hash_one((Arc::as_ptr(&self.record), self.uri.authority()));
        SHARED_RETRIES.with_borrow_mut(|shared| {
            shared.get(&hash).and_then(Weak::upgrade).unwrap_or_else(|| {
                let retry: NameRetry = Rc::new(move |conn| {
                    let lacks_groups = self.record.lacks_groups();
                    if lacks_groups {
                        self.start(conn, None);
                    }
                    lacks_groups
                });
                shared.insert(hash, Rc::downgrade(&retry));
                retry
            })
        })
    }

    /// Starts a review in a task of its own, if one is due and the queue has room.
    fn start(&self, conn: &Rc<DownstreamConn>, backend: Option<&Arc<Backend>>) {
        if !self.record.wants_review(Instant::now()) {
            return;
        }
        let is_accepted = self.record.standing() == Standing::Accepted;
        let Ok(place) = conn.pool.tokens.review_queue(is_accepted).places.clone().try_acquire_owned() else { return };
        if !self.record.begin_review(Instant::now()) {
            return;
        }
        let (reviewer, conn, backend) = (self.clone(), conn.clone(), backend.cloned());
        tokio::task::spawn_local(async move {
            let turn = conn.pool.tokens.review_queue(is_accepted).turns.acquire().await;
            // Another account's review may have named it meanwhile.
            if !reviewer.record.is_in_review() {
                return;
            }
            let turn_ends = tokio::time::Instant::now() + REVIEW_SPACING;
            let found = timeout(REVIEW_TIMEOUT, Box::pin(reviewer.ask(&conn, backend))).await.ok().flatten();
            reviewer.conclude(&conn, found);
            sleep_until(turn_ends).await;
            drop((turn, place));
        });
    }

    fn conclude(&self, conn: &DownstreamConn, found: Option<UserInfo>) {
        static WARNINGS: Throttle = Throttle::new();
        let (pool, names) = (&conn.pool, found.as_ref().map(names_of));
        pool.tokens.end_review(&self.record, found, Instant::now());
        // The rules are read after the name is stored, so a rule that comes meanwhile is seen here or sees the name.
        let rules = rules::rules_in_force();
        if names.is_some_and(|names| rules.name_any(&pool.name, &names)) {
            rules::review_for_new_name();
        }
        if self.record.lacks_groups()
            && self.record.standing() == Standing::Accepted
            && rules.name_users(&pool.name)
            && let Some(count) = WARNINGS.due()
        {
            let unknown = if self.record.user().is_some() { "groups" } else { "name" };
            let fix = "look for an admission webhook that fails SelfSubjectReviews, or block by token: or address:";
            tracing::warn!(pool = &*pool.name, client = %conn.info.peer, count, fix, "the apiserver does not tell a token's {unknown}, so block rules can miss it");
        }
    }

    /// By a SelfSubjectReview. If that fails or hangs, a refused impersonation still quotes the name.
    async fn ask(&self, conn: &Rc<DownstreamConn>, backend: Option<Arc<Backend>>) -> Option<UserInfo> {
        let pick = |avoided| {
            let in_flight = conn.pool.pick(WorkKind::Request, &PickHints { avoided, ..PickHints::default() })?;
            Some(in_flight.backend().clone())
        };
        let backend = backend.or_else(|| pick(Vec::new()))?;
        let by_impersonation = async |backend: &Arc<Backend>| {
            let headers = HeaderMap::from_iter([IMPERSONATION]);
            UserInfo::of_refusal(&self.send(conn, backend, (Method::GET, LIVEZ), headers, "").await?)
        };
        let by_review = async {
            let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
            UserInfo::of_review(&self.send(conn, &backend, (Method::POST, REVIEWS), headers, REVIEW).await?)
        };
        let is_urgent = self.record.awaits_name() && rules::rules_in_force().name_users(&conn.pool.name);
        let patience = if is_urgent { URGENT_REVIEW_PATIENCE } else { REVIEW_PATIENCE };
        let meanwhile = async {
            sleep(patience).await;
            let name = by_impersonation(&backend).await;
            // If authentication was what took the time, the review is about to end too, and has the groups. Of a
            // user who may impersonate, only the review tells anything.
            sleep(if name.is_some() { patience } else { REVIEW_PATIENCE }).await;
            name
        };
        tokio::select! {
            found = by_review => match found {
                // The fault may be this backend's alone.
                None if self.record.standing() != Standing::Refused => by_impersonation(&pick(vec![backend.id])?).await,
                found => found,
            },
            name = meanwhile => name,
        }
    }

    /// Sends a request that has no credential but the token, and returns the JSON of its answer.
    async fn send(
        &self,
        conn: &Rc<DownstreamConn>,
        backend: &Arc<Backend>,
        (method, path): (Method, &'static str),
        headers: HeaderMap,
        body: &'static str,
    ) -> Option<Value> {
        let (mut head, ()) = Request::new(()).into_parts();
        let mut uri = self.uri.clone().into_parts();
        uri.path_and_query = Some(path.parse().ok()?);
        (head.method, head.uri, head.headers) = (method, Uri::from_parts(uri).ok()?, headers);
        head.headers.extend([
            (AUTHORIZATION, self.authorization.clone()),
            (ACCEPT, HeaderValue::from_static("application/json")),
            (USER_AGENT, HeaderValue::from_static(concat!("apilb/", env!("CARGO_PKG_VERSION")))),
        ]);
        let initiator = Initiator::Proxy { backend: backend.clone(), kind: WorkKind::Request };
        let info = RequestInfo::new(&head.method, &head.uri, false);
        let context = RequestContext::with(conn.clone(), head.method.clone(), info, initiator, Span::none(), None);
        let body = InboundBody::Whole(Bytes::from_static(body.as_bytes()));
        let call = Call::new(head, ReplayBody::new(body, conn.routing().limits.replay_bytes), context);
        // A token with a space in it, as a WebSocket subprotocol can carry, would be another token in a header.
        let auth = AuthContext::of(&call).ok()?;
        auth.identity.token().filter(|token| token.hash == self.record.hash)?;
        let mut response = call.ask(self.phases.clone()).await.ok()?.response;
        serde_json::from_slice(&response.body_mut().peek(MAX_ANSWER_BYTES).await?).ok()
    }
}

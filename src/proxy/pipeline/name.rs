//! The name phase: learns from the apiserver whether it accepts a request's token, and whose that is.
//!
//! Admission can block a review, so a name is never needed to get in. One that comes late ends what a rule denies.

use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri};
use serde_json::Value;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::Span;

use super::call::{Call, Forwarded, Phases};
use super::identify::AuthContext;
use crate::k8s::identity::possible_tokens;
use crate::k8s::jwt::Jwt;
use crate::k8s::request::RequestInfo;
use crate::k8s::review::{IMPERSONATION, LIVEZ, REVIEW, REVIEWS, UserInfo};
use crate::k8s::status::has_passed_authentication;
use crate::net::body::InboundBody;
use crate::proxy::context::{Initiator, RequestContext};
use crate::proxy::downstream::DownstreamConn;
use crate::proxy::identity::{Identity, names_of};
use crate::proxy::permit;
use crate::telemetry::Throttle;
use crate::upstream::connection::ReplayBody;
use crate::upstream::timing::{REVIEW_PATIENCE, REVIEW_SPACING, REVIEW_TIMEOUT, URGENT_REVIEW_PATIENCE};
use crate::upstream::{Backend, PickHints, Standing, TokenRecord, WorkKind};

/// Of a review's answer. A user can have thousands of groups.
const MAX_ANSWER_BYTES: usize = 1 << 20;

/// Asks for one token's name, in the name of the connection that sent it.
struct Reviewer<P> {
    conn: Weak<DownstreamConn>,
    record: Arc<TokenRecord>,
    /// The token, as it was issued.
    authorization: HeaderValue,
    /// A request's target, for its host.
    uri: Uri,
    phases: P,
}

/// Has the request's tokens reviewed, and waits briefly for that.
pub(super) async fn wait(call: &Call, phases: impl Phases) {
    call.context.conn.pool.tokens.until_reviewed(&review(call, None, phases)).await;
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
    let is_due = match &auth.identity {
        Identity::Token(token) => token.record.wants_review(context.started),
        identity => matches!(identity, Identity::UnclearToken),
    };
    // These two probably came from behind authentication too, and the review will tell.
    if is_due && (is_authenticated || matches!(status, StatusCode::FORBIDDEN | StatusCode::NOT_FOUND)) {
        review(call, Some(in_flight.backend()), phases);
    }
}

/// Starts the reviews that are due for a request's tokens, and returns the records of all of them.
fn review(
    Call { head, context, .. }: &Call,
    backend: Option<&Arc<Backend>>,
    phases: impl Phases,
) -> Vec<Arc<TokenRecord>> {
    let start = |sent: &[u8]| {
        let record = context.conn.token(sent).record.clone();
        if record.wants_review(Instant::now()) {
            let issued = Jwt::parse(sent).map_or_else(|| sent.to_vec(), |jwt| jwt.compact());
            let authorization = HeaderValue::from_bytes(&[b"Bearer ", &*issued].concat()).ok()?;
            let uri = Uri::builder().scheme("https").authority(head.uri.authority()?.as_str()).path_and_query("/");
            let (conn, record, phases) = (Rc::downgrade(&context.conn), record.clone(), phases.clone());
            Reviewer { conn, record, authorization, uri: uri.build().ok()?, phases }.start(backend.cloned());
        }
        Some(record)
    };
    possible_tokens(&head.headers).filter_map(|sent| start(&sent)).collect()
}

impl<P: Phases> Reviewer<P> {
    /// In a task of its own, which tries again for as long as the connection lives and something is left unknown.
    /// With the queue full it does nothing, and the token's next request tries.
    fn start(self, backend: Option<Arc<Backend>>) {
        let Some(conn) = self.conn.upgrade() else { return };
        let is_accepted = self.record.standing() == Standing::Accepted;
        let Ok(place) = conn.pool.tokens.review_queue(is_accepted).places.clone().try_acquire_owned() else { return };
        if !self.record.begin_review(Instant::now()) {
            return;
        }
        tokio::task::spawn_local(async move {
            let tokens = &conn.pool.tokens;
            let turn = tokens.review_queue(is_accepted).turns.acquire().await;
            // Another account's review may have named it meanwhile.
            if !self.record.is_in_review() {
                return;
            }
            let turn_ends = tokio::time::Instant::now() + REVIEW_SPACING;
            let found = timeout(REVIEW_TIMEOUT, Box::pin(self.ask(&conn, backend))).await.ok().flatten();
            let retry = self.conclude(&conn, found);
            sleep_until(turn_ends).await;
            drop((turn, place));
            drop(conn);
            if let Some(due) = retry.filter(|_| self.record.standing() != Standing::Refused) {
                sleep_until(due.into()).await;
                self.start(None);
            }
        });
    }

    /// Returns when to try again, if at all.
    fn conclude(&self, conn: &DownstreamConn, found: Option<UserInfo>) -> Option<Instant> {
        static WARNINGS: Throttle = Throttle::new();
        let (pool, rules) = (&conn.pool, permit::rules_in_force());
        let is_ruled = found.as_ref().is_some_and(|user| rules.name_any(&pool.name, &names_of(user)));
        let (has_name, retry) = (found.is_some(), pool.tokens.end_review(&self.record, found, Instant::now()));
        if is_ruled {
            permit::review_for_new_name();
        }
        if retry.is_some()
            && self.record.standing() == Standing::Accepted
            && rules.name_users(&pool.name)
            && let Some(count) = WARNINGS.due()
        {
            let unknown = if has_name { "groups" } else { "name" };
            let fix = "look for an admission webhook that fails SelfSubjectReviews, or block by token: or address:";
            tracing::warn!(pool = &*pool.name, client = %conn.info.peer, count, fix, "the apiserver does not tell a token's {unknown}, so block rules can miss it");
        }
        retry
    }

    /// By a SelfSubjectReview. If that fails or hangs, a refused impersonation still quotes the name.
    async fn ask(&self, conn: &Rc<DownstreamConn>, backend: Option<Arc<Backend>>) -> Option<UserInfo> {
        let pick = || Some(conn.pool.pick(WorkKind::Request, &PickHints::default())?.backend().clone());
        let backend = backend.or_else(pick)?;
        let by_impersonation = async || {
            let headers = HeaderMap::from_iter([IMPERSONATION]);
            UserInfo::of_refusal(&self.send(conn, &backend, (Method::GET, LIVEZ), headers, "").await?)
        };
        let by_review = async {
            let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
            UserInfo::of_review(&self.send(conn, &backend, (Method::POST, REVIEWS), headers, REVIEW).await?)
        };
        let is_urgent = permit::rules_in_force().name_users(&conn.pool.name);
        let patience = if is_urgent { URGENT_REVIEW_PATIENCE } else { REVIEW_PATIENCE };
        let meanwhile = async {
            sleep(patience).await;
            let name = by_impersonation().await;
            // If authentication was what took the time, the review is about to end too, and has the groups.
            sleep(patience).await;
            name
        };
        tokio::select! {
            found = by_review => match found {
                None if self.record.standing() != Standing::Refused => by_impersonation().await,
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

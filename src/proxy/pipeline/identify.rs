//! The identify phase: decides who a request is from, and so on which connections and with which headers it travels.
//!
//! A mistake here hands out cluster-admin. Two rules hold throughout: the front-proxy certificate carries only
//! requests with a verified user, and a client that showed a certificate never becomes anonymous.

use std::rc::Rc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::call::Call;
use crate::k8s::identity::{User, is_standard_header, judged_tokens};
use crate::k8s::request::{Class, Responder};
use crate::proxy::client_cert::ClientCert;
use crate::proxy::context::Initiator;
use crate::proxy::downstream::Binding;
use crate::proxy::identity::Identity;
use crate::proxy::refusal::Refusal;
use crate::telemetry::Throttle;
use crate::text::printable;
use crate::upstream::connection::{PoolKey, Sharing};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
/// A backend may close an HTTP/2 connection over a large head, so a larger one gets a connection to itself.
const MAX_SHARED_HEAD: usize = 15 * 1024;

/// How a request is presented to a backend. It holds for as long as its binding is current.
pub(crate) struct AuthContext {
    pub binding: Rc<Binding>,
    pub identity: Identity,
    pub key: PoolKey,
}

impl AuthContext {
    /// Records the identity in the call's context too.
    pub(crate) fn of(call: &Call) -> Result<Self, Refusal> {
        let (context, conn) = (&call.context, &call.context.conn);
        let binding = conn.binding();
        let by_token = || match judged_tokens(&call.head.headers, &binding.reserved) {
            [None, None] => None,
            [Some(_), Some(_)] => Some(Identity::UnclearToken),
            [Some(sent), None] | [None, Some(sent)] => {
                let token = conn.token(&sent);
                Some(if token.is_as_issued() { Identity::Token(token) } else { Identity::UnclearToken })
            }
        };
        let identity = match &binding.certificate {
            ClientCert::Valid(user) => Identity::Certificate(user.clone()),
            ClientCert::Absent => by_token().unwrap_or(Identity::Anonymous),
            ClientCert::Invalid(why) => by_token().ok_or_else(|| Refusal::Certificate(why.clone()))?,
            ClientCert::Uncarriable(why) => return Err(Refusal::Certificate(why.clone())),
        };
        let user = identity.user();
        if matches!(context.initiator, Initiator::Proxy { .. }) && context.has_certificate_user() != user.is_some() {
            return Err(Refusal::Certificate("the watch would go on as another user than it began as".into()));
        }
        let is_proven = user.is_some() || identity.token().is_some_and(|token| token.is_accepted());
        let sharing = match context.info.class {
            Class::Upgrade => Sharing::Upgrade,
            // A pod writes the answer, and one with huge headers would end the connection.
            _ if context.info.responder == Responder::Proxied => Sharing::OneAtATime,
            _ if is_proven && call.head_size() + user.map_or(0, User::header_bytes) <= MAX_SHARED_HEAD => {
                conn.isolation().map_or(Sharing::Multiplexed, Sharing::Private)
            }
            _ => Sharing::OneAtATime,
        };
        let who = || identity.who(conn.info.peer.ip());
        tracing::debug!(auth = ?identity.auth(), user = user.map(|user| &*user.name), who = %who(), "identified");
        context.identity.replace(Some(identity.clone()));
        let is_long_lived = context.info.class != Class::Short;
        let key = PoolKey { certified: user.is_some(), sharing, is_bulk: false, is_long_lived };
        Ok(Self { key, binding, identity })
    }

    /// Decides again if the configuration, the apiserver's trust or the date has changed since.
    pub(super) fn refresh(&mut self, call: &Call) -> Result<(), Refusal> {
        if !call.context.conn.is_current(&self.binding) {
            *self = Self::of(call)?;
        }
        Ok(())
    }

    /// The headers for the backend: the client's without any that it may not send, and ours last.
    ///
    /// `only_standard` is for a certificate user's request to a backend whose identity headers we could not learn. Beside
    /// the front-proxy certificate, any other header might then name a user.
    pub(crate) fn upstream_headers(&self, sent: &HeaderMap, only_standard: bool) -> HeaderMap {
        let Binding { reserved, address, is_trusted_proxy, .. } = &*self.binding;
        let user = self.identity.user();
        let mut headers = HeaderMap::with_capacity(sent.keys_len() + 2 + user.map_or(0, |_| 4));
        for (name, value) in sent {
            let is_forged_address = !is_trusted_proxy && (name == FORWARDED_FOR || name == REAL_IP);
            if reserved.contains(name) || is_forged_address {
                continue;
            }
            if only_standard && !is_standard_header(name) {
                note_dropped(name);
            } else {
                headers.append(name, value.clone());
            }
        }
        let chain = is_trusted_proxy.then(|| {
            let hops: Vec<_> =
                headers.get_all(FORWARDED_FOR).iter().chain([address]).map(HeaderValue::as_bytes).collect();
            HeaderValue::from_bytes(&hops.join(&b", "[..])).ok()
        });
        headers.insert(FORWARDED_FOR, chain.flatten().unwrap_or_else(|| address.clone()));
        headers.entry(REAL_IP).or_insert_with(|| address.clone());
        if let Some(user) = user {
            user.add_headers(&mut headers);
        }
        headers
    }
}

fn note_dropped(name: &HeaderName) {
    static WARNINGS: Throttle = Throttle::new();
    // The certificate wins over a token anyway.
    if name != AUTHORIZATION
        && let Some(count) = WARNINGS.due()
    {
        let fix = "if this lasts, let system:apilb read the ConfigMap kube-system/extension-apiserver-authentication";
        let header = printable(name.as_str(), 64);
        tracing::warn!(
            header,
            count,
            fix,
            "a certificate user's header was dropped, since it might name a user to the apiserver"
        );
    }
}

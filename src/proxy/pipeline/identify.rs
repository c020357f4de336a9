//! The identify phase: decides who a request is from, and so on which connections and with which headers it travels.
//!
//! A mistake here hands out cluster-admin. Two rules hold throughout: the front-proxy certificate carries only
//! requests with a verified user, and a client that showed a certificate never becomes anonymous.

use std::rc::Rc;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::call::Call;
use crate::k8s::identity::{User, bearer_token, is_standard_header};
use crate::k8s::request::{Class, Responder};
use crate::proxy::client_cert::ClientCert;
use crate::proxy::context::Initiator;
use crate::proxy::downstream::Binding;
use crate::proxy::identity::Identity;
use crate::proxy::refusal::Refusal;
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
        let token = || bearer_token(&call.head.headers, &binding.reserved).map(|token| conn.token_info(&token));
        let identity = match &binding.certificate {
            ClientCert::Valid(user) => Identity::Certificate(user.clone()),
            ClientCert::Absent => token().map_or(Identity::Anonymous, Identity::Token),
            ClientCert::Invalid(why) => Identity::Token(token().ok_or_else(|| Refusal::Certificate(why.clone()))?),
            ClientCert::Uncarriable(why) => return Err(Refusal::Certificate(why.clone())),
        };
        let user = identity.user();
        if matches!(context.initiator, Initiator::Proxy { .. }) && context.has_certificate_user() != user.is_some() {
            return Err(Refusal::Certificate("the watch would go on as another user than it began as".into()));
        }
        let is_proven = user.is_some() || identity.token().is_some_and(|token| conn.pool.tokens.contains(token));
        let sharing = match context.info.class {
            Class::Upgrade => Sharing::Upgrade,
            // A pod writes the answer, and one with huge headers would end the connection.
            _ if context.info.responder == Responder::Proxied => Sharing::OneAtATime,
            _ if is_proven && call.head_size() + user.map_or(0, User::header_bytes) <= MAX_SHARED_HEAD => {
                conn.isolation().map_or(Sharing::Multiplexed, Sharing::Private)
            }
            _ => Sharing::OneAtATime,
        };
        let who = || identity.who(&conn.pool, conn.info.peer.ip());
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
    pub(crate) fn upstream_headers(&self, sent: &HeaderMap) -> HeaderMap {
        let Binding { reserved, address, is_trusted_proxy, knows_identity_headers, .. } = &*self.binding;
        let user = self.identity.user();
        // Beside the front-proxy certificate, any header that we do not know might name a user.
        let only_standard = user.is_some() && !knows_identity_headers;
        let mut headers = HeaderMap::with_capacity(sent.keys_len() + 2 + user.map_or(0, |_| 4));
        for (name, value) in sent {
            let is_forged_address = !is_trusted_proxy && (name == FORWARDED_FOR || name == REAL_IP);
            if !(reserved.contains(name) || is_forged_address || only_standard && !is_standard_header(name)) {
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

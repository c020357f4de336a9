//! Charges an ended request to its client, and writes its line of the access log.
//!
//! A token's first request often ends before the token's review, and a cloud's kubectl has a new token each time. So
//! such a request is reported a moment later, under its name.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use http::{Method, StatusCode};

use super::downstream::DownstreamConn;
use super::identity::Identity;
use crate::k8s::request::RequestInfo;
use crate::telemetry::access::{self, End};
use crate::telemetry::clients::{self, Charge, Traffic};
use crate::who::Who;

/// Of each part of a path, in the logs.
const MAX_LOGGED_BYTES: usize = 1024;

pub(super) struct Details {
    pub conn: Rc<DownstreamConn>,
    /// `None` for a request that was refused before it was identified.
    pub identity: Option<Identity>,
    pub method: Method,
    pub user_agent: Option<Rc<str>>,
    pub audit_id: Option<Rc<str>>,
    pub backend: Option<SocketAddr>,
    pub duration: Duration,
    pub waited: Duration,
    pub bytes: u64,
    pub status: Option<StatusCode>,
    pub end: End,
    /// What is still to be charged.
    pub usage: Option<Traffic>,
}

/// Reported when it is dropped, so that a worker that stops loses no line.
struct EndedRequest<'a>(Cow<'a, RequestInfo>, Details);

pub(super) fn report(info: &RequestInfo, details: Details) {
    let unnamed = details.identity.as_ref().filter(|identity| identity.awaits_name()).and_then(Identity::token);
    let Some(record) = unnamed.map(|token| token.record.clone()) else {
        return drop(EndedRequest(Cow::Borrowed(info), details));
    };
    let ended = EndedRequest(Cow::Owned(info.clone()), details);
    tokio::task::spawn_local(async move {
        record.until_reviewed().await;
        drop(ended);
    });
}

impl Drop for EndedRequest<'_> {
    fn drop(&mut self) {
        let Self(info, details) = self;
        let (identity, address) =
            (details.identity.as_ref().unwrap_or(&Identity::Anonymous), details.conn.info.peer.ip());
        if let Some(usage) = details.usage {
            let charge = Charge { usage, request: info, user_agent: details.user_agent.as_deref(), address };
            clients::charge(identity.who(address), charge);
        }
        if access::is_on() {
            write_line(info, details, identity);
        }
    }
}

fn write_line(info: &RequestInfo, details: &Details, identity: &Identity) {
    let (conn, user) = (&details.conn.info, identity.user_info());
    let who = if user.is_some() { identity.who(conn.peer.ip()) } else { Who::at(conn.peer.ip()) };
    let request = access::Request {
        who: who.to_string(),
        user: user.as_ref().map(|user| &*user.name),
        certificate: details.conn.certificate_names().first().map(ToString::to_string),
        token: identity.token_name().map(|name| name.to_string()),
        user_agent: details.user_agent.as_deref(),
        audit_id: details.audit_id.as_deref(),
        waited: details.waited,
        auth: details.identity.as_ref().map(Identity::auth),
        method: details.method.as_str(),
        verb: info.verb.as_str(),
        group: logged(info.group()),
        resource: logged(info.resource()),
        subresource: logged(info.subresource()),
        namespace: logged(info.namespace()),
        name: logged(info.name()),
        path: info.non_resource_path().and_then(logged),
        status: details.status.map(|status| status.as_u16()),
    };
    access::write(&access::Entry {
        client: conn.peer,
        listener: &conn.listener,
        pool: &details.conn.pool.name,
        sni: conn.sni.as_deref(),
        class: info.class.as_str(),
        request: Some(request),
        backend: details.backend,
        duration: details.duration,
        bytes: details.bytes,
        end: details.end,
    });
}

pub(super) fn logged(text: &str) -> Option<&str> {
    (!text.is_empty()).then(|| &text[..text.floor_char_boundary(MAX_LOGGED_BYTES)])
}

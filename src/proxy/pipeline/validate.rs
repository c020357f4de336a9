//! The validate phase: refuses what is malformed, too large or not for this connection, and gives the rest one form, with
//! an absolute URI and neither Host nor hop-by-hop headers.

use http::header::{EXPECT, HOST, PROXY_AUTHORIZATION, TRANSFER_ENCODING};
use http::request::Parts;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{Method, StatusCode, Uri, Version};

use super::call::{Call, head_bytes};
use crate::proxy::downstream::DownstreamConn;
use crate::proxy::hop_by_hop;
use crate::proxy::refusal::{MAX_HEADER_FIELDS, Refusal};

pub(super) fn normalize(Call { head, context, .. }: &mut Call) -> Result<(), Refusal> {
    let conn = &context.conn;
    let routing = &conn.binding().routing;
    if head_bytes(head) > routing.limits.header_bytes || head.headers.len() > MAX_HEADER_FIELDS {
        return Err(Refusal::LargeHeaders(routing.limits.header_bytes));
    }
    check_syntax(head)?;

    if head.version < Version::HTTP_2 || head.uri.authority().is_none() {
        make_absolute(head, conn)?;
    }
    head.headers.remove(HOST);
    if head.version < Version::HTTP_2 {
        hop_by_hop::strip_request(&mut head.headers);
        head.extensions.clear();
    } else {
        head.headers.remove(PROXY_AUTHORIZATION);
    }

    let listener = &routing.listener;
    if !listener.routes.is_empty()
        && let Some(route) = head.uri.host().and_then(|host| listener.named_route(host))
        && route.pool != listener.route(conn.info.sni.as_deref()).pool
    {
        return Err(Refusal::Misdirected);
    }
    Ok(())
}

/// Refuses what Go's server would, where passing it on would change its meaning or look like the backend's fault.
fn check_syntax(head: &Parts) -> Result<(), Refusal> {
    if head.method == Method::CONNECT {
        return Err(Refusal::BadRequest("CONNECT is not a request to an apiserver"));
    }
    let mut escapes = head.uri.path().split('%').skip(1).map(|rest| rest.as_bytes().first_chunk::<2>());
    if escapes.any(|digits| !digits.is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))) {
        return Err(Refusal::BadRequest("the path has a % that no two hexadecimal digits follow"));
    }
    if head.uri.authority().is_some_and(|authority| authority.as_str().contains('@')) {
        return Err(Refusal::BadRequest("the request's authority must not name a user"));
    }
    if head.version >= Version::HTTP_2 {
        return match head.uri.scheme_str() {
            None | Some("http" | "https") => Ok(()),
            Some(_) => Err(Refusal::BadRequest("the request's scheme is neither http nor https")),
        };
    }
    if head.uri.authority().is_some() && head.uri.scheme().is_none() {
        return Err(Refusal::BadRequest("the request's target does not begin with /"));
    }
    let mut codings = head.headers.get_all(TRANSFER_ENCODING).into_iter();
    if codings.next().is_some_and(|coding| !coding.as_bytes().eq_ignore_ascii_case(b"chunked"))
        || codings.next().is_some()
    {
        return Err(Refusal::Unsupported(StatusCode::NOT_IMPLEMENTED, "the only Transfer-Encoding is chunked"));
    }
    let expectation = head.headers.get(EXPECT).map_or(&[][..], |value| value.as_bytes());
    let mut tokens = expectation.split(|byte| matches!(byte, b',' | b' ' | b'\t'));
    if !expectation.is_empty() && !tokens.any(|token| token.eq_ignore_ascii_case(b"100-continue")) {
        return Err(Refusal::Unsupported(StatusCode::EXPECTATION_FAILED, "the only Expect is 100-continue"));
    }
    Ok(())
}

fn make_absolute(head: &mut Parts, conn: &DownstreamConn) -> Result<(), Refusal> {
    let invalid = Refusal::BadRequest("the request needs one valid Host header");
    let mut uri = std::mem::take(&mut head.uri).into_parts();
    let mut hosts = head.headers.get_all(HOST).into_iter();
    let authority = match (uri.authority, hosts.next().filter(|host| !host.is_empty()), hosts.next()) {
        (_, _, Some(_)) => None,
        (Some(authority), ..) => Some(authority),
        (None, Some(host), None) => Authority::try_from(host.as_bytes()).ok(),
        (None, None, None) => Authority::try_from(conn.info.local.to_string()).ok(),
    };
    uri.authority = authority.filter(|authority| !authority.as_str().contains('@'));
    uri.scheme = Some(Scheme::HTTPS);
    uri.path_and_query.get_or_insert(PathAndQuery::from_static("/"));
    head.uri = Uri::from_parts(uri).map_err(|_| invalid)?;
    Ok(())
}

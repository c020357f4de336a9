//! The first layer: refuses what is past a limit or not for this connection, and gives the rest one form, with an
//! absolute URI and neither Host nor hop-by-hop headers.

use http::header::{HOST, PROXY_AUTHORIZATION};
use http::request::Parts;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{Method, Uri, Version};

use super::client::Client;
use super::hop;
use super::record::Record;
use super::refusal::Refusal;

pub const MOST_HEADERS: usize = 8192;

/// For all the open requests of one connection. HTTP/2 lets a few bytes on the wire stand for a megabyte of headers.
const HEADS_IN_FLIGHT: usize = 64 << 20;

/// A head's size as HTTP/2 counts it.
#[derive(Clone, Copy)]
pub struct HeadSize(pub usize);

pub fn admit(head: &mut Parts, record: &mut Record) -> Result<HeadSize, Refusal> {
    let client = &record.client;
    let routing = &client.binding().routing;
    let line =
        [head.method.as_str(), head.uri.scheme_str().unwrap_or(""), head.uri.authority().map_or("", Authority::as_str)];
    let target =
        line.map(str::len).iter().sum::<usize>() + head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    let size = target + head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>();
    if size > routing.limits.header_bytes || head.headers.len() > MOST_HEADERS {
        return Err(Refusal::LargeHeaders(routing.limits.header_bytes));
    }
    if head.method == Method::CONNECT {
        return Err(Refusal::BadRequest("CONNECT is not a request to an apiserver"));
    }
    let size = HeadSize(size + 32 * head.headers.len());

    if head.version < Version::HTTP_2 || head.uri.authority().is_none() {
        make_absolute(head, client)?;
    }
    head.headers.remove(HOST);
    if head.version < Version::HTTP_2 {
        hop::strip_request(&mut head.headers);
        head.extensions.clear();
    } else {
        head.headers.remove(PROXY_AUTHORIZATION);
    }

    let listener = &routing.listener;
    if !listener.routes.is_empty()
        && let Some(host) = head.uri.host()
        && listener
            .named_route(host)
            .is_some_and(|route| route.pool != listener.route(client.origin.sni.as_deref()).pool)
    {
        return Err(Refusal::Misdirected);
    }
    if record.hold_head(size.0) > HEADS_IN_FLIGHT.max(2 * size.0) {
        return Err(Refusal::Crowded);
    }
    Ok(size)
}

fn make_absolute(head: &mut Parts, client: &Client) -> Result<(), Refusal> {
    let invalid = Refusal::BadRequest("the request needs one valid Host header");
    let mut uri = std::mem::take(&mut head.uri).into_parts();
    let mut hosts = head.headers.get_all(HOST).into_iter();
    let authority = match (uri.authority, hosts.next().filter(|host| !host.is_empty()), hosts.next()) {
        (_, _, Some(_)) => None,
        (Some(authority), ..) => Some(authority),
        (None, Some(host), None) => Authority::try_from(host.as_bytes()).ok(),
        (None, None, None) => Authority::try_from(client.origin.local.to_string()).ok(),
    };
    uri.authority = authority.filter(|authority| !authority.as_str().contains('@'));
    uri.scheme = Some(Scheme::HTTPS);
    uri.path_and_query.get_or_insert(PathAndQuery::from_static("/"));
    head.uri = Uri::from_parts(uri).map_err(|_| invalid)?;
    Ok(())
}

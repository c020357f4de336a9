//! The headers that say who a request is from: bearer tokens, and the front-proxy headers.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::jwt::decode_segment;

const USER: HeaderName = HeaderName::from_static("x-remote-user");
const GROUP: HeaderName = HeaderName::from_static("x-remote-group");
const UID: HeaderName = HeaderName::from_static("x-remote-uid");
const CREDENTIAL_ID: HeaderName =
    HeaderName::from_static("x-remote-extra-authentication.kubernetes.io%2fcredential-id");
const TOKEN_PROTOCOL: &[u8] = b"base64url.bearer.authorization.k8s.io.";
pub const CREDENTIAL_ID_KEY: &str = "authentication.kubernetes.io/credential-id";

/// A user, in the form that the apiserver believes from a front proxy.
#[derive(Debug)]
pub struct User {
    pub name: Arc<str>,
    headers: Vec<(HeaderName, HeaderValue)>,
}

/// A value that would arrive as another one.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("its {part} {value:?} cannot travel in an HTTP header unchanged")]
pub struct Uncarriable {
    part: &'static str,
    value: String,
}

impl User {
    pub fn new(
        name: &str,
        groups: &[String],
        uid: Option<&str>,
        credential_id: Option<&str>,
    ) -> Result<Self, Uncarriable> {
        let fields = [(USER, "name", name)]
            .into_iter()
            .chain(groups.iter().map(|group| (GROUP, "group", group.as_str())))
            .chain(uid.map(|uid| (UID, "UID", uid)))
            .chain(credential_id.map(|id| (CREDENTIAL_ID, "credential id", id)));
        let headers = fields.map(|(header, part, value)| {
            Ok((header, carry(value).ok_or_else(|| Uncarriable { part, value: value.to_owned() })?))
        });
        Ok(Self { name: name.into(), headers: headers.collect::<Result<_, _>>()? })
    }

    /// With no groups. The name must be one that a header can carry.
    pub fn named(name: &'static str) -> Self {
        Self { name: name.into(), headers: vec![(USER, HeaderValue::from_static(name))] }
    }

    pub fn add_headers(&self, headers: &mut HeaderMap) {
        for (name, value) in &self.headers {
            headers.append(name, value.clone());
        }
    }

    pub fn header_bytes(&self) -> usize {
        self.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32).sum()
    }
}

/// HTTP parsers trim spaces, and the apiserver skips empty values.
fn carry(value: &str) -> Option<HeaderValue> {
    let altered =
        value.is_empty() || value.starts_with(' ') || value.ends_with(' ') || value.contains(char::is_control);
    if altered { None } else { HeaderValue::from_bytes(value.as_bytes()).ok() }
}

/// The headers that no client may send, because the apiserver would believe them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reserved {
    names: Vec<String>,
    prefixes: Vec<String>,
}

impl Reserved {
    /// `X-Remote-*`, and the given names. A trailing `*` makes a prefix.
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a String>) -> Self {
        const OURS: &str = "x-remote-";
        let mut reserved = Self { names: Vec::new(), prefixes: vec![OURS.to_owned()] };
        for pattern in patterns.into_iter().map(|pattern| pattern.trim().to_ascii_lowercase()) {
            match pattern.strip_suffix('*') {
                _ if pattern.starts_with(OURS) => {}
                Some(prefix) => reserved.prefixes.push(prefix.to_owned()),
                None => reserved.names.push(pattern),
            }
        }
        reserved
    }

    pub fn contains(&self, name: &HeaderName) -> bool {
        let name = name.as_str();
        self.prefixes.iter().any(|prefix| name.starts_with(prefix)) || self.names.iter().any(|known| known == name)
    }
}

/// Whether HTTP or Kubernetes gives this header a meaning of its own, so that no apiserver takes an identity from it.
pub fn is_standard_header(name: &HeaderName) -> bool {
    const NAMES: &str = "accept accept-charset accept-encoding accept-language access-control-request-headers \
        access-control-request-method audit-id baggage cache-control connection content-encoding content-language \
        content-length content-range content-type cookie expect if-match if-modified-since if-none-match if-range \
        if-unmodified-since impersonate-group impersonate-uid impersonate-user kubectl-command kubectl-session origin \
        pragma range referer sec-websocket-extensions sec-websocket-key sec-websocket-protocol sec-websocket-version te \
        traceparent tracestate trailer upgrade user-agent x-forwarded-for x-real-ip x-stream-protocol-version";
    static STANDARD: LazyLock<HashSet<&str>> = LazyLock::new(|| NAMES.split(' ').collect());
    STANDARD.contains(name.as_str()) || name.as_str().starts_with("impersonate-extra-")
}

/// The tokens that the apiserver is certain to judge, so that the request cannot end up anonymous. It tries the
/// header's, and when that fails the subprotocol's.
pub fn judged_tokens<'a>(headers: &'a HeaderMap, reserved: &Reserved) -> [Option<Cow<'a, [u8]>>; 2] {
    let is_websocket = headers.get(UPGRADE).is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let reads_protocols = is_websocket && !reserved.contains(&SEC_WEBSOCKET_PROTOCOL);
    [
        header_token(headers).filter(|_| !reserved.contains(&AUTHORIZATION)),
        if reads_protocols { protocol_token(headers) } else { None },
    ]
}

/// Each token that the apiserver might accept.
pub fn possible_tokens(headers: &HeaderMap) -> impl Iterator<Item = Cow<'_, [u8]>> {
    header_token(headers).into_iter().chain(protocol_token(headers))
}

/// The second word, if the first is `Bearer` (`bearertoken.Authenticator`).
fn header_token(headers: &HeaderMap) -> Option<Cow<'_, [u8]>> {
    let (scheme, rest) = trim_space(headers.get(AUTHORIZATION)?.as_bytes()).split_at_checked("bearer ".len())?;
    let token = &rest[..memchr::memchr(b' ', rest).unwrap_or(rest.len())];
    (scheme.eq_ignore_ascii_case(b"bearer ") && !token.is_empty()).then_some(token.into())
}

/// The first one, since the apiserver refuses several (`websocket.ProtocolAuthenticator`).
fn protocol_token(headers: &HeaderMap) -> Option<Cow<'_, [u8]>> {
    let lines = headers.get_all(SEC_WEBSOCKET_PROTOCOL).into_iter();
    let mut protocols = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    let encoded = protocols.find_map(|protocol| trim_space(protocol).strip_prefix(TOKEN_PROTOCOL))?;
    (!encoded.is_empty()).then(|| decode_segment(encoded).map_or(encoded.into(), Cow::Owned))
}

/// Go's `strings.TrimSpace`: Unicode's spaces, off text that need not be UTF-8.
fn trim_space(text: &[u8]) -> &[u8] {
    if [text.first(), text.last()].into_iter().flatten().all(u8::is_ascii_graphic) {
        return text;
    }
    let start = text.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let text = &text[start.len() - start.trim_start().len()..];
    let end = text.utf8_chunks().last().filter(|chunk| chunk.invalid().is_empty()).map_or("", |chunk| chunk.valid());
    &text[..text.len() - (end.len() - end.trim_end().len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has_token(fields: &[(&'static str, &str)]) -> bool {
        let field = |&(name, value): &(&'static str, &str)| {
            (HeaderName::from_static(name), HeaderValue::from_bytes(value.as_bytes()).unwrap())
        };
        judged_tokens(&fields.iter().map(field).collect(), &Reserved::new([])) != [None, None]
    }

    #[test]
    fn what_the_apiserver_would_take_for_anonymous_is_no_token() {
        for value in ["", "Bearer", "Bearer ", "Bearer  x", "Bearer \u{a0}", "Bearer\tx", "Basic eDp5"] {
            assert!(!has_token(&[("authorization", value)]), "{value:?}");
        }
        assert!(!has_token(&[("authorization", "Basic eDp5"), ("authorization", "Bearer x")]));
        assert!(has_token(&[("authorization", "bEARER x")]));
    }

    #[test]
    fn a_token_is_the_second_word_between_any_spaces() {
        for (value, token) in
            [(&b"\xc2\xa0bearer a\tb\xc2\xa0"[..], &b"a\tb"[..]), (b"Bearer a b", b"a"), (b"Bearer \xa0", b"\xa0")]
        {
            let headers = HeaderMap::from_iter([(AUTHORIZATION, HeaderValue::from_bytes(value).unwrap())]);
            assert_eq!(header_token(&headers).unwrap(), token);
        }
    }

    #[test]
    fn a_subprotocol_token_counts_only_on_a_websocket() {
        let token = ("sec-websocket-protocol", "v5.channel.k8s.io, base64url.bearer.authorization.k8s.io.eA");
        assert!(has_token(&[token, ("upgrade", "WebSocket")]));
        assert!(!has_token(&[token, ("upgrade", "SPDY/3.1")]));
        assert!(!has_token(&[token]));
    }

    #[test]
    fn a_group_is_never_trimmed_into_another() {
        for group in ["system:masters ", " system:masters", "system:masters\t", "a\r\nb", "a\0", ""] {
            assert!(User::new("eve", &[group.to_owned()], None, None).is_err(), "{group:?}");
        }
        assert!(User::new("Zoë Müller", &["a, b".to_owned()], None, None).is_ok());
    }
}

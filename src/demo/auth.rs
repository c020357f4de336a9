//! Who is asking, decided in an apiserver's order: the front proxy's headers, a client certificate, a token.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::SystemTime;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use http::header::{AUTHORIZATION, AsHeaderName};
use http::{HeaderMap, StatusCode};
use rustls::pki_types::CertificateDer;
use serde::Serialize;

use super::pki::{FRONT_PROXY_NAME, Pki};
use super::reply::Status;
use crate::tls::{LoadError, Roots, Subject};

pub const USER_HEADER: &str = "x-remote-user";
pub const GROUP_HEADER: &str = "x-remote-group";
pub const UID_HEADER: &str = "x-remote-uid";
pub const EXTRA_PREFIX: &str = "x-remote-extra-";
const ANONYMOUS: &str = "system:anonymous";
const AUTHENTICATED: &str = "system:authenticated";

/// Serialises as Kubernetes' UserInfo.
#[derive(Clone, Default, Serialize)]
pub struct User {
    pub username: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    uid: Option<String>,
    groups: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    extra: BTreeMap<String, Vec<String>>,
}

/// What a connection's client certificate says.
pub enum Peer {
    NoCertificate,
    Invalid,
    FrontProxy,
    User(User),
}

pub struct Authenticator {
    ca: Roots,
    front_proxy_ca: Roots,
    token: String,
}

impl Authenticator {
    pub fn new(pki: &Pki) -> Result<Self, LoadError> {
        let (ca, front_proxy_ca) = (Roots::parse(pki.ca.as_bytes())?, Roots::parse(pki.front_proxy_ca.as_bytes())?);
        Ok(Self { ca, front_proxy_ca, token: pki.token.clone() })
    }

    pub fn peer(&self, chain: Option<&[CertificateDer<'_>]>) -> Peer {
        let Some(chain @ [leaf, ..]) = chain else { return Peer::NoCertificate };
        let signed_by = |roots: &Roots| roots.verify_client(chain, SystemTime::now()).is_ok();
        match Subject::of(leaf) {
            Some(subject) if subject.common_name == FRONT_PROXY_NAME && signed_by(&self.front_proxy_ca) => {
                Peer::FrontProxy
            }
            Some(subject) if signed_by(&self.ca) => Peer::User(User::of_certificate(subject, leaf)),
            _ => Peer::Invalid,
        }
    }

    pub fn user(&self, peer: &Peer, headers: &HeaderMap) -> Result<User, Status> {
        let token = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        let user = match (peer, token) {
            (Peer::FrontProxy, _) if headers.contains_key(USER_HEADER) => {
                User::of_headers(headers, [USER_HEADER, UID_HEADER, GROUP_HEADER, EXTRA_PREFIX])
            }
            (Peer::User(user), _) => user.clone(),
            (_, Some(token)) if verify_slices_are_equal(token, self.token.as_bytes()).is_ok() => {
                User::named("demo-token", "demo")
            }
            (Peer::NoCertificate, None) => return Ok(User::named(ANONYMOUS, "system:unauthenticated")),
            _ => return Err(Status::new(StatusCode::UNAUTHORIZED, "Unauthorized", "Unauthorized")),
        };
        // Whoever is known may do everything here, and so may impersonate.
        let names = ["impersonate-user", "impersonate-uid", "impersonate-group", "impersonate-extra-"];
        let mut user = if headers.contains_key(names[0]) { User::of_headers(headers, names) } else { user };
        if !user.is_anonymous() && !user.groups.iter().any(|group| group == AUTHENTICATED) {
            user.groups.push(AUTHENTICATED.into());
        }
        Ok(user)
    }
}

impl User {
    pub fn is_anonymous(&self) -> bool {
        self.username == ANONYMOUS
    }

    fn named(name: &str, group: &str) -> Self {
        Self { username: name.into(), groups: vec![group.into()], ..Self::default() }
    }

    fn of_certificate(subject: Subject, leaf: &[u8]) -> Self {
        let id = digest(&SHA256, leaf).as_ref().iter().fold(String::from("X509SHA256="), |mut id, byte| {
            let _ = write!(id, "{byte:02x}");
            id
        });
        Self {
            username: subject.common_name,
            uid: subject.uids.into_iter().next(),
            groups: subject.organizations,
            extra: [("authentication.kubernetes.io/credential-id".into(), vec![id])].into(),
        }
    }

    fn of_headers(headers: &HeaderMap, [user, uid, group, extra_prefix]: [&str; 4]) -> Self {
        let extra = headers.keys().filter_map(|name| {
            let key = percent_encoding::percent_decode_str(name.as_str().strip_prefix(extra_prefix)?);
            Some((key.decode_utf8_lossy().into(), values(headers, name).collect()))
        });
        Self {
            username: values(headers, user).next().unwrap_or_default(),
            uid: values(headers, uid).next(),
            groups: values(headers, group).collect(),
            extra: extra.collect(),
        }
    }
}

fn values(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = String> {
    headers.get_all(name).into_iter().map(|value| String::from_utf8_lossy(value.as_bytes()).into())
}

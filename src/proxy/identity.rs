//! Who a request is from, as far as the apiserver has shown.

use std::cell::RefCell;
use std::net::IpAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use quick_cache::unsync::Cache;

use crate::k8s::identity::User;
use crate::k8s::jwt::{Claims, Jwt};
use crate::k8s::review::UserInfo;
use crate::telemetry::access::Auth;
use crate::tls;
use crate::upstream::{Standing, TokenHash, TokenRecord, Tokens};
use crate::who::{AUTHENTICATED, NODES, Who};
use crate::work::Denial;

const MAX_SHARED_TOKENS: usize = 1024;

thread_local! {
    /// Each exec has a connection of its own, and one client can have thousands. They share what was read of its token.
    static SHARED_TOKENS: RefCell<Cache<TokenHash, Weak<Token>>> = RefCell::new(Cache::new(MAX_SHARED_TOKENS));
}

#[derive(Clone)]
pub(crate) enum Identity {
    Anonymous,
    /// The one token that the apiserver will judge, spelt as it was issued.
    Token(Rc<Token>),
    /// Two tokens, or one in a spelling that no issuer writes. Its answer proves nothing of any token.
    UnclearToken,
    Certificate(Rc<CertificateUser>),
}

/// What is kept of a bearer token, which is never the token itself.
pub(crate) struct Token {
    /// Of the token as it was sent.
    pub hash: TokenHash,
    /// Of the token as it was issued.
    pub record: Arc<TokenRecord>,
    /// The `token:` names of each form that it can have been issued in. The first is that of the bytes that were sent.
    fingerprints: Vec<Who>,
    claims: Claims,
}

pub(crate) struct CertificateUser {
    pub user: User,
    info: Arc<UserInfo>,
}

/// What a request shows of its client, beside its connection. Requests that show the same share one of these.
pub(crate) struct Presented {
    pub identity: Identity,
    /// Tokens that the apiserver might take, if not the identity's.
    pub other_tokens: Vec<Rc<Token>>,
    /// The start of its User-Agent.
    pub agent: Vec<u8>,
    pub verdict: RefCell<Option<AccessVerdict>>,
}

/// What the access rules last said, and under which revisions: theirs with the names', and the listener's.
pub(crate) type AccessVerdict = ((u64, u64), Result<(), Arc<Denial>>);

impl Token {
    pub(crate) fn shared(sent: &[u8], hash: TokenHash, tokens: &Tokens) -> Rc<Self> {
        SHARED_TOKENS.with_borrow_mut(|shared| {
            shared.get(&hash).and_then(Weak::upgrade).unwrap_or_else(|| {
                let token = Rc::new(Self::new(sent, hash, tokens));
                shared.insert(hash, Rc::downgrade(&token));
                token
            })
        })
    }

    fn new(sent: &[u8], hash: TokenHash, tokens: &Tokens) -> Self {
        let fingerprint =
            |form: &[u8]| Who::Token(digest(&SHA256, form).as_ref().first_chunk().copied().unwrap_or_default());
        let (mut fingerprints, mut claims, mut issued_hash) = (vec![fingerprint(sent)], Claims::default(), hash);
        if let Some(mut jwt) = Jwt::parse(sent) {
            let issued = jwt.compact();
            if issued != sent {
                issued_hash = tokens.hash(&issued);
                fingerprints.push(fingerprint(&issued));
            }
            claims = jwt.claims();
            if let Some(twin) = tls::raw_ecdsa_twin(&jwt.signature) {
                jwt.signature = twin;
                fingerprints.push(fingerprint(&jwt.compact()));
            }
        }
        Self { hash, record: tokens.record(issued_hash, claims.service_account()), fingerprints, claims }
    }

    pub(crate) fn is_as_issued(&self) -> bool {
        self.hash == self.record.hash
    }

    pub(crate) fn is_accepted(&self) -> bool {
        self.record.standing() == Standing::Accepted
    }

    /// Claims count here, since a client can only get itself refused by making them up.
    fn names(&self) -> impl Iterator<Item = Who> {
        let claimed_groups = self.claims.groups().map(|group| Who::Group(group.into()));
        let claimed = self.claims.user.clone().map(Who::User).into_iter().chain(claimed_groups);
        let shown = self.record.user().map(|user| names_of(&user)).unwrap_or_default();
        shown.into_iter().chain(claimed).chain(self.fingerprints.iter().cloned())
    }
}

impl CertificateUser {
    pub(crate) fn new(user: User, groups: &[String]) -> Self {
        let groups = Some(groups.iter().map(|group| group.as_str().into()).collect());
        Self { info: Arc::new(UserInfo { name: user.name.clone(), groups }), user }
    }
}

pub(crate) fn names_of(user: &UserInfo) -> Vec<Who> {
    let groups = user.groups.iter().flatten().cloned().map(Who::Group);
    std::iter::once(Who::User(user.name.clone())).chain(groups).collect()
}

impl Identity {
    /// The user that RBAC and the audit log see, where that is known.
    pub(crate) fn user_info(&self) -> Option<Arc<UserInfo>> {
        match self {
            Self::Certificate(certificate) => Some(certificate.info.clone()),
            Self::Token(token) if token.is_accepted() => token.record.user(),
            Self::Token(_) | Self::UnclearToken | Self::Anonymous => None,
        }
    }

    /// Whom the request is charged to. All nodes count as one client, as a DaemonSet's pods do.
    pub(crate) fn who(&self, address: IpAddr) -> Who {
        match self.user_info() {
            Some(user) if user.is_in(NODES) => Who::Group(NODES.into()),
            Some(user) => Who::User(user.name.clone()),
            None => self.token_name().unwrap_or_else(|| Who::at(address)),
        }
    }

    /// The `token:` name of a token that an apiserver has accepted.
    pub(crate) fn token_name(&self) -> Option<Who> {
        self.token().filter(|token| token.is_accepted()).and_then(|token| token.fingerprints.first().cloned())
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Certificate(ours), Self::Certificate(theirs)) => Rc::ptr_eq(ours, theirs),
            (Self::Token(ours), Self::Token(theirs)) => Rc::ptr_eq(ours, theirs),
            _ => matches!((self, other), (Self::Anonymous, Self::Anonymous) | (Self::UnclearToken, Self::UnclearToken)),
        }
    }

    /// The user of a certificate, as the front-proxy headers carry it.
    pub(crate) fn user(&self) -> Option<&User> {
        if let Self::Certificate(certificate) = self { Some(&certificate.user) } else { None }
    }

    pub(crate) fn token(&self) -> Option<&Rc<Token>> {
        if let Self::Token(token) = self { Some(token) } else { None }
    }

    /// Whether it has a token that no apiserver has accepted yet, or since refusing it.
    pub(crate) fn has_unproven_token(&self) -> bool {
        self.token().is_some_and(|token| !token.is_accepted())
    }

    /// Whether its token has no name, and is being reviewed.
    pub(crate) fn awaits_name(&self) -> bool {
        self.token().is_some_and(|token| token.record.awaits_name())
    }

    pub(crate) fn auth(&self) -> Auth {
        match self {
            Self::Anonymous => Auth::Anonymous,
            Self::Token(_) | Self::UnclearToken => Auth::Token,
            Self::Certificate(_) => Auth::Certificate,
        }
    }
}

impl Presented {
    /// The users, groups and tokens that a rule may name it by.
    pub(crate) fn names(&self) -> Vec<Who> {
        let tokens = self.identity.token().into_iter().chain(&self.other_tokens);
        let mut names: Vec<_> = tokens.flat_map(|token| token.names()).collect();
        if let Identity::Certificate(certificate) = &self.identity {
            names.extend(names_of(&certificate.info));
        }
        if !names.is_empty() {
            names.push(Who::Group(AUTHENTICATED.into()));
        }
        if let Identity::Anonymous = self.identity {
            names.extend([Who::User("system:anonymous".into()), Who::Group("system:unauthenticated".into())]);
        }
        names
    }
}

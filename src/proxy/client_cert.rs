//! Verifies a client's certificate chain, and makes a user of it, as the apiserver's `x509.Authenticator` does.

use std::fmt::Write;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;

use super::identity::CertificateUser;
use super::timing::NOT_YET_VALID_RETRY;
use crate::config;
use crate::failure::Handshake;
use crate::k8s::identity::User;
use crate::telemetry::{Throttle, handshakes};
use crate::tls::{Rejection, Roots, Subject};
use crate::upstream::{ClientCas, Pool, Trust};

pub(crate) enum ClientCert {
    Absent,
    Valid(Rc<CertificateUser>),
    /// A bearer token counts in its place, as at the apiserver.
    Invalid(Arc<str>),
    /// Valid, so the apiserver would not look at a token; but no header can carry this user.
    Uncarriable(Arc<str>),
}

pub(crate) struct ChainCheck<'a> {
    pub chain: &'a [CertificateDer<'static>],
    pub peer: SocketAddr,
    pub sni: Option<&'a str>,
    pub pool: &'a Pool,
    pub config: &'a config::PoolConfig,
    pub trust: &'a Trust,
}

impl ChainCheck<'_> {
    /// The result, and until when it holds.
    pub(crate) fn verify(&self) -> (ClientCert, Option<SystemTime>) {
        let Some(leaf) = self.chain.first() else { return (ClientCert::Absent, None) };
        let (Some(client_ca), Some(_)) = (&self.config.client_ca, &self.config.front_proxy) else {
            let why = format!(
                "pool {:?} has no front_proxy, so a client certificate cannot pass TLS termination; \
                 fix: give the pool client_ca and front_proxy, or pass this name through",
                self.pool.name
            );
            return (ClientCert::Invalid(self.warned(why)), None);
        };
        let now = SystemTime::now();
        match self.verify_chain(client_ca, now) {
            Ok(until) => (self.user(leaf), Some(until)),
            Err(rejection) => {
                let failure =
                    Handshake::client_certificate(self.peer, self.sni, self.chain, &rejection, &self.pool.name);
                let why = format!("the client certificate {rejection} ({})", failure.cause.as_str());
                handshakes::report(failure);
                let is_early = matches!(rejection, Rejection::NotYetValid { .. });
                (ClientCert::Invalid(why.into()), is_early.then(|| now + NOT_YET_VALID_RETRY))
            }
        }
    }

    /// Against our CAs and, where they differ, against the apiserver's too.
    fn verify_chain(&self, ours: &Roots, now: SystemTime) -> Result<SystemTime, Rejection> {
        let until = ours.verify_client(self.chain, now)?;
        let theirs = match &self.trust.client_cas {
            ClientCas::Some(theirs) if !theirs.covers(ours) => theirs.verify_client(self.chain, now),
            ClientCas::Some(_) | ClientCas::Unread => Ok(until),
            ClientCas::None => Err(Rejection::UnknownAuthority),
        };
        // The apiserver may have been given that CA since we last asked.
        theirs.map(|theirs| theirs.min(until)).inspect_err(|_| self.pool.request_checks())
    }

    fn user(&self, leaf: &CertificateDer<'_>) -> ClientCert {
        let invalid =
            |why: &str| ClientCert::Invalid(self.warned(format!("the client certificate is not valid: {why}")));
        let Some(Subject { common_name, organizations, uids }) = Subject::of(leaf) else {
            return invalid("its subject cannot be read");
        };
        if common_name.is_empty() {
            return invalid("it has no common name, which is the user's name");
        }
        if uids.len() > 1 || uids.iter().any(String::is_empty) {
            return invalid("it has several UIDs, or an empty one");
        }
        if !uids.is_empty() && self.pool.ignores_uid() {
            let why = "the apiserver ignores X-Remote-Uid, so the UID in this client's certificate is lost; \
                fix: start it with --requestheader-uid-headers=X-Remote-Uid";
            static WARNINGS: Throttle = Throttle::new();
            self.warn(&WARNINGS, why);
        }
        let id = digest(&SHA256, leaf).as_ref().iter().fold("X509SHA256=".to_owned(), |mut id, byte| {
            let _ = write!(id, "{byte:02x}");
            id
        });
        match User::new(&common_name, &organizations, uids.first().map(String::as_str), Some(&id)) {
            Ok(user) => ClientCert::Valid(Rc::new(CertificateUser::new(user, &organizations))),
            Err(why) => ClientCert::Uncarriable(self.warned(format!(
                "the client certificate cannot pass TLS termination: {why}; fix: issue it again, or use passthrough"
            ))),
        }
    }

    fn warned(&self, why: String) -> Arc<str> {
        static WARNINGS: Throttle = Throttle::new();
        self.warn(&WARNINGS, &why);
        why.into()
    }

    fn warn(&self, throttle: &Throttle, why: &str) {
        if let Some(count) = throttle.due() {
            tracing::warn!(client = %self.peer, sni = self.sni, count, "{why}");
        }
    }
}

//! Reads an answer for what it gives away: which load balancer made it, and why a request was refused.

use http::{HeaderMap, StatusCode, Version};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Balancer, Cause, Client, Fault};
use crate::failure;

pub struct Answer {
    pub status: StatusCode,
    pub version: Version,
    pub body: Vec<u8>,
}

impl Answer {
    /// The message of a Kubernetes Status, which is how an apiserver refuses.
    pub fn status_message(&self) -> Option<String> {
        let status: Value = serde_json::from_slice(&self.body).ok()?;
        Some(status["message"].as_str().filter(|_| status["kind"] == "Status")?.into())
    }

    /// The Status message, or else the body without its HTML tags.
    fn words(&self) -> String {
        self.status_message().unwrap_or_else(|| {
            let text = String::from_utf8_lossy(&self.body);
            let Some((_, page)) = text.split_once("<body") else { return text.into_owned() };
            page.split('<').filter_map(|part| Some(part.split_once('>')?.1)).collect::<Vec<_>>().join(" ")
        })
    }
}

impl Client {
    /// The JSON of a successful answer.
    pub async fn json<T: DeserializeOwned>(&self, answer: &Answer) -> Result<T, Fault> {
        if !answer.status.is_success() {
            return Err(self.refused(answer).await);
        }
        serde_json::from_slice(&answer.body).map_err(|_| {
            self.fault(Cause::UnexpectedAnswer, format!("the answer is not an apiserver's: {}", answer.words()))
        })
    }

    pub async fn refused(&self, answer: &Answer) -> Fault {
        let words = answer.words();
        let said = format!("{}: {words}", answer.status);
        let by_certificate = self.credentials().await.is_ok_and(|held| held.certificate.is_some() && !held.has_token());
        let says = |text| words.to_lowercase().contains(text);
        let cause = match answer.status.as_u16() {
            403 if by_certificate && says("\"system:anonymous\"") => return self.certificate_lost("sees no user"),
            401 if by_certificate && self.balancer().is_some() => return self.certificate_lost("answers 401"),
            401 if by_certificate => {
                let fix = "renew the certificate; if it works against an apiserver directly, then the load balancer \
                           ends TLS and the certificate was lost there, so pass TLS through";
                return Fault { fix: fix.into(), ..self.fault(Cause::Unauthorized, said) };
            }
            400 if says("https") && (says("http request") || says("plain http")) => {
                Cause::Handshake(failure::Cause::TlsExpected)
            }
            400 if says("no required ssl certificate") => Cause::Handshake(failure::Cause::CertificateRequired),
            401 => Cause::Unauthorized,
            403 => Cause::Forbidden,
            413 => Cause::BodyTooLarge,
            429 => Cause::Throttled,
            431 => Cause::HeaderTooLarge,
            400 if says("too large") => Cause::HeaderTooLarge,
            502..=504 => Cause::NoBackend,
            500 if says("error dialing backend") => Cause::NoBackend,
            _ => Cause::UnexpectedAnswer,
        };
        self.fault(cause, said)
    }

    pub(super) async fn refused_upgrade(&self, answer: &Answer) -> Fault {
        let words = answer.words();
        let says = |text| words.to_lowercase().contains(text);
        let cause = match answer.status.as_u16() {
            _ if says("unable to negotiate protocol") || says("requested protocol") => Cause::NoSharedProtocol,
            400 | 404 | 500 if says("container") || says("pod") && !says("upgrade request") => Cause::NoPod,
            400 | 426 | 500 if says("upgrade") || says("websocket") => Cause::UpgradeLost,
            200..=299 | 426 | 501 => Cause::UpgradeLost,
            // An error page that the load balancer made itself, though it passes other requests.
            400 | 403 if answer.status_message().is_none() => Cause::UpgradeLost,
            _ => return self.refused(answer).await,
        };
        self.fault(cause, format!("the upgrade was answered with {}: {words}", answer.status))
    }

    /// `sign` completes "the apiserver".
    pub fn certificate_lost(&self, sign: &str) -> Fault {
        let message = format!(
            "the client certificate was lost on the way: the apiserver {sign}, so a load balancer probably ends TLS \
             without passing the identity on"
        );
        self.fault(Cause::CertificateLost, message)
    }

    /// nginx signs every answer. HAProxy signs none, but its error pages have a form of their own.
    pub(super) fn recognise(&self, headers: &HeaderMap, body: &[u8]) {
        let server = headers.get(http::header::SERVER).map_or(&[][..], |value| value.as_bytes());
        if server.starts_with(b"nginx") || server.starts_with(b"openresty") {
            self.balancer.get_or_init(|| Balancer::Nginx);
        } else if server.is_empty() && body.starts_with(b"<html><body><h1>") {
            self.balancer.get_or_init(|| Balancer::Haproxy);
        }
    }
}

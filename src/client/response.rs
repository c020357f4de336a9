//! What a response tells: which load balancer made it, and why a request was refused.

use http::{HeaderMap, StatusCode, Version};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::fault::{BalancerKind, Fault, FaultCause};
use super::kube_client::KubeClient;
use crate::failure;

pub(crate) struct FullResponse {
    pub status: StatusCode,
    pub version: Version,
    pub body: Vec<u8>,
}

impl FullResponse {
    /// The message of a Kubernetes Status, which is how an apiserver refuses.
    pub(crate) fn status_message(&self) -> Option<String> {
        let status: Value = serde_json::from_slice(&self.body).ok()?;
        if status["kind"] == "Status" { status["message"].as_str().map(Into::into) } else { None }
    }

    /// The Status message, or else the body without its HTML tags.
    fn reason(&self) -> String {
        self.status_message().unwrap_or_else(|| {
            let text = String::from_utf8_lossy(&self.body);
            let Some((_, page)) = text.split_once("<body") else { return text.into_owned() };
            page.split('<').filter_map(|part| Some(part.split_once('>')?.1)).collect::<Vec<_>>().join(" ")
        })
    }
}

impl KubeClient {
    /// The JSON of a successful response.
    pub(crate) async fn json<T: DeserializeOwned>(&self, response: &FullResponse) -> Result<T, Fault> {
        if !response.status.is_success() {
            return Err(self.refusal_fault(response).await);
        }
        serde_json::from_slice(&response.body).map_err(|_| {
            self.fault(FaultCause::UnexpectedAnswer, format!("the answer is not an apiserver's: {}", response.reason()))
        })
    }

    pub(crate) async fn refusal_fault(&self, response: &FullResponse) -> Fault {
        let reason = response.reason();
        let message = format!("{}: {reason}", response.status);
        let by_certificate = self
            .credentials()
            .await
            .is_ok_and(|credentials| credentials.certificate.is_some() && !credentials.has_token());
        let says = |text| reason.to_lowercase().contains(text);
        let cause = match response.status.as_u16() {
            403 if by_certificate && says("\"system:anonymous\"") => return self.certificate_lost("sees no user"),
            401 if by_certificate && self.balancer().is_some() => return self.certificate_lost("answers 401"),
            401 if by_certificate => {
                let fix = "renew the certificate; if it works against an apiserver directly, then the load balancer \
                           ends TLS and the certificate was lost there, so pass TLS through";
                return Fault { fix: fix.into(), ..self.fault(FaultCause::Unauthorized, message) };
            }
            400 if says("https") && (says("http request") || says("plain http")) => {
                FaultCause::Handshake(failure::Cause::TlsExpected)
            }
            400 if says("no required ssl certificate") => FaultCause::Handshake(failure::Cause::CertificateRequired),
            401 => FaultCause::Unauthorized,
            403 => FaultCause::Forbidden,
            413 => FaultCause::BodyTooLarge,
            429 => FaultCause::Throttled,
            431 => FaultCause::HeaderTooLarge,
            400 if says("too large") => FaultCause::HeaderTooLarge,
            502..=504 => FaultCause::NoBackend,
            500 if says("error dialing backend") => FaultCause::NoBackend,
            _ => FaultCause::UnexpectedAnswer,
        };
        self.fault(cause, message)
    }

    pub(super) async fn upgrade_refusal_fault(&self, response: &FullResponse) -> Fault {
        let reason = response.reason();
        let says = |text| reason.to_lowercase().contains(text);
        let cause = match response.status.as_u16() {
            _ if says("unable to negotiate protocol") || says("requested protocol") => FaultCause::NoSharedProtocol,
            400 | 404 | 500 if says("container") || says("pod") && !says("upgrade request") => FaultCause::NoPod,
            400 | 426 | 500 if says("upgrade") || says("websocket") => FaultCause::UpgradeLost,
            200..=299 | 426 | 501 => FaultCause::UpgradeLost,
            // An error page that the load balancer made itself, though it passes other requests.
            400 | 403 if response.status_message().is_none() => FaultCause::UpgradeLost,
            _ => return self.refusal_fault(response).await,
        };
        self.fault(cause, format!("the upgrade was answered with {}: {reason}", response.status))
    }

    /// `evidence` completes "the apiserver".
    pub(crate) fn certificate_lost(&self, evidence: &str) -> Fault {
        let message = format!(
            "the client certificate was lost on the way: the apiserver {evidence}, so a load balancer probably ends TLS \
             without passing the identity on"
        );
        self.fault(FaultCause::CertificateLost, message)
    }

    /// nginx sets `Server` on every response. HAProxy does not, but its error pages are distinctive.
    pub(super) fn recognise_balancer(&self, headers: &HeaderMap, body: &[u8]) {
        let server = headers.get(http::header::SERVER).map_or(&[][..], |value| value.as_bytes());
        if server.starts_with(b"nginx") || server.starts_with(b"openresty") {
            self.balancer.get_or_init(|| BalancerKind::Nginx);
        } else if server.is_empty() && body.starts_with(b"<html><body><h1>") {
            self.balancer.get_or_init(|| BalancerKind::Haproxy);
        }
    }
}

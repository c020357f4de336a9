//! What can go wrong on the path to a cluster, and the fix, with the settings for nginx and HAProxy.

use std::io;

use serde::{Serialize, Serializer};

use crate::failure;

/// Enough for the apiserver's longest usual message.
const MAX_MESSAGE_CHARS: usize = 700;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Fault {
    pub cause: FaultCause,
    pub message: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BalancerKind {
    Nginx,
    Haproxy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FaultCause {
    NameNotResolved,
    ConnectionRefused,
    Unreachable,
    ProxyRefused,
    LocalLimit,
    Handshake(failure::Cause),
    NotVerified,
    ExpiresSoon,
    NoHttp2,
    MixedVersions,
    Unauthorized,
    Forbidden,
    CertificateLost,
    IdentityChanged,
    NoPod,
    CommandFailed,
    PortClosed,
    Throttled,
    NoBackend,
    BodyTooLarge,
    HeaderTooLarge,
    UpgradeLost,
    NoSharedProtocol,
    UnexpectedAnswer,
    Buffered,
    Closed,
    Aborted,
    Stalled,
    IdleTimeout,
    HalfCloseLost,
    Corrupted,
}

impl Fault {
    pub(crate) fn new(cause: FaultCause, message: impl AsRef<str>, balancer: Option<BalancerKind>) -> Self {
        let advice = cause.advice();
        let fix = match (advice.settings, balancer) {
            (None, _) => advice.fix.into(),
            (Some((nginx, _)), Some(BalancerKind::Nginx)) => format!("{}. In nginx: {nginx}", advice.fix),
            (Some((_, haproxy)), Some(BalancerKind::Haproxy)) => format!("{}. In HAProxy: {haproxy}", advice.fix),
            (Some((nginx, haproxy)), None) => format!("{}. In nginx: {nginx}. In HAProxy: {haproxy}", advice.fix),
        };
        Self { cause, message: printable(message.as_ref()), fix }
    }

    /// Classifies an error on an established connection. `when` completes "the connection ended".
    pub(crate) fn broken(
        error: &(dyn std::error::Error + 'static),
        when: &str,
        balancer: Option<BalancerKind>,
    ) -> Self {
        let mut root = error;
        while let Some(inner) =
            root.downcast_ref::<io::Error>().and_then(|io| Some(io.get_ref()? as _)).or(root.source())
        {
            root = inner;
        }
        match (root.downcast_ref::<rustls::Error>(), root.downcast_ref::<io::Error>().map(io::Error::kind)) {
            (
                Some(
                    rustls::Error::DecryptError | rustls::Error::AlertReceived(rustls::AlertDescription::BadRecordMac),
                ),
                _,
            )
            | (Some(rustls::Error::InvalidMessage(_)), _) => {
                Self::new(FaultCause::Corrupted, format!("a TLS record was changed on the way: {root}"), balancer)
            }
            (Some(_), _) => {
                let cause = failure::cause_of(error).unwrap_or(failure::Cause::Other);
                Self::new(FaultCause::Handshake(cause), format!("TLS failed {when}: {root}"), balancer)
            }
            _ if root.to_string().contains("close_notify") => {
                Self::new(FaultCause::Closed, format!("the connection ended {when}"), balancer)
            }
            _ => Self::new(FaultCause::Closed, format!("the connection ended {when}: {root}"), balancer),
        }
    }

    /// Blames an idle timeout for the end of a stream that had been silent for `quiet`.
    pub(crate) fn blame_idle_timeout(
        self,
        what: &str,
        quiet: std::time::Duration,
        balancer: Option<BalancerKind>,
    ) -> Self {
        let seconds = quiet.as_secs_f64();
        let message = match self.cause {
            FaultCause::Stalled => format!("{what} was dropped without notice within {seconds:.1} s of quiet"),
            FaultCause::Closed | FaultCause::Aborted => format!("{what} was cut after {seconds:.1} s of quiet"),
            _ => return self,
        };
        Self::new(
            FaultCause::IdleTimeout,
            format!("{message}, probably by an idle timeout ({})", self.message),
            balancer,
        )
    }
}

impl std::fmt::Display for BalancerKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Nginx => "nginx",
            Self::Haproxy => "HAProxy",
        })
    }
}

impl Serialize for FaultCause {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

struct Advice {
    code: &'static str,
    fix: &'static str,
    /// What to write in nginx, and in HAProxy.
    settings: Option<(&'static str, &'static str)>,
}

impl FaultCause {
    pub(crate) fn as_str(self) -> &'static str {
        self.advice().code
    }

    fn advice(self) -> Advice {
        let plain = |code, fix| Advice { code, fix, settings: None };
        let with = |code, fix, nginx, haproxy| Advice { code, fix, settings: Some((nginx, haproxy)) };
        match self {
            Self::NameNotResolved => plain("name_not_resolved", "correct the server's name, or add it to DNS"),
            Self::ConnectionRefused => {
                plain("connection_refused", "check the port, and that the load balancer runs and listens there")
            }
            Self::Unreachable => plain("unreachable", "check the address, and the routes and firewalls on the way"),
            Self::ProxyRefused => {
                plain("proxy_refused", "check proxy-url or $HTTPS_PROXY, or add the host to $NO_PROXY")
            }
            Self::LocalLimit => plain("local_limit", "raise `ulimit -n` or the local port range, or use fewer streams"),
            Self::Handshake(cause) => plain(cause.as_str(), handshake_fix(cause)),
            Self::NotVerified => plain("not_verified", "use https, with the cluster's CA as certificate-authority"),
            Self::ExpiresSoon => plain("expires_soon", "renew the certificate"),
            Self::NoHttp2 => with(
                "no_http2",
                "offer HTTP/2, without which each watch takes a connection and a dead one goes unnoticed",
                "`http2 on;`, or `listen ... ssl http2;` before 1.25.1",
                "`alpn h2,http/1.1` on the `bind` line",
            ),
            Self::MixedVersions => plain(
                "mixed_versions",
                "finish the upgrade. Until then a new API can give 404, unless the load balancer minds versions, as a terminating apilb does",
            ),
            Self::Unauthorized => {
                plain("unauthorized", "renew the credentials, and check that the Authorization header is passed on")
            }
            Self::Forbidden => plain("forbidden", "grant the user that permission, or choose another --context"),
            Self::CertificateLost => with(
                "certificate_lost",
                "pass TLS through, end it in a proxy that forwards the identity (apilb with `front_proxy`), or use a token",
                "`proxy_pass` in a `stream {}` block, not in `http {}`",
                "`mode tcp`, with no `ssl` on the `bind` and `server` lines",
            ),
            Self::IdentityChanged => with(
                "identity_changed",
                "pass TLS through, or forward the whole identity; a proxy's own client certificate makes everyone that user",
                "remove `proxy_ssl_certificate`, or use a `stream {}` block",
                "remove `crt` from the `server` lines, or use `mode tcp`",
            ),
            Self::NoPod => plain("no_pod", "name a running pod, and check --namespace and --container"),
            Self::CommandFailed => plain("command_failed", "choose a pod or --container that has `cat`"),
            Self::PortClosed => plain("port_closed", "give the --port and --path of a small page that the pod serves"),
            Self::Throttled => plain("throttled", "send less, or raise the limit that the answer names"),
            Self::NoBackend => {
                plain("no_backend", "check that the load balancer reaches an apiserver, and the apiserver the kubelet")
            }
            Self::BodyTooLarge => with(
                "body_too_large",
                "allow bodies of 3 MiB, as the apiserver does",
                "`client_max_body_size 0;`",
                "remove the `http-request deny` rule on the body's size",
            ),
            Self::HeaderTooLarge => with(
                "header_too_large",
                "allow larger headers, if any user has a token with many groups",
                "`large_client_header_buffers 4 64k;`",
                "`tune.bufsize 65536`",
            ),
            Self::UpgradeLost => with(
                "upgrade_lost",
                "the load balancer must speak HTTP/1.1 to the apiserver and pass on Upgrade and Connection",
                "`proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection Upgrade;`",
                "`alpn http/1.1` on the `server` lines that carry upgrades, or `mode tcp`",
            ),
            Self::NoSharedProtocol => {
                plain("no_shared_protocol", "use the other protocol, and check that the path keeps the offer's headers")
            }
            Self::UnexpectedAnswer => {
                plain("unexpected_answer", "check that the address leads to an apiserver, and read that server's log")
            }
            Self::Buffered => with(
                "buffered",
                "pass responses on as they come",
                "`proxy_buffering off;`",
                "remove `compression` and `http-response wait-for-body`",
            ),
            Self::Closed => with(
                "closed",
                "look for a restart of an apiserver or the load balancer, and for a limit that the load balancer reached",
                "see `limit_conn`, `worker_connections` and `worker_shutdown_timeout`",
                "see `maxconn` and `hard-stop-after`",
            ),
            Self::Aborted => plain("aborted", "look for a restart of the pod, its node or an apiserver at that time"),
            Self::Stalled => plain(
                "stalled",
                "look for an overloaded or frozen hop, or a firewall that drops packets; or raise --timeout",
            ),
            Self::IdleTimeout => with(
                "idle_timeout",
                "raise the idle timeout of each load balancer, firewall and NAT on the path",
                "`proxy_timeout 4h;` in `stream {}`, `proxy_read_timeout 4h;` in `http {}`",
                "`timeout client 4h`, `timeout server 4h` and `timeout tunnel 4h`",
            ),
            Self::HalfCloseLost => plain(
                "half_close_lost",
                "the load balancer must relay an upgraded connection's bytes untouched, to the end",
            ),
            Self::Corrupted => {
                plain("corrupted", "find the hop that changes bytes: repeat with --server set to each hop in turn")
            }
        }
    }
}

/// Fixes in terms of a kubeconfig. Those in `failure` are in terms of apilb's configuration.
fn handshake_fix(cause: failure::Cause) -> &'static str {
    use failure::Cause::*;
    match cause {
        PlainHttp => "that port speaks plain HTTP: check the port, or turn TLS on there",
        TlsExpected => "write https:// in the kubeconfig's server, or in the load balancer's backend if it is there",
        UnknownAuthority => {
            "serve this name a certificate from the kubeconfig's CA, or add its issuer to that CA bundle"
        }
        NameMismatch => {
            "add the name to the certificate (kubeadm: certSANs), or set tls-server-name to one that it has"
        }
        Expired | NotYetValid => "check this machine's clock, then renew the certificate (kubeadm certs renew)",
        WrongUsage => "serve a certificate that allows serverAuth",
        CertificateRequired | PeerRejectedCertificate => "use a client certificate from a CA that the server trusts",
        NoSharedVersion | NoSharedCipher | NoSharedAlpn => {
            "let the server offer TLS 1.2 or 1.3, with AEAD ciphers and HTTP"
        }
        _ => "check that the load balancer has a live backend, and that it expects no PROXY header from clients",
    }
}

/// Makes a peer's text one short line with no control characters and no token.
pub(crate) fn printable(text: &str) -> String {
    let mut words: Vec<_> = text.split_whitespace().take(MAX_MESSAGE_CHARS).collect();
    // Some refusals quote the request's headers.
    for at in (1..words.len()).rev() {
        if words[at - 1].ends_with("Bearer") {
            words[at] = "(hidden)";
        }
    }
    crate::text::printable(&words.join(" "), MAX_MESSAGE_CHARS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_text_stays_one_short_harmless_line() {
        assert_eq!(printable(" a\r\n\"é\"\x1b[2J\u{202e} "), "a \"é\"\\u{1b}[2J\\u{202e}");
        assert_eq!(printable("got {\"Bearer s3cret\"} here"), "got {\"Bearer (hidden) here");
        assert!(printable(&"é".repeat(10_000)).chars().count() < MAX_MESSAGE_CHARS + 10);
    }

    #[test]
    fn a_fix_names_only_the_balancer_that_was_recognised() {
        let fix = |balancer| Fault::new(FaultCause::IdleTimeout, "", balancer).fix;
        assert!(fix(None).contains("proxy_timeout") && fix(None).contains("timeout tunnel"));
        assert!(!fix(Some(BalancerKind::Nginx)).contains("timeout tunnel"));
        assert!(!fix(Some(BalancerKind::Haproxy)).contains("proxy_timeout"));
    }
}

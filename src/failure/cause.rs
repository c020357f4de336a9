//! The stable codes of a failed handshake, and which of rustls's errors gets which.

use std::error::Error;
use std::{fmt, io};

use rustls::{AlertDescription, InvalidMessage, PeerIncompatible};
use serde::{Deserialize, Serialize};

use crate::tls::{RejectedCertificate, Rejection};

/// Which side of apilb a connection was on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Side {
    Client,
    Backend,
}

impl Side {
    pub(crate) const ALL: [Self; 2] = [Self::Client, Self::Backend];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Backend => "backend",
        }
    }
}

/// docs/troubleshooting.md explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    PlainHttp,
    TlsExpected,
    NotTls,
    UnexpectedProxyProtocol,
    ClosedEarly,
    Timeout,
    NoSharedVersion,
    NoSharedCipher,
    NoSharedAlpn,
    PeerRejectedCertificate,
    CertificateRequired,
    UnknownAuthority,
    Expired,
    NotYetValid,
    NameMismatch,
    WrongUsage,
    Other,
}

impl Cause {
    pub(crate) const ALL: [Self; 17] = [
        Self::PlainHttp,
        Self::TlsExpected,
        Self::NotTls,
        Self::UnexpectedProxyProtocol,
        Self::ClosedEarly,
        Self::Timeout,
        Self::NoSharedVersion,
        Self::NoSharedCipher,
        Self::NoSharedAlpn,
        Self::PeerRejectedCertificate,
        Self::CertificateRequired,
        Self::UnknownAuthority,
        Self::Expired,
        Self::NotYetValid,
        Self::NameMismatch,
        Self::WrongUsage,
        Self::Other,
    ];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::PlainHttp => "plain_http",
            Self::TlsExpected => "tls_expected",
            Self::NotTls => "not_tls",
            Self::UnexpectedProxyProtocol => "unexpected_proxy_protocol",
            Self::ClosedEarly => "closed_early",
            Self::Timeout => "timeout",
            Self::NoSharedVersion => "no_shared_version",
            Self::NoSharedCipher => "no_shared_cipher",
            Self::NoSharedAlpn => "no_shared_alpn",
            Self::PeerRejectedCertificate => "peer_rejected_certificate",
            Self::CertificateRequired => "certificate_required",
            Self::UnknownAuthority => "unknown_authority",
            Self::Expired => "expired",
            Self::NotYetValid => "not_yet_valid",
            Self::NameMismatch => "name_mismatch",
            Self::WrongUsage => "wrong_usage",
            Self::Other => "other",
        }
    }

    pub(crate) fn of_rejection(why: &Rejection) -> Self {
        match why {
            Rejection::UnknownAuthority | Rejection::BadSignature | Rejection::Unauthorized { .. } => {
                Self::UnknownAuthority
            }
            Rejection::Expired { .. } => Self::Expired,
            Rejection::NotYetValid { .. } => Self::NotYetValid,
            Rejection::NameMismatch { .. } => Self::NameMismatch,
            Rejection::WrongUsage => Self::WrongUsage,
            _ => Self::Other,
        }
    }

    pub(crate) fn of_alert(alert: AlertDescription) -> Self {
        use AlertDescription::*;
        match alert {
            // OpenSSL sends decrypt_error when it trusts another CA of the same name.
            BadCertificate
            | UnsupportedCertificate
            | CertificateRevoked
            | CertificateExpired
            | CertificateUnknown
            | UnknownCA
            | DecryptError => Self::PeerRejectedCertificate,
            CertificateRequired => Self::CertificateRequired,
            ProtocolVersion => Self::NoSharedVersion,
            HandshakeFailure | InsufficientSecurity => Self::NoSharedCipher,
            NoApplicationProtocol => Self::NoSharedAlpn,
            _ => Self::Other,
        }
    }

    pub(super) fn of_tls(error: &rustls::Error) -> Self {
        use PeerIncompatible::*;
        match error {
            rustls::Error::AlertReceived(alert) => Self::of_alert(*alert),
            rustls::Error::NoApplicationProtocol => Self::NoSharedAlpn,
            rustls::Error::InvalidMessage(
                InvalidMessage::InvalidContentType | InvalidMessage::UnknownProtocolVersion,
            ) => Self::NotTls,
            rustls::Error::PeerIncompatible(
                ServerDoesNotSupportTls12Or13
                | ServerTlsVersionIsDisabledByOurConfig
                | SupportedVersionsExtensionRequired
                | Tls12NotOffered
                | Tls12NotOfferedOrEnabled,
            ) => Self::NoSharedVersion,
            rustls::Error::PeerIncompatible(
                NoCipherSuitesInCommon | NoKxGroupsInCommon | NoSignatureSchemesInCommon | NoEcPointFormatsInCommon,
            ) => Self::NoSharedCipher,
            _ => RejectedCertificate::within(error).map_or(Self::Other, |refused| Self::of_rejection(&refused.why)),
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// The cause of the TLS error inside `error`, if there is one.
pub(crate) fn cause_of(error: &(dyn Error + 'static)) -> Option<Cause> {
    tls_error(error).map(Cause::of_tls).or_else(|| alert_in(error).map(Cause::of_alert))
}

pub(super) fn tls_error<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    error_chain(error).find_map(|inner| inner.downcast_ref())
}

/// h2 keeps only the text of an I/O error, so an alert that came through it is found by that text.
pub(super) fn alert_in(error: &(dyn Error + 'static)) -> Option<AlertDescription> {
    if let Some(error) = tls_error(error) {
        return if let rustls::Error::AlertReceived(alert) = error { Some(*alert) } else { None };
    }
    let text = error_chain(error).last()?.to_string();
    let mut alerts = (0..=u8::MAX).map(AlertDescription::from);
    if !text.contains("alert") {
        return None;
    }
    alerts.find(|&alert| text == rustls::Error::AlertReceived(alert).to_string())
}

/// Like following `source`, which would skip the error that an `io::Error` wraps.
fn error_chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &dyn Error),
        None => error.source(),
    })
}

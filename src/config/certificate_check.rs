//! Finds names whose clients would refuse the certificate that they get.
//!
//! The classic case: a company's wildcard for `api.<cluster>` is also served for `api-int.<cluster>`, whose kubelets
//! trust only the cluster's CA.

use std::net::IpAddr;
use std::time::SystemTime;

use super::table::Table;
use super::{Listener, Mode};
use crate::text::List;
use crate::tls::KeyPair;

/// One of a listener's `certificates`, with its table for errors.
pub(crate) struct CertificateEntry<'a> {
    pub key_pair: KeyPair,
    pub names: Vec<String>,
    pub table: Table<'a>,
}

pub(crate) fn check(listener: &Listener, served: &[CertificateEntry<'_>], routes: &[Table<'_>]) {
    for name in listener.known_names() {
        check_route(listener, &name, routes);
    }
    for certificate in served {
        check_certificate(certificate);
        check_wildcards(listener, certificate, served);
    }
}

fn check_route(listener: &Listener, name: &str, tables: &[Table<'_>]) -> Option<()> {
    let index = listener.route_names.get(name)?;
    let route = listener.routes.get(index).filter(|route| route.mode == Mode::Terminate)?;
    let (key_pair, table) = (listener.certificate_for(name)?, tables.get(index)?);
    let info = &key_pair.info;
    match &route.trusted_by {
        Some(roots) => {
            let why = roots.verify_server(&key_pair.certified.cert, Some(name), SystemTime::now()).err()?;
            table.get("trusted_by")?.error(
                format!("the clients of {name} would refuse the certificate that it gets, {info}, which {why}"),
                format!("list {name} in the names of a valid certificate from that CA, or pass it through"),
            );
        }
        None if !info.is_for(name) => table.get("names")?.warn(
            format!("{name} gets the certificate {info}, which is not valid for it"),
            "add a certificate that has this name, or pass it through",
        ),
        None => {}
    }
    Some(())
}

fn check_certificate(certificate: &CertificateEntry<'_>) {
    let CertificateEntry { key_pair, names, table } = certificate;
    let info = &key_pair.info;
    // A listed address is the local one, which behind NAT is not the one that clients dial.
    for name in names.iter().filter(|name| name.parse::<IpAddr>().is_err() && !info.is_for(name)) {
        table.get("names").unwrap_or(&table.at).warn(
            format!("{info} is not valid for {name} (its names: {})", List(&info.names)),
            "remove the name, or use a certificate that has it",
        );
    }
    let place = table.get("cert").unwrap_or(&table.at);
    if !key_pair.suits_servers() {
        let problem = format!("clients will refuse {info}, which is not for servers");
        place.warn(problem, "use a certificate with the extended key usage serverAuth");
    } else if info.names.is_empty() {
        let problem = format!("kubectl will refuse {info}, which has no subject alternative names");
        place.warn(problem, "issue it again, with the names and addresses that clients dial");
    }
}

/// Warns where this certificate's wildcard covers a name in a certificate of another issuer.
fn check_wildcards(listener: &Listener, certificate: &CertificateEntry<'_>, all: &[CertificateEntry<'_>]) {
    let ours = &certificate.key_pair.info;
    let claimed = if certificate.names.is_empty() { &ours.names } else { &certificate.names };
    let unprotected = |name: &&String| {
        let route = listener.route(Some(name));
        route.mode == Mode::Terminate && route.trusted_by.is_none()
    };
    for (wildcard, parent) in claimed.iter().filter_map(|name| Some((name, name.strip_prefix("*.")?))) {
        for other in all.iter().map(|other| &other.key_pair.info).filter(|other| other.issuer != ours.issuer) {
            let covered =
                other.names.iter().filter(|name| name.split_once('.').is_some_and(|(_, rest)| rest == parent));
            for name in covered.filter(unprotected).filter(|name| !claimed.contains(name) || *name == wildcard) {
                let captured = listener.certificate_for(name) == Some(&certificate.key_pair);
                let (verb, condition) = if captured {
                    ("captures", "although it is in")
                } else {
                    ("can capture", "if it ever drops out of")
                };
                certificate.table.get("cert").unwrap_or(&certificate.table.at).warn(
                    format!(
                        "the wildcard {wildcard} from issuer \"{}\" {verb} {name}, {condition} {other}; \
                         clients that trust only that issuer, such as kubelets, would be locked out",
                        ours.issuer
                    ),
                    format!(
                        "list the exact names that the wildcard should serve, or give {name} a route with trusted_by"
                    ),
                );
            }
        }
    }
}

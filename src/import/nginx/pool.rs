//! Makes a pool of what a `proxy_pass` leads to, with the TLS and identity settings in force there.

use super::role::ListenSide;
use super::syntax::split_port;
use super::{NginxImport, Scope};
use crate::config::{HostPort, Mode, PoolKind, ProxyVersion};
use crate::import::address;
use crate::import::directive::Directive;
use crate::import::kind::KindHints;
use crate::import::notes::{NoteKind, Translated, texts};
use crate::import::plan::{KeyFiles, PlannedBackend, PlannedPool};
use crate::import::source::ImportError;

pub(crate) const BY_VARIABLE: &str = "a variable chooses its backend";
pub(crate) const NO_BACKEND: &str = "it leads to no backend";

pub(crate) struct ProxyPass<'a> {
    pub at: &'a Directive,
    /// An upstream's name, or an address.
    pub target: &'a str,
    pub front: ListenSide,
    pub http: bool,
}

/// Adds the pool to the plan and returns its index, or else the reason why apilb cannot serve it.
pub(crate) fn add(scope: &Scope, to: &ProxyPass, cx: &mut NginxImport) -> Result<Translated<usize>, ImportError> {
    let upstream = upstream(scope, to.target);
    let backends = match upstream {
        Some(upstream) => members(upstream, to, cx)?,
        None if to.target.contains('$') && !is_placeholder(to.target) => return Ok(Err(BY_VARIABLE)),
        None if to.target.starts_with("unix:") => return Ok(Err("its backend is a Unix socket")),
        None if to.target.is_empty() || to.at.name != "proxy_pass" && !exists(scope, to.target) => Vec::new(),
        None => vec![direct(to, cx)?],
    };
    if backends.is_empty() {
        return Ok(Err(NO_BACKEND));
    }
    let mode = if to.front.tls { Mode::Terminate } else { Mode::Passthrough };
    let name = if upstream.is_some() { to.target } else { split_port(to.target).0 };
    let hints = KindHints {
        name,
        listen_port: to.front.port,
        is_alone: cx.one_pool,
        is_checked_as_apiserver: false,
        is_terminated: to.front.tls,
        has_apiserver_port: cx.has_apiserver_port,
    };
    let mut pool = PlannedPool::new(backends, mode, &hints);
    if !to.http {
        pool.send_proxy_protocol = match scope.take("proxy_protocol").map(|version| version.arg(0).to_ascii_lowercase())
        {
            Some(version) if version == "on" => Some(ProxyVersion::V1),
            Some(version) if version == "v2" => Some(ProxyVersion::V2),
            _ => None,
        };
    }
    if pool.send_proxy_protocol.is_some() || to.http && !to.front.tls {
        pool.kind = PoolKind::Tcp;
    }
    if to.front.tls {
        if pool.kind == PoolKind::Tcp {
            return Ok(Err(texts::TERMINATES_OTHER));
        }
        verification(scope, upstream, &mut pool, cx)?;
        identity(scope, &mut pool, cx)?;
        if let Some(crl) = scope.take("ssl_crl") {
            pool.keep_crl(cx.file(crl)?, crl, cx.notes);
        }
    }
    pool.note_gaps(to.at, cx.notes);
    for directive in upstream.iter().flat_map(|upstream| upstream.children()) {
        if matches!(&*directive.name, "hash" | "ip_hash" | "sticky") {
            pool.keep_affinity(directive, cx.notes);
        }
    }
    let port = pool.backends[0].address.port;
    let unnamed = if pool.kind == PoolKind::Apiserver { "api".to_owned() } else { format!("tcp-{port}") };
    Ok(Ok(cx.plan.add_pool(upstream.map_or(&unnamed, |_| to.target), pool)))
}

/// Whether a map's value names an upstream or an address. Anything else makes nginx close the connection.
pub(crate) fn exists(scope: &Scope, target: &str) -> bool {
    upstream(scope, target).is_some() || split_port(target).1.is_some()
}

/// `text` with the variables replaced that a `set` in scope gives a fixed value.
pub(crate) fn substitute(scope: &Scope, text: &str) -> String {
    let mut text = text.to_owned();
    for set in scope.0.iter().rev().flat_map(|block| block.named("set").rev()) {
        let Some(name) = set.arg(0).strip_prefix('$') else { continue };
        if set.arg(1).contains('$') {
            continue;
        }
        let sets_it = |other: &&Directive| other.name == "set" && other.arg(0) == set.arg(0);
        let conditional = scope.0[1].tree().iter().any(|block| block.name == "if" && block.tree().iter().any(sets_it));
        let found = [format!("${{{name}}}"), format!("${name}")].into_iter().find_map(|variable| {
            let (before, after) = text.split_once(&variable)?;
            let longer = !variable.ends_with('}') && after.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
            (!longer && !conditional).then(|| format!("{before}{}{after}", set.take().arg(1)))
        });
        text = found.unwrap_or(text);
    }
    text
}

fn upstream<'a>(scope: &Scope<'a>, name: &str) -> Option<&'a Directive> {
    scope.0[0].named("upstream").find(|upstream| upstream.arg(0).eq_ignore_ascii_case(name))
}

/// `${UPPER_CASE}` is how envsubst's templates are written; nginx's own variables are in lower case.
fn is_placeholder(target: &str) -> bool {
    target.split('$').skip(1).any(|rest| rest.trim_start_matches('{').starts_with(|c: char| c.is_ascii_uppercase()))
}

fn members(upstream: &Directive, to: &ProxyPass, cx: &mut NginxImport) -> Result<Vec<PlannedBackend>, ImportError> {
    let mut backends: Vec<PlannedBackend> = Vec::new();
    for server in upstream.take().named("server") {
        if server.take().arg(0).starts_with("unix:") {
            cx.notes.add(NoteKind::LeftOut, server, "apilb reaches backends over TCP alone");
            continue;
        }
        let (host, port) = split_port(server.arg(0));
        let host = address::host(server, host)?;
        let port = match port {
            Some(port) => address::port(server, port)?,
            None if to.http => 80,
            None => return Err(server.error("a `server` of a stream needs a port")),
        };
        let mut backend = PlannedBackend { address: HostPort { host, port }, weight: 1, backup: false, drain: false };
        for parameter in server.args.iter().skip(1) {
            match parameter.split_once('=').unwrap_or((parameter, "")) {
                ("weight", weight) => backend.weight = server.number::<std::num::NonZeroU32>(weight)?.get(),
                ("backup", _) => backend.backup = true,
                ("down" | "drain", _) => backend.drain = true,
                (name @ ("max_fails" | "fail_timeout" | "slow_start" | "resolve"), _) => cx.notes.not_needed(name),
                (name @ ("max_conns" | "route" | "service" | "sid"), _) => {
                    cx.notes.add(NoteKind::LeftOut, server, format!("apilb has no equal of `{name}`"));
                }
                _ => return Err(server.error(format!("`server` has no parameter `{parameter}`; is a `;` missing?"))),
            }
        }
        backend.join(&mut backends);
    }
    Ok(backends)
}

fn direct(to: &ProxyPass, cx: &mut NginxImport) -> Result<PlannedBackend, ImportError> {
    let (host, port) = split_port(to.target);
    let address = address::host(to.at, host)?;
    let port = match port {
        Some(port) => address::port(to.at, port)?,
        None if !to.http => {
            return Err(to.at.error(format!("no upstream is called `{host}`; import the file that includes both")));
        }
        None => {
            if !host.contains(['.', ':']) {
                cx.notes.add(
                    NoteKind::Changed,
                    to.at,
                    format!("no upstream here is called `{host}`, so it is a host name"),
                );
            }
            if to.front.tls { 443 } else { 80 }
        }
    };
    Ok(PlannedBackend { address: HostPort { host: address, port }, weight: 1, backup: false, drain: false })
}

fn verification(
    scope: &Scope,
    upstream: Option<&Directive>,
    pool: &mut PlannedPool,
    cx: &mut NginxImport,
) -> Result<(), ImportError> {
    let verified = scope.is_on("proxy_ssl_verify");
    let sends_name = scope.is_on("proxy_ssl_server_name");
    if let Some(ca) = scope.take("proxy_ssl_trusted_certificate") {
        pool.ca = Some(cx.file(ca)?);
        if !verified {
            let text = "without `proxy_ssl_verify on` the backends were never verified; now they are, with this CA \
                        (`apilb check --live` tries it)";
            cx.notes.add(NoteKind::Improved, ca, text);
        }
    }
    pool.server_name = match scope.take("proxy_ssl_name") {
        Some(name) => {
            let fixed =
                address::server_name(name.value()?).or_else(|| Some(address::network(name.arg(0))?.addr().to_string()));
            if fixed.is_none() {
                cx.notes.add(
                    NoteKind::LeftOut,
                    name,
                    "apilb checks each backend's own host, or one fixed `server_name`",
                );
            }
            fixed
        }
        // nginx's default is the host of `proxy_pass`, which here is the upstream's name.
        None if verified || sends_name => upstream.and_then(|upstream| address::server_name(upstream.arg(0))),
        None => None,
    };
    Ok(())
}

/// A client certificate towards the apiserver is a front proxy's only where the file also passes on the client's name.
fn identity(scope: &Scope, pool: &mut PlannedPool, cx: &mut NginxImport) -> Result<(), ImportError> {
    let authorities =
        ["ssl_client_certificate", "ssl_trusted_certificate"].map(|name| scope.all(name).first().copied());
    let asks_for_certificate = scope.all("ssl_verify_client").iter().any(|verify| verify.arg(0) != "off");
    match authorities {
        [Some(unused), _] if !asks_for_certificate => {
            cx.notes.add(
                NoteKind::LeftOut,
                unused,
                "without `ssl_verify_client`, no client was asked for a certificate",
            );
        }
        [Some(ca), _] | [None, Some(ca)] if asks_for_certificate => pool.client_ca = Some(cx.file(ca.take())?),
        _ => {}
    }
    let (Some(cert), Some(key)) = (scope.take("proxy_ssl_certificate"), scope.take("proxy_ssl_certificate_key")) else {
        return Ok(());
    };
    let from_certificate = |header: &&Directive| {
        let mapped = |map: &Directive| map.arg(1) == header.arg(1) && map.arg(0).contains("$ssl_client_s_dn");
        header.arg(0).to_ascii_lowercase().starts_with("x-remote-")
            && (header.arg(1).contains("$ssl_client_") || scope.0[0].named("map").any(mapped))
    };
    let headers: Vec<_> = scope.all("proxy_set_header").into_iter().filter(from_certificate).collect();
    if pool.client_ca.is_some() && headers.iter().any(|header| header.arg(0).eq_ignore_ascii_case("x-remote-user")) {
        pool.front_proxy = Some(KeyFiles { cert: cx.file(cert)?, key: cx.file(key)? });
        let called = |name: &'static str| headers.iter().filter(move |header| header.arg(0).eq_ignore_ascii_case(name));
        for user in called("x-remote-user").filter(|user| !is_attribute(scope, user.arg(1), "CN")) {
            cx.notes.add(NoteKind::Restriction, user, texts::OTHER_USER);
        }
        for group in called("x-remote-group") {
            if is_attribute(scope, group.arg(1), "O") {
                cx.notes.add(NoteKind::Changed, group, texts::EVERY_GROUP);
            } else {
                cx.notes.add(NoteKind::Restriction, group, texts::OTHER_GROUPS);
            }
        }
        if called("x-remote-group").next().is_none() {
            cx.notes.add(NoteKind::Restriction, cert, texts::OTHER_GROUPS);
        }
        headers.into_iter().for_each(Directive::take_tree);
    } else {
        cx.notes.add(NoteKind::Changed, cert, texts::SHARED_CERTIFICATE);
    }
    Ok(())
}

/// Whether `variable` comes from a map that does nothing but cut `attribute` out of the client's subject.
fn is_attribute(scope: &Scope, variable: &str, attribute: &str) -> bool {
    let cuts = |entry: &Directive| {
        let name = entry.arg(0).strip_prefix('$').unwrap_or_default();
        let Some((start, capture)) = entry.name.split_once(&format!("{attribute}=")) else { return false };
        let Some(group) = capture.strip_suffix("[^,]+)").or(capture.strip_suffix("[^,]*)")) else { return false };
        match (start, group, name) {
            ("~" | "~(?:^|,)", "(", "1") | ("~(^|,)", "(", "2") => true,
            ("~" | "~(?:^|,)" | "~(^|,)", ..) => group == format!("(?<{name}>") || group == format!("(?P<{name}>"),
            _ => false,
        }
    };
    let is_set = scope.0[1].tree().iter().any(|set| set.name == "set" && set.arg(0) == variable);
    let map = scope.0[0].named("map").rfind(|map| map.arg(1) == variable);
    map.filter(|map| map.arg(0) == "$ssl_client_s_dn" && !is_set).is_some_and(|map| {
        let entries: Vec<_> = map.children().iter().filter(|entry| entry.words() != ["default", ""]).collect();
        matches!(entries[..], [only] if cuts(only))
    })
}

//! One `server` block: where it listens, its names and its certificate. `stream` and `web` say what it does.

use std::net::SocketAddr;

use super::names::{ServerNames, unroutable};
use super::role::{ListenSide, ProxySettings, ServerRole};
use super::syntax::split_port;
use super::{NginxImport, Scope, catalog, stream, web};
use crate::import::address;
use crate::import::directive::Directive;
use crate::import::notes::NoteKind;
use crate::import::plan::KeyFiles;
use crate::import::source::ImportError;

pub(crate) struct ServerBlock<'a> {
    pub at: &'a Directive,
    pub stream: bool,
    pub listens: Vec<Listen<'a>>,
    pub names: ServerNames<'a>,
    /// It learns the name in the ClientHello: it ends TLS, or has `ssl_preread on`.
    pub sees_sni: bool,
    pub role: ServerRole<'a>,
    /// Something in it keeps clients out.
    pub restricts_access: bool,
}

pub(crate) struct Listen<'a> {
    pub at: &'a Directive,
    pub addresses: Vec<SocketAddr>,
    pub default: bool,
    pub proxy_protocol: bool,
    tls: bool,
}

impl<'a> ServerBlock<'a> {
    pub(crate) fn read(scope: Scope<'a>, cx: &mut NginxImport) -> Result<Self, ImportError> {
        let at = scope.innermost().take();
        if at.block.is_none() {
            return Err(at.error("`server` with an address belongs in an `upstream` block; is this an nginx file?"));
        }
        let has = |name| at.named(name).next().is_some();
        let stream = scope.0[0].name == "stream" || scope.0[0].name != "http" && has("proxy_pass") && !has("location");
        let mut listens = Vec::new();
        for directive in at.named("listen") {
            listens.extend(listen(directive, cx)?);
        }
        if !has("listen") && !stream {
            let addresses = address::sockets(at, "*", "80", false, cx.machine)?;
            listens.push(Listen { at, addresses, default: false, proxy_protocol: false, tls: false });
        }
        // `ssl` belongs to an address, so one server can say it for all that share the address.
        let shares_tls = |listen: &Listen| {
            let siblings = scope.0[0].named("server").flat_map(|server| server.named("listen"));
            siblings.filter(|other| other.arg(0) == listen.at.arg(0)).any(|other| other.words().contains(&"ssl"))
        };
        let ssl_on = scope.is_on("ssl");
        listens.iter_mut().for_each(|listen| listen.tls |= ssl_on || shares_tls(listen));
        let tls = listens.iter().any(|listen| listen.tls);

        let certificate = if tls { certificate(&scope, cx)? } else { None };
        let mut role = match listens.iter().find(|listen| listen.tls == tls) {
            None => ServerRole::Unsupported("it listens on no TCP port"),
            Some(_) if tls && scope.is_on("ssl_reject_handshake") => {
                ServerRole::Unsupported("it refuses every handshake")
            }
            Some(_) if tls && certificate.is_none() => {
                ServerRole::Unsupported("it names no file for its certificate and key")
            }
            Some(listen) => {
                let front = ListenSide { tls, port: listen.addresses[0].port() };
                if stream { stream::role(&scope, front, cx)? } else { web::role(&scope, front, cx)? }
            }
        };
        let restricts_access = at.tree().into_iter().any(catalog::restricts);
        let names = ServerNames::read(at);
        let sees_sni = tls || stream && scope.all("ssl_preread").iter().any(|flag| flag.arg(0) == "on");
        match &mut role {
            ServerRole::Unsupported(why) => cx.notes.leave_out(at, why),
            ServerRole::Status(_) => {}
            ServerRole::Proxy(proxy) => {
                for plain in listens.extract_if(.., |listen| listen.tls != tls) {
                    cx.notes.add(NoteKind::LeftOut, plain.at, "apilb does not take plain HTTP for an apiserver");
                }
                for (line, pattern) in &names.unroutable {
                    cx.notes.add(NoteKind::LeftOut, line, unroutable(pattern));
                }
                proxy.certificate = certificate;
                proxy.tls13_only = tls && is_tls13_only(&scope, cx);
                trusted_peers(&scope, stream, proxy, cx);
            }
        }
        Ok(Self { at, stream, listens, names, sees_sni, role, restricts_access })
    }

    pub(crate) fn proxy(&self) -> Option<&ProxySettings<'a>> {
        if let ServerRole::Proxy(proxy) = &self.role { Some(proxy) } else { None }
    }
}

fn listen<'a>(at: &'a Directive, cx: &mut NginxImport) -> Result<Option<Listen<'a>>, ImportError> {
    let mut listen = Listen { at: at.take(), addresses: Vec::new(), default: false, proxy_protocol: false, tls: false };
    let mut dual = false;
    if at.arg(0).starts_with("unix:") || at.args.iter().any(|arg| arg == "udp" || arg == "quic") {
        cx.notes.add(NoteKind::LeftOut, at, "apilb listens on TCP alone, not on UDP or Unix sockets");
        return Ok(None);
    }
    for parameter in at.args.iter().skip(1) {
        match parameter.split_once('=').unwrap_or((parameter, "")) {
            ("ssl", _) => listen.tls = true,
            ("default_server" | "default", _) => listen.default = true,
            ("proxy_protocol", _) => listen.proxy_protocol = true,
            ("ipv6only", value) => dual = value == "off",
            ("http2" | "spdy" | "reuseport" | "backlog" | "deferred" | "bind" | "so_keepalive", _) => {}
            ("rcvbuf" | "sndbuf" | "fastopen" | "accept_filter" | "setfib" | "multipath", _) => {}
            _ => return Err(at.error(format!("`listen` has no parameter `{parameter}`; is a `;` missing?"))),
        }
    }
    let (host, ports) = match split_port(at.arg(0)) {
        (host, Some(ports)) => (host, ports),
        (ports, None) if ports.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') => ("*", ports),
        (host, None) => (host, "80"),
    };
    listen.addresses = address::sockets(at, host, ports, dual, cx.machine)?;
    Ok(Some(listen))
}

fn certificate(scope: &Scope, cx: &mut NginxImport) -> Result<Option<KeyFiles>, ImportError> {
    let (Some(cert), Some(key)) = (scope.take("ssl_certificate"), scope.take("ssl_certificate_key")) else {
        return Ok(None);
    };
    let is_file =
        |name: &str| !name.contains('$') && !["data:", "engine:", "store:"].iter().any(|s| name.starts_with(s));
    if !is_file(cert.value()?) || !is_file(key.value()?) {
        return Ok(None);
    }
    Ok(Some(KeyFiles { cert: cx.file(cert)?, key: cx.file(key)? }))
}

fn is_tls13_only(scope: &Scope, cx: &mut NginxImport) -> bool {
    let Some(list) = scope.take("ssl_protocols") else { return false };
    if list.args.iter().any(|version| !matches!(version.as_str(), "TLSv1.2" | "TLSv1.3")) {
        cx.notes.add(NoteKind::Changed, list, "apilb speaks TLS 1.2 and 1.3 alone, as an apiserver does");
    }
    list.args == ["TLSv1.3"]
}

fn trusted_peers(scope: &Scope, stream: bool, proxy: &mut ProxySettings, cx: &mut NginxImport) {
    let mut networks = Vec::new();
    for directive in scope.all("set_real_ip_from") {
        match address::network(directive.take().arg(0)) {
            Some(network) => networks.push(network),
            None if directive.arg(0) == "unix:" => {}
            None => {
                cx.notes.add(NoteKind::LeftOut, directive, "apilb trusts peers by address; write one");
                proxy.access.give_up("a host name in `set_real_ip_from` decided which address it judged", cx.notes);
            }
        }
    }
    let header = scope.take("real_ip_header");
    let by_http_header = !stream && header.is_none_or(|header| header.arg(0) != "proxy_protocol");
    proxy.address_from_http_header = by_http_header && !networks.is_empty();
    if proxy.certificate.is_some() && by_http_header {
        let is_forwarded_for = header.is_some_and(|header| header.arg(0).eq_ignore_ascii_case("x-forwarded-for"));
        if let Some(line) = scope.all("set_real_ip_from").first().filter(|_| !is_forwarded_for) {
            let text =
                "apilb passes on these peers' X-Forwarded-For, and takes a client's address from no other header";
            cx.notes.add(NoteKind::Changed, header.unwrap_or(line), text);
        }
        proxy.forwarded_for_from.clone_from(&networks);
    }
    proxy.proxy_protocol_from = networks;
}

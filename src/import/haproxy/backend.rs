//! Makes a pool of a `backend` or `listen` section: its servers, their TLS, and their health check.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use super::bind::key_files;
use super::check::CheckLines;
use super::options::{Keywords, split_address};
use super::{HaproxyImport, ProxySection, identity, time};
use crate::config::{HostPort, Mode, PoolKind, ProxyVersion, Scheme};
use crate::import::address;
use crate::import::directive::Directive;
use crate::import::kind::KindHints;
use crate::import::notes::{NoteKind, Notes, Translated, listed, texts};
use crate::import::plan::{PlannedBackend, PlannedPool};
use crate::import::source::ImportError;

/// Keywords that can differ between a pool's servers.
const PER_SERVER_KEYWORDS: &str = "weight backup no-backup disabled enabled check no-check";
/// Keywords that apilb has once for a pool.
const PER_POOL_KEYWORDS: &str = "ssl no-ssl check-ssl no-check-ssl verify verifyhost ca-file crt sni check-sni port addr inter send-proxy* no-send-proxy* check-send-proxy";
const SYSTEM_BUNDLES: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];

/// The side that faces clients.
pub(crate) struct FrontendSide<'a> {
    pub proxy: &'a ProxySection<'a>,
    pub tls: bool,
    pub addresses: &'a [SocketAddr],
    pub client_ca: Option<PathBuf>,
    pub crl: Option<(PathBuf, &'a Directive)>,
}

/// A `server` line, with what `default-server` lines above it gave it.
struct ServerLine<'a> {
    line: &'a Directive,
    address: &'a str,
    options: Keywords<'a>,
}

/// Adds the pool to the plan and returns its index, or else the reason why apilb cannot serve it.
/// `equivalents` are other backends with the same servers, which become the same pool.
pub(crate) fn add(
    proxy: &ProxySection,
    equivalents: &[&ProxySection],
    front: &FrontendSide,
    cx: &mut HaproxyImport,
) -> Result<Translated<usize>, ImportError> {
    if proxy.is_disabled() {
        return Ok(Err("its backend is disabled"));
    }
    let servers = servers(proxy)?;
    let (mut backends, mut checked) = (Vec::new(), Vec::new());
    for server in &servers {
        match backend(server, front)? {
            Ok(backend) => {
                if server.options.is_on("check") {
                    checked.push((&server.options, backend.address.port));
                }
                backend.join(&mut backends);
            }
            Err(why) => cx.notes.add(NoteKind::LeftOut, server.line, why),
        }
    }
    let (Some(first), false) = (servers.first(), backends.is_empty()) else { return Ok(Err("it leads to no server")) };
    if first.options.is_on("ssl") != front.tls {
        return Ok(Err(texts::NOT_TLS_ON_BOTH_SIDES));
    }
    let check = CheckLines::read(proxy, &checked)?;
    let alone = cx.proxies.iter().filter(|proxy| proxy.section.children().iter().any(is_server)).nth(1).is_none();
    let path = check.path.as_deref();
    // An apiserver's own port does not answer a check in plain HTTP.
    let speaks_plain_http = path.is_some() && check.tls.is_none() && check.port.is_none() && !front.tls;
    let hints = KindHints {
        name: proxy.name(),
        listen_port: front.addresses[0].port(),
        is_alone: alone && !speaks_plain_http,
        is_checked_as_apiserver: check.tls.is_some() && matches!(path, Some("/readyz" | "/livez")),
        is_terminated: front.tls,
        has_apiserver_port: cx.has_apiserver_port,
    };
    let mut pool = PlannedPool::new(backends, if front.tls { Mode::Terminate } else { Mode::Passthrough }, &hints);
    pool.send_proxy_protocol = match first.options.last_of("send-proxy* no-send-proxy*").map(|keyword| keyword.name) {
        Some("send-proxy") => Some(ProxyVersion::V1),
        name => name.filter(|name| !name.starts_with("no-")).map(|_| ProxyVersion::V2),
    };
    let plain_http = (front.proxy.is_http() | proxy.is_http()) && !front.tls;
    if plain_http || pool.send_proxy_protocol.is_some() {
        pool.kind = PoolKind::Tcp;
    }
    if front.tls && pool.kind == PoolKind::Tcp {
        return Ok(Err(texts::TERMINATES_OTHER));
    }
    if plain_http {
        cx.notes.add(NoteKind::Changed, proxy.section, "plain HTTP is relayed as TCP, and gains no forwarding headers");
    }

    pool.health = check.health(&pool, cx.notes);
    note_selection(proxy, &servers, &pool, cx.notes);
    let probes_tls = pool.health.scheme.map_or(pool.kind == PoolKind::Apiserver, |scheme| scheme == Scheme::Https);
    let keeps_tls_check = probes_tls && check.tls.is_some();
    if front.tls || keeps_tls_check {
        verification(first, &mut pool, cx);
    }
    if !front.tls && keeps_tls_check {
        pool.health.identity = first.options.value("crt").map(|name| key_files(cx.file("crt-base", name)));
    }
    for each in [proxy].iter().chain(equivalents) {
        rest_of(each, front, &mut pool, cx)?;
    }
    if let Some((file, line)) = &front.crl {
        pool.keep_crl(file.clone(), line, cx.notes);
    }
    pool.note_gaps(first.line, cx.notes);
    Ok(Ok(cx.plan.add_pool(if equivalents.is_empty() { proxy } else { front.proxy }.name(), pool)))
}

pub(crate) fn is_server(line: &Directive) -> bool {
    matches!(&*line.name, "server" | "server-template")
}

pub(crate) fn same_servers(a: &ProxySection, b: &ProxySection) -> bool {
    let addresses = |proxy: &ProxySection| {
        let lines = proxy.section.children().iter().filter(|line| is_server(line));
        lines.map(|line| line.arg(address_index(line)).to_owned()).collect::<BTreeSet<_>>()
    };
    addresses(a) == addresses(b)
}

/// The addresses of the servers that are disabled or have no weight.
pub(crate) fn idle(proxy: &ProxySection, front: &FrontendSide) -> Result<BTreeSet<String>, ImportError> {
    let mut idle = BTreeSet::new();
    for server in servers(proxy)? {
        if backend(&server, front)?.is_ok_and(|backend| backend.drain) {
            idle.insert(server.address.to_owned());
        }
    }
    Ok(idle)
}

fn address_index(line: &Directive) -> usize {
    if line.name == "server" { 1 } else { 2 }
}

fn servers<'a>(proxy: &ProxySection<'a>) -> Result<Vec<ServerLine<'a>>, ImportError> {
    let mut defaults = Keywords::default();
    let mut servers = Vec::new();
    for line in proxy.lines.0.iter().copied() {
        if line.name == "default-server" {
            defaults.read(line, 0)?;
        } else if is_server(line) {
            let at = address_index(line);
            let address = line.args.get(at).ok_or_else(|| line.error("a `server` needs a name and an address"))?;
            let mut options = defaults.clone();
            options.read(line, at + 1)?;
            servers.push(ServerLine { line, address, options });
        }
    }
    Ok(servers)
}

fn backend(
    ServerLine { line, address, options }: &ServerLine,
    front: &FrontendSide,
) -> Result<Translated<PlannedBackend>, ImportError> {
    let (host, port) = match split_address(address) {
        None => return Ok(Err("apilb reaches backends over TCP alone")),
        Some(("" | "*" | "0.0.0.0", _)) => return Ok(Err("apilb needs each backend's address")),
        Some((host, _)) if host.starts_with('_') => return Ok(Err("apilb does not look up SRV records")),
        Some((host, port)) => (address::host(line, host)?, port),
    };
    // Without a port of its own, a server is reached on the one that the client came to.
    let own = front.addresses[0].port();
    let port = match port {
        Some(port) if !port.starts_with(['+', '-']) => address::port(line, port)?,
        _ if front.addresses.iter().any(|other| other.port() != own) => return Ok(Err("apilb needs a fixed port")),
        offset => {
            let offset: i32 = line.number(offset.unwrap_or("0"))?;
            address::port(line, &offset.saturating_add(own.into()).to_string())?
        }
    };
    let weight = options.last_of("weight").map_or(Ok(1), |weight| weight.line.number::<u32>(weight.value))?;
    let disabled = options.last_of("disabled enabled").is_some_and(|keyword| keyword.name == "disabled");
    let (backup, drain) = (options.is_on("backup"), disabled || weight == 0);
    Ok(Ok(PlannedBackend { address: HostPort { host, port }, weight: weight.max(1), backup, drain }))
}

/// Notes each way in which HAProxy chose among the servers otherwise than apilb will.
fn note_selection(proxy: &ProxySection, servers: &[ServerLine], pool: &PlannedPool, notes: &mut Notes) {
    let backups = pool.backends.iter().filter(|backend| backend.backup && !backend.drain).count();
    let last_backup = servers.iter().rfind(|server| server.options.is_on("backup"));
    let option = proxy.lines.0.iter().rfind(|line| line.words().ends_with(&["option", "allbackups"]));
    if let Some(server) = last_backup
        && backups > 1
        && option.is_none_or(|line| line.name != "option")
    {
        let text = "without `option allbackups` HAProxy used only the first healthy backup; apilb uses them all";
        notes.add(NoteKind::Changed, server.line, text);
    }
    let is_watched = |server: &ServerLine| server.options.is_on("check") || server.options.value("track").is_some();
    for server in servers {
        if !is_watched(server) && (backups > 0 || pool.kind == PoolKind::Tcp && pool.health.scheme.is_some()) {
            let text = "without `check` it never counted as down; apilb probes every backend";
            notes.add(NoteKind::Changed, server.line, text);
        }
        if server.line.name == "server-template" {
            notes.add(NoteKind::Changed, server.line, "each address of the name becomes a backend, however many");
        }
    }
}

fn verification(ServerLine { line, options, .. }: &ServerLine, pool: &mut PlannedPool, cx: &mut HaproxyImport) {
    let by_default = cx.global.take(&["ssl-server-verify"]).map_or("required", |verify| verify.arg(0));
    pool.ca = options.value("ca-file").map(|name| match name {
        "@system-ca" => {
            SYSTEM_BUNDLES.into_iter().find(|file| Path::new(file).exists()).unwrap_or(SYSTEM_BUNDLES[0]).into()
        }
        _ => cx.file("ca-base", name),
    });
    let sni = options.value("sni").and_then(|sni| sni.strip_prefix("str(")?.strip_suffix(')'));
    pool.server_name =
        sni.or(options.value("verifyhost")).or(options.value("check-sni")).and_then(address::server_name);
    if options.value("sni").is_some() && sni.is_none() {
        cx.notes.add(NoteKind::LeftOut, line, "`sni`: apilb sends each backend's own host, or one fixed `server_name`");
    }
    if pool.ca.is_some() && options.value("verify").unwrap_or(by_default) == "none" {
        let text = "with `verify none` the backends were never verified; now they are, with `ca-file` \
                    (`apilb check --live` tries it)";
        cx.notes.add(NoteKind::Improved, line, text);
    } else if pool.ca.is_some() && pool.server_name.is_none() {
        let text = "apilb also checks that a backend's certificate names its host; if it does not, set `server_name`";
        cx.notes.add(NoteKind::Changed, line, text);
    }
}

/// Translates the section's other lines that affect the pool.
fn rest_of(
    proxy: &ProxySection,
    front: &FrontendSide,
    pool: &mut PlannedPool,
    cx: &mut HaproxyImport,
) -> Result<(), ImportError> {
    let servers = servers(proxy)?;
    let shared = |server: &ServerLine| {
        let keywords = server.options.all().filter(|keyword| listed(PER_POOL_KEYWORDS, keyword.name));
        keywords.map(|keyword| format!("{} {}", keyword.name, keyword.value)).collect::<BTreeSet<_>>()
    };
    for server in &servers {
        server.options.sweep(&format!("{PER_SERVER_KEYWORDS} {PER_POOL_KEYWORDS}"), cx.notes);
        if shared(server) != shared(&servers[0]) {
            cx.notes.add(NoteKind::Changed, server.line, "a pool has one way to connect and probe: its first server's");
        }
    }
    if let Some(timeout) = proxy.lines.take(&["timeout", "connect"]) {
        cx.plan.add_connect_timeout(time(timeout, timeout.arg(1))?, timeout, cx.notes);
    }
    match proxy.lines.take(&["balance"]).map(|line| (line, line.arg(0))) {
        Some((line, "source")) => pool.keep_affinity(line, cx.notes),
        Some((_, "roundrobin" | "static-rr" | "leastconn" | "random")) => cx.notes.not_needed("balance"),
        Some((line, _)) => {
            cx.notes.add(NoteKind::LeftOut, line, "apilb spreads work over all ready backends, by weight")
        }
        None => {}
    }
    proxy.lines.take(&["option", "httpchk"]);
    proxy.section.take();
    if !front.tls {
        return Ok(());
    }
    pool.client_ca.clone_from(&front.client_ca);
    let Some(certificate) = servers.first().and_then(|server| server.options.last_of("crt")) else {
        return Ok(());
    };
    // A client certificate towards the apiserver is a front proxy's only where the client's name is passed on too.
    if pool.client_ca.is_some() && (identity::names_user(front.proxy) || identity::names_user(proxy)) {
        pool.front_proxy = Some(key_files(cx.file("crt-base", certificate.value)));
        identity::take_rules([front.proxy, proxy], certificate.line, cx.notes);
    } else {
        cx.notes.add(NoteKind::Changed, certificate.line, format!("`crt`: {}", texts::SHARED_CERTIFICATE));
    }
    Ok(())
}

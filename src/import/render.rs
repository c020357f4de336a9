//! Prints a plan as the file a person would have written: commented, and with the defaults left out.

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use super::address_set::{AccessLists, AddressSet};
use super::notes::{NoteKind, Notes};
use super::plan::{ConfigPlan, KeyFiles, PlannedBackend, PlannedListener, PlannedPool, PlannedRoute, free_name};
use super::source::printable;
use super::status_port::PlannedPort;
use crate::config::{AccessLog, DEFAULT_SOCKET, Mode, PoolKind, ProxyVersion, Scheme, Timeouts};

/// A list wider than this is written an item a line.
const MAX_LIST_WIDTH: usize = 90;
/// Where kubeadm keeps its certificates; used in the lines that a comment suggests.
const PKI: &str = "/etc/kubernetes/pki";

pub(crate) fn config(plan: &ConfigPlan, source: &Path, notes: &Notes) -> String {
    let mut out = Toml::default();
    out.comment(format!("Imported from {}.", source.display()));
    if notes.of(NoteKind::Restriction).next().is_some() {
        out.comment("");
        out.comment("These restrictions of the old file are NOT in force here:");
        for note in notes.of(NoteKind::Restriction) {
            out.comment(format!("  {}: {}", note.place, note.quote));
        }
    }
    process(&mut out, plan);
    for (name, settings) in &plan.pools {
        pool(&mut out, name, settings);
    }
    let mut names = Vec::new();
    for settings in &plan.listeners {
        let name = free_name(&plan.pools[settings.pool].0, |name| names.iter().any(|taken| taken == name));
        listener(&mut out, &name, settings, plan);
        names.push(name);
    }
    out.0
}

fn process(out: &mut Toml, plan: &ConfigPlan) {
    out.line("");
    out.comment("For `apilb status`, `reload` and the like. Without root or the systemd unit, choose another path.");
    out.key("control_socket", string(DEFAULT_SOCKET));
    if let Some(workers) = plan.workers {
        out.key("workers", workers);
    }
    let admin = "Answers /healthz, /livez and /readyz, and serves the status page and /metrics.";
    status_port(out, "[admin]", admin, &plan.status.admin_addresses(), &plan.status.admin);
    let health = "Answers /healthz, /livez and /readyz, and shows nothing else.";
    status_port(out, "[health_port]", health, &plan.status.health.addresses, &plan.status.health);
    let access_log = match &plan.access_log {
        None | Some(AccessLog::Off) => None,
        Some(AccessLog::Stderr) => Some("true".to_owned()),
        Some(AccessLog::File(path)) => Some(string(path.display())),
    };
    if let Some(access) = access_log {
        out.table("[log]");
        out.key("access", access);
    }
    if let Some(timeout) = plan.connect_timeout.filter(|timeout| *timeout != Timeouts::default().connect) {
        out.table("[timeouts]");
        out.key("connect", duration(timeout));
    }
}

fn status_port(out: &mut Toml, header: &str, comment: &str, addresses: &[SocketAddr], port: &PlannedPort) {
    if addresses.is_empty() {
        return;
    }
    out.table(header);
    out.comment(comment);
    out.key("address", one_or_list(addresses));
    port.clients.iter().for_each(|clients| access(out, &clients.lists()));
    if !port.live_paths.is_empty() {
        out.key("live_paths", strings(&port.live_paths));
    }
}

fn pool(out: &mut Toml, name: &str, pool: &PlannedPool) {
    out.table(format!("[pools.{name}]"));
    if pool.kind == PoolKind::Tcp {
        out.key("kind", "\"tcp\" # taken to be no apiserver");
    }
    let weighted = pool.backends.iter().any(|backend| backend.weight != pool.backends[0].weight);
    out.key("backends", list(pool.backends.iter().map(|each| backend(each, weighted)).collect()));
    if pool.by_connection {
        out.key("balance", string("connection"));
    }
    if let Some(version) = pool.send_proxy_protocol {
        out.key("send_proxy_protocol", string(if version == ProxyVersion::V1 { "v1" } else { "v2" }));
    }
    health(out, pool);
    trust(out, pool);
    if pool.mode == Mode::Terminate && pool.merits_front_proxy() {
        identity(out, pool);
    }
}

fn backend(backend: &PlannedBackend, weighted: bool) -> String {
    let mut fields = vec![("address", string(&backend.address))];
    fields.extend((weighted && backend.weight != 1).then(|| ("weight", backend.weight.to_string())));
    fields.extend(backend.backup.then(|| ("backup", "true".to_owned())));
    fields.extend(backend.drain.then(|| ("drain", "true".to_owned())));
    if fields.len() == 1 { string(&backend.address) } else { inline(&fields) }
}

fn health(out: &mut Toml, pool: &PlannedPool) {
    let health = &pool.health;
    let scheme = health.scheme.map(|scheme| match scheme {
        Scheme::Https => "https",
        Scheme::Http => "http",
        Scheme::Tcp => "tcp",
    });
    let mut fields = Vec::new();
    fields.extend(scheme.map(|scheme| ("scheme", string(scheme))));
    fields.extend(health.path.as_ref().map(|path| ("path", string(path))));
    fields.extend(health.port.map(|port| ("port", port.to_string())));
    fields.extend(health.identity.iter().flat_map(key_fields));
    fields.extend(health.interval.map(|interval| ("interval", duration(interval))));
    if !fields.is_empty() {
        out.key("health", inline(&fields));
    }
}

fn trust(out: &mut Toml, pool: &PlannedPool) {
    let fix = format!("  ca = \"{PKI}/ca.crt\"");
    match (&pool.ca, pool.mode) {
        (Some(ca), _) => out.key("ca", string(ca.display())),
        (None, Mode::Terminate) => {
            out.comment("The backends are NOT verified, as in the old file: whoever takes one's address");
            out.comment("can read every token. To fix that, replace the next setting with:");
            out.comment(fix);
            out.key("insecure_skip_verify", true);
        }
        (None, Mode::Passthrough) if pool.kind == PoolKind::Apiserver => {
            out.comment("The old file names no CA, so probes do not verify the backends; clients still do. To fix:");
            out.comment(fix);
        }
        (None, Mode::Passthrough) => {}
    }
    if let Some(name) = &pool.server_name {
        out.key("server_name", string(name));
    }
}

fn identity(out: &mut Toml, pool: &PlannedPool) {
    let client_ca = pool.client_ca.clone().unwrap_or_else(|| format!("{PKI}/ca.crt").into());
    let front_proxy = pool.front_proxy.clone().unwrap_or_else(|| KeyFiles {
        cert: format!("{PKI}/front-proxy-client.crt").into(),
        key: format!("{PKI}/front-proxy-client.key").into(),
    });
    let lines = [
        format!("client_ca = {}", string(client_ca.display())),
        format!("front_proxy = {}", inline(&key_fields(&front_proxy))),
    ];
    if pool.carries_certificates() {
        lines.iter().for_each(|line| out.line(line));
        return pool.crl.iter().for_each(|crl| out.key("crl", string(crl.display())));
    }
    let needs = if pool.ca.is_some() { "add" } else { "set `ca`, and add" };
    out.comment(format!("Tokens work, but client certificates do not reach the apiserver. To carry them, {needs}:"));
    lines.iter().for_each(|line| out.comment(format!("  {line}")));
}

fn listener(out: &mut Toml, name: &str, listener: &PlannedListener, plan: &ConfigPlan) {
    let mode =
        |pool: usize| string(if plan.pools[pool].1.mode == Mode::Terminate { "terminate" } else { "passthrough" });
    out.table(format!("[listeners.{name}]"));
    out.key("address", one_or_list(&listener.addresses));
    out.key("mode", mode(listener.pool));
    out.key("pool", string(&plan.pools[listener.pool].0));
    // The listener's `deny` holds for its routes too, so it has none where a route lets in more.
    let mut lists = listener.clients.lists();
    let denied = AddressSet::of(lists.deny.iter().copied());
    if listener.routes.iter().any(|route| !route.clients.intersection(&denied).is_empty()) {
        lists = AccessLists { allow: listener.clients.networks(), deny: Vec::new() };
    }
    if listener.is_strict() {
        out.key("strict_sni", "true # a name that has no route is refused");
        lists = AddressSet::all().lists();
    }
    access(out, &lists);
    if !listener.live_paths.is_empty() {
        out.key("live_paths", strings(&listener.live_paths));
    }
    if listener.proxy_protocol_from == AddressSet::all().networks() {
        out.comment("As in the old file, any peer can claim any address. List your outer load balancer's alone.");
    }
    for (key, networks) in
        [("proxy_protocol_from", &listener.proxy_protocol_from), ("forwarded_for_from", &listener.forwarded_for_from)]
    {
        if !networks.is_empty() {
            out.key(key, strings(networks));
        }
    }
    if listener.require_proxy_protocol {
        out.key("require_proxy_protocol", true);
    }
    if listener.tls13_only {
        out.key("min_tls_version", string("1.3"));
    }
    for (files, names) in &listener.certificates {
        out.table(format!("[[listeners.{name}.certificates]]"));
        key_fields(files).into_iter().for_each(|(key, value)| out.key(key, value));
        if !names.is_empty() {
            out.key("names", strings(names));
        }
    }
    let mut rest: Vec<&PlannedRoute> = listener.routes.iter().collect();
    rest.sort_by_key(|route| route.pool);
    while let Some(&PlannedRoute { pool, ref clients, .. }) = rest.first().copied() {
        let alike = rest.extract_if(.., |route| route.pool == pool && route.clients == *clients);
        out.table(format!("[[listeners.{name}.routes]]"));
        out.key("names", strings(&alike.map(|route| &route.name).collect::<Vec<_>>()));
        if mode(pool) != mode(listener.pool) {
            out.key("mode", mode(pool));
        }
        out.key("pool", string(&plan.pools[pool].0));
        if *clients != listener.clients || listener.is_strict() {
            let mut own = clients.lists();
            // Without an `allow` of its own, a route has the listener's.
            if own.allow.is_empty() && !lists.allow.is_empty() && !clients.is_empty() {
                own.allow = AddressSet::all().networks();
            }
            access(out, &own);
        }
    }
}

fn access(out: &mut Toml, lists: &AccessLists) {
    for (key, networks) in [("allow", &lists.allow), ("deny", &lists.deny)] {
        if !networks.is_empty() {
            out.key(key, strings(networks));
        }
    }
}

#[derive(Default)]
struct Toml(String);

impl Toml {
    fn table(&mut self, header: impl Display) {
        self.line(format!("\n{header}"));
    }

    fn key(&mut self, key: &str, value: impl Display) {
        self.line(format!("{key} = {value}"));
    }

    fn comment(&mut self, text: impl AsRef<str>) {
        self.line(format!("# {}", printable(text.as_ref())).trim_end());
    }

    fn line(&mut self, text: impl AsRef<str>) {
        self.0.push_str(text.as_ref());
        self.0.push('\n');
    }
}

fn key_fields(files: &KeyFiles) -> [(&'static str, String); 2] {
    [("cert", string(files.cert.display())), ("key", string(files.key.display()))]
}

fn inline(fields: &[(&str, String)]) -> String {
    let fields: Vec<_> = fields.iter().map(|(key, value)| format!("{key} = {value}")).collect();
    format!("{{ {} }}", fields.join(", "))
}

fn one_or_list(items: &[impl Display]) -> String {
    if let [one] = items { string(one) } else { strings(items) }
}

fn strings(items: &[impl Display]) -> String {
    list(items.iter().map(string).collect())
}

fn list(items: Vec<String>) -> String {
    let line = items.join(", ");
    if line.len() <= MAX_LIST_WIDTH { format!("[{line}]") } else { format!("[\n  {},\n]", items.join(",\n  ")) }
}

fn duration(duration: Duration) -> String {
    match duration.as_millis().max(1) {
        millis if millis % 1000 == 0 => string(format!("{}s", millis / 1000)),
        millis => string(format!("{millis}ms")),
    }
}

fn string(text: impl Display) -> String {
    toml::Value::String(text.to_string()).to_string()
}

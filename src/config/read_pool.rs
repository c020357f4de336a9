//! Reads one table under `pools`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http::HeaderValue;
use http::uri::PathAndQuery;

use super::address::APISERVER_PORT;
use super::errors::quoted;
use super::table::Table;
use super::value::Value;
use super::{
    BackendConfig, Balance, Discover, FrontProxy, Health, Host, HostPort, PoolConfig, PoolKind, ProtectMode,
    ProxyVersion, Scheme, read_access,
};
use crate::text;
use crate::tls::{KeyPair, LoadError};

const MAX_TOKEN_FILE_BYTES: usize = 1 << 20;

/// A pool while the listeners are read. A broken one keeps its name, so that no listener reports it as missing.
pub(crate) struct PoolEntry<'a> {
    pub name: &'a str,
    pub read: Option<ParsedPool<'a>>,
}

/// A pool that could be read, with what later checks need.
pub(crate) struct ParsedPool<'a> {
    pub pool: PoolConfig,
    /// Where each of its backends is written.
    pub places: Vec<Value<'a>>,
    pub used: bool,
    pub passed_through: bool,
    table: Table<'a>,
}

impl PoolEntry<'_> {
    /// Checks what depends on how the listeners use it.
    pub(crate) fn finish(self) -> Option<PoolConfig> {
        let ParsedPool { pool, used, passed_through, table, .. } = self.read?;
        if !used {
            table.at.warn("no listener or route uses this pool", "name it in a listener, or remove it");
        }
        if passed_through {
            read_access::warn_of_passthrough(&table, &pool.rules);
        }
        if pool.terminated && !table.has("ca") && !pool.insecure_skip_verify && !table.has("front_proxy") {
            table.at.error(
                "requests are terminated into this pool, so its backends must be verified, and ca is missing",
                "add ca = \"/etc/kubernetes/pki/ca.crt\", or insecure_skip_verify = true",
            );
        }
        if let Some(client_ca) = table.get("client_ca")
            && pool.terminated
            && !table.has("front_proxy")
        {
            client_ca.warn(
                "without front_proxy, a client that has only a certificate gets 401",
                "add front_proxy = { cert = \"...\", key = \"...\" }, or pass those clients through",
            );
        }
        Some(pool)
    }
}

pub(crate) fn pool<'a>(name: &'a str, value: &Value<'a>, state_dir: Option<&Path>) -> PoolEntry<'a> {
    PoolEntry { name, read: Table::open(value).map(|table| read(name, table, state_dir)) }
}

fn read<'a>(name: &str, table: Table<'a>, state_dir: Option<&Path>) -> ParsedPool<'a> {
    let state_file = state_dir.map(|folder| folder.join(format!("discovered-{name}.json")));
    let kinds = [("apiserver", PoolKind::Apiserver), ("tcp", PoolKind::Tcp)];
    let balances = [("request", Balance::Request), ("connection", Balance::Connection)];
    let versions = [("v1", ProxyVersion::V1), ("v2", ProxyVersion::V2)];
    let kind = table.get("kind").and_then(|value| value.one_of(&kinds)).unwrap_or_default();
    let (places, backends) = backends(&table, kind).into_iter().unzip();
    let server_name = table.get("server_name").and_then(|value| value.parsed(value.text()?, Host::parse));
    let client_ca = table.get("client_ca").and_then(Value::roots);
    let pool = PoolConfig {
        name: name.into(),
        kind,
        backends,
        discover: table.get("discover").and_then(|value| discover(value, &table, state_file)),
        ca: table.get("ca").and_then(Value::roots),
        insecure_skip_verify: table.get("insecure_skip_verify").and_then(Value::boolean).unwrap_or(false),
        server_name: server_name.map(|host| host.server_name()),
        rules: read_access::pool_rules(&table, client_ca.as_deref()),
        client_ca,
        front_proxy: table.get("front_proxy").and_then(front_proxy),
        balance: table.get("balance").and_then(|value| value.one_of(&balances)).unwrap_or_default(),
        move_watches: table.get("move_watches").and_then(Value::boolean).unwrap_or(true),
        protect: table
            .get("protect")
            .and_then(|value| {
                value.one_of(&[("true", ProtectMode::On), ("report", ProtectMode::Report), ("false", ProtectMode::Off)])
            })
            .unwrap_or(ProtectMode::On),
        send_proxy_protocol: table.get("send_proxy_protocol").and_then(|value| value.one_of(&versions)),
        health: health(&table, kind),
        terminated: false,
    };
    refuse_contradictions(&table, &pool);
    ParsedPool { pool, places, used: false, passed_through: false, table }
}

fn refuse_contradictions(table: &Table<'_>, pool: &PoolConfig) {
    if pool.kind == PoolKind::Tcp {
        for value in ["client_ca", "front_proxy", "balance", "move_watches", "protect"]
            .into_iter()
            .filter_map(|key| table.get(key))
        {
            value.error("this has no meaning for a pool of kind \"tcp\", which is only passed through", "remove it");
        }
    } else if let Some(value) = table.get("send_proxy_protocol") {
        value.error("an apiserver does not read the PROXY protocol", "remove it, or set kind = \"tcp\"");
    }

    if let Some(discover) = table.get("discover") {
        if pool.kind == PoolKind::Tcp {
            discover.error("only apiservers can be discovered, and this pool is of kind \"tcp\"", "remove it");
        } else if pool.insecure_skip_verify {
            discover.error(
                "this is refused with insecure_skip_verify: a discovered address must be verified",
                "set ca in place of insecure_skip_verify",
            );
        } else if pool.health.scheme != Scheme::Https || pool.health.port.is_some() {
            discover.error(
                "this needs https probes of the apiservers' own port, to see when an address changes hands",
                "remove health.scheme and health.port",
            );
        }
    }

    let insecure = if pool.insecure_skip_verify { table.get("insecure_skip_verify") } else { None };
    let front_proxy = if pool.kind == PoolKind::Apiserver { table.get("front_proxy") } else { None };
    match (insecure, front_proxy) {
        (Some(insecure), Some(_)) => insecure.error(
            "this is refused with front_proxy: users' identities go only to a verified apiserver",
            "remove it, and set ca",
        ),
        (Some(insecure), None) if table.has("ca") => insecure.error("this contradicts ca", "remove one of the two"),
        (None, Some(front_proxy)) if !table.has("ca") => front_proxy.error(
            "this needs ca: users' identities go only to a verified apiserver",
            "add ca = \"/etc/kubernetes/pki/ca.crt\" to the pool",
        ),
        _ => {}
    }
    if let Some(front_proxy) = front_proxy
        && !table.has("client_ca")
    {
        front_proxy.error(
            "this needs client_ca, to verify the certificates of the users that it vouches for",
            "set the pool's client_ca to the apiserver's --client-ca-file",
        );
    }
}

fn backends<'a>(pool: &Table<'a>, kind: PoolKind) -> Vec<(Value<'a>, BackendConfig)> {
    let Some(list) = pool.require("backends", "[\"10.0.0.11:6443\"]") else { return Vec::new() };
    if list.is_empty_list() {
        list.error("there are no backends", "list at least one HOST:PORT");
    }
    let default_port = (kind == PoolKind::Apiserver).then_some(APISERVER_PORT);
    let (mut backends, mut seen) = (Vec::new(), HashSet::new());
    for item in list.list() {
        let table = if item.is_table() { Table::open(&item) } else { None };
        let get = |key| table.as_ref().and_then(|table| table.get(key));
        let weight = get("weight").and_then(|value| value.integer(1..=65_535)).unwrap_or(1);
        let [backup, drain] = ["backup", "drain"].map(|key| get(key).and_then(Value::boolean).unwrap_or(false));
        let addresses = table.as_ref().map_or(Some(&item), |table| table.require("address", "\"10.0.0.11:6443\""));
        if let Some(address) = addresses.filter(|address| address.is_empty_list()) {
            address.error("there is no address", "write HOST:PORT");
        }
        for (place, text) in addresses.map(Value::words).unwrap_or_default() {
            let Some(address) = place.parsed(text, |text| HostPort::parse(text, default_port)) else { continue };
            if !seen.insert(address.clone()) {
                place.error(format!("{address} is listed twice"), "remove one; to send it more, give it a weight");
            }
            backends.push((place, BackendConfig { address, weight, backup, drain }));
        }
    }
    backends
}

fn discover(value: &Value<'_>, pool: &Table<'_>, default_state_file: Option<PathBuf>) -> Option<Discover> {
    let table = Table::open(value)?;
    if !pool.has("front_proxy") {
        table.require("kubeconfig", "\"/etc/kubernetes/kubelet.conf\"");
    }
    let [kubeconfig, state_file] = ["kubeconfig", "state_file"].map(|key| table.get(key).and_then(Value::path));
    match table.get("state_file") {
        None if default_state_file.is_none() => value.warn(
            "without state_dir, what was discovered is lost at a restart or a handover",
            "add state_dir = \"/var/lib/apilb\" at the top; under the package's systemd unit, that is the default",
        ),
        Some(place) if state_file.is_some() && state_file == kubeconfig => {
            place.error("this is the kubeconfig, which apilb would overwrite", "name a file of its own");
        }
        _ => {}
    }
    let interval = table.get("interval").and_then(Value::duration).unwrap_or(Duration::from_secs(10));
    Some(Discover { kubeconfig, state_file: state_file.or(default_state_file), interval })
}

/// Each pool would overwrite what the other remembers.
pub(crate) fn refuse_shared_state_files(pools: &[PoolEntry<'_>]) {
    let mut seen = HashSet::new();
    for ParsedPool { pool, table, .. } in pools.iter().filter_map(|entry| entry.read.as_ref()) {
        if let Some(Discover { state_file: Some(path), .. }) = &pool.discover
            && !seen.insert(path)
            && let Some(place) = table.get("discover")
        {
            place.error("another pool has the same state_file", "give each pool its own");
        }
    }
}

fn front_proxy(value: &Value<'_>) -> Option<FrontProxy> {
    let table = Table::open(value)?;
    let header = |(place, text): (Value<'_>, &str)| {
        let name = text.strip_suffix('*').unwrap_or(text);
        if name.contains('*') || http::HeaderName::try_from(name).is_err() {
            let problem = format!("{} is not a header's name", quoted(text));
            return place.fail(problem, "write one such as \"X-User\", or a prefix such as \"X-Extra-*\"");
        }
        Some(text.to_ascii_lowercase())
    };
    let words = table.get("strip_headers").map(Value::words).unwrap_or_default();
    let strip_headers = words.into_iter().filter_map(header).collect();
    Some(FrontProxy { key_pair: client_key_pair(&table)?, strip_headers })
}

fn health(pool: &Table<'_>, kind: PoolKind) -> Health {
    let table = pool.optional_table("health");
    let get = |key| table.get(key);
    let credential = get("cert").or(get("key")).or(get("token_file"));
    let schemes = [("https", Scheme::Https), ("http", Scheme::Http), ("tcp", Scheme::Tcp)];
    let scheme = get("scheme").and_then(|value| value.one_of(&schemes)).unwrap_or(match get("path") {
        _ if kind == PoolKind::Apiserver || credential.is_some() => Scheme::Https,
        Some(_) if pool.has("ca") => Scheme::Https,
        Some(_) => Scheme::Http,
        None => Scheme::Tcp,
    });
    if let Some(credential) = credential
        && scheme != Scheme::Https
    {
        credential.error("a probe has credentials only over https", "set scheme = \"https\", or remove them");
    }
    if let Some(path) = get("path")
        && scheme == Scheme::Tcp
    {
        path.error("a probe with scheme \"tcp\" asks for no path", "set scheme = \"https\" or \"http\", or remove it");
    }
    if let Some(token_file) = get("token_file")
        && !pool.has("ca")
    {
        token_file.warn("the token is not sent, since the backends are not verified", "set the pool's ca");
    }
    let default_path = PathAndQuery::from_static(if kind == PoolKind::Apiserver { "/readyz" } else { "/" });
    let authorization = get("token_file").and_then(bearer);
    Health {
        scheme,
        path: get("path").and_then(Value::url_path).unwrap_or(default_path),
        port: get("port").and_then(|value| value.integer(1..=u16::MAX)),
        key_pair: table.0.as_ref().filter(|table| table.has("cert") || table.has("key")).and_then(client_key_pair),
        authorization: if pool.has("ca") { authorization } else { None },
        interval: get("interval").and_then(Value::duration).unwrap_or(Duration::from_secs(1)),
        is_interval_fixed: get("interval").is_some(),
        timeout: get("timeout").and_then(Value::duration).unwrap_or(Duration::from_millis(1500)),
    }
}

fn client_key_pair(table: &Table<'_>) -> Option<KeyPair> {
    let key_pair = table.key_pair()?;
    if !key_pair.suits_clients() {
        table.get("cert")?.warn(
            format!("backends will refuse {}, which is not for clients", key_pair.info),
            "use a certificate with the extended key usage clientAuth",
        );
    }
    Some(key_pair)
}

fn bearer(value: &Value<'_>) -> Option<HeaderValue> {
    let path = value.input_path()?;
    let content = match text::read(&path, MAX_TOKEN_FILE_BYTES) {
        Ok(content) => content,
        Err(error) => return value.unloadable(&LoadError::unreadable(&path, &error)),
    };
    let token = content.trim().trim_start_matches("Bearer ");
    let one_word = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    let (true, Ok(mut header)) = (one_word, HeaderValue::try_from(format!("Bearer {token}"))) else {
        return value.fail(format!("{} does not hold one token", path.display()), "put the token in it, alone");
    };
    header.set_sensitive(true);
    Some(header)
}

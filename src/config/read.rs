//! Reads the file's top level, and reports errors of TOML syntax.

use std::path::PathBuf;
use std::sync::Arc;

use toml::de::{DeTable, DeValue};

use super::document::Document;
use super::live_paths::LivePaths;
use super::read_access::address_filter;
use super::read_listener::{self, ClaimedAddresses};
use super::read_pool::{self, PoolEntry};
use super::table::Table;
use super::value::{KeyValue, Value};
use super::{AdminPort, Config, Errors, Limits, Listener, Log, Timeouts};

/// What `sockaddr_un` has room for.
const MAX_SOCKET_PATH: usize = 107;

pub(crate) fn config(document: Document) -> Result<Config, Errors> {
    let (root, syntax) = DeTable::parse_recoverable(&document.text);
    let root = DeValue::Table(root.into_inner());
    // After a syntax error keys can land in the wrong table, so errors about them would mislead.
    let config = if syntax.is_empty() {
        document.read_with_corrections(|| top_level(&document, &Value::root(&document, &root)))
    } else {
        None
    };
    report_syntax(&document, &syntax);
    let errors = document.take_errors();
    if errors.0.is_empty() { config.ok_or(errors) } else { Err(errors) }
}

pub(crate) fn control_socket_alone(document: &Document) -> Option<PathBuf> {
    let find = |text: &str| {
        let (table, _) = DeTable::parse_recoverable(text);
        let path = table.get_ref().get("control_socket")?.get_ref().as_str()?.trim();
        (!path.is_empty()).then(|| document.resolve(path))
    };
    find(&document.text).or_else(|| document.text.lines().filter(|line| line.contains("control_socket")).find_map(find))
}

fn top_level(document: &Document, root: &Value<'_>) -> Option<Config> {
    let top = Table::open(root)?;
    let workers = top.get("workers").and_then(|value| value.integer(1..=1024));
    let control_socket = top.get("control_socket").and_then(control_socket);
    let state_dir = top.get("state_dir").and_then(Value::path).or_else(systemd_state_dir);
    let mut claimed = ClaimedAddresses::default();
    let admin = admin_ports(&top, &mut claimed);
    let log = Log::read(&top.optional_table("log"));
    let limits = Limits::read(&top.optional_table("limits"));
    let timeouts = Timeouts::read(&top.optional_table("timeouts"));
    let mut pools: Vec<PoolEntry<'_>> = named(&top, "pools", "backends")
        .iter()
        .map(|entry| read_pool::pool(entry.name, &entry.value, state_dir.as_deref()))
        .collect();
    let listeners: Vec<Option<Listener>> = named(&top, "listeners", "address")
        .iter()
        .map(|entry| read_listener::listener(entry.name, &entry.value, &mut pools, &mut claimed))
        .collect();
    read_pool::refuse_shared_state_files(&pools);
    let pools: Vec<_> = pools.into_iter().map(|entry| entry.finish().map(Arc::new)).collect();

    Some(Config {
        path: document.path.clone(),
        workers,
        control_socket,
        state_dir,
        admin,
        log,
        limits,
        timeouts,
        pools: pools.into_iter().collect::<Option<_>>()?,
        listeners: listeners.into_iter().map(|listener| listener.map(Arc::new)).collect::<Option<_>>()?,
        files: document.take_files(),
        source: document.text.clone(),
        warnings: document.take_warnings(),
    })
}

/// The folder of a unit's `StateDirectory=`. Where it has several, systemd puts colons between them.
fn systemd_state_dir() -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("STATE_DIRECTORY")?).find(|folder| folder.is_absolute())
}

/// The tables under `pools` or `listeners`, of which there must be at least one.
fn named<'a>(top: &Table<'a>, key: &'static str, first_key: &str) -> Vec<KeyValue<'a>> {
    let fix = format!("add a table such as [{key}.api], with {first_key}");
    let Some(value) = top.get(key) else {
        top.at.error(format!("there are no {key}"), fix);
        return Vec::new();
    };
    let Some(mut entries) = value.entries() else { return Vec::new() };
    if entries.is_empty() || entries.iter().any(|entry| entry.name == first_key && !entry.value.is_table()) {
        value.error(format!("each of the {key} needs a name"), fix);
        entries.retain(|entry| entry.value.is_table());
    }
    for KeyValue { name, name_at, .. } in &entries {
        // Names appear in metric labels, and in POOL/ADDRESS.
        if !(1..=63).contains(&name.len()) || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.:".contains(&b)) {
            name_at.error("this name is not usable", "use up to 63 letters, digits and the marks _ - . :");
        }
    }
    entries
}

fn control_socket(value: &Value<'_>) -> Option<PathBuf> {
    let path = value.path()?;
    if path.as_os_str().len() > MAX_SOCKET_PATH {
        let problem = format!("the whole path is longer than the {MAX_SOCKET_PATH} bytes that a socket's can be");
        return value.fail(problem, "choose a shorter one, such as /run/apilb.sock");
    }
    Some(path)
}

fn admin_ports(top: &Table<'_>, claimed: &mut ClaimedAddresses) -> Vec<AdminPort> {
    let mut ports: Vec<AdminPort> = Vec::new();
    for (key, has_pages) in [("admin", true), ("health_port", false)] {
        let Some(table) = top.get(key).and_then(Table::open) else { continue };
        let addresses = table.require("address", "\"127.0.0.1:7444\"").map(|value| claimed.claim(value, None, key));
        let addresses = addresses.unwrap_or_default();
        // A socket finds its table by its address as written, which `claim` leaves unchecked for port 0.
        if ports.iter().flat_map(|port| &port.addresses).any(|taken| taken.port() == 0 && addresses.contains(taken)) {
            table.at.error("[admin] has the same address, with port 0", "give one of them a port, or another address");
        }
        ports.push(AdminPort {
            addresses,
            live_paths: LivePaths::read(&table),
            has_pages,
            show_users: if has_pages { table.get("show_users").and_then(Value::boolean) } else { None },
            filter: address_filter(&table),
        });
    }
    ports
}

/// Reports the first error of each line, since the rest follow from it. A file that is not TOML at all gets one error.
fn report_syntax(document: &Document, errors: &[toml::de::Error]) {
    let mut errors: Vec<_> = errors.iter().map(|error| (error.span().unwrap_or(0..0), error.message())).collect();
    errors.sort_by_key(|(span, _)| span.start);
    let foreign = foreign_file(&document.text);
    let mut next_line = 0;
    for (span, message) in errors.into_iter().take(if foreign.is_some() { 1 } else { usize::MAX }) {
        if span.start >= next_line {
            let line = document.line_at(span.start);
            next_line = line.end + 1;
            let fix = foreign.unwrap_or_else(|| syntax_fix(&document.text[line], message));
            let message = if super::errors::looks_secret(message) { "a key is out of place" } else { message };
            document.error(
                span,
                format!("this is not valid TOML: {}", crate::text::printable(message, 200)),
                fix.into(),
            );
        }
    }
}

fn foreign_file(text: &str) -> Option<&'static str> {
    let starts = |words: &[&str]| text.lines().any(|line| words.iter().any(|word| line.trim_start().starts_with(word)));
    if starts(&["proxy_pass ", "upstream "]) {
        Some("this looks like nginx's configuration; translate it with `apilb import nginx`")
    } else if starts(&["frontend ", "bind "]) {
        Some("this looks like HAProxy's configuration; translate it with `apilb import haproxy`")
    } else if starts(&["apiVersion:", "pools:", "listeners:"]) {
        Some("this looks like YAML; give apilb its own configuration, in TOML")
    } else if starts(&["```"]) {
        Some("remove the ``` lines, which are Markdown")
    } else if starts(&["-----BEGIN"]) {
        Some("keep certificates and keys in files of their own, and name those in the configuration")
    } else {
        None
    }
}

fn syntax_fix(line: &str, message: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones"
    } else if line.contains(|c: char| !c.is_ascii() && c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}')) {
        "this line has an invisible character, such as a no-break space: type it again"
    } else if message.contains("duplicate") {
        "remove one of the two; several certificates or routes take double brackets, [[ ]]"
    } else if message.contains("escape") {
        "write paths with /, or put the text in 'single quotes'"
    } else if line.trim_start().starts_with([';', '/']) {
        "begin a comment with #"
    } else {
        "write key = value, with text in \"quotes\", lists in [ ] and commas between items"
    }
}

//! Reads the top of the file, and holds its parts against each other.

use std::path::PathBuf;
use std::sync::Arc;

use toml::de::{DeTable, DeValue};
use tracing::Level;

use super::read_listener::{self, Bound};
use super::read_pool::{self, PoolEntry};
use super::source::Source;
use super::value::{Table, Value};
use super::{AccessLog, Admin, Config, Errors, Limits, Listener, Log, LogFormat, Timeouts};

pub const TOP_KEYS: &[&str] =
    &["workers", "control_socket", "admin", "log", "limits", "timeouts", "pools", "listeners"];
pub const ADMIN_KEYS: &[&str] = &["address", "live_paths"];
pub const LOG_KEYS: &[&str] = &["level", "format", "access"];
pub const LIMIT_KEYS: &[&str] = &["connections", "handshakes", "header_bytes", "replay_bytes"];
pub const TIMEOUT_KEYS: &[&str] = &[
    "connect",
    "handshake",
    "header",
    "stream_idle",
    "half_closed",
    "shutdown_delay",
    "shutdown",
    "handover",
    "removed_backend",
];
/// What `sockaddr_un` has room for.
const MAX_SOCKET_PATH: usize = 107;

pub fn config(source: Source) -> Result<Config, Errors> {
    let (root, syntax) = DeTable::parse_recoverable(&source.text);
    let root = DeValue::Table(root.into_inner());
    // After a syntax error keys can land in the wrong table, and what was said of them would mislead.
    let config = if syntax.is_empty() { whole(&source, &Value::root(&source, &root)) } else { None };
    report_syntax(&source, &syntax);
    let errors = source.take_errors();
    config.filter(|_| errors.0.is_empty()).ok_or(errors)
}

pub fn control_socket_alone(source: &Source) -> Option<PathBuf> {
    let find = |text: &str| {
        let (table, _) = DeTable::parse_recoverable(text);
        let path = table.get_ref().get("control_socket")?.get_ref().as_str()?.trim();
        (!path.is_empty()).then(|| source.resolve(path))
    };
    find(&source.text).or_else(|| source.text.lines().filter(|line| line.contains("control_socket")).find_map(find))
}

fn whole(source: &Source, root: &Value<'_>) -> Option<Config> {
    let top = root.table(TOP_KEYS)?;
    let section = |key, keys| top.get(key).and_then(|value| value.table(keys));
    let workers = top.get("workers").and_then(|value| value.integer(1..=1024));
    let control_socket = top.get("control_socket").and_then(control_socket);
    let log = section("log", LOG_KEYS).map(|table| log(&table)).unwrap_or_default();
    let limits = section("limits", LIMIT_KEYS).map(|table| limits(&table)).unwrap_or_default();
    let timeouts = section("timeouts", TIMEOUT_KEYS).map(|table| timeouts(&table)).unwrap_or_default();

    let mut bound = Bound::default();
    let admin = section("admin", ADMIN_KEYS).map(|table| admin(&table, &mut bound));
    let mut pools: Vec<PoolEntry<'_>> =
        named(&top, "pools", "backends").iter().map(|(name, value)| read_pool::pool(name, value)).collect();
    let listeners: Vec<Option<Listener>> = named(&top, "listeners", "address")
        .iter()
        .map(|(name, value)| read_listener::listener(name, value, &mut pools, &mut bound))
        .collect();
    let pools: Vec<_> = pools.into_iter().map(|entry| entry.finish().map(Arc::new)).collect();

    Some(Config {
        path: source.path.clone(),
        workers,
        control_socket,
        admin,
        log,
        limits,
        timeouts,
        pools: pools.into_iter().collect::<Option<_>>()?,
        listeners: listeners.into_iter().map(|listener| listener.map(Arc::new)).collect::<Option<_>>()?,
        files: source.take_files(),
        source: source.text.clone(),
        warnings: source.take_warnings(),
    })
}

/// The tables under `pools` or `listeners`, of which there must be one.
fn named<'a>(top: &Table<'a>, key: &str, first_key: &str) -> Vec<(&'a str, Value<'a>)> {
    let fix = format!("add a table such as [{key}.api], with {first_key}");
    let Some(value) = top.get(key) else {
        top.at.error(format!("there are no {key}"), fix);
        return Vec::new();
    };
    let Some(mut entries) = value.entries() else { return Vec::new() };
    if entries.is_empty() || entries.iter().any(|(name, _, value)| *name == first_key && !value.is_table()) {
        value.error(format!("each of the {key} needs a name"), fix);
        entries.retain(|(_, _, value)| value.is_table());
    }
    for (name, at, _) in &entries {
        // Names appear in metric labels, and in POOL/ADDRESS.
        if !(1..=63).contains(&name.len()) || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.:".contains(&b)) {
            at.error("this name is not usable", "use up to 63 letters, digits and the marks _ - . :");
        }
    }
    entries.into_iter().map(|(name, _, value)| (name, value)).collect()
}

fn control_socket(value: &Value<'_>) -> Option<PathBuf> {
    let path = value.path()?;
    if path.as_os_str().len() > MAX_SOCKET_PATH {
        let problem = format!("the whole path is longer than the {MAX_SOCKET_PATH} bytes that a socket's can be");
        return value.fail(problem, "choose a shorter one, such as /run/apilb.sock");
    }
    Some(path)
}

fn admin(table: &Table<'_>, bound: &mut Bound) -> Admin {
    let addresses = table.require("address", "\"127.0.0.1:7444\"").map(|value| bound.claim(value, None, "admin"));
    let paths = table.get("live_paths").map(Value::list).unwrap_or_default();
    let live_paths = paths.iter().filter_map(read_pool::url_path).map(|path| path.path().to_owned()).collect();
    Admin { addresses: addresses.unwrap_or_default(), live_paths }
}

fn log(table: &Table<'_>) -> Log {
    let levels = [("error", Level::ERROR), ("warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)];
    let formats = [("text", LogFormat::Text), ("json", LogFormat::Json)];
    let access = |value: &Value<'_>| match value.text()?.to_ascii_lowercase().as_str() {
        "true" | "on" | "yes" | "stderr" => Some(AccessLog::Stderr),
        "false" | "off" | "no" => Some(AccessLog::Off),
        _ => value.path().map(AccessLog::File),
    };
    let default = Log::default();
    Log {
        level: table.get("level").and_then(|value| value.one_of(&levels)).unwrap_or(default.level),
        format: table.get("format").and_then(|value| value.one_of(&formats)).unwrap_or(default.format),
        access: table.get("access").and_then(access).unwrap_or(default.access),
    }
}

fn limits(table: &Table<'_>) -> Limits {
    let count = |key| table.get(key).and_then(|value| value.integer(1..=100_000_000));
    let size = |key, range| table.get(key).and_then(|value| value.size(range));
    let default = Limits::default();
    Limits {
        connections: count("connections").unwrap_or(default.connections),
        handshakes: count("handshakes").unwrap_or(default.handshakes),
        header_bytes: size("header_bytes", 16 << 10..=64 << 20).unwrap_or(default.header_bytes),
        replay_bytes: size("replay_bytes", 0..=2 << 30).unwrap_or(default.replay_bytes),
    }
}

fn timeouts(table: &Table<'_>) -> Timeouts {
    let limit = |key| table.get(key).and_then(Value::duration);
    let wait = |key| table.get(key).and_then(Value::duration_or_zero);
    let default = Timeouts::default();
    Timeouts {
        connect: limit("connect").unwrap_or(default.connect),
        handshake: limit("handshake").unwrap_or(default.handshake),
        header: limit("header").unwrap_or(default.header),
        stream_idle: limit("stream_idle"),
        half_closed: limit("half_closed").unwrap_or(default.half_closed),
        shutdown_delay: wait("shutdown_delay").unwrap_or(default.shutdown_delay),
        shutdown: wait("shutdown").unwrap_or(default.shutdown),
        handover: wait("handover").unwrap_or(default.handover),
        removed_backend: wait("removed_backend").unwrap_or(default.removed_backend),
    }
}

/// The first error of each line, since the rest follow from it; only the very first for a file of another kind.
fn report_syntax(source: &Source, errors: &[toml::de::Error]) {
    let mut errors: Vec<_> = errors.iter().map(|error| (error.span().unwrap_or(0..0), error.message())).collect();
    errors.sort_by_key(|(span, _)| span.start);
    let foreign = foreign_file(&source.text);
    let mut next_line = 0;
    for (span, message) in errors.into_iter().take(if foreign.is_some() { 1 } else { usize::MAX }) {
        if span.start >= next_line {
            let line = source.line_at(span.start);
            next_line = line.end + 1;
            let fix = foreign.unwrap_or_else(|| syntax_fix(&source.text[line], message));
            let message = if super::errors::looks_secret(message) { "a key is out of place" } else { message };
            source.error(span, format!("this is not valid TOML: {}", crate::text::printable(message, 200)), fix.into());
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

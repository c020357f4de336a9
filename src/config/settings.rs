//! Settings of the whole process. Each table's `read` gives its keys, with their ranges and defaults.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use tracing::Level;

use super::live_paths::LivePaths;
use super::table::OptionalTable;
use super::value::Value;
use crate::acl::AddressFilter;

/// A port in plain HTTP that answers health checks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdminPort {
    pub addresses: Vec<SocketAddr>,
    /// More paths that answer as `/livez`.
    pub live_paths: LivePaths,
    /// Whether it also serves the status page and the metrics, as `[admin]` does and `[health_port]` does not.
    pub has_pages: bool,
    /// Whether its pages name users. `None`: only at an address on loopback.
    pub show_users: Option<bool>,
    pub filter: AddressFilter,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Log {
    pub level: Level,
    pub format: LogFormat,
    pub access: AccessLog,
}

impl Log {
    pub(super) fn read(table: &OptionalTable<'_>) -> Self {
        let levels = [("error", Level::ERROR), ("warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)];
        let formats = [("text", LogFormat::Text), ("json", LogFormat::Json)];
        let access = |value: &Value<'_>| match value.text()?.to_ascii_lowercase().as_str() {
            "true" | "on" | "yes" | "stderr" => Some(AccessLog::Stderr),
            "false" | "off" | "no" => Some(AccessLog::Off),
            _ => value.path().map(AccessLog::File),
        };
        Self {
            level: table.get("level").and_then(|value| value.one_of(&levels)).unwrap_or(Level::INFO),
            format: table.get("format").and_then(|value| value.one_of(&formats)).unwrap_or_default(),
            access: table.get("access").and_then(access).unwrap_or_default(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum AccessLog {
    #[default]
    Off,
    Stderr,
    File(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Client connections.
    pub connections: usize,
    /// Client handshakes in progress.
    pub handshakes: usize,
    /// The headers of one request or response.
    pub header_bytes: usize,
    /// Request bodies kept for replay, over the whole process.
    pub replay_bytes: usize,
    /// Responses that wait for their clients, over the whole process.
    pub buffer_bytes: usize,
}

impl Limits {
    pub(super) fn read(table: &OptionalTable<'_>) -> Self {
        let count = |key| table.get(key).and_then(|value| value.integer(1..=100_000_000));
        let size = |key, range| table.get(key).and_then(|value| value.size(range));
        Self {
            connections: count("connections").unwrap_or(100_000),
            handshakes: count("handshakes").unwrap_or(10_000),
            // Above the apiserver's 1 MiB, so that the apiserver is the one to refuse.
            header_bytes: size("header_bytes", 16 << 10..=64 << 20).unwrap_or((1024 + 64) << 10),
            replay_bytes: size("replay_bytes", 0..=2 << 30).unwrap_or(64 << 20),
            buffer_bytes: size("buffer_bytes", 1 << 20..=64usize.saturating_mul(1 << 30)).unwrap_or(256 << 20),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::read(&OptionalTable::default())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    /// TCP to a backend.
    pub connect: Duration,
    /// The PROXY header, the ClientHello and TLS, on either side.
    pub handshake: Duration,
    /// A request's headers.
    pub header: Duration,
    /// How long a stream may be quiet. `None`: for ever.
    pub stream_idle: Option<Duration>,
    /// The quiet time before a half-closed pair is reaped.
    pub half_closed: Duration,
    /// From SIGTERM, while the health checks fail and we still serve.
    pub shutdown_delay: Duration,
    /// For the work from before the signal to end, after that delay.
    pub shutdown: Duration,
    /// For the old process's streams to end, after a handover or SIGQUIT.
    pub handover: Duration,
    /// For the connections of a backend that a reload removed.
    pub removed_backend: Duration,
}

impl Timeouts {
    pub(super) fn read(table: &OptionalTable<'_>) -> Self {
        let timeout = |key| table.get(key).and_then(Value::duration);
        let wait = |key| table.get(key).and_then(Value::duration_or_zero);
        Self {
            connect: timeout("connect").unwrap_or(Duration::from_secs(2)),
            // Above client-go's 10 s for a handshake, and the apiserver's 32 s for headers.
            handshake: timeout("handshake").unwrap_or(Duration::from_secs(15)),
            header: timeout("header").unwrap_or(Duration::from_secs(35)),
            stream_idle: timeout("stream_idle"),
            half_closed: timeout("half_closed").unwrap_or(Duration::from_mins(2)),
            // These two together fit in a pod's grace period of 30 s.
            shutdown_delay: wait("shutdown_delay").unwrap_or(Duration::from_secs(1)),
            shutdown: wait("shutdown").unwrap_or(Duration::from_secs(25)),
            handover: wait("handover").unwrap_or(Duration::from_hours(1)),
            removed_backend: wait("removed_backend").unwrap_or(Duration::from_mins(5)),
        }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self::read(&OptionalTable::default())
    }
}

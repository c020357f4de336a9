//! Settings of the whole process, and their defaults.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admin {
    pub addresses: Vec<SocketAddr>,
    /// More paths that answer as `/livez`.
    pub live_paths: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Log {
    pub level: tracing::Level,
    pub format: LogFormat,
    pub access: AccessLog,
}

impl Default for Log {
    fn default() -> Self {
        Self { level: tracing::Level::INFO, format: LogFormat::Text, access: AccessLog::Off }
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
    /// Of one request or response.
    pub header_bytes: usize,
    /// Request bodies kept for replay, over the whole process.
    pub replay_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 100_000,
            handshakes: 10_000,
            // Above the apiserver's 1 MiB, so that the apiserver is the one to refuse.
            header_bytes: (1024 + 64) * 1024,
            replay_bytes: 64 << 20,
        }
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
    pub stream_idle: Option<Duration>,
    /// The quiet time before a half-closed pair is reaped.
    pub half_closed: Duration,
    /// From SIGTERM, while `/readyz` fails and we still serve.
    pub shutdown_delay: Duration,
    pub shutdown: Duration,
    pub handover: Duration,
    pub removed_backend: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            connect: Duration::from_secs(2),
            // Above client-go's 10 s for a handshake, and the apiserver's 32 s for headers.
            handshake: Duration::from_secs(15),
            header: Duration::from_secs(35),
            stream_idle: None,
            half_closed: Duration::from_mins(2),
            // Together inside a pod's 30 s of grace.
            shutdown_delay: Duration::from_secs(1),
            shutdown: Duration::from_secs(25),
            handover: Duration::from_hours(1),
            removed_backend: Duration::from_mins(5),
        }
    }
}

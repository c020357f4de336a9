//! The access log: a line for each request and each passthrough connection, written when it ends.
//!
//! No query or proxied path is ever written, nor any header but two, since any of them can hold a token.

use std::fmt::{self, Write};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwapOption;
use serde::{Serialize, Serializer};

use super::log::{self, LogFile};
use crate::config::{AccessLog, LogFormat};

static DESTINATION: ArcSwapOption<Destination> = ArcSwapOption::const_empty();

pub(crate) struct Destination(Option<Arc<LogFile>>);

#[derive(Serialize)]
pub(crate) struct Entry<'a> {
    pub client: SocketAddr,
    pub listener: &'a str,
    pub pool: &'a str,
    pub sni: Option<&'a str>,
    pub class: &'a str,
    #[serde(flatten)]
    pub request: Option<Request<'a>>,
    pub backend: Option<SocketAddr>,
    #[serde(rename = "duration_ms", serialize_with = "milliseconds")]
    pub duration: Duration,
    /// Sent to the client.
    pub bytes: u64,
    pub end: End,
}

#[derive(Serialize)]
pub(crate) struct Request<'a> {
    /// Whom it was charged to, or its address where that has no name.
    pub who: String,
    /// As RBAC and the audit log name it.
    pub user: Option<&'a str>,
    /// As `cert:SHA256`.
    pub certificate: Option<String>,
    /// As `token:HASH`, once an apiserver has accepted it.
    pub token: Option<String>,
    pub user_agent: Option<&'a str>,
    /// The apiserver's name for the request, in its own audit log.
    pub audit_id: Option<&'a str>,
    #[serde(rename = "waited_ms", serialize_with = "milliseconds", skip_serializing_if = "Duration::is_zero")]
    pub waited: Duration,
    pub auth: Option<Auth>,
    pub method: &'a str,
    pub verb: &'a str,
    pub group: Option<&'a str>,
    pub resource: Option<&'a str>,
    pub subresource: Option<&'a str>,
    pub namespace: Option<&'a str>,
    pub name: Option<&'a str>,
    /// Only where the path names no resource.
    pub path: Option<&'a str>,
    pub status: Option<u16>,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Auth {
    Anonymous,
    Token,
    Certificate,
}

/// Why a response or a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum End {
    Complete,
    ClientClosed,
    /// Cut, since the client did not read it.
    ClientStalled,
    /// apilb answered with a 4xx of its own.
    Refused,
    /// It was open when an access rule came that denies its client.
    Denied,
    BackendCut,
    BackendSilent,
    BackendRemoved,
    NoBackend,
    /// A watch had to leave its backend, and no move was provably safe.
    WatchNotMoved,
    Idle,
    /// The operator closed it.
    Closed,
    /// A tunnel gave way to another address at a connection limit.
    Evicted,
    Shutdown,
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Opens the file anew, so that a reload follows a rotation.
pub(crate) fn open(setting: &AccessLog) -> io::Result<Option<Destination>> {
    Ok(match setting {
        AccessLog::Off => None,
        AccessLog::Stderr => Some(Destination(None)),
        AccessLog::File(path) => Some(Destination(Some(Arc::new(LogFile::open(path)?)))),
    })
}

pub(crate) fn set(destination: Option<Destination>) {
    DESTINATION.store(destination.map(Arc::new));
}

pub(crate) fn is_on() -> bool {
    DESTINATION.load().is_some()
}

/// Why the access log's file is losing lines, if it is.
pub(crate) fn error() -> Option<String> {
    let has_file = DESTINATION.load().as_ref().is_some_and(|destination| destination.0.is_some());
    if has_file { log::ACCESS_FILE.error() } else { None }
}

pub(crate) fn write(entry: &Entry<'_>) {
    let Some(destination) = &*DESTINATION.load() else { return };
    let Ok(serde_json::Value::Object(mut fields)) = serde_json::to_value(entry) else { return };
    fields.retain(|_, value| !value.is_null());
    let now = humantime::format_rfc3339_micros(SystemTime::now());
    let line = match log::format() {
        LogFormat::Text => {
            let mut line = format!("{now}  INFO access");
            fields.iter().for_each(|(name, value)| _ = write!(line, " {name}={value}"));
            line
        }
        LogFormat::Json => {
            let head = [("timestamp", now.to_string()), ("level", "INFO".into()), ("message", "access".into())];
            fields.extend(head.map(|(name, value)| (name.to_owned(), value.into())));
            serde_json::Value::Object(fields).to_string()
        }
    };
    log::write(&line, destination.0.clone());
}

fn milliseconds<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_micros() as f64 / 1000.0)
}

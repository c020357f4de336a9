//! The file as written, for programs that write one. What is left at its default is left out.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Serialize, Serializer};

use super::{AccessLog, Balance, LogFormat, Mode, PoolKind, ProxyVersion, Scheme};
pub use crate::tls::MinVersion;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct File {
    pub workers: Option<usize>,
    pub control_socket: Option<PathBuf>,
    pub admin: Option<Admin>,
    #[serde(skip_serializing_if = "is_default")]
    pub log: Log,
    #[serde(skip_serializing_if = "is_default")]
    pub limits: Limits,
    #[serde(skip_serializing_if = "is_default")]
    pub timeouts: Timeouts,
    pub pools: BTreeMap<String, Pool>,
    pub listeners: BTreeMap<String, Listener>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Admin {
    #[serde(serialize_with = "one_or_list")]
    pub address: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub live_paths: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Log {
    pub level: Option<String>,
    pub format: Option<LogFormat>,
    pub access: Option<AccessLog>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Limits {
    pub connections: Option<usize>,
    pub handshakes: Option<usize>,
    pub header_bytes: Option<usize>,
    pub replay_bytes: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Timeouts {
    pub connect: Option<Span>,
    pub handshake: Option<Span>,
    pub header: Option<Span>,
    pub stream_idle: Option<Span>,
    pub half_closed: Option<Span>,
    pub shutdown_delay: Option<Span>,
    pub shutdown: Option<Span>,
    pub handover: Option<Span>,
    pub removed_backend: Option<Span>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Pool {
    pub kind: Option<PoolKind>,
    pub backends: Vec<Backend>,
    pub ca: Option<PathBuf>,
    pub insecure_skip_verify: Option<bool>,
    pub server_name: Option<String>,
    pub client_ca: Option<PathBuf>,
    pub balance: Option<Balance>,
    pub move_watches: Option<bool>,
    pub send_proxy_protocol: Option<ProxyVersion>,
    pub front_proxy: Option<FrontProxy>,
    #[serde(skip_serializing_if = "is_default")]
    pub health: Health,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Backend {
    Address(String),
    Table { address: String, weight: Option<u32>, backup: Option<bool>, drain: Option<bool> },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct FrontProxy {
    pub cert: PathBuf,
    pub key: PathBuf,
    #[serde(skip_serializing_if = "is_default")]
    pub strip_headers: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Health {
    pub scheme: Option<Scheme>,
    pub path: Option<String>,
    pub port: Option<u16>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
    pub interval: Option<Span>,
    pub timeout: Option<Span>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Listener {
    #[serde(serialize_with = "one_or_list")]
    pub address: Vec<String>,
    pub mode: Option<Mode>,
    pub pool: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub proxy_protocol_from: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub forwarded_for_from: Vec<String>,
    pub min_tls_version: Option<MinVersion>,
    #[serde(skip_serializing_if = "is_default")]
    pub certificates: Vec<Certificate>,
    #[serde(skip_serializing_if = "is_default")]
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Certificate {
    pub cert: PathBuf,
    pub key: PathBuf,
    #[serde(skip_serializing_if = "is_default")]
    pub names: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Route {
    pub names: Vec<String>,
    pub mode: Option<Mode>,
    pub pool: Option<String>,
    pub trusted_by: Option<PathBuf>,
}

/// A duration, written as "1s 500ms".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_duration(self.0))
    }
}

impl Serialize for AccessLog {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Off => false.serialize(serializer),
            Self::Stderr => true.serialize(serializer),
            Self::File(path) => path.serialize(serializer),
        }
    }
}

fn one_or_list<S: Serializer>(items: &[String], serializer: S) -> Result<S::Ok, S::Error> {
    match items {
        [only] => only.serialize(serializer),
        _ => items.serialize(serializer),
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

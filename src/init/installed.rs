//! The choices in the file that is already installed, which a later run keeps.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use toml::{Table, Value};

use crate::config::{DEFAULT_FILE, HostPort};
use crate::text;

const MAX_FILE_BYTES: usize = 1 << 20;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

/// Those of its only pool and listener. The file need not be valid: its keys may be gone.
#[derive(Default)]
pub(super) struct InstalledChoices {
    pub listen: Vec<String>,
    pub backends: Vec<HostPort>,
    pub terminates: bool,
    /// Of pools or of listeners, so that it is not plain which are the cluster's.
    pub has_several: bool,
    /// It has a setting that a reload cannot take away.
    pub needs_handover: bool,
}

impl InstalledChoices {
    pub(super) fn read() -> Self {
        let file = Value::Table(Self::text().parse::<Table>().unwrap_or_default());
        let at = |path: &[&str]| path.iter().try_fold(&file, |value, key| value.get(key));
        let all = |section| at(&[section]).and_then(Value::as_table).into_iter().flat_map(Table::values);
        let only = |section, key| all(section).next().filter(|_| all(section).count() == 1)?.get(key);
        let backends = addresses(only("pools", "backends"));
        Self {
            listen: addresses(only("listeners", "address")),
            backends: backends.iter().filter_map(|backend| backend.parse().ok()).collect(),
            terminates: all("listeners").any(|listener| listener.get("certificates").is_some()),
            has_several: all("listeners").count() > 1 || all("pools").count() > 1,
            needs_handover: at(&["workers"]).or(at(&["log", "format"])).is_some(),
        }
    }

    /// Empty where there is no file.
    pub(super) fn text() -> String {
        text::read(Path::new(DEFAULT_FILE), MAX_FILE_BYTES).unwrap_or_default()
    }

    /// The addresses that its backends stand for, so that none is listed again under its address.
    pub(super) async fn resolve_backends(&self) -> Vec<SocketAddr> {
        let lookup =
            |backend: &HostPort| tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host(backend.to_string()));
        join_all(self.backends.iter().map(lookup)).await.into_iter().flatten().flatten().flatten().collect()
    }
}

fn addresses(value: Option<&Value>) -> Vec<String> {
    match value {
        Some(Value::String(text)) => text.split(',').map(|each| each.trim().to_owned()).collect(),
        Some(Value::Array(items)) => items.iter().flat_map(|item| addresses(Some(item))).collect(),
        Some(Value::Table(backend)) => addresses(backend.get("address")),
        _ => Vec::new(),
    }
}

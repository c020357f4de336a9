//! What a `server` block does, as `stream` and `web` find it.

use std::path::Path;

use ipnet::IpNet;

use super::access::AccessDirectives;
use super::syntax::time;
use super::{NginxImport, Scope};
use crate::config::AccessLog;
use crate::import::notes::NoteKind;
use crate::import::plan::KeyFiles;
use crate::import::source::ImportError;
use crate::import::status_port::StatusPort;

pub(crate) enum ServerRole<'a> {
    Proxy(ProxySettings<'a>),
    /// It only answers health checks, or shows statistics.
    Status(StatusPort),
    /// Nothing that apilb does, for this reason.
    Unsupported(&'static str),
}

#[derive(Default)]
pub(crate) struct ProxySettings<'a> {
    pub access: AccessDirectives<'a>,
    /// `real_ip_header` replaces the address that the rules judge.
    pub address_from_http_header: bool,
    pub pool: usize,
    /// The names of a `map`, each with its pool, or `None` if it is refused.
    pub routes: Vec<(String, Option<usize>)>,
    /// Its `map` has no default, so only `routes` lead anywhere.
    pub refuses_other_names: bool,
    pub live_paths: Vec<String>,
    pub certificate: Option<KeyFiles>,
    pub tls13_only: bool,
    pub proxy_protocol_from: Vec<IpNet>,
    pub forwarded_for_from: Vec<IpNet>,
}

/// The side of a server that faces clients.
#[derive(Clone, Copy)]
pub(crate) struct ListenSide {
    pub tls: bool,
    pub port: u16,
}

/// Carries over what apilb sets once for the process: the connect timeout and the access log.
pub(crate) fn process_settings(scope: &Scope, cx: &mut NginxImport) -> Result<(), ImportError> {
    if let Some(timeout) = scope.take("proxy_connect_timeout") {
        cx.plan.add_connect_timeout(time(timeout)?, timeout, cx.notes);
    }
    let Some(log) = scope.take("access_log").filter(|log| log.arg(0) != "off") else { return Ok(()) };
    let path = Path::new(log.arg(0));
    let is_file = path.is_absolute() && !path.starts_with("/dev") && !log.arg(0).contains('$');
    let target = match log.arg(0) {
        "/dev/null" => return Ok(()),
        _ if is_file && path.parent().is_some_and(Path::is_dir) => AccessLog::File(path.to_owned()),
        _ => AccessLog::Stderr,
    };
    let text = match cx.plan.access_log.get_or_insert(target) {
        AccessLog::File(path) => format!("apilb writes one access log, in its own format, to {}", path.display()),
        _ => "apilb writes one access log, in its own format, to standard error".to_owned(),
    };
    cx.notes.add(NoteKind::Changed, log, text);
    Ok(())
}

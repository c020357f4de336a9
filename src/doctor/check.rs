//! One line of the checklist.

use std::fmt;

use serde::Serialize;

use crate::client::{Cause, Fault, printable};

/// The error is a failed check.
pub type Result<T = Finding> = std::result::Result<T, Fault>;

pub enum Finding {
    Ok(String),
    /// kubectl works, but something could be better.
    Warn(Fault),
    Skip(String),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Name {
    #[serde(rename = "name")]
    Lookup,
    Tcp,
    Tls,
    Http,
    Identity,
    Watch,
    LargeRequest,
    LargeHeader,
    Pod,
    ExecSpdy,
    ExecWebsocket,
    HalfClose,
    IdleWatch,
    IdleExec,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Warn,
    Fail,
    Skip,
}

#[derive(Serialize)]
pub struct Check {
    pub name: Name,
    pub status: Status,
    message: String,
    cause: Option<Cause>,
    fix: Option<String>,
}

impl Check {
    pub fn new(name: Name, result: Result) -> Self {
        let fine =
            |status, message: String| Self { name, status, message: printable(&message), cause: None, fix: None };
        let faulty =
            |status, Fault { cause, message, fix }| Self { name, status, message, cause: Some(cause), fix: Some(fix) };
        match result {
            Ok(Finding::Ok(message)) => fine(Status::Ok, message),
            Ok(Finding::Skip(message)) => fine(Status::Skip, message),
            Ok(Finding::Warn(fault)) => faulty(Status::Warn, fault),
            Err(fault) => faulty(Status::Fail, fault),
        }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Warn => "warn",
            Status::Fail => "FAIL",
            Status::Skip => "skip",
        };
        let name = match self.name {
            Name::Lookup => "name",
            Name::Tcp => "TCP",
            Name::Tls => "TLS",
            Name::Http => "HTTP",
            Name::Identity => "identity",
            Name::Watch => "watch",
            Name::LargeRequest => "large request",
            Name::LargeHeader => "large header",
            Name::Pod => "pod",
            Name::ExecSpdy => "exec SPDY",
            Name::ExecWebsocket => "exec WebSocket",
            Name::HalfClose => "half-close",
            Name::IdleWatch => "idle watch",
            Name::IdleExec => "idle exec",
        };
        writeln!(f, "{status:4}  {name:14}  {}", self.message)?;
        match (self.cause, &self.fix) {
            (Some(cause), Some(fix)) => writeln!(f, "{0:22}cause: {1}\n{0:22}fix: {fix}", "", cause.as_str()),
            _ => Ok(()),
        }
    }
}

//! Turns an nginx or HAProxy file into the apilb configuration that does the same job.
//!
//! Each tool's grammar yields a tree of [`directive::Directive`]s. Its translation fills a [`plan::ConfigPlan`] and marks
//! each directive that it deals with; a last sweep gives every unmarked one a disposition, so none is lost in silence.

#[cfg(test)]
mod access_tests;
mod address;
mod address_set;
mod directive;
pub(crate) mod haproxy;
mod kind;
pub(crate) mod nginx;
mod notes;
mod plan;
mod render;
mod source;
mod status_port;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, ToSocketAddrs};
use std::path::Path;

pub(crate) use notes::{NoteKind, Notes};
pub(crate) use source::{ImportError, printable};

/// The program whose file is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Tool {
    Nginx,
    Haproxy,
}

/// What an import yields.
pub(crate) struct Import {
    /// The configuration's text. `None` when the file balances nothing that apilb can.
    pub config: Option<String>,
    pub notes: Notes,
}

/// What a file can refer to, apart from other files.
#[derive(Clone, Copy)]
pub(crate) struct HostEnvironment {
    pub variable: fn(&str) -> Option<String>,
    pub resolve: fn(&str) -> Vec<IpAddr>,
}

/// Reads `path` and the files that it includes, and translates them.
pub(crate) fn import(tool: Tool, path: &Path, machine: HostEnvironment) -> Result<Import, ImportError> {
    let mut notes = Notes::default();
    let plan = match tool {
        Tool::Nginx => nginx::translate(path, machine, &mut notes)?,
        Tool::Haproxy => haproxy::translate(path, machine, &mut notes)?,
    };
    let config = (!plan.listeners.is_empty()).then(|| render::config(&plan, path, &notes));
    Ok(Import { config, notes })
}

impl HostEnvironment {
    /// This process's environment and resolver.
    pub(crate) const CURRENT: Self = Self {
        variable: |name| std::env::var(name).ok(),
        resolve: |name| (name, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect(),
    };
}

//! nginx's host patterns, as the names that apilb routes by.

use crate::import::address;
use crate::import::directive::Directive;

/// What a server's `server_name` lines match.
#[derive(Default)]
pub(crate) struct ServerNames<'a> {
    pub routable: Vec<String>,
    /// The patterns that apilb cannot match, each with its line.
    pub unroutable: Vec<(&'a Directive, &'a str)>,
    /// One of them is an address, which a client sends as its Host but never as SNI.
    pub has_address: bool,
}

impl<'a> ServerNames<'a> {
    pub(crate) fn read(server: &'a Directive) -> Self {
        let mut names = Self::default();
        for directive in server.named("server_name") {
            for text in &directive.take().args {
                match host_patterns(text) {
                    _ if matches!(text.as_str(), "_" | "") => {}
                    _ if address::network(text).is_some() => names.has_address = true,
                    Some(mut found) => {
                        found.retain(|name| !names.routable.contains(name));
                        names.routable.extend(found);
                    }
                    None => names.unroutable.push((directive, text)),
                }
            }
        }
        names
    }
}

/// The names that one of nginx's host patterns stands for, where apilb can say the same.
pub(crate) fn host_patterns(text: &str) -> Option<Vec<String>> {
    if let Some(regex) = text.strip_prefix('~') {
        return Some(vec![address::server_name_of_regex(regex.trim_start_matches('*'))?]);
    }
    match text.strip_prefix('.') {
        Some(domain) => Some(vec![address::server_name(domain)?, address::server_name(&format!("*.{domain}"))?]),
        None => Some(vec![address::server_name(text)?]),
    }
}

pub(crate) fn unroutable(pattern: &str) -> String {
    format!("apilb matches exact names and `*.` wildcards, so what `{pattern}` matched now fares as any other name")
}

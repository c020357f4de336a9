//! A cluster's URL.

pub(crate) struct ServerUrl {
    pub tls: bool,
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
    /// Host and port as written.
    pub authority: String,
    /// What comes before `/api`, as with Rancher. It does not end in a slash.
    pub prefix: String,
}

impl ServerUrl {
    pub(super) fn parse(url: &str, tls_by_default: bool) -> Result<Self, String> {
        let (scheme, rest) = url.split_once("://").unwrap_or((if tls_by_default { "https" } else { "http" }, url));
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let authority = authority.rsplit('@').next().unwrap_or(authority);
        let bad = || format!("server \"{scheme}://{authority}{path}\" is not a URL like https://host:6443");
        let uri: http::Uri = format!("{scheme}://{authority}{path}").parse().map_err(|_| bad())?;
        let (tls, host) = match (uri.scheme_str(), uri.host()) {
            (Some(scheme @ ("https" | "http")), Some(host)) if !host.is_empty() => (scheme == "https", host),
            _ => return Err(bad()),
        };
        let default_port = if tls { 443 } else { 80 };
        Ok(Self {
            tls,
            port: if authority == host { default_port } else { uri.port_u16().ok_or_else(bad)? },
            host: host.trim_matches(['[', ']']).into(),
            authority: authority.into(),
            prefix: uri.path().trim_end_matches('/').into(),
        })
    }
}

impl std::fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}://{}{}", if self.tls { "https" } else { "http" }, self.authority, self.prefix)
    }
}

//! The forward proxy that `proxy-url` or `$HTTPS_PROXY` names: HTTP CONNECT or SOCKS5.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{Request, StatusCode};
use http_body_util::Empty;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use tokio_socks::tcp::Socks5Stream;

use super::server_url::ServerUrl;
use crate::net::Socket;

type TunnelError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) struct ForwardProxy {
    pub host: String,
    pub port: u16,
    socks: bool,
    login: Option<(String, String)>,
}

impl ForwardProxy {
    /// The kubeconfig wins. As in Go's `http.ProxyFromEnvironment`, the environment
    /// does not apply to loopback or to `$NO_PROXY`.
    pub(crate) fn choose(
        proxy_url: Option<&str>,
        server: &ServerUrl,
        environment: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, String> {
        let variable = |name: &str| {
            [name.to_uppercase(), name.into()].iter().filter_map(|name| environment(name)).find(|text| !text.is_empty())
        };
        let inherited = if is_exempt(server, &variable("no_proxy").unwrap_or_default()) {
            None
        } else {
            variable(if server.tls { "https_proxy" } else { "http_proxy" })
        };
        proxy_url.or(inherited.as_deref()).map(Self::parse).transpose()
    }

    fn parse(url: &str) -> Result<Self, String> {
        let bad = || "proxy-url or $HTTPS_PROXY must look like http://host:port or socks5://host:port".to_owned();
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let socks = match scheme {
            "http" => false,
            "socks5" | "socks5h" => true,
            _ => return Err(bad()),
        };
        let ServerUrl { host, port, authority, .. } = ServerUrl::parse(rest, false).map_err(|_| bad())?;
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = rest.rsplit_once('@').map(|(login, _)| login.split_once(':').unwrap_or((login, "")));
        let port = if socks && !authority.ends_with(&format!(":{port}")) { 1080 } else { port };
        Ok(Self { host, port, socks, login: login.map(|(name, password)| (decode(name), decode(password))) })
    }

    /// Asks the proxy, at the other end of `socket`, for a connection to the server.
    pub(crate) async fn tunnel(&self, socket: &mut Socket, server: &ServerUrl) -> Result<(), TunnelError> {
        if self.socks { self.socks5_connect(socket, server).await } else { self.http_connect(socket, server).await }
    }

    /// Uses hyper itself, because hyper-util's `Tunnel` does not tell the status of a refusal.
    async fn http_connect(
        &self,
        socket: &mut Socket,
        ServerUrl { host, port, .. }: &ServerUrl,
    ) -> Result<(), TunnelError> {
        let address = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let mut request = Request::connect(&address).header(HOST, &address);
        if let Some((name, password)) = &self.login {
            let login = BASE64_STANDARD.encode(format!("{name}:{password}"));
            request = request.header(PROXY_AUTHORIZATION, format!("Basic {login}"));
        }
        let (mut sender, connection) =
            http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(socket)).await?;
        let mut response = std::pin::pin!(sender.send_request(request.body(Empty::<Bytes>::new())?));
        // The client speaks first in a tunnel, so hyper cannot have read past the response.
        let response = tokio::select! {
            response = &mut response => response?,
            _ = connection => response.await?,
        };
        match response.status() {
            StatusCode::OK => Ok(()),
            status => Err(format!("it answered {:?} {status}", response.version()).into()),
        }
    }

    async fn socks5_connect(&self, socket: &mut Socket, server: &ServerUrl) -> Result<(), TunnelError> {
        let target = (&*server.host, server.port);
        match &self.login {
            Some((name, password)) => {
                Socks5Stream::connect_with_password_and_socket(socket, target, name, password).await?
            }
            None => Socks5Stream::connect_with_socket(socket, target).await?,
        };
        Ok(())
    }
}

/// Follows Go's `httpproxy.useProxy`.
fn is_exempt(server: &ServerUrl, no_proxy: &str) -> bool {
    let (host, ip) = (server.host.to_lowercase(), server.host.parse::<IpAddr>().ok());
    let matches = |entry: &str| {
        let entry = entry.trim();
        let entry = entry.strip_suffix(&format!(":{}", server.port)).unwrap_or(entry).trim_matches(['[', ']']);
        match (entry.parse::<IpNet>(), entry.trim_start_matches('*')) {
            (Ok(network), _) => ip.is_some_and(|ip| network.contains(&ip)),
            (_, "") => entry == "*",
            (_, suffix) if suffix.starts_with('.') => host.ends_with(suffix),
            (_, name) => host == name || host.ends_with(&format!(".{name}")),
        }
    };
    host == "localhost" || ip.is_some_and(|ip| ip.is_loopback()) || no_proxy.to_lowercase().split(',').any(matches)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environment_applies_as_in_go() {
        for (url, no_proxy, proxied) in [
            ("api.corp.test", "", true),
            ("127.0.0.9:6443", "", false),
            ("api.corp.test", "*", false),
            ("api.corp.test", "other, corp.test", false),
            ("corp.test", ".corp.test", true),
            ("notcorp.test", "corp.test", true),
            ("api.corp.test:6443", "corp.test:443", true),
            ("192.0.2.7:6443", "192.0.2.0/24", false),
        ] {
            let environment = |name: &str| match name {
                "https_proxy" => Some("proxy.test:3128".into()),
                "NO_PROXY" => Some(no_proxy.into()),
                _ => None,
            };
            let proxy = ForwardProxy::choose(None, &ServerUrl::parse(url, true).unwrap(), environment).unwrap();
            assert_eq!(proxy.map(|proxy| proxy.port), proxied.then_some(3128), "{url} with {no_proxy:?}");
        }
    }
}

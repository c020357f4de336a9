//! The forward proxy that `proxy-url` or `$HTTPS_PROXY` puts before the path: HTTP CONNECT or SOCKS5.

use std::io;
use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::kubeconfig::{Error, Server};
use crate::net::Socket;

const MAX_ANSWER: usize = 16 * 1024;

pub struct Proxy {
    pub host: String,
    pub port: u16,
    socks: bool,
    login: Option<(String, String)>,
}

impl Proxy {
    /// Follows Go: the kubeconfig wins, and the environment does not apply to loopback or to `$NO_PROXY`.
    pub fn choose(
        written: Option<&str>,
        server: &Server,
        environment: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, Error> {
        let variable = |name: &str| {
            [name.to_uppercase(), name.into()].iter().filter_map(|name| environment(name)).find(|text| !text.is_empty())
        };
        let inherited = variable(if server.tls { "https_proxy" } else { "http_proxy" })
            .filter(|_| !is_exempt(server, &variable("no_proxy").unwrap_or_default()));
        written.or(inherited.as_deref()).map(Self::parse).transpose()
    }

    fn parse(url: &str) -> Result<Self, Error> {
        let bad = || Error("proxy-url or $HTTPS_PROXY must look like http://host:port or socks5://host:port".into());
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let socks = match scheme {
            "http" => false,
            "socks5" | "socks5h" => true,
            _ => return Err(bad()),
        };
        let Server { host, port, authority, .. } = Server::parse(rest, false).map_err(|_| bad())?;
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = rest.rsplit_once('@').map(|(login, _)| login.split_once(':').unwrap_or((login, "")));
        let port = if socks && !authority.ends_with(&format!(":{port}")) { 1080 } else { port };
        Ok(Self { host, port, socks, login: login.map(|(name, password)| (decode(name), decode(password))) })
    }

    /// Asks the proxy, at the other end of `socket`, for a connection to the server.
    pub async fn tunnel(&self, socket: &mut Socket, server: &Server) -> io::Result<()> {
        if self.socks { self.ask_socks(socket, server).await } else { self.ask_http(socket, server).await }
    }

    async fn ask_http(&self, socket: &mut Socket, Server { host, port, .. }: &Server) -> io::Result<()> {
        let address = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let login = self.login.as_ref().map_or_else(String::new, |(name, password)| {
            format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(format!("{name}:{password}")))
        });
        socket.write_all(format!("CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n{login}\r\n").as_bytes()).await?;
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_ANSWER {
            head.push(socket.read_u8().await?);
        }
        let head = String::from_utf8_lossy(&head);
        let status = head.lines().next().unwrap_or_default();
        require(status.split(' ').nth(1) == Some("200"), format!("it answered {status}"))
    }

    async fn ask_socks(&self, socket: &mut Socket, server: &Server) -> io::Result<()> {
        let counted = |text: &str| {
            let length = u8::try_from(text.len()).map_err(|_| io::Error::other("a name is too long for SOCKS5"))?;
            io::Result::Ok([&[length], text.as_bytes()].concat())
        };
        socket.write_all(if self.login.is_some() { &[5, 2, 0, 2] } else { &[5, 1, 0] }).await?;
        match (socket.read_u16().await?, &self.login) {
            (0x0500, _) => {}
            (0x0502, Some((name, password))) => {
                socket.write_all(&[vec![1], counted(name)?, counted(password)?].concat()).await?;
                require(socket.read_u16().await? & 0xff == 0, "it refused the password".into())?;
            }
            _ => return Err(io::Error::other("it wants a login, or does not speak SOCKS5")),
        }
        let address = match server.host.parse() {
            Ok(IpAddr::V4(ip)) => [&[1][..], &ip.octets()].concat(),
            Ok(IpAddr::V6(ip)) => [&[4][..], &ip.octets()].concat(),
            Err(_) => [vec![3], counted(&server.host)?].concat(),
        };
        socket.write_all(&[&[5, 1, 0][..], &address, &server.port.to_be_bytes()].concat()).await?;
        let [_, reply, _, address_kind] = socket.read_u32().await?.to_be_bytes();
        require(reply == 0, format!("it answered with SOCKS5 error {reply}"))?;
        let address_length = match address_kind {
            1 => 4,
            4 => 16,
            _ => socket.read_u8().await?.into(),
        };
        socket.read_exact(&mut vec![0; address_length + 2]).await.map(drop)
    }
}

fn require(holds: bool, otherwise: String) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::other(otherwise)) }
}

fn is_exempt(server: &Server, no_proxy: &str) -> bool {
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
            let proxy = Proxy::choose(None, &Server::parse(url, true).unwrap(), environment).unwrap();
            assert_eq!(proxy.map(|proxy| proxy.port), proxied.then_some(3128), "{url} with {no_proxy:?}");
        }
    }
}

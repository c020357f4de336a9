//! The answer to plain HTTP on a TLS port.

use std::net::SocketAddr;

use http::uri::{Authority, PathAndQuery};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::peek::more;
use crate::net::Socket;
use crate::proxy::timing::PLAIN_HTTP_TIMEOUT;

/// Only the URL is wanted from the request, and it can do without.
const MAX_HEAD: usize = 8 * 1024;
const MAX_HOST: usize = 260;

/// Sends a 400 that gives the https URL. Returns that URL without its path, which may hold a secret.
pub(crate) async fn answer(mut socket: Socket, local: SocketAddr) -> String {
    let complete = |bytes: &[u8]| {
        bytes.len() >= MAX_HEAD
            || bytes.windows(3).any(|end| matches!(end, b"\n\r\n" | [b'\n', b'\n', _] | [_, b'\n', b'\n']))
    };
    let _ = timeout(PLAIN_HTTP_TIMEOUT, async { while !complete(socket.unread()) && more(&mut socket).await {} }).await;
    let head = String::from_utf8_lossy(&socket.unread()[..socket.unread().len().min(MAX_HEAD)]);
    let origin = origin(&head, local);
    let response = response(&head, &origin);

    // Closing with bytes unread would reset the connection, and could take the answer with it.
    let finish = async {
        socket.write_all(response.as_bytes()).await?;
        socket.shutdown().await?;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    let _ = timeout(PLAIN_HTTP_TIMEOUT, finish).await;
    origin
}

fn origin(head: &str, local: SocketAddr) -> String {
    let host =
        header(head, "host").filter(|host| host.len() <= MAX_HOST).and_then(|host| host.parse::<Authority>().ok());
    match host {
        Some(host) => format!("https://{}:{}", host.host(), host.port_u16().unwrap_or(local.port())),
        None => format!("https://{}", SocketAddr::new(local.ip().to_canonical(), local.port())),
    }
}

fn response(head: &str, origin: &str) -> String {
    let path = head.split_ascii_whitespace().nth(1).filter(|path| path.starts_with('/') && path.is_ascii());
    let path = path.filter(|path| path.parse::<PathAndQuery>().is_ok()).unwrap_or("/");
    let sentence = format!("This port speaks HTTPS, and the request was plain HTTP. Use {origin}{path}");
    // kubectl prints the message of a Status, where it would drop a text.
    let (kind, body) = if header(head, "accept").is_some_and(|accept| accept.contains("application/json")) {
        let status = serde_json::json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {},
            "status": "Failure", "reason": "BadRequest", "code": 400, "message": sentence,
        });
        ("application/json", format!("{status}\n"))
    } else {
        ("text/plain; charset=utf-8", format!("{sentence}\n"))
    };
    format!(
        "HTTP/1.1 400 Bad Request\r\nContent-Type: {kind}\r\nX-Content-Type-Options: nosniff\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if head.starts_with("HEAD ") { "" } else { &body },
    )
}

fn header<'a>(head: &'a str, wanted: &str) -> Option<&'a str> {
    let mut fields = head.lines().skip(1).take_while(|line| !line.is_empty()).filter_map(|line| line.split_once(':'));
    fields.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value.trim())
}

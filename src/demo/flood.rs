//! A staged flood: a DaemonSet that lists a large namespace from every node, again and again, while an administrator
//! makes small requests. It goes only to the demo's own proxy, and stops by itself.

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::Request;
use http::header::{RETRY_AFTER, USER_AGENT};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ClientConfig;
use serde_json::{Value, json};
use tokio::net::TcpSocket;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::pki::{PemPair, Pki};
use super::resource::{ObjectKey, ResourceKind};
use crate::tls::{self, KeyPair, LoadError, Roots};

const NODES: u8 = 90;
const OBJECTS: usize = 300;
/// Together over the 1 MiB from which a list counts as costly.
const OBJECT_BYTES: usize = 4000;
/// The nodes start one after another, as a rollout's pods do.
const START_INTERVAL: Duration = Duration::from_millis(20);
const RECONNECT_DELAY: Duration = Duration::from_secs(1);

/// Asks for one path again and again, on a connection of its own.
struct Poller {
    source: Ipv4Addr,
    tls: Arc<ClientConfig>,
    user_agent: &'static str,
    path: &'static str,
    interval: Duration,
}

/// The namespace `bulk`, with its ConfigMaps.
pub(crate) fn objects() -> impl Iterator<Item = (ObjectKey, Value)> {
    let namespace = (ObjectKey::new(ResourceKind::Namespaces, "", "bulk"), json!({ "status": { "phase": "Active" } }));
    let maps = (0..OBJECTS).map(|number| {
        let key = ObjectKey::new(ResourceKind::ConfigMaps, "bulk", &format!("rules-{number}"));
        (key, json!({ "data": { "rules": "x".repeat(OBJECT_BYTES) } }))
    });
    maps.chain([namespace])
}

pub(crate) fn run(
    pki: &Pki,
    proxy: SocketAddr,
    duration: Duration,
) -> Result<impl Future<Output = ()> + use<>, LoadError> {
    let roots = Arc::new(Roots::parse(pki.ca.as_bytes())?);
    let config = |PemPair { cert, key }: &PemPair| {
        KeyPair::parse(cert.as_bytes(), key.as_bytes())
            .map(|pair| tls::client_config(Some(&roots), Some(&pair), &[b"h2"]))
    };
    let agent = config(&pki.agent)?;
    let bystander = Poller {
        source: Ipv4Addr::LOCALHOST,
        tls: config(&pki.admin)?,
        user_agent: "dashboard/v2.0",
        path: "/api/v1/namespaces/default/pods/box",
        interval: Duration::from_millis(200),
    };
    let nodes = (1..=NODES).map(move |node| Poller {
        source: Ipv4Addr::new(127, 0, 1, node),
        tls: agent.clone(),
        user_agent: "log-agent/v1.4.2",
        path: "/api/v1/namespaces/bulk/configmaps",
        interval: Duration::ZERO,
    });
    let pollers = [bystander].into_iter().chain(nodes).zip(0..).map(move |(poller, turn)| async move {
        sleep(START_INTERVAL * turn).await;
        // The proxy logs whatever goes wrong.
        while poller.poll(proxy).await.is_err() {
            sleep(RECONNECT_DELAY).await;
        }
    });
    Ok(async move { drop(timeout(duration, join_all(pollers)).await) })
}

impl Poller {
    /// Honours `Retry-After`, as client-go does. Ends only with an error.
    async fn poll(&self, proxy: SocketAddr) -> Result<(), Box<dyn Error + Send + Sync>> {
        let socket = TcpSocket::new_v4()?;
        socket.set_nodelay(true)?;
        socket.bind((self.source, 0).into())?;
        let stream =
            TlsConnector::from(self.tls.clone()).connect(proxy.ip().into(), socket.connect(proxy).await?).await?;
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        loop {
            let request = Request::get(format!("https://{proxy}{}", self.path)).header(USER_AGENT, self.user_agent);
            let (head, mut body) = sender.send_request(request.body(Empty::<Bytes>::new())?).await?.into_parts();
            while body.frame().await.transpose()?.is_some() {}
            let retry_after = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
            let pause = if head.status.is_success() { self.interval } else { RECONNECT_DELAY };
            sleep(retry_after.map_or(pause, Duration::from_secs)).await;
        }
    }
}

//! Opens connections to backends for clients' traffic.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::failure::Failure;
use crate::net::descriptors::{self, Purpose};
use crate::net::{self, Socket, UpstreamTls};
use crate::upstream::backend::{Backend, BackendState};
use crate::upstream::dial::{Dialer, reported};
use crate::upstream::pool::Pool;
use crate::upstream::settings::PoolSettings;
use crate::upstream::tcp;
use crate::upstream::timing::UNREACHABLE_TIMEOUT;

/// `client` and `local` are the ends of the client's connection, for pools that send a PROXY header.
pub(crate) async fn passthrough(
    pool: &Pool,
    backend: &Backend,
    client: SocketAddr,
    local: SocketAddr,
) -> Result<TcpStream, Failure> {
    let settings = Arc::clone(&pool.settings());
    unless_unreachable(pool, backend, async {
        let mut stream = for_traffic(&settings, backend).await?;
        tcp::send_proxy_header(&mut stream, settings.config.send_proxy_protocol, client, local)
            .await
            .map_err(Failure::connect)?;
        Ok(stream)
    })
    .await
}

pub(super) async fn tls(settings: &PoolSettings, backend: &Backend, dialer: &Dialer) -> Result<UpstreamTls, Failure> {
    let socket = Socket::new(for_traffic(settings, backend).await?);
    let name = settings.server_name(&backend.name);
    let mut stream = dialer
        .handshake(socket, backend.address, &name, settings.timeouts.handshake)
        .await
        .map_err(|failure| reported(*failure))?;
    stream.get_mut().1.set_buffer_limit(Some(net::BLOCK));
    Ok(stream)
}

/// Gives up early on a backend that is unreachable, and has any failure probed at once.
pub(super) async fn unless_unreachable<T>(
    pool: &Pool,
    backend: &Backend,
    attempt: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let unreachable = async {
        sleep(UNREACHABLE_TIMEOUT).await;
        pool.wait_until(|| backend.probed() == BackendState::Unreachable).await;
    };
    let result = tokio::select! {
        biased;
        result = attempt => result,
        () = unreachable => Err(Failure::connect(io::ErrorKind::TimedOut)),
    };
    if let Err(failure) = &result {
        if matches!(failure, Failure::Connect(error) if error.kind() == io::ErrorKind::ConnectionRefused) {
            backend.doubt_process();
        }
        backend.request_probe();
    }
    result
}

async fn for_traffic(settings: &PoolSettings, backend: &Backend) -> Result<TcpStream, Failure> {
    let stream = tcp::connect(backend.address, settings.timeouts.connect).await.map_err(Failure::connect)?;
    if !descriptors::may_keep(&stream, Purpose::Backend) {
        return Err(Failure::connect(io::Error::from_raw_os_error(libc::EMFILE)));
    }
    Ok(stream)
}

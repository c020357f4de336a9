//! One stand-in apiserver: its socket, TLS, and HTTP/1.1 or HTTP/2 with a real apiserver's limits.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use http::StatusCode;
use http_body::Body;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::api;
use super::auth::Authenticator;
use super::cpu::Cpu;
use super::reply::{self, ApiError};
use super::request::ApiRequest;
use super::store::Store;

const MAX_CONCURRENT_STREAMS: u32 = 100;
const MAX_HEADER_BYTES: u32 = 1 << 20;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Thousands of clients may connect at once. The kernel lowers this to its own limit.
const BACKLOG: u32 = 16_384;
/// From the start of one stand-in's restart to the next one's.
const RESTART_INTERVAL: Duration = Duration::from_secs(6);
/// How long one that restarts fails `/readyz` before it stops, as with `--shutdown-delay-duration`.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(2);
const DOWNTIME: Duration = Duration::from_secs(2);

pub(crate) struct StandIn {
    /// Sent in each response's `X-Stand-In` header, so that the balancing can be seen.
    pub number: u16,
    pub tls: Arc<ServerConfig>,
    pub authenticator: Arc<Authenticator>,
    pub store: Arc<Store>,
    /// Without one, it answers as fast as it can.
    pub cpu: Option<Cpu>,
}

/// One run of a stand-in, from a start to its stop.
#[derive(Default)]
struct Run {
    is_stopping: AtomicBool,
    /// Ends each of its connections.
    stopped: CancellationToken,
}

impl StandIn {
    /// Serves on a free port, on the current runtime. With `restarts_among`, it takes turns with so many to restart.
    pub(crate) fn spawn(self, restarts_among: Option<u16>) -> io::Result<SocketAddr> {
        let listener = listen((Ipv4Addr::LOCALHOST, 0).into())?;
        let (address, this) = (listener.local_addr()?, Arc::new(self));
        match restarts_among {
            Some(count) => drop(tokio::spawn(this.restart_in_turn(listener, count))),
            None => drop(tokio::spawn(this.accept(listener, Arc::default()))),
        }
        Ok(address)
    }

    async fn restart_in_turn(self: Arc<Self>, mut listener: TcpListener, count: u16) -> io::Result<()> {
        let (address, mut turn) = (listener.local_addr()?, Instant::now() + RESTART_INTERVAL * self.number.into());
        loop {
            let run = Arc::new(Run::default());
            let shut_down = async {
                sleep_until(turn).await;
                run.is_stopping.store(true, Relaxed);
                sleep(SHUTDOWN_DELAY).await;
            };
            tokio::select! { () = self.clone().accept(listener, run.clone()) => {}, () = shut_down => {} }
            run.stopped.cancel();
            sleep(DOWNTIME).await;
            (listener, turn) = (listen(address)?, turn + RESTART_INTERVAL * count.into());
        }
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, run: Arc<Run>) {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => drop(tokio::spawn(
                    run.stopped.clone().run_until_cancelled_owned(self.clone().serve(socket, run.clone())),
                )),
                // Out of descriptors, most likely, and closing connections will free some.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    /// An error ends this connection and nothing else. The proxy is the one to report it.
    async fn serve(self: Arc<Self>, socket: TcpStream, run: Arc<Run>) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let stream = timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(self.tls.clone()).accept(socket)).await??;
        let cert = Arc::new(self.authenticator.verify(stream.get_ref().1.peer_certificates()));
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        let service = service_fn(|mut request: ApiRequest| {
            let (this, cert) = (self.clone(), cert.clone());
            let is_unready = run.is_stopping.load(Relaxed) && request.uri().path() == "/readyz";
            request.extensions_mut().insert(run.stopped.clone());
            async move {
                let answer = async {
                    if is_unready {
                        let mut response = reply::full(reply::TEXT, "[-]shutdown failed: reason withheld\n");
                        *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
                        return Ok(response);
                    }
                    api::route(this.authenticator.authenticate(&cert, request.headers())?, request, &this.store).await
                };
                let mut response = answer.await.unwrap_or_else(ApiError::into_response);
                if let Some(cpu) = &this.cpu {
                    cpu.encode(response.body().size_hint().lower()).await;
                }
                response.headers_mut().insert("x-stand-in", this.number.into());
                Ok::<_, Infallible>(response)
            }
        });
        let served = if is_http2 {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.max_concurrent_streams(MAX_CONCURRENT_STREAMS).max_header_list_size(MAX_HEADER_BYTES);
            builder.max_pending_accept_reset_streams(10_000);
            builder.serve_connection(TokioIo::new(stream), service).await
        } else {
            let mut builder = http1::Builder::new();
            builder.max_buf_size(MAX_HEADER_BYTES as usize).max_headers(1000);
            builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await
        };
        served.map_err(io::Error::other)
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

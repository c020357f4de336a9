//! The admin port: health, status and metrics, read-only, in plain HTTP. The health port is the same without the pages.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method, Response, StatusCode};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

use super::listen_socket::ListenSocket;
use super::process::{Process, ProcessPhase};
use super::status::StatusReport;
use super::{metrics, page};
use crate::config::AdminPort;
use crate::net::{Task, spawn_task};
use crate::work::{Denial, DenialEffect};

/// A newer connection pushes out the oldest, so that stalled ones cannot keep a health check from its answer.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn serve(process: Rc<Process>, socket: Rc<ListenSocket>) {
    let mut open = AdminConnections(VecDeque::new());
    loop {
        let (stream, peer) = socket.accept().await;
        let config = process.config();
        let Some(port) = config.admin.iter().position(|port| port.addresses.contains(&socket.key.address)) else {
            continue;
        };
        if !config.admin[port].filter.admits(peer.ip()) {
            Denial::Address.report(DenialEffect::Refused, peer, "admin", None, None);
            continue;
        }
        let Ok(stream) = tokio::net::TcpStream::from_std(stream) else { continue };
        let (process, is_loopback) = (process.clone(), socket.address.ip().to_canonical().is_loopback());
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(
                &process,
                &config.admin[port],
                is_loopback,
                request.method(),
                request.uri().path(),
            )))
        });
        // One request a connection, so that after a handover no scraper stays with the old process.
        let connection = Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(64 * 1024)
            .serve_connection(TokioIo::new(stream), service);
        open.0.retain(|task| !task.is_finished());
        if open.0.len() >= MAX_CONNECTIONS {
            open.0.pop_front();
        }
        open.0.push_back(spawn_task(async { drop(tokio::time::timeout(CONNECTION_TIMEOUT, connection).await) }));
        // Lets this connection be answered before a flood of newer ones can push it out.
        tokio::task::yield_now().await;
    }
}

/// When the port closes, requests that it has accepted are still answered.
struct AdminConnections(VecDeque<Task>);

impl Drop for AdminConnections {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|task| drop(task.detach()));
    }
}

fn answer(process: &Process, port: &AdminPort, is_loopback: bool, method: &Method, path: &str) -> Response<String> {
    const TEXT: &str = "text/plain; charset=utf-8";
    let status = || {
        let mut status = StatusReport::of(process);
        if !port.show_users.unwrap_or(is_loopback) {
            status.hide_users();
        }
        status
    };
    let readiness = |is_ready| match (process.phase.get(), is_ready) {
        (ProcessPhase::Stopping, _) => plain(StatusCode::SERVICE_UNAVAILABLE, TEXT, "shutting down\n"),
        (ProcessPhase::Serving, true) => plain(StatusCode::OK, TEXT, "ok\n"),
        (ProcessPhase::Serving, false) => plain(StatusCode::SERVICE_UNAVAILABLE, TEXT, "no backend is ready\n"),
    };
    let mut response = match path {
        // HAProxy's health checks use OPTIONS unless told otherwise.
        _ if !matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS) => {
            let mut response = plain(StatusCode::METHOD_NOT_ALLOWED, TEXT, "this port is read-only\n");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD, OPTIONS"));
            response
        }
        _ if matches!(path, "/livez" | "/healthz") || port.live_paths.contains(path) => {
            if process.is_live() {
                plain(StatusCode::OK, TEXT, "ok\n")
            } else {
                plain(StatusCode::SERVICE_UNAVAILABLE, TEXT, "shutting down\n")
            }
        }
        "/readyz" => readiness(process.is_ready()),
        _ if let Some(name) = path.strip_prefix("/readyz/") => {
            match process.pool(name).filter(|pool| !pool.is_closed()) {
                Some(pool) => readiness(pool.has_backend_in_service()),
                None => plain(StatusCode::NOT_FOUND, TEXT, "no such pool\n"),
            }
        }
        _ if !port.has_pages => plain(StatusCode::NOT_FOUND, TEXT, "not found\n"),
        "/status" => plain(StatusCode::OK, "application/json", format!("{:#}\n", serde_json::json!(status()))),
        "/metrics" => match metrics::render(&StatusReport::of(process), &process.pools()) {
            Ok(text) => plain(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text),
            Err(error) => plain(StatusCode::INTERNAL_SERVER_ERROR, TEXT, format!("{error}\n")),
        },
        "/" => page::respond(&status()),
        _ => plain(StatusCode::NOT_FOUND, TEXT, "try /, /status, /metrics, /readyz or /livez\n"),
    };
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn plain(status: StatusCode, content_type: &'static str, body: impl Into<String>) -> Response<String> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

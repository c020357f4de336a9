//! Asks one backend how it is, and finds out whether the process that answers is still the same.

use std::future::pending;
use std::io;
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use http::header::AUTHORIZATION;
use http::{Request, StatusCode};
use http_body_util::Full;
use tokio::time::{Instant, timeout};

use super::liveness::Pinger;
use crate::config::{PoolKind, Scheme};
use crate::failure::{BackendHandshake, Failure};
use crate::k8s::identity::User;
use crate::k8s::status::is_shutdown_answer;
use crate::net::descriptors;
use crate::upstream::dial::{self, Dialer};
use crate::upstream::observation::{Observation, ProbeResult};
use crate::upstream::session::{OWN_USER, ProbeSession, ProbeTarget, WholeResponse, stays_open};
use crate::upstream::settings::PoolSettings;
use crate::upstream::timing::{LATE_PROBE_TIMEOUT, PROBE_IDENTITY_RETRY, SLOW_PROBE_TIMEOUT};

/// A request that is on its way. It gives its connection back with the answer.
type Exchange = LocalBoxFuture<'static, hyper::Result<(ProbeSession, WholeResponse)>>;

pub(crate) struct Prober {
    settings: Arc<PoolSettings>,
    target: ProbeTarget,
    session: Option<ProbeSession>,
    /// A probe on the connection that gave the latest answer. It is kept when we stop waiting, since its late answer
    /// proves that the process is the same.
    outstanding: Option<Exchange>,
    pinger: Pinger,
    lost_connection: bool,
    /// The last connection that closed had carried only one answer.
    closes_each: bool,
    /// The probe has connected, and waits for the TLS handshake.
    in_handshake: bool,
    /// It names itself with the front-proxy certificate, since the backend takes no anonymous requests.
    as_user: bool,
    other_identity_failed: Option<Instant>,
}

impl Prober {
    pub(crate) fn new(settings: Arc<PoolSettings>, mut target: ProbeTarget) -> Self {
        target.address.set_port(settings.config.health.port.unwrap_or(target.name.port));
        Self {
            settings,
            target,
            session: None,
            outstanding: None,
            pinger: Pinger::Closed,
            lost_connection: false,
            closes_each: false,
            in_handshake: false,
            as_user: false,
            other_identity_failed: None,
        }
    }

    /// Keeps its connections for as long as they are valid.
    pub(crate) fn configure(&mut self, settings: Arc<PoolSettings>) {
        if Arc::ptr_eq(&settings.dialers, &self.settings.dialers) {
            self.settings = settings;
        } else {
            *self = Self::new(settings, self.target.clone());
        }
    }

    pub(crate) async fn probe(&mut self) -> ProbeResult {
        let (settings, target) = (self.settings.clone(), self.target.clone());
        let (limit, slow_limit) = (settings.probe_timeout, SLOW_PROBE_TIMEOUT.max(settings.probe_timeout));
        let mut pinger = std::mem::take(&mut self.pinger);
        self.in_handshake = false;
        let mut result = tokio::select! {
            biased;
            result = timeout(slow_limit, self.ask()) => result.unwrap_or_else(|_| {
                ProbeResult::new(Observation::Failed, format!("it lives, but gave no answer in {slow_limit:?}"))
            }),
            () = pinger.until_silent(&settings, &target) => {
                ProbeResult::new(Observation::Silent, format!("no answer to probes or pings in {limit:?}"))
            }
        };
        if self.in_handshake {
            let name = settings.server_name(&target.name);
            let dialled =
                BackendHandshake { address: target.address, name: &name.to_str(), ours: None, alpn: &[], asked: false };
            result.failed_handshake = Some(Arc::new(dialled.stalled(limit)));
        }
        if result.observation.is_answer()
            && let Some(abandoned) = self.outstanding.take()
        {
            let late = timeout(LATE_PROBE_TIMEOUT, abandoned).await;
            result.is_same_process = matches!(late, Ok(Ok((session, _))) if !session.is_closed());
        }
        // Another port may belong to another process.
        result.is_same_process &= target.address.port() == target.name.port;
        result.lost_connection = std::mem::take(&mut self.lost_connection);
        if !result.lost_connection && result.observation != Observation::Silent {
            self.pinger = pinger;
        }
        result
    }

    /// See `Pinger::ping`.
    pub(crate) async fn ping(&mut self) -> Option<bool> {
        self.pinger.ping(&self.settings, &self.target).await
    }

    pub(crate) fn has_lost_connection(&self) -> bool {
        self.lost_connection
    }

    /// Fills the time between probes. It ends early when the probe's connection closes, the first sign of a crash.
    pub(crate) async fn idle(&mut self) {
        let Some(session) = &mut self.session else { return pending().await };
        let prepare = async {
            self.pinger.ensure_open(&self.settings, &self.target).await;
            pending().await
        };
        tokio::select! { () = session.closed() => {}, () = prepare => {} }
        let answers = session.answers;
        self.session = None;
        self.note_close(answers);
        if self.closes_each {
            pending().await
        }
    }

    /// Some servers close after each answer without saying so. That is no sign of a restart, nor a reason to probe.
    fn note_close(&mut self, answers: u32) {
        let did_so_before = std::mem::replace(&mut self.closes_each, answers < 2);
        self.lost_connection |= !(did_so_before && self.closes_each);
    }

    async fn ask(&mut self) -> ProbeResult {
        let scheme = self.settings.config.health.scheme;
        if scheme == Scheme::Tcp {
            let connected = self.target.connect(&self.settings).await;
            return connected.map_or_else(failed, |_| ProbeResult::new(Observation::Ready, "it accepts connections"));
        }
        let reused = self.ask_on_open_connection().await;
        let is_same_process = reused.is_some();
        let mut answer = match reused {
            Some(answer) => Ok(answer),
            None => self.ask_on_new_connection(self.as_user).await.map(|(session, answer)| self.keep(session, answer)),
        };
        if answer.as_ref().is_ok_and(is_refusal)
            && let Some(other) = self.ask_as_other_identity().await
        {
            answer = Ok(other);
        }
        if scheme == Scheme::Http
            && answer.as_ref().map_or_else(Failure::may_have_acted, |answer| answer.status() == StatusCode::BAD_REQUEST)
            && let Some(failure) = dial::wants_tls(self.target.address, self.settings.probe_timeout).await
        {
            return failed(Failure::Handshake(Arc::new(failure)));
        }
        ProbeResult { is_same_process, ..answer.map_or_else(failed, |answer| interpret(&answer, &self.settings)) }
    }

    async fn ask_on_open_connection(&mut self) -> Option<WholeResponse> {
        let session = self.session.take()?;
        let (answers, exchange) = (session.answers, self.exchange(session, self.as_user));
        let result = self.outstanding.insert(exchange).await;
        self.outstanding = None;
        if result.is_err() {
            self.note_close(answers);
        }
        result.ok().map(|(session, answer)| self.keep(session, answer))
    }

    async fn ask_on_new_connection(&mut self, as_user: bool) -> Result<(ProbeSession, WholeResponse), Failure> {
        let (settings, target) = (self.settings.clone(), self.target.clone());
        let dialer = match self.user_dialer() {
            Some(dialer) if as_user => dialer,
            _ => settings.dialers.probe.http1.clone(),
        };
        let stream = target.connect(&settings).await?;
        let session = if settings.config.health.scheme == Scheme::Https {
            self.in_handshake = true;
            let stream = target.handshake(&settings, &dialer, stream).await;
            self.in_handshake = false;
            ProbeSession::start(stream?).await?
        } else {
            ProbeSession::start(stream).await?
        };
        self.exchange(session, as_user).await.map_err(|error| {
            match dialer.explain(&error, target.address, &settings.server_name(&target.name)) {
                Some(failure) => Failure::Handshake(Arc::new(failure)),
                None => Failure::broken(&error),
            }
        })
    }

    /// After a refusal: as a user where we were anonymous, and the other way round. It stays with the one that works.
    async fn ask_as_other_identity(&mut self) -> Option<WholeResponse> {
        let has_just_failed = self.other_identity_failed.is_some_and(|when| when.elapsed() < PROBE_IDENTITY_RETRY);
        if has_just_failed || self.user_dialer().is_none() {
            return None;
        }
        self.other_identity_failed = Some(Instant::now());
        let (session, answer) = self.ask_on_new_connection(!self.as_user).await.ok()?;
        if is_refusal(&answer) {
            return None;
        }
        (self.as_user, self.other_identity_failed) = (!self.as_user, None);
        Some(self.keep(session, answer))
    }

    /// The front-proxy certificate, where the probes go to the apiserver's own port and have no credential.
    fn user_dialer(&self) -> Option<Dialer> {
        let health = &self.settings.config.health;
        let has_credential = health.key_pair.is_some() || health.authorization.is_some();
        if has_credential || health.scheme != Scheme::Https || self.target.address.port() != self.target.name.port {
            return None;
        }
        Some(self.settings.dialers.front_proxy.as_ref()?.http1.clone())
    }

    fn exchange(&self, mut session: ProbeSession, as_user: bool) -> Exchange {
        let (health, target) = (&self.settings.config.health, self.target.clone());
        let mut request = Request::new(Full::default());
        *request.uri_mut() = health.path.clone().into();
        request.headers_mut().extend(health.authorization.clone().map(|token| (AUTHORIZATION, token)));
        if as_user {
            User::named(OWN_USER).add_headers(request.headers_mut());
        }
        Box::pin(async move { session.fetch(&target, request).await.map(|answer| (session, answer)) })
    }

    fn keep(&mut self, session: ProbeSession, answer: WholeResponse) -> WholeResponse {
        self.session = stays_open(&answer).then_some(session);
        answer
    }
}

/// 401 with `--anonymous-auth=false`, and 403 where RBAC does not let this identity read the path.
fn is_refusal(answer: &WholeResponse) -> bool {
    matches!(answer.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
}

fn interpret(answer: &WholeResponse, settings: &PoolSettings) -> ProbeResult {
    let (status, body) = (answer.status(), String::from_utf8_lossy(answer.body()));
    let said = format!("{} answered {}", settings.config.health.path.path(), status.as_u16());
    let failing: Vec<_> = body.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).take(5).collect();
    match status.as_u16() {
        200..=299 => ProbeResult::new(Observation::Ready, said),
        300..=399 if settings.config.kind == PoolKind::Tcp => ProbeResult::new(Observation::Ready, said),
        _ if is_refusal(answer) => ProbeResult::new(Observation::Unauthorised, said),
        _ if body.contains("[-]shutdown failed") || is_shutdown_answer(status, answer.body()) => {
            ProbeResult::new(Observation::ShuttingDown, "it is shutting down")
        }
        429 => ProbeResult::new(Observation::Busy, said),
        _ if failing.is_empty() => ProbeResult::new(Observation::Unready, said),
        _ => {
            let failing = failing.join(", ").escape_debug().to_string();
            ProbeResult::new(Observation::Unready, format!("{said}, failing {failing:.200}"))
        }
    }
}

fn failed(failure: Failure) -> ProbeResult {
    match &failure {
        Failure::Connect(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            ProbeResult::new(Observation::PortClosed, "its port is closed")
        }
        Failure::Connect(error) if descriptors::exhausted(error) => {
            ProbeResult::new(Observation::NotAsked, failure.to_string())
        }
        Failure::Connect(_) => ProbeResult::new(Observation::Silent, failure.to_string()),
        Failure::Handshake(handshake) => ProbeResult {
            failed_handshake: Some(handshake.clone()),
            ..ProbeResult::new(Observation::Failed, &handshake.message)
        },
        _ => ProbeResult::new(Observation::Failed, failure.to_string()),
    }
}

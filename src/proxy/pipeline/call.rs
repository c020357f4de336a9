//! What goes into the pipeline, and what comes out.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::LocalBoxFuture;
use http::request::Parts;
use http::{HeaderName, Method, Request, Response, Uri};
use tower::{Service, ServiceExt};
use tracing::Instrument;

use crate::k8s::request::RequestInfo;
use crate::net::body::{BodySource, Chunk, Cut, Polled};
use crate::proxy::context::RequestContext;
use crate::proxy::refusal::Refusal;
use crate::upstream::connection::{ReplayBody, UpstreamBody};
use crate::upstream::timing::PEEK_TIMEOUT;
use crate::upstream::{Backend, InFlightGuard, WorkKind};

/// A request on its way to a backend. It travels in a box, since each future would copy it.
pub(crate) struct Call {
    pub head: Parts,
    pub body: ReplayBody,
    pub context: Rc<RequestContext>,
}

/// A backend's response.
pub(crate) struct Forwarded {
    pub response: Response<RelayedBody>,
    pub in_flight: InFlightGuard,
}

pub(crate) struct RelayedBody {
    /// What was read before the response was accepted.
    pub read_ahead: VecDeque<Result<Chunk, Cut>>,
    pub rest: UpstreamBody,
}

pub(crate) type Outcome = Result<Forwarded, Refusal>;
pub(crate) type PendingOutcome = LocalBoxFuture<'static, Outcome>;

/// The whole pipeline, as a phase sees it that has a request of its own to make.
pub(super) trait Phases: Service<Box<Call>, Response = Forwarded, Error = Refusal> + Clone + 'static {}

impl<S: Service<Box<Call>, Response = Forwarded, Error = Refusal> + Clone + 'static> Phases for S {}

impl Call {
    pub(crate) fn new(head: Parts, body: ReplayBody, context: Rc<RequestContext>) -> Box<Self> {
        Box::new(Self { head, body, context })
    }

    /// A GET of apilb's own in this call's name, with only these of its headers.
    pub(super) fn question(&self, path: &str, headers: &[HeaderName], backend: Arc<Backend>) -> Option<Box<Self>> {
        let (mut head, ()) = Request::new(()).into_parts();
        let mut uri = self.head.uri.clone().into_parts();
        uri.path_and_query = Some(path.parse().ok()?);
        head.uri = Uri::from_parts(uri).ok()?;
        head.headers
            .extend(headers.iter().filter_map(|name| Some((name.clone(), self.head.headers.get(name)?.clone()))));
        let context = self.context.child(RequestInfo::new(&Method::GET, &head.uri, false), backend, WorkKind::Request);
        Some(Self::new(head, ReplayBody::EMPTY, context))
    }

    /// Sends a `question`.
    pub(super) async fn ask(self: Box<Self>, phases: impl Phases) -> Outcome {
        let span = self.context.span.clone();
        phases.oneshot(self).instrument(span).await
    }

    /// The size of its header fields as HTTP/2 counts it, with the target.
    pub(crate) fn head_size(&self) -> usize {
        head_bytes(&self.head) + 32 * self.head.headers.len()
    }
}

/// The method, the target and the header fields.
pub(crate) fn head_bytes(head: &Parts) -> usize {
    let uri = &head.uri;
    let line = [
        Some(head.method.as_str()),
        uri.scheme_str(),
        uri.authority().map(|authority| authority.as_str()),
        uri.path_and_query().map(|target| target.as_str()),
    ];
    let fields = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
    line.into_iter().flatten().map(str::len).chain(fields).sum()
}

impl RelayedBody {
    /// Waits for the first chunk, which is kept for the client.
    pub(super) async fn read_first(&mut self) -> Result<(), Cut> {
        if !self.rest.is_end() {
            let chunk = poll_fn(|cx| self.rest.poll_chunk(cx)).await?;
            self.read_ahead.push_back(Ok(chunk));
        }
        Ok(())
    }

    /// The whole body, if it is no longer than `limit` and comes at once. What is read is kept for the client.
    pub(super) async fn peek(&mut self, limit: usize) -> Option<Vec<u8>> {
        let read = async {
            let mut text = Vec::new();
            for at in 0..=limit {
                if at == self.read_ahead.len() {
                    let chunk = poll_fn(|cx| self.rest.poll_chunk(cx)).await;
                    self.read_ahead.push_back(chunk);
                }
                match &self.read_ahead[at] {
                    _ if text.len() > limit => break,
                    Ok(Chunk::Data(data)) => text.extend_from_slice(data),
                    Ok(_) => return Some(text),
                    Err(_) => break,
                }
            }
            None
        };
        tokio::time::timeout(PEEK_TIMEOUT, read).await.ok()?
    }
}

impl From<UpstreamBody> for RelayedBody {
    fn from(rest: UpstreamBody) -> Self {
        Self { read_ahead: VecDeque::new(), rest }
    }
}

impl BodySource for RelayedBody {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Polled {
        self.read_ahead.pop_front().map_or_else(|| self.rest.poll_chunk(cx), Poll::Ready)
    }

    fn is_end(&self) -> bool {
        self.read_ahead.is_empty() && self.rest.is_end()
    }

    fn stall(&mut self, cx: &mut Context<'_>) -> usize {
        self.rest.stall(cx)
    }
}

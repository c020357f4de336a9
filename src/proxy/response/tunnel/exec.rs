//! Looks into an exec or an attach as it is relayed, so that a cut is turned into a failure with its reason.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::k8s::exec::{Ending, Tracker};
use crate::net::Buffer;
use crate::net::relay::Inspector;
use crate::telemetry::Throttle;
use crate::telemetry::access::End;
use crate::telemetry::metrics::StreamFailure;
use crate::work::Denial;

pub(super) struct ExecSession {
    pub tracker: Tracker,
    /// Why the stream has ended, should it end with no Status.
    pub cause: End,
    pub denial: Option<Arc<Denial>>,
    backend: SocketAddr,
}

impl ExecSession {
    pub(super) fn new(tracker: Tracker, backend: SocketAddr) -> Self {
        Self { tracker, cause: End::BackendCut, denial: None, backend }
    }

    /// How it ended, where its frames tell. Its sockets cannot: both ends often reset one that went well.
    pub(super) fn end(&self) -> Option<End> {
        match self.tracker.ending() {
            Ending::Finished { .. } => Some(End::Complete),
            Ending::ClientLeft => Some(End::ClientClosed),
            Ending::Failed => Some(self.cause),
            Ending::Owed | Ending::Unknown => None,
        }
    }

    fn failure(&mut self) -> Option<Vec<u8>> {
        static WARNINGS: Throttle = Throttle::new();
        if let Some(denial) = &self.denial {
            return self.tracker.failure(&format!("{denial}; the command's result is unknown"));
        }
        let (backend, cause) = (self.backend, explain(self.cause, self.backend));
        let frames = self.tracker.failure(&format!("{cause} before the command finished; its result is unknown"))?;
        if !matches!(self.cause, End::ClientClosed | End::Closed | End::Evicted) {
            StreamFailure::Exec.count();
            if let Some(count) = WARNINGS.due() {
                tracing::warn!(%backend, count, "an exec was cut, and its client was told: {cause}");
            }
        }
        Some(frames)
    }
}

/// Why a stream was cut, for its client.
pub(super) fn explain(end: End, backend: SocketAddr) -> String {
    match end {
        End::BackendSilent => format!("the apiserver at {backend} stopped answering"),
        End::BackendRemoved => format!("the apiserver at {backend} was removed from the load balancer"),
        End::Shutdown => "the load balancer shut down".to_owned(),
        End::Idle => "the stream was quiet for longer than the load balancer's timeout".to_owned(),
        End::Closed => "the load balancer's operator closed the stream".to_owned(),
        End::Evicted => "the load balancer was at its connection limit, and closed the stream".to_owned(),
        _ => format!("the connection to the apiserver at {backend} was lost"),
    }
}

impl Inspector for Option<ExecSession> {
    fn client_sent(&mut self, buffer: &mut Buffer, mut from: usize) -> usize {
        let Some(exec) = self else { return buffer.len() };
        loop {
            let scan = exec.tracker.client_sent(&buffer.bytes()[from..]);
            from += scan.passed;
            if scan.answered == 0 {
                return from;
            }
            buffer.remove(from..from + scan.answered);
        }
    }

    fn client_ended(&mut self) {
        if let Some(exec) = self
            && (exec.cause, exec.tracker.ending()) == (End::BackendCut, Ending::Owed)
        {
            exec.cause = End::ClientClosed;
        }
    }

    fn backend_sent(&mut self, buffer: &mut Buffer, from: usize) -> usize {
        let Some(exec) = self else { return buffer.len() };
        let scan = exec.tracker.backend_sent(&buffer.bytes()[from..]);
        let whole = from + scan.whole;
        if !scan.failed {
            return whole;
        }
        let rest = [&exec.failure().unwrap_or_default(), &buffer.bytes()[whole..]].concat();
        buffer.replace_tail(whole, &rest);
        buffer.len()
    }

    fn interject(&mut self) -> Vec<u8> {
        self.as_mut().map(|exec| exec.tracker.take_pongs()).unwrap_or_default()
    }

    fn backend_ended(&mut self, buffer: &mut Buffer, from: usize) {
        if let Some(exec) = self
            && let Some(failure) = exec.failure()
        {
            buffer.replace_tail(from, &[&failure, exec.tracker.goodbye()].concat());
        }
    }
}

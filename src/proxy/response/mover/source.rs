//! What a mover needs of the world round it.

use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use tokio::time::Instant;

use crate::k8s::watch::Encoding;
use crate::net::body::BodySource;
use crate::telemetry::access::End;
use crate::telemetry::metrics::WatchMove;
use crate::upstream::{BackendId, BackendState, WorkKind};
use crate::work::{Command, Mobility};

pub(crate) trait Source: 'static {
    type Body: BodySource;
    /// What counts a stream on a backend.
    type Guard;

    /// Sends the client's request, as the client, to the URL that `rewrite` makes of the client's.
    async fn open(
        &self,
        backend: BackendId,
        rewrite: impl FnOnce(&Uri) -> Option<Uri>,
        kind: WorkKind,
    ) -> Result<Answer<Self>, ResumeError>;
    /// The ready backends, in the order in which the balancer would use them.
    fn targets(&self) -> Vec<MoveTarget>;
    fn backend(&self) -> BackendId;
    /// The current backend's state, by its last probe.
    fn state(&self) -> BackendState;
    /// The current backend's state, by a probe that starts now.
    async fn probe(&self) -> BackendState;
    /// This stream's place in line among those that have lost their backend.
    fn move_delay(&self) -> Duration;
    /// Counts the stream where it now is. `why` is absent for a request that was only resent.
    fn transfer(&self, guard: Self::Guard, why: Option<WatchMove>);
    /// Takes the response that the stream is leaving, before `transfer`.
    fn leave_behind(&self, _body: Self::Body) {}
    fn note_refusal(&self, backend: BackendId, why: ResumeError);
    fn note_end(&self, end: End);
    fn set_mobility(&self, mobility: Mobility);
    fn poll_command(&self, cx: &mut Context<'_>) -> Poll<Command>;
}

/// A backend's 200.
pub(crate) struct Answer<S: Source + ?Sized> {
    pub body: S::Body,
    /// The encoding of a watch's events.
    pub encoding: Option<Encoding>,
    pub guard: S::Guard,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct MoveTarget {
    pub id: BackendId,
    /// It has no watch history from before then.
    pub history_since: Option<Instant>,
}

/// Why a backend did not take a stream. From the least to the most hopeful.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(crate) enum ResumeError {
    /// Every backend reads the same file, so no other is asked.
    #[error("the log's file was rotated, or its container replaced")]
    NotInFile,
    #[error("the user may no longer read this, or the answer does not continue the stream")]
    Denied,
    #[error("its history does not reach back to the resume point")]
    Expired,
    #[error("it is busy or does not answer")]
    Unavailable,
}

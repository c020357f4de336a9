//! The stages of a connection. Each is boxed and freed when it ends, so that a long-lived one keeps only its last.

use std::task::{Context, Poll, ready};

use futures_util::future::LocalBoxFuture;

/// What a connection does next. It yields the stage after that.
pub(crate) struct Stage(LocalBoxFuture<'static, Option<Stage>>);

impl Stage {
    pub(crate) fn new(future: impl Future<Output = Option<Self>> + 'static) -> Self {
        Self(Box::pin(future))
    }

    /// Ready when the last stage has ended.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(next) = ready!(self.0.as_mut().poll(cx)) {
            *self = next;
        }
        Poll::Ready(())
    }
}

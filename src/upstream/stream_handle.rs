//! Long-lived work's hold on its backend.

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::backend::{Backend, InFlightGuard};
use crate::work::{Command, Mobility, Placement, Work};

/// Keeps work counted on its backend, and listed as being there, so that the control thread can move or end it.
pub(crate) struct StreamHandle {
    in_flight: InFlightGuard,
    work: Rc<dyn Work>,
}

impl StreamHandle {
    pub(crate) fn new(in_flight: InFlightGuard, work: Rc<dyn Work>, describe: impl FnOnce(&mut Placement)) -> Self {
        let mut placement = Placement::new(in_flight.backend().id, in_flight.kind());
        describe(&mut placement);
        work.entry().set_placement(Some(placement));
        Self { in_flight, work }
    }

    pub(crate) fn backend(&self) -> &Arc<Backend> {
        self.in_flight.backend()
    }

    /// For a stream that has moved.
    pub(crate) fn transfer(&mut self, in_flight: InFlightGuard) {
        let to = in_flight.backend().id;
        self.work.entry().edit_placement(|placement| (placement.backend, placement.told_to_go) = (to, None));
        self.in_flight = in_flight;
    }

    pub(crate) fn set_mobility(&self, mobility: Mobility) {
        self.work.entry().edit_placement(|placement| placement.mobility = mobility);
    }

    pub(crate) fn poll_command(&self, cx: &mut Context<'_>) -> Poll<Command> {
        self.work.entry().poll_command(cx)
    }
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        self.work.entry().set_placement(None);
    }
}

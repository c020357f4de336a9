//! An open stream's own end of its entry in a backend's registry.

use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::backend::{Backend, InFlightGuard};
use super::stream::{Mobility, StreamCommand, StreamInfo, Topic};
use crate::net::Registration;
use crate::telemetry::pod_streams::PodStream;

/// Keeps a long-lived piece of work counted on its backend and listed there, so that the control thread can move or end it.
pub(crate) struct StreamHandle {
    in_flight: InFlightGuard,
    registration: Registration<StreamInfo, StreamCommand>,
}

impl StreamHandle {
    pub(crate) fn new(in_flight: InFlightGuard, client: IpAddr, user: Option<Arc<str>>, topic: Topic) -> Self {
        let (backend, kind) = (in_flight.backend(), in_flight.kind());
        let info = StreamInfo { kind, client: Some(client), user, topic, ..StreamInfo::pooled(backend.id) };
        Self { registration: backend.registry.register(info), in_flight }
    }

    pub(crate) fn backend(&self) -> &Arc<Backend> {
        self.in_flight.backend()
    }

    /// For a stream that has moved.
    pub(crate) fn transfer(&mut self, in_flight: InFlightGuard) {
        self.registration.transfer(&in_flight.backend().registry);
        let mut placement = self.registration.info().placement.lock();
        (placement.backend, placement.told_to_go) = (in_flight.backend().id, None);
        self.in_flight = in_flight;
    }

    pub(crate) fn describe(&self, stream: Arc<PodStream>) {
        self.registration.info().pod_stream.get_or_init(|| stream);
    }

    pub(crate) fn set_mobility(&self, mobility: Mobility) {
        self.registration.info().placement.lock().mobility = mobility;
    }

    pub(crate) fn poll_command(&self, cx: &mut Context<'_>) -> Poll<StreamCommand> {
        self.registration.poll_command(cx)
    }
}

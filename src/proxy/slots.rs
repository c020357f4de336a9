//! The limits on client connections, handshakes and descriptors, and fair shares of them.
//!
//! Below the limits any address may have any share, as a NAT gateway needs. At a limit, the heaviest address gives way:
//! one of its connections is evicted for a newcomer from a much lighter one. Other newcomers are refused.

mod ranking;
mod table;

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use tokio::task::AbortHandle;

use self::table::{Capacity, Eviction, SlotId, SlotTable};
use crate::config::Limits;
use crate::net::Guarded;
use crate::net::descriptors::{self, Purpose};
use crate::telemetry::Throttle;
use crate::telemetry::metrics::{Evicted, Overload};

/// Connections that wait for their PROXY header beyond the limits: more than arrive in one turn of a busy worker.
const MAX_WAITING: usize = 1024;

static TABLE: Guarded<SlotTable> = Guarded::new(SlotTable::new());

/// A connection's place under `limits.connections`, until this is dropped.
pub(crate) struct ConnectionSlot(SlotId);

/// A connection's place under `limits.handshakes`, until this is dropped.
pub(crate) struct HandshakeSlot {
    id: SlotId,
    proxied: bool,
}

/// Links a slot to the task that serves its connection.
pub(crate) struct SlotLink(SlotId);

/// `None` means refused: the socket is reset when it is dropped. `proxied` says that `peer` may send a PROXY header.
pub(crate) fn admit(
    socket: &impl AsFd,
    peer: IpAddr,
    proxied: bool,
    limits: &Limits,
) -> Option<(ConnectionSlot, HandshakeSlot)> {
    let capacity = capacity(socket, limits);
    let admitted = if !descriptors::may_keep(socket, Purpose::Replacement) {
        Err(Overload::Descriptors)
    } else if proxied {
        TABLE.lock().admit_proxied(peer, capacity)
    } else {
        TABLE.lock().admit(peer, capacity)
    };
    let (slot, evictions) = admitted.inspect_err(|limit| refuse(socket, peer, *limit)).ok()?;
    evictions.iter().for_each(report);
    Some((ConnectionSlot(slot), HandshakeSlot { id: slot, proxied }))
}

impl ConnectionSlot {
    pub(crate) fn link(&self) -> SlotLink {
        SlotLink(self.0)
    }
}

impl SlotLink {
    /// Lets an eviction abort `task`.
    pub(crate) fn attach(self, task: AbortHandle) {
        TABLE.lock().attach(self.0, task);
    }
}

impl HandshakeSlot {
    /// Counts a load balancer's connection against the client behind it. Returns false if that client is refused.
    pub(crate) fn identify(&self, socket: &impl AsFd, client: IpAddr, limits: &Limits) -> bool {
        if !self.proxied {
            return true;
        }
        let admission = TABLE.lock().identify(self.id, client, capacity(socket, limits));
        match &admission {
            Ok(evictions) => evictions.iter().for_each(report),
            Err(limit) => refuse(socket, client, *limit),
        }
        admission.is_ok()
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        TABLE.lock().release(self.0);
    }
}

impl Drop for HandshakeSlot {
    fn drop(&mut self) {
        TABLE.lock().finish_handshake(self.id);
    }
}

fn capacity(socket: &impl AsFd, limits: &Limits) -> Capacity {
    let out_of_descriptors = !descriptors::may_keep(socket, Purpose::Client);
    // Those that wait hold descriptors from the reserve, and must leave most of it.
    let waiting = if out_of_descriptors { Purpose::Client.reserve() as usize / 4 } else { MAX_WAITING };
    Capacity { connections: limits.connections, handshakes: limits.handshakes, out_of_descriptors, waiting }
}

fn refuse(socket: &impl AsFd, client: IpAddr, limit: Overload) {
    static WARNINGS: Throttle = Throttle::new();
    limit.count();
    let _ = socket2::SockRef::from(socket).set_linger(Some(Duration::ZERO));
    if let Some(count) = WARNINGS.due() {
        let heaviest = TABLE.lock().heaviest(limit);
        tracing::warn!(
            %client,
            limit = limit.as_str(),
            count,
            heaviest = heaviest.map(|heaviest| display(heaviest.address)),
            heaviest_holds = heaviest.map(|heaviest| heaviest.count),
            fix = fix(limit),
            "refusing connections at a limit"
        );
    }
}

fn report(Eviction { address, limit, .. }: &Eviction) {
    static WARNINGS: Throttle = Throttle::new();
    match limit {
        Overload::Connections => Evicted::Connections,
        Overload::Handshakes => Evicted::Handshakes,
        Overload::Descriptors => Evicted::Descriptors,
    }
    .count();
    if let Some(count) = WARNINGS.due() {
        let (client, fix, limit) = (address, fix(*limit), limit.as_str());
        tracing::warn!(%client, limit, count, fix, "evicting the heaviest address's connections at a limit");
    }
}

fn fix(limit: Overload) -> &'static str {
    match limit {
        Overload::Connections => "raise limits.connections",
        Overload::Handshakes => "raise limits.handshakes",
        Overload::Descriptors => "raise the limit on open files (LimitNOFILE under systemd)",
    }
}

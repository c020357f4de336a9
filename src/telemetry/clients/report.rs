//! The table as it is shown: the JSON of `apilb top`.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::usage::{OpenCounts, Traffic, open_weight};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct TopReport {
    /// Of all clients, listed or not.
    pub total: TrafficReport,
    /// The heaviest first.
    pub clients: Vec<ClientReport>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ClientReport {
    /// Absent where users' names are not to be shown.
    pub who: Option<String>,
    pub user_agent: Option<String>,
    /// The verb and resource that weigh most.
    pub mostly: Option<String>,
    pub addresses: u64,
    pub last_address: Option<IpAddr>,
    #[serde(flatten)]
    pub load: TrafficReport,
}

/// Rates over the last few seconds, and then what is open.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct TrafficReport {
    pub requests_per_second: f64,
    pub connections_per_second: f64,
    pub bytes_per_second: f64,
    pub backend_seconds_per_second: f64,
    pub waiting_seconds_per_second: f64,
    pub throttled_per_second: f64,
    pub watches: u32,
    pub tunnels: u32,
    pub streams: u32,
    pub connections: u32,
}

impl TopReport {
    /// Adds another instance's, in which the same clients may have other connections.
    pub(crate) fn plus(mut self, other: Self) -> Self {
        self.total.add(&other.total);
        for client in other.clients {
            match self.clients.iter_mut().find(|known| known.who == client.who) {
                Some(known) => {
                    known.load.add(&client.load);
                    // The same addresses may reach both, so this is the least that there are.
                    let is_elsewhere = known.last_address != client.last_address;
                    known.addresses = known.addresses.max(client.addresses).max(1 + u64::from(is_elsewhere));
                }
                None => self.clients.push(client),
            }
        }
        self.clients.sort_by(|a, b| b.load.weight().total_cmp(&a.load.weight()));
        self
    }

    /// Leaves only the clients that go by an address with their names.
    pub(crate) fn hide_users(&mut self) {
        for client in &mut self.clients {
            client.who.take_if(|who| !who.starts_with("address:"));
        }
    }
}

impl TrafficReport {
    fn add(&mut self, other: &Self) {
        let ((mut rates, open), (more_rates, more_open)) = (self.parts(), other.parts());
        rates.add(&more_rates, 1.0);
        *self = Self::new(&rates, std::array::from_fn(|kind| open[kind].saturating_add(more_open[kind])));
    }

    fn weight(&self) -> f64 {
        let (rates, open) = self.parts();
        rates.weight() + open_weight(&open)
    }

    fn parts(&self) -> (Traffic, OpenCounts) {
        let rates = Traffic {
            requests: self.requests_per_second,
            connections: self.connections_per_second,
            bytes: self.bytes_per_second,
            backend_seconds: self.backend_seconds_per_second,
            waiting_seconds: self.waiting_seconds_per_second,
            throttled: self.throttled_per_second,
        };
        (rates, [self.watches, self.tunnels, self.streams, self.connections])
    }

    pub(super) fn new(rates: &Traffic, [watches, tunnels, streams, connections]: OpenCounts) -> Self {
        let rounded = |rate: f64| (rate * 1000.0).round() / 1000.0;
        Self {
            requests_per_second: rounded(rates.requests),
            connections_per_second: rounded(rates.connections),
            bytes_per_second: rates.bytes.round(),
            backend_seconds_per_second: rounded(rates.backend_seconds),
            waiting_seconds_per_second: rounded(rates.waiting_seconds),
            throttled_per_second: rounded(rates.throttled),
            watches,
            tunnels,
            streams,
            connections,
        }
    }
}

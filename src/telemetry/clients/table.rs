//! The process's table of its heaviest clients: plain data, with no clock or lock of its own.
//!
//! It keeps its size by the Space-Saving algorithm. A newcomer starts with a credit as large as the heaviest client that
//! was ever dropped, so it is not dropped in turn before it could add up. A client with more than 1/`MAX_CLIENTS` of the
//! whole load is never dropped, however many names the rest is spread over.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::report::{ClientReport, TopReport, TrafficReport};
use super::sketch::{DistinctAddresses, Frequent};
use super::usage::{OpenCounts, RequestKind, Traffic, open_weight};
use crate::pacing::HalfLife;
use crate::text::printable;
use crate::who::Who;

const MAX_CLIENTS: usize = 1024;
/// The rates' moving average has a time constant of 3 s. A flood shows at once, and has faded ten seconds after its end.
const RATES: HalfLife = HalfLife(Duration::from_nanos((3e9 * std::f64::consts::LN_2) as u64));
/// A client is forgotten below this weight, which one quick request reaches after a quarter of a minute.
const MIN_WEIGHT: f64 = 0.000_002;
/// An address counts for one to two of these after its last request.
const ADDRESS_PERIOD: Duration = Duration::from_mins(1);
/// Longer than any real user's name.
const MAX_TEXT_LENGTH: usize = 1000;

/// A worker's number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct WorkerId(pub usize);

/// What a client did on one worker since that last reported.
#[derive(Default)]
pub(crate) struct Activity {
    pub usage: Traffic,
    pub kinds: Frequent<RequestKind>,
    pub agents: Frequent<Box<str>>,
    pub addresses: DistinctAddresses,
    pub last_address: Option<IpAddr>,
}

#[derive(Default)]
pub(crate) struct ClientTable {
    clients: HashMap<Who, Box<TableEntry>>,
    total: Traffic,
    total_open: OpenByWorker,
    /// What a newcomer starts with.
    credit: f64,
    updated: Option<Instant>,
}

struct TableEntry {
    /// Its `usage` holds rates.
    activity: Activity,
    earlier_addresses: DistinctAddresses,
    addresses_since: Instant,
    open: OpenByWorker,
    /// Counts towards staying in the table, and is not shown.
    credit: f64,
}

#[derive(Default)]
struct OpenByWorker(Vec<(WorkerId, OpenCounts)>);

impl ClientTable {
    /// Takes all of one worker's accounts, which cover the `period` up to `now`.
    pub(crate) fn update(
        &mut self,
        worker: WorkerId,
        now: Instant,
        period: Duration,
        accounts: impl Iterator<Item = (Who, Option<Box<Activity>>, OpenCounts)>,
    ) {
        self.decay(now);
        let seconds = period.as_secs_f64().max(0.001);
        let factor = (1.0 - RATES.weight_at(Duration::from_secs_f64(seconds))) / seconds;
        let mut total_open = OpenCounts::default();
        for (who, activity, open) in accounts {
            add_counts(&mut total_open, &open);
            if activity.is_none() && self.clients.len() >= MAX_CLIENTS && !self.clients.contains_key(&who) {
                continue;
            }
            let client = self.clients.entry(who).or_insert_with(|| TableEntry::new(now, self.credit));
            client.open.set(worker, open);
            if let Some(activity) = activity {
                self.total.add(&activity.usage, factor);
                client.add(&activity, factor, now);
            }
        }
        self.total_open.set(worker, total_open);
        self.trim();
    }

    fn decay(&mut self, now: Instant) {
        let elapsed = self.updated.replace(now).map_or(Duration::ZERO, |updated| now - updated);
        let factor = RATES.weight_at(elapsed);
        self.total.scale(factor);
        self.credit *= factor;
        for client in self.clients.values_mut() {
            client.credit *= factor;
            client.activity.usage.scale(factor);
            client.activity.kinds.scale(factor);
            client.activity.agents.scale(factor);
        }
    }

    fn trim(&mut self) {
        self.clients.retain(|_, client| client.weight() >= MIN_WEIGHT);
        if self.clients.len() > MAX_CLIENTS {
            let mut ranked: Vec<_> =
                self.clients.drain().map(|(who, client)| (client.credit + client.weight(), who, client)).collect();
            let (_, heaviest_dropped, _) = ranked.select_nth_unstable_by(MAX_CLIENTS, |a, b| b.0.total_cmp(&a.0));
            self.credit = self.credit.max(heaviest_dropped.0);
            self.clients = ranked.into_iter().take(MAX_CLIENTS).map(|(_, who, client)| (who, client)).collect();
        }
    }

    pub(crate) fn report(&self, limit: usize) -> TopReport {
        let mut ranked: Vec<_> = self.clients.iter().map(|(who, client)| (client.weight(), who, client)).collect();
        ranked.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.cmp(b.1)));
        TopReport {
            total: TrafficReport::new(&self.total, self.total_open.sum()),
            clients: ranked.iter().take(limit).map(|(_, who, client)| client.report(who)).collect(),
        }
    }
}

impl TableEntry {
    fn new(now: Instant, credit: f64) -> Box<Self> {
        let (activity, earlier_addresses, open) = Default::default();
        Box::new(Self { activity, earlier_addresses, addresses_since: now, open, credit })
    }

    fn add(&mut self, new: &Activity, factor: f64, now: Instant) {
        let own = &mut self.activity;
        own.usage.add(&new.usage, factor);
        own.kinds.merge(&new.kinds, factor);
        own.agents.merge(&new.agents, factor);
        if new.last_address.is_some() {
            if now - self.addresses_since >= ADDRESS_PERIOD {
                (self.earlier_addresses, self.addresses_since) = (std::mem::take(&mut own.addresses), now);
            }
            own.addresses.merge(&new.addresses);
            own.last_address = new.last_address;
        }
    }

    fn weight(&self) -> f64 {
        self.activity.usage.weight() + open_weight(&self.open.sum())
    }

    fn report(&self, who: &Who) -> ClientReport {
        let mut addresses = self.earlier_addresses.clone();
        addresses.merge(&self.activity.addresses);
        ClientReport {
            who: Some(escaped(who)),
            user_agent: self.activity.agents.heaviest().map(escaped),
            mostly: self.activity.kinds.heaviest().map(escaped),
            addresses: addresses.count().max(1),
            last_address: self.activity.last_address,
            load: TrafficReport::new(&self.activity.usage, self.open.sum()),
        }
    }
}

impl OpenByWorker {
    fn set(&mut self, worker: WorkerId, open: OpenCounts) {
        self.0.retain(|(known, _)| *known != worker);
        if open != OpenCounts::default() {
            self.0.push((worker, open));
        }
    }

    fn sum(&self) -> OpenCounts {
        let mut sum = OpenCounts::default();
        self.0.iter().for_each(|(_, open)| add_counts(&mut sum, open));
        sum
    }
}

/// JSON would pass on some of what a terminal obeys.
fn escaped(text: &impl ToString) -> String {
    printable(&text.to_string(), MAX_TEXT_LENGTH)
}

fn add_counts(sum: &mut OpenCounts, open: &OpenCounts) {
    sum.iter_mut().zip(open).for_each(|(sum, count)| *sum += count);
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    type Account = (Who, Option<Box<Activity>>, OpenCounts);

    /// A table whose workers report a second at a time.
    struct Clocked(ClientTable, Instant);

    impl Clocked {
        fn new() -> Self {
            Self(ClientTable::default(), Instant::now())
        }

        fn second(&mut self, workers: usize, mut accounts: impl FnMut() -> Vec<Account>) {
            self.1 += SECOND;
            for worker in 0..workers {
                self.0.update(WorkerId(worker), self.1, SECOND, accounts().into_iter());
                assert!(self.0.clients.len() <= MAX_CLIENTS);
            }
        }

        fn first(&self) -> ClientReport {
            self.0.report(1).clients.remove(0)
        }
    }

    fn busy(name: impl ToString, backend_seconds: f64) -> Account {
        let activity = Activity { usage: Traffic { backend_seconds, ..Traffic::default() }, ..Activity::default() };
        (Who::User(name.to_string().into()), Some(Box::new(activity)), [0; 4])
    }

    #[test]
    fn a_steady_rate_is_shown_as_it_is_and_fades_when_it_ends() {
        let mut table = Clocked::new();
        (0..30).for_each(|_| table.second(4, || vec![busy("a", 2.0)]));
        assert_eq!(table.first().load.backend_seconds_per_second, 8.0);
        assert_eq!(table.0.report(0).total.backend_seconds_per_second, 8.0);
        (0..60).for_each(|_| table.second(4, Vec::new));
        assert!(table.0.clients.is_empty());
    }

    #[test]
    fn a_newcomer_rises_through_a_full_table_of_clients_that_are_half_as_heavy() {
        let (mut table, others) = (Clocked::new(), || (0..MAX_CLIENTS).map(|n| busy(n, 1.0)));
        (0..20).for_each(|_| table.second(2, || others().collect()));
        (0..5).for_each(|_| table.second(2, || others().chain([busy("new", 2.0)]).collect()));
        assert_eq!(table.first().who.unwrap(), "user:new");
    }

    #[test]
    fn made_up_names_neither_push_out_a_heavy_client_nor_outrank_it() {
        let (mut table, mut random) = (Clocked::new(), fastrand::Rng::with_seed(1));
        for _ in 0..20 {
            // Together they weigh a hundred times as much.
            let mut made_up = || busy(random.u64(..), random.f64() / 15.0);
            table.second(1, || std::iter::repeat_with(&mut made_up).take(3000).chain([busy("real", 1.0)]).collect());
            assert_eq!(table.first().who.unwrap(), "user:real");
        }
        assert!(table.first().load.backend_seconds_per_second > 0.99, "it was dropped on the way");
    }

    #[test]
    fn quiet_watches_are_added_up_over_workers_and_weigh_less_than_one_slow_request() {
        let (mut table, idle) = (Clocked::new(), |watches| (Who::User("idle".into()), None, [watches, 0, 0, 0]));
        table.second(2, || vec![idle(5000), busy("slow", 0.5)]);
        let report = table.0.report(2);
        assert_eq!(report.clients[0].who.as_deref(), Some("user:slow"));
        assert_eq!((report.clients[1].load.watches, report.total.watches), (10_000, 10_000));
        table.second(2, || vec![idle(0)]);
        assert_eq!((table.0.clients.len(), table.0.report(0).total.watches), (1, 0));
    }
}

//! The process's counters, and Prometheus' text format.
//!
//! Every label here is an enum, so a count is an index into an array, and no peer can add a series.

use std::fmt::{Display, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::StatusCode;

use super::{handshakes, log};
use crate::k8s::request::{Class, Kind, Verb};

const BUCKET_MICROSECONDS: [u64; 13] = [
    1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000, 10_000_000,
    60_000_000,
];
/// The first is for a client that left before the answer.
const CODES: [&str; 6] = ["none", "1xx", "2xx", "3xx", "4xx", "5xx"];

static REQUESTS: [[Requests; Verb::ALL.len()]; Class::ALL.len()] =
    [const { [const { Requests::new() }; Verb::ALL.len()] }; Class::ALL.len()];

struct Requests {
    codes: [AtomicU64; CODES.len()],
    buckets: [AtomicU64; BUCKET_MICROSECONDS.len() + 1],
    microseconds: AtomicU64,
}

impl Requests {
    const fn new() -> Self {
        Self {
            codes: [const { AtomicU64::new(0) }; _],
            buckets: [const { AtomicU64::new(0) }; _],
            microseconds: AtomicU64::new(0),
        }
    }
}

/// Counts a request when its response begins, or when its client leaves before that.
pub fn request(kind: Kind, status: Option<StatusCode>, latency: Duration) {
    let requests = &REQUESTS[kind.class as usize][kind.verb as usize];
    let microseconds = latency.as_micros() as u64;
    requests.codes[status.map_or(0, |status| usize::from(status.as_u16() / 100).min(5))].fetch_add(1, Relaxed);
    requests.buckets[BUCKET_MICROSECONDS.partition_point(|bound| *bound < microseconds)].fetch_add(1, Relaxed);
    requests.microseconds.fetch_add(microseconds, Relaxed);
}

/// Declares a counter with one label, as an enum of the label's values.
macro_rules! counter {
    ($type:ident, $name:literal, $help:literal, $label:literal: $($variant:ident = $value:literal),+) => {
        #[doc = $help]
        #[derive(Clone, Copy, Debug)]
        pub enum $type { $($variant),+ }

        impl $type {
            pub fn count(self) {
                Self::cells()[self as usize].fetch_add(1, Relaxed);
            }

            pub fn as_str(self) -> &'static str {
                [$($value),+][self as usize]
            }

            fn cells() -> &'static [AtomicU64] {
                static CELLS: [AtomicU64; [$($value),+].len()] = [const { AtomicU64::new(0) }; _];
                &CELLS
            }

            fn write(text: &mut Exposition) {
                text.family($name, Type::Counter, $help);
                for (value, cell) in [$(Self::$variant),+].iter().zip(Self::cells()) {
                    text.sample("", &[($label, &value.as_str())], cell.load(Relaxed));
                }
            }
        }
    };
}

counter!(Replay, "apilb_replays_total", "Requests sent again after a backend failed.", "reason":
    NotConnected = "not_connected", NotTaken = "not_taken", ShuttingDown = "shutting_down", ReadLost = "read_lost");
counter!(WatchMove, "apilb_watch_moves_total", "Watches carried on from another backend.", "reason":
    Leaving = "leaving", Cut = "cut", Expired = "expired", Rebalance = "rebalance");
counter!(StreamFailure, "apilb_stream_failures_total", "Streams that a backend's fault ended.", "class":
    Watch = "watch", Exec = "exec", Other = "other");
counter!(OwnError, "apilb_errors_total", "Requests answered by apilb itself, with an error.", "reason":
    BadRequest = "bad_request", HeadersTooLarge = "headers_too_large", Misdirected = "misdirected",
    BadCertificate = "bad_certificate", FrontProxyRefused = "front_proxy_refused", NoBackend = "no_backend",
    BackendFailed = "backend_failed");
counter!(Overload, "apilb_connections_refused_total", "Connections refused at a limit.", "limit":
    Connections = "connections", Handshakes = "handshakes", Descriptors = "descriptors");
counter!(Reload, "apilb_reloads_total", "Reloads of the configuration or of its certificates.", "result":
    Applied = "applied", Refused = "refused");

#[derive(Clone, Copy)]
pub enum Type {
    Counter,
    Gauge,
    Histogram,
}

#[derive(Default)]
pub struct Exposition {
    text: String,
    family: &'static str,
}

impl Exposition {
    /// With the counters of this module, the handshakes and the log.
    pub fn of_process() -> Self {
        let mut text = Self::default();
        text.requests();
        for write in
            [Replay::write, WatchMove::write, StreamFailure::write, OwnError::write, Overload::write, Reload::write]
        {
            write(&mut text);
        }
        text.family("apilb_handshake_failures_total", Type::Counter, "Failed TLS handshakes.");
        for (side, cause, count) in handshakes::counts() {
            text.sample("", &[("side", &side.as_str()), ("cause", &cause.as_str())], count);
        }
        text.family("apilb_log_lines_dropped_total", Type::Counter, "Log lines that could not be written in time.");
        text.sample("", &[], log::dropped_lines());
        text
    }

    pub fn family(&mut self, name: &'static str, kind: Type, help: &str) {
        self.family = name;
        let kind = ["counter", "gauge", "histogram"][kind as usize];
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    /// A sample of the latest family.
    pub fn sample(&mut self, suffix: &str, labels: &[(&str, &dyn Display)], value: impl Display) {
        let escape = |value: String| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels: Vec<_> =
            labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value.to_string()))).collect();
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        let _ = writeln!(self.text, "{}{suffix}{labels} {value}", self.family);
    }

    pub fn finish(self) -> String {
        self.text
    }

    fn requests(&mut self) {
        let seen: Vec<_> = Class::ALL
            .iter()
            .flat_map(|class| {
                Verb::ALL.map(|verb| (class.as_str(), verb.as_str(), &REQUESTS[*class as usize][verb as usize]))
            })
            .filter(|(_, _, requests)| requests.codes.iter().any(|count| count.load(Relaxed) > 0))
            .collect();
        self.family("apilb_requests_total", Type::Counter, "Requests on terminated connections.");
        for (class, verb, requests) in &seen {
            for (code, count) in CODES.iter().zip(&requests.codes) {
                self.sample("", &[("class", class), ("verb", verb), ("code", code)], count.load(Relaxed));
            }
        }
        self.family("apilb_request_duration_seconds", Type::Histogram, "Time from a request's head to its response's.");
        for (class, verb, requests) in &seen {
            let bounds =
                BUCKET_MICROSECONDS.iter().map(|bound| (*bound as f64 / 1e6).to_string()).chain(["+Inf".into()]);
            let mut total = 0;
            for (bound, count) in bounds.zip(&requests.buckets) {
                total += count.load(Relaxed);
                self.sample("_bucket", &[("class", class), ("verb", verb), ("le", &bound)], total);
            }
            self.sample("_sum", &[("class", class), ("verb", verb)], requests.microseconds.load(Relaxed) as f64 / 1e6);
            self.sample("_count", &[("class", class), ("verb", verb)], total);
        }
    }
}

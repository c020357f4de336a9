//! The process's counters.
//!
//! Every label here is an enum, so a count is an index into an array, and no peer can add a series.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::StatusCode;

use super::{DurationHistogram, Exposition, handshakes, log, panics};
use crate::k8s::request::{Class, RequestInfo, Verb};

/// The values of the label `code`. `none` is for a client that left before the answer.
const CODES: [&str; 6] = ["none", "1xx", "2xx", "3xx", "4xx", "5xx"];

static REQUESTS: [[RequestCounters; Verb::ALL.len()]; Class::ALL.len()] =
    [const { [const { RequestCounters::new() }; Verb::ALL.len()] }; Class::ALL.len()];

struct RequestCounters {
    codes: [AtomicU64; CODES.len()],
    latencies: DurationHistogram,
}

impl RequestCounters {
    const fn new() -> Self {
        Self { codes: [const { AtomicU64::new(0) }; _], latencies: DurationHistogram::new() }
    }
}

/// Counts a request when its response begins, or when its client leaves before that.
pub(crate) fn request(info: &RequestInfo, status: Option<StatusCode>, latency: Duration) {
    let requests = &REQUESTS[info.class as usize][info.verb as usize];
    requests.codes[status.map_or(0, |status| usize::from(status.as_u16() / 100).min(5))].fetch_add(1, Relaxed);
    requests.latencies.observe(latency);
}

/// Declares a counter with one label, as an enum of the label's values.
macro_rules! counter {
    ($type:ident, $name:literal, $help:literal, $label:literal: $($variant:ident = $value:literal),+) => {
        #[doc = $help]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $type { $($variant),+ }

        impl $type {
            pub(crate) fn count(self) {
                Self::cells()[self as usize].fetch_add(1, Relaxed);
            }

            pub(crate) fn as_str(self) -> &'static str {
                [$($value),+][self as usize]
            }

            fn cells() -> &'static [AtomicU64] {
                static CELLS: [AtomicU64; [$($value),+].len()] = [const { AtomicU64::new(0) }; _];
                &CELLS
            }

            fn collect(out: &mut Exposition) {
                let mut family = out.counter($name, $help);
                for (value, cell) in [$(Self::$variant),+].iter().zip(Self::cells()) {
                    family.series(&[($label, &value.as_str())], cell.load(Relaxed));
                }
            }
        }
    };
}

counter!(Replay, "apilb_replays_total", "Requests sent again after a backend failed.", "reason":
    NotConnected = "not_connected", NotTaken = "not_taken", ShuttingDown = "shutting_down", ReadLost = "read_lost",
    NotServed = "not_served");
counter!(WatchMove, "apilb_watch_moves_total", "Watches carried on from another backend.", "reason":
    Leaving = "leaving", Cut = "cut", Expired = "expired", Rebalance = "rebalance");
counter!(LogMove, "apilb_log_moves_total", "Followed container logs carried on from another backend.", "reason":
    Leaving = "leaving", Cut = "cut");
counter!(PortForwardMove, "apilb_port_forward_moves_total", "New sessions that port-forwards were given.", "reason":
    Leaving = "leaving", Cut = "cut", Reset = "reset");
counter!(StreamFailure, "apilb_stream_failures_total", "Streams that a backend's fault ended.", "class":
    Watch = "watch", Exec = "exec", Other = "other");
counter!(Shed, "apilb_responses_cut_total", "Responses cut because their clients did not read them.", "limit":
    Deadline = "deadline", Connection = "connection", Process = "process");
counter!(OwnError, "apilb_errors_total", "Requests answered by apilb itself, with an error.", "reason":
    BadRequest = "bad_request", HeadersTooLarge = "headers_too_large", Misdirected = "misdirected",
    BadCertificate = "bad_certificate", Denied = "denied", FrontProxyRefused = "front_proxy_refused", NoBackend = "no_backend",
    BackendFailed = "backend_failed", Overloaded = "overloaded");
counter!(Throttled, "apilb_throttled_total", "Requests answered with 429.", "by":
    Apiserver = "apiserver", Apilb = "apilb");
counter!(Overload, "apilb_connections_refused_total", "Connections refused at a limit.", "limit":
    Connections = "connections", Handshakes = "handshakes", Descriptors = "descriptors");
counter!(Evicted, "apilb_connections_evicted_total", "Connections closed at a limit to let another address in.", "limit":
    Connections = "connections", Handshakes = "handshakes", Descriptors = "descriptors");
counter!(Denied, "apilb_denied_total", "Connections and requests that an access rule refused.", "by":
    Address = "address", ProxyHeader = "proxy_header", Block = "block", Crl = "crl");
counter!(DeniedOpen, "apilb_denied_open_total", "Open requests and connections that a new access rule ended.", "by":
    Address = "address", Block = "block", Crl = "crl");
counter!(Reload, "apilb_reloads_total", "Reloads of the configuration or of its certificates.", "result":
    Applied = "applied", Refused = "refused");

/// Adds the counters of this module, of the handshakes and of the log to a scrape.
pub(crate) fn collect(out: &mut Exposition) {
    collect_requests(out);
    Replay::collect(out);
    WatchMove::collect(out);
    LogMove::collect(out);
    PortForwardMove::collect(out);
    StreamFailure::collect(out);
    Shed::collect(out);
    OwnError::collect(out);
    Throttled::collect(out);
    Overload::collect(out);
    Evicted::collect(out);
    Denied::collect(out);
    DeniedOpen::collect(out);
    Reload::collect(out);
    let mut family = out.counter("apilb_handshake_failures_total", "Failed TLS handshakes.");
    for (side, cause, count) in handshakes::counts() {
        family.series(&[("side", &side.as_str()), ("cause", &cause.as_str())], count);
    }
    let help = "Log lines that could not be written in time.";
    out.counter("apilb_log_lines_dropped_total", help).series(&[], log::dropped_lines());
    let help = "Panics that ended one connection or request. Any other ends the process.";
    out.counter("apilb_panics_total", help).series(&[], panics::count());
}

/// Only for the classes and verbs that have been seen, since most pairs never occur.
fn collect_requests(out: &mut Exposition) {
    let seen: Vec<_> = Class::ALL
        .iter()
        .flat_map(|class| {
            Verb::ALL.map(|verb| (class.as_str(), verb.as_str(), &REQUESTS[*class as usize][verb as usize]))
        })
        .filter(|(_, _, requests)| requests.codes.iter().any(|count| count.load(Relaxed) > 0))
        .collect();
    let mut family = out.counter("apilb_requests_total", "Requests on terminated connections.");
    for (class, verb, requests) in &seen {
        for (code, count) in CODES.iter().zip(&requests.codes) {
            family.series(&[("class", class), ("verb", verb), ("code", code)], count.load(Relaxed));
        }
    }
    let mut family = out.histogram("apilb_request_duration_seconds", "Time from a request's head to its response's.");
    for (class, verb, requests) in &seen {
        requests.latencies.collect(&mut family, &[("class", class), ("verb", verb)]);
    }
}

//! Execs, attaches and port-forwards: what is shown of each, its lines in the log, and their metrics.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::access::End;
use super::exposition::Exposition;
use super::histogram::DurationHistogram;
use crate::k8s::pod_stream::{MAX_PORTS, PodStreamKind, PodStreamRequest, StreamProtocol};
use crate::net::Guarded;
use crate::text::printable;

const KINDS: usize = PodStreamKind::ALL.len();
const PROTOCOLS: usize = StreamProtocol::ALL.len();

static OPEN: [AtomicU64; KINDS] = [const { AtomicU64::new(0) }; _];
static ENDED: [[[AtomicU64; Outcome::NAMES.len()]; PROTOCOLS]; KINDS] =
    [const { [const { [const { AtomicU64::new(0) }; _] }; _] }; _];
static UPGRADE_TIMES: [[DurationHistogram; PROTOCOLS]; KINDS] = [const { [const { DurationHistogram::new() }; _] }; _];

/// Twelve random hexadecimal digits, so that no two processes or hosts give out the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct PodStreamId(u64);

/// One open stream, as `apilb streams` lists it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PodStreamReport {
    pub id: PodStreamId,
    pub who: String,
    pub client: SocketAddr,
    #[serde(flatten)]
    pub request: PodStreamRequest,
    pub pool: String,
    pub backend: SocketAddr,
    /// Finds its latest request in the apiserver's audit log.
    pub audit_id: String,
    pub age_seconds: u64,
    /// Since it last carried data. Pings do not count.
    pub idle_seconds: u64,
    pub bytes_from_client: u64,
    pub bytes_to_client: u64,
}

/// Written by the stream's task, and read by the control thread.
pub(crate) struct PodStream {
    pub id: PodStreamId,
    started: Instant,
    latest: Guarded<Latest>,
}

struct Latest {
    report: PodStreamReport,
    active: Instant,
}

/// The values of the label `outcome`.
#[derive(Clone, Copy)]
enum Outcome {
    Complete,
    ClientClosed,
    /// By a backend's fault.
    Cut,
    /// By apilb or its operator.
    Closed,
    /// The request got no 101.
    Refused,
}

impl Outcome {
    const NAMES: [&str; 5] = ["complete", "client_closed", "cut", "closed", "refused"];

    fn count(self, request: &PodStreamRequest) {
        ENDED[request.kind as usize][request.protocol as usize][self as usize].fetch_add(1, Relaxed);
    }
}

/// Logs a line with the fields that every line about a stream has, and then any others.
macro_rules! log_stream {
    ($report:expr, $($rest:tt)+) => {{
        let PodStreamReport { id, who, client, request, backend, audit_id, .. } = $report;
        let ports: Vec<_> = request.ports.iter().map(u16::to_string).collect();
        tracing::info!(
            stream = %id,
            kind = request.kind.as_str(),
            protocol = request.protocol.as_str(),
            who,
            impersonated = request.impersonated,
            %client,
            namespace = request.namespace,
            pod = request.pod,
            container = request.container,
            program = request.program,
            ports = (!ports.is_empty()).then(|| ports.join(",")),
            %backend,
            audit_id,
            $($rest)+
        )
    }};
}

impl PodStream {
    /// `upgrade_time` is from the request's head to the 101. The caller must also call `end`, once.
    pub(crate) fn start(report: PodStreamReport, upgrade_time: Duration) -> Self {
        let (kind, protocol) = (report.request.kind as usize, report.request.protocol as usize);
        OPEN[kind].fetch_add(1, Relaxed);
        UPGRADE_TIMES[kind][protocol].observe(upgrade_time);
        log_stream!(&report, "stream started");
        let started = Instant::now();
        Self { id: report.id, started, latest: Guarded::new(Latest { report, active: started }) }
    }

    pub(crate) fn report(&self) -> PodStreamReport {
        let latest = self.latest.lock();
        let (age_seconds, idle_seconds) = (self.started.elapsed().as_secs(), latest.active.elapsed().as_secs());
        PodStreamReport { age_seconds, idle_seconds, ..latest.report.clone() }
    }

    /// Takes the totals so far. `carried_data` is false where only pings have passed since the last call.
    pub(crate) fn note_bytes(&self, from_client: u64, to_client: u64, carried_data: bool) {
        let mut latest = self.latest.lock();
        (latest.report.bytes_from_client, latest.report.bytes_to_client) = (from_client, to_client);
        if carried_data {
            latest.active = Instant::now();
        }
    }

    pub(crate) fn rename_client(&self, who: String) {
        self.latest.lock().report.who = who;
    }

    pub(crate) fn note_port(&self, port: u16) {
        let ports = &mut self.latest.lock().report.request.ports;
        if ports.len() < MAX_PORTS && !ports.contains(&port) {
            ports.push(port);
        }
    }

    /// For a port-forward that has a new session with a backend.
    pub(crate) fn note_move(&self, backend: SocketAddr, audit_id: String, reason: &str) {
        let report = &mut self.latest.lock().report;
        (report.backend, report.audit_id) = (backend, audit_id);
        log_stream!(&*report, reason, "stream moved");
    }

    pub(crate) fn end(&self, end: End, exit_code: Option<i32>) {
        let report = &self.latest.lock().report;
        OPEN[report.request.kind as usize].fetch_sub(1, Relaxed);
        let outcome = match end {
            End::Complete => Outcome::Complete,
            End::ClientClosed => Outcome::ClientClosed,
            End::BackendCut | End::BackendSilent | End::NoBackend => Outcome::Cut,
            _ => Outcome::Closed,
        };
        outcome.count(&report.request);
        let (duration_ms, bytes_from_client, bytes_to_client) =
            (self.started.elapsed().as_millis() as u64, report.bytes_from_client, report.bytes_to_client);
        log_stream!(report, %end, exit_code, duration_ms, bytes_from_client, bytes_to_client, "stream ended");
    }
}

/// Counts a request that got no 101.
pub(crate) fn count_refused(request: &PodStreamRequest) {
    Outcome::Refused.count(request);
}

/// How many of each kind this process carries.
pub(crate) fn open() -> BTreeMap<PodStreamKind, u64> {
    PodStreamKind::ALL.into_iter().map(|kind| (kind, OPEN[kind as usize].load(Relaxed))).collect()
}

/// `open` includes what earlier processes still carry.
pub(crate) fn collect(open: &BTreeMap<PodStreamKind, u64>, out: &mut Exposition) {
    let mut family = out.gauge("apilb_pod_streams_open", "Execs, attaches and port-forwards that are open.");
    open.iter().for_each(|(kind, count)| family.series(&[("kind", &kind.as_str())], *count));
    let sorts = || PodStreamKind::ALL.into_iter().flat_map(|kind| StreamProtocol::ALL.map(|protocol| (kind, protocol)));
    let mut family = out.counter("apilb_pod_streams_total", "Execs, attaches and port-forwards, by how they ended.");
    for (kind, protocol) in sorts() {
        for (outcome, count) in Outcome::NAMES.iter().zip(&ENDED[kind as usize][protocol as usize]) {
            let count = count.load(Relaxed);
            family.series(&[("kind", &kind.as_str()), ("protocol", &protocol.as_str()), ("outcome", outcome)], count);
        }
    }
    let mut family = out.histogram("apilb_pod_stream_upgrade_seconds", "Time from a stream's request to its 101.");
    for (kind, protocol) in sorts() {
        let times = &UPGRADE_TIMES[kind as usize][protocol as usize];
        times.collect(&mut family, &[("kind", &kind.as_str()), ("protocol", &protocol.as_str())]);
    }
}

impl fmt::Display for PodStreamReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, who, request: PodStreamRequest { kind, namespace, pod, .. }, .. } = self;
        f.write_str(&printable(&format!("{} {id} to pod {namespace}/{pod}, of {who}", kind.as_str()), usize::MAX))
    }
}

impl PodStreamId {
    const DIGITS: usize = 12;

    pub(crate) fn random() -> Self {
        Self(fastrand::u64(..1 << (4 * Self::DIGITS)))
    }
}

impl fmt::Display for PodStreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:01$x}", self.0, Self::DIGITS)
    }
}

impl FromStr for PodStreamId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = u64::from_str_radix(text, 16).ok().filter(|_| text.len() == Self::DIGITS);
        id.map(Self).ok_or("a stream's id is 12 hexadecimal digits, as `apilb streams` lists it")
    }
}

impl From<PodStreamId> for String {
    fn from(id: PodStreamId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for PodStreamId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

//! What a run is to do, as its flags say.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::client::StreamProtocol;

const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_DURATION: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Scenario {
    /// Round trips on held streams
    Echo,
    /// Streams opened a second
    Connect,
    /// Throughput, both ways at once
    Bulk,
    /// When the path cuts a quiet stream
    Idle,
    /// Fetches of a page through held port-forwards
    PortForward,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Load")]
pub(crate) struct LoadPlan {
    /// The pod to run `cat` in
    #[arg(long, value_name = "NAME", required_unless_present_any = ["selector", "compare", "merge"])]
    pub pod: Option<String>,
    /// Spread the streams over the running pods with these labels
    #[arg(long, short = 'l', value_name = "LABELS", conflicts_with = "pod")]
    pub selector: Option<String>,
    /// The container [default: as kubectl chooses]
    #[arg(long, short, value_name = "NAME")]
    pub container: Option<String>,
    /// The protocol; the other is never tried
    #[arg(long, default_value = "websocket")]
    pub protocol: StreamProtocol,
    /// What to measure
    #[arg(long, default_value = "echo")]
    pub scenario: Scenario,
    /// Raise the load in steps, up to --streams or for connect --rate, and say what gave way
    #[arg(long)]
    pub find_limit: bool,
    /// Streams to hold; for connect, the most at once [default: 10; with --find-limit: 500, or for connect 30]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub streams: Option<u32>,
    /// How long to measure, once the streams are open [with --find-limit: 5s a step]
    #[arg(long, default_value = "10s", value_parser = duration)]
    #[arg(default_value_if("find_limit", "true", "5s"))]
    pub duration: Duration,
    /// Streams to open a second; 0 for no pause
    #[arg(long, value_name = "N", default_value = "10", value_parser = per_second)]
    pub ramp: f64,
    /// Messages a second on each stream, or for connect, streams a second; 0 for no pause
    /// [default: 1; bulk: 0; connect: the ramp, or 100 with --find-limit]
    #[arg(long, value_name = "N", value_parser = per_second)]
    pub rate: Option<f64>,
    /// Bytes in a message, up to 1MiB [default: 64; bulk: 32KiB]
    #[arg(long, value_name = "BYTES", value_parser = size)]
    pub size: Option<usize>,
    /// Be a slow reader: take this many bytes a second from each exec stream, such as 64KiB
    #[arg(long, value_name = "BYTES", value_parser = size)]
    pub read_rate: Option<usize>,
    /// Open a cut stream again, and measure how long it takes to come back
    #[arg(long, conflicts_with = "find_limit")]
    pub reopen: bool,
    /// For port-forward: a port where the pod serves HTTP
    #[arg(long, default_value = "8080", value_parser = clap::value_parser!(u16).range(1..))]
    pub port: u16,
    /// For port-forward: a page that does not change
    #[arg(long, default_value = "/", value_parser = path)]
    pub path: String,
    /// How long a stream may take to open, or to answer [with --find-limit: 5s]
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    #[arg(default_value_if("find_limit", "true", "5s"))]
    pub timeout: Duration,
    /// Exit 1 if more than this share of the streams fail or are cut
    #[arg(long, value_name = "PERCENT", default_value = "0%", value_parser = percent, help_heading = "Results")]
    pub max_failures: f64,
    /// Exit 1 if the round trips' 99th percentile is above this, such as 50ms [with --find-limit: 500ms]
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Results")]
    pub max_p99: Option<Duration>,
    /// Exit 1 if the first echoes' 99th percentile is above this [with --find-limit: 1s]
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Results")]
    pub max_first_echo_p99: Option<Duration>,
    /// Exit 1 if the bystander's reads fail, or their 99th percentile is above this [with --find-limit: 500ms]
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Results")]
    pub max_bystander_p99: Option<Duration>,
}

impl LoadPlan {
    /// Refuses flags that do not go together, where clap cannot.
    pub(crate) fn validate(&self) -> Result<(), &'static str> {
        match self.scenario {
            Scenario::Connect if self.reopen => Err("--reopen needs streams that are held, and connect holds none"),
            Scenario::Connect if self.find_limit && self.rate.is_some_and(|rate| rate < 1.0) => {
                Err("with --find-limit, --rate is the highest rate to try, and must be at least 1")
            }
            Scenario::PortForward if self.read_rate.is_some() => Err("--read-rate is for exec, not for port-forward"),
            _ => Ok(()),
        }
    }

    pub(crate) fn streams(&self) -> u32 {
        self.streams.unwrap_or(match (self.find_limit, self.scenario) {
            (false, _) => 10,
            // With many more commands starting at once, containerd can stall for seconds.
            (true, Scenario::Connect) => 30,
            (true, _) => 500,
        })
    }

    /// How long opening the held streams takes, if the path keeps up.
    pub(crate) fn ramp_time(&self) -> Duration {
        if self.scenario == Scenario::Connect { Duration::ZERO } else { self.opening_interval() * self.streams() }
    }

    pub(crate) fn message_size(&self) -> usize {
        self.size.unwrap_or(if self.scenario == Scenario::Bulk { 32 * 1024 } else { 64 })
    }

    /// On each stream; 0 is no pause. None in the scenarios that send no regular messages.
    pub(crate) fn message_rate(&self) -> Option<f64> {
        match self.scenario {
            Scenario::Echo | Scenario::PortForward => Some(self.rate.unwrap_or(1.0)),
            Scenario::Bulk => Some(self.rate.unwrap_or(0.0)),
            Scenario::Connect | Scenario::Idle => None,
        }
    }

    pub(crate) fn opening_rate(&self) -> f64 {
        if self.scenario == Scenario::Connect { self.rate.unwrap_or(self.ramp) } else { self.ramp }
    }

    pub(crate) fn opening_interval(&self) -> Duration {
        interval(self.opening_rate()).unwrap_or_default()
    }

    /// None when messages are not sent on a schedule.
    pub(crate) fn message_interval(&self) -> Option<Duration> {
        interval(self.message_rate()?)
    }
}

fn interval(rate: f64) -> Option<Duration> {
    (rate > 0.0).then(|| Duration::from_secs_f64(1.0 / rate))
}

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration.is_zero() || duration > MAX_DURATION => {
            Err("must be above 0 and within 30 days".into())
        }
        Ok(duration) => Ok(duration),
        Err(error) => Err(error.to_string()),
    }
}

fn per_second(text: &str) -> Result<f64, String> {
    let rate = text.trim_end_matches("/s").parse().ok().filter(|rate| *rate == 0.0 || (0.001..=1e6).contains(rate));
    rate.ok_or_else(|| "must be 0, or a number from 0.001 to 1000000".into())
}

fn percent(text: &str) -> Result<f64, String> {
    // Without the sign, 0.5 could be a half or half a percent.
    let number = if text == "0" { Some(text) } else { text.strip_suffix('%') };
    let percent = number.and_then(|number| number.trim().parse().ok());
    percent
        .filter(|percent| (0.0..=100.0).contains(percent))
        .ok_or_else(|| "must be from 0% to 100%, as in 0.5%".into())
}

fn size(text: &str) -> Result<usize, String> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match &*unit.trim().to_lowercase() {
        "" | "b" => Some(1),
        "kb" => Some(1000),
        "mb" => Some(1_000_000),
        "k" | "ki" | "kib" => Some(1 << 10),
        "m" | "mi" | "mib" => Some(1 << 20),
        _ => None,
    };
    let bytes = number.parse::<usize>().ok().zip(unit).and_then(|(number, unit)| number.checked_mul(unit));
    bytes
        .filter(|bytes| (1..=MAX_MESSAGE_BYTES).contains(bytes))
        .ok_or_else(|| "must be from 1 to 1MiB, as in 64 or 32KiB".into())
}

fn path(text: &str) -> Result<String, String> {
    let fits = text.starts_with('/') && text.len() <= 8192 && text.bytes().all(|byte| byte.is_ascii_graphic());
    fits.then(|| text.into()).ok_or_else(|| "must start with / and be percent-encoded".into())
}

//! `apilb drain` and `undrain`.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::Exit;
use super::instances::{Failure, Instance, Outcome, ProcessArgs};
use crate::server::control::{BackendUsage, ControlRequest};
use crate::text::{List, printable};

const DEFAULT_WAIT: Duration = Duration::from_mins(5);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// `apilb streams` lists them all.
const MAX_NAMED_STREAMS: usize = 10;
const MAX_REASON_LENGTH: usize = 1000;

#[derive(clap::Args)]
struct BackendArgs {
    /// The backend as configured, or one of its addresses; after its pool's name where there are several pools
    #[arg(value_name = "[POOL/]ADDRESS")]
    backend: String,
    #[command(flatten)]
    target: ProcessArgs,
}

#[derive(clap::Args)]
pub(crate) struct DrainArgs {
    #[command(flatten)]
    backend: BackendArgs,
    /// Return only when the backend is empty
    #[arg(long)]
    wait: bool,
    /// Wait, but fail after this long; the backend stays drained [default with --wait: 5m]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// Wait, and at the timeout close the execs, attaches and port-forwards that are left
    #[arg(long)]
    close: bool,
    /// Even if it is the last ready backend, which takes the API down
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
pub(crate) struct UndrainArgs {
    #[command(flatten)]
    backend: BackendArgs,
    /// Return only when the backend is ready
    #[arg(long)]
    wait: bool,
    /// Wait, but fail after this long; the backend stays undrained [default with --wait: 5m]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
}

pub(crate) fn drain(DrainArgs { backend: args, wait, timeout, close, force }: &DrainArgs) -> Result<(), Exit> {
    let timeout = timeout.or((*wait || *close).then_some(DEFAULT_WAIT));
    args.target.operate(|instance| {
        let mut backend = ChosenBackend::find(instance, &args.backend)?;
        let first @ BackendUsage { changed, .. } = backend.ask(Some(true), *force)?;
        let mut warnings = first.warnings.clone();
        warnings.extend((!first.pool_ready).then(|| format!("no other backend of pool {} is ready", backend.pool)));
        let mut usage =
            backend.wait(first, timeout, |usage| (usage.open > 0 && usage.drained).then(|| describe(usage)))?;
        if *close && usage.drained {
            for stream in &usage.pod_streams {
                // One that has ended meanwhile is no failure, and one that stays is counted below.
                if let Ok(Some(IgnoredAny)) = backend.instance.call(&ControlRequest::Close { id: stream.id }) {
                    backend.instance.say(&format!("closed {stream}"));
                }
            }
            usage = backend.ask(None, false)?;
        }
        let name = backend.name();
        let text = match (usage.drained, usage.open) {
            (false, _) => format!("{name} was undrained meanwhile"),
            (true, 0) if args.target.is_remote() => format!("{name} is drained: it is empty"),
            (true, 0) => {
                format!("{name} is drained: it is empty on this instance; others may still use it (see --host)")
            }
            (true, _) => format!("{name} takes no new work: {}", describe(&usage)),
        };
        let failure = (timeout.is_some() && usage.open > 0).then(|| format!("{name} did not empty in time"));
        Ok(Outcome { failure, ..Outcome::new(json!(BackendUsage { changed, ..usage }), text, warnings) })
    })
}

pub(crate) fn undrain(UndrainArgs { backend: args, wait, timeout }: &UndrainArgs) -> Result<(), Exit> {
    let timeout = timeout.or(wait.then_some(DEFAULT_WAIT));
    args.target.operate(|instance| {
        let mut backend = ChosenBackend::find(instance, &args.backend)?;
        let (first, name) = (backend.ask(Some(false), false)?, backend.name());
        if first.drained {
            return Err(format!("{name} has `drain = true` in the file\nfix: remove that, and reload").into());
        }
        let (changed, warnings) = (first.changed, first.warnings.clone());
        let not_ready = |usage: &BackendUsage| {
            usage.not_ready.as_ref().map(|why| format!("it is {}", printable(why, MAX_REASON_LENGTH)))
        };
        let usage = backend.wait(first, timeout, |usage| not_ready(usage).filter(|_| !usage.drained))?;
        let text = match not_ready(&usage) {
            _ if usage.drained => format!("{name} was drained again meanwhile"),
            Some(why) => format!("{name} is no longer drained, but {why}"),
            None => format!("{name} is no longer drained, and is ready"),
        };
        let is_in_service = usage.not_ready.is_none() && !usage.drained;
        let failure = (timeout.is_some() && !is_in_service).then(|| format!("{name} did not get ready in time"));
        Ok(Outcome { failure, ..Outcome::new(json!(BackendUsage { changed, ..usage }), text, warnings) })
    })
}

fn describe(usage: &BackendUsage) -> String {
    let holders = usage.holders.iter().map(|client| {
        let user = client.user.as_ref().map(|user| format!(" as {user:?}")).unwrap_or_default();
        format!("\n  {} {} from {}{user}", client.count, client.kind.as_str(), client.client)
    });
    let pods = usage.pod_streams.iter().take(MAX_NAMED_STREAMS).map(|stream| format!("\n  {stream}"));
    format!("{} still open{}", usage.open, holders.chain(pods).collect::<String>())
}

/// A backend of one instance, whose pool is known.
struct ChosenBackend<'a> {
    instance: &'a mut Instance,
    pool: String,
    address: &'a str,
}

/// The part of a status that every version gives.
#[derive(Deserialize)]
struct PoolNames {
    pools: Vec<PoolName>,
}

#[derive(Deserialize)]
struct PoolName {
    name: String,
}

impl<'a> ChosenBackend<'a> {
    fn find(instance: &'a mut Instance, backend: &'a str) -> Result<Self, Failure> {
        // The slashes of `https://` name no pool.
        if let Some((pool, address)) = backend.split_once('/').filter(|(_, address)| !address.starts_with('/')) {
            return Ok(Self { instance, pool: pool.into(), address });
        }
        let PoolNames { pools } = instance.call(&ControlRequest::Status)?;
        match &pools.into_iter().map(|pool| pool.name).collect::<Vec<_>>()[..] {
            [pool] => Ok(Self { instance, pool: pool.clone(), address: backend }),
            names => Err(Failure {
                message: format!("there are several pools: {}\nfix: name one, as in POOL/{backend}", List(names)),
                exit: Exit::Usage,
            }),
        }
    }

    fn ask(&mut self, drained: Option<bool>, force: bool) -> Result<BackendUsage, String> {
        let (pool, backend) = (self.pool.clone(), self.address.into());
        self.instance.call(&ControlRequest::Backend { pool, backend, drained, force })
    }

    /// Asks again for as long as `obstacle` names one, and tells of each new one. Without `timeout`, it does not wait.
    fn wait(
        &mut self,
        mut usage: BackendUsage,
        timeout: Option<Duration>,
        obstacle: impl Fn(&BackendUsage) -> Option<String>,
    ) -> Result<BackendUsage, String> {
        let (started, mut told) = (Instant::now(), String::new());
        while let Some(obstacle) = obstacle(&usage).filter(|_| started.elapsed() < timeout.unwrap_or_default()) {
            if obstacle != told {
                self.instance.say(&format!("waiting: {obstacle}"));
                told = obstacle;
            }
            std::thread::sleep(POLL_INTERVAL);
            usage = self.ask(None, false)?;
        }
        Ok(usage)
    }

    fn name(&self) -> String {
        format!("{}/{}", self.pool, self.address)
    }
}

//! `apilb block` and `unblock`, which shut a client out of a running process and let it back in.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::json;

use super::Exit;
use super::instances::{Outcome, ProcessArgs};
use crate::server::access::Enforcement;
use crate::server::control::{BlockRequest, ControlRequest, UnblockRequest};
use crate::who::{InvalidWho, Who};

const MAX_DURATION: Duration = Duration::from_hours(365 * 24);

#[derive(clap::Args)]
pub(crate) struct UnblockArgs {
    /// user:NAME, group:NAME, cert:SHA256, token:HASH, address:CIDR or agent:PREFIX
    // Not parsed by clap, whose error would repeat a token that was pasted by mistake.
    #[arg(value_name = "WHO")]
    who: String,
    /// In this pool alone [default: every pool]
    #[arg(long, value_name = "NAME")]
    pool: Option<Arc<str>>,
    #[command(flatten)]
    target: ProcessArgs,
}

#[derive(clap::Args)]
pub(crate) struct BlockArgs {
    #[command(flatten)]
    client: UnblockArgs,
    /// Let the client back in after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
    duration: Option<Duration>,
    /// Even if it shuts out the nodes, or everybody
    #[arg(long)]
    force: bool,
}

pub(crate) fn block(BlockArgs { client, duration, force }: &BlockArgs) -> Result<(), Exit> {
    let (who, pool, until) = (client.who()?, &client.pool, duration.map(|duration| SystemTime::now() + duration));
    let command = if pool.is_some() { ControlRequest::PoolBlock } else { ControlRequest::Block };
    let request = command(BlockRequest { who: who.clone(), pool: pool.clone(), until, force: *force });
    let until = until.map(|until| humantime::format_rfc3339_seconds(until).to_string());
    let line = format!("block = [{}]", toml::Value::from(who.to_string()));
    client.target.operate(|instance| {
        let Enforcement { ended, mut warnings, changed, saved, save_error, .. } = instance.call(&request)?;
        let is_enforced = warnings.is_empty();
        warnings.extend(save_error);
        let mut text = format!(
            "{who} {}{}{}; ended {ended} open stream{}",
            if is_enforced { "is blocked" } else { "may still get in, though its rule is set" },
            client.scope(),
            until.as_ref().map(|until| format!(" until {until}")).unwrap_or_default(),
            if ended == 1 { "" } else { "s" },
        );
        if instance.host.is_none() {
            text += "\nThe rule holds on this instance only; --host gives it to others.";
        }
        if !saved {
            text +=
                "\nIt outlives reloads and handovers but not a restart. To keep it, set state_dir, or add to the pool:";
            text += &format!("\n  {line}");
        }
        let json = json!({
            "who": who, "pool": pool, "until": until, "ended": ended, "enforced": is_enforced,
            "changed": changed, "saved": saved, "line": line,
        });
        Ok(Outcome::new(json, text, warnings))
    })
}

pub(crate) fn unblock(client: &UnblockArgs) -> Result<(), Exit> {
    let (who, pool, scope) = (client.who()?, &client.pool, client.scope());
    let command = if pool.is_some() { ControlRequest::PoolUnblock } else { ControlRequest::Unblock };
    let request = command(UnblockRequest { who: who.clone(), pool: pool.clone() });
    client.target.operate(|instance| {
        let Enforcement { mut warnings, changed, save_error, .. } = instance.call(&request)?;
        warnings.extend(save_error);
        let text = match changed {
            true => format!("the rule {who} is lifted{scope}"),
            false => format!("there is no rule {who}{scope}; `apilb status` lists those in force"),
        };
        Ok(Outcome::new(json!({ "who": who, "pool": pool, "changed": changed }), text, warnings))
    })
}

impl UnblockArgs {
    fn scope(&self) -> String {
        self.pool.as_ref().map(|pool| format!(" in pool {pool}")).unwrap_or_default()
    }

    fn who(&self) -> Result<Who, Exit> {
        self.who.parse().map_err(|InvalidWho { problem, fix }| {
            eprintln!("error: WHO {problem}\nfix: {fix}");
            Exit::Usage
        })
    }
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    // To humantime `M` is a month, but whoever writes "5M" here means minutes.
    match humantime::parse_duration(&text.to_ascii_lowercase()) {
        Ok(duration) if !duration.is_zero() && duration <= MAX_DURATION => Ok(duration),
        _ => Err("write one such as 90s, 10m or 7d, of a year at most"),
    }
}

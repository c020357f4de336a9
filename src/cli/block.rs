//! `apilb block` and `unblock`, which shut a client out of a running process and let it back in.

use std::time::{Duration, SystemTime};

use serde_json::json;

use super::Exit;
use super::control::ProcessArgs;
use crate::server::access::Enforcement;
use crate::server::control::ControlRequest;
use crate::who::{InvalidWho, Who};

const MAX_DURATION: Duration = Duration::from_hours(365 * 24);

#[derive(clap::Args)]
pub(crate) struct UnblockArgs {
    /// user:NAME, group:NAME, cert:SHA256, token:HASH, address:CIDR or agent:PREFIX
    // Not parsed by clap, whose error would repeat a token that was pasted by mistake.
    #[arg(value_name = "WHO")]
    who: String,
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

pub(crate) fn block(BlockArgs { client, duration, force }: &BlockArgs) -> Exit {
    let run = || {
        let (who, until) = (client.who()?, duration.map(|duration| SystemTime::now() + duration));
        let request = ControlRequest::Block { who: who.clone(), until, force: *force };
        let Enforcement { ended, warnings, .. } = client.target.call(&request)?;
        let until = until.map(|until| humantime::format_rfc3339_seconds(until).to_string());
        let line = format!("block = [{}]", toml::Value::from(who.to_string()));
        let is_enforced = warnings.is_empty();
        let outcome = if is_enforced {
            format!("{who} is blocked")
        } else {
            format!("{who} may still get in, though its rule is set")
        };
        let text = format!(
            "{outcome}{}; ended {ended} open stream{}\n\
             The rule holds on this instance only, through reloads and handovers but not a restart.\n\
             To keep it, add it to the pool in each instance's file:\n  {line}",
            until.as_ref().map(|until| format!(" until {until}")).unwrap_or_default(),
            if ended == 1 { "" } else { "s" },
        );
        client.target.warn(&warnings);
        client
            .target
            .report(json!({ "who": who, "until": until, "ended": ended, "enforced": is_enforced, "line": line, "warnings": warnings }), &text);
        Ok(())
    };
    run().err().unwrap_or(Exit::Success)
}

pub(crate) fn unblock(client: &UnblockArgs) -> Exit {
    let run = || {
        let who = client.who()?;
        let Enforcement { warnings, .. } = client.target.call(&ControlRequest::Unblock { who: who.clone() })?;
        client.target.warn(&warnings);
        client.target.report(json!({ "who": who, "warnings": warnings }), &format!("the rule {who} is lifted"));
        Ok(())
    };
    run().err().unwrap_or(Exit::Success)
}

impl UnblockArgs {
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

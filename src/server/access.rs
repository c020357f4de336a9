//! The access rules of a running process: the file's, and those of `apilb block`.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::acl::{AccessRules, BlockRule};
use crate::config::{Config, Mode};
use crate::proxy::{self, RuleHits, RuleId};
use crate::upstream::timing::{NAME_WAIT, REVIEW_SPACING};
use crate::upstream::{Pool, Unnamed};
use crate::who::{AUTHENTICATED, Who};

/// What a change of the rules did.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Enforcement {
    /// Requests, streams and passthrough connections that were open.
    pub ended: usize,
    /// Where it does not hold, or may not.
    pub warnings: Vec<String>,
    /// An earlier process did not answer, and will be told again.
    pub pending: bool,
}

/// A `block` rule in force.
#[derive(Serialize, Deserialize)]
pub(crate) struct BlockReport {
    pub who: String,
    /// The pool in whose table it is written. Absent for a rule given by command, which holds for every pool.
    pub pool: Option<String>,
    pub unless_from: Vec<IpNet>,
    #[serde(with = "crate::text::optional_rfc3339")]
    pub until: Option<SystemTime>,
    #[serde(flatten)]
    pub hits: RuleHits,
}

impl BlockReport {
    pub(crate) fn hide_users(&mut self) {
        if let Some((kind @ ("user" | "group" | "cert" | "token"), _)) = self.who.split_once(':') {
            self.who = format!("{kind}:(see admin.show_users)");
        }
        self.hits.clients.iter_mut().for_each(|client| client.who = None);
    }
}

pub(crate) fn adopt_file(config: &Config) {
    proxy::update_rules(AccessRules {
        commanded: proxy::rules_in_force().commanded.clone(),
        pools: config.pools.iter().map(|pool| (pool.name.clone(), pool.rules.clone())).collect(),
        listeners: config.listeners.iter().map(|listener| (listener.name.clone(), listener.filters.clone())).collect(),
    });
}

/// The rules given by command that have not ended.
pub(crate) fn commanded() -> Vec<BlockRule> {
    let now = SystemTime::now();
    proxy::rules_in_force().commanded.rules().iter().filter(|rule| rule.is_in_force(now)).cloned().collect()
}

pub(crate) fn set_commanded(rules: Vec<BlockRule>) {
    proxy::update_rules(AccessRules { commanded: Arc::new(rules.into()), ..AccessRules::default() });
}

/// Adds a rule, or gives the one for the same client a new end. Returns warnings about its reach.
pub(crate) async fn block(
    config: &Config,
    pools: &[Arc<Pool>],
    rule: BlockRule,
    force: bool,
) -> Result<Vec<String>, String> {
    let who = rule.who.clone();
    let routes = || config.listeners.iter().flat_map(|listener| listener.all_routes());
    let is_seen_in_passthrough = matches!(who, Who::Address(_));
    if !is_seen_in_passthrough && routes().all(|route| route.mode == Mode::Passthrough) {
        return Err(format!(
            "this process terminates no name, so it cannot tell who is {who}\nfix: block by address:, or set mode = \"terminate\""
        ));
    }
    if !force {
        let fix = "fix: narrow the rule, or add --force";
        if let Some(whom) = rule.overreach() {
            return Err(format!("{who} would shut out {whom}\n{fix}"));
        }
        // A rule by name or certificate that hits a node is aimed at that node.
        if matches!(who, Who::Address(_) | Who::Agent(_) | Who::Group(_))
            && let open @ 1.. = proxy::count_node_requests_hit(vec![rule.clone()].into()).await
        {
            return Err(format!("{who} would shut out nodes: it matches {open} of their open requests\n{fix}"));
        }
    }
    // A review that a reload has left under way would end this rule's streams, and they would not be counted.
    proxy::review_permits().await;
    let until = rule.until.map(|until| humantime::format_rfc3339_seconds(until).to_string());
    tracing::info!(rule = %who, until, "blocked by command");
    set_commanded(commanded().into_iter().filter(|other| other.who != who).chain([rule]).collect());

    let mut warnings = Vec::new();
    if !is_seen_in_passthrough
        && routes().any(|route| route.mode == Mode::Passthrough && config.pools[route.pool].terminated)
    {
        warnings.push("a passthrough name leads to the same pool, and there this rule cannot see the client".into());
    }
    warnings.extend(unnamed_tokens(pools, &who).await);
    Ok(warnings)
}

/// A warning, if tokens are in use that a rule for this user or group would miss. Reviews under way get time to end.
async fn unnamed_tokens(pools: &[Arc<Pool>], who: &Who) -> Option<String> {
    let (lacks, count): (_, fn(Unnamed) -> usize) = match who {
        Who::User(_) => ("name", |unnamed| unnamed.without_name),
        Who::Group(group) if **group != *AUTHENTICATED => ("groups", |unnamed| unnamed.without_groups),
        _ => return None,
    };
    let unnamed = || pools.iter().map(|pool| count(pool.tokens.unnamed(Instant::now()))).sum::<usize>();
    let deadline = Instant::now() + NAME_WAIT;
    while unnamed() > 0 && Instant::now() < deadline {
        tokio::time::sleep(REVIEW_SPACING).await;
    }
    let unnamed = Some(unnamed()).filter(|unnamed| *unnamed > 0)?;
    Some(format!(
        "the apiserver has not told the {lacks} of {unnamed} token{} in use, which this rule can miss until it does; \
         fix: look for an admission webhook that fails SelfSubjectReviews, or block by token: or address:",
        if unnamed == 1 { "" } else { "s" }
    ))
}

/// Returns a warning if the file still blocks the client.
pub(crate) fn unblock(config: &Config, who: &Who) -> Result<Vec<String>, String> {
    let in_file = config.pools.iter().find(|pool| pool.rules.block.get(who).is_some()).map(|pool| {
        format!("{who} is blocked by the file, under pools.{}; fix: remove it there, and reload", pool.name)
    });
    let (lifted, kept): (Vec<_>, Vec<_>) = commanded().into_iter().partition(|rule| rule.who == *who);
    if lifted.is_empty() {
        return Err(in_file.unwrap_or(format!("there is no rule {who}; fix: `apilb status` lists those in force")));
    }
    tracing::info!(rule = %who, "unblocked by command");
    set_commanded(kept);
    Ok(Vec::from_iter(in_file))
}

/// Those given by command first.
pub(crate) fn reports(config: &Config) -> Vec<BlockReport> {
    let report = |pool: Option<&Arc<str>>, rule: &BlockRule| BlockReport {
        who: rule.who.to_string(),
        pool: pool.map(ToString::to_string),
        unless_from: rule.unless_from.iter().copied().collect(),
        until: rule.until,
        hits: RuleHits::of(&RuleId { pool: pool.cloned(), who: rule.who.clone() }),
    };
    let written =
        config.pools.iter().flat_map(|pool| pool.rules.block.rules().iter().map(|rule| report(Some(&pool.name), rule)));
    commanded().iter().map(|rule| report(None, rule)).chain(written).collect()
}

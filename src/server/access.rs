//! The access rules of a running process: the file's, and those of `apilb block`.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::acl::{AccessRules, BlockList, BlockRule, PoolRules};
use crate::config::{Config, Mode, PoolConfig};
use crate::proxy;
use crate::text::List;
use crate::upstream::timing::{NAME_WAIT, REVIEW_SPACING};
use crate::upstream::{Pool, Unnamed};
use crate::who::{AUTHENTICATED, Who};
use crate::work::{self, RuleHits, RuleId};

/// What a change of the rules did.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Enforcement {
    /// Requests, streams and passthrough connections that were open.
    pub ended: usize,
    /// Where it does not hold, or may not.
    pub warnings: Vec<String>,
    /// An earlier process did not answer, and will be told again.
    pub pending: bool,
    /// The rules are not as they were.
    #[serde(default)]
    pub changed: bool,
    /// They are in the state file.
    #[serde(default)]
    pub saved: bool,
    /// Why they could not be written there, with the fix.
    pub save_error: Option<String>,
}

/// A `block` rule in force.
#[derive(Serialize, Deserialize)]
pub(crate) struct BlockReport {
    pub who: String,
    /// Absent for a rule that was given by command for every pool.
    pub pool: Option<String>,
    pub unless_from: Vec<IpNet>,
    /// When it was given by command. Absent for a rule of the file.
    #[serde(default, with = "crate::text::optional_rfc3339")]
    pub since: Option<SystemTime>,
    #[serde(with = "crate::text::optional_rfc3339")]
    pub until: Option<SystemTime>,
    #[serde(flatten)]
    pub hits: RuleHits,
}

impl BlockReport {
    pub(crate) fn is_commanded(&self) -> bool {
        self.pool.is_none() || self.since.is_some()
    }

    pub(crate) fn hide_users(&mut self) {
        if let Some((kind @ ("user" | "group" | "cert" | "token"), _)) = self.who.split_once(':') {
            self.who = format!("{kind}:(see admin.show_users)");
        }
        self.hits.clients.iter_mut().for_each(|client| client.who = None);
    }
}

/// A rule that was given by command. Also a message of the handover, in which the release sends only `rule`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Block {
    #[serde(flatten)]
    pub rule: BlockRule,
    /// Absent where it holds for every pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<Arc<str>>,
    #[serde(default = "SystemTime::now", with = "crate::text::rfc3339")]
    pub since: SystemTime,
}

/// The rules that were given by command.
#[derive(Default)]
pub(super) struct Blocks(RefCell<Vec<Block>>);

impl Blocks {
    /// Takes up a predecessor's rules, or the state file's. They hold from the next `enact`.
    pub(super) fn adopt(&self, blocks: Vec<Block>) {
        self.0.replace(blocks);
    }

    /// Those that have not ended.
    pub(super) fn list(&self) -> Vec<Block> {
        let now = SystemTime::now();
        self.0.borrow().iter().filter(|block| block.rule.is_in_force(now)).cloned().collect()
    }

    /// Puts the file's rules and these in force.
    pub(super) fn enact(&self, config: &Config) {
        let blocks = self.list();
        let commanded = |pool: Option<&Arc<str>>| -> Vec<_> {
            blocks.iter().filter(|block| block.pool.as_ref() == pool).map(|block| block.rule.clone()).collect()
        };
        let of_pool = |pool: &Arc<PoolConfig>| {
            let block = with_commanded(&pool.rules.block, commanded(Some(&pool.name)));
            (pool.name.clone(), PoolRules { block, ..pool.rules.clone() })
        };
        proxy::update_rules(AccessRules {
            commanded: Arc::new(commanded(None).into()),
            pools: config.pools.iter().map(of_pool).collect(),
            listeners: config.listeners.iter().map(|each| (each.name.clone(), each.filters.clone())).collect(),
        });
        self.0.replace(blocks);
    }

    /// A warning for each rule whose pool the file no longer has, as after a rename. It holds again if the pool returns.
    pub(super) fn without_pool(&self, config: &Config) -> Vec<String> {
        let warning = |Block { rule: BlockRule { who, .. }, pool, .. }| {
            let name = pool.filter(|name| config.pools.iter().all(|pool| pool.name != *name))?;
            Some(format!(
                "the rule {who} shuts nobody out, since there is no pool {name}; \
                 fix: lift it with `apilb unblock`, and give it again if the pool has another name now"
            ))
        };
        self.list().into_iter().filter_map(warning).collect()
    }

    /// Takes the rules that have ended out of the lists, where one may stand in the place of a rule of the file.
    pub(super) fn forget_ended(&self, config: &Config) {
        let now = SystemTime::now();
        if self.0.borrow().iter().any(|block| !block.rule.is_in_force(now)) {
            self.enact(config);
        }
    }

    /// Adds a rule, or gives the same one a new end. The result has warnings about its reach.
    pub(super) async fn block(
        &self,
        config: &Config,
        pools: &[Arc<Pool>],
        rule: BlockRule,
        pool: Option<Arc<str>>,
        force: bool,
    ) -> Result<Enforcement, String> {
        if let Some(name) = pool.as_ref().filter(|name| config.pools.iter().all(|pool| pool.name != **name)) {
            let names: Vec<_> = config.pools.iter().map(|pool| &pool.name).collect();
            return Err(format!("there is no pool {name:?}; the pools are: {}", List(&names)));
        }
        let who = rule.who.clone();
        let routes = || {
            config
                .listeners
                .iter()
                .flat_map(|listener| listener.all_routes())
                .filter(|route| pool.as_ref().is_none_or(|pool| config.pools[route.pool].name == *pool))
        };
        let is_seen_in_passthrough = matches!(who, Who::Address(_));
        if !is_seen_in_passthrough && routes().all(|route| route.mode == Mode::Passthrough) {
            return Err(format!(
                "this process terminates no name{}, so it cannot tell who is {who}\nfix: block by address:, or set mode = \"terminate\"",
                pool.as_ref().map(|pool| format!(" of pool {pool}")).unwrap_or_default()
            ));
        }
        if !force {
            let fix = "fix: narrow the rule, or add --force";
            if let Some(whom) = rule.overreach() {
                return Err(format!("{who} would shut out {whom}\n{fix}"));
            }
            // A rule by name or certificate that hits a node is aimed at that node.
            if matches!(who, Who::Address(_) | Who::Agent(_) | Who::Group(_))
                && let open @ 1.. = proxy::count_node_requests_hit(vec![rule.clone()].into(), pool.clone()).await
            {
                return Err(format!("{who} would shut out nodes: it matches {open} of their open requests\n{fix}"));
            }
        }
        // A review that a reload has left under way would end this rule's streams, and they would not be counted.
        work::review().await;
        let until = rule.until.map(|until| humantime::format_rfc3339_seconds(until).to_string());
        tracing::info!(rule = %who, pool = pool.as_deref(), until, "blocked by command");
        let mut blocks = self.list();
        let earlier = blocks.extract_if(.., |block| block.rule.who == who && block.pool == pool).next();
        let changed = earlier.as_ref().is_none_or(|earlier| earlier.rule != rule);
        let since = earlier.map_or_else(SystemTime::now, |earlier| earlier.since);
        blocks.push(Block { rule, pool: pool.clone(), since });
        self.adopt(blocks);
        self.enact(config);

        let mut warnings = Vec::new();
        if !is_seen_in_passthrough
            && routes().any(|route| route.mode == Mode::Passthrough && config.pools[route.pool].terminated)
        {
            warnings
                .push("a passthrough name leads to the same pool, and there this rule cannot see the client".into());
        }
        let pools: Vec<_> =
            pools.iter().filter(|each| pool.as_ref().is_none_or(|name| each.name == *name)).cloned().collect();
        warnings.extend(unnamed_tokens(&pools, &who).await);
        Ok(Enforcement { changed, warnings, ..Enforcement::default() })
    }

    /// Lifts a client's rule for one pool, or else all of its rules. It warns of a rule that still blocks the client.
    pub(super) fn unblock(&self, config: &Config, who: &Who, pool: Option<Arc<str>>) -> Result<Enforcement, String> {
        let is_meant = |name: Option<&Arc<str>>| pool.is_none() || name == pool.as_ref();
        let (lifted, kept): (Vec<_>, Vec<_>) =
            self.list().into_iter().partition(|block| block.rule.who == *who && is_meant(block.pool.as_ref()));
        let in_file =
            config.pools.iter().find(|pool| is_meant(Some(&pool.name)) && pool.rules.block.get(who).is_some());
        let still_blocked = match in_file {
            Some(pool) => Some(format!(
                "{who} is blocked by the file, under pools.{}; fix: remove it there, and reload",
                pool.name
            )),
            None => kept
                .iter()
                .any(|block| block.rule.who == *who && block.pool.is_none())
                .then(|| format!("{who} is blocked in every pool; fix: lift that rule, without --pool")),
        };
        if lifted.is_empty() {
            return still_blocked.map_or(Ok(Enforcement::default()), Err);
        }
        tracing::info!(rule = %who, pool = pool.as_deref(), "unblocked by command");
        self.adopt(kept);
        self.enact(config);
        Ok(Enforcement { changed: true, warnings: Vec::from_iter(still_blocked), ..Enforcement::default() })
    }

    /// These, and then the file's.
    pub(super) fn reports(&self, config: &Config) -> Vec<BlockReport> {
        let report = |pool: Option<&Arc<str>>, rule: &BlockRule, since| BlockReport {
            who: rule.who.to_string(),
            pool: pool.map(ToString::to_string),
            unless_from: rule.unless_from.iter().copied().collect(),
            since,
            until: rule.until,
            hits: RuleHits::of(&RuleId { pool: pool.cloned(), who: rule.who.clone() }),
        };
        let written = config
            .pools
            .iter()
            .flat_map(|pool| pool.rules.block.rules().iter().map(|rule| report(Some(&pool.name), rule, None)));
        self.list()
            .iter()
            .map(|block| report(block.pool.as_ref(), &block.rule, Some(block.since)))
            .chain(written)
            .collect()
    }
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

/// A pool's list has one rule for each client. The file's stands, unless it has exceptions, which a command's lacks.
fn with_commanded(written: &Arc<BlockList>, mut commanded: Vec<BlockRule>) -> Arc<BlockList> {
    commanded.retain(|rule| written.get(&rule.who).is_none_or(|rule| rule.unless_from.iter().next().is_some()));
    if commanded.is_empty() {
        return written.clone();
    }
    // `forget_ended` puts the file's rule back. If this one ended by itself, neither would hold until then.
    commanded.iter_mut().filter(|rule| written.get(&rule.who).is_some()).for_each(|rule| rule.until = None);
    let commanded = BlockList::from(commanded);
    let others = written.rules().iter().filter(|rule| commanded.get(&rule.who).is_none());
    Arc::new(others.chain(commanded.rules()).cloned().collect::<Vec<_>>().into())
}

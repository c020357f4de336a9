//! `block`: rules that shut clients out, indexed so that their number hardly matters.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::SystemTime;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::address::Networks;
use super::prefix_map::PrefixMap;
use crate::who::{AUTHENTICATED, NODES, Who};

/// No site's own network is wider.
const WIDEST_SITE_PREFIX: u8 = 8;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockRule {
    pub who: Who,
    pub unless_from: Networks,
    pub until: Option<SystemTime>,
}

/// No two of its rules have the same `who`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<BlockRule>", into = "Vec<BlockRule>")]
pub struct BlockList {
    rules: Vec<BlockRule>,
    /// These three hold indexes into `rules`.
    by_who: HashMap<Who, usize>,
    by_network: PrefixMap<IpNet, usize>,
    by_agent: PrefixMap<Vec<u8>, usize>,
    /// It has a `user:` or a `group:` rule.
    pub(super) names_users: bool,
}

/// All that a client is or claims to be.
#[derive(Debug)]
pub struct Claimant {
    /// Users, groups, certificates and tokens.
    pub names: Vec<Who>,
    pub address: IpAddr,
    pub agent: Vec<u8>,
}

impl BlockRule {
    pub fn new(who: Who, until: Option<SystemTime>) -> Self {
        Self { who, unless_from: Networks::default(), until }
    }

    pub fn is_in_force(&self, now: SystemTime) -> bool {
        self.until.is_none_or(|until| now < until)
    }

    /// Whom it shuts out, if that is plainly more than one would want.
    pub fn overreach(&self) -> Option<&'static str> {
        const KUBELET: &str = "kubelet/";
        match &self.who {
            _ if self.unless_from.iter().next().is_some() => None,
            Who::Group(group) if &**group == AUTHENTICATED => Some("everybody"),
            Who::Address(network) if network.prefix_len() < WIDEST_SITE_PREFIX => Some("everybody"),
            Who::Group(group) if &**group == NODES => Some("the nodes"),
            Who::Agent(start) if KUBELET.starts_with(&**start) || start.starts_with(KUBELET) => Some("the nodes"),
            _ => None,
        }
    }
}

impl BlockList {
    pub fn rules(&self) -> &[BlockRule] {
        &self.rules
    }

    pub fn get(&self, who: &Who) -> Option<&BlockRule> {
        self.by_who.get(who).map(|&at| &self.rules[at])
    }

    /// A rule that shuts this client out.
    pub fn find(&self, client: &Claimant, now: SystemTime) -> Option<&BlockRule> {
        let network = IpNet::from(client.address.to_canonical());
        let named = client.names.iter().filter_map(|name| self.by_who.get(name));
        let candidates = named.chain(self.by_network.covering(&network)).chain(self.by_agent.covering(&client.agent));
        candidates
            .map(|&at| &self.rules[at])
            .find(|rule| rule.is_in_force(now) && !rule.unless_from.contains(client.address))
    }
}

impl From<Vec<BlockRule>> for BlockList {
    fn from(rules: Vec<BlockRule>) -> Self {
        let (mut networks, mut agents) = (Vec::new(), Vec::new());
        for (at, rule) in rules.iter().enumerate() {
            match &rule.who {
                Who::Address(network) => networks.push((network.trunc(), at)),
                Who::Agent(start) => agents.push((start.as_bytes().to_vec(), at)),
                Who::User(_) | Who::Group(_) | Who::Token(_) | Who::Cert(_) => {}
            }
        }
        Self {
            by_who: rules.iter().enumerate().map(|(at, rule)| (rule.who.clone(), at)).collect(),
            by_network: networks.into_iter().collect(),
            names_users: rules.iter().any(|rule| matches!(rule.who, Who::User(_) | Who::Group(_))),
            by_agent: agents.into_iter().collect(),
            rules,
        }
    }
}

impl From<BlockList> for Vec<BlockRule> {
    fn from(list: BlockList) -> Self {
        list.rules
    }
}

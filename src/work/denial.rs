//! Why an access rule keeps a client out, and the counts and log lines of that.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::net::Guarded;
use crate::telemetry::Throttle;
use crate::telemetry::metrics::{Denied, DeniedOpen};
use crate::text::printable;
use crate::who::Who;

/// For each rule.
const MAX_RECENT_CLIENTS: usize = 5;
const MAX_NAME_LENGTH: usize = 200;

static HITS: Guarded<BTreeMap<RuleId, (RuleHits, Throttle)>> = Guarded::new(BTreeMap::new());

#[derive(Clone, Debug)]
pub(crate) enum Denial {
    /// By `allow` or `deny`.
    Address,
    NoProxyHeader,
    Blocked {
        rule: RuleId,
        until: Option<SystemTime>,
    },
    /// With the end of a sentence that begins "the certificate".
    Revoked(Arc<str>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RuleId {
    /// `None` for a rule given by command.
    pub pool: Option<Arc<str>>,
    pub who: Who,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DenialEffect {
    /// A new request or connection.
    Refused,
    /// One that was open when the rule came.
    Ended,
}

/// What a `block` rule has done in this process.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RuleHits {
    pub refused: u64,
    pub ended: u64,
    /// The latest first.
    pub clients: VecDeque<HitClient>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HitClient {
    /// Absent unless the apiserver's name for it is known.
    pub who: Option<String>,
    pub address: IpAddr,
}

impl Denial {
    pub(crate) fn has_lapsed(&self) -> bool {
        matches!(self, Self::Blocked { until: Some(until), .. } if *until <= SystemTime::now())
    }

    /// Counts and logs it. Each `block` rule has a throttle of its own, so that a flood at one hides no other.
    pub(crate) fn report(
        &self,
        effect: DenialEffect,
        peer: SocketAddr,
        listener: &str,
        sni: Option<&str>,
        who: Option<Who>,
    ) {
        static THROTTLES: [Throttle; 4] = [const { Throttle::new() }; _];
        let (refused, ended) = match self {
            Self::Address => (Denied::Address, Some(DeniedOpen::Address)),
            Self::NoProxyHeader => (Denied::ProxyHeader, None),
            Self::Blocked { .. } => (Denied::Block, Some(DeniedOpen::Block)),
            Self::Revoked(_) => (Denied::Crl, Some(DeniedOpen::Crl)),
        };
        match (effect, ended) {
            (DenialEffect::Ended, Some(ended)) => ended.count(),
            _ => refused.count(),
        }
        let who = who.map(|who| printable(&who.to_string(), MAX_NAME_LENGTH));
        let (rule, count) = match self {
            Self::Blocked { rule, .. } => {
                let mut all = HITS.lock();
                let (hits, throttle) =
                    all.entry(rule.clone()).or_insert_with(|| (RuleHits::default(), Throttle::new()));
                hits.add(effect, HitClient { who: who.clone(), address: peer.ip() });
                (rule.who.to_string(), throttle.due())
            }
            _ => (refused.as_str().to_owned(), THROTTLES[refused as usize].due()),
        };
        if let Some(count) = count {
            let done = if effect == DenialEffect::Ended { "a stream was ended" } else { "access denied" };
            tracing::warn!(client = %peer, listener, sni, who, rule, count, "{done}: {self}");
        }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address => f.write_str("allow and deny do not admit this client's address, or strict_sni its name"),
            Self::NoProxyHeader => {
                f.write_str("this listener requires a PROXY header from a peer in proxy_protocol_from")
            }
            Self::Blocked { rule, until } => {
                write!(f, "this client is blocked by the rule {}", rule.who)?;
                until.iter().try_for_each(|until| write!(f, " until {}", humantime::format_rfc3339_seconds(*until)))
            }
            Self::Revoked(why) => write!(f, "the client certificate {why}"),
        }
    }
}

impl RuleHits {
    pub(crate) fn of(rule: &RuleId) -> Self {
        HITS.lock().get(rule).map(|(hits, _)| hits.clone()).unwrap_or_default()
    }

    pub(crate) fn retain(mut still_exists: impl FnMut(&RuleId) -> bool) {
        HITS.lock().retain(|rule, _| still_exists(rule));
    }

    fn add(&mut self, effect: DenialEffect, client: HitClient) {
        *if effect == DenialEffect::Ended { &mut self.ended } else { &mut self.refused } += 1;
        self.clients.retain(|known| *known != client);
        self.clients.push_front(client);
        self.clients.truncate(MAX_RECENT_CLIENTS);
    }
}

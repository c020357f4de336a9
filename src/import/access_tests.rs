//! For any ordered rules, the imported `allow` and `deny` let in the same clients as trying the rules one by one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use toml::Value;

use super::{HostEnvironment, NoteKind, Tool, import};

const NAMES: [&str; 3] = ["a.test", "b.test", "other.test"];

/// An HAProxy rule. Its condition holds where each term of any alternative does.
#[derive(Clone, Debug)]
struct Rule {
    phase: &'static str,
    accepts: bool,
    unless: bool,
    alternatives: Vec<Vec<(bool, Term)>>,
}

#[derive(Clone, Debug)]
enum Term {
    Source(Vec<IpNet>),
    Name(&'static str),
}

/// Few addresses, so that networks often nest and touch, among them the ends of each family.
fn network() -> impl Strategy<Value = IpNet> {
    let octets = vec(select(&[0u8, 1, 128, 254, 255][..]), 4);
    (octets, any::<bool>(), select(&[0u8, 1, 7, 8, 9, 16, 24, 31, 32][..])).prop_map(|(o, v4, length)| {
        let [a, b, c, d] = [o[0], o[1], o[2], o[3]];
        let network = if v4 {
            IpNet::new(Ipv4Addr::new(a, b, c, d).into(), length)
        } else {
            let rest = if d == 255 { u16::MAX } else { 0 };
            let first = u16::from_be_bytes([a | 0x80, b]);
            IpNet::new(Ipv6Addr::new(first, c.into(), rest, rest, rest, rest, rest, rest).into(), (length * 4).max(1))
        };
        network.unwrap().trunc()
    })
}

fn rule() -> impl Strategy<Value = Rule> {
    let term =
        prop_oneof![3 => vec(network(), 1..3).prop_map(Term::Source), 1 => select(&NAMES[..2]).prop_map(Term::Name)];
    let alternatives = vec(vec((any::<bool>(), term), 1..3), 1..3);
    (select(&["connection", "session", "content"][..]), any::<bool>(), any::<bool>(), alternatives).prop_map(
        |(phase, accepts, unless, alternatives)| {
            let named = alternatives.iter().flatten().any(|(_, term)| matches!(term, Term::Name(_)));
            Rule { phase: if named { "content" } else { phase }, accepts, unless, alternatives }
        },
    )
}

impl Rule {
    fn line(&self) -> String {
        let term = |(negated, term): &(bool, Term)| {
            let test = match term {
                Term::Source(networks) => networks.iter().fold("src".to_owned(), |test, each| format!("{test} {each}")),
                Term::Name(name) => format!("req.ssl_sni {name}"),
            };
            format!("{}{{ {test} }}", if *negated { "!" } else { "" })
        };
        let each: Vec<_> =
            self.alternatives.iter().map(|terms| terms.iter().map(term).collect::<Vec<_>>().join(" ")).collect();
        let (action, keyword) =
            (if self.accepts { "accept" } else { "reject" }, if self.unless { "unless" } else { "if" });
        format!("tcp-request {} {action} {keyword} {}\n", self.phase, each.join(" || "))
    }

    fn matches(&self, client: IpAddr, name: &str) -> bool {
        let holds = |(negated, term): &(bool, Term)| match term {
            Term::Source(networks) => networks.iter().any(|network| network.contains(&client)) != *negated,
            Term::Name(tested) => (*tested == name) != *negated,
        };
        self.alternatives.iter().any(|terms| terms.iter().all(holds)) != self.unless
    }
}

/// Each end of each network, and the addresses just outside it.
fn edges(networks: impl Iterator<Item = IpNet>) -> Vec<IpAddr> {
    let around = |address: IpAddr| {
        [-1i8, 0, 1].map(|step| match address {
            IpAddr::V4(v4) => IpAddr::from(Ipv4Addr::from_bits(v4.to_bits().wrapping_add_signed(step.into()))),
            IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits().wrapping_add_signed(step.into())).into(),
        })
    };
    let ends = networks.flat_map(|network| [network.network(), network.broadcast()]);
    ends.chain(["192.0.2.1", "2001:db8::1"].map(|other| other.parse().unwrap())).flat_map(around).collect()
}

/// The imported listener, and whether a restriction stopped the import.
fn imported(tool: Tool, text: &str) -> (Value, bool) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let import = import(tool, file.path(), HostEnvironment { variable: |_| None, resolve: |_| Vec::new() }).unwrap();
    let config: toml::Table = import.config.unwrap().parse().unwrap();
    (config["listeners"]["api"].clone(), import.notes.of(NoteKind::Restriction).next().is_some())
}

/// Judges a client as docs/configuration.md says: a route's `allow` replaces the listener's, and its `deny` adds to it.
fn admits(listener: &Value, client: IpAddr, name: &str) -> bool {
    let has = |table: &Value, key: &str| {
        let mut networks = table.get(key)?.as_array().unwrap().iter();
        Some(networks.any(|network| network.as_str().unwrap().parse::<IpNet>().unwrap().contains(&client)))
    };
    let mut routes = listener.get("routes").and_then(Value::as_array).into_iter().flatten();
    let route = routes.find(|route| route["names"].as_array().unwrap().contains(&name.into()));
    if route.is_none() && listener.get("strict_sni").is_some() {
        return false;
    }
    let route = route.unwrap_or(listener);
    let allowed = has(route, "allow").or(has(listener, "allow")).unwrap_or(true);
    allowed && has(route, "deny") != Some(true) && has(listener, "deny") != Some(true)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 256, rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn nginx_rules_let_in_the_same_clients(rules in vec((any::<bool>(), proptest::option::weighted(0.9, network())), 0..8)) {
        let line = |(allows, network): &(bool, Option<IpNet>)| {
            let network = network.map_or("all".to_owned(), |network| network.to_string());
            format!("{} {network};\n", if *allows { "allow" } else { "deny" })
        };
        let lines: String = rules.iter().map(line).collect();
        let (listener, stopped) = imported(Tool::Nginx, &format!("server {{ listen 1; proxy_pass a:6443; {lines} }}"));
        prop_assert!(!stopped);
        for client in edges(rules.iter().filter_map(|(_, network)| *network)) {
            let first = rules.iter().find(|(_, network)| network.is_none_or(|network| network.contains(&client)));
            prop_assert_eq!(admits(&listener, client, ""), first.is_none_or(|(allows, _)| *allows), "{}", client);
        }
    }

    #[test]
    fn haproxy_rules_let_in_the_same_clients(rules in vec(rule(), 0..5)) {
        let lines: String = rules.iter().map(Rule::line).collect();
        let (listener, stopped) = imported(Tool::Haproxy, &format!("listen api\nbind :1\nserver a a:6443\n{lines}"));
        let terms = rules.iter().flat_map(|rule| rule.alternatives.iter().flatten());
        let clients = edges(terms.flat_map(|(_, term)| if let Term::Source(all) = term { all.clone() } else { vec![] }));
        let admitted = |client: IpAddr, name: &str| {
            let first = |phase: &str| rules.iter().find(|rule| rule.phase == phase && rule.matches(client, name));
            ["connection", "session", "content"].iter().all(|phase| first(phase).is_none_or(|rule| rule.accepts))
        };
        prop_assert!(!stopped);
        for name in NAMES {
            for client in &clients {
                prop_assert_eq!(admits(&listener, *client, name), admitted(*client, name), "{} for {}", client, name);
            }
        }
    }
}

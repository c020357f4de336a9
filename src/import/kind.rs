//! Guesses whether a pool is of apiservers, or of another service that such files balance.

use super::directive::Directive;

/// The apiserver's port under kubeadm and most others, and under MicroK8s.
const API_PORTS: [u16; 2] = [6443, 16443];
/// SSH, HTTP, etcd, konnectivity, RKE2's supervisor, the kubelet, OpenShift's machine config, Talos.
const OTHER_PORTS: [u16; 11] = [22, 80, 2379, 2380, 8080, 8132, 9345, 10250, 22623, 22624, 50000];
const OTHER_NAMES: [&str; 12] = [
    "ingress",
    "router",
    "etcd",
    "apps",
    "machine",
    "konnectivity",
    "supervisor",
    "regist",
    "dashboard",
    "console",
    "worker",
    "traefik",
];
const API_NAMES: [&str; 6] = ["api", "apiserver", "apiservers", "kubeapi", "masters", "controlplane"];

pub(crate) struct KindHints<'a> {
    pub name: &'a str,
    pub listen_port: u16,
    /// The file has no other pool.
    pub is_alone: bool,
    /// It is probed at /readyz or /livez, over TLS.
    pub is_checked_as_apiserver: bool,
    /// TLS ends here and starts anew.
    pub is_terminated: bool,
    /// The file names an apiserver's port somewhere, so a pool without one is more likely a web site.
    pub has_apiserver_port: bool,
}

/// Why a pool is taken for apiservers, the strongest reason first.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Evidence {
    Port,
    Alone,
    Check,
    Name,
    ListenPort,
    Terminated,
}

impl KindHints<'_> {
    /// `None` for another service. `ports` are the backends'.
    pub(crate) fn evidence(&self, ports: &[u16]) -> Option<Evidence> {
        let on = |known: &[u16]| ports.iter().any(|port| known.contains(port));
        let name = self.name.to_ascii_lowercase();
        if on(&API_PORTS) {
            return Some(Evidence::Port);
        }
        if on(&OTHER_PORTS) || OTHER_NAMES.iter().any(|other| name.contains(other)) {
            return None;
        }
        let reasons = [
            (Evidence::Port, API_PORTS.contains(&self.listen_port) && self.is_alone),
            (Evidence::Alone, self.is_alone),
            (Evidence::Check, self.is_checked_as_apiserver),
            (Evidence::Name, name.split(['-', '_', '.']).any(|word| API_NAMES.contains(&word))),
            (Evidence::ListenPort, API_PORTS.contains(&self.listen_port)),
            (Evidence::Terminated, self.is_terminated && !self.has_apiserver_port),
        ];
        reasons.into_iter().find_map(|(evidence, holds)| holds.then_some(evidence))
    }
}

impl Evidence {
    /// The reason in words, unless it leaves no doubt.
    pub(crate) fn guess(self) -> Option<&'static str> {
        match self {
            Self::Port => None,
            Self::Alone => Some("since the file has no others"),
            Self::Check => Some("by their health check"),
            Self::Name => Some("by their name"),
            Self::ListenPort => Some("by the port that leads to them"),
            Self::Terminated => Some("only because the file shows no likelier ones"),
        }
    }
}

pub(crate) fn has_apiserver_port(directives: &[Directive]) -> bool {
    let has_port = |word: &String| {
        let mut numbers = word.split(':').skip(1).filter_map(|rest| rest.split(['/', '$']).next()?.parse().ok());
        numbers.any(|port| API_PORTS.contains(&port))
    };
    let lines = directives.iter().flat_map(Directive::tree);
    lines.filter(|line| matches!(&*line.name, "server" | "proxy_pass")).flat_map(|line| &line.args).any(has_port)
}

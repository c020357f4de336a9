//! What an exec, an attach or a port-forward asks for, as far as that may be shown to an operator.

use http::header::UPGRADE;
use http::{HeaderMap, Uri};
use serde::{Deserialize, Serialize};

use super::parameters::{self, parameter};
use super::request::{Class, RequestInfo, Responder};

/// Of each name. Kubernetes' own are at most 253 bytes.
const MAX_NAME_BYTES: usize = 256;
/// How many of a port-forward's ports are named.
pub(crate) const MAX_PORTS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum PodStreamKind {
    Exec,
    Attach,
    PortForward,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StreamProtocol {
    Spdy,
    WebSocket,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PodStreamRequest {
    pub kind: PodStreamKind,
    pub protocol: StreamProtocol,
    pub namespace: String,
    pub pod: String,
    pub container: Option<String>,
    /// An exec's program. Its arguments are not kept, since they can hold a secret.
    pub program: Option<String>,
    /// Those in the query, or else those that a port-forward's connections have named so far.
    pub ports: Vec<u16>,
    /// The user that the client acts as.
    pub impersonated: Option<String>,
}

impl PodStreamRequest {
    /// `None` for any request but an upgrade to a pod's `exec`, `attach` or `portforward`.
    pub(crate) fn of(info: &RequestInfo, uri: &Uri, headers: &HeaderMap) -> Option<Self> {
        let kind = match (info.class, info.responder) {
            (Class::Upgrade, Responder::PortForward) => PodStreamKind::PortForward,
            (Class::Upgrade, Responder::Command) if info.subresource() == "exec" => PodStreamKind::Exec,
            (Class::Upgrade, Responder::Command) => PodStreamKind::Attach,
            _ => return None,
        };
        let is_websocket = headers.get(UPGRADE).is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b"websocket"));
        // A whole command line, or an assignment, is often given by mistake where the program belongs.
        let first_word = |command: &str| command.split(|c: char| c.is_whitespace() || c == '=').next().map(name);
        let mut ports = Vec::new();
        for (_, list) in parameters::all(uri).filter(|(key, _)| key == "ports") {
            ports.extend(list.split(',').filter_map(|port| port.parse::<u16>().ok()).take(MAX_PORTS - ports.len()));
        }
        Some(Self {
            kind,
            protocol: if is_websocket { StreamProtocol::WebSocket } else { StreamProtocol::Spdy },
            namespace: name(info.namespace()),
            pod: name(info.name()),
            container: parameter(uri, "container").as_deref().map(name),
            program: parameter(uri, "command").as_deref().and_then(first_word),
            ports,
            impersonated: headers.get("impersonate-user").map(|user| name(&String::from_utf8_lossy(user.as_bytes()))),
        })
    }
}

fn name(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_NAME_BYTES)].to_owned()
}

impl PodStreamKind {
    pub(crate) const ALL: [Self; 3] = [Self::Exec, Self::Attach, Self::PortForward];

    /// The subresource's name.
    pub(crate) fn as_str(self) -> &'static str {
        ["exec", "attach", "portforward"][self as usize]
    }
}

impl StreamProtocol {
    pub(crate) const ALL: [Self; 2] = [Self::Spdy, Self::WebSocket];

    pub(crate) fn as_str(self) -> &'static str {
        ["spdy", "websocket"][self as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(target: &str) -> Option<PodStreamRequest> {
        let uri = format!("/api/v1/namespaces/shop/pods/db/{target}").parse().unwrap();
        PodStreamRequest::of(&RequestInfo::new(&http::Method::GET, &uri, true), &uri, &HeaderMap::new())
    }

    #[test]
    fn a_programs_arguments_are_not_kept_however_they_are_sent() {
        for command in ["mysql&command=-psecret", "mysql+-psecret", "mysql%09-psecret", "mysql%3Dsecret"] {
            assert_eq!(request(&format!("exec?command={command}")).unwrap().program.unwrap(), "mysql");
        }
    }

    #[test]
    fn ports_are_read_up_to_their_limit_and_a_proxied_path_is_no_pod_stream() {
        assert_eq!(request("portforward?ports=80,x,443&ports=53").unwrap().ports, [80, 443, 53]);
        assert_eq!(request(&format!("portforward?{}", "ports=1,2,3&".repeat(99))).unwrap().ports.len(), MAX_PORTS);
        assert_eq!(request("proxy/exec"), None);
    }
}

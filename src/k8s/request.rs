//! What a request is, read from its method and URL by the apiserver's own rules (`NewRequestInfo`).

use std::ops::Range;

use http::{Method, Uri};
use percent_encoding::percent_decode_str;

use super::parameters::{flag, parameter, selects_name};
use super::watch::WatchQuery;

/// Kubernetes' own API groups that end in `.k8s.io`, without that ending. Any other group may be an aggregated API.
const BUILT_IN_GROUPS: [&str; 19] = [
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "authentication",
    "authorization",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "internal.apiserver",
    "lifecycle",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
    "storagemigration",
];

/// The core group's resources that have no namespace.
const CLUSTER_SCOPED: [&str; 3] = ["namespaces", "nodes", "persistentvolumes"];

/// How a request is carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Short,
    Watch,
    /// Long-running, and neither a watch nor an upgrade: logs and the `proxy` subresources.
    Stream,
    Upgrade,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
    Connect,
    Other,
}

/// Who answers in the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Responder {
    Apiserver,
    /// `exec` or `attach`.
    Command,
    PortForward,
    /// A pod, service or node, which may do anything on any method and give any answer.
    Proxied,
}

/// A request, parsed once. The parts of the path that it lacks are empty.
#[derive(Clone, Debug)]
pub struct RequestInfo {
    pub class: Class,
    pub verb: Verb,
    pub responder: Responder,
    /// Present where `class` is `Watch`.
    pub watch: Option<WatchQuery>,
    /// A list, or a watch that starts with the current state, unless it is of a single object.
    pub is_list: bool,
    /// A read with `resourceVersion=0`, which an apiserver answers from its own cache however far that lags.
    is_cached_read: bool,
    /// Decoded, and cut off behind the subresource, since a proxied path can hold a secret.
    path: Box<str>,
    parts: PathParts,
}

/// Where in the path each part stands.
#[derive(Clone, Debug, Default)]
struct PathParts {
    group: Range<u32>,
    version: Range<u32>,
    namespace: Range<u32>,
    resource: Range<u32>,
    name: Range<u32>,
    subresource: Range<u32>,
}

/// The old way to give a verb: in the path, before the resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum VerbPrefix {
    Watch,
    Proxy,
}

impl RequestInfo {
    pub fn new(method: &Method, uri: &Uri, is_upgrade: bool) -> Self {
        let sent = uri.path();
        let path = if sent.contains('%') { percent_decode_str(sent).decode_utf8_lossy() } else { sent.into() };
        let parsed = PathParts::parse(&path);
        let names_resource = parsed.is_some();
        let (parts, prefix) = parsed.unwrap_or_default();
        let subresource = part(&path, &parts.subresource);
        // Routers disagree on what an unclean path means, so it is trusted least.
        let is_unclean_proxy = path.contains("/proxy") && (path.contains("//") || path.contains("/."));
        let responder = match subresource {
            _ if is_unclean_proxy || prefix == Some(VerbPrefix::Proxy) => Responder::Proxied,
            "proxy" => Responder::Proxied,
            "exec" | "attach" => Responder::Command,
            "portforward" => Responder::PortForward,
            _ => Responder::Apiserver,
        };
        let is_collection = names_resource && parts.name.is_empty();
        let verb = match *method {
            _ if responder != Responder::Apiserver => Verb::Connect,
            Method::GET if prefix == Some(VerbPrefix::Watch) || is_collection && flag(uri, "watch") => Verb::Watch,
            Method::GET | Method::HEAD if is_collection => Verb::List,
            Method::GET | Method::HEAD => Verb::Get,
            Method::POST => Verb::Create,
            Method::PUT => Verb::Update,
            Method::PATCH => Verb::Patch,
            Method::DELETE if is_collection => Verb::DeleteCollection,
            Method::DELETE => Verb::Delete,
            _ => Verb::Other,
        };
        let class = match verb {
            _ if is_upgrade => Class::Upgrade,
            Verb::Watch => Class::Watch,
            Verb::Connect => Class::Stream,
            _ if subresource == "log" => Class::Stream,
            _ => Class::Short,
        };
        let [group, resource, namespace] =
            [&parts.group, &parts.resource, &parts.namespace].map(|range| part(&path, range));
        // Across namespaces, many objects can have one name.
        let is_unique = !namespace.is_empty() || group.is_empty() && CLUSTER_SCOPED.contains(&resource);
        let is_of_one_object = is_unique && (!is_collection || selects_name(uri));
        let watch = (verb == Verb::Watch).then(|| WatchQuery { is_of_one_object, ..WatchQuery::of(uri) });
        let reads_all = verb == Verb::List || watch.is_some_and(|watch| watch.may_have_initial_events());
        let (is_list, watch) = (reads_all && !is_of_one_object, watch.filter(|_| class == Class::Watch));
        let is_cached_read = names_resource
            && matches!(verb, Verb::Get | Verb::List | Verb::Watch)
            && parameter(uri, "resourceVersion").is_some_and(|version| version.parse() == Ok(0_u64));
        let kept = parts.resource.end.max(parts.name.end).max(parts.subresource.end) as usize;
        let path = if names_resource { &path[..kept] } else { &path };
        Self { class, verb, responder, watch, is_list, is_cached_read, path: path.into(), parts }
    }

    /// Whether doing it twice is the same as doing it once.
    pub fn is_plain_read(&self) -> bool {
        self.class != Class::Upgrade && matches!(self.verb, Verb::Get | Verb::List | Verb::Watch)
    }

    /// Whether its group is one of Kubernetes' own, which no aggregated API serves.
    pub fn is_built_in(&self) -> bool {
        let group = self.group();
        // Matching "" calls `memcmp` on a pointer to nowhere, which is slow in glibc.
        group.is_empty()
            || matches!(group, "apps" | "autoscaling" | "batch" | "policy")
            || group.strip_suffix(".k8s.io").is_some_and(|name| BUILT_IN_GROUPS.contains(&name))
    }

    pub fn group(&self) -> &str {
        part(&self.path, &self.parts.group)
    }

    /// Such as `apps/v1`, or `v1` for the core group.
    pub fn group_version(&self) -> &str {
        let PathParts { group, version, .. } = &self.parts;
        part(&self.path, &(if group.is_empty() { version.start } else { group.start }..version.end))
    }

    /// Whether it asks what the apiserver serves: discovery or OpenAPI.
    pub fn is_discovery(&self) -> bool {
        self.non_resource_path().is_some_and(|path| matches!(path.split('/').nth(1), Some("api" | "apis" | "openapi")))
    }

    /// Whether a client must get all such answers from one apiserver. Caches lag by different amounts, so reads from two
    /// would go back in time. And each apiserver redirects OpenAPI to its own hash, so two would loop.
    pub fn needs_one_view(&self) -> bool {
        self.is_cached_read || self.is_openapi()
    }

    fn is_openapi(&self) -> bool {
        self.non_resource_path().is_some_and(|path| path.starts_with("/openapi/"))
    }

    /// Whether the apiserver does all the work itself, so that its time tells of that apiserver.
    pub fn shows_speed(&self) -> bool {
        let may_be_proxied = self.non_resource_path().is_some_and(|path| path.starts_with("/apis/"));
        self.class == Class::Short && self.is_built_in() && !may_be_proxied && !self.is_openapi()
    }

    pub fn namespace(&self) -> &str {
        part(&self.path, &self.parts.namespace)
    }

    pub fn resource(&self) -> &str {
        part(&self.path, &self.parts.resource)
    }

    pub fn name(&self) -> &str {
        part(&self.path, &self.parts.name)
    }

    pub fn subresource(&self) -> &str {
        part(&self.path, &self.parts.subresource)
    }

    /// For discovery, health and other paths that name no resource.
    pub fn non_resource_path(&self) -> Option<&str> {
        (self.parts.resource.end == 0).then_some(&self.path)
    }
}

impl PathParts {
    /// `None` for a path that names no resource.
    fn parse(path: &str) -> Option<(Self, Option<VerbPrefix>)> {
        // As bytes, since splitting text searches for each slash at a cost that such short segments do not repay.
        let range = |segment: &[u8]| {
            let start = (segment.as_ptr().addr() - path.as_ptr().addr()) as u32;
            start..start + segment.len() as u32
        };
        let absent = &path.as_bytes()[..0];
        let mut segments = path.trim_matches('/').as_bytes().split(|byte| *byte == b'/').peekable();
        let group = match segments.next()? {
            b"api" => absent,
            b"apis" => segments.next()?,
            _ => return None,
        };
        let version = segments.next()?;
        let prefix = segments.next_if(|segment| matches!(*segment, b"watch" | b"proxy"));
        let prefix = prefix.map(|prefix| if prefix == b"watch" { VerbPrefix::Watch } else { VerbPrefix::Proxy });
        segments.peek()?;
        let (namespace, rest) = match std::array::from_fn::<_, 5, _>(|_| segments.next().unwrap_or(absent)) {
            [resource @ b"namespaces", name, sub @ (b"" | b"status" | b"finalize"), ..] => {
                (name, [resource, name, sub])
            }
            [b"namespaces", namespace, resource, name, sub] => (namespace, [resource, name, sub]),
            [resource, name, sub, _, _] => (absent, [resource, name, sub]),
        };
        let [resource, name, subresource] = rest.map(range);
        // With the verb in front, what follows the name is the proxied path.
        let subresource = if prefix == Some(VerbPrefix::Proxy) { 0..0 } else { subresource };
        Some((
            Self {
                group: range(group),
                version: range(version),
                namespace: range(namespace),
                resource,
                name,
                subresource,
            },
            prefix,
        ))
    }
}

/// Whether a group's or a version's name can stand in a path as it is.
pub(crate) fn is_name_in_path(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte))
}

fn part<'a>(path: &'a str, range: &Range<u32>) -> &'a str {
    &path[range.start as usize..range.end as usize]
}

impl Class {
    pub const ALL: [Self; 4] = [Self::Short, Self::Watch, Self::Stream, Self::Upgrade];

    pub fn as_str(self) -> &'static str {
        ["short", "watch", "stream", "upgrade"][self as usize]
    }
}

impl Verb {
    pub const ALL: [Self; 10] = {
        use Verb::*;
        [Get, List, Watch, Create, Update, Patch, Delete, DeleteCollection, Connect, Other]
    };

    pub fn as_str(self) -> &'static str {
        ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection", "connect", "other"]
            [self as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(line: &str) -> RequestInfo {
        let (method, uri) = line.split_once(' ').unwrap();
        RequestInfo::new(&method.parse().unwrap(), &uri.parse().unwrap(), false)
    }

    #[test]
    fn requests_are_classed_as_the_apiserver_reads_them() {
        for (line, class, verb) in [
            ("GET /version", Class::Short, Verb::Get),
            ("GET /apis/apps/v1?watch=1", Class::Short, Verb::Get),
            ("GET /api/v1/pods", Class::Short, Verb::List),
            ("GET /api/v1/pods?watch", Class::Watch, Verb::Watch),
            ("GET /api/v1/pods?w%61tch=yes", Class::Watch, Verb::Watch),
            ("GET /api/v1/pods?watch=False&watch=true", Class::Short, Verb::List),
            ("GET /api/v1/namespaces?watch=1", Class::Watch, Verb::Watch),
            ("GET /api/v1/namespaces/a?watch=1", Class::Short, Verb::Get),
            ("GET /api/v1/namespaces/a/pods/b?watch=1", Class::Short, Verb::Get),
            ("GET /apis/x.io/v1/watch/namespaces/a/things/b", Class::Watch, Verb::Watch),
            ("GET /api/v1/namespaces/a/pods/b/log", Class::Stream, Verb::Get),
            ("GET /api/v1/namespaces/a/services/https:b:/proxy/api/v1/pods?watch=1", Class::Stream, Verb::Connect),
            ("PUT /api/v1/namespaces/a/finalize", Class::Short, Verb::Update),
            ("DELETE /api/v1/namespaces/a/pods", Class::Short, Verb::DeleteCollection),
        ] {
            assert_eq!((kind(line).class, kind(line).verb), (class, verb), "{line}");
        }
    }

    #[test]
    fn a_path_is_split_into_its_parts_and_a_proxied_rest_is_not_kept() {
        for (path, parts) in [
            ("/apis/apps/v1/namespaces/a/deployments/b/scale", ["apps", "a", "deployments", "b", "scale"]),
            ("/api/v1/namespaces/a/status", ["", "a", "namespaces", "a", "status"]),
            ("/api/v1/watch/nodes/%C3%A9/", ["", "", "nodes", "é", ""]),
            ("/api/v1/proxy/nodes/a/secret", ["", "", "nodes", "a", ""]),
            ("/api/v1/nodes/a/proxy/secret", ["", "", "nodes", "a", "proxy"]),
        ] {
            let info = kind(&format!("GET {path}"));
            assert_eq!([info.group(), info.namespace(), info.resource(), info.name(), info.subresource()], parts);
            assert!(info.non_resource_path().is_none() && !format!("{info:?}").contains("secret"), "{path}");
        }
        assert_eq!(kind("GET /apis/apps/v1?x=1").non_resource_path(), Some("/apis/apps/v1"));
    }

    #[test]
    fn a_watch_is_of_one_object_only_where_no_other_can_have_its_name() {
        for (target, expected) in [
            ("namespaces/a/pods?watch=1&fieldSelector=metadata.name%3Db", true),
            ("nodes?watch=1&fieldSelector=metadata.name=b", true),
            ("watch/namespaces/a/pods/b", true),
            ("pods?watch=1&fieldSelector=metadata.name=b", false),
            ("namespaces/a/pods?watch=1", false),
            ("namespaces/a/pods?watch=1&fieldSelector=spec.nodeName!=a%5C,metadata.name=b", false),
        ] {
            assert_eq!(kind(&format!("GET /api/v1/{target}")).watch.unwrap().is_of_one_object, expected, "{target}");
        }
    }

    #[test]
    fn only_kubernetes_own_groups_are_built_in() {
        let groups = ["apps", "storagemigration.k8s.io", "lifecycle.k8s.io", "metrics.k8s.io", "storage.example.com"];
        assert_eq!(
            groups.map(|group| kind(&format!("GET /apis/{group}/v1/a")).is_built_in()),
            [true, true, true, false, false]
        );
    }

    #[test]
    fn a_watch_counts_as_a_list_unless_it_surely_starts_after_a_version() {
        for (version, expected) in [("", true), ("0", true), ("00", true), ("7", false)] {
            let info = kind(&format!("GET /api/v1/pods?watch=1&resourceVersion={version}"));
            assert_eq!(info.is_list, expected, "{version}");
        }
    }

    #[test]
    fn a_name_in_many_namespaces_and_a_websocket_watch_are_lists() {
        assert!(kind("GET /api/v1/secrets?fieldSelector=metadata.name%3Da").is_list);
        assert!(!kind("GET /api/v1/namespaces/a/secrets?fieldSelector=metadata.name%3Da").is_list);
        assert!(RequestInfo::new(&Method::GET, &Uri::from_static("/api/v1/pods?watch=1"), true).is_list);
    }

    #[test]
    fn nothing_that_reaches_a_pod_is_a_plain_read() {
        for path in [
            "/api/v1/nodes/a/proxy/run",
            "/api/v1/nodes/a/%70roxy/run",
            "/api/v1/nodes/a%2Fproxy/run",
            "/api/v1//nodes/a/proxy/run",
            "/api/v1/proxy/nodes/a",
            "/api/v1/namespaces/a/pods/b/exec?command=reboot",
        ] {
            assert!(!kind(&format!("GET {path}")).is_plain_read(), "{path}");
        }
        assert!(kind("GET /api/v1/namespaces/proxy/configmaps/proxy").is_plain_read());
    }
}

//! Kubernetes' versions, as an apiserver's `/version` and a component's User-Agent give them.

use std::fmt;
use std::sync::Arc;

use serde::Deserialize;

/// The programs that the version skew policy forbids to be newer than their apiserver.
const COMPONENTS: [&str; 4] = ["kubelet", "kube-controller-manager", "kube-scheduler", "kube-proxy"];
/// A vendor's suffix, such as `-eks-a737599`, fits many times.
const MAX_NAME_BYTES: usize = 64;

/// Such as 1.34. A patch release changes no API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MinorVersion(u16, u16);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ServerVersion {
    /// Such as `v1.34.3`. It holds only the characters of a semantic version.
    pub name: Arc<str>,
    /// Whose APIs it serves. With `--emulated-version` that is older than `name`.
    pub api: MinorVersion,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VersionInfo {
    git_version: String,
    #[serde(default)]
    emulation_major: String,
    #[serde(default)]
    emulation_minor: String,
}

impl MinorVersion {
    pub(crate) const NEWEST: Self = Self(u16::MAX, u16::MAX);

    /// From a User-Agent such as `kubelet/v1.34.3 (linux/amd64) kubernetes/df11db1`.
    pub(crate) fn of_component(user_agent: &str) -> Option<Self> {
        let (program, version) = user_agent.split_once('/')?;
        if COMPONENTS.contains(&program) { Self::parse(version.strip_prefix('v')?) } else { None }
    }

    fn parse(text: &str) -> Option<Self> {
        let (major, rest) = text.split_once('.')?;
        Some(Self(major.parse().ok()?, rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?))
    }
}

impl ServerVersion {
    /// From the body of `/version`.
    pub(crate) fn parse(body: &[u8]) -> Option<Self> {
        let VersionInfo { git_version, emulation_major, emulation_minor } = serde_json::from_slice(body).ok()?;
        let is_plain = git_version.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".+-_".contains(&byte));
        if !is_plain || git_version.len() > MAX_NAME_BYTES {
            return None;
        }
        let own = MinorVersion::parse(git_version.strip_prefix('v')?)?;
        let api = MinorVersion::parse(&format!("{emulation_major}.{emulation_minor}")).unwrap_or(own);
        Some(Self { name: git_version.into(), api })
    }
}

impl fmt::Display for ServerVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let MinorVersion(major, minor) = self.api;
        if MinorVersion::parse(&self.name[1..]) == Some(self.api) {
            f.write_str(&self.name)
        } else {
            write!(f, "{} as {major}.{minor}", self.name)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_as_new_as_the_apis_that_it_serves() {
        let read = |body: &str| ServerVersion::parse(body.as_bytes()).map(|version| (version.api, version.to_string()));
        let vendor = r#"{"minor":"33+","gitVersion":"v1.33.5-eks-a737599"}"#;
        assert_eq!(read(vendor), Some((MinorVersion(1, 33), "v1.33.5-eks-a737599".into())));
        let emulating = r#"{"gitVersion":"v1.34.3+k3s1","emulationMajor":"1","emulationMinor":"32"}"#;
        assert_eq!(read(emulating), Some((MinorVersion(1, 32), "v1.34.3+k3s1 as 1.32".into())));
        let long = format!(r#"{{"gitVersion":"v1.34.{}"}}"#, "0".repeat(60));
        for bad in ["ok", "{}", r#"{"gitVersion":"v1.34.3\u001b"}"#, r#"{"gitVersion":"v1.99999.0"}"#, &long] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }

    #[test]
    fn only_a_component_has_a_version_to_respect() {
        let of = MinorVersion::of_component;
        assert_eq!(of("kubelet/v1.34.3 (linux/amd64) kubernetes/df11db1"), Some(MinorVersion(1, 34)));
        assert_eq!(of("kube-scheduler/v1.9.0 (linux/amd64) kubernetes/abc/leader-election"), Some(MinorVersion(1, 9)));
        assert_eq!([of("kubectl/v1.34.3"), of("kubelet/v1"), of("my-kubelet/v1.34.3")], [None; 3]);
    }
}

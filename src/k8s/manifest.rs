//! What an apiserver's static pod manifest says of it.

use std::net::SocketAddr;

use serde::Deserialize;

const DEFAULT_SECURE_PORT: u16 = 6443;

#[derive(Default)]
pub(crate) struct ApiserverManifest {
    /// Names without their dashes, and values. A switch has the value `true`.
    flags: Vec<(String, String)>,
    image: String,
}

#[derive(Deserialize)]
struct StaticPod {
    spec: StaticPodSpec,
}

#[derive(Deserialize)]
struct StaticPodSpec {
    containers: Vec<StaticContainer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StaticContainer {
    name: String,
    image: String,
    command: Vec<String>,
    args: Vec<String>,
}

impl ApiserverManifest {
    /// Below /etc/kubernetes.
    pub(crate) const PATH: &str = "manifests/kube-apiserver.yaml";
    pub(crate) const MAX_BYTES: usize = 1 << 20;

    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let pod: StaticPod = crate::yaml::documents(text).next().ok_or("it is empty")??;
        let container = pod.spec.containers.into_iter().find(|container| container.name == "kube-apiserver");
        let StaticContainer { image, command, args, .. } = container.ok_or("it has no container kube-apiserver")?;
        let mut words = command.iter().chain(&args).peekable();
        let mut flags = Vec::new();
        while let Some(word) = words.next() {
            let Some(flag) = word.strip_prefix("--") else { continue };
            let (name, value) = flag
                .split_once('=')
                .unwrap_or_else(|| (flag, words.next_if(|next| !next.starts_with('-')).map_or("true", String::as_str)));
            flags.push((name.to_owned(), value.to_owned()));
        }
        Ok(Self { flags, image })
    }

    pub(crate) fn values(&self, flag: &str) -> impl Iterator<Item = &str> {
        self.flags.iter().filter(move |(name, _)| name == flag).map(|(_, value)| value.as_str())
    }

    /// The last value wins, as in pflag.
    pub(crate) fn value(&self, flag: &str) -> Option<&str> {
        self.values(flag).last()
    }

    pub(crate) fn secure_port(&self) -> u16 {
        self.value("secure-port").and_then(|port| port.parse().ok()).unwrap_or(DEFAULT_SECURE_PORT)
    }

    pub(crate) fn advertised(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.value("advertise-address")?.parse().ok()?, self.secure_port()))
    }

    /// The 34 of an image tagged v1.34.0.
    pub(crate) fn minor_version(&self) -> Option<u32> {
        self.image.split_once(":v1.")?.1.split('.').next()?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_read_in_each_spelling() {
        let manifest = ApiserverManifest::parse(
            "spec:\n  containers:\n  - {name: sidecar, args: [--secure-port=1]}\n  - name: kube-apiserver\n    \
             image: example.com:5000/kube-apiserver:v1.33.2\n    \
             command: [kube-apiserver, --secure-port=2, '--advertise-address=fd00::1', --profiling]\n    \
             args: [--secure-port, '8443', --shutdown-send-retry-after]",
        )
        .unwrap();
        assert_eq!(manifest.advertised(), "[fd00::1]:8443".parse().ok());
        assert_eq!([manifest.value("profiling"), manifest.value("shutdown-send-retry-after")], [Some("true"); 2]);
        assert_eq!(manifest.minor_version(), Some(33));
    }

    #[test]
    fn no_list_of_words_causes_a_panic_or_hides_a_later_flag() {
        let words = ["--", "-", "--a", "--a=", "=", "b", "--secure-port", "--secure-port=x", "é", ""];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut command: Vec<_> = (0..random.usize(..8)).map(|_| random.choice(words).unwrap()).collect();
            command.push("--secure-port=9");
            let pod = serde_json::json!({"spec": {"containers": [{"name": "kube-apiserver", "command": command}]}});
            assert_eq!(ApiserverManifest::parse(&pod.to_string()).unwrap().secure_port(), 9, "{command:?}");
        }
    }
}

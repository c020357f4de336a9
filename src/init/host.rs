//! What kubeadm has left in /etc/kubernetes.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{InitError, file};
use crate::client::{ClusterFlags, ResolvedContext};
use crate::config::HostPort;
use crate::k8s::manifest::ApiserverManifest;
use crate::text::{self, printable};
use crate::tls::KeyPair;

/// kubeadm puts this name in every apiserver's certificate.
const SERVER_NAME: &str = "kubernetes.default.svc";

pub(super) struct KubeadmHost {
    pub dir: PathBuf,
    /// `None` before the cluster exists, and on a worker.
    pub keys: Option<ClusterKeys>,
    /// Where admin.conf leads: the control-plane endpoint, if the cluster has one.
    pub endpoint: Option<HostPort>,
    /// Empty if there is none.
    pub manifest: ApiserverManifest,
    pub is_worker: bool,
}

/// The files that termination needs.
pub(super) struct ClusterKeys {
    pub ca: KeyFile,
    pub client_ca: KeyFile,
    pub front_proxy: KeyFilePair,
    pub serving: KeyFilePair,
    /// What `serving` holds.
    serving_pair: KeyPair,
    /// From `--tls-sni-cert-key`, with the names listed there.
    pub by_name: Vec<(KeyFilePair, Vec<String>)>,
}

#[derive(Clone)]
pub(super) struct KeyFile {
    /// The name of its copy.
    pub name: String,
    pub original: PathBuf,
}

pub(super) struct KeyFilePair {
    pub cert: KeyFile,
    pub key: KeyFile,
}

impl KubeadmHost {
    pub(super) fn read(dir: &Path) -> Result<Self, InitError> {
        let dir = file::absolute_and_clean(dir).map_err(|error| InitError::of_file("find", dir, &error))?;
        let manifest = read_manifest(&dir.join(ApiserverManifest::PATH))?;
        let keys = ClusterKeys::find(&dir, &manifest)?;
        let is_worker = keys.is_none() && dir.join("kubelet.conf").exists();
        let mut host = Self { dir, keys, endpoint: None, manifest, is_worker };
        if host.keys.is_some() && exists(&host.admin_conf())? {
            let flags = ClusterFlags { kubeconfig: Some(host.admin_conf()), ..ClusterFlags::default() };
            let fix = "run this as root; `kubeadm kubeconfig user` makes a new admin.conf";
            let server = ResolvedContext::load(&flags).map_err(|error| InitError::new(error, fix))?.server;
            host.endpoint = server.authority.parse().ok().map(|endpoint| HostPort { port: server.port, ..endpoint });
        }
        Ok(host)
    }

    pub(super) fn admin_conf(&self) -> PathBuf {
        self.dir.join("admin.conf")
    }
}

impl ClusterKeys {
    fn find(dir: &Path, manifest: &ApiserverManifest) -> Result<Option<Self>, InitError> {
        // The manifest's paths are the host's, which `dir` may be a copy of.
        let rebase = |path: &str| {
            // The apiserver's container starts in its root folder.
            let path = Path::new("/").join(path);
            let path = path.strip_prefix("/etc/kubernetes").map(|rest| dir.join(rest)).unwrap_or(path);
            file::absolute_and_clean(&path).unwrap_or(path)
        };
        let file = |name: &str, flag: &str| KeyFile {
            name: name.into(),
            original: manifest.value(flag).map_or_else(|| dir.join("pki").join(name), rebase),
        };
        let serving = KeyFilePair {
            cert: file("apiserver.crt", "tls-cert-file"),
            key: file("apiserver.key", "tls-private-key-file"),
        };
        if !exists(&serving.cert.original)? && !exists(&serving.key.original)? {
            return Ok(None);
        }
        let serving_pair = KeyPair::load(&serving.cert.original, &serving.key.original).map_err(|error| {
            InitError::new(error.cause(), "run this as root; `kubeadm certs check-expiration` checks kubeadm's files")
        })?;
        // kubeadm keeps the CA beside the certificate, also where `certificatesDir` moves both.
        let beside = serving.cert.original.with_file_name("ca.crt");
        let ca =
            KeyFile { name: "ca.crt".into(), original: if beside.exists() { beside } else { dir.join("pki/ca.crt") } };
        let client_ca = match manifest.value("client-ca-file").map(rebase) {
            Some(original) if original != ca.original => KeyFile { name: "client-ca.crt".into(), original },
            _ => ca.clone(),
        };
        let front_proxy = KeyFilePair {
            cert: file("front-proxy-client.crt", "proxy-client-cert-file"),
            key: file("front-proxy-client.key", "proxy-client-key-file"),
        };
        let mut by_name = Vec::new();
        for (number, value) in (1..).zip(manifest.values("tls-sni-cert-key")) {
            // Follows component-base's `NamedCertKey.Set`.
            let (paths, names) = value.split_once(':').unwrap_or((value, ""));
            let (cert, key) = paths.split_once(',').ok_or_else(|| {
                let problem = format!("the apiserver's --tls-sni-cert-key={} names no key", printable(value, 200));
                InitError::new(problem, "write it as CERT,KEY or CERT,KEY:NAMES in its manifest")
            })?;
            let file =
                |suffix, path: &str| KeyFile { name: format!("sni-{number}.{suffix}"), original: rebase(path.trim()) };
            let names = names.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect();
            by_name.push((KeyFilePair { cert: file("crt", cert), key: file("key", key) }, names));
        }
        Ok(Some(Self { ca, client_ca, front_proxy, serving, serving_pair, by_name }))
    }

    /// The name to verify backends by, so that they may be listed under any other.
    pub(super) fn server_name(&self) -> Option<&'static str> {
        self.serving_pair.info.is_for(SERVER_NAME).then_some(SERVER_NAME)
    }

    /// Each once.
    pub(super) fn files(&self) -> Vec<&KeyFile> {
        let pairs = [&self.serving, &self.front_proxy].into_iter().chain(self.by_name.iter().map(|(pair, _)| pair));
        let mut files: Vec<_> =
            [&self.ca, &self.client_ca].into_iter().chain(pairs.flat_map(|pair| [&pair.cert, &pair.key])).collect();
        files.dedup_by_key(|file| file.name.clone());
        files
    }
}

/// A folder that is closed to us is an error, not a sign that there is no cluster.
fn exists(path: &Path) -> Result<bool, InitError> {
    path.try_exists().map_err(|error| InitError::of_file("read", path, &error))
}

fn read_manifest(path: &Path) -> Result<ApiserverManifest, InitError> {
    match text::read(path, ApiserverManifest::MAX_BYTES) {
        Ok(text) => ApiserverManifest::parse(&text).map_err(|why| {
            let problem = format!("{} is not an apiserver's manifest: {}", path.display(), printable(&why, 300));
            InitError::new(problem, "fix it; the kubelet cannot run it either")
        }),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(ApiserverManifest::default()),
        Err(error) => Err(InitError::of_file("read", path, &error)),
    }
}

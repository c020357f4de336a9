//! Finds and merges kubeconfigs by kubectl's rules, and picks the cluster and user of one context.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::pki_types::ServerName;

use super::fault::printable;
use super::proxy::ForwardProxy;
use super::server_url::ServerUrl;
use crate::kubeconfig::{ClusterEntry, ContextEntry, KubeconfigFile, Named, UserEntry, inline_or_file, read_bounded};
use crate::tls::Roots;

/// Why a kubeconfig cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}", printable(.0))]
pub(crate) struct KubeconfigError(pub(super) String);

impl KubeconfigError {
    pub(super) fn with_hint(self, hint: Option<&str>) -> Self {
        Self(self.0 + hint.unwrap_or_default())
    }
}

/// The flags that choose a cluster. They mean what they mean to kubectl.
#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Cluster")]
pub(crate) struct ClusterFlags {
    /// The kubeconfig [default: the files in $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The context to use [default: the current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace [default: the context's]
    #[arg(long, short, value_name = "NAME")]
    pub namespace: Option<String>,
    /// Use this address in place of the kubeconfig's
    // One at most, except in `loadtest`, which makes a client for each.
    #[arg(long, value_name = "URL", action = clap::ArgAction::Set, num_args = 1)]
    pub server: Vec<String>,
    /// The name to ask for and to expect in the server's certificate [default: the server's host]
    #[arg(long, value_name = "NAME")]
    pub tls_server_name: Option<String>,
}

/// Where to connect, and as whom.
pub(crate) struct ResolvedContext {
    pub context: String,
    pub namespace: String,
    pub server: ServerUrl,
    pub tls_name: ServerName<'static>,
    /// None with `insecure-skip-tls-verify`.
    pub roots: Option<Arc<Roots>>,
    /// The kubeconfig's CA bundle. Without one, `roots` are the system's.
    pub authority: Option<Vec<u8>>,
    pub proxy: Option<ForwardProxy>,
    pub(super) cluster: ClusterEntry,
    pub(super) user: UserEntry,
    pub(super) hint: Option<String>,
}

impl ResolvedContext {
    pub(crate) fn load(flags: &ClusterFlags) -> Result<Self, KubeconfigError> {
        Self::choose(&MergedKubeconfig::read(&paths(flags), flags.kubeconfig.is_some())?, flags)
    }

    fn choose(merged: &MergedKubeconfig, flags: &ClusterFlags) -> Result<Self, KubeconfigError> {
        Self::resolve(merged, flags).map_err(|error| error.with_hint(merged.hint.as_deref()))
    }

    fn resolve(merged: &MergedKubeconfig, flags: &ClusterFlags) -> Result<Self, KubeconfigError> {
        if merged.contexts.is_empty() {
            return Err(KubeconfigError("the kubeconfig has no contexts".into()));
        }
        let Some(name) = flags.context.as_ref().or(merged.current_context.as_ref()) else {
            return Err(KubeconfigError(format!(
                "the kubeconfig has no current-context: pass --context; it has {}",
                names(&merged.contexts)
            )));
        };
        let context = find(&merged.contexts, "context", name)?;
        let cluster =
            context.cluster.as_ref().ok_or_else(|| KubeconfigError(format!("context {name:?} names no cluster")))?;
        let mut cluster = find(&merged.clusters, "cluster", cluster)?;
        let user = context.user.map(|user| find(&merged.users, "user", &user)).transpose()?.unwrap_or_default();
        if !flags.server.is_empty() || flags.tls_server_name.is_some() {
            cluster.tls_server_name = flags.tls_server_name.clone();
        }
        cluster.server = flags.server.first().cloned().or(cluster.server);

        let authority = inline_or_file(
            "certificate-authority",
            &cluster.certificate_authority_data,
            &cluster.certificate_authority,
        )
        .map_err(KubeconfigError)?;
        let url =
            cluster.server.as_ref().ok_or_else(|| KubeconfigError(format!("the cluster of {name:?} has no server")))?;
        let has_certificate = user.client_certificate.is_some() || user.client_certificate_data.is_some();
        let server = ServerUrl::parse(url, authority.is_some() || has_certificate || cluster.insecure_skip_tls_verify)
            .map_err(KubeconfigError)?;
        let tls_name = cluster.tls_server_name.as_ref().unwrap_or(&server.host);
        Ok(Self {
            context: name.clone(),
            namespace: flags.namespace.clone().or(context.namespace).unwrap_or_else(|| "default".into()),
            tls_name: tls_name
                .clone()
                .try_into()
                .map_err(|_| KubeconfigError(format!("{tls_name:?} is not a host name")))?,
            roots: if server.tls { roots(&cluster, authority.as_deref())? } else { None },
            proxy: ForwardProxy::choose(cluster.proxy_url.as_deref(), &server, |name| std::env::var(name).ok())
                .map_err(KubeconfigError)?,
            server,
            authority,
            cluster,
            user,
            hint: merged.hint.clone(),
        })
    }

    /// The user that requests ask to act as.
    pub(crate) fn impersonated(&self) -> Option<&str> {
        self.user.as_user.as_deref()
    }
}

fn paths(flags: &ClusterFlags) -> Vec<PathBuf> {
    match (&flags.kubeconfig, std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
        (Some(path), _) => vec![path.clone()],
        (None, Some(list)) => std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect(),
        (None, None) => vec![std::env::home_dir().unwrap_or_default().join(".kube/config")],
    }
}

fn roots(cluster: &ClusterEntry, authority: Option<&[u8]>) -> Result<Option<Arc<Roots>>, KubeconfigError> {
    let roots = match (cluster.insecure_skip_tls_verify, authority) {
        (true, None) => return Ok(None),
        (true, Some(_)) => {
            return Err(KubeconfigError(
                "the cluster has both a certificate-authority and insecure-skip-tls-verify".into(),
            ));
        }
        (false, Some(bundle)) => Roots::parse(bundle),
        (false, None) => Ok(Roots::system()),
    };
    Ok(Some(Arc::new(roots.map_err(|error| KubeconfigError(format!("certificate-authority: {error}")))?)))
}

#[derive(Default)]
struct MergedKubeconfig {
    current_context: Option<String>,
    clusters: BTreeMap<String, ClusterEntry>,
    users: BTreeMap<String, UserEntry>,
    contexts: BTreeMap<String, ContextEntry>,
    /// Names a pasted character that may explain an error.
    hint: Option<String>,
}

impl MergedKubeconfig {
    /// Follows client-go's `ClientConfigLoadingRules.Load`: the first file that sets a name wins. A missing file is
    /// skipped, unless it is `required`.
    fn read(paths: &[PathBuf], required: bool) -> Result<Self, KubeconfigError> {
        let mut merged = None::<Self>;
        for path in paths {
            let in_file = |problem: String| KubeconfigError(format!("kubeconfig {}: {problem}", path.display()));
            let bytes = match read_bounded(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && !required => continue,
                result => result.map_err(|error| in_file(error.to_string()))?,
            };
            let absolute = std::path::absolute(path).map_err(|error| in_file(error.to_string()))?;
            let file = KubeconfigFile::parse(&bytes, absolute.parent().unwrap_or(&absolute)).map_err(in_file)?;
            let merged = merged.get_or_insert_default();
            merged.current_context = merged.current_context.take().or(file.current_context);
            merged.hint = merged.hint.take().or(file.hint.map(|hint| format!("{hint}, in {}", path.display())));
            add(&mut merged.clusters, "clusters", file.clusters).map_err(in_file)?;
            add(&mut merged.users, "users", file.users).map_err(in_file)?;
            add(&mut merged.contexts, "contexts", file.contexts).map_err(in_file)?;
        }
        merged.ok_or_else(|| {
            let tried: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
            KubeconfigError(format!("no kubeconfig at {}: pass --kubeconfig, or set $KUBECONFIG", tried.join(" or ")))
        })
    }
}

fn add<T: Default>(to: &mut BTreeMap<String, T>, list: &str, entries: Option<Vec<Named<T>>>) -> Result<(), String> {
    let mut own = BTreeMap::new();
    for Named { name, entry } in entries.into_iter().flatten() {
        if own.insert(name.clone(), entry.unwrap_or_default()).is_some() {
            return Err(format!("two {list} are named {name:?}"));
        }
    }
    own.append(to);
    *to = own;
    Ok(())
}

fn find<T: Clone>(entries: &BTreeMap<String, T>, kind: &str, name: &str) -> Result<T, KubeconfigError> {
    let missing = || KubeconfigError(format!("the kubeconfig has no {kind} {name:?}; it has {}", names(entries)));
    entries.get(name).cloned().ok_or_else(missing)
}

fn names<T>(entries: &BTreeMap<String, T>) -> String {
    let names: Vec<_> = entries.keys().map(|name| format!("{name:?}")).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

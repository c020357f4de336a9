//! Whom discovery asks as, and which CA it trusts. The kubeconfig is read for each connection, since it may come later
//! than apilb, and its certificate rotates. Its `server` is not used, and its `exec` plugin is never run.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use tokio::task::spawn_blocking;

use super::Problem;
use crate::config::PoolConfig;
use crate::k8s::identity::User;
use crate::kubeconfig::{ClusterEntry, KubeconfigFile, Named, UserEntry, inline_or_file, read_bounded, read_text};
use crate::tls::{KeyPair, Roots};
use crate::upstream::session::OWN_USER;

#[derive(Default)]
pub(super) struct Credential {
    pub key_pair: Option<KeyPair>,
    pub headers: HeaderMap,
}

/// The pool's `ca`, or else the kubeconfig's.
pub(super) async fn roots(pool: &PoolConfig) -> Result<Arc<Roots>, Problem> {
    if let Some(roots) = &pool.ca {
        return Ok(roots.clone());
    }
    from_kubeconfig(pool, |cluster, _| {
        let bundle = inline_or_file(
            "certificate-authority",
            &cluster.certificate_authority_data,
            &cluster.certificate_authority,
        )?;
        let bundle = bundle.ok_or("it has no certificate-authority, and the pool has no ca")?;
        Roots::parse(&bundle).map(Arc::new).map_err(|error| format!("certificate-authority: {error}"))
    })
    .await
}

/// The kubeconfig's user, or else apilb's own, vouched for by the front-proxy certificate.
pub(super) async fn credential(pool: &PoolConfig) -> Result<Credential, Problem> {
    let (None, Some(front_proxy)) = (kubeconfig(pool), &pool.front_proxy) else {
        return from_kubeconfig(pool, |_, user| of_user(&user)).await;
    };
    let mut headers = HeaderMap::new();
    User::named(OWN_USER).add_headers(&mut headers);
    Ok(Credential { key_pair: Some(front_proxy.key_pair.clone()), headers })
}

fn kubeconfig(pool: &PoolConfig) -> Option<PathBuf> {
    pool.discover.as_ref()?.kubeconfig.clone()
}

/// Works on another thread, since a file system can hang and this one accepts connections.
async fn from_kubeconfig<T: Send + 'static>(
    pool: &PoolConfig,
    take: fn(ClusterEntry, UserEntry) -> Result<T, String>,
) -> Result<T, Problem> {
    const FIX: &str =
        "name a kubeconfig with a CA, and a client certificate or a token, in files that apilb's user can read";
    let path = kubeconfig(pool).ok_or_else(|| Problem::new("discover has no kubeconfig", FIX))?;
    let read = spawn_blocking(move || {
        let problem =
            |why: &dyn Display, fix| Problem::new(format!("discovery cannot use {}: {why}", path.display()), fix);
        let bytes = read_bounded(&path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => problem(
                &"it does not exist",
                "none, if this node has yet to join; otherwise correct discover.kubeconfig",
            ),
            _ => problem(&error, "let apilb's user read it and the files that it names: see docs/each-node.md"),
        })?;
        current_context(&bytes, &path).and_then(|(cluster, user)| take(cluster, user)).map_err(|why| problem(&why, FIX))
    });
    read.await.map_err(|error| Problem::new(error, FIX))?
}

fn current_context(bytes: &[u8], path: &Path) -> Result<(ClusterEntry, UserEntry), String> {
    let file = KubeconfigFile::parse(bytes, path.parent().unwrap_or(path))?;
    let hint = file.hint.unwrap_or_default();
    let name = file.current_context.ok_or_else(|| format!("it has no current-context{hint}"))?;
    let context = find(file.contexts, "context", Some(name), &hint)?;
    Ok((find(file.clusters, "cluster", context.cluster, &hint)?, find(file.users, "user", context.user, &hint)?))
}

/// With no `name`, an empty entry.
fn find<T: Default>(entries: Option<Vec<Named<T>>>, kind: &str, name: Option<String>, hint: &str) -> Result<T, String> {
    let Some(name) = name else { return Ok(T::default()) };
    let found = entries.into_iter().flatten().find(|named| named.name == name);
    Ok(found.ok_or_else(|| format!("it has no {kind} {name:?}{hint}"))?.entry.unwrap_or_default())
}

fn of_user(user: &UserEntry) -> Result<Credential, String> {
    let mut credential = Credential::default();
    if let Some(certificate) =
        inline_or_file("client-certificate", &user.client_certificate_data, &user.client_certificate)?
    {
        let key = inline_or_file("client-key", &user.client_key_data, &user.client_key)?;
        let key = key.ok_or("its user has a client certificate but no client key")?;
        credential.key_pair =
            Some(KeyPair::parse(&certificate, &key).map_err(|error| format!("client certificate: {error}"))?);
    }
    let token = match &user.token_file {
        Some(path) => Some(read_text(path).map_err(|error| format!("tokenFile {}: {error}", path.display()))?),
        None => user.token.clone(),
    };
    if let Some(token) = token {
        let header = HeaderValue::try_from(format!("Bearer {}", token.trim()));
        let mut header = header.map_err(|_| "its token has a character that a header cannot carry")?;
        header.set_sensitive(true);
        credential.headers.insert(AUTHORIZATION, header);
    }
    if credential.key_pair.is_none()
        && credential.headers.is_empty()
        && (user.exec.is_some() || user.auth_provider.is_some())
    {
        return Err("its user has only a credential plugin, which the proxy never runs".into());
    }
    Ok(credential)
}

//! What a kubeconfig's user presents: a certificate, a token, or what a credential plugin prints.

use std::io::IsTerminal;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::kubeconfig::{KubeconfigError, ResolvedContext};
use super::kuberc;
use crate::kubeconfig::{ExecConfig, InteractiveMode, UserEntry, inline_or_file, read_text};
use crate::tls::KeyPair;

/// How often kubectl rereads a token file, which the kubelet rotates.
const TOKEN_FILE_TTL: Duration = Duration::from_secs(60);
/// A plugin that prints a credential which has already expired is not run again for every stream.
const MIN_CREDENTIAL_TTL: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(crate) struct Credentials {
    pub certificate: Option<Arc<KeyPair>>,
    /// Authorization and impersonation.
    pub headers: HeaderMap,
    expires: Option<SystemTime>,
}

impl Credentials {
    pub(crate) async fn obtain(target: &ResolvedContext) -> Result<Self, KubeconfigError> {
        let mut credentials = Self::default();
        credentials.impersonate(&target.user)?;
        // As in client-go's `DirectClientConfig.ClientConfig`, credentials are sent only over TLS.
        if !target.server.tls {
            return Ok(credentials);
        }
        credentials.use_kubeconfig_user(&target.user)?;
        if let Some(plugin) = &target.user.exec
            && credentials.certificate.is_none()
            && !credentials.has_token()
        {
            let issued = run_plugin(plugin, target).await.map_err(|problem| {
                KubeconfigError(format!("credential plugin {}: {problem}", plugin.command.display()))
            })?;
            credentials.use_plugin_output(issued)?;
        }
        Ok(credentials)
    }

    pub(crate) fn has_token(&self) -> bool {
        self.headers.contains_key(AUTHORIZATION)
    }

    pub(crate) fn expired(&self) -> bool {
        self.expires.is_some_and(|time| time <= SystemTime::now())
    }

    fn use_kubeconfig_user(&mut self, user: &UserEntry) -> Result<(), KubeconfigError> {
        self.set_certificate(
            inline_or_file("client-certificate", &user.client_certificate_data, &user.client_certificate)
                .map_err(KubeconfigError)?,
            inline_or_file("client-key", &user.client_key_data, &user.client_key).map_err(KubeconfigError)?,
        )?;
        let mut token = user.token.clone();
        if let Some(path) = &user.token_file {
            self.expires = Some(SystemTime::now() + TOKEN_FILE_TTL);
            match read_text(path) {
                Ok(text) => token = Some(text),
                Err(error) if token.is_none() => {
                    return Err(KubeconfigError(format!("tokenFile {}: {error}", path.display())));
                }
                Err(_) => {}
            }
        }
        if let (None, Some(provider)) = (&token, &user.auth_provider) {
            let stored = provider.config.as_ref().and_then(|config| config.get("id-token")).cloned();
            token = Some(stored.ok_or_else(|| {
                KubeconfigError(format!(
                    "auth-provider {:?} has no id-token: run kubectl once, or use a plugin",
                    provider.name
                ))
            })?);
        }
        match (token, &user.username) {
            (Some(token), _) => self.add(AUTHORIZATION.as_str(), &format!("Bearer {}", token.trim())),
            (None, Some(name)) => {
                let pair = format!("{name}:{}", user.password.as_deref().unwrap_or_default());
                self.add(AUTHORIZATION.as_str(), &format!("Basic {}", BASE64_STANDARD.encode(pair)))
            }
            (None, None) => Ok(()),
        }
    }

    fn use_plugin_output(&mut self, issued: ExecCredentialStatus) -> Result<(), KubeconfigError> {
        let bytes = |text: Option<String>| text.filter(|text| !text.is_empty()).map(String::into_bytes);
        self.set_certificate(bytes(issued.client_certificate_data), bytes(issued.client_key_data))?;
        if let Some(token) = issued.token.filter(|token| !token.is_empty()) {
            self.add(AUTHORIZATION.as_str(), &format!("Bearer {token}"))?;
        }
        if self.certificate.is_none() && !self.has_token() {
            return Err(KubeconfigError("the credential plugin printed neither a token nor a certificate".into()));
        }
        let expires = parse_expiry(issued.expiration_timestamp.as_deref().unwrap_or_default())?;
        self.expires = expires.map(|time| time.max(SystemTime::now() + MIN_CREDENTIAL_TTL));
        Ok(())
    }

    fn set_certificate(&mut self, certificate: Option<Vec<u8>>, key: Option<Vec<u8>>) -> Result<(), KubeconfigError> {
        let Some(certificate) = certificate else { return Ok(()) };
        let key = key.ok_or_else(|| KubeconfigError("the user has a client certificate but no client key".into()))?;
        let pair = KeyPair::parse(&certificate, &key)
            .map_err(|error| KubeconfigError(format!("client certificate: {error}")))?;
        self.certificate = Some(Arc::new(pair));
        Ok(())
    }

    fn impersonate(&mut self, user: &UserEntry) -> Result<(), KubeconfigError> {
        user.as_user.iter().try_for_each(|name| self.add("impersonate-user", name))?;
        user.as_uid.iter().try_for_each(|uid| self.add("impersonate-uid", uid))?;
        user.as_groups.iter().flatten().try_for_each(|group| self.add("impersonate-group", group))?;
        for (key, values) in user.as_user_extra.iter().flatten() {
            let name = format!("impersonate-extra-{}", utf8_percent_encode(key, NON_ALPHANUMERIC));
            values.iter().try_for_each(|value| self.add(&name, value))?;
        }
        Ok(())
    }

    fn add(&mut self, name: &str, value: &str) -> Result<(), KubeconfigError> {
        let invalid = || KubeconfigError(format!("the user's {name} value has a character that a header cannot carry"));
        let mut value = HeaderValue::from_bytes(value.as_bytes()).map_err(|_| invalid())?;
        value.set_sensitive(true);
        self.headers.try_append(HeaderName::try_from(name).map_err(|_| invalid())?, value).map_err(|_| invalid())?;
        Ok(())
    }
}

#[derive(Deserialize)]
struct ExecCredential {
    status: ExecCredentialStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredentialStatus {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

/// `None` for a credential that does not expire. Plugins in Go print that as the zero `time.Time`.
fn parse_expiry(text: &str) -> Result<Option<SystemTime>, KubeconfigError> {
    if matches!(text, "" | "0001-01-01T00:00:00Z") {
        return Ok(None);
    }
    let problem = "the credential plugin printed an expirationTimestamp that is not like 2030-01-02T03:04:05Z";
    OffsetDateTime::parse(text, &Rfc3339).map(|time| Some(time.into())).map_err(|_| KubeconfigError(problem.into()))
}

async fn run_plugin(plugin: &ExecConfig, target: &ResolvedContext) -> Result<ExecCredentialStatus, String> {
    let program = kuberc::allowed_program(&plugin.command)?;
    let interactive = plugin.interactive_mode != Some(InteractiveMode::Never) && std::io::stdin().is_terminal();
    if plugin.interactive_mode == Some(InteractiveMode::Always) && !interactive {
        return Err("it needs a terminal, and standard input is not one".into());
    }
    let mut request =
        json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": interactive}});
    if plugin.provide_cluster_info {
        let cluster = &target.cluster;
        let own = cluster.extensions.iter().flatten().find(|entry| entry.name == "client.authentication.k8s.io/exec");
        request["spec"]["cluster"] = json!({
            "server": cluster.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": target.authority.as_ref().map(|bundle| BASE64_STANDARD.encode(bundle)),
            "proxy-url": cluster.proxy_url,
            "config": own.map(|entry| &entry.extension),
        });
    }
    let child = tokio::process::Command::new(program)
        .args(plugin.args.iter().flatten())
        .envs(plugin.env.iter().flatten().map(|variable| (&variable.name, &variable.value)))
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(if interactive { Stdio::inherit() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| match &plugin.install_hint {
            Some(hint) => format!("{error}. {hint}"),
            None => error.to_string(),
        })?;
    let output = child.wait_with_output().await.map_err(|error| error.to_string())?;
    if !output.status.success() {
        return Err(format!("it failed ({})", output.status));
    }
    // client-go's `Authenticator.refreshCredsLocked` takes YAML as well as JSON.
    let printed = crate::yaml::documents::<ExecCredential>(&String::from_utf8_lossy(&output.stdout)).next();
    Ok(printed.and_then(Result::ok).ok_or("it did not print an ExecCredential with a status")?.status)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expiry(timestamp: &str) -> Result<Option<String>, KubeconfigError> {
        let status = serde_json::from_value(json!({"token": "t", "expirationTimestamp": timestamp})).unwrap();
        let mut credentials = Credentials::default();
        credentials.use_plugin_output(status)?;
        Ok(credentials.expires.map(|time| humantime::format_rfc3339_seconds(time).to_string()))
    }

    #[test]
    fn a_plugins_expiry_is_read_in_any_time_zone() {
        for text in ["2200-01-01T00:00:00Z", "2200-01-01T05:30:00+05:30", "2199-12-31T16:00:00.123456789-08:00"] {
            assert_eq!(expiry(text).unwrap().as_deref(), Some("2200-01-01T00:00:00Z"), "{text}");
        }
        assert_eq!(expiry("0001-01-01T00:00:00Z").unwrap(), None);
        assert!(expiry("1969-12-31T00:00:00Z").unwrap().is_some());
        assert!(expiry("2200-01-01 00:00").unwrap_err().to_string().contains("expirationTimestamp"));
    }
}

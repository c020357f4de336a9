//! A kubeconfig as written. Unknown keys are ignored, and null or empty means unset, as in kubectl.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer};

/// Room for a thousand clusters with inline certificates.
const MAX_FILE_BYTES: usize = 16 << 20;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct KubeconfigFile {
    #[serde(deserialize_with = "text")]
    pub current_context: Option<String>,
    pub clusters: Option<Vec<Named<ClusterEntry>>>,
    pub users: Option<Vec<Named<UserEntry>>>,
    pub contexts: Option<Vec<Named<ContextEntry>>>,
    /// From `pasted_character_hint`. Such a file often parses, and then seems to lack a key.
    #[serde(skip)]
    pub hint: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct Named<T> {
    #[serde(default)]
    pub name: String,
    #[serde(alias = "cluster", alias = "user", alias = "context")]
    pub entry: Option<T>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct ClusterEntry {
    #[serde(deserialize_with = "text")]
    pub server: Option<String>,
    #[serde(deserialize_with = "text")]
    pub tls_server_name: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub insecure_skip_tls_verify: bool,
    #[serde(deserialize_with = "text")]
    pub certificate_authority: Option<PathBuf>,
    #[serde(deserialize_with = "text")]
    pub certificate_authority_data: Option<String>,
    #[serde(deserialize_with = "text")]
    pub proxy_url: Option<String>,
    pub extensions: Option<Vec<NamedExtension>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct NamedExtension {
    pub name: String,
    pub extension: serde_json::Value,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct UserEntry {
    #[serde(deserialize_with = "text")]
    pub client_certificate: Option<PathBuf>,
    #[serde(deserialize_with = "text")]
    pub client_certificate_data: Option<String>,
    #[serde(deserialize_with = "text")]
    pub client_key: Option<PathBuf>,
    #[serde(deserialize_with = "text")]
    pub client_key_data: Option<String>,
    #[serde(deserialize_with = "text")]
    pub token: Option<String>,
    #[serde(deserialize_with = "text", rename = "tokenFile")]
    pub token_file: Option<PathBuf>,
    #[serde(deserialize_with = "text")]
    pub username: Option<String>,
    #[serde(deserialize_with = "text")]
    pub password: Option<String>,
    #[serde(deserialize_with = "text", rename = "as")]
    pub as_user: Option<String>,
    #[serde(deserialize_with = "text")]
    pub as_uid: Option<String>,
    pub as_groups: Option<Vec<String>>,
    pub as_user_extra: Option<BTreeMap<String, Vec<String>>>,
    pub auth_provider: Option<AuthProvider>,
    pub exec: Option<ExecConfig>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct AuthProvider {
    pub name: String,
    pub config: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ExecConfig {
    pub api_version: String,
    pub command: PathBuf,
    pub args: Option<Vec<String>>,
    pub env: Option<Vec<ExecEnvVar>>,
    #[serde(deserialize_with = "text")]
    pub install_hint: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub provide_cluster_info: bool,
    pub interactive_mode: Option<InteractiveMode>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ExecEnvVar {
    pub name: String,
    #[serde(deserialize_with = "or_default")]
    pub value: String,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
pub(crate) enum InteractiveMode {
    Never,
    #[serde(alias = "")]
    IfAvailable,
    Always,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ContextEntry {
    #[serde(deserialize_with = "text")]
    pub cluster: Option<String>,
    #[serde(deserialize_with = "text")]
    pub user: Option<String>,
    #[serde(deserialize_with = "text")]
    pub namespace: Option<String>,
}

impl KubeconfigFile {
    /// Paths in the result no longer depend on `directory`, the file's own.
    pub(crate) fn parse(bytes: &[u8], directory: &Path) -> Result<Self, String> {
        let text = crate::text::decode(bytes).map_err(|error| error.to_string())?;
        let hint = pasted_character_hint(&text);
        let first = crate::yaml::documents::<Self>(&text).next().transpose();
        let mut file = first.map_err(|error| error + hint.as_deref().unwrap_or_default())?.unwrap_or_default();
        file.hint = hint;
        let anchor = |path: &mut PathBuf| *path = directory.join(&path);
        for cluster in file.clusters.iter_mut().flatten().filter_map(|named| named.entry.as_mut()) {
            cluster.certificate_authority.iter_mut().for_each(anchor);
        }
        for user in file.users.iter_mut().flatten().filter_map(|named| named.entry.as_mut()) {
            [&mut user.client_certificate, &mut user.client_key, &mut user.token_file]
                .into_iter()
                .flatten()
                .for_each(anchor);
            // A bare command is looked up in $PATH.
            let command = user.exec.as_mut().map(|plugin| &mut plugin.command);
            command.into_iter().filter(|command| command.components().count() > 1).for_each(anchor);
        }
        Ok(file)
    }
}

/// The bytes of a setting that is given as `KEY-data`, in base64, or as `KEY`, a path.
pub(crate) fn inline_or_file(
    key: &str,
    data: &Option<String>,
    path: &Option<PathBuf>,
) -> Result<Option<Vec<u8>>, String> {
    match (data, path) {
        (Some(_), Some(_)) => Err(format!("the kubeconfig has both {key} and {key}-data: keep one")),
        (Some(data), None) => (BASE64_STANDARD.decode(data.split_whitespace().collect::<String>()).map(Some))
            .map_err(|_| format!("{key}-data is not base64")),
        (None, Some(path)) => {
            read_bounded(path).map(Some).map_err(|error| format!("{key} {}: {error}", path.display()))
        }
        (None, None) => Ok(None),
    }
}

pub(crate) fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    crate::text::read_limited(path, MAX_FILE_BYTES)
}

pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    crate::text::read(path, MAX_FILE_BYTES)
}

/// Names the first character that pasting from a web page or a chat leaves, and that YAML takes for part of a word. The
/// result continues an error message.
pub(crate) fn pasted_character_hint(text: &str) -> Option<String> {
    text.lines().zip(1..).find_map(|(line, number)| {
        if line.starts_with("```") {
            return Some(format!("; line {number} is a Markdown fence: remove it"));
        }
        let before_comment = if line.starts_with('#') { "" } else { line.split(" #").next()? };
        before_comment.chars().find_map(|c| {
            let (what, fix) = match c {
                '“' | '”' | '‘' | '’' => ("a curly quote", "replace it with a straight one"),
                _ if !c.is_ascii() && c.is_whitespace() || matches!(c, '\u{200b}'..='\u{200f}' | '\u{feff}') => {
                    ("an invisible character, such as a no-break space", "type the line again")
                }
                _ => return None,
            };
            Some(format!("; line {number} has {what} (U+{:04X}): {fix}", u32::from(c)))
        })
    })
}

fn text<'de, D: Deserializer<'de>, T: From<String>>(input: D) -> Result<Option<T>, D::Error> {
    Ok(Option::<String>::deserialize(input)?.filter(|text| !text.is_empty()).map(T::from))
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(input: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

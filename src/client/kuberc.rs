//! The policy in kubectl's `kuberc` on which credential plugins may run.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::kubeconfig::{pasted_character_hint, read_text};

#[derive(Debug, PartialEq)]
enum PluginPolicy {
    AllowAll,
    DenyAll,
    Allowlist(Vec<PathBuf>),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct KubercDocument {
    api_version: String,
    kind: String,
    credential_plugin_policy: Option<String>,
    credential_plugin_allowlist: Option<Vec<AllowlistEntry>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AllowlistEntry {
    command: String,
    /// The deprecated spelling of `command`.
    name: String,
}

/// The program to run for a plugin's `command`, or why it may not run.
pub(crate) fn allowed_program(command: &Path) -> Result<PathBuf, String> {
    let variable = |name| std::env::var_os(name).filter(|value: &OsString| !value.is_empty());
    // Follows kubectl's `kuberc.LoadKuberc`.
    let (path, required) = match variable("KUBERC") {
        _ if variable("KUBECTL_KUBERC").is_some_and(|gate| gate.eq_ignore_ascii_case("false")) => {
            return Ok(command.into());
        }
        Some(path) if path == "off" => return Ok(command.into()),
        Some(path) => (PathBuf::from(path), true),
        None => (std::env::home_dir().unwrap_or_default().join(".kube/kuberc"), false),
    };
    // kubectl warns of a default kuberc that it cannot read, and allows every plugin. We do not guess what it allows.
    let policy = match read_text(&path) {
        Ok(text) => PluginPolicy::parse(&text),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) && !required => {
            Ok(PluginPolicy::AllowAll)
        }
        Err(error) => Err(error.to_string()),
    };
    let program = policy.and_then(|policy| policy.check(command, |name| which::which(name).ok()));
    program.map_err(|problem| format!("it was not run, because of {}: {problem}", path.display()))
}

impl PluginPolicy {
    /// As in kubectl's `kuberc.decodePreference`, the first document that is a Preference counts.
    fn parse(text: &str) -> Result<Self, String> {
        let with_hint = |problem: String| problem + &pasted_character_hint(text).unwrap_or_default();
        let mut is_empty = true;
        for document in crate::yaml::documents::<KubercDocument>(text) {
            let preference = document.map_err(with_hint)?;
            if preference.kind == "Preference" && preference.api_version.starts_with("kubectl.config.k8s.io/") {
                return Self::validate(preference).map_err(with_hint);
            }
            is_empty = false;
        }
        if is_empty { Ok(Self::AllowAll) } else { Err(with_hint("it has no kubectl.config.k8s.io Preference".into())) }
    }

    /// Follows client-go's `exec.ValidatePluginPolicy`.
    fn validate(preference: KubercDocument) -> Result<Self, String> {
        let policy = preference.credential_plugin_policy.unwrap_or_default();
        match (&*policy, preference.credential_plugin_allowlist) {
            ("" | "AllowAll", None) => Ok(Self::AllowAll),
            ("DenyAll", None) => Ok(Self::DenyAll),
            ("Allowlist", Some(entries)) if !entries.is_empty() => {
                entries.into_iter().map(AllowlistEntry::path).collect::<Result<_, _>>().map(Self::Allowlist)
            }
            ("Allowlist", _) => Err("credentialPluginAllowlist is missing or empty".into()),
            ("" | "AllowAll" | "DenyAll", Some(_)) => {
                Err("credentialPluginAllowlist needs credentialPluginPolicy: Allowlist".into())
            }
            _ => Err(format!("credentialPluginPolicy is {policy:?}, not AllowAll, DenyAll or Allowlist")),
        }
    }

    /// Follows client-go's `checkAllowlistLocked`. `search_path` looks up a bare name in our own `$PATH`.
    fn check(&self, command: &Path, search_path: impl Fn(&Path) -> Option<PathBuf>) -> Result<PathBuf, String> {
        let entries = match self {
            Self::AllowAll => return Ok(command.into()),
            Self::DenyAll => return Err("credentialPluginPolicy is DenyAll".into()),
            Self::Allowlist(entries) => entries,
        };
        let resolve = |path: &Path| if path.components().count() > 1 { Some(clean(path)) } else { search_path(path) };
        // The resolved path is what runs. The kubeconfig can set the plugin's `PATH`, and so redirect a bare name.
        let program = resolve(command).ok_or("it is not in $PATH, so credentialPluginAllowlist cannot allow it")?;
        if entries.iter().any(|entry| resolve(entry).as_ref() == Some(&program)) {
            Ok(program)
        } else {
            Err(format!("{} is not in credentialPluginAllowlist; add it if you trust it", program.display()))
        }
    }
}

impl AllowlistEntry {
    fn path(self) -> Result<PathBuf, String> {
        let command = match (&*self.command, &*self.name) {
            ("", "") => return Err("an entry of credentialPluginAllowlist has no command".into()),
            (command, "") | ("", command) => command,
            (command, name) if command == name => command,
            (command, name) => return Err(format!("an entry has the command {command:?} but the name {name:?}")),
        };
        let cleaned = clean(Path::new(command));
        if cleaned.as_os_str() == command { Ok(cleaned) } else { Err(format!("write {command:?} as {cleaned:?}")) }
    }
}

/// Go's `filepath.Clean`: removes `.` and `..` without looking at the file system.
fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for part in path.components() {
        match (part, cleaned.components().next_back()) {
            (Component::CurDir, _) | (Component::ParentDir, Some(Component::RootDir)) => {}
            (Component::ParentDir, Some(Component::Normal(_))) => _ = cleaned.pop(),
            _ => cleaned.push(part),
        }
    }
    cleaned
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &str = "apiVersion: kubectl.config.k8s.io/v1beta1\nkind: Preference\n";

    fn allowlist(entries: &str) -> String {
        format!("{HEAD}credentialPluginPolicy: Allowlist\ncredentialPluginAllowlist: [{entries}]")
    }

    #[test]
    fn an_entry_allows_the_program_that_it_resolves_to_and_no_namesake() {
        for (entry, command, program) in [
            ("{command: login}", "login", Some("/bin/login")),
            ("{name: login}", "/bin/login", Some("/bin/login")),
            ("{command: /bin/login}", "login", Some("/bin/login")),
            ("{command: /opt/login}", "/home/.kube/../../opt/./login", Some("/opt/login")),
            ("{command: login}", "/tmp/login", None),
            ("{command: /opt/login}", "login", None),
            ("{command: opt/login}", "/opt/login", None),
            ("{command: login}", "other", None),
        ] {
            let policy = PluginPolicy::parse(&allowlist(entry)).unwrap();
            let found = policy.check(Path::new(command), |name| Some(Path::new("/bin").join(name)));
            assert_eq!(found.ok(), program.map(PathBuf::from), "{command} under {entry}");
        }
    }

    #[test]
    fn the_first_preference_counts_and_no_policy_allows_all() {
        for text in ["", "# nothing\n", HEAD, &format!("{HEAD}aliases: [{{name: a, command: get}}]")] {
            assert_eq!(PluginPolicy::parse(text), Ok(PluginPolicy::AllowAll), "{text}");
        }
        let several = format!("kind: Other\n---\n---\n{HEAD}credentialPluginPolicy: DenyAll\n---\n{HEAD}");
        assert_eq!(PluginPolicy::parse(&several), Ok(PluginPolicy::DenyAll));
    }

    #[test]
    fn a_policy_with_a_mistake_allows_nothing() {
        for (text, words) in [
            (format!("{HEAD}credentialPluginPolicy: denyall"), "not AllowAll, DenyAll or Allowlist"),
            (format!("{HEAD}credentialPluginPolicy: Allowlist"), "missing or empty"),
            (format!("{HEAD}credentialPluginAllowlist: [{{command: a}}]"), "needs credentialPluginPolicy"),
            (format!("{HEAD}credentialPluginPolicy:\u{a0}DenyAll"), "line 3 has an invisible character"),
            ("credentialPluginPolicy: DenyAll".into(), "no kubectl.config.k8s.io Preference"),
            (allowlist(""), "missing or empty"),
            (allowlist("{}"), "no command"),
            (allowlist("{command: a, name: b}"), "but the name"),
            (allowlist("{command: /bin/../a}"), "as \"/a\""),
        ] {
            let problem = PluginPolicy::parse(&text).unwrap_err();
            assert!(problem.contains(words), "{problem}");
        }
    }
}

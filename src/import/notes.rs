//! What an import has to say about the old file, and the dispositions that both tools' directives share.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use super::directive::Directive;
use super::source::{FileLine, printable};

/// The kinds of note, in the order they are printed. The most serious come last, nearest the prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NoteKind {
    /// A fault of the old file, which apilb does not have.
    Improved,
    /// A fault of the old file that stays until the operator adds a line.
    NeedsFix,
    /// Translated, with a difference.
    Changed,
    LeftOut,
    /// An access restriction that has no equivalent in apilb.
    Restriction,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Note {
    pub kind: NoteKind,
    pub place: FileLine,
    pub quote: String,
    pub text: String,
}

/// Every note of an import, without repeats.
#[derive(Debug, Default)]
pub(crate) struct Notes {
    notes: BTreeSet<Note>,
    not_needed: BTreeSet<String>,
}

/// A translation's result, or the reason why apilb has no equivalent. The reason becomes a note, and the import goes on.
pub(crate) type Translated<T> = Result<T, &'static str>;

/// What becomes of a directive that no translation took.
pub(crate) enum Disposition {
    /// apilb does this by itself, or has no need to. Holds the name to list it under.
    NotNeeded(String),
    Note(NoteKind, String),
}

impl Notes {
    /// Adds a note on `directive`, which thereby counts as dealt with.
    pub(crate) fn add(&mut self, kind: NoteKind, directive: &Directive, text: impl Into<String>) {
        let Directive { place, .. } = directive.take();
        self.notes.insert(Note { kind, place: place.clone(), quote: directive.quote(), text: text.into() });
    }

    pub(crate) fn record(&mut self, directive: &Directive, disposition: Disposition) {
        match disposition {
            Disposition::NotNeeded(name) => self.not_needed(&name),
            Disposition::Note(kind, text) => self.add(kind, directive, text),
        }
    }

    pub(crate) fn not_needed(&mut self, name: &str) {
        self.not_needed.insert(name.to_owned());
    }

    /// Leaves out a whole block with one note. Its restrictions guard nothing any more, so they do not count.
    pub(crate) fn leave_out(&mut self, block: &Directive, why: &str) {
        self.add(NoteKind::LeftOut, block, format!("{why}, so nothing in it is imported"));
        block.take_tree();
    }

    pub(crate) fn of(&self, kind: NoteKind) -> impl Iterator<Item = &Note> {
        self.notes.iter().filter(move |note| note.kind == kind)
    }
}

impl Disposition {
    pub(crate) fn left_out(text: &str) -> Self {
        Self::Note(NoteKind::LeftOut, text.to_owned())
    }

    pub(crate) fn restriction(text: &str) -> Self {
        Self::Note(NoteKind::Restriction, text.to_owned())
    }

    pub(crate) fn idle_timeout(after: Duration) -> Self {
        let after = humantime::format_duration(after);
        Self::Note(NoteKind::Improved, format!("cut an exec or a watch that was quiet for {after}; not carried over"))
    }

    /// For a directive that we do not know. One whose name sounds like a guard is taken for one.
    pub(crate) fn unknown(name: &str) -> Self {
        const GUARDS: [&str; 12] = [
            "auth",
            "access",
            "allow",
            "deny",
            "block",
            "secur",
            "waf",
            "verify",
            "jwt",
            "oidc",
            "whitelist",
            "blacklist",
        ];
        if GUARDS.iter().any(|guard| name.to_ascii_lowercase().contains(guard)) {
            Self::restriction("apilb does not know this directive, and by its name it may keep clients out")
        } else {
            Self::left_out("apilb has no equal")
        }
    }

    /// For a rule that sets or removes the request header `name`.
    pub(crate) fn request_header(directive: &str, name: &str, removes: bool) -> Self {
        const HANDLED: [&str; 6] =
            ["host", "upgrade", "connection", "x-real-ip", "forwarded", "x-stream-protocol-version"];
        const IDENTITY: [&str; 5] = ["authorization", "impersonate-", "remote", "user", "group"];
        let name = name.to_ascii_lowercase();
        let identity = name != "user-agent" && IDENTITY.iter().any(|part| name.contains(part));
        if removes && name.starts_with("x-remote-") {
            Self::NotNeeded(directive.to_owned())
        } else if identity {
            Self::restriction("it decides who the apiserver takes a client for; under apilb each client is itself")
        } else if HANDLED.contains(&name.as_str())
            || name.starts_with("x-forwarded-")
            || name.starts_with("sec-websocket-")
        {
            Self::NotNeeded(directive.to_owned())
        } else {
            Self::left_out("apilb passes headers unchanged")
        }
    }
}

/// Whether `name` is among `names`, which are separated by whitespace. A final `*` makes a prefix.
pub(crate) fn listed(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|entry| entry.strip_suffix('*').map_or(entry == name, |start| name.starts_with(start)))
}

/// Note texts that both translations use.
pub(crate) mod texts {
    pub(crate) const BY_ADDRESS: &str =
        "apilb's `allow` and `deny` judge by the address and the SNI name alone, and cannot say this";
    pub(crate) const BY_PEER: &str =
        "it judged the peer, and apilb's `allow` and `deny` would judge the address in the peer's PROXY header";
    pub(crate) const CERTIFICATE_REQUIRED: &str =
        "apilb never demands a certificate: a client with a token, or with nothing, would reach the apiserver";
    pub(crate) const REVOCATION: &str =
        "apilb checks clients' certificates alone for revocation, and by a pool's `crl` alone";
    pub(crate) const OTHER_NAMES: &str = "names that are not listed were turned away, and the import cannot list the \
        others; to refuse them again, give the listener `routes` and `strict_sni`";
    pub(crate) const REWRITE: &str = "it changed the path of requests, which may have confined clients; apilb passes \
        paths unchanged, so a kubeconfig's server URL must have none";
    pub(crate) const HEALTH_BEHIND_RULES: &str =
        "this path answered every address; now it answers those that the listener's `allow` and `deny` let in";
    pub(crate) const RULE: &str =
        "apilb has no rules on requests, so those that this one stopped would reach the backends";
    pub(crate) const NO_AFFINITY: &str =
        "apilb gives each connection to the backend that has the fewest, whoever sent it";
    pub(crate) const RESOLVER: &str = "apilb resolves names with the system's resolver, again and again";
    pub(crate) const RATE: &str = "apilb does not limit rates; the apiserver's Priority and Fairness does";
    pub(crate) const STATISTICS: &str = "apilb's status page is at / on the admin port, and its metrics at /metrics";
    pub(crate) const SHARED_CERTIFICATE: &str =
        "every client reached the apiserver with this certificate; under apilb each needs a credential of its own";
    pub(crate) const OTHER_USER: &str =
        "the user was not simply the certificate's CN; under apilb it is, for every certificate of `client_ca`";
    pub(crate) const OTHER_GROUPS: &str =
        "the groups were not simply the certificate's O; under apilb they are, `system:masters` included";
    pub(crate) const EVERY_GROUP: &str = "this passed on one O of a certificate; apilb passes on each, as the apiserver reads them, `system:masters` included";
    pub(crate) const PROBE_HEADERS: &str =
        "apilb's probes send no headers of yours; for a token, set `health.token_file`";
    pub(crate) const NOT_TLS_ON_BOTH_SIDES: &str = "it has TLS on one side only, which apilb does not do";
    pub(crate) const TERMINATES_OTHER: &str =
        "apilb ends TLS for apiservers alone, and neither the port nor the name of its backends shows them to be such";
}

impl fmt::Display for Notes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.not_needed.is_empty() {
            let names: Vec<_> = self.not_needed.iter().map(|name| printable(name)).collect();
            writeln!(f, "not needed with apilb: {}", names.join(", "))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "{note}"))
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            NoteKind::Improved => "gets better",
            NoteKind::NeedsFix => "to fix",
            NoteKind::Changed => "changed",
            NoteKind::LeftOut => "left out",
            NoteKind::Restriction => "restricts access",
        };
        write!(f, "{}: {kind}: `{}`: {}", self.place, printable(&self.quote), printable(&self.text))
    }
}

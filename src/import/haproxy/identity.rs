//! Compares the rules that pass a client's certificate on with what apilb does: CN is the user, and O the groups.

use super::ProxySection;
use crate::import::directive::Directive;
use crate::import::notes::{NoteKind, Notes, texts};

const USER: &str = "x-remote-user";
const GROUP: &str = "x-remote-group";

/// Whether the section tells the apiserver a name from the client's certificate.
pub(crate) fn names_user(proxy: &ProxySection) -> bool {
    proxy.lines.all(&["http-request"]).iter().any(|line| passed_on(line).is_some_and(|header| header == USER))
}

/// Takes the rules of `sections` that pass the certificate on, and reports each way in which apilb would grant more.
/// What is missing is reported at `at`.
pub(crate) fn take_rules(sections: [&ProxySection; 2], at: &Directive, notes: &mut Notes) {
    let mut groups = false;
    for proxy in sections {
        for line in proxy.lines.all(&["http-request"]) {
            if line.arg(0) == "del-header" && GROUP.starts_with(&line.arg(1).to_ascii_lowercase()) {
                groups = false;
            }
            let Some(header) = passed_on(line) else { continue };
            let words = line.take().words();
            let (value, condition) = (words[3].to_ascii_lowercase(), &words[4..]);
            let fetch = value.strip_prefix("%[").and_then(|rest| rest.strip_suffix(']')).unwrap_or_default();
            let if_present = matches!(condition,
                ["if", "{", asked, "-m", "found", "}"] | ["if", "{", asked, "-m", "len", "1:", "}"]
                if asked.eq_ignore_ascii_case(fetch));
            let always = if_present || holds_for_all(condition, proxy);
            let nth_group = fetch.strip_prefix("ssl_c_s_dn(o,").and_then(|rest| rest.strip_suffix(')'));
            let is_group = fetch == "ssl_c_s_dn(o)" || nth_group.is_some_and(|n| n.parse::<u32>().is_ok());
            if header == USER && !(always && fetch == "ssl_c_s_dn(cn)") {
                notes.add(NoteKind::Restriction, line, texts::OTHER_USER);
            } else if header == GROUP && !(always && is_group) {
                notes.add(NoteKind::Restriction, line, texts::OTHER_GROUPS);
            } else if header == GROUP {
                notes.add(NoteKind::Changed, line, texts::EVERY_GROUP);
            }
            groups |= header == GROUP;
        }
    }
    if !groups {
        notes.add(NoteKind::Restriction, at, texts::OTHER_GROUPS);
    }
}

/// Whether a condition holds for every client that has a valid certificate.
pub(crate) fn holds_for_all(condition: &[&str], proxy: &ProxySection) -> bool {
    let is_validity = |test: &[&str]| {
        matches!(test, ["ssl_c_used" | "ssl_fc"] | ["ssl_c_verify" | "ssl_c_err" | "ssl_c_ca_err", "0"])
    };
    let Some(terms) = condition.strip_prefix(&["if"]) else { return condition.is_empty() };
    let mut words = terms.iter().copied();
    while let Some(word) = words.next() {
        let holds = match word {
            "{" => is_validity(&words.by_ref().take_while(|word| *word != "}").collect::<Vec<_>>()),
            name => proxy.lines.all(&["acl", name]).iter().any(|acl| is_validity(&acl.words()[2..])),
        };
        if !holds {
            return false;
        }
    }
    true
}

/// The `x-remote-` header, in lower case, that an `http-request` line fills from the client's certificate.
fn passed_on(line: &Directive) -> Option<String> {
    let header = line.arg(1).to_ascii_lowercase();
    (header.starts_with("x-remote-") && line.arg(2).contains("%[ssl_c_")).then_some(header)
}

//! Holds the examples and the manual to what the reader accepts.

use std::collections::BTreeSet;
use std::path::Path;

use super::Folder;
use crate::config::Config;

/// Each table's heading in the manual, and the start of its keys' paths.
const TABLES: [(&str, &str); 15] = [
    ("Top level", ""),
    ("`[admin]`", "admin."),
    ("`[health_port]`", "health_port."),
    ("`[log]`", "log."),
    ("`[limits]`", "limits."),
    ("`[timeouts]`", "timeouts."),
    ("`[pools.NAME]`", "pools.a."),
    ("A backend", "pools.a.backends."),
    ("A `block` rule", "pools.a.block."),
    ("`discover`", "pools.a.discover."),
    ("`front_proxy`", "pools.a.front_proxy."),
    ("`health`", "pools.a.health."),
    ("`[listeners.NAME]`", "listeners.a."),
    ("A certificate", "listeners.a.certificates."),
    ("A route", "listeners.a.routes."),
];

/// A table's keys, as the error for an unknown one lists them.
fn declared(folder: &Folder, prefix: &str) -> BTreeSet<String> {
    let errors = folder.load(format!("{prefix}zzzz = 1")).unwrap_err();
    let keys = errors.0.iter().find_map(|error| error.fix.split_once("the keys here are ")).unwrap().1;
    keys.split(", ").map(str::to_owned).collect()
}

fn project_file(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The first two cells of each row under a heading of the manual.
fn documented(heading: &str) -> Vec<(String, String)> {
    let manual = std::fs::read_to_string(project_file("docs/configuration.md")).unwrap();
    let section = manual.split_once(&format!("# {heading}\n")).unwrap().1.split("\n#").next().unwrap();
    let cells = section.lines().filter(|line| line.starts_with("| `")).map(|line| line.split('|').skip(1));
    let cell = |cell: Option<&str>| cell.unwrap().trim().trim_matches('`').to_owned();
    cells.map(|mut cells| (cell(cells.next()), cell(cells.next()))).collect()
}

#[test]
fn each_example_is_valid_and_draws_no_warning() {
    let folder = Folder::new();
    let examples: Vec<_> =
        std::fs::read_dir(project_file("config")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(examples.len() >= 4);
    for example in examples {
        let text = std::fs::read_to_string(&example).unwrap().replace("# ca =", "ca =");
        let text = text.replace("/etc/kubernetes/pki/", "").replace("/etc/apilb/", "").replace("etcd/", "");
        let text =
            text.replace("/var/lib/rancher/rke2/server/tls/", "").replace("server-ca", "ca").replace("client-ca", "ca");
        let text = text.replace("serving-kube-", "").replace("client-auth-proxy", "front-proxy-client");
        let warnings = folder.valid(text).warnings;
        assert!(warnings.is_empty(), "{example:?}: {warnings:?}");
    }
}

#[test]
fn the_manual_lists_each_key_and_no_other() {
    let folder = Folder::new();
    for (heading, prefix) in TABLES {
        let listed: BTreeSet<_> = documented(heading).into_iter().map(|(key, _)| key).collect();
        assert_eq!(listed, declared(&folder, prefix), "{heading}");
    }
}

#[test]
fn the_manual_gives_the_true_defaults() {
    let defaults = |heading| -> String {
        let literal = |value: &str| !value.contains(' ') && value != "none";
        documented(heading)
            .iter()
            .filter(|(_, value)| literal(value))
            .map(|(key, value)| format!("{key} = {value}\n"))
            .collect()
    };
    let least = "listeners.a.address = ':0'\n[pools.a]\nbackends = 'a'\n";
    let mut spelled = format!("{least}{}[pools.a.health]\n{}", defaults("`[pools.NAME]`"), defaults("`health`"));
    for heading in ["`[log]`", "`[limits]`", "`[timeouts]`"] {
        spelled += &format!("{}\n{}", heading.trim_matches('`'), defaults(heading));
    }
    assert!(spelled.lines().count() > 25, "{spelled}");
    let meaning = |config: Config| (config.pools, config.log, config.limits, config.timeouts);
    let folder = Folder::new();
    assert_eq!(meaning(folder.valid(spelled)), meaning(folder.valid(least)));
}

#[test]
fn each_key_is_read() {
    // Nothing takes a list of lists, so a key that is known and never read would pass in silence.
    let folder = Folder::new();
    for (_, prefix) in TABLES {
        for key in declared(&folder, prefix).iter().map(|key| format!("{prefix}{key}")) {
            let errors = folder.load(format!("{key} = [[]]")).unwrap_err().to_string();
            assert!(errors.contains(&format!("{key}: a value of type list")), "{errors}");
        }
    }
}

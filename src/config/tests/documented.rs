//! Holds the examples and the manual to what the reader accepts.

use std::collections::BTreeSet;
use std::path::Path;

use super::Folder;
use crate::config::{Config, read, read_listener, read_pool};

const TABLES: [(&str, &[&str]); 12] = [
    ("Top level", read::TOP_KEYS),
    ("`[admin]`", read::ADMIN_KEYS),
    ("`[log]`", read::LOG_KEYS),
    ("`[limits]`", read::LIMIT_KEYS),
    ("`[timeouts]`", read::TIMEOUT_KEYS),
    ("`[pools.NAME]`", read_pool::POOL_KEYS),
    ("A backend", read_pool::BACKEND_KEYS),
    ("`front_proxy`", read_pool::FRONT_PROXY_KEYS),
    ("`health`", read_pool::HEALTH_KEYS),
    ("`[listeners.NAME]`", read_listener::LISTENER_KEYS),
    ("A certificate", read_listener::CERTIFICATE_KEYS),
    ("A route", read_listener::ROUTE_KEYS),
];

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
        let warnings = folder.valid(text).warnings;
        assert!(warnings.is_empty(), "{example:?}: {warnings:?}");
    }
}

#[test]
fn the_manual_lists_each_key_and_no_other() {
    for (heading, keys) in TABLES {
        let listed: BTreeSet<_> = documented(heading).into_iter().map(|(key, _)| key).collect();
        assert_eq!(listed, keys.iter().map(|key| key.to_string()).collect(), "{heading}");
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
    let places = [
        "KEY",
        "admin.KEY",
        "log.KEY",
        "limits.KEY",
        "timeouts.KEY",
        "pools.a.KEY",
        "pools.a.backends.KEY",
        "pools.a.front_proxy.KEY",
        "pools.a.health.KEY",
        "listeners.a.KEY",
        "listeners.a.certificates.KEY",
        "listeners.a.routes.KEY",
    ];
    let folder = Folder::new();
    for ((_, keys), place) in TABLES.into_iter().zip(places) {
        for key in keys.iter().map(|key| place.replace("KEY", key)) {
            let errors = folder.load(format!("{key} = [[]]")).unwrap_err().to_string();
            assert!(errors.contains(&format!("{key}: a value of type list")), "{errors}");
        }
    }
}

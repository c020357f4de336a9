//! Holds the examples, the manual and the writable `File` to what the reader accepts.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use super::Folder;
use crate::config::file::{self, Span};
use crate::config::{AccessLog, Balance, Config, LogFormat, Mode, PoolKind, ProxyVersion, Scheme};
use crate::config::{read, read_listener, read_pool};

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
fn a_file_with_every_key_is_written_and_read_back() {
    let span = Some(Span(Duration::from_millis(1500)));
    let (cert, key) = (Path::new("front-proxy-client.crt"), Path::new("front-proxy-client.key"));
    let api = file::Pool {
        kind: Some(PoolKind::Apiserver),
        backends: vec![file::Backend::Table {
            address: "a".into(),
            weight: Some(2),
            backup: Some(true),
            drain: Some(true),
        }],
        ca: Some("ca.crt".into()),
        insecure_skip_verify: Some(false),
        server_name: Some("kubernetes".into()),
        client_ca: Some("ca.crt".into()),
        balance: Some(Balance::Connection),
        move_watches: Some(false),
        send_proxy_protocol: None,
        front_proxy: Some(file::FrontProxy { cert: cert.into(), key: key.into(), strip_headers: vec!["X-A-*".into()] }),
        health: file::Health {
            scheme: Some(Scheme::Https),
            path: Some("/livez".into()),
            port: Some(1),
            cert: Some(cert.into()),
            key: Some(key.into()),
            token_file: Some("token".into()),
            interval: span,
            timeout: span,
        },
    };
    let tcp = file::Pool {
        kind: Some(PoolKind::Tcp),
        backends: vec![file::Backend::Address("b:1".into())],
        send_proxy_protocol: Some(ProxyVersion::V2),
        ..Default::default()
    };
    let names = vec!["kubernetes".to_owned()];
    let listener = file::Listener {
        address: vec!["0.0.0.0:7443".into(), "[::]:7443".into()],
        mode: Some(Mode::Passthrough),
        pool: Some("tcp".into()),
        proxy_protocol_from: vec!["10.0.0.0/8".into()],
        forwarded_for_from: vec!["::1".into()],
        min_tls_version: Some(file::MinVersion::Tls13),
        certificates: vec![file::Certificate {
            cert: "apiserver.crt".into(),
            key: "apiserver.key".into(),
            names: names.clone(),
        }],
        routes: vec![file::Route {
            names,
            mode: Some(Mode::Terminate),
            pool: Some("api".into()),
            trusted_by: Some("ca.crt".into()),
        }],
    };
    let (count, size) = (Some(7), Some(1 << 20));
    let text = toml::to_string(&file::File {
        workers: count,
        control_socket: Some("/run/a.sock".into()),
        admin: Some(file::Admin { address: vec!["127.0.0.1:7444".into()], live_paths: vec!["/up".into()] }),
        log: file::Log { level: Some("debug".into()), format: Some(LogFormat::Json), access: Some(AccessLog::Stderr) },
        limits: file::Limits { connections: count, handshakes: count, header_bytes: size, replay_bytes: size },
        timeouts: file::Timeouts {
            connect: span,
            handshake: span,
            header: span,
            stream_idle: span,
            half_closed: span,
            shutdown_delay: span,
            shutdown: span,
            handover: span,
            removed_backend: span,
        },
        pools: [("api".into(), api), ("tcp".into(), tcp)].into(),
        listeners: [("api".into(), listener)].into(),
    })
    .unwrap();
    let words: BTreeSet<_> = text.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    assert_eq!(TABLES.iter().flat_map(|(_, keys)| *keys).find(|key| !words.contains(*key)), None);

    let config = Folder::new().valid(text);
    assert!(config.warnings.is_empty(), "{:?}", config.warnings);
    assert_eq!(config.timeouts.stream_idle, Some(Duration::from_millis(1500)));
    assert_eq!(config.pools[0].front_proxy.as_ref().unwrap().strip_headers, ["x-a-*"]);
    assert_eq!([config.pools[0].terminated, config.pools[1].terminated], [true, false]);
}

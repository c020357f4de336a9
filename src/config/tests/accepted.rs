//! Files that load, and what they mean.

use std::time::Duration;

use super::{Folder, terminating};
use crate::config::{Config, Mode, Scheme};
use crate::tls::tests::forge::Draft;

const WILDCARD: &str = r#"{ cert = "public.crt", key = "public.key" }"#;

fn warnings(config: &Config) -> String {
    config.warnings.iter().map(|warning| format!("{warning}\n")).collect()
}

#[test]
fn addresses_mean_the_same_however_they_are_typed() {
    let backends = [
        ("https://CP1.example.com:6443/", "cp1.example.com:6443"),
        (" cp1 ", "cp1:6443"),
        ("HTTPS://10.0.0.1", "10.0.0.1:6443"),
        ("fd00::13", "[fd00::13]:6443"),
        ("[fd00::13]", "[fd00::13]:6443"),
        ("https://[fd00::13]:443/", "[fd00::13]:443"),
        ("cp1.example.com.:1", "cp1.example.com.:1"),
    ];
    for (typed, meant) in backends {
        let config = Config::passthrough(&["127.0.0.1:0".into()], &[typed.into()]).unwrap();
        assert_eq!(config.pools[0].backends[0].address.to_string(), meant);
    }
    let listeners = [
        (":7443", "0.0.0.0:7443"),
        ("*:7443", "0.0.0.0:7443"),
        ("7443", "0.0.0.0:7443"),
        ("LocalHost", "127.0.0.1:6443"),
        ("https://127.0.0.1:7443/", "127.0.0.1:7443"),
        ("[::]:7443", "[::]:7443"),
    ];
    for (typed, meant) in listeners {
        let config = Config::passthrough(&[typed.into()], &["cp1".into()]).unwrap();
        assert_eq!(config.listeners[0].addresses, [meant.parse().unwrap()]);
    }
}

#[test]
fn files_mean_the_same_however_they_are_saved() {
    let folder = Folder::new();
    let clean = terminating("", "", "").replace(r#"["10.0.0.11:6443"]"#, r#"["a:1", "b:6443"]"#);
    let typed = clean.replace("\"terminate\"", "' Terminate '").replace(r#"["a:1", "b:6443"]"#, "\"a:1, b\"");
    let marked = format!("\u{feff}{}", typed.replace('\n', "\r\n"));
    let forms: [Vec<u8>; 5] = [
        marked.clone().into(),
        typed.replace('\n', "\r").into(),
        [b"# caf\xe9\n", typed.as_bytes()].concat(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    let expected = folder.valid(clean);
    for form in forms {
        let config = folder.valid(form);
        assert_eq!((&config.pools, &config.listeners[0].default), (&expected.pools, &expected.listeners[0].default));
    }
    let unmarked: Vec<u8> = typed.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let refusal = folder.load(unmarked).unwrap_err().to_string();
    assert!(refusal.contains("UTF-16 without a byte order mark") && refusal.contains("save it as UTF-8"), "{refusal}");
}

#[test]
fn quantities_are_read_with_their_units() {
    let top = "workers = '3'\nlimits = { connections = 1_000, header_bytes = '2 MiB', replay_bytes = 0 }\n\
               timeouts = { connect = '1.5s', header = '5M', shutdown = 0 }\n";
    let config = Folder::new().valid(top.to_owned() + &terminating("", "", "min_tls_version = 1.3"));
    assert_eq!((config.workers, config.limits.connections), (Some(3), 1000));
    assert_eq!((config.limits.header_bytes, config.limits.replay_bytes), (2 << 20, 0));
    let timeouts = [config.timeouts.connect, config.timeouts.header, config.timeouts.shutdown];
    assert_eq!(timeouts, [1500, 300_000, 0].map(Duration::from_millis));
}

#[test]
fn a_probe_gets_the_scheme_that_its_other_keys_imply() {
    let folder = Folder::new();
    let health = |keys: &str| {
        folder.valid(format!("listeners.a.address = ':0'\n[pools.a]\nbackends = 'a:1'\n{keys}")).pools[0].health.clone()
    };
    let cases = [
        ("", Scheme::Https, "/readyz"),
        ("kind = 'tcp'\nca = 'ca.crt'", Scheme::Tcp, "/"),
        ("kind = 'tcp'\nhealth.path = '/h?a'", Scheme::Http, "/h?a"),
        ("kind = 'tcp'\nhealth.path = '/h'\nca = 'ca.crt'", Scheme::Https, "/h"),
    ];
    for (keys, scheme, path) in cases {
        assert_eq!((health(keys).scheme, health(keys).path.as_str()), (scheme, path), "{keys}");
    }
    assert_eq!(health("health.token_file = 'token'").authorization, None);
    let verified = health("health.token_file = 'token'\nca = 'ca.crt'");
    assert!(!format!("{verified:?}").contains("abc"));
    assert_eq!(verified.authorization.unwrap(), "Bearer abc.def");
}

#[test]
fn an_exact_route_wins_over_a_wildcard_and_the_rest_is_inherited() {
    let routes = "routes = [{ names = '*.Example.com', mode = 'passthrough' }, { names = 'api-int.example.com.' }]";
    let config = Folder::new().valid(terminating("", "", routes));
    let mode = |sni| config.listeners[0].route(sni).mode;
    assert_eq!([mode(Some("API-INT.example.com")), mode(Some("a.b.example.com")), mode(None)], [Mode::Terminate; 3]);
    assert_eq!(mode(Some("api.example.com")), Mode::Passthrough);
}

#[test]
fn a_wildcard_of_another_issuer_is_warned_of_until_it_is_held_back() {
    let folder = Folder::new();
    let said = |certificate: &str, listener| warnings(&folder.valid(terminating("", certificate, listener)));
    assert!(said(WILDCARD, "").contains("*.example.com from issuer \"CN=corp\" can capture api-int.example.com"));
    assert_eq!(said(&WILDCARD.replace(" }", ", names = 'api.example.com' }"), ""), "");
    assert_eq!(said(WILDCARD, "routes = { names = 'api-int.example.com', trusted_by = 'ca.crt' }"), "");
    assert_eq!(said(WILDCARD, "routes = { names = 'api-int.example.com', mode = 'passthrough' }"), "");

    let captured = terminating("", WILDCARD, "").replace("apiserver.key\"", "apiserver.key\", names = 'kubernetes'");
    assert!(warnings(&folder.valid(&captured)).contains("captures api-int.example.com"));
    for name in ["api-int.example.com", "*.example.com"] {
        let errors =
            folder.load(format!("{captured}routes = {{ names = '{name}', trusted_by = 'ca.crt' }}")).unwrap_err();
        assert!(errors.to_string().contains(&format!("the clients of {name} would refuse")), "{errors}");
    }
}

#[test]
fn what_is_probably_a_mistake_is_warned_of() {
    let folder = Folder::new();
    let client = "{ cert = 'front-proxy-client.crt', key = 'front-proxy-client.key' }";
    let cases = [
        (terminating("client_ca = 'ca.crt'", "", ""), "gets 401"),
        (terminating("[pools.spare]\nbackends = 'a'", "", "pool = 'api'"), "no listener or route uses"),
        (terminating("", "", "routes = { names = 'other.test' }"), "not valid for it"),
        (terminating("", &WILDCARD.replace(" }", ", names = 'other.test' }"), ""), "is not valid for other.test"),
        (terminating("", client, ""), "not for servers"),
        (terminating("", "", "").replace("terminate", "passthrough"), "no effect"),
    ];
    for (text, expected) in cases {
        let config = folder.valid(text);
        assert!(config.warnings.len() == 1 && warnings(&config).contains(expected), "{}", warnings(&config));
    }
    let passed = format!("client_ca = 'ca.crt'\nfront_proxy = {client}\n[listeners.a]\naddress = ':0'");
    assert_eq!(warnings(&folder.valid(format!("[pools.a]\nbackends = 'a'\nca = 'ca.crt'\n{passed}"))), "");
}

#[test]
fn files_are_listed_with_their_links_unresolved() {
    let folder = Folder::new();
    std::os::unix::fs::symlink("ca.crt", folder.0.path().join("link.crt")).unwrap();
    let config = folder.valid(terminating("health.token_file = 'token'", "", "").replace("ca.crt", "link.crt"));
    assert_eq!(
        config.files,
        ["apiserver.crt", "apiserver.key", "link.crt", "token"].map(|name| folder.0.path().join(name))
    );
}

#[test]
fn the_control_socket_is_found_in_a_broken_file() {
    let folder = Folder::new();
    for text in ["control_socket = 'a.sock'\nnonsense = 1", "x = [\n\"\"\"\ncontrol_socket = 'a.sock'\n[pools"] {
        let found = Config::control_socket_of(&folder.write("broken.toml", text)).unwrap();
        assert_eq!(found, Some(folder.0.path().join("a.sock")), "{text}");
    }
    assert_eq!(Config::control_socket_of(&folder.write("none.toml", "# control_socket = 'a'")).unwrap(), None);
}

#[test]
fn a_ca_that_cannot_be_parsed_is_skipped_with_a_warning() {
    let folder = Folder::new();
    let odd = Draft { serial: 0x80, ..Draft::ca("odd") }.self_signed();
    folder.write("ca.crt", Draft::ca("good").self_signed().pem() + &odd.pem());
    let warnings = folder.valid(terminating("", "", "")).warnings;
    assert!(matches!(&warnings[..], [only] if only.to_string().contains("(number 2)")), "{warnings:?}");
}

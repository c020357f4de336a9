//! An import keeps what a file meant, or says truly what it changes: health checks, names, paths and each directive.

use serde_json::{Value, json};

use super::{LISTEN, STATS, STREAM, files, import, import_in, settings, site, with_own_socket};
use crate::support::*;

const TLS_FRONTEND: &str = "frontend f\nmode http\nbind :443 ssl crt server.pem\n";
const TLS_BACKEND: &str = "backend api\nmode http\nserver a 192.0.2.11:6443 ssl verify none\n";

/// Runs the import of a file whose API is on port 443 or 6443, and whose health port is 9000, all on loopback.
async fn run_import(tool: &str, old: &str, cluster: &Cluster) -> Proxy {
    let files = files();
    let config = with_own_socket(&import_in(&files, tool, old, &[]).await.success().stdout);
    let config = ["443", "6443", "9000"]
        .iter()
        .fold(config, |config, port| config.replace(&format!("0.0.0.0:{port}"), "127.0.0.1:0"));
    let config = config.replace("192.0.2.11:6443", &cluster[0].address.to_string());
    assert!(!config.contains("0.0.0.0:") && !config.contains("192.0.2."), "{config}");
    Proxy::start(files, &config).await
}

#[tokio::test]
async fn a_port_that_answered_only_ok_shows_nothing_else() {
    let cluster = Cluster::new(1);
    let nginx = |lines: &str| ("nginx", format!("{STREAM} server {{ listen 9000; {lines} }}"));
    let haproxy = |lines: &str| ("haproxy", format!("{LISTEN}{STATS}{lines}"));
    let page = "location /counters { stub_status; allow 10.0.0.0/8; deny all; }";
    for ((tool, old), other_paths) in [
        (nginx("location = /up { return 200; }"), 404),
        (nginx("location /u { return 200 ok; } location / { return 403; }"), 404),
        (nginx("location ~ ^/(ping|up)$ { deny all; return 200; }"), 404),
        (nginx(&format!("location /up {{ return 200; }} {page}")), 404),
        (nginx("location /up { return 200; } location /counters { stub_status; }"), 404),
        (nginx("location / { return 200; }"), 200),
        (nginx("return 200;"), 200),
        (haproxy("monitor-uri /up\nhttp-request deny unless { src 10.0.0.0/8 }"), 404),
        (haproxy("monitor-uri /up\nstats uri /\nstats auth a:b"), 404),
        (haproxy("acl up path /up\nhttp-request return status 200 if up\nhttp-request deny"), 404),
        (haproxy("http-request return status 200"), 200),
    ] {
        let proxy = run_import(tool, &old, &cluster).await;
        assert_eq!(proxy.admin("/up").await, (200, "ok\n".into()), "{old}");
        for path in ["/", "/status", "/metrics"] {
            let (code, body) = proxy.admin(path).await;
            assert!(code == other_paths && matches!(&*body, "ok\n" | "not found\n"), "{old}\n{path}: {code} {body}");
        }
    }
}

#[tokio::test]
async fn statistics_that_were_open_to_all_stay_on_loopback() {
    for (tool, old) in [
        ("nginx", format!("{STREAM} server {{ listen 9000; location / {{ stub_status; }} }}")),
        ("haproxy", format!("{LISTEN}{STATS}stats uri /")),
    ] {
        assert_eq!(settings(import(tool, &old).await)["admin"], json!({"address": "127.0.0.1:9000"}), "{old}");
    }
}

#[tokio::test]
async fn a_health_check_on_the_apis_own_port_still_passes() {
    let cluster = Cluster::new(1);
    let haproxy = |line: &str| ("haproxy", format!("{TLS_FRONTEND}{line}\ndefault_backend api\n{TLS_BACKEND}"));
    for (tool, old) in [
        ("nginx", site("location = /lb-up { return 200 ok; }", "")),
        ("nginx", site("location /lb { access_log off; return 200; }", "")),
        ("nginx", site("location = /lb-up { proxy_pass https://192.0.2.11:6443/readyz; }", "")),
        haproxy("monitor-uri /lb-up"),
        haproxy("http-request return status 200 if { path_beg /lb }"),
    ] {
        let proxy = run_import(tool, &old, &cluster).await;
        for client in [proxy.dial().h1().await, proxy.dial().h2().await] {
            let answer = client.get("/lb-up?probe=1").await;
            assert!(answer.status == 200 && answer.text() == "ok\n", "{old}\n{}", answer.text());
        }
        let api = proxy.dial().token("token-tester").h2().await.get("/api").await;
        assert!(api.status == 200 && api.backend() == 0, "{old}");
    }
}

#[tokio::test]
async fn a_name_that_led_nowhere_is_refused() {
    let cluster = Cluster::new(1);
    let map = |entries: &str| {
        let map = format!("map $ssl_preread_server_name $to {{ a.test 192.0.2.11:6443; {entries} }}");
        ("nginx", format!("{map} server {{ listen 443; ssl_preread on; proxy_pass $to; }}"))
    };
    let named = site("server_name a.test;", "");
    let status = site("server_name b.test; location /s { stub_status; deny all; }", "return 200 up;");
    let by_name = |rules: &str| {
        let rule = "use_backend api if { req.ssl_sni a.test }";
        (
            "haproxy",
            format!("frontend f\nbind :443\n{rule}\n{rules}\nbackend api\nserver a 192.0.2.11:6443\nbackend no"),
        )
    };
    let web_site =
        "use_backend api if { ssl_fc_sni a.test }\ndefault_backend web\nbackend web\nserver w 192.0.2.9:80\n";
    // In each, a.test is served and b.test is not.
    for ((tool, old), serves_others) in [
        (map(""), false),
        (map("default \"\";"), false),
        (map("b.test \"\"; default 192.0.2.11:6443;"), true),
        (("nginx", format!("server {{ listen 443 ssl; ssl_reject_handshake on; }} {named}")), false),
        (("nginx", format!("{status} {named}")), false),
        (("nginx", format!("{named} {status}")), true),
        (by_name(""), false),
        (by_name("use_backend no if { req.ssl_sni b.test }\ndefault_backend api"), true),
        (("haproxy", format!("{LISTEN}tcp-request content reject unless {{ req.ssl_sni a.test }}")), false),
        (("haproxy", format!("{TLS_FRONTEND}{web_site}{TLS_BACKEND}")), false),
    ] {
        let proxy = run_import(tool, &old, &cluster).await;
        for (name, is_served) in
            [("a.test", true), ("b.test", false), ("c.test", serves_others), ("127.0.0.1", serves_others)]
        {
            // The certificate has few of these names, so a client that refuses it has got as far as one that takes it.
            let outcome = proxy.dial().name(name).handshake(&[]).await;
            let got_certificate = outcome.as_ref().err().is_none_or(|error| error.to_string().contains("certificate"));
            assert_eq!(got_certificate, is_served, "{old}\n{name}: {:?}", outcome.err());
        }
    }
}

#[tokio::test]
async fn a_prefix_that_was_stripped_is_named_and_stops_nothing() {
    for (location, slash) in [("", "/"), ("rewrite ^/cluster-a/(.*)$ /$1 break;", "")] {
        let old = site("location / { root /srv; }", location).replace("location / {\n", "location /cluster-a/ {\n");
        let outcome = import("nginx", old.replace(":6443", &format!(":6443{slash}"))).await.success();
        assert!(
            outcome.says("old.conf:4: to fix") && outcome.says("remove `/cluster-a` from the server URL"),
            "{outcome:#?}"
        );
    }
}

#[tokio::test]
async fn a_web_site_beside_the_api_is_never_advised_to_get_the_front_proxy_key() {
    let nginx = |api: &str, name: &str| {
        let web = site("", "").replace("443 ssl", "8443 ssl").replace("192.0.2.11:6443", name);
        let api = site("", "").replace(":6443", api);
        ("nginx", format!("upstream {name} {{ server 192.0.2.21:443; }}\n{web}\n{api}"))
    };
    let haproxy = |name: &str, check: &str| {
        let web = format!("listen {name}\nbind :8443 ssl crt server.pem\n{check}\nserver w 192.0.2.21:443 ssl check");
        ("haproxy", format!("{TLS_FRONTEND}default_backend api\n{TLS_BACKEND}{web}"))
    };
    for ((tool, old), name, is_imported) in [
        (nginx(":6443", "shop_ui"), "shop_ui", false),
        (nginx(":6443", "shop_api"), "shop_api", true),
        (nginx(":443", "shop_ui"), "shop_ui", true),
        (haproxy("shop_ui", ""), "shop_ui", false),
        (haproxy("shop_ui", "option httpchk GET /readyz"), "shop_ui", true),
    ] {
        let outcome = import(tool, &old).await.success();
        let pool = outcome.stdout.split("\n[").find(|table| table.starts_with(&format!("pools.{name}]")));
        assert_eq!(pool.is_some(), is_imported, "{old}\n{outcome:#?}");
        assert!(!pool.unwrap_or_default().contains("front"), "{old}\n{outcome:#?}");
        assert!(outcome.says(if is_imported { "are taken for apiservers" } else { "ends TLS for apiservers alone" }));
    }
}

/// The directives of nginx's proxy, ssl and upstream modules, for `http` and `stream`, that no other test translates.
#[tokio::test]
async fn each_documented_directive_is_needless_or_has_its_own_reason() {
    let groups = [
        (
            "not needed",
            "proxy_buffer_size 4k; proxy_buffering off; proxy_buffers 8 4k; proxy_busy_buffers_size 8k; proxy_cache off; \
             proxy_cache_bypass 1; proxy_no_cache 1; proxy_half_close on; proxy_headers_hash_max_size 9; \
             proxy_http_version 1.1; proxy_ignore_client_abort on; proxy_intercept_errors off; proxy_max_temp_file_size 0; \
             proxy_next_upstream error; proxy_next_upstream_tries 2; proxy_pass_header Server; proxy_pass_request_body on; \
             proxy_pass_trailers on; proxy_redirect off; proxy_request_buffering off; proxy_requests 0; proxy_responses 1; \
             proxy_send_lowat 0; proxy_socket_keepalive on; proxy_socket_rcvbuf 1m; proxy_ssl_certificate_cache off; \
             proxy_ssl_protocols TLSv1.2; proxy_ssl_session_reuse on; proxy_store off; proxy_temp_path /tmp; \
             ssl_buffer_size 4k; ssl_certificate_cache max=9; ssl_dhparam f; ssl_early_data on; ssl_handshake_timeout 9; \
             ssl_ocsp off; ssl_prefer_server_ciphers on; ssl_session_tickets off; ssl_stapling off; auth_delay 1; \
             keepalive 8; least_conn; least_time header; random two; zone a 1m; resolver_timeout 1; preread_timeout 1",
        ),
        ("address that the system chooses", "proxy_bind 192.0.2.1; proxy_bind_dynamic on"),
        ("stores no response", "proxy_cache a; proxy_cache_valid 1m; proxy_store on; proxy_store_access user:rw"),
        (
            "passes headers unchanged",
            "proxy_cookie_path a b; proxy_hide_header A; proxy_redirect a b; proxy_ignore_headers A",
        ),
        ("errors on as they are", "proxy_intercept_errors on"),
        (
            "does not limit bandwidth",
            "proxy_limit_rate 1k; proxy_upload_rate 1k; proxy_download_rate 1k; limit_rate 1k",
        ),
        ("`limits.connections`", "limit_conn a 1"),
        ("ciphers are fixed", "ssl_ciphers HIGH; ssl_ecdh_curve auto; proxy_ssl_ciphers HIGH"),
        ("does not use OpenSSL", "ssl_conf_command a b; proxy_ssl_conf_command a b"),
        ("a session's keys", "ssl_key_log f; proxy_ssl_key_log f"),
        ("speaks h2 and http/1.1", "ssl_alpn h2; proxy_ssl_alpn h2"),
        ("chain's length", "ssl_verify_depth 2; proxy_ssl_verify_depth 2"),
        ("OCSP answers", "ssl_stapling on; ssl_stapling_verify on; ssl_ocsp_responder a"),
        ("reads no encrypted key", "ssl_password_file f; proxy_ssl_password_file f"),
        ("TLS 1.2 and 1.3", "ssl_protocols TLSv1.1 TLSv1.2; proxy_ssl_protocols TLSv1.3"),
        ("no client was asked", "ssl_client_certificate ca.crt"),
        ("tries another backend", "proxy_next_upstream off"),
        ("a write twice", "proxy_next_upstream error non_idempotent"),
        ("probes by itself", "health_check; health_check_timeout 1"),
        ("list them in the pool's", "state f"),
        ("has no equal", "ntlm; queue 1; ssl_ech_file f; ssl_certificate_compression on; proxy_request_dynamic on"),
        (
            "restricts access",
            "proxy_method GET; proxy_set_body a; proxy_allow_upstream 1; ssl_ocsp on; proxy_ssl_crl f",
        ),
    ];
    let lines: Vec<_> =
        groups.iter().flat_map(|(words, lines)| lines.split("; ").map(move |line| (*words, line))).collect();
    let text: String = lines.iter().map(|(_, line)| format!("{line};\n")).collect();
    let outcome = import_in(&files(), "nginx", site(&text, ""), &["--allow-unrestricted"]).await.success();
    for ((words, line), number) in lines.into_iter().zip(3..) {
        let note = outcome.stderr.lines().find(|note| note.starts_with(&format!("old.conf:{number}: ")));
        let needless = outcome.stderr.lines().next().filter(|list| list.contains(line.split(' ').next().unwrap()));
        assert!(note.or(needless).is_some_and(|said| said.contains(words)), "{line}: {note:?}");
    }
}

#[tokio::test]
async fn a_ports_tls_version_and_names_are_those_that_nginx_used() {
    let old = site("", "") + &site("server_name b.test; ssl_protocols TLSv1.3;", "");
    assert_eq!(settings(import("nginx", old).await)["listeners"]["api"]["min_tls_version"], Value::Null);
    for (preread, routes) in [("on", json!([{"names": ["b.test"], "pool": "api-2"}])), ("off", Value::Null)] {
        let other = STREAM.replace("11:6443;", "12:6443; server_name b.test;");
        let old = format!("stream {{ ssl_preread {preread}; {STREAM} {other} }}");
        assert_eq!(settings(import("nginx", old).await)["listeners"]["api"]["routes"], routes);
    }
}

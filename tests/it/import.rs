//! `apilb import`. Each file in tests/import/ has beside it, as `.out`, the configuration and the notes that it yields.

mod meaning;

use serde_json::{Value, json};

use crate::support::*;

const STREAM: &str = "server { listen 6443; proxy_pass 192.0.2.11:6443; }";
const LISTEN: &str = "listen api\n  bind :6443\n  server a 192.0.2.11:6443\n";
const STATS: &str = "listen stats\nbind :9000\nmode http\n";
const EXPECT_PROXY: &str = "tcp-request connection expect-proxy layer4 if { src 10.1.0.0/16 }\n";
const NGINX_PAGE: &str = "location /counters { stub_status; allow 10.0.0.0/8; deny all; }";

/// An HAProxy rule that turns away everybody outside 10.0.0.0/8.
fn outsiders(phase: &str) -> String {
    format!("tcp-request {phase} reject unless {{ src 10.0.0.0/8 }}\n")
}

fn files() -> Files {
    let files = Files::default();
    files.write_pair("public", &Spec::server(&["api.example.com"]).issue());
    for (name, cert) in [("server.pem", &pki().server), ("front-proxy.pem", &pki().front_proxy)] {
        files.write(name, cert.pem() + &cert.key_pem());
    }
    files
}

async fn import(tool: &str, text: impl AsRef<[u8]>) -> Outcome {
    import_in(&files(), tool, text, &[]).await
}

async fn import_in(files: &Files, tool: &str, text: impl AsRef<[u8]>, flags: &[&str]) -> Outcome {
    files.write("old.conf", text);
    files.apilb(&[&["import", tool, "old.conf"], flags].concat()).await
}

/// The packaged socket is the machine's, not a test's.
fn with_own_socket(config: &str) -> String {
    config.replace("/run/apilb/", "")
}

fn settings(outcome: Outcome) -> Value {
    toml::from_str(&outcome.success().stdout).unwrap()
}

/// A terminating nginx server, with more lines for the server and for its location.
fn site(server: &str, location: &str) -> String {
    format!(
        "server {{\nlisten 443 ssl; ssl_certificate server.crt; ssl_certificate_key server.key;\n{server}\n\
         location / {{\n{location}\nproxy_pass https://192.0.2.11:6443; }} }}"
    )
}

fn samples() -> Vec<(String, std::path::PathBuf)> {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/import")).unwrap();
    let samples =
        folder.map(|entry| entry.unwrap().path()).map(|path| (path.extension().unwrap().display().to_string(), path));
    let samples: Vec<_> = samples.filter(|(tool, _)| tool != "out").collect();
    assert!(samples.len() >= 7);
    samples
}

/// `APILB_BLESS=1 cargo test import` writes the `.out` files anew; read the difference before you commit it.
#[tokio::test]
async fn samples_yield_the_expected_files_and_those_pass_check() {
    let files = files();
    let folder = files.path("").canonicalize().unwrap().display().to_string();
    for (tool, path) in samples() {
        let outcome = import_in(&files, &tool, std::fs::read(&path).unwrap(), &[]).await.success();
        let found = format!("{}\n----\n{}", outcome.stdout, outcome.stderr).replace(&folder, "/FOLDER");
        if std::env::var_os("APILB_BLESS").is_some() {
            std::fs::write(path.with_added_extension("out"), &found).unwrap();
        }
        assert_eq!(found, std::fs::read_to_string(path.with_added_extension("out")).unwrap(), "{path:?}");
        files.write("elsewhere/apilb.toml", outcome.stdout);
        files.apilb(&["check", "--config", "elsewhere/apilb.toml"]).await.success();
    }
}

#[tokio::test]
async fn line_ends_and_encodings_change_nothing() {
    let files = files();
    for (tool, path) in samples() {
        let text = std::fs::read_to_string(&path).unwrap();
        let plain = import_in(&files, &tool, &text, &[]).await.success();
        let windows = format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n"));
        for bytes in [windows.clone().into_bytes(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
            let other = import_in(&files, &tool, bytes, &[]).await;
            assert_eq!((&other.stdout, &other.stderr), (&plain.stdout, &plain.stderr), "{path:?}");
        }
    }
}

#[tokio::test]
async fn an_import_serves_what_nginx_broke() {
    let cluster = Cluster::new(1);
    let old = site("", "").replace("192.0.2.11:6443", &cluster[0].address.to_string());
    let files = files();
    let outcome = import_in(&files, "nginx", old, &[]).await.success();
    assert!(outcome.says("HTTP/1.0") && outcome.says("Upgrade and Connection"), "{outcome:#?}");
    let proxy = Proxy::start(files, &with_own_socket(&outcome.stdout).replace("0.0.0.0:443", "127.0.0.1:0")).await;
    proxy.control(&["reload"]).await.success();
    let mut wire = exec::echoing_exec(&proxy.dial().token("token-tester")).await;
    exec::assert_exec_echoes(&mut wire, "hello").await;
}

#[tokio::test]
async fn a_health_port_keeps_its_path() {
    let cluster = Cluster::new(1);
    let old = format!(
        "frontend alive\n bind 127.0.0.1:8081\n mode http\n monitor-uri /alive\n\
         listen api\n bind 127.0.0.1:8082\n server a {}\n",
        cluster[0].address
    );
    let files = files();
    let config = with_own_socket(&import_in(&files, "haproxy", old, &[]).await.success().stdout);
    let proxy = Proxy::start(files, &config.replace(":8081\"", ":0\"").replace(":8082\"", ":0\"")).await;
    assert_eq!(proxy.admin("/alive").await.0, 200);
    assert_eq!(proxy.dial().token("token-tester").h2().await.get("/api").await.status, 200);
}

#[tokio::test]
async fn no_door_opens_without_the_flag() {
    let map = |entries: &str| {
        format!(
            "map $ssl_preread_server_name $to {{\n{entries} }} server {{ listen 443; ssl_preread on; proxy_pass $to; }}"
        )
    };
    let tls = |bind: &str| format!("listen api\nbind :443 ssl crt server.pem {bind}\nserver a 192.0.2.11:6443 ssl\n");
    let by_name = "frontend f\nbind :443\nuse_backend api if { req.ssl_sni a.test }\n";
    let nginx_front = |from: &str, to: &str| include_str!("../import/front-proxy.nginx").replace(from, to);
    let haproxy_front = |from: &str, to: &str| include_str!("../import/front-proxy.haproxy").replace(from, to);
    let twins = |condition: &str, option: &str| {
        format!(
            "{LISTEN}use_backend twin if {condition}\nacl inside src 10.0.0.0/8\n\
             backend twin\nserver a 192.0.2.11:6443 {option}"
        )
    };
    let below_a = |other: &str| site(other, "").replace("n / {", "n /a/ {").replace("11:6443", "11:6443/");
    let doors = [
        ("nginx", 19, nginx_front("$name;", "ext-$name;")),
        ("nginx", 19, nginx_front("\"~CN=(?<name>[^,]+)\" $name", "CN=alice alice")),
        ("nginx", 19, nginx_front("User $client_name", "User $ssl_client_s_dn")),
        ("nginx", 20, nginx_front(")O=", ")OU=")),
        ("nginx", 13, nginx_front("Group $client_group", "Group \"\"")),
        ("haproxy", 23, haproxy_front("User %", "User partner:%")),
        ("haproxy", 23, haproxy_front("(CN)]", "(CN)] if { src 10.0.0.0/8 }")),
        ("haproxy", 24, haproxy_front("(O)", "(OU)")),
        ("haproxy", 25, haproxy_front("set-header X-Remote-Group %[ssl_c_s_dn(O)]", "del-header X-Remote-Group")),
        ("haproxy", 14, haproxy_front("{ ssl_c_used }", "{ ssl_c_s_dn(CN) alice }")),
        ("nginx", 5, site("", "rewrite ^/(.*)$ /api/v1/namespaces/a/$1 break;")),
        ("nginx", 1, format!("server {{ listen 127.0.0.2:443 ssl; return 403; }}\n{}", site("", ""))),
        ("haproxy", 2, format!("frontend shut\nbind 127.0.0.2:6443\ntcp-request connection reject\n{LISTEN}")),
        ("nginx", 3, site("location ~ /(pods|nodes) { proxy_pass https://192.0.2.9; }", "")),
        ("nginx", 3, site("location ~ /configmaps { return 302 /in; proxy_pass https://192.0.2.11:6443; }", "")),
        ("nginx", 3, site("location ^~ /a { root /srv; }", "")),
        ("nginx", 3, site("location = /openid/v1/jwks { root /srv; }", "")),
        ("nginx", 2, map("~^internal- 192.0.2.9:1; default 192.0.2.11:6443;")),
        ("nginx", 2, map("\"\" 192.0.2.9:1; default 192.0.2.11:6443;")),
        ("haproxy", 4, twins("!{ src 10.0.0.0/8 }", "")),
        ("haproxy", 4, twins("!inside", "")),
        ("haproxy", 4, twins("{ dst_port 6443 }", "disabled")),
        ("haproxy", 4, twins("{ dst_port 6443 }", "weight 0")),
        ("nginx", 2, STREAM.replace("listen", "allow office.test;\ndeny all; listen")),
        ("nginx", 2, format!("stream {{\ndeny ::ffff:192.0.2.9;\n{STREAM} }}")),
        ("nginx", 3, site("deny 192.0.2.9; set_real_ip_from 10.0.0.0/8;", "")),
        ("nginx", 3, site("deny all; satisfy any;", "auth_basic x;")),
        ("nginx", 3, site("deny all; location /version { allow all; proxy_pass https://192.0.2.11:6443; }", "")),
        ("nginx", 3, site("auth_basic \"cluster\";", "")),
        ("nginx", 3, site("ssl_verify_client on; ssl_client_certificate ca.crt;", "")),
        ("nginx", 3, site("ssl_crl revoked.pem;", "")),
        ("nginx", 3, site("if ($remote_addr != 192.0.2.1) { return 403; }", "")),
        ("nginx", 3, site("location /private { return 404; }", "")),
        ("nginx", 3, site("location /api/v1/secrets { root /srv; }", "")),
        ("nginx", 3, site("location /x { deny all; proxy_pass https://192.0.2.11:6443; }", "")),
        ("nginx", 3, site("rewrite ^ https://login.test permanent;", "")),
        ("nginx", 3, site("location /apis { return 302 /login; }", "")),
        ("nginx", 3, site("some_module_auth on;", "")),
        ("nginx", 5, site("", "limit_except GET { deny all; }")),
        ("nginx", 5, site("", "auth_request /check;")),
        ("nginx", 5, site("", "access_by_lua_block { if x then ngx.say(\"}\") end -- }\n }")),
        ("nginx", 5, site("", "proxy_set_header Impersonate-User \"\";")),
        ("nginx", 4, site("", "").replace("location /", "location /version")),
        ("nginx", 6, site("", "").replace(":6443", ":6443/api/v1/namespaces/a/")),
        (
            "nginx",
            1,
            format!(
                "server {{ listen 443 ssl; ssl_reject_handshake on; }}\n{}",
                site("server_name a.test 192.0.2.1;", "")
            ),
        ),
        ("nginx", 2, map("\"\" 192.0.2.11:6443; a.test 192.0.2.11:6443;")),
        ("nginx", 2, map("~^internal- \"\"; default 192.0.2.11:6443;")),
        ("nginx", 7, site("", "") + "\n" + &site("server_name ~^admin; deny all;", "return 403;")),
        ("nginx", 7, site("", "") + "\n" + &site("server_name 192.0.2.1; deny all;", "")),
        ("nginx", 3, below_a("location /a/api { root /srv; }")),
        ("nginx", 4, below_a("location /b/ { proxy_pass https://192.0.2.9:6443/; }")),
        ("haproxy", 4, format!("{LISTEN}tcp-request connection reject unless {{ src office.test }}")),
        ("haproxy", 4, format!("{LISTEN}tcp-request connection reject unless {{ src -f missing.lst }}")),
        ("haproxy", 4, format!("{LISTEN}tcp-request connection reject if {{ src_conn_cur gt 9 }}")),
        ("haproxy", 2, format!("defaults d\ntcp-request content silent-drop if {{ rand(2) 0 }}\n{LISTEN}")),
        ("haproxy", 5, format!("{LISTEN}tcp-request content accept if {{ rand(2) 0 }}\n{}", outsiders("content"))),
        ("haproxy", 5, format!("{LISTEN}tcp-request session set-src fc_pp_unique_id\n{}", outsiders("content"))),
        ("haproxy", 4, format!("{LISTEN}{}{EXPECT_PROXY}", outsiders("connection"))),
        ("haproxy", 4, format!("{LISTEN}http-request deny unless {{ src 10.0.0.0/8 }}")),
        ("haproxy", 4, tls("") + "http-request deny if { path_end /exec } !{ src 10.0.0.0/8 }\nmode http"),
        ("haproxy", 4, twins("{ dst_port 6443 }", &format!("\n{}", outsiders("content")))),
        (
            "haproxy",
            10,
            format!("{LISTEN}{STATS}monitor-uri /\n{}frontend up\nbind :81\nmonitor-uri /up", outsiders("connection")),
        ),
        ("haproxy", 2, LISTEN.replace("bind :6443", "bind :6443 interface eth1")),
        ("haproxy", 2, tls("ca-file ca.crt verify required")),
        ("haproxy", 2, tls("strict-sni")),
        ("haproxy", 2, tls("ca-file ca.crt verify optional crl-file revoked.pem")),
        ("haproxy", 8, haproxy_front("sni str", "crl-file revoked.pem sni str")),
        (
            "haproxy",
            4,
            format!("{LISTEN}http-request deny\nfrontend f\nbind :1\ndefault_backend api")
                .replace("bind :6443", "bind :2 ssl"),
        ),
        ("haproxy", 5, tls("") + "acl bad path_end /exec\nhttp-request deny if bad"),
        ("haproxy", 4, tls("") + "http-request auth"),
        ("haproxy", 4, tls("") + "http-request lua.check"),
        ("haproxy", 1, format!("{by_name}use_backend api if {{ rand(2) 0 }}\nbackend api\nserver a 192.0.2.11:6443")),
        ("haproxy", 4, format!("{LISTEN}use_backend b if {{ src 192.0.2.9 }}\nbackend b\nserver b 192.0.2.2:6443")),
        ("haproxy", 4, format!("{LISTEN}use_backend closed if {{ rand(2) 0 }}\nbackend closed\n")),
    ];
    let files = files();
    for (tool, line, text) in doors {
        let stopped = import_in(&files, tool, &text, &[]).await;
        assert_eq!((stopped.code, stopped.stdout.as_str()), (Some(1), ""), "{text}\n{stopped:#?}");
        assert!(stopped.says(&format!("old.conf:{line}: restricts access")), "{text}\n{stopped:#?}");
        assert!(stopped.says("--allow-unrestricted"));
        let allowed = import_in(&files, tool, &text, &["--allow-unrestricted"]).await.success();
        assert!(allowed.stdout.contains(&format!("#   old.conf:{line}: ")), "{allowed:#?}");
    }
}

#[tokio::test]
async fn a_guard_that_guards_nothing_imported_does_not_stop_it() {
    let other = "server { listen 80; auth_basic x; location / { root /srv; deny all; } }";
    let outcome = import(
        "nginx",
        format!("{}\n{other}", site("allow all; auth_basic off; location /old { return 301 /new; } # deny all;", "")),
    )
    .await;
    assert!(outcome.says("old.conf:7: left out: `server`"), "{outcome:#?}");
    assert_eq!(settings(outcome)["listeners"].as_object().unwrap().len(), 1);
}

#[tokio::test]
async fn a_token_in_a_health_check_is_reported_and_never_shown() {
    let check = r"option httpchk GET /readyz HTTP/1.1\r\nHost:\ k\r\nAuthorization:\ Bearer\ hunter2";
    let outcome =
        import("haproxy", format!("{LISTEN}{check}\nserver b 192.0.2.12:6443 check check-ssl")).await.success();
    assert!(outcome.says("health.token_file") && !outcome.says("hunter2"), "{outcome:#?}");
}

#[tokio::test]
async fn an_unknown_directive_is_reported_with_its_line() {
    let outcome = import("nginx", site("", "frobnicate 1;")).await.success();
    assert!(outcome.says("old.conf:5: left out: `frobnicate 1`"), "{outcome:#?}");
    let outcome =
        import("haproxy", LISTEN.replace(":6443\n  server", ":6443 frob\n  option frob\n  server")).await.success();
    assert!(
        outcome.says("old.conf:2: left out") && outcome.says("old.conf:3: left out: `option frob`"),
        "{outcome:#?}"
    );
}

#[tokio::test]
async fn secrets_and_control_characters_are_never_echoed() {
    let cases = [
        ("nginx", site("odd \"\x1b[2J\";", "proxy_set_header Authorization \"Bearer hunter2\";")),
        ("haproxy", format!("{LISTEN}listen stats\nbind :9000\nstats uri /\nstats auth admin:hunter2\nodd \\x1b")),
        ("haproxy", format!("{LISTEN}http-check send hdr Authorization \"Bearer hunter2\"\noption \\x1b")),
    ];
    for (tool, text) in cases {
        let outcome = import_in(&files(), tool, text, &["--allow-unrestricted"]).await.success();
        assert!(!outcome.says("hunter2") && !outcome.says("\x1b") && outcome.says("\\u{1b}"), "{outcome:#?}");
    }
}

#[tokio::test]
async fn bad_files_get_their_line_and_cause() {
    let too_many = "a;\n".repeat(50_001);
    let cases = [
        ("nginx", "stream {\nserver {\n}", "old.conf:1: this block is never closed"),
        ("nginx", "a;\nb 1\n}", "old.conf:2: `b` lacks its `;`"),
        ("nginx", "\na 'b;\n", "old.conf:2: this ' is never closed"),
        ("nginx", "server {\nlisten 6443\nproxy_pass a:1; }", "old.conf:2: `listen` has no parameter `proxy_pass`"),
        (
            "nginx",
            "upstream a {\n{% for host in hosts %}\n}",
            "old.conf:2: `{% for host in hosts %}` belongs to a template",
        ),
        ("nginx", "a;\nlisten 1.2.3.4:{{ port }};", "old.conf:2: `{{ port }};` belongs to a template"),
        ("nginx", "server { listen 1;\nproxy_pass ${HOST}:1; }", "old.conf:2: `${HOST}` belongs to a template"),
        ("nginx", "server { listen 1;\nproxy_pass <NODE_1>:1; }", "old.conf:2: `<NODE_1>` belongs to a template"),
        ("nginx", "server { listen 1; proxy_pass a:1;\nproxy_timeout 1x; }", "old.conf:2: `1x` is not a time"),
        ("nginx", "server {\nlisten\u{a0}1; }", "old.conf:2: the character U+00A0"),
        ("nginx", "\ninclude missing.conf;", "old.conf:2: cannot read missing.conf"),
        ("nginx", "\ninclude ./old.conf;", "old.conf:2: ./old.conf includes itself"),
        ("nginx", &too_many, "old.conf:50001: there are more than 50000 directives"),
        ("nginx", "events {}", "balances no port"),
        ("haproxy", "listen a\nbind *:${PORT}", "old.conf:2: `${PORT}` belongs to a template"),
        ("haproxy", "listen a\nbind \":${APILB_UNSET}\"", "old.conf:2: the variable APILB_UNSET is not set"),
        ("haproxy", "listen a\nbind :99999", "old.conf:2: `bind` has `99999` where a port belongs"),
        ("haproxy", "frontend a\nbind :1\ndefault_backend b", "old.conf:3: no backend is called `b`"),
        ("haproxy", "global\n.if feature(OPENSSL)\n.endif", "old.conf:2: only HAProxy itself can decide"),
        ("haproxy", STREAM, "old.conf:1: `server` comes before any section"),
    ];
    let files = files();
    for (tool, text, error) in cases {
        let outcome = import_in(&files, tool, text, &[]).await;
        assert!(outcome.code == Some(2) && outcome.stdout.is_empty() && outcome.says(error), "{error}\n{outcome:#?}");
    }
}

#[tokio::test]
async fn includes_are_relative_sorted_and_named_in_notes() {
    let files = files();
    files.write("etc [1]/nginx.conf", "stream { upstream api { include members/*.conf; }\ninclude sites/api; }");
    files.write("etc [1]/members/b.conf", "server 192.0.2.12:6443;");
    files.write("etc [1]/members/a.conf", "server 192.0.2.11:6443;");
    files.write("etc [1]/members/.a.conf", "server 192.0.2.99:6443;");
    files.write("etc [1]/sites/api", "server { listen 6443; include common; }");
    files.write("etc [1]/common", "proxy_pass api;\nproxy_timeout 90;");
    let outcome = files.apilb(&["import", "nginx", "etc [1]/nginx.conf"]).await;
    assert!(outcome.says("etc [1]/common:2: gets better") && outcome.says("1m 30s"), "{outcome:#?}");
    assert_eq!(settings(outcome)["pools"]["api"]["backends"], json!(["192.0.2.11:6443", "192.0.2.12:6443"]));
}

#[tokio::test]
async fn includes_that_go_too_deep_or_multiply_are_refused() {
    let files = files();
    for (copies, levels, error) in [(1, 40, "nest more than 16 deep"), (10, 10, "more than 4096 files")] {
        for level in 0..levels {
            files.write(&level.to_string(), format!("include {};", level + 1).repeat(copies));
        }
        files.write(&levels.to_string(), "");
        let outcome = files.apilb(&["import", "nginx", "0"]).await;
        assert!(outcome.code == Some(2) && outcome.says(error), "{outcome:#?}");
    }
}

#[tokio::test]
async fn addresses_stay_as_they_were_bound() {
    let nginx = |listen: &str| ("nginx", STREAM.replace("listen 6443", &format!("listen {listen}")));
    let haproxy = |bind: &str| ("haproxy", LISTEN.replace("bind :6443", &format!("bind {bind}")));
    for ((tool, text), bound) in [
        (nginx("[::]:1"), json!("[::]:1")),
        (nginx("[::]:1 ipv6only=off"), json!(["0.0.0.0:1", "[::]:1"])),
        (nginx("localhost:1-2"), json!(["127.0.0.1:1", "127.0.0.1:2"])),
        (nginx("127.0.0.1:1; listen 1"), json!("0.0.0.0:1")),
        (haproxy(":::1;"), json!(["0.0.0.0:1", "[::]:1"])),
        (haproxy("[::]:1 v6only"), json!("[::]:1")),
        (haproxy("::1:1,ipv4@127.0.0.2:2"), json!(["[::1]:1", "127.0.0.2:2"])),
    ] {
        assert_eq!(settings(import(tool, &text).await)["listeners"]["api"]["address"], bound, "{text}");
    }
}

#[tokio::test]
async fn the_first_haproxy_rule_wins_over_a_more_exact_one() {
    let rules = "use_backend b if { req.ssl_sni -m end .x.test }\nuse_backend c if { req.ssl_sni a.x.test c.test }";
    let backends = "backend b\nserver b 192.0.2.2:6443\nbackend c\nserver c 192.0.2.3:6443";
    let routes =
        &settings(import("haproxy", format!("{LISTEN}{rules}\n{backends}")).await)["listeners"]["api"]["routes"];
    assert_eq!(*routes, json!([{"names": ["*.x.test"], "pool": "b"}, {"names": ["c.test"], "pool": "c"}]));
}

#[tokio::test]
async fn a_certificate_list_gives_each_certificate_its_names() {
    let files = files();
    files.write("list", "# the default\nserver.pem\npublic.crt [alpn h2] api.example.com\n");
    let old = "listen api\nbind :443 ssl crt-list list\nserver a 192.0.2.11:6443 ssl verify none";
    let found = settings(import_in(&files, "haproxy", old, &[]).await);
    let certificates = &found["listeners"]["api"]["certificates"];
    assert_eq!(certificates[0]["key"], certificates[0]["cert"]);
    assert!(certificates[1]["key"].as_str().unwrap().ends_with("/public.key"));
    assert_eq!(certificates[1]["names"], json!(["api.example.com"]));
}

/// A pool on `port` with `lines`, whose two servers have `options`. The name decides its kind where the port does not.
fn checked(port: u16, lines: &str, options: &str) -> String {
    let name = if port == 6443 { "api" } else { "ingress" };
    format!(
        "listen {name}\nbind :443\nserver a 192.0.2.11:{port} check {options}\n\
         server b 192.0.2.12:{port} check {options}\n{lines}\n"
    )
}

#[tokio::test]
async fn a_check_becomes_the_nearest_probe_and_each_difference_is_noted() {
    let web = |lines: &str, options: &str| checked(8080, &format!("option httpchk GET /up\n{lines}"), options);
    let api = |lines: &str, options: &str| checked(6443, &format!("option httpchk GET /healthz\n{lines}"), options);
    let http = || json!({"scheme": "http", "path": "/up"});
    let usual = || Value::Null;
    let (no_wait, content) = ("cannot wait for this answer", "content decided who gets traffic");
    let cases = [
        (checked(6443, "", "port 6443"), usual(), None),
        (checked(6443, "", "port 6443").replace("12:6443 check port 6443", "12:1 check port 1"), usual(), None),
        (checked(6443, "", "port 9000"), json!({"scheme": "tcp", "port": 9000}), None),
        (checked(6443, "", "inter 250"), json!({"interval": "250ms"}), None),
        (checked(6443, "", "inter 20s"), usual(), Some((3, "gets better", "probes each second"))),
        (api("http-check expect string ok", "check-ssl"), usual(), Some((5, "gets better", "/readyz"))),
        (
            api("", "port 9443 check-ssl verify none"),
            json!({"scheme": "https", "path": "/healthz", "port": 9443}),
            Some((5, "changed", "401 and 403 pass")),
        ),
        (web("http-check expect status 200-204,302", ""), http(), Some((5, "changed", "2xx, 3xx"))),
        (web("http-check expect rstatus (2|3)[0-9][0-9]", ""), http(), Some((5, "changed", "2xx, 3xx"))),
        (web("http-check expect rstatus ^2", ""), http(), Some((5, "changed", "2xx, 3xx"))),
        (web("http-check expect rstatus ^(2|4)", ""), usual(), Some((6, "left out", no_wait))),
        (web("http-check expect rstatus ^2..|404", ""), usual(), Some((6, "left out", no_wait))),
        (web("http-check expect status 200-499", ""), usual(), Some((6, "left out", no_wait))),
        (web("http-check expect ! rstatus ^5", ""), usual(), Some((6, "left out", no_wait))),
        (web("http-check expect string leader", ""), http(), Some((6, "left out", content))),
        (web("http-check expect ! string standby", ""), http(), Some((6, "left out", content))),
        (web("http-check send uri /a\nhttp-check send uri /b", ""), usual(), Some((7, "left out", "several steps"))),
        (web(r"option httpchk GET /up HTTP/1.1\r\nHost:\ a", ""), http(), Some((6, "left out", "no headers"))),
        (web("", "send-proxy check-send-proxy"), http(), Some((5, "changed", "asks with GET"))),
        (web("", "send-proxy port 81 check-send-proxy"), json!({"port": 81}), Some((3, "left out", "PROXY header"))),
        (web("", "addr 192.0.2.9 port 81"), usual(), Some((3, "left out", "`addr`"))),
        (web("server c 192.0.2.13:8080", ""), http(), Some((6, "changed", "without `check`"))),
        (checked(8080, "", "check-ssl ca-file ca.crt crt server.pem"), usual(), Some((3, "changed", "only connects"))),
        (checked(8080, "option ssl-hello-chk", ""), usual(), Some((5, "changed", "only connects"))),
        (checked(8080, "", "backup"), usual(), Some((4, "changed", "first healthy backup"))),
        (checked(8080, "option allbackups", "backup"), usual(), None),
        (checked(8080, "", "rise 3 fall 3"), usual(), None),
        (checked(8080, "", "rise 9999999"), usual(), Some((3, "left out", "`rise`"))),
        (checked(8080, "", "no-check track other/a"), usual(), Some((3, "left out", "`track`"))),
        (checked(8080, "", "observe layer4"), usual(), Some((3, "left out", "`observe`"))),
        (checked(8080, "", "maxconn 1"), usual(), Some((3, "left out", "`maxconn`"))),
        (checked(8080, "", "on-marked-down shutdown-sessions"), usual(), Some((3, "changed", "open connections"))),
        (checked(8080, "load-server-state-from-file global", ""), usual(), Some((5, "left out", "at run time"))),
    ];
    let files = files();
    for (text, health, note) in cases {
        let outcome = import_in(&files, "haproxy", &text, &[]).await;
        let mut notes = outcome.stderr.lines().filter(|line| line.starts_with("old.conf:"));
        let as_expected = match note {
            Some((line, kind, words)) => {
                notes.any(|note| note.starts_with(&format!("old.conf:{line}: {kind}")) && note.contains(words))
            }
            None => notes.all(|note| note.contains("its first server's")),
        };
        assert!(as_expected && !outcome.says("would say of the result"), "{text}\n{outcome:#?}");
        let found = settings(outcome);
        let pool = found["pools"].as_object().unwrap().values().next().unwrap();
        assert_eq!((&pool["health"], &pool["ca"]), (&health, &Value::Null), "{text}");
    }
}

#[tokio::test]
async fn only_a_connect_timeout_that_speeds_up_failover_is_copied() {
    for (after, copied) in [("40s", Value::Null), ("1s", json!("1s"))] {
        let nginx = STREAM.replace("listen", &format!("proxy_connect_timeout {after}; listen"));
        for (tool, text) in [("nginx", nginx), ("haproxy", format!("{LISTEN}timeout connect {after}"))] {
            let outcome = import(tool, &text).await;
            assert_eq!(outcome.says("waited 40s for a dead backend"), copied.is_null(), "{outcome:#?}");
            assert_eq!(settings(outcome)["timeouts"]["connect"], copied, "{text}");
        }
    }
}

#[tokio::test]
async fn a_name_is_routed_only_where_the_old_proxy_routed_it() {
    let rule =
        |test: &str| ("haproxy", format!("{LISTEN}use_backend b if {{ {test} }}\nbackend b\nserver b 192.0.2.2:6443"));
    let map = |variable: &str, entries: &str| {
        let text = format!(
            "upstream api {{ server 192.0.2.11:6443; }} upstream b {{ server 192.0.2.2:6443; }}
             map {variable} $to {{ hostnames; default api; {entries} }}
             server {{ listen 443; ssl_preread on; proxy_pass $to; }}"
        );
        ("nginx", text)
    };
    let wildcard = || json!([{"names": ["*.x.test"], "pool": "b"}]);
    for ((tool, text), routes) in [
        (rule(r"req.ssl_sni -m reg ^[^\.]+\.x\.test$"), wildcard()),
        (rule(r"req.ssl_sni -m reg ^([^.]+)\.x\.test$"), wildcard()),
        (rule("ssl_fc_sni a.test"), Value::Null),
        (map("$ssl_server_name", "a.test b;"), Value::Null),
        (map("$ssl_preread_server_name", r"~^a\.x\.test$ api; *.x.test b;"), wildcard()),
        (map("$ssl_preread_server_name", r"~^a\.test$ b; a.test api;"), Value::Null),
    ] {
        assert_eq!(settings(import(tool, &text).await)["listeners"]["api"]["routes"], routes, "{text}");
    }
}

#[tokio::test]
async fn rules_on_addresses_are_carried_over() {
    let stream = |listen: &str, lines: &str| STREAM.replace("6443; proxy", &format!("6443 {listen}; {lines} proxy"));
    let inside = "allow 10.0.0.0/8; deny all;";
    let accept_proxy = LISTEN.replace("bind :6443", "bind :6443 accept-proxy");
    let (ten, all) = (["10.0.0.0/8"], ["0.0.0.0/0", "::/0"]);
    let api = "backend api\nserver a 192.0.2.11:6443\n";
    let named = |name: &str, lines: &str| site(&format!("server_name {name}; {lines}"), "");
    let cases = [
        ("nginx", stream("", &format!("deny 10.9.0.0/16; {inside}")), json!({"allow": ten, "deny": ["10.9.0.0/16"]})),
        ("nginx", stream("", "allow 10.0.0.0/9; deny 10.0.0.0/8;"), json!({"deny": ["10.128.0.0/9"]})),
        ("nginx", format!("stream {{ {inside} {STREAM} }}"), json!({"allow": ten})),
        ("nginx", format!("stream {{ deny all; {} }}", stream("", "deny ::1;")), json!({"deny": ["::1/128"]})),
        ("nginx", site("deny all;", inside), json!({"allow": ten})),
        (
            "nginx",
            site("", &format!("{inside} location /api {{ proxy_pass https://192.0.2.11:6443; }}")),
            json!({"allow": ten}),
        ),
        (
            "nginx",
            named("a.test", inside) + &named("b.test", ""),
            json!({"allow": ten, "routes": [{"names": ["b.test"], "pool": "api", "allow": all}]}),
        ),
        (
            "nginx",
            stream("proxy_protocol", inside),
            json!({"proxy_protocol_from": ten, "require_proxy_protocol": true}),
        ),
        (
            "nginx",
            stream("proxy_protocol", &format!("set_real_ip_from 192.0.2.1; {inside}")),
            json!({"allow": ten, "proxy_protocol_from": ["192.0.2.1/32"], "require_proxy_protocol": true}),
        ),
        ("haproxy", accept_proxy.clone(), json!({"proxy_protocol_from": all, "require_proxy_protocol": true})),
        (
            "haproxy",
            format!("{LISTEN}tcp-request connection expect-proxy layer4"),
            json!({"proxy_protocol_from": all, "require_proxy_protocol": true}),
        ),
        (
            "haproxy",
            accept_proxy.clone() + &outsiders("connection"),
            json!({"proxy_protocol_from": ten, "require_proxy_protocol": true}),
        ),
        (
            "haproxy",
            format!("{LISTEN}{EXPECT_PROXY}{}", outsiders("session")),
            json!({"allow": ten, "proxy_protocol_from": ["10.1.0.0/16"]}),
        ),
        (
            "haproxy",
            format!("{LISTEN}acl ok src -f ok.lst\nacl ok src 10.0.0.0/255.0.0.0\ntcp-request content reject if ! ok"),
            json!({"allow": ["10.0.0.0/8", "192.0.2.7/32"]}),
        ),
        (
            "haproxy",
            format!("{LISTEN}tcp-request connection reject if LOCALHOST"),
            json!({"deny": ["127.0.0.0/8", "::1/128"]}),
        ),
        ("haproxy", format!("{LISTEN}tcp-request connection reject if {{ src ::/0 }}"), json!({"deny": all})),
        (
            "haproxy",
            format!("{LISTEN}tcp-request content accept if {{ req.ssl_hello_type 1 }}\n{}", outsiders("content")),
            json!({}),
        ),
        (
            "haproxy",
            "listen api\nmode http\nbind :1 ssl crt server.pem\nserver a 192.0.2.11:6443 ssl\n\
             http-request deny deny_status 404 unless { src 10.0.0.0/8 }"
                .to_owned(),
            json!({"allow": ten}),
        ),
        (
            "haproxy",
            format!("frontend f\nbind :1\nuse_backend api if {{ src 10.0.0.0/8 }}\n{api}"),
            json!({"allow": ten}),
        ),
        (
            "haproxy",
            format!("{LISTEN}use_backend closed if {{ src 10.0.0.0/8 }}\nbackend closed"),
            json!({"deny": ten}),
        ),
        (
            "haproxy",
            format!(
                "{LISTEN}use_backend b if {{ req.ssl_sni b.test }}\nbackend b\nserver b 192.0.2.22:6443\n{}",
                outsiders("content")
            ),
            json!({"routes": [{"names": ["b.test"], "pool": "b", "allow": ten}]}),
        ),
    ];
    let files = files();
    files.write("ok.lst", "# the office\n192.0.2.7\n");
    for (tool, text, expected) in cases {
        let outcome = import_in(&files, tool, &text, &[]).await;
        assert!(outcome.code == Some(0) && !outcome.says("would say of the result"), "{text}\n{outcome:#?}");
        let mut listener = settings(outcome)["listeners"]["api"].take();
        let others = ["address", "mode", "pool", "certificates"];
        listener.as_object_mut().unwrap().retain(|key, _| !others.contains(&key.as_str()));
        assert_eq!(listener, expected, "{text}");
    }
}

#[tokio::test]
async fn a_statistics_page_keeps_its_rules_and_with_a_password_stays_on_loopback() {
    let page = format!("{LISTEN}{STATS}stats uri /\n");
    let local = || json!({"address": "127.0.0.1:9000"});
    let inside = || json!({"address": "0.0.0.0:9000", "allow": ["10.0.0.0/8"]});
    let nginx = |location: &str| format!("{STREAM} server {{ listen 9000; {location} }}");
    for (tool, text, admin) in [
        ("haproxy", format!("{page}stats auth a:b"), local()),
        ("haproxy", format!("{page}http-request auth unless {{ http_auth(staff) }}"), local()),
        ("haproxy", format!("{page}stats auth a:b").replace(":9000", "192.0.2.1:9000"), Value::Null),
        ("haproxy", format!("defaults\nstats auth a:b\n{LISTEN}"), Value::Null),
        ("haproxy", format!("{page}http-request deny unless {{ src 10.0.0.0/8 }}"), inside()),
        ("nginx", nginx("location / { stub_status; auth_basic x; auth_basic_user_file y; }"), local()),
        ("nginx", nginx(NGINX_PAGE), inside()),
    ] {
        assert_eq!(settings(import(tool, &text).await)["admin"], admin, "{text}");
    }
}

#[tokio::test]
async fn a_revocation_list_goes_to_the_pool_that_carries_certificates() {
    let nginx = include_str!("../import/front-proxy.nginx").replace("ssl_protocols", "ssl_crl ca.crl; ssl_protocols");
    let haproxy = include_str!("../import/front-proxy.haproxy").replace("optional", "optional crl-file ca.crl");
    let files = files();
    for (tool, text) in [("nginx", nginx), ("haproxy", haproxy)] {
        let found = settings(import_in(&files, tool, text, &[]).await);
        let lists: Vec<_> = found["pools"].as_object().unwrap().values().map(|pool| &pool["crl"]).collect();
        assert_eq!(lists, [&json!(files.path("").canonicalize().unwrap().join("ca.crl"))], "{tool}");
    }
}

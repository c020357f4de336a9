//! The disposition on each nginx directive that the translation did not take.

use super::syntax::time;
use crate::import::directive::Directive;
use crate::import::notes::{Disposition, NoteKind, Notes, listed, texts};
use crate::import::source::ImportError;

/// Directives whose job apilb does by itself, or has no need of.
const NOT_NEEDED: &str = "
    accept_mutex* access_log aio* auth_delay autoindex charset chunked_transfer_encoding client_body_* client_header_*
    client_max_body_size daemon default_type env error_log events fastcgi_temp_path gzip* http2* ignore_invalid_headers
    keepalive* large_client_header_buffers least_conn least_time lingering_* load_module lock_file log_format
    log_not_found map map_hash_* master_process merge_slashes open_file_cache* open_log_file_cache pcre_jit pid preread_*
    proxy_buffer* proxy_busy_buffers_size proxy_cache_bypass proxy_half_close proxy_headers_hash_* proxy_http_version
    proxy_ignore_client_abort proxy_max_temp_file_size proxy_next_upstream* proxy_no_cache proxy_pass_header
    proxy_pass_request_* proxy_protocol_timeout proxy_request_buffering proxy_requests proxy_responses proxy_send_lowat
    proxy_socket_* proxy_ssl_certificate_cache proxy_ssl_session_reuse proxy_temp_* random real_ip_recursive
    reset_timedout_connection resolver_timeout satisfy scgi_temp_path send_timeout sendfile* server_name
    server_names_hash_* server_tokens ssl_buffer_size ssl_certificate_cache ssl_dhparam ssl_early_data
    ssl_handshake_timeout ssl_prefer_server_ciphers ssl_preread ssl_protocols ssl_session_* tcp_* thread_pool
    timer_resolution types types_hash_* underscores_in_headers user uwsgi_temp_path variables_hash_* worker_*
    working_directory zone";

/// Directives whose job apilb does not do, and what happens in its place. One that is `off` is not needed.
const LEFT_OUT: [(&str, &str); 19] = [
    ("proxy_bind*", "apilb connects from the address that the system chooses, which backends and firewalls now see"),
    ("proxy_cache* proxy_store*", "apilb stores no response: every request reaches a backend"),
    (
        "add_header proxy_hide_header proxy_cookie_* proxy_redirect proxy_force_ranges proxy_ignore_headers",
        "apilb passes headers unchanged",
    ),
    ("proxy_intercept_errors error_page", "apilb passes a backend's errors on as they are"),
    ("limit_rate* proxy_limit_rate proxy_upload_rate proxy_download_rate", "apilb does not limit bandwidth"),
    ("limit_conn*", "apilb has one limit for all clients, `limits.connections`, which it shares out by address"),
    ("limit_req*", texts::RATE),
    (
        "ssl_ciphers ssl_ecdh_curve proxy_ssl_ciphers",
        "apilb's ciphers are fixed: AES-GCM and ChaCha20-Poly1305, with ECDHE",
    ),
    ("ssl_conf_command proxy_ssl_conf_command", "apilb does not use OpenSSL"),
    ("ssl_key_log proxy_ssl_key_log", "apilb never writes out a session's keys"),
    ("ssl_alpn proxy_ssl_alpn", "where apilb ends TLS, it speaks h2 and http/1.1"),
    ("ssl_verify_depth proxy_ssl_verify_depth", "apilb judges a chain's length as Kubernetes does, by its CAs alone"),
    ("ssl_stapling* ssl_ocsp_*", "apilb neither asks for OCSP answers nor staples them"),
    ("ssl_trusted_certificate", "apilb verifies clients' certificates against `client_ca` alone, and staples nothing"),
    ("ssl_certificate ssl_certificate_key", "apilb serves one certificate for a name"),
    ("health_check* match check", "apilb probes by itself; see the pool's `health`"),
    ("state", "the servers in this file are not imported; list them in the pool's `backends`"),
    ("proxy_session_drop", "a removed backend keeps its connections for `timeouts.removed_backend`"),
    ("upstream", "no imported server uses it"),
];

/// Directives that can turn a request away, and what to say of each.
const GUARDS: [(&str, &str); 6] = [
    ("allow deny", texts::BY_ADDRESS),
    ("auth_* oidc*", "apilb leaves authentication to the apiserver, so clients would no longer be asked for this"),
    ("ssl_crl ssl_ocsp proxy_ssl_crl", texts::REVOCATION),
    ("proxy_method proxy_set_body", "it replaced part of each request; apilb passes requests unchanged"),
    ("proxy_allow_upstream", "it limited which backends were used; apilb uses every address of the pool's"),
    (
        "limit_except internal secure_link* valid_referers modsecurity* access_by_lua* rewrite_by_lua* preread_by_lua*
         server_rewrite_by_lua* ssl_client_hello_by_lua* ssl_certificate_by_lua* js_access js_preread",
        texts::RULE,
    ),
];

const REDIRECTS: &str = "apilb redirects nothing";

/// Gives a disposition on all that is left below `block`.
pub(crate) fn sweep(block: &Directive, notes: &mut Notes) -> Result<(), ImportError> {
    for directive in block.children() {
        if !directive.is_handled() {
            let disposition = disposition(directive, block)?;
            notes.record(directive, disposition);
            // The lines of any other block are data, or are left out with it.
            if !matches!(&*directive.name, "if" | "location") {
                continue;
            }
        }
        sweep(directive, notes)?;
    }
    Ok(())
}

pub(crate) fn restricts(directive: &Directive) -> bool {
    matches!(disposition(directive, directive), Ok(Disposition::Note(NoteKind::Restriction, _)))
}

fn disposition(directive: &Directive, parent: &Directive) -> Result<Disposition, ImportError> {
    let name = directive.name.as_str();
    let not_needed = Disposition::NotNeeded(name.to_owned());
    let guard = GUARDS.iter().find(|(names, _)| listed(names, name) && !listed(NOT_NEEDED, name));
    let left_out = LEFT_OUT.iter().find(|(names, _)| listed(names, name));
    let value = directive.arg(0).to_ascii_lowercase();
    Ok(match (name, value.as_str()) {
        // Each imported server has dealt with those that it inherits.
        ("allow" | "deny", _) if matches!(&*parent.name, "http" | "stream") => not_needed,
        ("allow", "all") | ("ssl_verify_client", "off" | "optional" | "optional_no_ca") => not_needed,
        ("ssl_verify_client", _) => Disposition::restriction(texts::CERTIFICATE_REQUIRED),
        (_, "off")
            if guard.or(left_out).is_some() || listed("ssl_reject_handshake ssl_certificate_compression", name) =>
        {
            not_needed
        }
        ("ssl_reject_handshake", _) => Disposition::left_out("it applies to no server that is imported"),
        ("proxy_redirect", "default") | ("proxy_pass_trailers", "on") => not_needed,
        _ if let Some((_, why)) = guard => Disposition::restriction(why),
        ("proxy_pass_request_headers" | "proxy_pass_request_body", "off") => Disposition::restriction(texts::RULE),
        // A location that hides part of the API has its own note.
        ("return", code) if parent.name == "location" && code.starts_with('3') => Disposition::left_out(REDIRECTS),
        ("rewrite", pattern) if parent.name != "if" && redirects(directive) => {
            if pattern.contains("api") || is_catch_all(pattern) {
                Disposition::restriction(texts::RULE)
            } else {
                Disposition::left_out(REDIRECTS)
            }
        }
        ("return", code) if parent.name == "if" || !code.starts_with('2') => Disposition::restriction(texts::RULE),
        ("rewrite" | "proxy_pass" | "set", _) if parent.name == "if" => Disposition::restriction(texts::RULE),
        ("rewrite", _) => Disposition::restriction(texts::REWRITE),
        ("proxy_timeout" | "proxy_read_timeout" | "proxy_send_timeout", _) => {
            Disposition::idle_timeout(time(directive)?)
        }
        ("proxy_set_header", header) => {
            if directive.arg(1).eq_ignore_ascii_case(&format!("$http_{}", header.replace('-', "_"))) {
                not_needed
            } else {
                Disposition::request_header(name, header, directive.arg(1).is_empty())
            }
        }
        ("add_header", "x-stream-protocol-version" | "upgrade" | "connection" | "content-type") => not_needed,
        ("proxy_next_upstream", "off") => {
            Disposition::Note(NoteKind::Changed, "apilb tries another backend where that cannot repeat a write".into())
        }
        ("proxy_next_upstream", _) if directive.args.iter().any(|case| case == "non_idempotent") => {
            Disposition::Note(NoteKind::Improved, "this could carry out a write twice; apilb never does".into())
        }
        ("proxy_next_upstream", _) if directive.args.iter().any(|case| case.starts_with("http_")) => {
            Disposition::left_out("these answers sent a request on to another backend; apilb passes them to the client")
        }
        ("resolver", _) => Disposition::Note(NoteKind::Changed, texts::RESOLVER.to_owned()),
        ("proxy_ssl_protocols", _) if directive.args.iter().any(|version| version == "TLSv1.2") => not_needed,
        ("proxy_ssl_protocols", _) => Disposition::left_out("apilb offers its backends TLS 1.2 and 1.3"),
        ("ssl_password_file" | "proxy_ssl_password_file", _) => {
            let text = "apilb reads no encrypted key; decrypt it with `openssl pkey -in KEY -out NEW`";
            Disposition::Note(NoteKind::NeedsFix, text.into())
        }
        _ if listed(NOT_NEEDED, name) => not_needed,
        _ if let Some((_, why)) = left_out => Disposition::left_out(why),
        _ if name.contains("_by_lua") => Disposition::left_out("apilb runs no scripts"),
        // Where one of these applied to an imported server, it was translated with that server.
        _ if listed(
            "proxy_ssl* proxy_connect_timeout proxy_protocol ssl_client_certificate set_real_ip_from real_ip_header",
            name,
        ) =>
        {
            Disposition::left_out("it applies to no pool, or another line overrides it")
        }
        _ => Disposition::unknown(name),
    })
}

fn redirects(rewrite: &Directive) -> bool {
    matches!(rewrite.arg(2), "redirect" | "permanent") || rewrite.arg(1).contains("://")
}

fn is_catch_all(pattern: &str) -> bool {
    !pattern.contains(|c: char| c.is_ascii_alphanumeric()) && pattern != "^/$"
}

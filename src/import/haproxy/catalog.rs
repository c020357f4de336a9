//! The disposition on each HAProxy line that the translation did not take.

use super::time;
use crate::import::directive::Directive;
use crate::import::notes::{Disposition, NoteKind, Notes, listed, texts};
use crate::import::source::ImportError;

/// Keywords whose job apilb does by itself, or has no need of. An `acl` does nothing until a rule uses it.
const NOT_NEEDED: &str = "
    acl backlog balance ca-base capture chroot cpu-map crt-base daemon default-server description enabled
    errorfile errorfiles fullconn gid group hard-stop-after hash-type http-reuse id log-format log-send-hostname log-tag
    master-worker max-spread-checks maxconn maxpipes mode nbproc node pidfile presetenv quiet retries retry-on
    server-state-* setenv spread-checks ssl-default-* ssl-dh-param-file ssl-load-extra-* ssl-server-verify tune.* uid
    ulimit-n unsetenv user strict-limits";

const NOT_NEEDED_OPTIONS: &str = "
    abortonclose allbackups clitcpka contstats dontlog-normal dontlognull forceclose forwardfor http-keep-alive
    http-no-delay http-pretend-keepalive http-server-close httpchk httpclose httplog httpslog log-health-checks
    log-separate-errors logasap redispatch socket-stats splice-* srvtcpka ssl-hello-chk tcp-check tcp-smart-* tcpka tcplog";

/// Actions of `http-request` and its like that let every request through. Any other may stop one.
const HARMLESS_ACTIONS: &str = "
    set-header add-header del-header replace-header replace-value set-log-level set-nice set-tos set-mark set-priority-*
    set-src* set-timeout track-sc* sc-* cache-* early-hint expect-proxy wait-for-* normalize-uri set-status";

/// Gives a disposition on all that is left.
pub(crate) fn sweep(sections: &[Directive], notes: &mut Notes) -> Result<(), ImportError> {
    for section in sections {
        match section.name.as_str() {
            _ if section.is_handled() => {
                for line in section.children().iter().filter(|line| !line.is_handled()) {
                    notes.record(line, disposition(line)?);
                }
            }
            "backend" | "listen" => notes.leave_out(section, "no imported port leads to it"),
            "frontend" => notes.leave_out(section, "it listens on no TCP port"),
            "resolvers" => notes.add(NoteKind::Changed, section, texts::RESOLVER),
            _ => notes.leave_out(section, "apilb has no equal"),
        }
    }
    Ok(())
}

fn disposition(line: &Directive) -> Result<Disposition, ImportError> {
    let words = line.words();
    let not_needed = |count: usize| Disposition::NotNeeded(words[..count].join(" "));
    Ok(match words[..] {
        ["timeout", "client" | "server" | "tunnel", after] | ["clitimeout" | "srvtimeout", after] => {
            Disposition::idle_timeout(time(line, after)?)
        }
        ["timeout", _, after] => time(line, after).map(|_| not_needed(2))?,
        ["timeout", ..] => return Err(line.error("`timeout` takes a name and a time")),
        ["option", name, ..] if listed(NOT_NEEDED_OPTIONS, name) => not_needed(2),
        ["no", "option" | "log", ..] => not_needed(words.len()),
        ["load-server-state-from-file", "none"] | ["default-path", "config" | "current"] => not_needed(1),
        ["load-server-state-from-file", ..] => {
            Disposition::left_out("a server that was disabled or weighted at run time is imported as this file has it")
        }
        ["default-path", ..] => Disposition::left_out("relative paths are taken to start at the file's folder"),
        ["log", "global"] => not_needed(2),
        ["log", ..] => {
            Disposition::left_out("apilb logs to standard error; `[log] access` adds a line for each request")
        }
        ["stats", "socket", ..] => {
            Disposition::left_out("set `control_socket` for `apilb status`, `reload` and `drain`")
        }
        ["stats", "timeout" | "maxconn", ..] | ["tcp-request", "inspect-delay", _] => not_needed(2),
        ["stats", ..] => Disposition::left_out(texts::STATISTICS),
        ["monitor", "fail", ..] => Disposition::left_out("ask apilb's /readyz, which fails when no backend is usable"),
        ["monitor-uri", ..] => {
            Disposition::left_out("apilb answers a path itself only where it ends TLS; see [health_port]")
        }
        ["http-check", "send", ..] if words.contains(&"hdr") || words.contains(&"body") => {
            Disposition::left_out(texts::PROBE_HEADERS)
        }
        ["http-check", "send" | "expect" | "connect", ..] => not_needed(2),
        ["http-check" | "tcp-check" | "external-check", ..] => {
            Disposition::left_out("apilb probes by itself; see `health`")
        }
        ["tcp-request" | "tcp-response", _, ref action @ ..] => rule(&words[..2].join(" "), action),
        ["http-request" | "http-response" | "http-after-response", ref action @ ..] => rule(words[0], action),
        ["use_backend" | "use-server", ..] => {
            Disposition::restriction("apilb cannot follow this rule, so what it sorted out all goes to one pool")
        }
        ["filter", "compression" | "trace" | "cache", ..] | ["compression", ..] => {
            Disposition::left_out("apilb passes bodies unchanged")
        }
        [name, ..] if listed("block redirect filter reqdeny reqideny reqtarpit reqitarpit rspdeny rspideny", name) => {
            Disposition::restriction(texts::RULE)
        }
        ["stick" | "stick-table" | "cookie", ..] => Disposition::left_out("apilb keeps no table of clients"),
        ["rate-limit" | "maxconnrate" | "maxsessrate" | "maxsslrate", ..] => Disposition::left_out(texts::RATE),
        _ if listed(NOT_NEEDED, &line.name) => not_needed(1),
        _ => Disposition::unknown(&line.name),
    })
}

fn rule(keyword: &str, action: &[&str]) -> Disposition {
    let name = action.first().map_or("", |name| name.split('(').next().unwrap_or(name));
    match action {
        // These matter only to a later rule, which gets its own disposition.
        _ if listed("accept allow set-var* unset-var capture", name) => {
            Disposition::NotNeeded(format!("{keyword} {name}"))
        }
        [_, header, ..] if keyword == "http-request" && (name.ends_with("-header") || name == "replace-value") => {
            Disposition::request_header(&format!("{keyword} {name}"), header, name == "del-header")
        }
        _ if listed("set-path* set-uri set-query replace-path* replace-uri", name) => {
            Disposition::restriction(texts::REWRITE)
        }
        _ if listed(HARMLESS_ACTIONS, name) => Disposition::left_out("apilb has no equal"),
        _ if action.contains(&"src") => Disposition::restriction(texts::BY_ADDRESS),
        _ => Disposition::restriction(texts::RULE),
    }
}

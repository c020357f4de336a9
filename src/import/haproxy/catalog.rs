//! The verdict on each HAProxy line that the translation did not take.

use super::time;
use crate::import::directive::Directive;
use crate::import::notes::{Kind, Notes, Verdict, listed, say};
use crate::import::source::Error;

/// Keywords whose job apilb does by itself, or has no need of. An `acl` does nothing until a rule uses it.
const MOOT: &str = "
    acl backlog balance ca-base capture chroot cpu-map crt-base daemon default-path default-server description enabled
    errorfile errorfiles fullconn gid group hard-stop-after hash-type http-reuse id log-format log-send-hostname log-tag
    master-worker max-spread-checks maxconn maxpipes mode nbproc node pidfile presetenv quiet retries retry-on
    server-state-* setenv spread-checks ssl-default-* ssl-dh-param-file ssl-load-extra-* ssl-server-verify tune.* uid
    ulimit-n unsetenv user load-server-state-from-file strict-limits";

const MOOT_OPTIONS: &str = "
    abortonclose allbackups clitcpka contstats dontlog-normal dontlognull forceclose forwardfor http-keep-alive
    http-no-delay http-pretend-keepalive http-server-close httpchk httpclose httplog httpslog log-health-checks
    log-separate-errors logasap redispatch socket-stats splice-* srvtcpka ssl-hello-chk tcp-check tcp-smart-* tcpka tcplog";

/// Actions of `http-request` and its like that let every request through. Any other may stop one.
const HARMLESS_ACTIONS: &str = "
    set-header add-header del-header replace-header replace-value set-log-level set-nice set-tos set-mark set-priority-*
    set-src* set-timeout track-sc* sc-* cache-* early-hint expect-proxy wait-for-* normalize-uri set-status";

/// Gives a verdict on all that is left.
pub fn sweep(sections: &[Directive], notes: &mut Notes) -> Result<(), Error> {
    for section in sections {
        match section.name.as_str() {
            _ if section.is_handled() => {
                for line in section.children().iter().filter(|line| !line.is_handled()) {
                    notes.record(line, verdict(line)?);
                }
            }
            "backend" | "listen" => notes.leave_out(section, "no imported port leads to it"),
            "frontend" => notes.leave_out(section, "it listens on no TCP port"),
            "resolvers" => notes.add(Kind::Changed, section, say::RESOLVER),
            _ => notes.leave_out(section, "apilb has no equal"),
        }
    }
    Ok(())
}

fn verdict(line: &Directive) -> Result<Verdict, Error> {
    let words = line.words();
    let moot = |count: usize| Verdict::Moot(words[..count].join(" "));
    Ok(match words[..] {
        ["timeout", "client" | "server" | "tunnel", after] | ["clitimeout" | "srvtimeout", after] => {
            Verdict::idle_timeout(time(line, after)?)
        }
        ["timeout", _, after] => time(line, after).map(|_| moot(2))?,
        ["timeout", ..] => return Err(line.error("`timeout` takes a name and a time")),
        ["option", name, ..] if listed(MOOT_OPTIONS, name) => moot(2),
        ["no", "option" | "log", ..] => moot(words.len()),
        ["log", "global"] => moot(2),
        ["log", ..] => Verdict::left_out("apilb logs to standard error; `[log] access` adds a line for each request"),
        ["stats", "socket", ..] => Verdict::left_out("set `control_socket` for `apilb status`, `reload` and `drain`"),
        ["stats", "timeout" | "maxconn", ..] | ["tcp-request", "inspect-delay", _] => moot(2),
        ["stats", "auth" | "http-request" | "scope", ..] => {
            Verdict::restriction("apilb's admin pages ask for no password; keep their port on loopback")
        }
        ["stats", ..] => Verdict::left_out(say::STATISTICS),
        ["monitor", "fail", ..] => Verdict::left_out("ask apilb's /readyz, which fails when no backend is usable"),
        ["monitor-uri", ..] => Verdict::left_out("on a port with backends, apilb passes every path on; see [admin]"),
        ["http-check", "send", ..] if words.contains(&"hdr") || words.contains(&"body") => {
            Verdict::left_out(say::PROBE_HEADERS)
        }
        ["http-check", "send" | "expect" | "connect", ..] => moot(2),
        ["http-check" | "tcp-check" | "external-check", ..] => {
            Verdict::left_out("apilb probes by itself; see `health`")
        }
        ["tcp-request" | "tcp-response", _, ref action @ ..] => rule(&words[..2].join(" "), action),
        ["http-request" | "http-response" | "http-after-response", ref action @ ..] => rule(words[0], action),
        ["use_backend" | "use-server", ..] => {
            Verdict::restriction("apilb cannot follow this rule, so what it sorted out all goes to one pool")
        }
        ["filter", "compression" | "trace" | "cache", ..] | ["compression", ..] => {
            Verdict::left_out("apilb passes bodies unchanged")
        }
        [name, ..] if listed("block redirect filter reqdeny reqideny reqtarpit reqitarpit rspdeny rspideny", name) => {
            Verdict::restriction(say::RULE)
        }
        ["stick" | "stick-table" | "cookie", ..] => Verdict::left_out("apilb keeps no table of clients"),
        ["rate-limit" | "maxconnrate" | "maxsessrate" | "maxsslrate", ..] => Verdict::left_out(say::RATE),
        _ if listed(MOOT, &line.name) => moot(1),
        _ => Verdict::unknown(&line.name),
    })
}

fn rule(keyword: &str, action: &[&str]) -> Verdict {
    let name = action.first().map_or("", |name| name.split('(').next().unwrap_or(name));
    match action {
        // These matter only to a later rule, which gets its own verdict.
        _ if listed("accept allow set-var* unset-var capture", name) => Verdict::Moot(format!("{keyword} {name}")),
        [_, header, ..] if keyword == "http-request" && (name.ends_with("-header") || name == "replace-value") => {
            Verdict::request_header(&format!("{keyword} {name}"), header, name == "del-header")
        }
        _ if listed(HARMLESS_ACTIONS, name) => Verdict::left_out("apilb has no equal"),
        _ if action.contains(&"src") => Verdict::restriction(say::BY_ADDRESS),
        _ => Verdict::restriction(say::RULE),
    }
}

//! What the pod `box` does: its log, its commands and its web server. None of it is a real process.

use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::reply::{self, ApiResult};
use super::request::QueryParams;

pub(crate) const WEB_PORT: &str = "8080";
/// The web server's answer to any request.
pub(crate) const WEB_PAGE: &[u8] = b"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\nContent-Length: 6\r\n\r\nhello\n";

/// How many past lines the pod's log keeps. It gains one each second.
const LOG_LINES: u64 = 10;

pub(crate) fn logs(query: &QueryParams) -> ApiResult {
    let (follow, timestamps) = (query.flag("follow"), query.flag("timestamps"));
    // Each line is a function of its second, so every stand-in serves the same log, and apilb can move it.
    let line = move |second| {
        let time = UNIX_EPOCH + Duration::from_secs(second);
        let stamp = if timestamps { format!("{} ", humantime::format_rfc3339_nanos(time)) } else { String::new() };
        Bytes::from(format!("{stamp}{} box is running\n", humantime::format_rfc3339_seconds(time)))
    };
    let tail = query.number::<i64>("tailLines")?.and_then(|lines| lines.try_into().ok()).unwrap_or(LOG_LINES);
    let clock = || UNIX_EPOCH.elapsed().unwrap_or_default();
    let next = clock().as_secs() + 1;
    let past = (next.saturating_sub(tail.min(LOG_LINES))..next).map(line);
    let future = stream::unfold(next, move |second| async move {
        if !follow {
            return None;
        }
        tokio::time::sleep(Duration::from_secs(second).saturating_sub(clock())).await;
        Some((line(second), second + 1))
    });
    Ok(reply::stream(reply::TEXT, stream::iter(past).chain(future)))
}

/// What a command does: it may echo its input, then it prints `stdout` and `stderr` and exits with `code`.
#[derive(Default)]
pub(crate) struct PodCommand {
    pub echoes_stdin: bool,
    pub stdout: String,
    pub stderr: String,
    pub code: u8,
}

impl PodCommand {
    pub(crate) fn new(words: &[&str]) -> Self {
        match words {
            ["cat"] => Self { echoes_stdin: true, ..Self::default() },
            ["echo", words @ ..] => Self { stdout: words.join(" ") + "\n", ..Self::default() },
            ["true", ..] => Self::default(),
            ["false", ..] => Self { code: 1, ..Self::default() },
            _ => {
                let stderr = "the demo's pod has no shell; it knows echo, true, false, and cat with no arguments\n";
                Self { stderr: stderr.into(), code: 127, ..Self::default() }
            }
        }
    }
}

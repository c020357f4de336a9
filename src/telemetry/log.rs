//! The log: text or JSON lines on standard error.
//!
//! Other threads write them, so that a full pipe or a slow disk cannot stall traffic: see `writer`.

mod file;
mod writer;

use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, fmt, reload};

pub(super) use self::file::LogFile;
pub(super) use self::writer::{ACCESS_FILE, STDERR};
use crate::config::LogFormat;

static SETTINGS: OnceLock<(LogFormat, reload::Handle<Targets, Registry>)> = OnceLock::new();

pub(crate) fn init(format: LogFormat, level: Level) {
    let (filter, handle) = reload::Layer::new(targets(level));
    let registry = tracing_subscriber::registry().with(filter);
    let layer = fmt::layer().with_target(false).with_writer(|| RecordSink);
    // These fail only on a second call, and the first one stands.
    let _ = match format {
        LogFormat::Text => registry.with(layer).try_init(),
        LogFormat::Json => {
            registry.with(layer.json().flatten_event(true).with_current_span(false).with_span_list(true)).try_init()
        }
    };
    let _ = SETTINGS.set((format, handle));
}

pub(crate) fn set_level(level: Level) {
    if let Some((_, handle)) = SETTINGS.get() {
        let _ = handle.reload(targets(level));
    }
}

pub(crate) fn format() -> LogFormat {
    SETTINGS.get().map_or(LogFormat::Text, |(format, _)| *format)
}

/// Waits a moment for the queued lines to be written.
pub(crate) fn flush() {
    ACCESS_FILE.flush();
    STDERR.flush();
}

pub(crate) fn dropped_lines() -> u64 {
    STDERR.dropped() + ACCESS_FILE.dropped()
}

/// Queues one line, for standard error unless the access log's file is given.
pub(crate) fn write(text: &str, file: Option<Arc<LogFile>>) {
    let writer = if file.is_some() { &ACCESS_FILE } else { &STDERR };
    writer.queue(one_line(text).into_bytes(), file);
}

/// Libraries are left out: at their debug levels they print headers, and so tokens.
fn targets(level: Level) -> Targets {
    Targets::new().with_target(env!("CARGO_CRATE_NAME"), level)
}

/// Whatever a peer put in a field, it cannot start a line or steer a terminal. The escapes are valid in JSON.
fn one_line(text: &str) -> String {
    let text = text.trim_end_matches('\n');
    // The usual case. Without an early exit, the compiler checks many bytes at once.
    if text.bytes().fold(true, |is_plain, byte| is_plain & matches!(byte, b' '..=b'~')) {
        return [text, "\n"].concat();
    }
    let mut line = String::with_capacity(text.len() + 1);
    for character in text.chars() {
        match character {
            '\n' => line.push_str("\\n"),
            _ if character.is_control() => line.push_str(&format!("\\u{:04x}", u32::from(character))),
            _ => line.push(character),
        }
    }
    line + "\n"
}

/// Where the formatter writes, which it does with one call for each record.
struct RecordSink;

impl Write for RecordSink {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        write(&String::from_utf8_lossy(record), None);
        Ok(record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_peers_text_cannot_forge_a_line() {
        assert_eq!(super::one_line("a\nINFO b\x1b[2J\u{9b}\n"), "a\\nINFO b\\u001b[2J\\u009b\n");
    }
}

//! Untrusted text: reading and decoding files, and escaping what peers send before it is printed.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

/// Reads a file, and stops with an error past `limit` bytes.
pub(crate) fn read_limited(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let bytes = crate::disk::read(path, limit as u64 + 1)?;
    if bytes.len() > limit {
        let message = format!("it is larger than the limit of {} MiB", limit >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    Ok(bytes)
}

/// Reads a text file, as `read_limited` and `decode` do.
pub(crate) fn read(path: &Path, limit: usize) -> io::Result<String> {
    Ok(decode(&read_limited(path, limit)?)?.into_owned())
}

/// Decodes UTF-8, or UTF-16 that has a byte order mark. Malformed bytes become U+FFFD, and zero bytes may only pad the end.
pub(crate) fn decode(bytes: &[u8]) -> io::Result<Cow<'_, str>> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.trim_end_matches('\0').contains('\0') {
        let message = "it has zero bytes, so it is not a text file, or is UTF-16 without a byte order mark";
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(text)
}

/// Decodes a state file of format `version`. Errors quote nothing, since a path may name a file with secrets by mistake.
pub(crate) fn versioned_json(bytes: &[u8], version: u64) -> Result<serde_json::Value, String> {
    let text = decode(bytes).map_err(|error| error.to_string())?;
    let json: serde_json::Value = serde_json::from_str(&text).map_err(|error| format!("it is not JSON: {error}"))?;
    match json["version"].as_u64() {
        Some(found) if found == version => Ok(json),
        Some(other) => Err(format!("it has version {other}, and this apilb reads version {version}")),
        None => Err("it has no version".into()),
    }
}

/// Escapes what could move a terminal's cursor, start a log line or reorder text, and cuts after `limit` characters.
pub(crate) fn printable(text: &str, limit: usize) -> String {
    let mut out = String::with_capacity(text.len().min(limit));
    for (count, c) in text.chars().enumerate() {
        if count == limit {
            out.push_str("...");
            break;
        }
        if c.is_control() || matches!(c, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// Items with commas between them, cut short where a sentence would become unreadable.
pub(crate) struct List<'a, T>(pub &'a [T]);

impl<T: Display> Display for List<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN: usize = 12;
        if self.0.is_empty() {
            return f.write_str("none");
        }
        for (index, item) in self.0.iter().take(MAX_SHOWN).enumerate() {
            write!(f, "{}{item}", if index == 0 { "" } else { ", " })?;
        }
        match self.0.len().saturating_sub(MAX_SHOWN) {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}

/// For `#[serde(serialize_with)]`: serde's own way fails on a path that is not UTF-8.
pub(crate) fn lossy_path<S: serde::Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    serde::Serialize::serialize(&path.as_deref().map(Path::to_string_lossy), serializer)
}

/// A `SystemTime` as RFC 3339 text, for `#[serde(with)]`.
pub(crate) mod rfc3339 {
    use std::time::SystemTime;

    use serde::{Deserialize, Deserializer, Serializer};

    pub(crate) fn serialize<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_rfc3339_seconds(*time))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SystemTime, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

/// As `rfc3339`, for an `Option`.
pub(crate) mod optional_rfc3339 {
    use std::time::SystemTime;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    struct Timestamp(#[serde(with = "super::rfc3339")] SystemTime);

    pub(crate) fn serialize<S: Serializer>(time: &Option<SystemTime>, serializer: S) -> Result<S::Ok, S::Error> {
        time.map(Timestamp).serialize(serializer)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SystemTime>, D::Error> {
        Ok(Option::<Timestamp>::deserialize(deserializer)?.map(|time| time.0))
    }
}

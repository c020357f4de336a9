//! Typed reading of TOML. A method that returns `None` has recorded an error.

use std::fmt::Display;
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use toml::de::DeValue;

use super::address::InvalidValue;
use super::document::Document;
use super::errors::{looks_secret, quoted};
use crate::text::{List, printable};
use crate::tls::{LoadError, Roots};

/// Long enough to mean "never", short enough to add to any clock.
const MAX_DURATION: Duration = Duration::from_hours(365 * 24);

/// A value, with its place in the file.
#[derive(Clone)]
pub(crate) struct Value<'a> {
    document: &'a Document,
    /// Such as `pools.api.ca`.
    key: String,
    span: Range<usize>,
    value: &'a DeValue<'a>,
}

/// One entry of a table.
pub(crate) struct KeyValue<'a> {
    pub name: &'a str,
    /// Where the name is written.
    pub name_at: Value<'a>,
    pub value: Value<'a>,
}

impl<'a> Value<'a> {
    pub(crate) fn root(document: &'a Document, value: &'a DeValue<'a>) -> Self {
        Self { document, key: String::new(), span: 0..0, value }
    }

    pub(crate) fn error(&self, problem: impl Display, fix: impl Into<String>) {
        self.document.error(self.span.clone(), self.sentence(problem), fix.into());
    }

    pub(crate) fn fail<T>(&self, problem: impl Display, fix: impl Into<String>) -> Option<T> {
        self.error(problem, fix);
        None
    }

    pub(crate) fn warn(&self, problem: impl Display, fix: impl Into<String>) {
        self.document.warn(self.span.clone(), self.sentence(problem), fix.into());
    }

    /// The key that the name at this place is a misspelling of, if an earlier pass found that.
    pub(crate) fn correction(&self) -> Option<&'static str> {
        self.document.correction(self.span.start)
    }

    pub(crate) fn correct_to(&self, key: &'static str) {
        self.document.correct(self.span.start, key);
    }

    /// A table's entries, in the file's order.
    pub(crate) fn entries(&self) -> Option<Vec<KeyValue<'a>>> {
        let DeValue::Table(table) = self.value else {
            return self.mistyped(&format!("a table, under [{}] with single brackets or inside {{ }}", self.key));
        };
        let mut entries = Vec::new();
        for (name, value) in table {
            let dot = if self.key.is_empty() { "" } else { "." };
            let key = format!("{}{dot}{}", self.key, printable(name.get_ref(), 64));
            let child = Self { document: self.document, key, span: value.span(), value: value.get_ref() };
            let name_at = Self { span: name.span(), ..self.clone() };
            entries.push(KeyValue { name: name.get_ref(), name_at, value: child });
        }
        entries.sort_by_key(|entry| entry.name_at.span.start);
        Some(entries)
    }

    /// A value that is not a list counts as a list of one.
    pub(crate) fn list(&self) -> Vec<Self> {
        let DeValue::Array(items) = self.value else { return vec![self.clone()] };
        let items = items.iter().map(|item| Self { span: item.span(), value: item.get_ref(), ..self.clone() });
        items
            .filter_map(|item| {
                if item.value.is_array() { item.mistyped("one list, not one inside another") } else { Some(item) }
            })
            .collect()
    }

    /// The items of a list, or of a string that has commas or spaces between them, each with its place.
    pub(crate) fn words(&self) -> Vec<(Self, &'a str)> {
        let mut words = Vec::new();
        for item in self.list() {
            let Some(text) = item.text() else { continue };
            let before = words.len();
            let pieces = text.split(|c: char| c == ',' || c == ';' || c.is_whitespace());
            words.extend(pieces.filter(|word| !word.is_empty()).map(|word| (item.clone(), word)));
            if words.len() == before {
                item.error("there are only separators here", "write a value");
            }
        }
        words
    }

    pub(crate) fn is_table(&self) -> bool {
        self.value.is_table()
    }

    pub(crate) fn is_empty_list(&self) -> bool {
        self.value.as_array().is_some_and(|items| items.is_empty())
    }

    /// The value as text, trimmed and not empty. A number or a boolean reads as it was written.
    pub(crate) fn text(&self) -> Option<&'a str> {
        let text = match self.value {
            DeValue::String(text) => text.trim(),
            DeValue::Integer(_) | DeValue::Float(_) | DeValue::Boolean(_) => &self.document.text[self.span.clone()],
            _ => return self.mistyped("one value"),
        };
        if text.is_empty() { self.fail("the value is empty", "write a value, or remove the key") } else { Some(text) }
    }

    pub(crate) fn parsed<T>(&self, text: &str, parse: impl FnOnce(&str) -> Result<T, InvalidValue>) -> Option<T> {
        parse(text).map_err(|why| self.error(format!("{} {}", quoted(text), why.problem), why.fix)).ok()
    }

    /// Matches without regard to case.
    pub(crate) fn one_of<T: Copy>(&self, choices: &[(&'static str, T)]) -> Option<T> {
        let text = self.text()?;
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, choice)| *choice).or_else(|| {
            let plain = if text.is_ascii() { "use one of those" } else { "type it again: not all of it is ASCII" };
            let fix = closest(text, names.iter().copied()).map(|name| format!("did you mean \"{name}\"?"));
            self.fail(format!("{} is not one of {}", quoted(text), List(&names)), fix.unwrap_or(plain.into()))
        })
    }

    pub(crate) fn boolean(&self) -> Option<bool> {
        self.one_of(&[("true", true), ("false", false)])
    }

    pub(crate) fn integer<T: TryFrom<u64> + PartialOrd + Display>(&self, range: RangeInclusive<T>) -> Option<T> {
        let text = self.text()?;
        let number = match self.value.as_integer() {
            Some(integer) => u64::from_str_radix(integer.as_str(), integer.radix()),
            None => text.parse(),
        };
        number.ok().and_then(|number| T::try_from(number).ok()).filter(|number| range.contains(number)).or_else(|| {
            let problem = format!("{} is not a whole number from {} to {}", quoted(text), range.start(), range.end());
            self.fail(problem, "write one in that range")
        })
    }

    pub(crate) fn size(&self, range: RangeInclusive<usize>) -> Option<usize> {
        let text = self.text()?;
        let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '_').unwrap_or(text.len()));
        let scale: Option<usize> = match unit.trim().to_ascii_lowercase().as_str() {
            "" | "b" => Some(1),
            "kib" | "ki" => Some(1 << 10),
            "mib" | "mi" => Some(1 << 20),
            "gib" | "gi" => Some(1 << 30),
            "kb" => Some(1_000),
            "mb" => Some(1_000_000),
            "gb" => Some(1_000_000_000),
            _ => None,
        };
        let size = scale.zip(digits.replace('_', "").parse().ok()).and_then(|(scale, count)| scale.checked_mul(count));
        size.filter(|size| range.contains(size)).or_else(|| {
            let (min, max) = (range.start() >> 10, range.end() >> 20);
            let problem = format!("{} is not a size from {min} KiB to {max} MiB", quoted(text));
            self.fail(problem, "write a whole number of bytes, or one with KiB, MiB or GiB, such as \"2MiB\"")
        })
    }

    pub(crate) fn duration(&self) -> Option<Duration> {
        let duration = self.duration_or_zero()?;
        if duration < Duration::from_millis(1) {
            self.fail("it must be 1ms or more", "raise it, or remove the key")
        } else {
            Some(duration)
        }
    }

    pub(crate) fn duration_or_zero(&self) -> Option<Duration> {
        let text = self.text()?;
        // To humantime `M` is a month, but whoever writes "5M" here means minutes.
        let parsed = if text.contains('M') { None } else { humantime::parse_duration(text).ok() };
        match parsed.or_else(|| humantime::parse_duration(&text.to_ascii_lowercase()).ok()) {
            Some(duration) if duration <= MAX_DURATION => Some(duration),
            Some(_) => self.fail(format!("{} is more than a year", quoted(text)), "write \"365d\" at most"),
            None if text.parse::<u32>().is_ok() => {
                self.fail(format!("{text} has no unit"), format!("write \"{text}s\" or \"{text}ms\""))
            }
            None => self.fail(format!("{} is not a duration", quoted(text)), "write one such as \"1500ms\" or \"5m\""),
        }
    }

    pub(crate) fn path(&self) -> Option<PathBuf> {
        match self.text()? {
            text if text.contains(['\n', '\0']) || text.contains("-----BEGIN") => {
                self.fail("this is a file's content, not its path", "save it in a file, and write the path here")
            }
            text => Some(self.document.resolve(text)),
        }
    }

    pub(crate) fn url_path(&self) -> Option<http::uri::PathAndQuery> {
        let text = self.text()?;
        let path = if text.starts_with('/') { text.parse().ok() } else { None };
        path.or_else(|| self.fail(format!("{} is not a URL's path", quoted(text)), "write one such as \"/healthz\""))
    }

    /// The path of a file whose change calls for a reload.
    pub(crate) fn input_path(&self) -> Option<PathBuf> {
        self.path().inspect(|path| self.document.depends_on(path))
    }

    pub(crate) fn roots(&self) -> Option<Arc<Roots>> {
        let roots = self.document.bundle(&self.input_path()?).map_or_else(|error| self.unloadable(&error), Some)?;
        for error in roots.skipped() {
            self.warn(format!("{}; the file's other CAs are trusted", error.cause()), &error.fix);
        }
        Some(roots)
    }

    pub(crate) fn unloadable<T>(&self, error: &LoadError) -> Option<T> {
        let written = self.value.as_str().unwrap_or_default().trim();
        let missing = !error.file.as_deref().is_some_and(Path::exists);
        // A value that names no file may be a pasted secret, so it is not repeated.
        let hidden = missing && !written.starts_with('/') && (looks_secret(written) || self.key.contains("token"));
        let cause = if hidden { format!("the file {}", error.problem) } else { error.cause() };
        let hint = match written.as_bytes() {
            _ if !missing => "",
            _ if written.contains('$') || written.starts_with('~') => "; ~ and variables are not expanded",
            [b'/', ..] => "",
            _ => "; a relative one starts at the configuration's folder",
        };
        self.fail(cause, format!("{}{hint}", error.fix))
    }

    fn mistyped<T>(&self, wanted: &str) -> Option<T> {
        let found = if self.value.is_array() { "list" } else { self.value.type_str() };
        self.fail(format!("a value of type {found} does not fit here"), format!("write {wanted}"))
    }

    fn sentence(&self, problem: impl Display) -> String {
        match (self.key.as_str(), &self.document.path) {
            ("", _) => problem.to_string(),
            (key, Some(_)) => format!("{key}: {problem}"),
            (key, None) if key.starts_with("pools") => format!("--backend: {problem}"),
            (_, None) => format!("--listen: {problem}"),
        }
    }
}

/// The candidate that `typed` is probably a misspelling of.
pub(crate) fn closest<'a>(typed: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.get(..typed.floor_char_boundary(64))?.to_ascii_lowercase().replace('-', "_");
    let scored = candidates.map(|candidate| (strsim::jaro_winkler(&typed, candidate), candidate));
    scored.filter(|(score, _)| *score >= 0.85).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

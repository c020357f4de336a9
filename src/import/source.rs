//! The text of the files being imported: reading it, places in it, and errors at those places.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::text;

/// The most that is read from one file.
const MAX_FILE_BYTES: usize = 4 << 20;

/// A line of a file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileLine {
    pub file: Arc<Path>,
    pub line: usize,
}

/// Why a file cannot be imported.
#[derive(Debug)]
pub struct ImportError {
    pub place: Option<FileLine>,
    pub cause: String,
}

/// Reads a text file. Every line of the result ends in `\n` alone.
pub(crate) fn read(path: &Path) -> Result<String, String> {
    let text = text::read(path, MAX_FILE_BYTES).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches('\0').replace("\r\n", "\n").replace('\r', "\n"))
}

/// `path` as seen from `directory`, made absolute so that it stays right wherever the output is saved.
pub(crate) fn absolute(directory: &Path, path: &str) -> PathBuf {
    let joined = directory.join(path);
    std::path::absolute(&joined).unwrap_or(joined)
}

/// The complaint for a Jinja, Go or ERB template mark at the start of `rest`, if there is one.
pub(crate) fn template_mark(rest: &str) -> Option<String> {
    let marked = ["{{", "{% ", "{%-", "<%=", "<% ", "<%-"].iter().any(|mark| rest.starts_with(mark));
    marked.then(|| unrendered(&rest.chars().take_while(|c| *c != '\n').take(40).collect::<String>()))
}

/// The complaint for `text`, which a template engine should have replaced.
pub(crate) fn unrendered(text: &str) -> String {
    format!("`{text}` belongs to a template that was never rendered; import the file that the installer wrote from it")
}

/// The complaint for a character that looks like a space or a quote but is none, as text pasted from a page has.
pub(crate) fn lookalike(c: char) -> Option<String> {
    let like = match c {
        '\u{200b}' | '\u{feff}' => "nothing",
        '\u{2018}' | '\u{2019}' | '\u{201c}' | '\u{201d}' => "a quote",
        _ if c.is_whitespace() && !c.is_ascii() => "a space",
        _ => return None,
    };
    Some(format!("the character U+{:04X} looks like {like}, but would be read as part of a word; retype it", c as u32))
}

/// `text` with its control characters escaped, fit for a terminal or a one-line comment.
pub(crate) fn printable(text: &str) -> String {
    text::printable(text, 1000)
}

impl FileLine {
    pub fn error(&self, cause: impl Into<String>) -> ImportError {
        ImportError { place: Some(self.clone()), cause: cause.into() }
    }
}

impl fmt::Display for FileLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", printable(&self.file.to_string_lossy()), self.line)
    }
}

impl From<String> for ImportError {
    fn from(cause: String) -> Self {
        Self { place: None, cause }
    }
}

impl fmt::Display for ImportError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(place) = &self.place {
            write!(f, "{place}: ")?;
        }
        f.write_str(&printable(&self.cause))
    }
}

impl std::error::Error for ImportError {}

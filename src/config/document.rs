//! The configuration's text while it is read, with the errors and warnings found so far and the files that it names.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::errors::{Diagnostic, Errors, Warning, looks_secret};
use crate::text;
use crate::tls::{LoadError, Roots};

const MAX_BYTES: usize = 1 << 20;
/// With more errors than this, the file is probably not a configuration at all.
const MAX_DIAGNOSTICS: usize = 50;
const MAX_EXCERPT: usize = 1000;

pub(crate) fn read(path: &Path) -> Result<String, Errors> {
    text::read(path, MAX_BYTES).map_err(|error| {
        let error = LoadError::unreadable(path, &error);
        Errors(vec![Diagnostic { file: Some(path.to_owned()), ..Diagnostic::new(error.cause(), error.fix) }])
    })
}

pub(crate) struct Document {
    pub text: String,
    /// `None` for text that was made from flags.
    pub path: Option<PathBuf>,
    /// Where relative paths start: the file's own folder, unless the file is a copy.
    pub folder: PathBuf,
    errors: RefCell<Vec<Diagnostic>>,
    warnings: RefCell<Vec<Diagnostic>>,
    /// For each misspelt key, by its offset in the text, the key that was meant.
    corrections: RefCell<HashMap<usize, &'static str>>,
    files: RefCell<BTreeSet<PathBuf>>,
    bundles: RefCell<HashMap<PathBuf, Result<Arc<Roots>, LoadError>>>,
}

impl Document {
    pub(crate) fn new(text: &str, path: Option<&Path>) -> Result<Self, Errors> {
        if text.len() > MAX_BYTES {
            let problem = Diagnostic::new("the configuration is larger than the limit of 1 MiB", "shorten it");
            return Err(Errors(vec![problem]));
        }
        // Editors leave a byte order mark in front, DOS an end-of-file mark behind, and old Macs end lines in CR.
        let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\u{1a}', '\0']);
        Ok(Self {
            text: text.replace("\r\n", "\n").replace('\r', "\n"),
            path: path.map(Path::to_owned),
            folder: path.and_then(Path::parent).unwrap_or(Path::new("")).to_owned(),
            errors: RefCell::default(),
            warnings: RefCell::default(),
            corrections: RefCell::default(),
            files: RefCell::default(),
            bundles: RefCell::default(),
        })
    }

    pub(crate) fn error(&self, span: Range<usize>, message: String, fix: String) {
        self.add(&mut self.errors.borrow_mut(), span, message, fix);
    }

    pub(crate) fn warn(&self, span: Range<usize>, message: String, fix: String) {
        self.add(&mut self.warnings.borrow_mut(), span, message, fix);
    }

    pub(crate) fn correction(&self, offset: usize) -> Option<&'static str> {
        self.corrections.borrow().get(&offset).copied()
    }

    pub(crate) fn correct(&self, offset: usize, key: &'static str) {
        self.corrections.borrow_mut().entry(offset).or_insert(key);
    }

    /// Runs `read`, and runs it again if it found misspelt keys, which then stand for the keys that were meant.
    /// A file without any is read once. Another takes one more pass for each level of tables, at most.
    pub(crate) fn read_with_corrections<T>(&self, read: impl Fn() -> T) -> T {
        loop {
            let known = self.corrections.borrow().len();
            let result = read();
            if self.corrections.borrow().len() == known {
                return result;
            }
            self.errors.borrow_mut().clear();
            self.warnings.borrow_mut().clear();
        }
    }

    /// Makes a path from the file absolute, leaving symbolic links as they are.
    pub(crate) fn resolve(&self, path: &str) -> PathBuf {
        let joined = self.folder.join(path);
        std::path::absolute(&joined).unwrap_or(joined)
    }

    pub(crate) fn depends_on(&self, path: &Path) {
        self.files.borrow_mut().insert(path.to_owned());
    }

    /// Reads each bundle once, so that two keys that name it see the same content.
    pub(crate) fn bundle(&self, path: &Path) -> Result<Arc<Roots>, LoadError> {
        self.bundles.borrow_mut().entry(path.to_owned()).or_insert_with(|| Roots::load(path).map(Arc::new)).clone()
    }

    pub(crate) fn take_errors(&self) -> Errors {
        Errors(in_order(self.errors.take()))
    }

    pub(crate) fn take_warnings(&self) -> Vec<Warning> {
        in_order(self.warnings.take()).into_iter().map(Warning).collect()
    }

    pub(crate) fn take_files(&self) -> Vec<PathBuf> {
        self.files.take().into_iter().collect()
    }

    /// The line that holds the byte at `offset`.
    pub(crate) fn line_at(&self, offset: usize) -> Range<usize> {
        let (before, after) = self.text.split_at(self.text.floor_char_boundary(offset));
        before.rfind('\n').map_or(0, |at| at + 1)..before.len() + after.find('\n').unwrap_or(after.len())
    }

    fn add(&self, problems: &mut Vec<Diagnostic>, span: Range<usize>, message: String, fix: String) {
        if problems.len() == MAX_DIAGNOSTICS {
            let message = format!("there is more to report than these {MAX_DIAGNOSTICS}");
            problems.push(Diagnostic::new(message, "fix these, and run again"));
        }
        if problems.len() > MAX_DIAGNOSTICS {
            return;
        }
        let mut problem = Diagnostic::new(message, fix);
        if self.path.is_some() {
            let line = self.line_at(span.start);
            let within = |offset: usize| self.text.floor_char_boundary(offset.clamp(line.start, line.end)) - line.start;
            let text = &self.text[line.clone()];
            problem.file.clone_from(&self.path);
            problem.line = Some(self.text[..line.start].matches('\n').count() + 1);
            problem.excerpt = self.may_show(text).then(|| (text.to_owned(), within(span.start)..within(span.end)));
        }
        problems.push(problem);
    }

    /// Whether an error may quote `line`. Errors reach logs and chat rooms, and people paste secrets where a path belongs.
    fn may_show(&self, line: &str) -> bool {
        let lower = line.to_ascii_lowercase();
        let names_secret =
            ["token", "bearer", "secret", "password", "authorization"].iter().any(|word| lower.contains(word));
        // A line with no key may be the rest of a value, or a token's file given as the configuration.
        let keyed = line.contains(['=', '[', '"']) && !line.trim().is_empty();
        let plain = line.len() <= MAX_EXCERPT && !line.contains(|c: char| c.is_control() && c != '\t');
        keyed && plain && !names_secret && !looks_secret(line) && !self.text.contains("PRIVATE KEY-----")
    }
}

fn in_order(mut problems: Vec<Diagnostic>) -> Vec<Diagnostic> {
    problems.sort_by_key(|problem| problem.line.unwrap_or(usize::MAX));
    problems.dedup_by(|a, b| (a.line, &a.message) == (b.line, &b.message));
    problems
}

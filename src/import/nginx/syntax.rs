//! nginx's grammar: words, quotes, escapes, comments and blocks, and its units of time. No I/O.

use std::path::Path;
use std::time::Duration;

use crate::import::directive::Directive;
use crate::import::source::{FileLine, ImportError, lookalike, template_mark};

/// How deep blocks may nest. Real files reach five.
pub const MAX_DEPTH: usize = 32;

/// Parses one file's text. `include` stays a directive.
pub fn parse(text: &str, file: &Path) -> Result<Vec<Directive>, ImportError> {
    let rest = text.strip_prefix('\u{feff}').unwrap_or(text);
    NginxParser { rest, place: FileLine { file: file.into(), line: 1 } }.block(None, 0)
}

/// Reads a time such as `90`, `500ms` or `1h 30m`. A bare number is seconds.
pub fn duration(text: &str) -> Option<Duration> {
    const DAY: u64 = 86_400_000;
    let mut rest = Some(text.trim()).filter(|text| !text.is_empty())?;
    let mut millis = 0u64;
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
        let (unit, after) = after.split_at(after.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(after.len()));
        let unit = match unit {
            "ms" => 1,
            "s" | "" => 1000,
            "m" => 60_000,
            "h" => 3_600_000,
            "d" => DAY,
            "w" => 7 * DAY,
            "M" => 30 * DAY,
            "y" => 365 * DAY,
            _ => return None,
        };
        millis = millis.checked_add(number.parse::<u64>().ok()?.checked_mul(unit)?)?;
        rest = after.trim_start();
    }
    Some(Duration::from_millis(millis))
}

struct NginxParser<'a> {
    rest: &'a str,
    place: FileLine,
}

impl NginxParser<'_> {
    /// Reads directives up to the `}` of the block that began at `opened`, or to the end of the text.
    fn block(&mut self, opened: Option<&FileLine>, depth: usize) -> Result<Vec<Directive>, ImportError> {
        let mut directives = Vec::new();
        let mut words: Vec<String> = Vec::new();
        let mut start = self.place.clone();
        loop {
            self.skip_blanks();
            self.refuse_template()?;
            if words.is_empty() {
                start = self.place.clone();
            }
            let block = match (self.peek(), words.first(), opened) {
                (None | Some('}'), Some(name), _) => return Err(start.error(format!("`{name}` lacks its `;`"))),
                (None, None, None) => return Ok(directives),
                (None, None, Some(opened)) => return Err(opened.error("this block is never closed with `}`")),
                (Some('}'), None, None) => return Err(start.error("this `}` closes no block")),
                (Some('}'), None, Some(_)) => {
                    self.next();
                    return Ok(directives);
                }
                (Some(c @ (';' | '{')), None, _) => return Err(start.error(format!("no directive before `{c}`"))),
                (Some(';'), Some(_), _) => {
                    self.next();
                    None
                }
                (Some('{'), Some(_), _) if depth == MAX_DEPTH => {
                    return Err(start.error(format!("blocks nest more than {MAX_DEPTH} deep")));
                }
                (Some('{'), Some(name), _) => {
                    self.next();
                    let lua = name.ends_with("_by_lua_block");
                    Some(if lua { self.skip_lua(&start)? } else { self.block(Some(&start), depth + 1)? })
                }
                (Some(first), ..) => {
                    words.push(if matches!(first, '"' | '\'') { self.quoted(first)? } else { self.bare()? });
                    continue;
                }
            };
            directives.extend(Directive::new(std::mem::take(&mut words), block, start.clone()));
        }
    }

    /// As in nginx, `#`, `}` and quotes are ordinary inside a word, and so is the `{` of `${name}`.
    fn bare(&mut self) -> Result<String, ImportError> {
        let mut word = String::new();
        while let Some(c) = self.peek() {
            self.refuse_template()?;
            if is_blank(c) || c == ';' || c == '{' && !word.ends_with('$') {
                break;
            }
            if let Some(complaint) = lookalike(c) {
                return Err(self.place.error(complaint));
            }
            self.character(&mut word);
        }
        Ok(word)
    }

    fn quoted(&mut self, quote: char) -> Result<String, ImportError> {
        let opened = self.place.clone();
        let mut word = String::new();
        self.next();
        while self.peek().ok_or_else(|| opened.error(format!("this {quote} is never closed")))? != quote {
            self.refuse_template()?;
            self.character(&mut word);
        }
        self.next();
        match self.peek() {
            Some(c) if !is_blank(c) && !matches!(c, ';' | '{' | ')') => {
                Err(opened.error(format!("`{c}` follows a closing {quote}, on line {}", self.place.line)))
            }
            _ => Ok(word),
        }
    }

    /// Moves one character, or one escape, to `word`.
    fn character(&mut self, word: &mut String) {
        match self.next() {
            Some('\\') => match self.next() {
                Some(c @ ('"' | '\'' | '\\')) => word.push(c),
                Some('t') => word.push('\t'),
                Some('r') => word.push('\r'),
                Some('n') => word.push('\n'),
                other => word.extend(std::iter::once('\\').chain(other)),
            },
            other => word.extend(other),
        }
    }

    /// Passes over a block of Lua, whose strings and comments can hold braces.
    fn skip_lua(&mut self, opened: &FileLine) -> Result<Vec<Directive>, ImportError> {
        let mut depth = 1usize;
        while depth > 0 {
            let comment = self.rest.strip_prefix("--");
            if let Some(close) = long_bracket(comment.unwrap_or(self.rest)) {
                self.skip_past(&close);
            } else if comment.is_some() {
                self.skip_past("\n");
            } else {
                match self.next().ok_or_else(|| opened.error("this Lua block is never closed with `}`"))? {
                    '{' => depth += 1,
                    '}' => depth -= 1,
                    quote @ ('"' | '\'') => {
                        while self.peek().is_some_and(|c| c != quote) {
                            self.character(&mut String::new());
                        }
                        self.next();
                    }
                    _ => {}
                }
            }
        }
        Ok(Vec::new())
    }

    fn skip_blanks(&mut self) {
        loop {
            match self.peek() {
                Some('#') => self.skip_past("\n"),
                Some(c) if is_blank(c) => drop(self.next()),
                _ => return,
            }
        }
    }

    fn skip_past(&mut self, end: &str) {
        let (skipped, rest) = self.rest.split_at(self.rest.find(end).map_or(self.rest.len(), |at| at + end.len()));
        self.place.line += skipped.matches('\n').count();
        self.rest = rest;
    }

    fn refuse_template(&self) -> Result<(), ImportError> {
        template_mark(self.rest).map_or(Ok(()), |complaint| Err(self.place.error(complaint)))
    }

    fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    fn next(&mut self) -> Option<char> {
        let c = self.peek()?;
        self.rest = &self.rest[c.len_utf8()..];
        self.place.line += usize::from(c == '\n');
        Some(c)
    }
}

/// The end of the Lua long bracket, such as `[==[`, that `text` starts with.
fn long_bracket(text: &str) -> Option<String> {
    let inner = text.strip_prefix('[')?;
    let level = inner.bytes().take_while(|byte| *byte == b'=').count();
    inner[level..].starts_with('[').then(|| format!("]{}]", "=".repeat(level)))
}

fn is_blank(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\r' | '\n')
}

/// The value of a directive such as `proxy_timeout`.
pub(crate) fn time(directive: &Directive) -> Result<Duration, ImportError> {
    let text = directive.value()?;
    duration(text).ok_or_else(|| directive.error(format!("`{text}` is not a time, such as 30s or 10m")))
}

/// Splits `HOST:PORT`, `[V6]:PORT`, `[V6]` or `HOST`.
pub(crate) fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    }
}

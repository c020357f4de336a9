//! Translates HAProxy's `frontend`, `backend` and `listen` sections.

mod access;
mod backend;
mod bind;
mod catalog;
mod check;
mod condition;
mod frontend;
mod health;
mod identity;
mod options;
pub mod syntax;

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::HostEnvironment;
use super::directive::{Directive, refuse_too_many};
use super::kind::has_apiserver_port;
use super::notes::Notes;
use super::plan::ConfigPlan;
use super::source::{self, ImportError};

pub(crate) fn translate(path: &Path, machine: HostEnvironment, notes: &mut Notes) -> Result<ConfigPlan, ImportError> {
    let sections = syntax::parse(&source::read(path)?, path, machine.variable)?;
    refuse_too_many(&sections)?;
    let proxies = proxies(&sections)?;
    let global = sections.iter().filter(|section| section.name == "global").flat_map(|global| global.take().children());
    let mut cx = HaproxyImport {
        folder: path.parent().unwrap_or(Path::new("")),
        global: SectionLines(global.collect()),
        proxies: &proxies,
        has_apiserver_port: has_apiserver_port(&sections),
        machine,
        notes,
        plan: ConfigPlan::default(),
    };
    if let Some(threads) = cx.global.take(&["nbthread"]) {
        cx.plan.workers = Some(threads.number::<std::num::NonZeroUsize>(threads.value()?)?.get());
    }
    let mut left_out = Vec::new();
    for proxy in proxies.iter().filter(|proxy| proxy.section.name != "backend") {
        left_out.extend(frontend::translate(proxy, &mut cx)?);
    }
    for bind in left_out {
        bind.addresses.iter().for_each(|address| cx.plan.note_left_out(*address, bind.line, cx.notes));
    }
    catalog::sweep(&sections, cx.notes)?;
    Ok(cx.plan)
}

/// What every part of the translation reads and writes.
struct HaproxyImport<'a> {
    folder: &'a Path,
    global: SectionLines<'a>,
    proxies: &'a [ProxySection<'a>],
    has_apiserver_port: bool,
    machine: HostEnvironment,
    notes: &'a mut Notes,
    plan: ConfigPlan,
}

/// A `frontend`, `backend` or `listen` section.
struct ProxySection<'a> {
    section: &'a Directive,
    /// The lines of its `defaults`, then its own.
    lines: SectionLines<'a>,
}

/// Lines in the order in which they apply: a later one overrides an earlier one.
#[derive(Clone, Default)]
struct SectionLines<'a>(Vec<&'a Directive>);

/// Gives each proxy its `defaults`: the section that it names with `from`, else the last one before it.
fn proxies(sections: &[Directive]) -> Result<Vec<ProxySection<'_>>, ImportError> {
    /// Named `defaults` can build on each other, and every proxy holds a copy.
    const MAX_INHERITED_LINES: usize = 1000;
    let mut defaults: Vec<ProxySection> = Vec::new();
    let mut proxies = Vec::new();
    for section in sections {
        let is_defaults = section.name == "defaults";
        if !is_defaults && !matches!(&*section.name, "frontend" | "backend" | "listen") {
            continue;
        }
        let parent = match section.words()[1..] {
            [_, "from", name] | ["from", name] => {
                let named = defaults.iter().rfind(|defaults| defaults.name() == name);
                Some(named.ok_or_else(|| section.error(format!("no `defaults` above is called `{name}`")))?)
            }
            [] | [_] if is_defaults => None,
            [_] => defaults.last(),
            _ => {
                return Err(
                    section.error(format!("`{}` takes one name; an address goes on a `bind` line", section.name))
                );
            }
        };
        let mut lines = parent.map(|parent| parent.lines.clone()).unwrap_or_default();
        if lines.0.len() > MAX_INHERITED_LINES {
            return Err(section.error(format!("it inherits more than {MAX_INHERITED_LINES} lines")));
        }
        lines.0.extend(section.children());
        if is_defaults {
            defaults.push(ProxySection { section: section.take(), lines })
        } else {
            proxies.push(ProxySection { section, lines })
        }
    }
    Ok(proxies)
}

/// Reads `text`, which is part of `line`, as a time.
fn time(line: &Directive, text: &str) -> Result<Duration, ImportError> {
    syntax::duration(text).ok_or_else(|| line.error(format!("`{text}` is not a time, such as 5000 or 5s")))
}

impl<'a> HaproxyImport<'a> {
    fn backend(&self, name: &str, at: &Directive) -> Result<&'a ProxySection<'a>, ImportError> {
        let found = self.proxies.iter().find(|proxy| proxy.section.name != "frontend" && proxy.name() == name);
        found.ok_or_else(|| at.error(format!("no backend is called `{name}`; if it is in another file, join the two")))
    }

    /// The file called `name`, below the folder that the global keyword `base` gives.
    fn file(&self, base: &str, name: &str) -> PathBuf {
        source::absolute(&self.folder.join(self.global.take(&[base]).map_or("", |base| base.arg(0))), name)
    }
}

impl ProxySection<'_> {
    fn name(&self) -> &str {
        self.section.arg(0)
    }

    fn is_http(&self) -> bool {
        self.lines.take(&["mode"]).is_some_and(|mode| mode.arg(0) == "http")
    }

    fn is_disabled(&self) -> bool {
        self.lines
            .0
            .iter()
            .rfind(|line| matches!(&*line.name, "disabled" | "enabled"))
            .is_some_and(|l| l.name == "disabled")
    }
}

impl<'a> SectionLines<'a> {
    /// The lines that start with `words`. They stay unmarked.
    fn all(&self, words: &[&str]) -> Vec<&'a Directive> {
        let is_named = |line: &&Directive| words.first().is_none_or(|name| line.name == *name);
        self.0.iter().copied().filter(|line| is_named(line) && line.words().starts_with(words)).collect()
    }

    /// The line starting with `words` that is in force. It, and those it overrides, are marked as dealt with.
    fn take(&self, words: &[&str]) -> Option<&'a Directive> {
        self.all(words).into_iter().map(Directive::take).fold(None, |_, line| Some(line))
    }
}

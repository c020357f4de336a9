//! Translates nginx's `stream` and `http` servers, or a fragment that holds either kind.

mod access;
mod catalog;
mod files;
mod health;
mod listeners;
mod names;
mod pool;
mod role;
mod server;
mod stream;
pub mod syntax;
mod web;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::HostEnvironment;
use super::directive::{Directive, refuse_too_many};
use super::kind::has_apiserver_port;
use super::notes::Notes;
use super::plan::ConfigPlan;
use super::source::ImportError;
use server::ServerBlock;

pub(crate) fn translate(path: &Path, machine: HostEnvironment, notes: &mut Notes) -> Result<ConfigPlan, ImportError> {
    let root = files::load(path, notes)?;
    refuse_too_many(root.children())?;
    let blocks: Vec<_> = root.children().iter().filter(|block| matches!(&*block.name, "http" | "stream")).collect();
    let upstreams = blocks.iter().chain([&&root]).map(|block| block.named("upstream").count()).sum::<usize>();
    let passes = root.tree().into_iter().filter(|directive| directive.name == "proxy_pass");
    let targets: BTreeSet<_> = passes.map(|pass| pass.arg(0).split('/').nth(2).unwrap_or(pass.arg(0))).collect();
    let mut cx = NginxImport {
        main: path,
        machine,
        notes,
        plan: ConfigPlan::default(),
        one_pool: upstreams <= 1 && targets.len() <= 1,
        has_apiserver_port: has_apiserver_port(root.children()),
    };

    let mut servers = Vec::new();
    for block in blocks.into_iter().chain([&root]) {
        for server in block.take().named("server") {
            servers.push(ServerBlock::read(Scope(vec![block, server]), &mut cx)?);
        }
    }
    listeners::add(&servers, &mut cx);
    if let Some(workers) = root.named("worker_processes").next_back().filter(|workers| workers.arg(0) != "auto") {
        cx.plan.workers = Some(workers.number::<std::num::NonZeroUsize>(workers.take().value()?)?.get());
    }
    catalog::sweep(&root, cx.notes)?;
    Ok(cx.plan)
}

/// What every part of the translation reads and writes.
struct NginxImport<'a> {
    main: &'a Path,
    machine: HostEnvironment,
    notes: &'a mut Notes,
    plan: ConfigPlan,
    one_pool: bool,
    has_apiserver_port: bool,
}

/// The blocks round a place, outermost first. A directive is inherited from the innermost that has it.
#[derive(Clone)]
struct Scope<'a>(Vec<&'a Directive>);

impl NginxImport<'_> {
    /// The file that a directive such as `ssl_certificate` names.
    fn file(&self, directive: &Directive) -> Result<PathBuf, ImportError> {
        Ok(files::locate(self.main, directive, directive.value()?))
    }
}

impl<'a> Scope<'a> {
    fn with(&self, inner: &'a Directive) -> Self {
        Self(self.0.iter().copied().chain([inner]).collect())
    }

    /// The scope of a location anywhere in this scope's server.
    fn of_location(&self, location: &'a Directive) -> Self {
        let holds = |block: &&Directive| block.tree().into_iter().any(|inner| std::ptr::eq(inner, location));
        let inwards = std::iter::successors(Some(self.0[1]), |block| block.children().iter().find(holds));
        Self([self.0[0]].into_iter().chain(inwards).collect())
    }

    fn innermost(&self) -> &'a Directive {
        self.0[self.0.len() - 1]
    }

    /// The directives called `name` that are in force here. They stay unmarked.
    fn all(&self, name: &str) -> Vec<&'a Directive> {
        let at = |block: &&'a Directive| block.children().iter().filter(|child| child.name == name).collect::<Vec<_>>();
        self.0.iter().rev().map(at).find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// The directive called `name` that is in force here, marked as dealt with.
    fn take(&self, name: &str) -> Option<&'a Directive> {
        self.all(name).first().map(|directive| directive.take())
    }

    fn is_on(&self, name: &str) -> bool {
        self.take(name).is_some_and(|flag| flag.arg(0).eq_ignore_ascii_case("on"))
    }
}

//! Holds src/ to ARCHITECTURE.md: a module imports only from those below it, and the files in a folder import one way.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::Peekable;

/// A module's path below the crate, or a path as it is written.
type ModulePath = Vec<String>;

/// Each file's module, with every path that its code outside tests names.
struct Sources(BTreeMap<ModulePath, Vec<ModulePath>>);

impl Sources {
    fn new<'a>(files: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let module = |name: &str| name.trim_end_matches(".rs").split('/').map(str::to_owned).collect();
        Self(files.into_iter().map(|(name, text)| (module(name), paths(text))).collect())
    }

    /// The file that defines what `from` calls `path`, through any `use` on the way. `None` outside the crate.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<ModulePath> {
        let mut at = from.to_vec();
        for (index, name) in path.iter().enumerate() {
            let child = [&at[..], std::slice::from_ref(name)].concat();
            match name.as_str() {
                "crate" => at.clear(),
                "super" => _ = at.pop(),
                "self" => {}
                _ if self.0.contains_key(&child) => at = child,
                _ if index == 0 => return None,
                _ => {
                    let mut reexports = self.0.get(&at)?.iter().filter(|used| used.last() == Some(name) && at != from);
                    return reexports.find_map(|used| self.resolve(&at, used)).or(Some(at));
                }
            }
        }
        Some(at)
    }

    /// For each folder, which of its entries imports which.
    fn imports(&self) -> BTreeMap<String, BTreeSet<(String, String)>> {
        let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
        for (from, paths) in &self.0 {
            for to in paths.iter().filter_map(|path| self.resolve(from, path)) {
                let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
                if let (Some(a), Some(b)) = (from.get(shared), to.get(shared)) {
                    imports.entry(from[..shared].join("/")).or_default().insert((a.clone(), b.clone()));
                }
            }
        }
        imports
    }

    /// The imports that lie on a circle, or between two.
    fn circles(&self) -> Vec<String> {
        let mut found = Vec::new();
        for (folder, mut edges) in self.imports() {
            loop {
                let before = edges.clone();
                edges.retain(|(a, b)| before.iter().any(|edge| edge.1 == *a) && before.iter().any(|edge| edge.0 == *b));
                if edges == before {
                    break;
                }
            }
            found.extend(edges.iter().map(|(a, b)| format!("{folder}: {a} imports {b}")));
        }
        found
    }
}

/// Each path in a file, with the braces of a `use` multiplied out.
fn paths(text: &str) -> Vec<ModulePath> {
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: Vec<_> = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let spaced =
        ["::", "{", "}", ",", ";"].iter().fold(code.join(" "), |code, mark| code.replace(mark, &format!(" {mark} ")));
    let words = spaced.split(|c: char| !c.is_alphanumeric() && !"_:{},;".contains(c));
    let mut words = words.filter(|word| !word.is_empty()).peekable();
    let mut found = Vec::new();
    while words.peek().is_some() {
        read_path(Vec::new(), &mut words, &mut found);
    }
    found.retain(|path| path.len() > 1);
    found
}

fn read_path<'a>(
    mut path: ModulePath,
    words: &mut Peekable<impl Iterator<Item = &'a str>>,
    found: &mut Vec<ModulePath>,
) {
    while let Some(word) = words.next() {
        if word == "{" && !path.is_empty() {
            while words.peek().is_some() && words.next_if_eq(&"}").is_none() {
                if words.next_if_eq(&",").is_none() {
                    read_path(path.clone(), words, found);
                }
            }
            return;
        }
        path.push(word.to_owned());
        if words.next_if_eq(&"::").is_none() {
            return found.push(path);
        }
    }
}

fn sources() -> Sources {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/src/");
    let files = glob::glob(&format!("{}**/*.rs", glob::Pattern::escape(root))).unwrap().map(Result::unwrap);
    let files: Vec<_> = files
        .map(|path| (path.strip_prefix(root).unwrap().display().to_string(), std::fs::read_to_string(&path).unwrap()))
        .filter(|(name, _)| !name.contains("tests") && !["lib.rs", "main.rs", "internals.rs"].contains(&name.as_str()))
        .collect();
    assert!(files.len() > 100);
    Sources::new(files.iter().map(|(name, text)| (name.as_str(), text.as_str())))
}

#[test]
fn the_files_in_each_folder_import_one_way() {
    let circles = sources().circles();
    assert!(circles.is_empty(), "move what these share into a file of its own: {circles:#?}");
}

#[test]
fn a_module_imports_only_from_those_below_it() {
    let rows = include_str!("../ARCHITECTURE.md").lines().filter(|line| line.starts_with("| `"));
    let names: Vec<_> = rows.map(|row| row.split('|').nth(1).unwrap()).collect();
    let row = |module: &str| {
        let row = names.iter().position(|names| names.contains(&format!("`{module}`")));
        row.unwrap_or_else(|| panic!("ARCHITECTURE.md does not list {module}"))
    };
    let upwards: Vec<_> = sources().imports()[""].iter().filter(|(from, to)| row(from) >= row(to)).cloned().collect();
    assert_eq!(upwards, []);
}

#[test]
fn a_circle_is_found_through_braces_a_reexport_and_a_path_in_code() {
    let sources = |last| {
        Sources::new([
            ("m.rs", "pub use b::{self, Thing};"),
            ("m/a.rs", "use super::{Thing, d::{X, Y}};"),
            ("m/b.rs", "fn f() { crate::m::c::g(); }"),
            ("m/c.rs", ""),
            ("m/c/inner.rs", last),
            ("m/d.rs", ""),
        ])
    };
    assert_eq!(sources("use super::super::a::Z;").circles(), ["m: a imports b", "m: b imports c", "m: c imports a"]);
    assert_eq!(sources("// use super::super::a::Z;").circles(), [""; 0]);
}

//! `live_paths`: the paths at which apilb itself answers a health check.

use super::table::Table;
use super::value::Value;

/// A final `*` makes a prefix.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LivePaths(Vec<String>);

impl LivePaths {
    pub(super) fn read(table: &Table<'_>) -> Self {
        let paths = table.get("live_paths").map(Value::list).unwrap_or_default();
        Self(paths.iter().filter_map(Value::url_path).map(|path| path.path().to_owned()).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, path: &str) -> bool {
        self.0.iter().any(|live| live.strip_suffix('*').map_or(live == path, |prefix| path.starts_with(prefix)))
    }
}

//! A watch's query: what the client asked for, and how to ask for the rest of it.

use std::time::Duration;

use http::Uri;

use super::ResourceVersion;
use crate::k8s::parameters::{flag, parameter, rewrite};

#[derive(Clone, Copy, Debug)]
pub struct WatchQuery {
    pub start: Start,
    pub wants_bookmarks: bool,
    pub timeout: Option<Duration>,
    /// It has a `shardSelector`. An apiserver with that feature off ignores it and sends every shard's events.
    pub(crate) is_sharded: bool,
    /// It can never have more than one object. That takes the path too, so `RequestInfo` sets it.
    pub(crate) is_of_one_object: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    After(ResourceVersion),
    /// With an ADDED event for each object, in no order, and nothing that marks their end.
    CurrentState,
    /// The same, ended by a marked bookmark.
    StreamingList,
    /// After a version that is no number.
    Unordered,
}

impl WatchQuery {
    pub fn of(uri: &Uri) -> Self {
        let start = match parameter(uri, "resourceVersion").as_deref() {
            _ if flag(uri, "sendInitialEvents") => Start::StreamingList,
            None | Some("" | "0") => Start::CurrentState,
            Some(version) => ResourceVersion::parse(version.as_bytes()).map_or(Start::Unordered, Start::After),
        };
        let seconds = parameter(uri, "timeoutSeconds").and_then(|text| text.parse::<u32>().ok());
        let timeout = seconds.filter(|seconds| *seconds > 0).map(|seconds| Duration::from_secs(seconds.into()));
        let is_sharded = parameter(uri, "shardSelector").is_some_and(|selector| !selector.is_empty());
        Self { start, wants_bookmarks: flag(uri, "allowWatchBookmarks"), timeout, is_sharded, is_of_one_object: false }
    }

    /// Also after a version that we cannot read: an apiserver takes `00` for 0.
    pub fn may_have_initial_events(&self) -> bool {
        !matches!(self.start, Start::After(_))
    }

    /// The first request with bookmarks added, if it lacks them and they would give it a resume point.
    pub fn with_bookmarks(&self, uri: &Uri) -> Option<Uri> {
        if self.wants_bookmarks || !matches!(self.start, Start::After(_) | Start::CurrentState) {
            return None;
        }
        rewrite(uri, &["allowWatchBookmarks"], "allowWatchBookmarks=true")
    }

    /// Whether bookmarks can turn it into a streaming list (`SetListOptionsDefaults`). Its closing bookmark is the
    /// resume point that we want, but an apiserver may refuse it, compress it, or not serve it as a Table.
    pub(crate) fn may_become_streaming_list(&self) -> bool {
        self.start == Start::CurrentState
    }
}

/// How a client's watch is opened again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reopening {
    After {
        version: ResourceVersion,
        bookmarks: bool,
    },
    /// From the cache, however old: any later change then follows as an event.
    CurrentState {
        bookmarks: bool,
    },
    /// As the client sent it, but for the time that is left.
    Unchanged,
}

impl Reopening {
    /// None if the URL would be too long.
    pub fn uri(self, uri: &Uri, timeout: Option<Duration>) -> Option<Uri> {
        let timeout = timeout.map(|timeout| format!("timeoutSeconds={}", timeout.as_millis().div_ceil(1000).max(1)));
        let (version, bookmarks) = match (self, &timeout) {
            (Self::After { version, bookmarks }, _) => (version.0, bookmarks),
            (Self::CurrentState { bookmarks }, _) => (0, bookmarks),
            (Self::Unchanged, Some(timeout)) => return rewrite(uri, &["timeoutSeconds"], timeout),
            (Self::Unchanged, None) => return Some(uri.clone()),
        };
        let mut added = format!("resourceVersion={version}&allowWatchBookmarks={bookmarks}");
        added.extend(timeout.iter().flat_map(|timeout| ["&", timeout]));
        let dropped =
            ["resourceVersion", "resourceVersionMatch", "sendInitialEvents", "allowWatchBookmarks", "timeoutSeconds"];
        rewrite(uri, &dropped, &added)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resuming_keeps_selectors_and_drops_the_initial_list() {
        let uri = "https://a/api/v1/pods?watch=1&labelSelector=a%3Db&sendInitialEvents=true\
                   &resourceVersionMatch=NotOlderThan&resource%56ersion=3&timeoutSeconds=300";
        assert_eq!(
            Reopening::After { version: ResourceVersion(9), bookmarks: true }
                .uri(&uri.parse().unwrap(), Some(Duration::from_millis(41_200)))
                .unwrap(),
            "https://a/api/v1/pods?watch=1&labelSelector=a%3Db&resourceVersion=9&allowWatchBookmarks=true&timeoutSeconds=42"
        );
    }

    #[test]
    fn bookmarks_are_added_where_they_give_a_resume_point() {
        let added = |query: &str| {
            let uri = format!("/api/v1/pods?watch=1{query}").parse().unwrap();
            WatchQuery::of(&uri).with_bookmarks(&uri).is_some()
        };
        for query in ["", "&resourceVersion=0", "&resourceVersion=7", "&resourceVersion=7&allowWatchBookmarks=false"] {
            assert!(added(query), "{query}");
        }
        for query in ["&allowWatchBookmarks=1", "&resourceVersion=00", "&resourceVersion=7&sendInitialEvents=true"] {
            assert!(!added(query), "{query}");
        }
    }
}

//! A watch: the current state if it is asked for, then each change, with bookmarks when a real apiserver sends them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, stream};
use serde_json::json;
use tokio::sync::watch::Receiver;
use tokio::time::{Instant, sleep_until};

use super::reply::ApiError;
use super::request::{QueryParams, ResponseFormat};
use super::selector::Selector;
use super::store::{Object, Store, StoreChange, StoreState};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(60);
const BOOKMARK_BEFORE_END: Duration = Duration::from_secs(2);
/// A watch that is far behind catches up in chunks of about this size.
const CHUNK_BYTES: usize = 32 << 10;

pub(crate) struct Watcher {
    state: Receiver<StoreState>,
    selector: Selector,
    view: ResponseFormat,
    initial: std::vec::IntoIter<Arc<Object>>,
    /// A streaming list ends its initial events with a bookmark.
    initial_bookmark: bool,
    /// The version of the last change that was sent or skipped.
    version: u64,
    next_bookmark: Option<Instant>,
    end: Instant,
}

impl Watcher {
    pub(crate) fn new(
        store: &Store,
        selector: Selector,
        view: ResponseFormat,
        query: &QueryParams,
    ) -> Result<Self, ApiError> {
        let from = query.number::<u64>("resourceVersion")?.filter(|&version| version != 0);
        let seconds = query.number::<u32>("timeoutSeconds")?.filter(|&seconds| seconds != 0);
        let end = Instant::now() + seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.into()));
        let (streaming_list, bookmarks) = (query.flag("sendInitialEvents"), query.flag("allowWatchBookmarks"));
        let state = store.subscribe();
        let (version, initial) = match (from, &*state.borrow()) {
            (Some(version), _) if !streaming_list => (version, Vec::new()),
            (_, now) => (now.version, now.objects().filter(|object| selector.matches(object)).cloned().collect()),
        };
        Ok(Self {
            state,
            selector,
            view,
            initial: initial.into_iter(),
            initial_bookmark: streaming_list && bookmarks,
            version,
            next_bookmark: if bookmarks { next_bookmark(end) } else { None },
            end,
        })
    }

    pub(crate) fn into_stream(self) -> impl Stream<Item = Bytes> {
        stream::unfold(self, |mut watch| async move { Some((watch.next().await?.into(), watch)) })
    }

    async fn next(&mut self) -> Option<String> {
        if let Some(object) = self.initial.next() {
            return Some(self.event("ADDED", &object));
        }
        if std::mem::take(&mut self.initial_bookmark) {
            return Some(self.bookmark(json!({ "k8s.io/initial-events-end": "true" })));
        }
        while Instant::now() < self.end {
            match self.changes() {
                Ok(events) if events.is_empty() => {}
                Ok(events) => return Some(events),
                Err(status) => {
                    self.end = Instant::now();
                    return Some(line("ERROR", &status.to_json().to_string()));
                }
            }
            if self.next_bookmark.is_some_and(|due| due <= Instant::now()) {
                self.next_bookmark = next_bookmark(self.end);
                return Some(self.bookmark(json!({})));
            }
            tokio::select! {
                changed = self.state.changed() => changed.ok()?,
                () = sleep_until(self.next_bookmark.unwrap_or(self.end)) => {}
            }
        }
        None
    }

    fn changes(&mut self) -> Result<String, ApiError> {
        self.state.mark_unchanged();
        let mut events = String::new();
        for StoreChange { before, after, deleted } in self.state.borrow().changes_after(self.version)? {
            // An object that enters or leaves the selection is added or deleted, as far as this watch can tell.
            let was = before.as_ref().is_some_and(|before| self.selector.matches(before));
            match (was, !deleted && self.selector.matches(after)) {
                (false, true) => events += &self.event("ADDED", after),
                (true, true) => events += &self.event("MODIFIED", after),
                (true, false) => events += &self.event("DELETED", after),
                (false, false) => {}
            }
            self.version = after.version;
            if events.len() > CHUNK_BYTES {
                break;
            }
        }
        Ok(events)
    }

    fn event(&self, kind: &str, object: &Object) -> String {
        match self.view {
            ResponseFormat::Objects => line(kind, &object.json),
            ResponseFormat::Table => {
                line(kind, &self.selector.resource.table(object.version, [&object.value]).to_string())
            }
        }
    }

    fn bookmark(&self, annotations: serde_json::Value) -> String {
        let metadata = json!({ "resourceVersion": self.version.to_string(), "annotations": annotations });
        let object = json!({ "kind": self.selector.resource.kind(), "apiVersion": "v1", "metadata": metadata });
        let shown = match self.view {
            ResponseFormat::Objects => object,
            ResponseFormat::Table => self.selector.resource.table(self.version, [&object]),
        };
        line("BOOKMARK", &shown.to_string())
    }
}

fn next_bookmark(end: Instant) -> Option<Instant> {
    let now = Instant::now();
    end.checked_sub(BOOKMARK_BEFORE_END).filter(|&last| last > now).map(|last| last.min(now + BOOKMARK_INTERVAL))
}

fn line(kind: &str, object: &str) -> String {
    format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n")
}

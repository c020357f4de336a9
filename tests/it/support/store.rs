//! The mocks' shared history, and the watches that they serve from it, with the real apiserver's habits.

use super::{Body, Counted, Mock, Seen, pipe, response};
use http::Response;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

/// A watch from the revision at which each store starts.
pub const PODS: &str = "/api/v1/pods?watch=true&resourceVersion=100";
pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
pub const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

pub struct Store(watch::Sender<History>);

struct History {
    revision: u64,
    changes: Vec<Change>,
    bookmarks: u64,
}

#[derive(Clone)]
struct Change {
    revision: u64,
    kind: &'static str,
    resource: String,
    name: String,
}

impl Default for Store {
    fn default() -> Store {
        Store(watch::Sender::new(History { revision: 100, changes: Vec::new(), bookmarks: 0 }))
    }
}

impl Store {
    pub fn revision(&self) -> u64 {
        self.0.borrow().revision
    }

    /// Creates or modifies an object, and returns the new revision. A watch's resource is its path's last segment.
    pub fn put(&self, resource: &str, name: &str) -> u64 {
        let mut revision = 0;
        self.0.send_modify(|history| {
            let exists = history.changes.iter().rev().any(|change| change.resource == resource && change.name == name);
            let kind = if exists { "MODIFIED" } else { "ADDED" };
            history.revision += 1;
            revision = history.revision;
            history.changes.push(Change { revision, kind, resource: resource.into(), name: name.into() });
        });
        revision
    }

    /// Sends a bookmark on each watch that allows them, as the apiserver does about once a minute.
    pub fn bookmark(&self) {
        self.0.send_modify(|history| history.bookmarks += 1);
    }
}

pub fn watch(mock: &Arc<Mock>, seen: &Seen) -> Response<Body> {
    let accept = seen.values("accept").join(",");
    let mut encoder = Encoder { protobuf: accept.contains(PROTOBUF), table: accept.contains("as=Table"), first: true };
    let content_type = if encoder.protobuf { format!("{PROTOBUF};stream=watch") } else { "application/json".into() };
    let resource = seen.path().rsplit('/').next().unwrap().to_owned();
    let from = seen.query("resourceVersion").and_then(|version| version.parse::<u64>().ok()).filter(|from| *from > 0);
    let initial_events = seen.query("sendInitialEvents").as_deref() == Some("true");
    let bookmarks = seen.query("allowWatchBookmarks").as_deref() == Some("true");
    let timeout = seen.query("timeoutSeconds").map_or(3600, |seconds| seconds.parse().unwrap());
    let end = Instant::now() + Duration::from_secs(timeout);
    let mut last_bookmark = (bookmarks && timeout >= 3).then(|| end - Duration::from_secs(2));

    let (mock, mut history, (feed, body)) = (mock.clone(), mock.store.0.subscribe(), pipe());
    let (mut sent, mut bookmarks_sent) = {
        let history = history.borrow();
        (from.filter(|_| !initial_events).unwrap_or(history.revision), history.bookmarks)
    };
    let open = Counted::new(&mock.watches);
    tokio::spawn(async move {
        let _open = open;
        let mut ended = std::pin::pin!(mock.end_watches.notified());
        let mut due = Vec::new();
        if sent < mock.history_start.load(SeqCst) {
            feed.send(encoder.gone(sent)).await;
            return;
        }
        if from.is_none() || initial_events {
            // By name, so the versions of these first events do not rise.
            let changes = history.borrow().changes.clone();
            let state = changes.iter().filter(|change| change.resource == resource && change.revision <= sent);
            let state: BTreeMap<_, _> = state.map(|change| (&change.name, change.revision)).collect();
            due.extend(state.iter().map(|(name, revision)| encoder.event("ADDED", name, *revision)));
            due.extend(initial_events.then(|| end_of_initial_events(sent)));
        }
        let mut bookmark_due = false;
        loop {
            {
                let history = history.borrow_and_update();
                let new = &history.changes[history.changes.partition_point(|change| change.revision <= sent)..];
                let new = new.iter().filter(|change| change.resource == resource);
                due.extend(new.map(|change| encoder.event(change.kind, &change.name, change.revision)));
                sent = sent.max(history.revision);
                bookmark_due |= std::mem::replace(&mut bookmarks_sent, history.bookmarks) != history.bookmarks;
            }
            due.extend((std::mem::take(&mut bookmark_due) && bookmarks).then(|| encoder.event("BOOKMARK", "", sent)));
            for event in due.drain(..) {
                feed.send(event).await;
            }
            tokio::select! {
                biased;
                () = feed.closed() => return,
                () = &mut ended => return,
                _ = history.changed() => {}
                () = sleep_until(last_bookmark.unwrap_or(end)) => match last_bookmark.take() {
                    Some(_) => bookmark_due = true,
                    None => return,
                },
            }
        }
    });
    response(200, &[("content-type", &content_type), ("x-backend", &seen.backend.to_string())], body)
}

struct Encoder {
    protobuf: bool,
    table: bool,
    first: bool,
}

impl Encoder {
    fn event(&mut self, kind: &str, name: &str, revision: u64) -> Vec<u8> {
        if self.protobuf {
            return protobuf_event(kind, name, revision);
        }
        if !self.table {
            return json_event(kind, name, revision).into_bytes();
        }
        let columns = if std::mem::take(&mut self.first) { json!([{"name": "Name"}]) } else { Value::Null };
        let metadata = json!({"resourceVersion": revision.to_string()});
        let row = json!({"cells": [name], "object": {"kind": "PartialObjectMetadata", "metadata": metadata}});
        let table = format!(r#""metadata":{metadata},"columnDefinitions":{columns},"rows":[{row}]"#);
        format!("{{\"type\":\"{kind}\",\"object\":{{\"kind\":\"Table\",\"apiVersion\":\"meta.k8s.io/v1\",{table}}}}}\n")
            .into()
    }

    fn gone(&self, from: u64) -> Vec<u8> {
        let message = format!("too old resource version: {from}");
        if self.protobuf {
            let code = vec![6 << 3, 0x9a, 3];
            let status = [field(1, ""), field(2, "Failure"), field(3, message), field(4, "Expired"), code];
            return protobuf_frame("ERROR", "Status", &status.concat());
        }
        let status = json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "message": message, "reason": "Expired", "code": 410});
        format!("{{\"type\":\"ERROR\",\"object\":{status}}}\n").into()
    }
}

pub fn json_event(kind: &str, name: &str, version: impl std::fmt::Display) -> String {
    let metadata = json!({"name": name, "resourceVersion": version.to_string()});
    format!("{{\"type\":\"{kind}\",\"object\":{{\"kind\":\"Pod\",\"apiVersion\":\"v1\",\"metadata\":{metadata}}}}}\n")
}

/// In JSON only.
fn end_of_initial_events(revision: u64) -> Vec<u8> {
    let metadata =
        json!({"resourceVersion": revision.to_string(), "annotations": {"k8s.io/initial-events-end": "true"}});
    format!("{}\n", json!({"type": "BOOKMARK", "object": {"kind": "Pod", "metadata": metadata}})).into()
}

pub fn protobuf_event(kind: &str, name: &str, revision: u64) -> Vec<u8> {
    protobuf_frame(kind, "Pod", &field(1, [field(1, name), field(6, revision.to_string())].concat()))
}

fn protobuf_frame(kind: &str, object_kind: &str, object: &[u8]) -> Vec<u8> {
    let wrapped = [b"k8s\0".to_vec(), field(1, [field(1, "v1"), field(2, object_kind)].concat()), field(2, object)];
    let event = [field(1, kind), field(2, field(1, wrapped.concat()))].concat();
    [&(event.len() as u32).to_be_bytes()[..], &event].concat()
}

/// A length-delimited field, under 16 KiB.
fn field(number: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    let content = content.as_ref();
    let length = match content.len() {
        short @ ..128 => vec![short as u8],
        long => vec![long as u8 | 0x80, (long >> 7) as u8],
    };
    [&[number << 3 | 2][..], &length, content].concat()
}

/// The resourceVersion of a JSON event.
#[track_caller]
pub fn version_of(event: Option<Value>) -> u64 {
    let event = event.expect("the watch ended");
    let version = event["object"]["metadata"]["resourceVersion"].as_str();
    version.and_then(|version| version.parse().ok()).unwrap_or_else(|| panic!("no version in {event}"))
}

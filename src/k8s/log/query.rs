//! A log's query: whether it can move, and how to ask for the rest of it.

use http::Uri;

use crate::k8s::parameters::{flag, parameter, rewrite};
use crate::k8s::request::{Class, RequestInfo};

#[derive(Clone, Copy, Debug)]
pub(crate) struct LogQuery {
    pub wants_timestamps: bool,
    /// `tailLines`. With it, the log may begin among lines that share a timestamp.
    pub tail: Option<u64>,
}

/// How much of the file's end is searched for the client's place.
///
/// Not by `sinceTime`: that filters every later line too, so it would drop any that is out of order, and all of them
/// after the node's clock is set back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Window {
    Lines(u32),
    Whole,
}

impl Window {
    /// In the order in which they are tried. A file holds up to 10 MiB by default.
    pub(crate) const ALL: [Self; 3] = [Self::Lines(200), Self::Lines(10_000), Self::Whole];
}

impl LogQuery {
    /// None for any request but a followed log that can be resumed.
    pub(crate) fn of(info: &RequestInfo, uri: &Uri) -> Option<Self> {
        let is_log = (info.group(), info.resource(), info.subresource()) == ("", "pods", "log");
        let is_movable = is_log
            && info.class == Class::Stream
            && info.is_plain_read()
            && flag(uri, "follow")
            // That names another container after each restart.
            && !flag(uri, "previous")
            // That would count our timestamps.
            && parameter(uri, "limitBytes").is_none()
            // Stdout or stderr alone cannot be had with `tailLines`.
            && parameter(uri, "stream").is_none_or(|stream| stream == "All");
        is_movable.then(|| Self {
            wants_timestamps: flag(uri, "timestamps"),
            tail: parameter(uri, "tailLines").map(|count| count.parse().unwrap_or(0)),
        })
    }

    /// The first request. None if the URL would be too long.
    pub(crate) fn with_timestamps(&self, uri: &Uri) -> Option<Uri> {
        if self.wants_timestamps { Some(uri.clone()) } else { rewrite(uri, &["timestamps"], "timestamps=true") }
    }

    /// The client's own request, with a tail that reaches back over this many lines.
    pub(crate) fn resent(&self, uri: &Uri, lines: u64) -> Option<Uri> {
        match self.tail {
            Some(tail) if tail < lines => rewrite(uri, &["tailLines"], &format!("tailLines={lines}")),
            _ => Some(uri.clone()),
        }
    }
}

impl Window {
    /// The client's `sinceTime` still holds. Its `sinceSeconds` would now mean a later time.
    pub(crate) fn uri(self, uri: &Uri) -> Option<Uri> {
        let added = match self {
            Self::Lines(count) => format!("timestamps=true&tailLines={count}"),
            Self::Whole => "timestamps=true".into(),
        };
        rewrite(uri, &["timestamps", "tailLines", "sinceSeconds"], &added)
    }
}

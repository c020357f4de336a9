//! Any request is classified without a panic, and a resumed watch is the same watch from the version asked for.

use apilb::internals::request::RequestInfo;
use apilb::internals::watch::{Reopening, ResourceVersion, WatchQuery};
use http::{Method, Uri};

pub(super) fn run(data: &[u8]) {
    let Ok(uri) = Uri::try_from(data) else { return };
    let class = RequestInfo::new(&Method::GET, &uri, false).class;
    assert!(!RequestInfo::new(&Method::POST, &uri, false).is_plain_read());
    if !uri.path().starts_with('/') {
        return;
    }
    if let Some(marked) = WatchQuery::of(&uri).with_bookmarks(&uri) {
        assert!(WatchQuery::of(&marked).wants_bookmarks);
    }
    if let Some(resumed) = (Reopening::After { version: ResourceVersion(7), bookmarks: true }).uri(&uri, None) {
        assert_eq!(resumed.path(), uri.path());
        assert!(RequestInfo::new(&Method::GET, &resumed, false).class == class);
        let cursor = apilb::internals::watch::Cursor::new(&WatchQuery::of(&resumed), false);
        assert_eq!(cursor.resume_point().map(|point| point.version), Some(ResourceVersion(7)));
    }
}

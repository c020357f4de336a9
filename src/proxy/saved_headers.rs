//! The headers that a connection's watches and logs keep for their moves.
//!
//! A client sends the same few with each, and its token alone can be a kilobyte. So equal ones share one copy.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderName, HeaderValue};

/// A controller's watches differ in their Accept: protobuf, JSON, or metadata alone.
const REMEMBERED: usize = 4;

/// The copies that were made last, for as long as a stream has them.
#[derive(Default)]
pub(crate) struct SavedHeaders(RefCell<[Weak<HeaderMap>; REMEMBERED]>);

impl SavedHeaders {
    /// A copy, since the headers themselves would keep the buffers that they were read into.
    pub(crate) fn save(&self, sent: &HeaderMap) -> Rc<HeaderMap> {
        let mut latest = self.0.borrow_mut();
        if let Some(copy) = latest.iter().filter_map(Weak::upgrade).find(|copy| is_copy_of(copy, sent)) {
            return copy;
        }
        let mut copy = HeaderMap::with_capacity(sent.keys_len());
        for (name, value) in kept(sent) {
            copy.append(name, HeaderValue::from_bytes(value.as_bytes()).unwrap_or_else(|_| value.clone()));
        }
        let copy = Rc::new(copy);
        latest.rotate_right(1);
        latest[0] = Rc::downgrade(&copy);
        copy
    }
}

/// We read the answer, so compressing it would only cost both sides.
fn kept(sent: &HeaderMap) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
    sent.iter().filter(|(name, _)| *name != ACCEPT_ENCODING)
}

/// In constant time, since a gateway's connection carries many users' tokens.
fn is_copy_of(copy: &HeaderMap, sent: &HeaderMap) -> bool {
    copy.len() == kept(sent).count()
        && copy.iter().zip(kept(sent)).all(|(ours, theirs)| {
            ours.0 == theirs.0 && verify_slices_are_equal(ours.1.as_bytes(), theirs.1.as_bytes()).is_ok()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(fields: &[(&str, &str)]) -> HeaderMap {
        fields.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn each_stream_gets_exactly_its_own_headers() {
        let names = ["authorization", "impersonate-user", "impersonate-group", "accept-encoding"];
        let (mut random, saved, mut held) = (fastrand::Rng::with_seed(1), SavedHeaders::default(), Vec::new());
        for _ in 0..5000 {
            let mut fields = Vec::new();
            for _ in 0..random.usize(..4) {
                fields.push((random.choice(names).unwrap(), random.choice(["a", "b", "ab"]).unwrap()));
            }
            held.push(saved.save(&headers(&fields)));
            fields.retain(|(name, _)| *name != "accept-encoding");
            assert_eq!(**held.last().unwrap(), headers(&fields));
        }
    }

    #[test]
    fn equal_headers_share_a_copy_that_ends_with_its_last_stream() {
        let saved = SavedHeaders::default();
        let save = |accept| saved.save(&headers(&[("authorization", "Bearer a"), ("accept", accept)]));
        let [first, other, second] = ["application/json", "application/cbor", "application/json"].map(save);
        assert!(Rc::ptr_eq(&first, &second) && !Rc::ptr_eq(&first, &other));
        let copy = Rc::downgrade(&first);
        drop((first, second));
        assert!(copy.upgrade().is_none());
    }
}

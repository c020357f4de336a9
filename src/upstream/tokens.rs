//! Which bearer tokens have worked lately.
//!
//! One 401 makes an apiserver close the HTTP/2 connection that it came on, so only these tokens share connections.
//! The set grants nothing: the apiserver still judges each request.

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const SETS: usize = 16 * 1024;
const WAYS: usize = 4;

/// A fixed table of keyed hashes, in which a new token pushes out a random neighbour.
pub struct Tokens {
    key: RandomState,
    table: OnceLock<Box<[[AtomicU64; WAYS]]>>,
}

impl Tokens {
    pub fn new() -> Self {
        Self { key: RandomState::new(), table: OnceLock::new() }
    }

    /// Never 0, which marks a free place.
    pub fn hash(&self, token: &[u8]) -> u64 {
        self.key.hash_one(token).max(1)
    }

    pub fn contains(&self, hash: u64) -> bool {
        self.places(hash).iter().any(|place| place.load(Relaxed) == hash)
    }

    pub fn insert(&self, hash: u64) {
        if !self.contains(hash) {
            let places = self.places(hash);
            let free = places.iter().find(|place| place.load(Relaxed) == 0);
            free.unwrap_or(&places[fastrand::usize(..WAYS)]).store(hash, Relaxed);
        }
    }

    pub fn remove(&self, hash: u64) {
        for place in self.places(hash) {
            let _ = place.compare_exchange(hash, 0, Relaxed, Relaxed);
        }
    }

    fn places(&self, hash: u64) -> &[AtomicU64; WAYS] {
        &self.table.get_or_init(|| (0..SETS).map(|_| Default::default()).collect())[hash as usize % SETS]
    }
}

//! Which bearer tokens have worked lately.
//!
//! One 401 makes an apiserver close the HTTP/2 connection that it came on, so only these tokens share connections.
//! The set grants nothing: the apiserver still judges each request.

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const PAGES: usize = 128;
const SETS_PER_PAGE: usize = 128;
const WAYS: usize = 4;

type Set = [AtomicU64; WAYS];

/// A token's hash under the table's secret key. Never 0, which marks a free entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TokenHash(u64);

/// A set-associative cache with random eviction.
pub(crate) struct ProvenTokens {
    key: RandomState,
    /// Each is allocated on first use, since most clusters have few tokens.
    pages: Box<[OnceLock<Box<[Set]>>]>,
}

impl ProvenTokens {
    pub(crate) fn new() -> Self {
        Self { key: RandomState::new(), pages: (0..PAGES).map(|_| OnceLock::new()).collect() }
    }

    pub(crate) fn hash(&self, token: &[u8]) -> TokenHash {
        TokenHash(self.key.hash_one(token).max(1))
    }

    pub(crate) fn contains(&self, TokenHash(hash): TokenHash) -> bool {
        self.set(hash).iter().any(|entry| entry.load(Relaxed) == hash)
    }

    pub(crate) fn insert(&self, token @ TokenHash(hash): TokenHash) {
        if !self.contains(token) {
            let set = self.set(hash);
            let free = set.iter().find(|entry| entry.load(Relaxed) == 0);
            free.unwrap_or(&set[fastrand::usize(..WAYS)]).store(hash, Relaxed);
        }
    }

    pub(crate) fn remove(&self, TokenHash(hash): TokenHash) {
        for entry in self.set(hash) {
            let _ = entry.compare_exchange(hash, 0, Relaxed, Relaxed);
        }
    }

    fn set(&self, hash: u64) -> &Set {
        let page = &self.pages[hash as usize / SETS_PER_PAGE % PAGES];
        &page.get_or_init(|| (0..SETS_PER_PAGE).map(|_| Set::default()).collect())[hash as usize % SETS_PER_PAGE]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_room_for_a_large_clusters_tokens() {
        let tokens = ProvenTokens::new();
        let all = || (1..=(PAGES * SETS_PER_PAGE * WAYS) as u64).map(TokenHash);
        all().for_each(|token| tokens.insert(token));
        tokens.remove(TokenHash(700));
        assert_eq!(Vec::from_iter(all().filter(|token| !tokens.contains(*token))), [TokenHash(700)]);
    }
}

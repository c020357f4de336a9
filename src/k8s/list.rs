//! Which reads ask for the same thing, and so cost about the same.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::LazyLock;

use http::header::ACCEPT;
use http::request::Parts;

use super::parameters;
use super::request::Verb;

/// Secret, so that no client can make its request collide with another's.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// A hash of a client and of what it reads.
pub(crate) fn read_key(client: &impl Hash, verb: Verb, head: &Parts) -> u64 {
    let mut key = HASHER.build_hasher();
    (client, head.uri.path()).hash(&mut key);
    if verb != Verb::Get {
        // It can ask for a table, or for metadata alone.
        head.headers.get(ACCEPT).hash(&mut key);
        for (name, value) in parameters::all(&head.uri) {
            match &*name {
                "timeout" | "timeoutSeconds" | "continue" => {}
                // Version 0 is served from the cache, whole, whatever the limit.
                "resourceVersion" => (name, value.is_empty(), value == "0").hash(&mut key),
                _ => (name, value).hash(&mut key),
            }
        }
    }
    key.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(client: &str, verb: Verb, target: &str) -> u64 {
        read_key(&client, verb, &http::Request::get(target).body(()).unwrap().into_parts().0)
    }

    #[test]
    fn a_key_changes_with_the_client_and_with_what_changes_the_cost() {
        let usual = key("a", Verb::List, "/pods?limit=50&resourceVersion=5");
        assert_eq!(key("a", Verb::List, "/pods?limit=50&resourceVersion=6&timeout=1s&continue=x"), usual);
        assert_ne!(key("b", Verb::List, "/pods?limit=50&resourceVersion=5"), usual);
        for other in ["/pods?limit=500&resourceVersion=5", "/pods?limit=50&resourceVersion=0", "/nodes?limit=50"] {
            assert_ne!(key("a", Verb::List, other), usual, "{other}");
        }
        assert_eq!(key("a", Verb::Get, "/metrics?junk=1"), key("a", Verb::Get, "/metrics"));
    }
}

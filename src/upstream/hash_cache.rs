//! A table of fixed size, for what is learnt about keys that clients choose.

const ENTRIES: usize = 8192;

/// A direct-mapped cache by hash. It takes no memory until it is used.
pub(super) struct HashCache<T>(Vec<Option<(u64, T)>>);

impl<T> Default for HashCache<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy> HashCache<T> {
    pub(super) fn get(&self, hash: u64) -> Option<T> {
        let (stored, value) = (*self.0.get(hash as usize % ENTRIES)?)?;
        (stored == hash).then_some(value)
    }

    pub(super) fn update(&mut self, hash: u64, change: impl FnOnce(Option<T>) -> T) -> T {
        let value = change(self.get(hash));
        self.0.resize(ENTRIES, None);
        self.0[hash as usize % ENTRIES] = Some((hash, value));
        value
    }
}

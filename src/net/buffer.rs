//! Byte buffers that are borrowed only while bytes are in flight, so that an idle stream holds none.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, ReadBuf};

/// Large enough that system calls are a small part of a bulk transfer, small enough to stay in the CPU's cache.
pub(crate) const BLOCK: usize = 128 * 1024;
/// A thread needs few blocks at once, since most go back within the poll that took them.
const SPARE_BLOCKS: usize = 16;

thread_local! {
    #[expect(clippy::vec_box, reason = "a buffer takes the box, and so is one pointer wide")]
    static SPARE: RefCell<Vec<Box<Storage>>> = const { RefCell::new(Vec::new()) };
}

/// Each spare block can keep a whole page of the allocator's, of several MiB, from going back to the system.
pub(crate) fn free_spare_blocks() {
    SPARE.take();
}

/// A queue of bytes, which has no storage while it is empty.
#[derive(Default)]
pub(crate) struct Buffer(Option<Box<Storage>>);

struct Storage {
    space: Box<[u8]>,
    filled: Range<usize>,
}

impl Buffer {
    pub(crate) fn bytes(&self) -> &[u8] {
        self.0.as_ref().map_or(&[], |storage| &storage.space[storage.filled.clone()])
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        self.0.as_mut().map_or(&mut [], |storage| &mut storage.space[storage.filled.clone()])
    }

    pub(crate) fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |storage| storage.filled.len())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Drops bytes from the front.
    pub(crate) fn consume(&mut self, count: usize) {
        match &mut self.0 {
            Some(storage) if count < storage.filled.len() => storage.filled.start += count,
            _ => self.0.take().into_iter().for_each(Storage::give_back),
        }
    }

    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.with_room(bytes.len()).push(bytes);
        }
    }

    /// Replaces everything from `at` on with `bytes`.
    pub(crate) fn replace_tail(&mut self, at: usize, bytes: &[u8]) {
        if let Some(Storage { filled, .. }) = self.0.as_deref_mut() {
            filled.end = filled.start + at.min(filled.len());
        }
        self.extend(bytes);
        self.consume(0);
    }

    /// Drops the bytes in `range`, and closes the gap.
    pub(crate) fn remove(&mut self, range: Range<usize>) {
        if let Some(Storage { space, filled }) = self.0.as_deref_mut() {
            space.copy_within(filled.start + range.end..filled.end, filled.start + range.start);
            filled.end -= range.len();
        }
        self.consume(0);
    }

    /// Appends what one read gives, and returns its length: 0 at the end of the stream.
    pub(crate) fn poll_read_from(
        &mut self,
        cx: &mut Context<'_>,
        reader: &mut (impl AsyncRead + Unpin),
    ) -> Poll<io::Result<usize>> {
        let Storage { space, filled } = self.with_room(1);
        let mut room = ReadBuf::new(&mut space[filled.end..]);
        let result = Pin::new(reader).poll_read(cx, &mut room);
        let count = room.filled().len();
        filled.end += count;
        self.consume(0);
        ready!(result)?;
        Poll::Ready(Ok(count))
    }

    /// For bytes that are about to wait on a peer: keeps them in storage of their own size.
    pub(crate) fn shrink(&mut self) {
        if self.0.as_ref().is_some_and(|storage| storage.filled.len() < storage.space.len() / 2) {
            self.move_to(Storage::new(self.len()));
        }
    }

    /// Storage with `wanted` bytes free. The caller must add bytes or call `consume`, since an empty buffer has none.
    fn with_room(&mut self, wanted: usize) -> &mut Storage {
        if self.0.as_ref().is_some_and(|storage| storage.space.len() - storage.filled.end < wanted) {
            self.move_to(Storage::borrow(self.len() + wanted));
        }
        self.0.get_or_insert_with(|| Storage::borrow(wanted))
    }

    fn move_to(&mut self, mut storage: Box<Storage>) {
        storage.push(self.bytes());
        self.0.replace(storage).into_iter().for_each(Storage::give_back);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.consume(usize::MAX);
    }
}

impl Storage {
    fn new(size: usize) -> Box<Self> {
        Box::new(Self { space: vec![0; size].into(), filled: 0..0 })
    }

    /// A block, or for more than that, storage with room to grow.
    fn borrow(size: usize) -> Box<Self> {
        let spare = if size <= BLOCK { SPARE.with_borrow_mut(Vec::pop) } else { None };
        spare.unwrap_or_else(|| Self::new(size.next_power_of_two().max(BLOCK)))
    }

    fn give_back(mut self: Box<Self>) {
        if self.space.len() == BLOCK {
            self.filled = 0..0;
            // Fails only while the thread ends.
            let _ = SPARE.try_with(|spare| {
                let mut spare = spare.borrow_mut();
                if spare.len() < SPARE_BLOCKS {
                    spare.push(self);
                }
            });
        }
    }

    fn push(&mut self, bytes: &[u8]) {
        self.space[self.filled.end..][..bytes.len()].copy_from_slice(bytes);
        self.filled.end += bytes.len();
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn it_holds_what_a_vector_would_and_no_storage_while_empty() {
        let (mut random, cx) = (fastrand::Rng::with_seed(1), &mut Context::from_waker(Waker::noop()));
        let source: Vec<_> = std::iter::repeat_with(|| random.u8(..)).take(3 * BLOCK).collect();
        // Two, so that each gets blocks that the other has used.
        let mut pairs: [(Buffer, Vec<u8>); 2] = Default::default();
        for _ in 0..5000 {
            let (buffer, expected) = &mut pairs[random.usize(..2)];
            let sizes = [0, 1, 100, BLOCK - 1, BLOCK, 2 * BLOCK, expected.len().min(2 * BLOCK)];
            let [at, length] = [(); 2].map(|()| random.choice(sizes).unwrap());
            let bytes = &source[random.usize(..BLOCK)..][..length];
            match random.u8(..7) {
                0 => {
                    buffer.extend(bytes);
                    expected.extend(bytes);
                }
                1 => {
                    let Poll::Ready(Ok(count)) = buffer.poll_read_from(cx, &mut &*bytes) else { panic!() };
                    assert_eq!(count == 0, bytes.is_empty());
                    expected.extend(&bytes[..count]);
                }
                2 => {
                    buffer.replace_tail(at, bytes);
                    expected.truncate(at);
                    expected.extend(bytes);
                }
                3 => buffer.shrink(),
                4 => {
                    let range = at.min(expected.len())..(at + length).min(expected.len());
                    buffer.remove(range.clone());
                    expected.drain(range);
                }
                _ => {
                    buffer.consume(at);
                    expected.drain(..at.min(expected.len()));
                }
            }
            assert!(buffer.bytes() == *expected);
            assert_eq!((buffer.len(), buffer.0.is_none()), (expected.len(), expected.is_empty()));
        }
    }
}

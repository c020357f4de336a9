//! What the targets share.

/// An input's first byte picks a variant, its second how the rest is cut into reads.
pub struct Input<'a> {
    pub variant: u8,
    pub piece: usize,
    pub bytes: &'a [u8],
}

impl<'a> Input<'a> {
    pub fn of(data: &'a [u8]) -> Option<Self> {
        let ([variant, piece], bytes) = data.split_first_chunk()?;
        (!bytes.is_empty()).then_some(Self { variant: *variant, piece: usize::from(*piece) + 1, bytes })
    }
}

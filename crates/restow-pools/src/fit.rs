//! What a caller asks of a pool.

/// What a block must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fit {
    pub(crate) size: u64,
    pub(crate) align: u64,
    pub(crate) owner: u32,
}

impl Fit {
    /// At least `size` bytes, and at least one.
    #[inline]
    pub const fn new(size: u64) -> Self {
        Self { size, align: 1, owner: 0 }
    }

    /// At an offset that is, through every move, a multiple of `align` rounded up to a power of two.
    #[inline]
    pub fn align(self, align: u64) -> Self {
        Self { align: align.checked_next_power_of_two().unwrap_or(1 << 63), ..self }
    }

    /// With a number of the caller's, which its [`Move`](restow_relocation::Move)s carry.
    #[inline]
    pub const fn owner(self, owner: u32) -> Self {
        Self { owner, ..self }
    }

    /// The same for another size.
    pub const fn resized(self, size: u64) -> Self {
        Self { size, ..self }
    }

    /// The bytes that it asks for.
    pub const fn size(&self) -> u64 {
        self.size
    }

    /// The number that [`owner`](Self::owner) gave it.
    pub const fn owned_by(&self) -> u32 {
        self.owner
    }

    /// The distance from one such block to the next, when they lie as close as their alignment allows.
    pub(crate) fn stride(self) -> u64 {
        self.size.checked_next_multiple_of(self.align).unwrap_or(u64::MAX)
    }
}

/// How far [`Pool::reserve`](crate::Pool::reserve) may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reach {
    /// It adds a page only if the layout would do so before anything else. It moves nothing.
    Slack,
    /// It moves, if the host allows, and grows as far as the host's limit.
    Limit,
    /// As [`Limit`](Self::Limit). But the stable layout refuses a weight or a small block that would lie in
    /// pieces too large for it, only because the host cannot take idle pieces back yet.
    Snug,
}

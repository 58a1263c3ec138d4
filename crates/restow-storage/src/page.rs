//! Pages, the requests for them, and ranges within them.

/// Names a page of one back end, which never gives the same id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub u64);

/// What memory is for. The back end chooses a memory type to suit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Memory {
    /// The device reads and writes it at full speed.
    #[default]
    Device,
    /// The host writes it in order, and a copy reads it once.
    Upload,
    /// A copy writes it, and the host reads it through its cache.
    Readback,
    /// The host writes a few bytes, and shaders read them as uniforms.
    Uniform,
}

impl Memory {
    /// Whether shaders use it directly, so that it may lie in the device's own heap, whose driver may
    /// [round pages up](crate::Limits::driver_size). The other kinds are staging for copies.
    pub fn may_lie_on_device(self) -> bool {
        matches!(self, Self::Device | Self::Uniform)
    }
}

/// A request for a page. Start from [`PageRequest::new`] and set the fields that differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PageRequest {
    /// The page's size: not 0, and a multiple of [`Limits::alignment`](crate::Limits::alignment).
    pub size: u64,
    /// What it is for.
    pub memory: Memory,
    /// Whether a page under [`Limits::min_page_size`](crate::Limits::min_page_size) may share a
    /// driver allocation with others of the same `memory`.
    pub may_share: bool,
    /// The most that this call may take from the driver. The back end answers
    /// [`StorageError::OutOfMemory`](crate::StorageError::OutOfMemory) rather than take more. A
    /// place in a driver allocation that it already holds takes nothing.
    pub room: u64,
}

impl PageRequest {
    /// A page with a driver allocation of its own.
    pub const fn new(size: u64, memory: Memory) -> Self {
        Self { size, memory, may_share: false, room: u64::MAX }
    }
}

/// A page that a back end has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// Its name in later calls.
    pub id: PageId,
    /// The driver allocation that it lies in.
    pub backing: Backing,
}

impl Page {
    /// A page that starts a driver allocation of `driver_size` bytes, and has it to itself.
    pub const fn new(id: PageId, driver_size: u64) -> Self {
        Self::shared(id, Backing { id: id.0, size: driver_size, offset: 0 })
    }

    /// A page within a driver allocation that others may share.
    pub const fn shared(id: PageId, backing: Backing) -> Self {
        Self { id, backing }
    }
}

/// Where a page lies in a driver allocation. The allocation goes back to the driver with the last
/// page in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backing {
    /// Names the driver allocation. Drawn from the same numbers as [`PageId`], and never reused.
    pub id: u64,
    /// The bytes that the driver gave.
    pub size: u64,
    /// Where the page starts in them.
    pub offset: u64,
}

/// Some bytes of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StorageRange {
    /// The page.
    pub page: PageId,
    /// The first byte.
    pub offset: u64,
    /// How many bytes.
    pub size: u64,
}

impl StorageRange {
    /// `size` bytes of `page`, from `offset`.
    pub const fn new(page: PageId, offset: u64, size: u64) -> Self {
        Self { page, offset, size }
    }

    /// One past the last byte. Saturates, so an overflowing range lies in no page.
    pub const fn end(&self) -> u64 {
        self.offset.saturating_add(self.size)
    }

    /// Whether the two ranges have a byte in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.page == other.page && self.offset.max(other.offset) < self.end().min(other.end())
    }
}

/// Joins ranges that follow one another in a page.
pub fn joined(ranges: impl Iterator<Item = StorageRange>) -> impl Iterator<Item = StorageRange> {
    let mut ranges = ranges.peekable();
    core::iter::from_fn(move || {
        let mut run = ranges.next()?;
        while let Some(next) =
            ranges.next_if(|next| next.page == run.page && next.offset == run.end())
        {
            run.size += next.size;
        }
        Some(run)
    })
}

//! The rules of a device that pools and planners respect.

/// What a back end can do. Start from [`Limits::new`] and set the fields that differ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Every allocation's offset and padded size is a multiple of this power of two. It covers the
    /// offset rules of bindings, and the atom of non-coherent memory.
    pub alignment: u64,
    /// A copy's offsets and size are multiples of this power of two, at most `alignment`.
    pub copy_alignment: u64,
    /// The smallest page worth a call to the driver, and the floor of the slack. Smaller pages are
    /// legal, and are used when a budget leaves no other way.
    pub min_page_size: u64,
    /// The driver rounds a page of device memory up to a multiple of this power of two. The compact
    /// layout sizes its pages so, and uses those bytes.
    pub page_granularity: u64,
    /// If this power of two is less than `page_granularity`, the driver rounds pages of up to
    /// `page_granularity` bytes only to a multiple of this.
    pub small_page_granularity: u64,
    /// The largest page.
    pub max_page_size: u64,
    /// The most driver allocations that may exist at once. The back end enforces it, with
    /// [`StorageError::OutOfMemory`](crate::StorageError::OutOfMemory).
    pub max_driver_allocations: u64,
    /// The largest range that one descriptor may cover. It limits no allocation.
    pub max_binding_size: u64,
    /// The size of the heap behind [`Memory::Device`](crate::Memory::Device), where it is known.
    pub capacity: Option<u64>,
    /// Whether one copy may have its source and target in the same page. If not, moves within a
    /// page go through scratch.
    pub copies_within_page: bool,
    /// Whether pages of [`Memory::Device`](crate::Memory::Device) can be mapped. All other kinds
    /// always can.
    pub maps_device_memory: bool,
    /// Whether [`Memory::Readback`](crate::Memory::Readback) is like any other memory: a copy may read
    /// it, and one range can be mapped while work uses another of its page. If not, each allocation
    /// of it has a page, and parked bytes go back to the device through upload memory.
    pub plain_readback: bool,
    /// Present if the back end has pages that grow and shrink.
    pub arena: Option<ArenaLimits>,
    /// Whether an arena is both smaller and faster than plain pages here, and so the default layout.
    pub prefers_arena: bool,
    /// Present if the back end has [spans](crate::Storage::create_span) and views: the unit of their
    /// pieces, and the size of a span.
    pub span: Option<ArenaLimits>,
    /// If present, the pieces of spans should all have this size, except those for small allocations. A
    /// pager can then hand memory from any piece to any other, where it would have to ask the driver.
    pub standard_piece: Option<u64>,
}

impl Limits {
    /// A device with plain pages, that copies at any alignment and has no other limit.
    pub const fn new(alignment: u64, max_page_size: u64) -> Self {
        Self {
            alignment,
            copy_alignment: 1,
            // The large page of current GPUs.
            min_page_size: 2 << 20,
            page_granularity: 1,
            small_page_granularity: 1 << 63,
            max_page_size,
            max_driver_allocations: u64::MAX,
            max_binding_size: u64::MAX,
            capacity: None,
            copies_within_page: true,
            maps_device_memory: false,
            plain_readback: false,
            arena: None,
            prefers_arena: false,
            span: None,
            standard_piece: None,
        }
    }

    /// States that the driver rounds pages up to multiples of `large`, or of `small` if they have at most
    /// `large` bytes. Both are powers of two. Lowers the largest page to such a multiple.
    pub fn round_pages(&mut self, small: u64, large: u64) {
        if self.max_page_size >= large {
            (self.small_page_granularity, self.page_granularity) = (small, large);
            self.max_page_size = self.size_within(self.max_page_size);
        }
    }

    /// What the driver rounds a page of `size` bytes of device memory to a multiple of.
    pub fn granularity_at(&self, size: u64) -> u64 {
        let large = self.page_granularity;
        if size <= large { self.small_page_granularity.min(large) } else { large }
    }

    /// The bytes that the driver takes for a page of `size` bytes of device memory. Saturates.
    pub fn driver_size(&self, size: u64) -> u64 {
        size.checked_next_multiple_of(self.granularity_at(size)).unwrap_or(u64::MAX)
    }

    /// The largest page for which the driver takes at most `room` bytes of device memory.
    pub fn size_within(&self, room: u64) -> u64 {
        room - room % self.granularity_at(room)
    }
}

/// The limits of a page that grows and shrinks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArenaLimits {
    /// It is backed in multiples of this power of two, at least [`Limits::alignment`].
    pub block_size: u64,
    /// It never grows past this.
    pub max_size: u64,
}

impl ArenaLimits {
    /// An arena of at most `max_size` bytes, backed in multiples of `block_size`.
    pub const fn new(block_size: u64, max_size: u64) -> Self {
        Self { block_size, max_size }
    }
}

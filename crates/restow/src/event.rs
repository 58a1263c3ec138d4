//! What the manager tells its event hook.

use restow_handle::HandleId;

/// Something that happened to memory under the budget; staging has no events.
///
/// Events come in an order that is valid one at a time. Sizes of allocations are those asked for.
/// A `page` numbers a driver allocation, and is never used again. A drop is reported during the
/// next call that reserves, binds, polls, cleans up or reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields mean the same throughout, as said above")]
pub enum Event<'a> {
    /// An allocation was made. One of size 0 has page 0 and offset 0.
    #[non_exhaustive]
    Allocated { id: HandleId, size: u64, page: u64, offset: u64, label: Option<&'a str> },
    /// Its last handle and binding were dropped.
    #[non_exhaustive]
    Freed { id: HandleId },
    /// It got one more binding.
    #[non_exhaustive]
    Bound { id: HandleId },
    /// It lost one binding.
    #[non_exhaustive]
    Unbound { id: HandleId },
    /// It now lies here.
    #[non_exhaustive]
    Moved { id: HandleId, page: u64, offset: u64 },
    /// An operation [begins](crate::Manager::make_resident), with all these on the device. What it
    /// writes it may also read. It is told again for each result that is reserved under its guard, which
    /// is then all that it writes.
    #[non_exhaustive]
    Operation { reads: &'a [HandleId], writes: &'a [HandleId] },
    /// Its bytes, or those of its packed copy, were copied to the host. For one that was never written, no byte crossed the link.
    #[non_exhaustive]
    CopiedToHost { id: HandleId },
    /// It lost its place. Its bytes are on the host, or in its packed copy.
    #[non_exhaustive]
    Evicted { id: HandleId },
    /// It came back, and now lies here. If it has a packed copy, it was unpacked from that.
    #[non_exhaustive]
    Fetched { id: HandleId, page: u64, offset: u64 },
    /// A [packed](crate::Config::packing) copy of it, of `size` bytes, now lies here. If it had one, that
    /// has moved. If not, and it is evicted, the copy came from the host.
    #[non_exhaustive]
    Packed { id: HandleId, size: u64, page: u64, offset: u64 },
    /// Its packed copy is gone. No allocation is freed with one.
    #[non_exhaustive]
    PackedFreed { id: HandleId },
    /// Driver memory now backs this range: all of a plain page, or one piece of an arena or span.
    #[non_exhaustive]
    Backed { page: u64, offset: u64, size: u64 },
    /// That range went back to the driver.
    #[non_exhaustive]
    Unbacked { page: u64, offset: u64, size: u64 },
    /// The idle memory behind the first range now serves the second instead, as a
    /// [stitched](crate::Layout::Stable) allocation comes or goes.
    #[non_exhaustive]
    Lent { from_page: u64, from_offset: u64, page: u64, offset: u64, size: u64 },
    /// The runtime [marked the end of a step](crate::Manager::mark_step).
    Step,
    /// An explicit cleanup begins.
    Cleanup,
}

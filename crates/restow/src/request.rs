//! What a caller can ask of an allocation.

use restow_handle::{Handle, Ticket};
use restow_storage::Memory;

use crate::Stream;

/// How long an allocation of device memory is expected to live, which decides its neighbours.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lifetime {
    /// It comes and goes with the work.
    #[default]
    Transient,
    /// It stays, as weights do. These are packed in pages of their own, apart from the churn.
    /// Only when memory is full does either kind take room in the other's pages. In the arena and
    /// stable layouts, and with spilling, both share one pool.
    Persistent,
    /// It has a driver allocation to itself, which is released when it is freed. It moves only if it
    /// is spilled.
    Dedicated,
}

/// A request for an allocation. A bare `u64` converts to one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request<'a> {
    pub(crate) size: u64,
    pub(crate) align: u64,
    pub(crate) memory: Memory,
    pub(crate) lifetime: Option<Lifetime>,
    pub(crate) label: Option<&'a str>,
    pub(crate) stream: Option<&'a Stream>,
    pub(crate) handle: Option<&'a Handle>,
    pub(crate) wait: bool,
    pub(crate) is_snug: bool,
    /// Whether its one byte only gives an empty allocation an address.
    pub(crate) is_placeholder: bool,
    /// The key of the operation whose result it is.
    pub(crate) operation: Option<u64>,
}

impl<'a> Request<'a> {
    /// `size` bytes of device memory, whose contents are unspecified. Size 0 takes no memory.
    #[inline]
    pub const fn new(size: u64) -> Self {
        Self {
            size,
            align: 1,
            memory: Memory::Device,
            lifetime: None,
            label: None,
            stream: None,
            handle: None,
            wait: false,
            is_snug: false,
            is_placeholder: false,
            operation: None,
        }
    }

    /// Its offset in its buffer is a multiple of this power of two, wherever it moves. It always has
    /// the device's own alignment.
    pub const fn align(self, align: u64) -> Self {
        Self { align, ..self }
    }

    /// What the memory is for. All kinds but device memory can be mapped, and never move. Those of
    /// up to 16 KiB share pages, except read-back memory on wgpu.
    pub const fn memory(self, memory: Memory) -> Self {
        Self { memory, ..self }
    }

    /// How long it will live. This overrides any [`Scope`].
    pub const fn lifetime(self, lifetime: Lifetime) -> Self {
        Self { lifetime: Some(lifetime), ..self }
    }

    /// A name for reports, errors and events. It is copied.
    pub const fn label(self, label: &'a str) -> Self {
        Self { label: Some(label), ..self }
    }

    /// The stream that will use it first, whose freed memory it may take before that work has run.
    pub const fn stream(self, stream: &'a Stream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// Gives the memory to a handle that has none yet, and so to its clones.
    pub const fn handle(self, handle: &'a Handle) -> Self {
        Self { handle: Some(handle), ..self }
    }

    /// Gives it a place even if its size is 0, so that an empty tensor can be resolved and bound like
    /// any other. Reports and events then count it as one byte.
    pub const fn addressable(self) -> Self {
        if self.size == 0 { Self { size: 1, is_placeholder: true, ..self } } else { self }
    }

    /// Whether the call may block until submitted work frees memory, rather than fail.
    pub const fn wait(self, wait: bool) -> Self {
        Self { wait, ..self }
    }

    /// In the stable layout, whether to be refused as [`Full`](crate::Error::Full) when the allocation
    /// would get pieces that fit it better once unfinished work has passed. An allocation in larger pieces
    /// keeps them from the driver while it lives. This is for a caller that then waits, and asks again.
    #[inline]
    pub const fn snug(self, is_snug: bool) -> Self {
        Self { is_snug, ..self }
    }

    /// Whether it asks for some bytes of device memory, and for nothing else.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        let Self { size, align, memory, lifetime, label, stream, handle, operation, .. } = *self;
        (size > 0 && align == 1 && memory == Memory::Device && !self.is_placeholder)
            && matches!(
                (lifetime, label, stream, handle, operation),
                (None, None, None, None, None)
            )
    }
}

impl From<u64> for Request<'_> {
    #[inline]
    fn from(size: u64) -> Self {
        Self::new(size)
    }
}

/// Sets the [`Lifetime`] of requests that name none, until it is dropped. See
/// [`Manager::scope`](crate::Manager::scope).
#[derive(Debug)]
#[must_use = "the scope ends when this is dropped"]
pub struct Scope {
    pub(crate) _ticket: Ticket,
}

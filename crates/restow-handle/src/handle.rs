//! Handles, bindings, and the descriptor that they share.
//!
//! Every owner of either kind holds the one descriptor, and the manager holds none. So a single
//! count says both whether an allocation is free and whether it has a sole owner.

use core::fmt;
use core::sync::atomic::{AtomicU64, Ordering};

use crate::mailbox::{Address, Notice};
use crate::sync::{Arc, Once, owners};

/// Names a handle and its clones. Never reused within a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HandleId(u64);

impl HandleId {
    #[inline]
    fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        // At a billion a second, 64 bits last five centuries.
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// The id as a number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Display for HandleId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", self.0)
    }
}

/// Where an allocation is at one moment. It changes when the allocation moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    /// The pool's place in the manager's report.
    pub pool: usize,
    /// The driver allocation, by the number that events and journals give it.
    pub page: u64,
    /// The offset in that driver allocation.
    pub offset: u64,
}

/// The manager that gave a handle its memory, and the row of its table.
#[derive(Debug)]
pub(crate) struct Home {
    pub(crate) mailbox: Address,
    pub(crate) slot: u32,
}

#[derive(Debug)]
pub(crate) struct Descriptor {
    id: HandleId,
    pub(crate) home: Once<Home>,
}

impl Descriptor {
    #[inline]
    fn post(&self, notice: fn(u32) -> Notice) {
        self.home.read(|home| home.map(|home| home.mailbox.post(notice(home.slot))));
    }
}

impl Drop for Descriptor {
    #[inline]
    fn drop(&mut self) {
        self.post(Notice::Freed);
    }
}

/// Names an allocation, wherever it now lies, and keeps it alive.
///
/// Cloning is one atomic increment. Dropping, on any thread, never waits for the manager or the
/// device, calls the driver or panics.
#[derive(Clone)]
pub struct Handle(pub(crate) Arc<Descriptor>);

impl Handle {
    /// A handle with no memory yet. A manager can give it some later, which its clones then share.
    pub fn new() -> Self {
        Self::with_home(None)
    }

    #[inline(always)]
    pub(crate) fn with_home(home: Option<Home>) -> Self {
        Self(Arc::new(Descriptor { id: HandleId::next(), home: Once::new(home) }))
    }

    /// The id that this handle shares with its clones.
    #[inline]
    pub fn id(&self) -> HandleId {
        self.0.id
    }

    /// Whether a manager has given it memory.
    pub fn has_memory(&self) -> bool {
        self.0.home.read(|home| home.is_some())
    }

    /// Whether this is the only handle and no [`Binding`] is out, so that work may be done in place.
    #[inline]
    pub fn can_mut(&self) -> bool {
        owners(&self.0) == 1
    }
}

impl Default for Handle {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({})", self.id())
    }
}

/// Keeps an allocation alive and where it is. It stands for an address that escaped: a mapping, a
/// captured command buffer, a device address stored in a buffer.
///
/// Clones are one binding, which ends with the last. Dropping is as harmless as for a [`Handle`].
#[derive(Clone, Debug)]
pub struct Binding(Arc<Bound>);

#[derive(Debug)]
struct Bound(Handle);

impl Binding {
    pub(crate) fn new(handle: Handle) -> Self {
        Self(Arc::new(Bound(handle)))
    }

    /// Whether the allocation has just one owner besides this binding and its clones.
    pub fn is_only_other_owner(&self) -> bool {
        owners(&self.handle().0) == 2
    }

    /// The allocation's handle.
    pub fn handle(&self) -> &Handle {
        &self.0.0
    }
}

impl Drop for Bound {
    // The handle is dropped after this, so `Unbound` always comes before `Freed`.
    fn drop(&mut self) {
        self.0.0.post(Notice::Unbound);
    }
}

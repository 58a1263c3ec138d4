//! Handles, bindings, and the descriptor that they share.
//!
//! Every owner of either kind holds the one descriptor, and the manager holds none. So a single
//! count says both whether an allocation is free and whether it has a sole owner.
//!
//! A sole owner that is dropped posts its descriptor along with the notice, for a later handle to use.
//! That saves a `malloc` and a `free` for each allocation. If the last two owners are dropped at once,
//! neither sees itself as the sole owner, and the descriptor's own drop posts the notice.

use core::fmt;
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering};

use crate::mailbox::{self, Notice};
use crate::sync::{Arc, Once, owners};

pub(crate) type Address = mailbox::Address<Arc<Descriptor>>;

/// Names a handle and its clones. Never reused within a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HandleId(u64);

/// Ids that one issuer has to itself, so that it needs no atomic operation for most.
#[derive(Debug, Default)]
pub(crate) struct Ids(Range<u64>);

impl Ids {
    /// The next id. It claims `count` more when these are used up, or when another issuer has claimed
    /// later ones, so that ids rise in the order of their making.
    #[inline]
    pub(crate) fn next(&mut self, count: u64) -> HandleId {
        static UNCLAIMED: AtomicU64 = AtomicU64::new(0);
        if self.0.is_empty() || UNCLAIMED.load(Ordering::Relaxed) != self.0.end {
            // At a hundred million claims a second, 64 bits last for centuries.
            let first = UNCLAIMED.fetch_add(count, Ordering::Relaxed);
            self.0 = first..first + count;
        }
        self.0.start += 1;
        HandleId(self.0.start - 1)
    }
}

impl HandleId {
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
#[derive(Clone, Copy, Debug)]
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
    #[inline(always)]
    pub(crate) fn new(id: HandleId, home: Option<Home>) -> Self {
        Self { id, home: Once::new(home) }
    }

    #[inline]
    fn post(&self, notice: fn(u32) -> Notice) {
        self.home.read(|home| home.map(|home| home.mailbox.post(notice(home.slot))));
    }
}

impl Drop for Descriptor {
    #[inline(always)]
    fn drop(&mut self) {
        self.post(Notice::Freed);
    }
}

/// Names an allocation, wherever it now lies, and keeps it alive.
///
/// Cloning is one atomic increment. Dropping, on any thread, never waits for the manager or the
/// device, calls the driver or panics.
#[derive(Clone)]
pub struct Handle(
    /// `None` only during the drop, which passes the descriptor on without touching its count.
    pub(crate) Option<Arc<Descriptor>>,
);

impl Handle {
    /// A handle with no memory yet. A manager can give it some later, which its clones then share.
    pub fn new() -> Self {
        Self::of(Descriptor::new(Ids::default().next(1), None))
    }

    #[inline]
    pub(crate) fn of(descriptor: Descriptor) -> Self {
        Self(Some(Arc::new(descriptor)))
    }

    #[inline(always)]
    pub(crate) fn descriptor(&self) -> &Arc<Descriptor> {
        self.0.as_ref().expect("the handle has not been dropped")
    }

    /// The id that this handle shares with its clones.
    #[inline]
    pub fn id(&self) -> HandleId {
        self.descriptor().id
    }

    /// Whether a manager has given it memory.
    pub fn has_memory(&self) -> bool {
        self.descriptor().home.read(|home| home.is_some())
    }

    /// Whether this is the only handle and no [`Binding`] is out, so that work may be done in place.
    #[inline]
    pub fn can_mut(&self) -> bool {
        owners(self.descriptor()) == 1
    }
}

impl Drop for Handle {
    // Inlined, it makes dropping an empty `Option<Handle>` a call of its own in the runtime.
    #[inline(never)]
    fn drop(&mut self) {
        if let Some(mut descriptor) = self.0.take()
            && let Some(own) = Arc::get_mut(&mut descriptor)
            && let Some(Home { mailbox, slot }) = own.home.read(|home| home.copied())
        {
            // With no home, the descriptor's own drop posts nothing.
            own.home = Once::new(None);
            mailbox.post_with(Notice::Freed(slot), Some(descriptor));
        }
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
        owners(self.handle().descriptor()) == 2
    }

    /// The allocation's handle.
    pub fn handle(&self) -> &Handle {
        &self.0.0
    }
}

impl Drop for Bound {
    // The handle is dropped after this, so `Unbound` always comes before `Freed`.
    fn drop(&mut self) {
        self.0.descriptor().post(Notice::Unbound);
    }
}

//! Handles, bindings, and the descriptor that they share.
//!
//! Every owner of either kind holds the one descriptor, and the manager holds none. So a single
//! count says both whether an allocation is free and whether it has a sole owner.
//!
//! A sole owner that is dropped posts its descriptor along with the notice, for a later handle to use.
//! That saves a `malloc` and a `free` for each allocation. If the last two owners are dropped at once,
//! neither sees itself as the sole owner, and the descriptor's own drop posts the notice.

use core::fmt;
use core::sync::atomic::{AtomicU64, Ordering};

use crate::mailbox::{self, Notice};
use crate::sync::{Arc, AtomicBool, Once, owners};

pub(crate) type Address = mailbox::Address<Arc<Descriptor>>;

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
#[derive(Clone, Copy, Debug)]
pub(crate) struct Home {
    pub(crate) mailbox: Address,
    pub(crate) slot: u32,
}

#[derive(Debug)]
pub(crate) struct Descriptor {
    id: HandleId,
    pub(crate) home: Once<Home>,
    /// Whether [`Notice::Freed`] has been posted. It is set by a sole owner, before that lets go.
    is_freed: AtomicBool,
}

impl Descriptor {
    #[inline(always)]
    pub(crate) fn new(home: Option<Home>) -> Self {
        Self { id: HandleId::next(), home: Once::new(home), is_freed: AtomicBool::new(false) }
    }

    #[inline]
    fn post(&self, notice: fn(u32) -> Notice) {
        self.home.read(|home| home.map(|home| home.mailbox.post(notice(home.slot))));
    }
}

impl Drop for Descriptor {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.is_freed.load(Ordering::Relaxed) {
            self.post(Notice::Freed);
        }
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

    #[inline]
    pub(crate) fn with_home(home: Option<Home>) -> Self {
        Self(Arc::new(Descriptor::new(home)))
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

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        if owners(&self.0) == 1 {
            post_with_descriptor(&self.0);
        }
    }
}

/// Posts that the allocation is freed. The caller is the descriptor's sole owner.
fn post_with_descriptor(descriptor: &Arc<Descriptor>) {
    if let Some(Home { mailbox, slot }) = descriptor.home.read(|home| home.copied()) {
        descriptor.is_freed.store(true, Ordering::Relaxed);
        mailbox.post_with(Notice::Freed(slot), || Some(descriptor.clone()));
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

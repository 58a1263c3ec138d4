//! How a manager issues handles, and hears that they were dropped.

use alloc::vec::Vec;

use crate::handle::{Address, Descriptor, Home, Ids};
use crate::mailbox::{Notice, Vacancies};
use crate::sync::{Arc, Mutex};
use crate::{Binding, Handle};

#[cfg(not(loom))]
static VACANT: Vacancies<Arc<Descriptor>> = Mutex::new(Vec::new());
// Nothing may outlive one run of a model.
#[cfg(loom)]
loom::lazy_static! {
    static ref VACANT: Vacancies<Arc<Descriptor>> = Mutex::new(Vec::new());
}

/// How many ids [`Spares`] claim at a time.
const IDS: u64 = 32;

/// What an [`Inbox`] issues new handles from: the host memory of a few hundred dropped ones, and some ids.
#[derive(Debug, Default)]
pub struct Spares(Vec<Arc<Descriptor>>, Ids);

/// Why an [`Inbox`] cannot use a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HandleError {
    /// The handle has not been given memory.
    #[error("the handle has no memory yet")]
    NoMemory,
    /// The handle has been given memory before.
    #[error("the handle has memory already")]
    HasMemory,
    /// Another manager gave the handle its memory.
    #[error("the handle belongs to another manager")]
    Foreign,
}

/// A manager's end of its handles. A *slot* is the manager's own number for an allocation.
///
/// No method blocks, and all but [`drain`](Self::drain) take constant time. Handles may outlive their inbox.
#[derive(Debug)]
pub struct Inbox(Address);

impl Inbox {
    /// An inbox that has issued nothing.
    pub fn new() -> Self {
        Self(Address::open(&VACANT))
    }

    #[inline]
    fn home(&self, slot: u32) -> Home {
        Home { mailbox: self.0, slot }
    }

    /// A new handle to `slot`.
    #[inline]
    pub fn issue(&self, slot: u32) -> Handle {
        Handle::of(Descriptor::new(Ids::default().next(1), Some(self.home(slot))))
    }

    /// As [`issue`](Self::issue), but allocates no host memory if `spares` has some.
    #[inline(always)]
    pub fn issue_from(&self, spares: &mut Spares, slot: u32) -> Handle {
        let (id, home) = (spares.1.next(IDS), Some(self.home(slot)));
        let Some(mut spare) = spares.0.pop() else { return Handle::of(Descriptor::new(id, home)) };
        // The old descriptor has no home, so its drop would do nothing.
        let old = Arc::get_mut(&mut spare).expect("only a sole owner posts its descriptor");
        core::mem::forget(core::mem::replace(old, Descriptor::new(id, home)));
        Handle(Some(spare))
    }

    /// Gives `slot` to a handle that has no memory, and so to its clones.
    ///
    /// # Errors
    /// [`HandleError::HasMemory`]. Of several threads that try at once, one succeeds.
    pub fn assign(&self, handle: &Handle, slot: u32) -> Result<(), HandleError> {
        let mut outcome = Err(HandleError::HasMemory);
        handle.descriptor().home.set_if_empty(|| {
            outcome = Ok(());
            self.home(slot)
        });
        outcome
    }

    /// The slot of a handle.
    ///
    /// # Errors
    /// [`HandleError::NoMemory`] or [`HandleError::Foreign`].
    #[inline]
    pub fn slot(&self, handle: &Handle) -> Result<u32, HandleError> {
        handle.descriptor().home.read(|home| match home {
            Some(home) if home.mailbox == self.0 => Ok(home.slot),
            Some(_) => Err(HandleError::Foreign),
            None => Err(HandleError::NoMemory),
        })
    }

    /// A binding, whose end posts [`Notice::Unbound`]. The manager counts it under the lock that it
    /// plans moves under, so that the two cannot race.
    ///
    /// # Errors
    /// As [`slot`](Self::slot).
    pub fn bind(&self, handle: &Handle) -> Result<Binding, HandleError> {
        self.slot(handle).map(|_| Binding::new(handle.clone()))
    }

    /// A token whose drop posts [`Notice::Returned`] with `key`.
    pub fn ticket(&self, key: u64) -> Ticket {
        Ticket { mailbox: self.0, key }
    }

    /// Whether this inbox made `ticket`.
    #[inline]
    pub fn owns(&self, ticket: &Ticket) -> bool {
        ticket.mailbox == self.0
    }

    /// Whether a [`drain`](Self::drain) would find anything.
    #[inline]
    pub fn has_notices(&self) -> bool {
        self.0.has_mail()
    }

    /// Replaces the contents of `notices` with all that were posted since the last drain, in order.
    pub fn drain(&self, notices: &mut Vec<Notice>) {
        notices.clear();
        let (mut has_more, mut lot) = (self.0.collect(notices, None), Vec::new());
        while has_more {
            has_more = self.0.collect(&mut lot, None);
            notices.append(&mut lot);
        }
    }

    /// As [`drain`](Self::drain), but gives only the oldest 1,024 notices, and says whether more follow. With
    /// the last of them it refills `spares`, if those are used up.
    #[inline]
    pub fn drain_lot(&self, notices: &mut Vec<Notice>, spares: &mut Spares) -> bool {
        notices.clear();
        self.0.collect(notices, Some(&mut spares.0))
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.0.close(&VACANT);
    }
}

impl Default for Inbox {
    fn default() -> Self {
        Self::new()
    }
}

/// Tells an [`Inbox`] when it is dropped. Guards and scopes of any kind are built on it.
#[derive(Debug)]
pub struct Ticket {
    mailbox: Address,
    key: u64,
}

impl Ticket {
    /// The key that it was made with.
    #[inline]
    pub fn key(&self) -> u64 {
        self.key
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.mailbox.post(Notice::Returned(self.key));
    }
}

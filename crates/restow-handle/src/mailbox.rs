//! Where drops post their notices.
//!
//! A mailbox is never freed, so a handle reaches it without counting a reference: that would be two
//! more atomic operations for every allocation. When its inbox is dropped, it waits for the next.
//! Each such tenancy has an *epoch*, and what is posted to an old one is thrown away.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::Ordering;
use core::{fmt, mem, ptr};

use crate::sync::{AtomicBool, Mutex};

/// Says that something was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The last handle and binding of this slot are gone.
    Freed(u32),
    /// One binding of this slot is gone.
    Unbound(u32),
    /// The [`Ticket`](crate::Ticket) with this key is gone.
    Returned(u64),
}

struct Mailbox {
    /// Held for one push or one swap, never while anything else runs.
    mail: Mutex<Mail>,
    /// Lets an empty drain skip the lock. Written only under it.
    any: AtomicBool,
}

struct Mail {
    epoch: u32,
    notices: Vec<Notice>,
}

/// The mailboxes that have no inbox: as many as there were ever inboxes at once.
#[cfg(not(loom))]
static VACANT: Mutex<Vec<(&'static Mailbox, u32)>> = Mutex::new(Vec::new());
// Nothing may outlive one run of a model.
#[cfg(loom)]
loom::lazy_static! {
    static ref VACANT: Mutex<Vec<(&'static Mailbox, u32)>> = Mutex::new(Vec::new());
}

/// One tenancy of a mailbox. Packed, so that it and a slot take two words of each descriptor.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub(crate) struct Address {
    mailbox: &'static Mailbox,
    epoch: u32,
}

impl Address {
    pub(crate) fn open() -> Self {
        let vacant = VACANT.lock().pop();
        let (mailbox, epoch) = vacant.unwrap_or_else(|| {
            let mail = Mutex::new(Mail { epoch: 0, notices: Vec::new() });
            (Box::leak(Box::new(Mailbox { mail, any: AtomicBool::new(false) })), 0)
        });
        Self { mailbox, epoch }
    }

    pub(crate) fn close(self) {
        let epoch = self.epoch + 1;
        let unread =
            mem::replace(&mut *self.mailbox.mail.lock(), Mail { epoch, notices: Vec::new() });
        drop(unread);
        // The last epoch has no tenant, so that none ever wraps.
        if epoch < u32::MAX {
            VACANT.lock().push((self.mailbox, epoch));
        }
    }

    #[inline]
    pub(crate) fn post(self, notice: Notice) {
        let mut mail = self.mailbox.mail.lock();
        if mail.epoch == self.epoch {
            mail.notices.push(notice);
            self.mailbox.any.store(true, Ordering::Release);
        }
    }

    #[inline]
    pub(crate) fn has_mail(self) -> bool {
        self.mailbox.any.load(Ordering::Acquire)
    }

    /// Swaps all that was posted into `empty`.
    #[inline]
    pub(crate) fn collect(self, empty: &mut Vec<Notice>) {
        if self.has_mail() {
            let mut mail = self.mailbox.mail.lock();
            mem::swap(&mut mail.notices, empty);
            self.mailbox.any.store(false, Ordering::Relaxed);
        }
    }
}

impl PartialEq for Address {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.mailbox, other.mailbox) && self.epoch == other.epoch
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mailbox, epoch } = *self;
        write!(f, "{mailbox:p}/{epoch}")
    }
}

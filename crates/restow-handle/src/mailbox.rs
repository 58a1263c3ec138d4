//! Where drops post their notices.
//!
//! A mailbox is never freed, so a handle reaches it without counting a reference: that would be two
//! more atomic operations for every allocation. When its inbox is dropped, it waits for the next.
//! Each such tenancy has an *epoch*, and what is posted to an old one is thrown away.
//!
//! A notice may come with a *spare* of type `T`, which the inbox can use in place of a new one.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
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

/// The most spares that a mailbox keeps. Programs free in bursts of hundreds, and then allocate as many.
const MOST_SPARES: usize = 512;
/// Notices are kept in lots of this many, so that a million drops can be taken in a few at a time.
const LOT: usize = 1024;

pub(crate) struct Mailbox<T> {
    /// Held for one push or one swap, never while anything else runs.
    mail: Mutex<Mail<T>>,
    /// Lets an empty drain skip the lock. Written only under it.
    any: AtomicBool,
}

struct Mail<T> {
    epoch: u32,
    /// Oldest first. All are older than `notices`.
    full_lots: VecDeque<Vec<Notice>>,
    notices: Vec<Notice>,
    spares: Vec<T>,
}

impl<T> Mail<T> {
    fn new(epoch: u32) -> Self {
        Self { epoch, full_lots: VecDeque::new(), notices: Vec::new(), spares: Vec::new() }
    }

    #[cold]
    fn begin_a_lot(&mut self) {
        self.full_lots.push_back(mem::replace(&mut self.notices, Vec::with_capacity(LOT)));
    }
}

/// The mailboxes that have no inbox, each with its next epoch: as many as there were ever inboxes at once.
pub(crate) type Vacancies<T> = Mutex<Vec<(&'static Mailbox<T>, u32)>>;

/// One tenancy of a mailbox. Packed, so that it and a slot take two words of each descriptor.
#[repr(Rust, packed(4))]
pub(crate) struct Address<T: 'static> {
    mailbox: &'static Mailbox<T>,
    epoch: u32,
}

impl<T> Clone for Address<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Address<T> {}

impl<T> Address<T> {
    pub(crate) fn open(vacancies: &Vacancies<T>) -> Self {
        let vacant = vacancies.lock().pop();
        let (mailbox, epoch) = vacant.unwrap_or_else(|| {
            let mail = Mutex::new(Mail::new(0));
            (Box::leak(Box::new(Mailbox { mail, any: AtomicBool::new(false) })), 0)
        });
        Self { mailbox, epoch }
    }

    pub(crate) fn close(self, vacancies: &Vacancies<T>) {
        let epoch = self.epoch + 1;
        let unread = mem::replace(&mut *self.mailbox.mail.lock(), Mail::new(epoch));
        drop(unread);
        // The last epoch has no tenant, so that none ever wraps.
        if epoch < u32::MAX {
            vacancies.lock().push((self.mailbox, epoch));
        }
    }

    #[inline(never)]
    pub(crate) fn post(self, notice: Notice) {
        self.post_with(notice, None);
    }

    /// Posts a notice, and keeps `spare` if there is room for one.
    #[inline(always)]
    pub(crate) fn post_with(self, notice: Notice, mut spare: Option<T>) {
        let mut mail = self.mailbox.mail.lock();
        if mail.epoch == self.epoch {
            if mail.notices.len() == LOT {
                mail.begin_a_lot();
            }
            mail.notices.push(notice);
            if mail.spares.len() < MOST_SPARES
                && let Some(spare) = spare.take()
            {
                mail.spares.push(spare);
            }
            self.mailbox.any.store(true, Ordering::Release);
        }
    }

    #[inline]
    pub(crate) fn has_mail(self) -> bool {
        self.mailbox.any.load(Ordering::Acquire)
    }

    /// Swaps the oldest lot into `empty`, and the spares into `spares` if that has none left. Says whether
    /// another lot follows.
    #[inline]
    pub(crate) fn collect(self, empty: &mut Vec<Notice>, spares: Option<&mut Vec<T>>) -> bool {
        if !self.has_mail() {
            return false;
        }
        let mut mail = self.mailbox.mail.lock();
        if let Some(mut lot) = mail.full_lots.pop_front() {
            mem::swap(&mut lot, empty);
            return true;
        }
        mem::swap(&mut mail.notices, empty);
        if let Some(spares) = spares.filter(|spares| spares.is_empty()) {
            mem::swap(&mut mail.spares, spares);
        }
        self.mailbox.any.store(false, Ordering::Relaxed);
        false
    }
}

impl<T> PartialEq for Address<T> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.mailbox, other.mailbox) && self.epoch == other.epoch
    }
}

impl<T> fmt::Debug for Address<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mailbox, epoch } = *self;
        write!(f, "{mailbox:p}/{epoch}")
    }
}

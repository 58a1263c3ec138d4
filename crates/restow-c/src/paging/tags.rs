//! Tags, by which allocations sleep and wake in groups. An allocation gets the tag that its thread has.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use restow_pager::Tag;

use crate::failure::{Result, Status};

/// Every name that has been set. A tag is an index into it.
static NAMES: Mutex<Vec<&'static CStr>> = Mutex::new(Vec::new());
/// Spares a program with no tags the look at its thread's.
static HAS_ANY: AtomicBool = AtomicBool::new(false);

thread_local!(static CURRENT: Cell<Option<Tag>> = const { Cell::new(None) });

fn names() -> MutexGuard<'static, Vec<&'static CStr>> {
    NAMES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn set(name: Option<&CStr>) {
    let mut names = names();
    CURRENT.set(name.map(|name| {
        let row = names.iter().position(|&known| known == name).unwrap_or_else(|| {
            names.push(Box::leak(name.into()));
            names.len() - 1
        });
        Tag(row as u32)
    }));
    HAS_ANY.store(!names.is_empty(), Ordering::Relaxed);
}

#[inline]
pub(crate) fn current() -> Option<Tag> {
    HAS_ANY.load(Ordering::Relaxed).then(|| CURRENT.get())?
}

pub(crate) fn name_of(tag: Tag) -> &'static CStr {
    names()[tag.0 as usize]
}

/// A name that was never set is refused, since it is probably misspelt.
pub(crate) fn find(name: &CStr) -> Result<Tag> {
    let row = names().iter().position(|&known| known == name);
    let unknown = || Status::Invalid.because(format_args!("the tag {name:?} has never been used"));
    row.map(|row| Tag(row as u32)).ok_or_else(unknown)
}

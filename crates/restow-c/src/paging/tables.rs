//! Tables of pointers that the host has uploaded. A launch that names a table names its entries too.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Each uploaded word that may be a pointer, by the address at which it lies on the device. A word that is
/// overwritten with anything but another pointer stays here, which can only name too much.
static TABLES: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());
static HAS_ANY: AtomicBool = AtomicBool::new(false);

/// All allocations lie between these two addresses.
static LOWEST: AtomicU64 = AtomicU64::new(u64::MAX);
static HIGHEST: AtomicU64 = AtomicU64::new(0);

#[inline]
pub(crate) fn note_addresses(allocation: Range<u64>) {
    if !bounds().contains(&allocation.start) || !bounds().contains(&(allocation.end - 1)) {
        LOWEST.fetch_min(allocation.start, Ordering::Relaxed);
        HIGHEST.fetch_max(allocation.end, Ordering::Relaxed);
    }
}

/// Pairs of small integers look like addresses too, but seldom like these.
#[inline]
pub(crate) fn bounds() -> Range<u64> {
    LOWEST.load(Ordering::Relaxed)..HIGHEST.load(Ordering::Relaxed)
}

fn tables() -> MutexGuard<'static, BTreeMap<u64, u64>> {
    TABLES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Notes entries. Each is the address at which a pointer lies, and that pointer.
pub(crate) fn note(entries: &[(u64, u64)]) {
    let mut tables = tables();
    tables.extend(entries.iter().copied());
    HAS_ANY.store(true, Ordering::Relaxed);
}

/// The entries that a copy from `source` puts at `target`, as [`note`] takes them.
#[inline]
pub(crate) fn copied_entries(source: Range<u64>, target: u64) -> Vec<(u64, u64)> {
    if !HAS_ANY.load(Ordering::Relaxed) {
        return Vec::new();
    }
    let copied = |(at, &word)| (target.wrapping_add(at - source.start), word);
    tables().range(source.clone()).map(copied).collect()
}

/// Adds the entries that lie in a range.
#[inline]
pub(crate) fn add_entries(addresses: Range<u64>, words: &mut Vec<u64>) {
    if HAS_ANY.load(Ordering::Relaxed) {
        words.extend(tables().range(addresses).map(|(_, word)| word));
    }
}

/// Forgets the tables in an allocation that is being freed.
#[inline]
pub(crate) fn forget(addresses: Range<u64>) {
    if HAS_ANY.load(Ordering::Relaxed) {
        let mut tables = tables();
        tables.extract_if(addresses, |_, _| true).for_each(drop);
        HAS_ANY.store(!tables.is_empty(), Ordering::Relaxed);
    }
}

//! Turns moves into waves of copies that never read and write one byte at once.
//!
//! A slide's targets only ever overlap earlier sources. So a wave may copy straight to any target
//! that lies below the first byte not yet read. When that is little, the wave also *stages* the
//! bytes that follow into one half of the scratch, and the next wave delivers them while it fills
//! the other half.

use alloc::vec::Vec;

use restow_storage::{CopyList, Limits, StorageCopy, StorageError, StorageRange};

/// Staged bytes are copied twice. Once a wave moves this many halves of the scratch directly, that
/// costs more than the barriers that it saves.
const DIRECT_HALVES: u64 = 4;

pub(crate) fn schedule(
    copies: &[StorageCopy],
    slide: bool,
    scratch: Option<StorageRange>,
    limits: &Limits,
) -> Result<CopyList, StorageError> {
    if copies.iter().any(|copy| copy.source.size != copy.target.size) {
        return Err(StorageError::Invalid("a move's ranges differ in size"));
    }
    if slide && !is_ordered(copies) {
        return Err(StorageError::Invalid(
            "a slide's moves must go down their pages, page by page in rising order",
        ));
    }
    let mut list = CopyList::new();
    let mut queue = merged(copies);
    if !slide {
        queue.retain(|&copy| {
            let direct = limits.copies_within_page || copy.source.page != copy.target.page;
            if direct {
                list.push(copy);
            }
            !direct
        });
    }
    // Taken from the back from here on.
    queue.reverse();

    let half = scratch.map_or(0, |scratch| (scratch.size / 2) & !(limits.alignment - 1));
    if half == 0 && !limits.copies_within_page && !queue.is_empty() {
        return Err(StorageError::Invalid("a move within a page needs scratch on this device"));
    }
    let mut staged = Vec::new();
    let mut side = 0;
    while !queue.is_empty() || !staged.is_empty() {
        staged.drain(..).for_each(|copy| list.push(copy));
        let direct = if limits.copies_within_page { push_direct(&mut queue, &mut list) } else { 0 };
        if let Some(scratch) = scratch.filter(|_| direct / DIRECT_HALVES < half) {
            let (mut at, end) = (scratch.offset + side * half, scratch.offset + (side + 1) * half);
            while let Some(piece) = take(&mut queue, |_| end - at) {
                let parked = StorageRange::new(scratch.page, at, piece.source.size);
                list.push(StorageCopy { source: piece.source, target: parked });
                staged.push(StorageCopy { source: parked, target: piece.target });
                at += parked.size;
            }
            side ^= 1;
        }
        list.barrier();
    }
    Ok(list)
}

fn is_ordered(copies: &[StorageCopy]) -> bool {
    let by_page = || copies.chunk_by(|a, b| a.source.page == b.source.page);
    let mut pages: Vec<_> = by_page().map(|copies| copies[0].source.page).collect();
    pages.sort_unstable();
    pages.windows(2).all(|pair| pair[0] != pair[1])
        && copies
            .iter()
            .all(|c| c.source.page == c.target.page && c.target.offset < c.source.offset)
        && by_page().flat_map(|copies| copies.windows(2)).all(|pair| {
            pair[0].source.end() <= pair[1].source.offset
                && pair[0].target.end() <= pair[1].target.offset
        })
}

/// Joins neighbours that stay neighbours, and leaves out what is empty.
fn merged(copies: &[StorageCopy]) -> Vec<StorageCopy> {
    let follows = |a: StorageRange, b: StorageRange| a.page == b.page && a.end() == b.offset;
    let mut runs: Vec<_> = copies.iter().copied().filter(|copy| copy.source.size > 0).collect();
    runs.dedup_by(|next, run| {
        let joins = follows(run.source, next.source) && follows(run.target, next.target);
        if joins {
            run.source.size += next.source.size;
            run.target.size += next.target.size;
        }
        joins
    });
    runs
}

/// Adds the pieces whose targets have been read already. Returns their bytes.
fn push_direct(queue: &mut Vec<StorageCopy>, list: &mut CopyList) -> u64 {
    let Some(unread) = queue.last().map(|copy| copy.source) else { return 0 };
    let clear = |copy: &StorageCopy| match copy.target.page == unread.page {
        true => unread.offset.saturating_sub(copy.target.offset),
        false => 0,
    };
    let mut bytes = 0;
    while let Some(piece) = take(queue, clear) {
        list.push(piece);
        bytes += piece.source.size;
    }
    bytes
}

/// Cuts at most `most` bytes off the front of the next copy.
fn take(queue: &mut Vec<StorageCopy>, most: impl Fn(&StorageCopy) -> u64) -> Option<StorageCopy> {
    let next = queue.last_mut()?;
    let size = most(next).min(next.source.size);
    if size == next.source.size {
        return queue.pop();
    }
    let cut = |range: &mut StorageRange| {
        let front = StorageRange { size, ..*range };
        *range = StorageRange::new(range.page, front.end(), range.size - size);
        front
    };
    (size > 0).then(|| StorageCopy { source: cut(&mut next.source), target: cut(&mut next.target) })
}

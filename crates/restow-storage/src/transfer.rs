//! Blocking reads and writes of any page through staging, for the testing aids.

use alloc::vec::Vec;
use core::time::Duration;

use crate::{
    CopyList, CopyQueue, MappingMut, Memory, PageRequest, Storage, StorageCopy, StorageError,
    StorageRange, Timeline,
};

/// Far longer than any copy of a test takes, even on a software device under load.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// Submits `list`, waits for it, and returns its timeline value.
pub(crate) fn run<S: Storage>(
    storage: &S,
    queue: &mut dyn CopyQueue<S>,
    list: &CopyList,
) -> Result<u64, StorageError> {
    let value = queue.submit(storage, list, &[])?;
    queue.timeline().wait(value, PATIENCE)?;
    Ok(value)
}

/// Fills `target` with `bytes`, and returns the timeline value of the copy.
pub(crate) fn upload<S: Storage>(
    storage: &mut S,
    queue: &mut dyn CopyQueue<S>,
    target: StorageRange,
    bytes: &[u8],
) -> Result<u64, StorageError> {
    staged(storage, target.size, Memory::Upload, |storage, source| {
        let mut mapping = storage.map_mut(source)?;
        mapping.copy_from_slice(bytes);
        mapping.finish()?;
        run(storage, queue, &CopyList::from_iter([StorageCopy { source, target }]))
    })
}

pub(crate) fn download<S: Storage>(
    storage: &mut S,
    queue: &mut dyn CopyQueue<S>,
    source: StorageRange,
) -> Result<Vec<u8>, StorageError> {
    staged(storage, source.size, Memory::Readback, |storage, target| {
        run(storage, queue, &CopyList::from_iter([StorageCopy { source, target }]))?;
        Ok(storage.map(target)?.to_vec())
    })
}

pub(crate) fn first_difference(a: &[u8], b: &[u8]) -> Option<usize> {
    // Comparing whole slices first is many times faster, and they are nearly always equal.
    if a == b { None } else { a.iter().zip(b).position(|(a, b)| a != b) }
}

fn staged<S: Storage, R>(
    storage: &mut S,
    size: u64,
    memory: Memory,
    work: impl FnOnce(&mut S, StorageRange) -> Result<R, StorageError>,
) -> Result<R, StorageError> {
    let padded = size.next_multiple_of(storage.limits().alignment);
    let page = storage.allocate(&PageRequest::new(padded, memory))?.id;
    let result = work(storage, StorageRange::new(page, 0, size));
    // After a timeout the copy may still be running, so the page must stay.
    if !matches!(result, Err(StorageError::TimedOut)) {
        storage.release(page);
    }
    result
}

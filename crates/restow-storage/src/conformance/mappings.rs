//! Checks of the host's access to pages.

use super::pages::KINDS;
use super::rig::{Outcome, Rig, copy, same_bytes};
use crate::StorageError::{Invalid, Mapped, Unsupported};
use crate::transfer::{download, run};
use crate::{CopyList, MappingMut, Memory, PageId, Storage, StorageRange};

pub(super) fn only_what_the_limits_allow_is_mapped<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let size = 2 * rig.limits.alignment;
    for memory in KINDS {
        let page = rig.page(size, memory)?;
        let (storage, whole) = (&mut *rig.storage, StorageRange::new(page, 0, size));
        if !rig.has_bytes || memory == Memory::Device && !rig.limits.maps_device_memory {
            refuses!(storage.map(whole), Unsupported(_), "reading {memory:?} memory");
            refuses!(storage.map_mut(whole), Unsupported(_), "writing {memory:?} memory");
            continue;
        }
        let readable = matches!(memory, Memory::Device | Memory::Readback);
        let unknown = StorageRange::new(PageId(u64::MAX), 0, 1);
        let outside = [(1, size), (size + 1, 0), (u64::MAX, 2), (2, u64::MAX)];
        for range in
            outside.map(|(at, len)| StorageRange::new(page, at, len)).into_iter().chain([unknown])
        {
            refuses!(storage.map_mut(range), Invalid(_), "writing {range:?}");
            if readable {
                refuses!(storage.map(range), Invalid(_), "reading {range:?}");
            }
        }
        for range in [whole, StorageRange::new(page, 1, 1), StorageRange::new(page, size, 0)] {
            let written = storage.map_mut(range)?.len() as u64;
            let read = if readable { storage.map(range)?.len() as u64 } else { written };
            ensure!(
                [written, read] == [range.size; 2],
                "{range:?} maps as {written} and {read} bytes"
            );
        }
    }
    Ok(())
}

pub(super) fn writes_reach_the_device<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let size = 64 * rig.limits.alignment;
    let maps_device = rig.limits.maps_device_memory;
    for memory in KINDS {
        if !rig.has_bytes || memory == Memory::Device && !maps_device {
            continue;
        }
        let page = rig.page(size, memory)?;
        let whole = StorageRange::new(page, 0, size);
        let mut expected = rig.pattern(size);
        let mut mapping = rig.storage.map_mut(whole)?;
        mapping.copy_from_slice(&expected);
        mapping.finish()?;

        // Unaligned at both ends, written only in part, and ended by a drop.
        let inner = StorageRange::new(page, 3, size - 10);
        let part = &mut expected[3..inner.end() as usize];
        let mut mapping = rig.storage.map_mut(inner)?;
        same_bytes(&mapping, part, "a second mapping for writing")?;
        for at in [0, 9, part.len() - 1] {
            part[at] = !part[at];
            mapping[at] = part[at];
        }
        drop(mapping);

        if matches!(memory, Memory::Device | Memory::Readback) {
            same_bytes(&rig.storage.map(inner)?, part, "a mapping for reading")?;
        }
        if memory != Memory::Readback {
            same_bytes(&download(rig.storage, rig.queues[0], whole)?, &expected, "a mapped page")?;
        }
    }
    Ok(())
}

pub(super) fn plain_readback_is_copied_from_and_mapped_beside_work<S: Storage>(
    rig: &mut Rig<S>,
) -> Outcome {
    if !rig.limits.plain_readback {
        return Ok(());
    }
    let unit = rig.limits.alignment;
    let (device, back) = (rig.filled(2 * unit)?, rig.page(3 * unit, Memory::Readback)?);
    rig.fill(back, 0, 3 * unit)?;
    rig.run(&CopyList::from_iter([copy((back, 0), (device, 0), unit)]))?;

    // Nothing waits for these copies before the first unit is mapped.
    let (into, out_of) = (copy((device, 0), (back, unit), unit), (back, 2 * unit));
    rig.submit(0, &CopyList::from_iter([into, copy(out_of, (device, unit), unit)]), &[])?;
    if rig.has_bytes {
        let mapping = rig.storage.map(StorageRange::new(back, 0, unit))?;
        same_bytes(&mapping, &rig.model[&back][..unit as usize], "a mapping beside work")?;
    }
    rig.verify(0)
}

pub(super) fn conflicting_uses_are_refused<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    if !rig.has_bytes {
        return Ok(());
    }
    let unit = rig.limits.alignment;
    let device = rig.filled(2 * unit)?;
    let (up, back) = (rig.page(2 * unit, Memory::Upload)?, rig.page(2 * unit, Memory::Readback)?);
    let (storage, queue) = (&mut *rig.storage, &mut *rig.queues[0]);
    let [first, second] = [0, unit].map(|offset| StorageRange::new(back, offset, unit));
    let astride = StorageRange::new(back, unit - 1, 2);
    let fetch = |offset| CopyList::from_iter([copy((device, offset), (back, offset), unit)]);

    run(storage, queue, &fetch(0))?;
    let readers = [storage.map(first)?, storage.map(first)?];
    refuses!(storage.map_mut(astride), Mapped, "writing what is mapped for reading");
    refuses!(queue.submit(storage, &fetch(0), &[]), Mapped, "a copy into a mapping");
    // The rest of a mapped page stays in use.
    run(storage, queue, &fetch(unit))?;
    let (low, high) = rig.model[&device].split_at(unit as usize);
    same_bytes(&storage.map(second)?, high, "a range beside a mapping")?;
    same_bytes(&readers[0], low, "a mapping beside a copy")?;
    drop(readers);

    let writers = [storage.map_mut(first)?, storage.map_mut(second)?];
    refuses!(storage.map(astride), Mapped, "reading what is mapped for writing");
    refuses!(storage.map_mut(first), Mapped, "writing what is mapped for writing");
    drop(writers);
    storage.map(astride)?;

    let send = CopyList::from_iter([copy((up, 0), (device, 0), unit)]);
    let writer = storage.map_mut(StorageRange::new(up, 0, unit))?;
    refuses!(queue.submit(storage, &send, &[]), Mapped, "a copy out of a mapping for writing");
    drop(writer);
    rig.verify(0)
}

pub(super) fn mappings_outlive_their_page<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    if !rig.has_bytes {
        return Ok(());
    }
    let size = 64 * rig.limits.alignment;
    let device = rig.filled(size)?;
    let (up, back) = (rig.page(size, Memory::Upload)?, rig.page(size, Memory::Readback)?);
    run(rig.storage, rig.queues[0], &CopyList::from_iter([copy((device, 0), (back, 0), size)]))?;
    let reader = rig.storage.map(StorageRange::new(back, 0, size))?;
    let mut writer = rig.storage.map_mut(StorageRange::new(up, 0, size))?;
    rig.storage.release(up);
    rig.storage.release(back);

    // These would take the same memory, if it had been freed.
    rig.filled(size)?;
    writer.fill(0);
    rig.verify(0)?;
    same_bytes(&reader, &rig.model[&device], "a mapping of a released page")?;
    Ok(writer.finish()?)
}

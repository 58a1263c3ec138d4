//! Checks of copy lists, good and bad.

use alloc::vec;

use super::rig::{Outcome, Rig, copy};
use crate::StorageError::Invalid;
use crate::{CopyList, Memory, PageId, Storage, StorageCopy, StorageRange};

pub(super) fn copies_move_their_bytes_and_no_others<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let (word, alignment) = (rig.limits.copy_alignment, rig.limits.alignment);
    // Large enough for many tiles of a copy shader.
    let size = (1u64 << 20).min(rig.limits.max_page_size / alignment * alignment);
    let (a, b) = (rig.filled(size)?, rig.filled(size)?);
    rig.verify(0)?;
    rig.run(&CopyList::from_iter([copy((a, word), (b, 3 * word), size - 5 * word)]))?;

    // Both directions at once, with every size and misalignment up to a wide vector and beyond.
    rig.fill(b, 0, size)?;
    let slot = 128 * word;
    let small = (0..(size / slot).min(512)).map(|n| {
        let (from, to) = if n % 3 == 0 { (b, a) } else { (a, b) };
        copy((from, n * slot + n % 17 * word), (to, n * slot + n % 19 * word), (1 + n % 97) * word)
    });
    rig.run(&small.collect())?;

    rig.fill(b, 0, size)?;
    rig.run(&CopyList::from_iter([copy((b, 0), (a, 0), size)]))?;
    if rig.limits.copies_within_page {
        let third = size / 3 / word * word;
        let twice = [third, 2 * third].map(|offset| copy((a, 0), (a, offset), third));
        rig.run(&CopyList::from_iter(twice))?;
    }
    Ok(())
}

pub(super) fn each_wave_sees_the_one_before<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let piece = 8 * rig.limits.alignment;
    let (page, scratch) = (rig.filled(8 * piece)?, rig.filled(piece)?);
    // A slide through scratch reads after writing, and writes after reading and after writing.
    let mut list = CopyList::new();
    for n in 0..7 {
        list.push(copy((page, n * piece + rig.limits.alignment), (scratch, 0), piece));
        list.barrier();
        list.push(copy((scratch, 0), (page, n * piece), piece));
        list.barrier();
    }
    rig.run(&list)
}

pub(super) fn a_bad_list_is_refused_whole<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let unit = rig.limits.alignment;
    let (a, b) = (rig.filled(8 * unit)?, rig.filled(8 * unit)?);
    let gone = rig.page(unit, Memory::Device)?;
    rig.storage.release(gone);
    let plain = copy((a, 0), (b, 0), unit);
    let last_offset = u64::MAX - (unit - 1);
    let mut lists = vec![
        ("an empty copy", vec![copy((a, 0), (b, 0), 0)]),
        (
            "ranges of two sizes",
            vec![StorageCopy { target: StorageRange::new(b, 0, 2 * unit), ..plain }],
        ),
        ("a released source", vec![copy((gone, 0), (b, 0), unit)]),
        ("an unknown target", vec![copy((a, 0), (PageId(u64::MAX), 0), unit)]),
        ("a source past its page", vec![copy((a, 7 * unit), (b, 0), 2 * unit)]),
        ("a target past its page", vec![copy((a, 0), (b, 8 * unit), unit)]),
        ("a range that wraps", vec![copy((a, 0), (b, last_offset), 2 * unit)]),
        ("a copy over itself", vec![copy((a, 0), (a, unit), 2 * unit)]),
        ("two writes of one range", vec![plain, copy((a, unit), (b, 0), unit)]),
        ("a read of what its wave writes", vec![plain, copy((b, 0), (a, unit), unit)]),
    ];
    if rig.limits.copy_alignment > 1 {
        lists.push(("an unaligned offset", vec![copy((a, 1), (b, 0), unit)]));
        lists.push(("an unaligned size", vec![copy((a, 0), (b, 0), unit + 1)]));
    }
    if !rig.limits.copies_within_page {
        lists.push(("a copy within a page", vec![copy((a, 0), (a, unit), unit)]));
    }
    for (what, copies) in lists {
        // The good wave in front must not run either.
        let mut list = CopyList::from_iter([copy((a, 5 * unit), (b, 6 * unit), unit)]);
        list.barrier();
        copies.into_iter().for_each(|copy| list.push(copy));
        refuses!(rig.queues[0].submit(rig.storage, &list, &[]), Invalid(_), "a list with {what}");
    }
    rig.verify(0)?;
    rig.run(&CopyList::from_iter([plain]))
}

//! What the library does when the watcher sees a call of the driver.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use restow_cuda::CudaDevice;
use restow_pager::Stay;
use restow_watch::{Kind, Observer, Work};

use crate::paging::{launches, operations, tables};
use crate::{devices, journal, waiting};

pub(crate) struct Library;

/// Keeps the allocations that words point into on the device.
fn keep(words: &[u64]) {
    // Most words that are no allocation's fail here. A failure to fetch can only lead to a fault.
    words.iter().for_each(|&word| _ = waiting::keep(word, Stay::Always, &[]));
}

/// Notes the entries of one table. False if that does not lie in an allocation that may be paged.
fn note_table(entries: &[(u64, u64)]) -> bool {
    let is_paged = |at| devices::all_open().flatten().any(|device| device.has_in_own_heap(at));
    let is_noted = entries.first().is_some_and(|&(at, _)| is_paged(at));
    if is_noted {
        tables::note(entries);
    }
    is_noted
}

fn note_in_journals(words: &[u64]) {
    let mut words = words.to_vec();
    operations::with_operands(|operands| words.extend(operands));
    devices::all_open().flatten().for_each(|device| device.journal.note_launch(&words));
}

impl Observer for Library {
    fn around(&self, work: &Work<'_>, run: &mut dyn FnMut() -> u32) -> u32 {
        if work.kind == Kind::Exported {
            keep(work.words);
        }
        let launch = || {
            if journal::wants_launches() && matches!(work.kind, Kind::Queued { .. }) {
                note_in_journals(work.words);
            }
            launches::run(work, run)
        };
        catch_unwind(AssertUnwindSafe(launch)).unwrap_or(launches::CUDA_ERROR_UNKNOWN)
    }

    fn note_upload(&self, entries: &[(u64, u64)]) {
        let bounds = tables::bounds();
        let entries: Vec<_> = entries.iter().copied().filter(|it| bounds.contains(&it.1)).collect();
        if !note_table(&entries) {
            // No launch need name such a table. It may be a variable of a module.
            keep(&entries.iter().map(|&(_, word)| word).collect::<Vec<_>>());
        }
    }

    fn note_copy(&self, source: Range<u64>, target: u64) {
        note_table(&tables::copied_entries(source, target));
    }

    fn make_room(&self, bytes: Option<u64>) -> bool {
        let index = CudaDevice::current().filter(|&index| devices::is_open(index));
        let made = index.map(|index| catch_unwind(|| waiting::make_room_for_others(index, bytes)));
        matches!(made, Some(Ok(Ok(true))))
    }
}

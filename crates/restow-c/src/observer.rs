//! What the library does when the watcher sees a call of the driver.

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

    fn note_upload(&self, target: u64, words: &[u64]) {
        let bounds = tables::bounds();
        let words: Vec<_> = words.iter().copied().filter(|word| bounds.contains(word)).collect();
        if words.is_empty() {
            return;
        }
        if devices::all_open().flatten().any(|device| device.around(target).is_some()) {
            tables::note(target, &words);
        } else {
            // No launch need name such a table. It may be a variable of a module.
            keep(&words);
        }
    }

    fn make_room(&self, bytes: Option<u64>) -> bool {
        let index = CudaDevice::current().filter(|&index| devices::is_open(index));
        let made = index.map(|index| catch_unwind(|| waiting::make_room_for_others(index, bytes)));
        matches!(made, Some(Ok(Ok(true))))
    }
}

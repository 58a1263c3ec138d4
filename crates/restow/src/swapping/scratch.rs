//! The device memory that packing needs beyond the packed copies themselves, and that it wastes.

use alloc::collections::VecDeque;

use restow_storage::Storage;

use crate::PoolKind;
use crate::records::{Core, Slot};

/// At most this fraction of the device is kept free to pack into. A larger allocation is packed only when
/// there happens to be room. An eighth would cost as much as packing f32 gains.
const MOST_FRACTION: u64 = 32;
/// Nothing is kept free once this many times the device has been unpacked with nothing packed.
const IDLE_PASSES: u64 = 2;
/// One search for stale copies looks at this many allocations.
const SEARCHED: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct Scratch {
    /// The bytes to keep free, since a packed copy is made before the plain block is freed.
    pub(crate) bytes: u64,
    unpacked_since: u64,
    /// The allocations that were unpacked. A write to any of them leaves its packed copy stale.
    unpacked: VecDeque<Slot>,
}

impl Scratch {
    pub(super) fn note_packing<S: Storage>(&mut self, core: &Core<S>, packed_size: u64) {
        let most = core.pages.account(PoolKind::Device).reserved / MOST_FRACTION;
        (self.bytes, self.unpacked_since) = (self.bytes.max(packed_size).min(most), 0);
    }

    pub(super) fn note_unpacked<S: Storage>(&mut self, core: &mut Core<S>, slot: Slot) {
        self.unpacked_since = self.unpacked_since.saturating_add(core.table.record(slot).size);
        if self.unpacked_since / IDLE_PASSES > core.pages.account(PoolKind::Device).reserved {
            self.bytes = 0;
        }
        self.drop_stale_copies(core);
        self.unpacked.push_back(slot);
    }

    /// Frees packed copies whose owners have been written. It takes a bounded time, and may miss some.
    pub(crate) fn drop_stale_copies<S: Storage>(&mut self, core: &mut Core<S>) {
        for _ in 0..self.unpacked.len().min(SEARCHED) {
            let Some(slot) = self.unpacked.pop_front() else { break };
            match core.table.live_record(slot).filter(|record| !record.is_parked()) {
                Some(record) if core.packed.good_copy(slot, record).is_some() => {
                    self.unpacked.push_back(slot);
                }
                Some(_) => _ = core.drop_packed_copy(slot),
                None => {}
            }
        }
    }
}

//! The invariants of parked allocations and host copies.

use restow_storage::Storage;

use crate::PoolKind;
use crate::state::{State, flag};

impl<S: Storage> State<S> {
    /// Walks every parked allocation and host copy.
    pub(in crate::state) fn check_spilled(&self) {
        let mut parked = 0;
        for (slot, record) in self.core.table.live() {
            assert_eq!(record.is_parked(), self.spill.parked.contains_key(&slot));
            assert!(!(record.is_parked() && (record.is_fixed() || record.block.is_some())));
            let copied: u64 = self.host_pieces(slot).map(|piece| piece.size).sum();
            assert_eq!(copied > 0, record.has(flag::HOST_COPY));
            assert!(copied >= record.size || !(record.is_parked() || record.has(flag::SAVED)));
            parked += if record.is_parked() { record.size } else { 0 };
        }
        assert_eq!(parked, self.spill.parked_bytes.iter().sum());
        assert_eq!(parked, self.core.tallies.by_pool[PoolKind::Host as usize].bytes);
    }
}

//! The journal of one device's manager. While overflow is allowed it also has an operation for each launch,
//! so that the traffic under any budget can be worked out from it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use hashbrown::HashSet;
use restow::{HandleId, Manager};
use restow_cuda::CudaStorage;
use restow_trace::Recorder;

use crate::failure::{Result, Status};
use crate::heap::Block;
use crate::paging::tables;

/// Whether any journal has ever wanted to hear of launches. Until then a launch takes no device's lock.
static WANTS_LAUNCHES: AtomicBool = AtomicBool::new(false);

pub(crate) fn want_launches() {
    WANTS_LAUNCHES.store(true, Ordering::Relaxed);
}

#[inline]
pub(crate) fn wants_launches() -> bool {
    WANTS_LAUNCHES.load(Ordering::Relaxed)
}

#[derive(Default)]
pub(crate) struct Journal {
    recorder: Option<Recorder>,
    /// While a journal is kept, the end and the id of each live allocation, by its address.
    allocations: BTreeMap<u64, (u64, HandleId)>,
}

impl Journal {
    #[inline]
    pub(crate) fn is_kept(&self) -> bool {
        self.recorder.is_some()
    }

    /// Finishes the journal that is being kept, if there is one, and begins another if there is a path.
    pub(crate) fn replace<'a>(
        &mut self,
        manager: &Manager<CudaStorage>,
        path: Option<&str>,
        live: impl Iterator<Item = &'a Block>,
    ) -> Result {
        if let Some(recorder) = std::mem::take(self).recorder {
            manager.clear_event_hook();
            let failed = |error| {
                Status::WriteFailed.because(format_args!("the journal is incomplete: {error}"))
            };
            recorder.finish().map_err(failed)?;
        }
        if let Some(path) = path {
            let failed =
                |error| Status::WriteFailed.because(format_args!("cannot write {path}: {error}"));
            self.recorder = Some(restow_trace::record(manager, path).map_err(failed)?);
            live.for_each(|block| self.note_allocation(block));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn note_allocation(&mut self, block: &Block) {
        if self.is_kept() {
            self.allocations.insert(block.address, (block.addresses().end, block.handle.id()));
        }
    }

    #[inline]
    pub(crate) fn note_free(&mut self, address: u64) {
        if self.is_kept() {
            self.allocations.remove(&address);
        }
    }

    /// Records an operation on the allocations that words point into, and on those that their tables point
    /// into. A launch does not say what it writes, so they all count as read.
    pub(crate) fn note_launch(&self, words: &[u64]) {
        let Some(recorder) = &self.recorder else { return };
        let (mut words, mut seen, mut operands) = (words.to_vec(), HashSet::new(), Vec::new());
        let mut next = 0;
        while let Some(&word) = words.get(next) {
            if let Some((addresses, id)) = self.around(word).filter(|&(_, id)| seen.insert(id)) {
                operands.push(id);
                tables::add_entries(addresses, &mut words);
            }
            next += 1;
        }
        if !operands.is_empty() {
            recorder.note_operation(operands);
        }
    }

    fn around(&self, address: u64) -> Option<(Range<u64>, HandleId)> {
        let (&start, &(end, id)) = self.allocations.range(..=address).next_back()?;
        (address < end).then_some((start..end, id))
    }
}

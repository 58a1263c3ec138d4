//! A replay in the stable layout under a pager. Each operation is a launch, which has its operands
//! brought to the device.

use std::collections::HashSet;
use std::ops::Range;

use restow::storage::Storage;
use restow::{Access, Error, Handle, Manager};

use super::paged_journal::PagedJournal;
use super::pager::ReplayPager;
use crate::{Allocation, Event, Figures};

type Result<T = ()> = restow::Result<T>;

/// A pager, and the journal that follows it. Empty allocations are none of the pager's concern.
pub(super) struct Paged {
    pub(super) pager: Box<dyn ReplayPager>,
    pub(super) journal: Option<PagedJournal>,
    /// By the allocation's index.
    addresses: Vec<u64>,
    /// The counts of the workload's allocations. The manager's include the blocks that the pager set aside.
    figures: Figures,
}

impl Paged {
    pub(super) fn new(
        pager: Box<dyn ReplayPager>,
        journal: Option<PagedJournal>,
        allocations: usize,
    ) -> Self {
        Self { pager, journal, addresses: vec![0; allocations], figures: Figures::default() }
    }

    fn addresses_of<'a>(&self, all: impl IntoIterator<Item = Allocation<'a>>) -> Vec<Range<u64>> {
        let range = |it: Allocation| self.addresses[it.index]..self.addresses[it.index] + it.size;
        all.into_iter().filter(|it| it.size > 0).map(range).collect()
    }

    /// Writes any event but an allocation to the journal.
    pub(super) fn write(&mut self, event: Event<'_>) {
        self.journal.iter_mut().for_each(|journal| journal.write(event));
    }

    fn update_journal(&mut self) {
        self.journal.iter_mut().for_each(|journal| journal.follow(&*self.pager));
    }

    /// Makes an allocation, and [brings](Self::bring) it.
    pub(super) fn allocate<S: Storage>(
        &mut self,
        manager: &Manager<S>,
        allocation: Allocation<'_>,
    ) -> Result<Handle> {
        let size = allocation.size;
        let mut allocate = || {
            let handle = manager.reserve(size)?;
            let address = manager.resolve_for(&handle, Access::Read)?.address;
            let start = address.ok_or(Error::Invalid("a paged replay needs the stable layout"))?;
            Ok((start..start + size, handle))
        };
        let (addresses, handle) = match size {
            0 => (0..0, manager.reserve(0)?),
            _ => self.pager.place(&mut allocate)?,
        };
        self.addresses[allocation.index] = addresses.start;
        let pieces = (size > 0).then(|| self.pager.add(addresses));
        let figures = &mut self.figures;
        figures.allocations += 1;
        figures.allocated_bytes += size;
        figures.final_live_bytes += size;
        figures.peak_live_bytes = figures.peak_live_bytes.max(figures.final_live_bytes);
        self.bring([allocation], false)?;
        if let Some(journal) = &mut self.journal {
            journal.allocate(allocation, &pieces.unwrap_or_default(), &*self.pager);
        }
        Ok(handle)
    }

    /// The manager's figures, with the workload's own counts and the pager's bytes.
    pub(super) fn figures(&self, of_manager: Figures) -> Figures {
        let bytes = self.pager.bytes();
        Figures {
            peak_reserved_bytes: bytes.peak_reserved,
            final_reserved_bytes: bytes.reserved,
            driver_allocations: of_manager.driver_allocations,
            driver_bytes: of_manager.driver_bytes,
            spilled_bytes: bytes.spilled,
            fetched_bytes: bytes.fetched,
            ..self.figures
        }
    }

    pub(super) fn remove(&mut self, allocation: Allocation<'_>) {
        self.addresses_of([allocation]).into_iter().for_each(|it| self.pager.remove(it.start));
        self.figures.final_live_bytes -= allocation.size;
        self.write(Event::Free(allocation));
    }

    pub(super) fn bring<'a>(
        &mut self,
        operands: impl IntoIterator<Item = Allocation<'a>>,
        is_work: bool,
    ) -> Result {
        let mut addresses: Vec<_> = self.addresses_of(operands).iter().map(|it| it.start).collect();
        let mut named = HashSet::new();
        addresses.retain(|&address| named.insert(address));
        Ok(self.pager.bring(&addresses, is_work).inspect(|()| self.update_journal())?)
    }

    pub(super) fn finish<'a>(
        &mut self,
        written: impl IntoIterator<Item = Allocation<'a>>,
    ) -> Result {
        Ok(self.pager.finish(&self.addresses_of(written)).inspect(|()| self.update_journal())?)
    }

    pub(super) fn bind(&mut self, allocation: Allocation<'_>) -> Result {
        self.bring([allocation], false)?;
        self.addresses_of([allocation]).into_iter().for_each(|it| self.pager.bind(it.start));
        self.write(Event::Bind(allocation));
        self.finish([])
    }

    pub(super) fn unbind(&mut self, allocation: Allocation<'_>) {
        self.addresses_of([allocation]).into_iter().for_each(|it| self.pager.unbind(it.start));
        self.write(Event::Unbind(allocation));
    }

    pub(super) fn clean_up(&mut self) -> Result {
        self.write(Event::Cleanup);
        Ok(self.pager.trim().inspect(|()| self.update_journal())?)
    }
}

//! Chooses how each copy of a list runs. A stream runs the steps in order, so a wave needs no barrier.

use restow_storage::parts::Touch;
use restow_storage::{CopyList, PageId, StorageCopy, StorageError, StorageRange};

use super::slide::OnePass;
use super::table::{Kernel, Launch, Region};
use crate::CudaStorage;
use crate::side::Side;
use crate::storage::host_touch;

/// From this size on, a copy to or from the host goes to the copy engines, which leave the processors
/// to the runtime. Below it the call would take longer than the bytes.
const LEAST_TRANSFER: u64 = 64 << 10;

#[derive(Debug)]
pub(super) enum Step {
    Launch(Launch),
    /// One `cuMemcpyAsync`. Never from host to host, for which the driver would block.
    Transfer(Region),
}

#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub(super) steps: Vec<Step>,
    /// The host memory that the steps read and write.
    pub(super) on_host: Vec<Touch>,
}

impl Plan {
    pub(crate) fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Checks a list and appends it.
    pub(super) fn add(
        &mut self,
        storage: &CudaStorage,
        list: &CopyList,
    ) -> Result<(), StorageError> {
        storage.check(list)?;
        if let Some(OnePass { wave, slide }) = one_pass(storage, list) {
            self.launch(Kernel::Wave, wave);
            self.launch(Kernel::Slide, slide);
        } else {
            list.waves().for_each(|wave| self.add_wave(storage, wave));
        }
        Ok(())
    }

    fn add_wave(&mut self, storage: &CudaStorage, wave: &[StorageCopy]) {
        let mut locator = Locator::new(storage);
        let for_kernel = wave.iter().filter_map(|copy| {
            let (region, [from, to]) = locator.locate(copy);
            for (side, start, writes) in [(from, region.source, false), (to, region.target, true)] {
                if side == Side::Host {
                    self.on_host.push(host_touch(start, region.size, writes));
                }
            }
            let is_transfer = from != to && region.size >= LEAST_TRANSFER;
            if is_transfer {
                self.steps.push(Step::Transfer(region));
            }
            (!is_transfer).then_some(region)
        });
        let launches = Launch::cover(Kernel::Wave, for_kernel);
        self.steps.extend(launches.into_iter().map(Step::Launch));
    }

    fn launch(&mut self, kernel: Kernel, regions: Vec<Region>) {
        self.steps.extend(Launch::cover(kernel, regions).into_iter().map(Step::Launch));
    }
}

/// Finds copies' addresses. Most are between the same two pages as the one before.
struct Locator<'a> {
    storage: &'a CudaStorage,
    /// The last source's page and the last target's, each with its start.
    last: [Option<(PageId, u64, Side)>; 2],
}

impl<'a> Locator<'a> {
    fn new(storage: &'a CudaStorage) -> Self {
        Self { storage, last: [None; 2] }
    }

    #[inline]
    fn locate(&mut self, copy: &StorageCopy) -> (Region, [Side; 2]) {
        let mut find = |end: usize, StorageRange { page, offset, .. }| {
            let last = &mut self.last[end];
            last.take_if(|(known, ..)| *known != page);
            let (_, start, side) = *last.get_or_insert_with(|| {
                let (start, side) = self.storage.locate(StorageRange::new(page, 0, 0));
                (page, start, side)
            });
            (start + offset, side)
        };
        let ((source, from), (target, to)) = (find(0, copy.source), find(1, copy.target));
        (Region { source, target, size: copy.source.size }, [from, to])
    }
}

/// The list as one pass, if it has several waves, stays on the device and amounts to a slide.
fn one_pass(storage: &CudaStorage, list: &CopyList) -> Option<OnePass> {
    list.waves().nth(1)?;
    let mut locator = Locator::new(storage);
    let on_device = |copy| match locator.locate(copy) {
        (region, [Side::Device, Side::Device]) => Some(region),
        _ => None,
    };
    OnePass::of(&list.copies().iter().map(on_device).collect::<Option<Vec<_>>>()?)
}

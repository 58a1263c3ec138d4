//! Pages straight from the back end, filled with noise and checked against it.

use restow_storage::{
    CopyList, CopyQueue, MappingMut, Memory, PageId, PageRequest, Storage, StorageCopy,
    StorageRange, Timeline,
};
use restow_vulkan::{CopyEngine, VulkanQueue, VulkanStorage};

use crate::lab::{Lab, MIB, Result, TIMEOUT};
use crate::noise::{Noise, PERIOD, periods};

/// The position of the noise that fills a target before a copy.
pub(crate) const BACKGROUND: u64 = 7 * MIB + 512;

pub(crate) struct Pages<'a> {
    pub(crate) storage: VulkanStorage,
    /// Never the engine under test.
    queue: VulkanQueue,
    noise: &'a Noise,
    upload: PageId,
    readback: PageId,
}

/// Says that a page holds the noise from `position` on, in `size` bytes from `offset`.
#[derive(Clone, Copy)]
pub(crate) struct Expected {
    pub(crate) offset: u64,
    pub(crate) size: u64,
    pub(crate) position: u64,
}

/// Submits a list, and waits for it.
pub(crate) fn run_list(
    queue: &mut VulkanQueue,
    storage: &VulkanStorage,
    list: &CopyList,
) -> Result {
    let end = queue.submit(storage, list, &[])?;
    Ok(queue.timeline().wait(end, TIMEOUT)?)
}

impl<'a> Pages<'a> {
    pub(crate) fn new(lab: &'a Lab) -> Result<Self> {
        let mut storage = lab.gpu.storage()?;
        let upload = storage.allocate(&PageRequest::new(2 * PERIOD, Memory::Upload))?.id;
        let readback = storage.allocate(&PageRequest::new(PERIOD, Memory::Readback))?.id;
        let mut mapping = storage.map_mut(StorageRange::new(upload, 0, 2 * PERIOD))?;
        mapping
            .chunks_mut(PERIOD as usize)
            .for_each(|it| it.copy_from_slice(lab.noise.at(0, PERIOD)));
        mapping.finish()?;
        let queue = VulkanQueue::with_engine(lab.gpu.queue(0), CopyEngine::Transfer)?;
        Ok(Self { storage, queue, noise: &lab.noise, upload, readback })
    }

    pub(crate) fn allocate(&mut self, size: u64) -> Result<StorageRange> {
        let page = self.storage.allocate(&PageRequest::new(size, Memory::Device))?;
        Ok(StorageRange::new(page.id, 0, size))
    }

    fn run(&mut self, list: &CopyList) -> Result {
        run_list(&mut self.queue, &self.storage, list)
    }

    /// Writes the noise from `position` on over a whole page.
    pub(crate) fn fill(&mut self, page: StorageRange, position: u64) -> Result {
        let copies = periods(page.size).map(|part| StorageCopy {
            source: StorageRange::new(self.upload, position % PERIOD, part.end - part.start),
            target: StorageRange::new(page.page, part.start, part.end - part.start),
        });
        self.run(&copies.collect())
    }

    /// Checks a whole page: `changed`, in rising order, and between them the fill from `background`.
    pub(crate) fn check(
        &mut self,
        page: StorageRange,
        background: u64,
        changed: &[Expected],
    ) -> Result {
        for part in periods(page.size) {
            let size = part.end - part.start;
            let target = StorageRange::new(self.readback, 0, size);
            let source = StorageRange::new(page.page, part.start, size);
            self.run(&[StorageCopy { source, target }].into_iter().collect())?;
            let bytes = self.storage.map(target)?;
            let mut at = part.start;
            while at < part.end {
                let next = changed.get(changed.partition_point(|it| it.offset + it.size <= at));
                let (end, position) = match next {
                    Some(it) if it.offset <= at => {
                        (it.offset + it.size, it.position + at - it.offset)
                    }
                    _ => (next.map_or(part.end, |it| it.offset), background + at),
                };
                let size = end.min(part.end) - at;
                if bytes[(at - part.start) as usize..][..size as usize]
                    != *self.noise.at(position, size)
                {
                    return Err(
                        format!("a byte is wrong within {size} bytes of offset {at}").into()
                    );
                }
                at += size;
            }
        }
        Ok(())
    }
}

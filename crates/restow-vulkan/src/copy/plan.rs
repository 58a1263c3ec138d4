//! A checked [`CopyList`], sorted into what the shader copies and what `vkCmdCopyBuffer` does.
//!
//! Every byte of a wave goes to exactly one of the two, and no byte outside a copy is written.

use ash::vk;
use restow_storage::{CopyList, Memory, PageId, StorageCopy, StorageError, StorageRange};

use super::CopyEngine;
use super::table::{self, Dispatch, Region, VECTOR};
use crate::VulkanStorage;
use crate::commands::Scope;

/// One plan serves list after list, since fresh memory for a long list costs more than filling it.
#[derive(Debug, Default)]
pub(super) struct Plan {
    pub(super) waves: Vec<Wave>,
    /// The tables of every wave's dispatch.
    pub(super) table: Vec<u32>,
    /// The shader's share of the wave that is being planned.
    regions: Vec<Region>,
}

#[derive(Debug)]
pub(super) struct Wave {
    pub(super) dispatch: Option<Dispatch>,
    /// Source, target and region, grouped by the first two.
    pub(super) transfers: Vec<(vk::Buffer, vk::Buffer, vk::BufferCopy)>,
}

impl Wave {
    pub(super) fn scope(&self) -> Scope {
        let shader = self.dispatch.map_or(Scope::default(), |_| Scope::SHADER);
        if self.transfers.is_empty() { shader } else { shader.and(Scope::TRANSFER) }
    }
}

impl Plan {
    /// Forgets the last list, and plans this one.
    pub(super) fn replace(
        &mut self,
        storage: &VulkanStorage,
        list: &CopyList,
        engine: CopyEngine,
    ) -> Result<(), StorageError> {
        let Self { waves, table, regions } = self;
        waves.clear();
        table.clear();
        let [mut sources, mut targets] = [Addresses { storage, last: None }; 2];
        for copies in list.waves() {
            let mut transfers = Vec::new();
            regions.clear();
            for run in copies.chunk_by(continues) {
                let StorageCopy { source, target } = run[0];
                let size: u64 = run.iter().map(|copy| copy.source.size).sum();
                let addresses = (sources.of(source).zip(targets.of(target)))
                    .filter(|(from, to)| engine == CopyEngine::Shader && (from | to) % VECTOR == 0);
                let mut done = 0;
                if let Some((source, target)) = addresses.filter(|_| size >= VECTOR) {
                    done = size - size % VECTOR;
                    regions.push(Region { source, target, size: done });
                }
                if done < size {
                    let (from, to) = (storage.entry(source.page)?, storage.entry(target.page)?);
                    let (src_offset, dst_offset) = (source.offset + done, target.offset + done);
                    let region = vk::BufferCopy { src_offset, dst_offset, size: size - done };
                    transfers.push((from.buffer.raw, to.buffer.raw, region));
                }
            }
            transfers.sort_by_key(|&(source, target, _)| (source, target));
            let dispatch = table::append(table, regions);
            if dispatch.is_none() && !regions.is_empty() {
                return self.replace(storage, list, CopyEngine::Transfer);
            }
            waves.push(Wave { dispatch, transfers });
        }
        Ok(())
    }
}

/// Finds where the shader sees a range. It remembers one page, which the next range mostly shares.
#[derive(Clone, Copy)]
struct Addresses<'a> {
    storage: &'a VulkanStorage,
    last: Option<(PageId, Option<u64>)>,
}

impl Addresses<'_> {
    /// `None` outside device memory. Across the bus, the driver's copy is as fast and leaves the cores free.
    #[inline]
    fn of(&mut self, StorageRange { page, offset, .. }: StorageRange) -> Option<u64> {
        if self.last.is_none_or(|(last, _)| last != page) {
            let local = self.storage.entry(page).ok().filter(|it| it.memory == Memory::Device);
            self.last = Some((page, local.and_then(|entry| entry.buffer.address)));
        }
        Some(self.last?.1? + offset)
    }
}

/// Whether `next` starts, on both sides, where `copy` ends.
fn continues(copy: &StorageCopy, next: &StorageCopy) -> bool {
    [(copy.source, next.source), (copy.target, next.target)]
        .iter()
        .all(|(range, next)| (range.page, range.end()) == (next.page, next.offset))
}

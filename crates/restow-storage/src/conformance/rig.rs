//! The back end under test, with a model of what its pages should hold.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use crate::transfer::{PATIENCE, download, first_difference, upload};
use crate::{
    CopyList, CopyQueue, Limits, Memory, Page, PageId, PageRequest, Storage, StorageCopy,
    StorageError, StorageRange, Timeline, Wait,
};

/// Why a check failed.
pub(super) struct Why(pub(super) String);

impl From<StorageError> for Why {
    fn from(error: StorageError) -> Self {
        Self(format!("a valid call failed: {error}"))
    }
}

pub(super) type Outcome<T = ()> = Result<T, Why>;

pub(super) struct Rig<'a, S: Storage> {
    pub(super) storage: &'a mut S,
    pub(super) queues: [&'a mut dyn CopyQueue<S>; 2],
    pub(super) limits: Limits,
    pub(super) has_bytes: bool,
    pub(super) packing_cases: u64,
    /// What each filled page should hold, from its start.
    pub(super) model: BTreeMap<PageId, Vec<u8>>,
    /// The pages to release when the check is over.
    pub(super) pages: Vec<PageId>,
    patterns: u64,
}

/// A copy of `size` bytes between two places, each a page and an offset.
pub(super) fn copy(from: (PageId, u64), to: (PageId, u64), size: u64) -> StorageCopy {
    StorageCopy {
        source: StorageRange::new(from.0, from.1, size),
        target: StorageRange::new(to.0, to.1, size),
    }
}

pub(super) fn same_bytes(found: &[u8], expected: &[u8], what: &str) -> Outcome {
    ensure!(
        found.len() == expected.len(),
        "{what} has {} bytes, not {}",
        found.len(),
        expected.len()
    );
    match first_difference(found, expected) {
        None => Ok(()),
        Some(at) => Err(Why(format!("byte {at} of {what} is {}, not {}", found[at], expected[at]))),
    }
}

impl<'a, S: Storage> Rig<'a, S> {
    pub(super) fn new(
        storage: &'a mut S,
        queues: [&'a mut dyn CopyQueue<S>; 2],
        has_bytes: bool,
        packing_cases: u64,
    ) -> Self {
        let limits = storage.limits().clone();
        Self {
            storage,
            queues,
            limits,
            has_bytes,
            packing_cases,
            model: BTreeMap::new(),
            pages: Vec::new(),
            patterns: 0,
        }
    }

    pub(super) fn allocate(&mut self, request: PageRequest) -> Result<Page, StorageError> {
        self.storage.allocate(&request).inspect(|page| self.pages.push(page.id))
    }

    pub(super) fn page(&mut self, size: u64, memory: Memory) -> Outcome<PageId> {
        Ok(self.allocate(PageRequest::new(size, memory))?.id)
    }

    /// Bytes that differ from place to place, and from call to call.
    pub(super) fn pattern(&mut self, size: u64) -> Vec<u8> {
        self.patterns += 1;
        // Two primes, so that no shift by a power of two maps the pattern onto itself.
        (0..size).map(|at| (at % 251 + at / 65_521 + 37 * self.patterns) as u8).collect()
    }

    /// A device page that holds a new pattern.
    pub(super) fn filled(&mut self, size: u64) -> Outcome<PageId> {
        let page = self.page(size, Memory::Device)?;
        self.fill(page, 0, size)?;
        Ok(page)
    }

    /// Writes a new pattern, and ends the page's model there.
    pub(super) fn fill(&mut self, page: PageId, offset: u64, size: u64) -> Outcome {
        let bytes = self.pattern(size);
        if self.has_bytes {
            upload(self.storage, self.queues[0], StorageRange::new(page, offset, size), &bytes)?;
        }
        let model = self.model.entry(page).or_default();
        model.truncate(offset as usize);
        model.extend(bytes);
        Ok(())
    }

    /// Submits copies between filled pages, and applies them to the model.
    pub(super) fn submit(
        &mut self,
        queue: usize,
        list: &CopyList,
        waits: &[Wait<S::Timeline>],
    ) -> Outcome<Wait<S::Timeline>> {
        let value = self.queues[queue].submit(self.storage, list, waits)?;
        for StorageCopy { source, target } in list.copies() {
            let bytes =
                self.model[&source.page][source.offset as usize..source.end() as usize].to_vec();
            let model = self.model.get_mut(&target.page).expect("the page was filled");
            model[target.offset as usize..target.end() as usize].copy_from_slice(&bytes);
        }
        Ok(Wait { timeline: self.queues[queue].timeline().clone(), value })
    }

    /// Submits copies on the first queue, waits, and compares every page with the model.
    pub(super) fn run(&mut self, list: &CopyList) -> Outcome {
        let end = self.submit(0, list, &[])?;
        end.timeline.wait(end.value, PATIENCE)?;
        self.verify(0)
    }

    /// Compares every page with the model, reading through one queue.
    pub(super) fn verify(&mut self, queue: usize) -> Outcome {
        for (&page, expected) in self.model.iter().filter(|_| self.has_bytes) {
            let whole = StorageRange::new(page, 0, expected.len() as u64);
            let found = download(self.storage, self.queues[queue], whole)?;
            same_bytes(&found, expected, &format!("page {}", page.0))?;
        }
        Ok(())
    }

    /// Waits for both queues, and releases the check's pages.
    pub(super) fn clear(&mut self) -> Outcome {
        for queue in &mut self.queues {
            crate::transfer::run(self.storage, *queue, &CopyList::new())?;
        }
        self.model.clear();
        self.pages.drain(..).for_each(|page| self.storage.release(page));
        Ok(())
    }
}

//! Checks that a list of copies is one that a device may run.

use crate::races::{MOST_COPIES, RaceFinder};
use crate::{CopyList, Limits, PageId, StorageCopy, StorageError};

impl CopyList {
    /// Checks every rule of copies and waves, in `O(n log n)` at worst. A back end calls this
    /// before it touches a byte. `page_size` gives the usable size of each page that the back end knows.
    ///
    /// # Errors
    /// [`StorageError::Invalid`], naming the rule.
    pub fn check(
        &self,
        limits: &Limits,
        mut page_size: impl FnMut(PageId) -> Option<u64>,
    ) -> Result<(), StorageError> {
        let rule = |holds: bool, broken| {
            if holds { Ok(()) } else { Err(StorageError::Invalid(broken)) }
        };
        // The last page that was read and the last that was written, each with its size.
        let (mut known, mut finder) = ([None; 2], RaceFinder::default());
        for wave in self.waves() {
            for &StorageCopy { source, target } in wave {
                rule(source.size == target.size, "a copy's ranges differ in size")?;
                rule(source.size > 0, "a copy is empty")?;
                rule(
                    (source.offset | target.offset | source.size) & (limits.copy_alignment - 1)
                        == 0,
                    "a copy is not aligned",
                )?;
                rule(
                    limits.copies_within_page || source.page != target.page,
                    "this device cannot copy within one page",
                )?;
                for (range, known) in [source, target].iter().zip(&mut known) {
                    if known.is_none_or(|(page, _)| page != range.page) {
                        *known = page_size(range.page).map(|size| (range.page, size));
                    }
                    let Some((_, size)) = *known else { return rule(false, "no such page") };
                    rule(range.end() <= size, "a copy leaves its page")?;
                }
            }
            rule(wave.len() <= MOST_COPIES, "a wave has 2^31 copies or more")?;
            rule(!finder.races(wave), "a wave writes bytes that it also reads or writes")?;
        }
        Ok(())
    }
}

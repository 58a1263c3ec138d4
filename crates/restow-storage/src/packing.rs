//! The work of packing, which a [`CopyQueue`](crate::CopyQueue) with kernels for it runs beside copies.
//!
//! The crate `restow-packing` defines the format. Packed bytes may be copied anywhere, and unpacked there.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::fmt;

pub use restow_packing::{
    Contents, MOST_PLAIN, PACKED_ALIGNMENT, TILE, bound, directory_bytes, unpack,
};

use crate::touch::Touch;
use crate::{PageId, StorageError, StorageRange, Timeline, Wait};

/// One pass of a kernel over ranges of [`Memory::Device`](crate::Memory::Device), which do not overlap.
///
/// A plain range has any alignment, and from 1 to [`MOST_PLAIN`] bytes. A packed range starts at a
/// multiple of [`PACKED_ALIGNMENT`], and may be larger than the packed bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PackJob {
    /// Finds the size that the bytes would have when packed.
    Measure {
        /// The bytes read.
        plain: StorageRange,
    },
    /// Packs the bytes, and finds their size too. If that is more than the packed range has, the bytes
    /// of that range are unspecified. Nothing outside it is written.
    Pack {
        /// The bytes read.
        plain: StorageRange,
        /// The room to write in.
        packed: StorageRange,
    },
    /// Brings the plain bytes back. If the packed range holds anything but a packing of that many bytes,
    /// the plain ones are unspecified. Nothing outside the two ranges is touched.
    Unpack {
        /// The bytes read.
        packed: StorageRange,
        /// The bytes written.
        plain: StorageRange,
    },
}

impl PackJob {
    /// Its plain range.
    pub fn plain(&self) -> StorageRange {
        let (Self::Measure { plain } | Self::Pack { plain, .. } | Self::Unpack { plain, .. }) =
            self;
        *plain
    }

    /// Its packed range, if it has one.
    pub fn packed(&self) -> Option<StorageRange> {
        match *self {
            Self::Measure { .. } => None,
            Self::Pack { packed, .. } | Self::Unpack { packed, .. } => Some(packed),
        }
    }

    /// Whether it has a size among the [`PackedSizes`] of its submission.
    pub fn finds_size(&self) -> bool {
        !matches!(self, Self::Unpack { .. })
    }

    /// The ranges that it reads and writes.
    pub fn touches(&self) -> impl Iterator<Item = Touch> + use<> {
        let plain = Touch { range: self.plain(), writes: !self.finds_size() };
        let packed = self.packed().map(|range| Touch { range, writes: self.finds_size() });
        [plain].into_iter().chain(packed)
    }

    /// Checks the rules of a job, as a back end does before it touches a byte. `device_page_size` gives
    /// the usable size of each page of device memory that the back end knows.
    ///
    /// # Errors
    /// [`StorageError::Invalid`], naming the rule.
    pub fn check(
        &self,
        mut device_page_size: impl FnMut(PageId) -> Option<u64>,
    ) -> Result<(), StorageError> {
        let rule = |holds: bool, broken| holds.then_some(()).ok_or(StorageError::Invalid(broken));
        for Touch { range, .. } in self.touches() {
            let size = device_page_size(range.page);
            rule(size.is_some(), "packing needs pages of device memory")?;
            rule(Some(range.end()) <= size, "a range to pack or unpack leaves its page")?;
            rule(range.size > 0, "a range to pack or unpack is empty")?;
        }
        rule(self.plain().size <= MOST_PLAIN, "more than 8 GiB cannot be packed at once")?;
        self.packed().into_iter().try_for_each(|packed| {
            rule(packed.offset.is_multiple_of(PACKED_ALIGNMENT), "packed bytes are not aligned")?;
            rule(!packed.overlaps(&self.plain()), "packed and plain bytes overlap")
        })
    }

    /// Does the job on the host, given the bytes of its source and its target. Returns the size found.
    pub(crate) fn run_on(&self, source: &[u8], target: &mut [u8]) -> Option<u64> {
        match self {
            Self::Measure { .. } => Some(restow_packing::measure(source)),
            Self::Pack { .. } => Some(
                restow_packing::pack(source, target)
                    .unwrap_or_else(|_| restow_packing::measure(source)),
            ),
            // A kernel does not report malformed bytes either.
            Self::Unpack { .. } => {
                _ = restow_packing::unpack(source, target);
                None
            }
        }
    }

    /// The range that it reads, and the range that it writes.
    pub(crate) fn source_and_target(&self) -> (StorageRange, Option<StorageRange>) {
        match *self {
            Self::Measure { plain } => (plain, None),
            Self::Pack { plain, packed } => (plain, Some(packed)),
            Self::Unpack { packed, plain } => (packed, Some(plain)),
        }
    }
}

/// Jobs that a queue has accepted.
#[derive(Debug)]
pub struct PackSubmission {
    /// The value of the queue's timeline that marks their end.
    pub value: u64,
    /// The sizes that they find. Dropping this does not stop them.
    pub sizes: PackedSizes,
}

impl PackSubmission {
    /// For a back end: jobs that end at `end`. `read_sizes` is called only after that has passed.
    pub fn new<T: Timeline>(
        end: Wait<T>,
        read_sizes: impl Fn() -> Result<Vec<u64>, StorageError> + Send + 'static,
    ) -> Self {
        let Wait { timeline, value } = end;
        let get = move || (timeline.reached()? >= value).then(&read_sizes).transpose();
        Self { value, sizes: PackedSizes(Box::new(get)) }
    }
}

type GetSizes = dyn Fn() -> Result<Option<Vec<u64>>, StorageError> + Send;

/// The packed sizes that the jobs of one submission find. A queue keeps only some thousands of sizes, so
/// drop this once it is read.
pub struct PackedSizes(Box<GetSizes>);

impl PackedSizes {
    /// One size for each job that [finds one](PackJob::finds_size), in order. `None` until the jobs have
    /// ended. Never blocks.
    ///
    /// # Errors
    /// [`StorageError::DeviceLost`].
    pub fn get(&self) -> Result<Option<Vec<u64>>, StorageError> {
        (self.0)()
    }
}

impl fmt::Debug for PackedSizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PackedSizes").finish_non_exhaustive()
    }
}

//! Runs a copy queue's jobs of packing, and keeps the sizes that they find.

use std::sync::Arc;

use restow_storage::packing::{PackJob, PackSubmission};
use restow_storage::parts::SizeSlots;
use restow_storage::{StorageError, StorageRange, Wait};

use super::packer::Packer;
use crate::memory::DriverMemory;
use crate::side::Side;
use crate::{CudaDevice, CudaStorage, CudaStream, CudaTimeline};

const SLOT_BYTES: u64 = size_of::<u64>() as u64;

#[derive(Debug)]
pub(crate) struct JobRunner {
    packer: Packer,
    slots: SizeSlots,
    /// Pinned, so that the kernels write each size straight to the host.
    sizes: Arc<DriverMemory>,
}

impl JobRunner {
    pub(crate) fn new(device: &CudaDevice) -> Result<Self, StorageError> {
        let packer = Packer::new(device)?;
        let sizes =
            DriverMemory::plain(device, Side::Host, u64::from(SizeSlots::COUNT) * SLOT_BYTES)?;
        Ok(Self { packer, slots: SizeSlots::default(), sizes: Arc::new(sizes) })
    }

    /// Puts all the jobs on `stream`, which is the same at every call, or none, or else loses the device.
    pub(crate) fn submit(
        &self,
        stream: &mut CudaStream,
        storage: &CudaStorage,
        jobs: &[PackJob],
        waits: &[Wait<CudaTimeline>],
    ) -> Result<PackSubmission, StorageError> {
        storage.check_jobs(jobs)?;
        let (slots, sizes) = (self.slots.take(jobs)?, self.sizes.clone());
        let addresses = |range: StorageRange| {
            let start = storage.locate(range).0;
            start..start + range.size
        };
        let end = stream.submit_own(waits, jobs.is_empty(), |entered, stream, _| {
            let mut size_addresses = slots.iter().map(|slot| sizes.address() + slot * SLOT_BYTES);
            let mut size_at = || size_addresses.next().expect("each such job has a slot");
            jobs.iter().enumerate().try_for_each(|(done, job)| {
                let (packer, plain) = (&self.packer, addresses(job.plain()));
                // SAFETY: the ranges are checked, and their submitter keeps them alive. The free of the
                // slots' memory waits for the device.
                let started = unsafe {
                    match *job {
                        PackJob::Measure { .. } => {
                            packer.measure(entered, stream, plain, size_at())
                        }
                        PackJob::Pack { packed, .. } => {
                            packer.pack(entered, stream, plain, addresses(packed), Some(size_at()))
                        }
                        PackJob::Unpack { packed, .. } => {
                            packer.unpack(entered, stream, addresses(packed), plain)
                        }
                    }
                };
                started.map_err(|error| if done == 0 { error } else { entered.abandon() })
            })
        })?;
        Ok(PackSubmission::new(end, move || {
            let first = std::ptr::with_exposed_provenance::<u64>(sizes.address() as usize);
            // SAFETY: the slots lie in the pinned memory. Their jobs have ended, and no other job has them.
            Ok(slots
                .iter()
                .map(|slot| unsafe { first.add(slot as usize).read_volatile() })
                .collect())
        }))
    }
}

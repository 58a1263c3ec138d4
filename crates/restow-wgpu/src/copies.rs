//! Copy lists as wgpu commands.
//!
//! wgpu puts a barrier wherever a buffer is written, so waves need none of their own.

use restow_storage::{CopyList, CopyQueue, CopyRecorder, StorageCopy, StorageError, Wait};

use crate::{WgpuDevice, WgpuStorage, WgpuTimeline};

/// Submits copies to the device's queue, as one `copy_buffer_to_buffer` each.
///
/// It refuses a copy out of [`Readback`](restow_storage::Memory::Readback) memory with
/// [`StorageError::Unsupported`], and one that conflicts with a mapping with [`StorageError::Mapped`].
#[derive(Debug)]
pub struct WgpuQueue {
    timeline: WgpuTimeline,
}

impl WgpuDevice {
    /// A queue for restow's copies, with a timeline of its own.
    pub fn copy_queue(&self) -> WgpuQueue {
        WgpuQueue { timeline: self.timeline() }
    }
}

impl CopyQueue<WgpuStorage> for WgpuQueue {
    fn timeline(&self) -> &WgpuTimeline {
        &self.timeline
    }

    fn submit(
        &mut self,
        storage: &WgpuStorage,
        list: &CopyList,
        waits: &[Wait<WgpuTimeline>],
    ) -> Result<u64, StorageError> {
        let device = self.timeline.device();
        let signal = Wait {
            timeline: self.timeline.clone(),
            value: self.timeline.submitted().saturating_add(1),
        };
        let commands = device.scoped(|| {
            let descriptor = wgpu::CommandEncoderDescriptor { label: Some("restow copies") };
            let mut encoder = device.raw().create_command_encoder(&descriptor);
            encoder.record(storage, list, &signal).map(|()| encoder.finish())
        })??;
        device.submit([commands], waits, &signal)?;
        Ok(signal.value)
    }
}

/// Records copies as [`WgpuQueue`] does. The encoder must be of the storage's device and in no pass,
/// or wgpu fails its `finish`.
impl CopyRecorder<WgpuStorage> for wgpu::CommandEncoder {
    fn record(
        &mut self,
        storage: &WgpuStorage,
        list: &CopyList,
        until: &Wait<WgpuTimeline>,
    ) -> Result<(), StorageError> {
        storage.check(list, until.timeline.device())?;
        for StorageCopy { source, target } in list.copies() {
            let (from, to) = (storage.page(source.page)?, storage.page(target.page)?);
            to.note_copied_into();
            self.copy_buffer_to_buffer(
                &from.buffer,
                source.offset,
                &to.buffer,
                target.offset,
                source.size,
            );
        }
        Ok(())
    }
}

//! The suite that every back end passes, through the queue and through the recorder.

use restow::storage::conformance::Suite;
use restow::storage::{CopyList, CopyQueue, CopyRecorder, StorageError, Wait};
use restow_cuda::{CudaQueue, CudaRecorder, CudaStorage, CudaStream, CudaTimeline};

use crate::rig::{devices, point};

#[test]
fn queues_conform() {
    for device in devices() {
        let [mut queue, mut other] = [(); 2].map(|()| device.copy_queue().unwrap());
        Suite::new().run(&mut device.storage(), &mut queue, &mut other).unwrap();
    }
}

#[test]
fn the_kernels_that_pack_agree_with_the_host_on_many_ranges() {
    for device in devices() {
        let [mut queue, mut other] = [(); 2].map(|()| device.copy_queue().unwrap());
        assert_eq!(queue.start_packing(), Ok(true));
        Suite::new().packing_cases(200).run(&mut device.storage(), &mut queue, &mut other).unwrap();
    }
}

#[test]
fn queues_conform_on_a_borrowed_context_and_the_default_stream() {
    for owner in devices() {
        // SAFETY: the owner outlives the rest, and the default stream is always there.
        let (device, [mut queue, mut other]) = unsafe {
            let device = restow_cuda::CudaDevice::borrow(owner.raw()).unwrap();
            let streams = [(); 2].map(|()| CudaStream::borrow(&device, std::ptr::null_mut()));
            (device, streams.map(|stream| CudaQueue::new(stream.unwrap())))
        };
        Suite::new().run(&mut device.storage(), &mut queue, &mut other).unwrap();
    }
}

struct Recording(CudaStream, u64);

impl CopyQueue<CudaStorage> for Recording {
    fn timeline(&self) -> &CudaTimeline {
        self.0.timeline()
    }

    fn submit(
        &mut self,
        storage: &CudaStorage,
        list: &CopyList,
        waits: &[Wait<CudaTimeline>],
    ) -> Result<u64, StorageError> {
        // Values are skipped, as they are when batches are given up.
        self.1 += 3;
        let (signal, mut moves) = (point(&self.0, self.1), CudaRecorder::new());
        moves.record(storage, list, &signal)?;
        // SAFETY: they were recorded for this batch.
        self.0.submit(waits, &signal, |work| unsafe { work.run_moves(moves) })?;
        Ok(signal.value)
    }
}

#[test]
fn recorders_conform() {
    for device in devices() {
        let [mut queue, mut other] = [(); 2].map(|()| Recording(device.stream().unwrap(), 0));
        Suite::new().run(&mut device.storage(), &mut queue, &mut other).unwrap();
    }
}

//! What the tests share: the devices, the runtime's own driver calls, and a gate that holds a stream.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use restow::storage::{
    CopyList, CopyQueue, Memory, PageRequest, Storage, StorageCopy, StorageError, StorageRange,
    Timeline, Wait,
};
use restow_cuda::{CudaDevice, CudaQueue, CudaStorage, CudaStream, CudaTimeline};

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) fn devices() -> impl Iterator<Item = CudaDevice> {
    let count = CudaDevice::count().unwrap();
    assert!(count > 0, "there is no CUDA device");
    (0..count).map(|index| CudaDevice::open(index).unwrap())
}

/// Calls a function of the driver, with arguments of the types given, for its status.
macro_rules! driver {
    ($device:expr, $name:ident($($argument:expr => $kind:ty),*)) => {{
        type Function = unsafe extern "system" fn($($kind),*) -> u32;
        $device.function::<Function>(stringify!($name)).unwrap()($($argument),*)
    }};
}
pub(crate) use driver;

/// A copy of the runtime's own, which stands for its kernels.
pub(crate) fn launch_copy(device: &CudaDevice, stream: *mut c_void, to: u64, from: u64, size: u64) {
    // SAFETY: the tests pass ranges that they have resolved for this work.
    let status = unsafe {
        driver!(device, cuMemcpyAsync(to => u64, from => u64, size => u64, stream => *mut c_void))
    };
    assert_eq!(status, 0);
}

pub(crate) fn point(stream: &CudaStream, value: u64) -> Wait<CudaTimeline> {
    Wait { timeline: stream.timeline().clone(), value }
}

pub(crate) fn page(storage: &mut CudaStorage, size: u64, memory: Memory) -> StorageRange {
    StorageRange::new(storage.allocate(&PageRequest::new(size, memory)).unwrap().id, 0, size)
}

pub(crate) fn part(range: StorageRange, offset: u64, size: u64) -> StorageRange {
    StorageRange::new(range.page, range.offset + offset, size)
}

pub(crate) fn one_copy(source: StorageRange, target: StorageRange) -> CopyList {
    CopyList::from_iter([StorageCopy { source, target }])
}

pub(crate) fn run(
    storage: &CudaStorage,
    queue: &mut CudaQueue,
    list: &CopyList,
) -> Result<(), StorageError> {
    let value = queue.submit(storage, list, &[])?;
    queue.timeline().wait(value, PATIENCE)
}

/// Holds a stream, as a long kernel would, until it is opened.
///
/// A call that wrongly waits for the stream would hang. So the gate gives way by itself after a long
/// while, and opening it then fails the test.
pub(crate) struct Gate {
    opener: mpsc::Sender<()>,
    keeper: JoinHandle<bool>,
    _word: CudaStorage,
}

impl Gate {
    /// Submits a batch that ends at `value`, and not before the gate opens.
    pub(crate) fn close(device: &CudaDevice, stream: &mut CudaStream, value: u64) -> Self {
        let mut storage = device.storage();
        let word = page(&mut storage, 256, Memory::Uniform);
        storage.map_mut(word).unwrap().fill(0);
        let address = storage.buffer(word.page).unwrap();
        let hold = |work: &mut restow_cuda::Work<'_>| {
            // SAFETY: the gate's storage keeps the word until the stream has passed it.
            let status = unsafe {
                driver!(device, cuStreamWaitValue32_v2(
                    work.stream() => *mut c_void, address => u64, 1 => u32, 0 => u32
                ))
            };
            assert_eq!(status, 0);
            Ok(())
        };
        stream.submit(&[], &point(stream, value), hold).unwrap();
        let (opener, opened) = mpsc::channel();
        let keeper = std::thread::spawn(move || {
            let in_time = opened.recv_timeout(Duration::from_secs(8)).is_ok();
            // SAFETY: the word is pinned and aligned, and lasts until the stream has passed it.
            unsafe { AtomicU32::from_ptr(address as *mut u32) }.store(1, Ordering::Release);
            in_time
        });
        Self { opener, keeper, _word: storage }
    }

    #[track_caller]
    pub(crate) fn open(self) {
        _ = self.opener.send(());
        assert!(self.keeper.join().unwrap(), "a call waited for the device");
    }
}

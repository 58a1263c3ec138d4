//! The driver's own pool and copies, which restow is measured against.

use std::ffi::c_void;

use restow_cuda::CudaDevice;

pub(crate) type Raw = *mut c_void;

/// Looks up a function that returns a status, by its name and the types of its arguments.
macro_rules! function {
    ($device:expr, $name:ident($($argument:ty),* $(,)?)) => {
        $device.function::<unsafe extern "system" fn($($argument),*) -> u32>(stringify!($name))
    };
}
pub(crate) use function;

#[track_caller]
pub(crate) fn check(status: u32) {
    assert_eq!(status, 0, "the driver failed");
}

/// As a CUDA program has it, for the rest of the run.
pub(crate) fn make_current(device: &CudaDevice) {
    // SAFETY: the type is that of cuda.h, and `main` keeps the context.
    check(unsafe { function!(device, cuCtxPushCurrent_v2(Raw)).unwrap()(device.raw()) });
}

/// Returns a call that waits for a stream of the device.
pub(crate) fn synchronizer(device: &CudaDevice, stream: Raw) -> impl Fn() + use<> {
    // SAFETY: the type is that of cuda.h.
    let synchronize = unsafe { function!(device, cuStreamSynchronize(Raw)) }.unwrap();
    // SAFETY: each caller keeps its stream beside this.
    move || check(unsafe { synchronize(stream) })
}

/// A `CUmemPoolProps`.
#[repr(C)]
pub(crate) struct PoolProperties {
    kind: u32,
    handle_types: u32,
    location: [u32; 2],
    rest: [u64; 9],
}

/// Pinned memory of the first device.
pub(crate) const DEVICE_POOL: PoolProperties =
    PoolProperties { kind: 1, handle_types: 0, location: [1, 0], rest: [0; 9] };

/// A `CUmemcpyAttributes` that reads its sources in the stream's order, and gives no hint.
pub(crate) const IN_STREAM_ORDER: [u32; 6] = [1, 0, 0, 0, 0, 0];

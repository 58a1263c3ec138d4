//! Functions that exist only so that restow-watch can be seen to hook them.

use crate::state::call;
use crate::status::{NOT_SUPPORTED, Status};

export!(cuStandInInvention);

macro_rules! unsupported {
    ($($name:ident)+) => {$(
        export!($name);
        extern "C" fn $name() -> Status {
            call(stringify!($name), |_, _| Err(NOT_SUPPORTED))
        }
    )+};
}

unsupported! {
    cuLaunchKernel_ptsz cuLaunchKernelEx cuLaunchCooperativeKernel cuLaunchGrid
    cuMemcpy_ptds cuMemcpyPeerAsync cuMemcpy2D_v2 cuMemcpy3DAsync_v2 cuMemcpyBatchAsync_v2
    cuMemcpy3DBatchAsync_v2 cuMemsetD2D32Async cuStreamBatchMemOp_v2 cuMemBatchDecompressAsync
    cuMemPrefetchBatchAsync cuMemAllocPitch_v2 cuTensorMapEncodeTiled cuTexObjectCreate cuIpcGetMemHandle
}

/// No driver has this function. It returns a sum in which each of its arguments has a weight of its own.
extern "C" fn cuStandInInvention(
    a: u64,
    b: u64,
    c: u64,
    d: u64,
    e: u64,
    f: u64,
    float: f32,
    double: f64,
    on_stack: Words,
) -> Status {
    let all = [a, b, c, d, e, f, float as u64, double as u64].into_iter().chain(on_stack.0);
    all.zip(1..).map(|(value, weight)| value * weight).sum::<u64>() as Status
}

#[repr(C)]
struct Words([u64; 20]);

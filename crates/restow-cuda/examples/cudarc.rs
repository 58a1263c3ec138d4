//! A cudarc program runs its own kernel and a cuBLAS product on restow's memory, across moves.
//!
//! It needs a CUDA device, NVRTC and cuBLAS.

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, result::sgemm};
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use restow::storage::{Storage, StorageError};
use restow::{Access, Config, Layout, Manager};
use restow_cuda::{CudaDevice, CudaQueue, CudaStream};

const N: usize = 512;
const BYTES: u64 = (N * N * size_of::<f32>()) as u64;
const KERNEL: &str = r#"
extern "C" __global__ void fill(float* a, float* b) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    a[i] = i % 7;
    b[i] = i % 5;
}"#;

fn failed(error: impl std::fmt::Debug) -> StorageError {
    StorageError::Driver(format!("{error:?}"))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = CudaContext::new(0)?;
    let theirs = context.new_stream()?;
    let fill = context.load_module(cudarc::nvrtc::compile_ptx(KERNEL)?)?.load_function("fill")?;
    let blas = CudaBlas::new(theirs.clone())?;

    // restow borrows the context, and the stream twice: for batches, and for its own copies.
    // SAFETY: both are declared above, and so outlive all that follows.
    let (device, mut cuda, mut queue) = unsafe {
        let device = CudaDevice::borrow(context.cu_ctx().cast())?;
        let cuda = CudaStream::borrow(&device, theirs.cu_stream().cast())?;
        let queue = CudaQueue::new(CudaStream::borrow(&device, theirs.cu_stream().cast())?);
        (device, cuda, queue)
    };
    let storage = device.storage();
    let config = Config::new().layout(Layout::best(storage.limits()));
    let manager = Manager::new(storage, config)?;
    let stream = manager.stream(cuda.timeline().clone())?;

    let ballast = (0..64).map(|_| manager.reserve(BYTES)).collect::<Result<Vec<_>, _>>()?;
    let (a, b) = (manager.reserve(BYTES)?, manager.reserve(BYTES)?);

    // A pointer holds for one batch.
    let mut batch = manager.begin(&stream)?;
    let mut pointer = |handle, access| {
        manager.resolve_in(&mut batch, handle, access).map(|place| place.buffer + place.offset)
    };
    let before = [pointer(&a, Access::Overwrite)?, pointer(&b, Access::Overwrite)?];
    manager.submit(batch, |waits, signal| {
        cuda.submit(waits, signal, |_| {
            let (mut launch, shape) =
                (theirs.launch_builder(&fill), LaunchConfig::for_num_elems((N * N) as u32));
            // SAFETY: each thread writes one of the N * N floats of each matrix.
            unsafe { launch.arg(&before[0]).arg(&before[1]).launch(shape) }
                .map(drop)
                .map_err(failed)
        })
    })?;

    drop(ballast);
    manager.cleanup(&mut queue)?;

    let product = manager.reserve_moving(BYTES, &mut queue)?;
    let mut batch = manager.begin(&stream)?;
    let mut pointer = |handle, access| {
        manager.resolve_in(&mut batch, handle, access).map(|place| place.buffer + place.offset)
    };
    let after = [pointer(&a, Access::Read)?, pointer(&b, Access::Read)?];
    let out = pointer(&product, Access::Overwrite)? as *mut f32;
    manager.submit(batch, |waits, signal| {
        cuda.submit(waits, signal, |_| {
            let ([a, b], n, plain) = (after.map(|at| at as *const f32), N as i32, CUBLAS_OP_N);
            // SAFETY: all three are N by N floats, resolved for this batch.
            unsafe { sgemm(*blas.handle(), plain, plain, n, n, n, &1.0, a, n, b, n, &0.0, out, n) }
                .map_err(failed)
        })
    })?;

    let mut bytes = vec![0; BYTES as usize];
    manager.read(&product, 0, &mut bytes, &mut queue)?;
    for (at, &found) in bytes.as_chunks().0.iter().enumerate() {
        let (row, column) = (at % N, at / N);
        let expected: usize = (0..N).map(|k| (k * N + row) % 7 * ((column * N + k) % 5)).sum();
        assert_eq!(f32::from_le_bytes(found), expected as f32);
    }
    assert_ne!(before, after);
    println!(
        "{}: the matrices moved from {before:x?} to {after:x?}, and their product is right",
        device.name()
    );
    Ok(())
}

//! Devices that a test has to itself, and a few kernels.

use std::sync::LazyLock;

use cubecl_core::prelude::*;
use cubecl_core::{self as cubecl, calculate_cube_count_elemwise};
use cubecl_environment::future::block_on;
use cubecl_runtime::runtime::Runtime;
use cubecl_runtime::server::{Handle, IoError, ServerError};
use cubecl_wgpu::{Vulkan, WgpuDevice, WgpuDeviceKind, WgpuRuntime, WgpuSetup};
use restow_cubecl::{Config, Restow, RestowRuntime};

pub(crate) const MIB: usize = 1 << 20;

pub(crate) type OnWgpu = RestowRuntime<WgpuRuntime>;

/// A stock device of its own, on the one Vulkan device that all tests share.
pub(crate) fn new_device() -> WgpuDevice {
    static SETUP: LazyLock<WgpuSetup> = LazyLock::new(|| {
        let device = WgpuDevice::new(WgpuDeviceKind::DefaultDevice);
        cubecl_wgpu::init_setup::<Vulkan>(&device, Default::default())
    });
    cubecl_wgpu::init_device(SETUP.clone(), Default::default())
}

pub(crate) fn open(config: Config) -> (Restow, Client) {
    let restow = OnWgpu::open(&new_device(), config).unwrap();
    let client = restow.client();
    (restow, client)
}

pub(crate) fn stock_client() -> Client {
    <WgpuRuntime>::client(&new_device())
}

/// `size` bytes of words that count up from `first`.
pub(crate) fn counting(client: &Client, first: u32, size: usize) -> Handle {
    client.create_from_slice(u32::as_bytes(&(first..).take(size / 4).collect::<Vec<_>>()))
}

#[track_caller]
pub(crate) fn assert_counts(client: &Client, handle: &Handle, first: u32) {
    let bytes = block_on(client.read_async(vec![handle.clone()])).unwrap().remove(0);
    let wrong =
        u32::from_bytes(&bytes).iter().zip(first..).position(|(&word, right)| word != right);
    assert_eq!((wrong, bytes.len() as u64), (None, handle.size_in_used()));
}

/// Whether CubeCL's typed error for a lack of memory is at the root.
pub(crate) fn is_out_of_memory(error: &ServerError) -> bool {
    match error {
        ServerError::Several { errors, .. } => errors.iter().all(is_out_of_memory),
        ServerError::Unwritten { root, .. } => is_out_of_memory(root),
        other => {
            matches!(other, ServerError::Io(IoError::OutOfMemory { size, .. }) if *size < 1 << 40)
        }
    }
}

#[cube(launch)]
fn add_one_kernel(input: &[u32], output: &mut [u32]) {
    if ABSOLUTE_POS < output.len() {
        output[ABSOLUTE_POS] = input[ABSOLUTE_POS] + 1;
    }
}

#[cube(launch)]
fn bump_kernel(words: &[Atomic<u32>]) {
    if ABSOLUTE_POS < words.len() {
        words[ABSOLUTE_POS].fetch_add(1u32);
    }
}

#[cube(launch)]
fn broken_kernel(output: &mut [u32]) {
    push_validation_error("this kernel is broken".to_string());
    output[0] = 1u32;
}

fn words(handle: &Handle) -> BufferArg {
    // SAFETY: the handle has that many words.
    unsafe { BufferArg::from_raw_parts(handle.clone(), handle.size_in_used() as usize / 4) }
}

fn grid(client: &Client, handle: &Handle) -> (CubeCount, CubeDim) {
    let dim = CubeDim::new_1d(256);
    (calculate_cube_count_elemwise(client, handle.size_in_used() as usize / 4, dim), dim)
}

pub(crate) fn add_one_into(client: &Client, input: &Handle, output: &Handle) {
    let (count, dim) = grid(client, output);
    add_one_kernel::launch(client, count, dim, words(input), words(output));
}

pub(crate) fn add_one(client: &Client, input: &Handle) -> Handle {
    let output = client.empty(input.size_in_used() as usize);
    add_one_into(client, input, &output);
    output
}

/// Adds one in place, through a buffer that the kernel's signature says is only read.
pub(crate) fn bump(client: &Client, handle: &Handle) {
    let (count, dim) = grid(client, handle);
    bump_kernel::launch(client, count, dim, words(handle));
}

/// Launches a kernel that does not compile.
pub(crate) fn fail_to_write(client: &Client, output: &Handle) {
    broken_kernel::launch(client, CubeCount::new_single(), CubeDim::new_single(), words(output));
}

//! Opens the back end that the flags ask for, and runs a task on it.

pub(crate) mod adapter;
pub(crate) mod cuda;
mod device;
pub(crate) mod pager;
pub(crate) mod sim;
pub(crate) mod vulkan;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

use restow::storage::Storage;
use restow::storage::host::HostStorage;
use restow::storage::sim::SimStorage;
use restow_trace::HostVerifier;
use restow_vulkan::OpenError;

use crate::args::{Backend, Copier, Policy, Target};
use crate::failure::Failure;
use crate::output::note;
pub(crate) use device::Device;
use device::{Description, host_memory};

/// Work that runs on any back end.
pub(crate) trait Task {
    fn run<S: Storage>(self, device: Device<S>) -> Result<(), Failure>;
}

/// Refuses flags that do not go together, before any file is read.
pub(crate) fn check(target: &Target, block_size: Option<u64>, verify: bool) -> Result<(), Failure> {
    let on = |backends: &[Backend]| backends.contains(&target.backend);
    let fault = if verify && on(&[Backend::Sim]) {
        "`sim` holds no bytes, so none can be verified: use --backend host, vulkan, cuda or wgpu"
    } else if block_size.is_some() && !on(&[Backend::Sim]) {
        "--block-size is for --backend sim; --min-page-size lowers the floor on any back end"
    } else if target.copy == Copier::Shader && !on(&[Backend::Auto, Backend::Vulkan]) {
        "--copy shader is for --backend vulkan"
    } else if target.device.is_some() && !on(&[Backend::Auto, Backend::Vulkan, Backend::Cuda]) {
        "--device is for --backend vulkan or cuda"
    } else {
        return Ok(());
    };
    Err(Failure::input(fault))
}

pub(crate) fn run(
    target: &Target,
    policy: &Policy,
    verify: bool,
    task: impl Task,
) -> Result<(), Failure> {
    match target.backend {
        Backend::Sim => start(simulated(policy), target, task),
        Backend::Host => start(host(verify), target, task),
        Backend::Auto | Backend::Vulkan => match vulkan::find(target.device.as_deref()) {
            Ok(gpu) => start(vulkan::open(&gpu, target.copy, verify)?, target, task),
            Err(error @ (OpenError::NoLoader { .. } | OpenError::NoDevice))
                if target.backend == Backend::Auto
                    && target.device.is_none()
                    && target.copy != Copier::Shader =>
            {
                note(format_args!("using host memory: {error}"));
                start(host(verify), target, task)
            }
            Err(error @ OpenError::NoMatch { .. }) => Err(Failure::input(error)),
            Err(error) => Err(Failure::run(error)),
        },
        Backend::Cuda => {
            start(cuda::open(&cuda::find(target.device.as_deref())?, verify)?, target, task)
        }
        #[cfg(feature = "wgpu")]
        Backend::Wgpu => start(wgpu::open(verify)?, target, task),
        #[cfg(not(feature = "wgpu"))]
        Backend::Wgpu => Err(Failure::input("this restow was built without its `wgpu` feature")),
    }
}

fn start<S: Storage>(
    mut device: Device<S>,
    target: &Target,
    task: impl Task,
) -> Result<(), Failure> {
    if let Some(size) = target.min_page_size {
        let limits = &mut device.storage.limits;
        limits.min_page_size = size.clamp(limits.alignment, limits.max_page_size);
    }
    task.run(device)
}

pub(crate) fn simulated(policy: &Policy) -> Device<SimStorage> {
    let storage = sim::storage(&sim::limits(policy.block_size), policy);
    let [queue, spill @ ..] = [(); 3].map(|()| storage.queue());
    let description =
        Description { backend: "sim", device: "simulated, no bytes".into(), copy: None };
    let open_pager = sim::opener_of_pager(&storage);
    let mut device = Device::new(description, storage, queue).with_spill_queues(|| Ok(spill));
    device.open_pager = Some(Box::new(|caps, _| Ok(open_pager(caps))));
    device
}

pub(crate) fn host(verify: bool) -> Device<HostStorage> {
    // With a capacity, too much is refused with figures, and the kernel kills nothing.
    let storage = host_memory().map_or_else(HostStorage::new, HostStorage::with_capacity);
    let [queue, spill @ ..] = [(); 3].map(|()| storage.queue());
    let description = Description { backend: "host", device: "host memory".into(), copy: None };
    let mut device = Device::new(description, storage, queue).with_spill_queues(|| Ok(spill));
    device.in_host_memory = true;
    if verify {
        device.verifier = Some(Box::new(HostVerifier::new()));
    }
    device
}

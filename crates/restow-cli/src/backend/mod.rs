//! Opens the back end that the flags ask for, and runs a task on it.

pub(crate) mod adapter;
pub(crate) mod cuda;
pub(crate) mod sim;
pub(crate) mod vulkan;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

use restow::Manager;
use restow::storage::host::HostStorage;
use restow::storage::sim::SimStorage;
use restow::storage::{CopyQueue, Storage, StorageError};
use restow_trace::{HostVerifier, Verifier};
use restow_vulkan::OpenError;

use crate::args::{Backend, Copier, Target};
use crate::failure::Failure;
use crate::output::note;
use adapter::{Adapted, AdaptedQueue};

/// What a report says of a back end.
#[derive(Clone)]
pub(crate) struct Description {
    pub(crate) backend: &'static str,
    pub(crate) device: String,
    /// The copy engine, where there is a choice.
    pub(crate) copy: Option<String>,
}

impl std::fmt::Display for Description {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.backend, self.device)?;
        self.copy.iter().try_for_each(|engine| write!(f, ", {engine} copies"))
    }
}

/// Gives a manager that spills the queues with which it works ahead.
type AddQueues<S> = Box<dyn FnOnce(Manager<S>) -> restow::Result<Manager<S>>>;

/// An open back end.
pub(crate) struct Device<S: Storage> {
    pub(crate) description: Description,
    pub(crate) storage: Adapted<S>,
    pub(crate) queue: Box<dyn CopyQueue<Adapted<S>>>,
    pub(crate) verifier: Option<Box<dyn Verifier<Adapted<S>>>>,
    pub(crate) add_spill_queues: AddQueues<Adapted<S>>,
    /// Whether its memory is the host's, whatever size the driver gives its heap.
    pub(crate) in_host_memory: bool,
}

impl<S: Storage> Device<S> {
    pub(crate) fn new(
        description: Description,
        storage: S,
        queue: impl CopyQueue<S> + 'static,
    ) -> Self {
        let (storage, queue) = (Adapted::new(storage), Box::new(AdaptedQueue(queue)));
        let add_spill_queues = Box::new(Ok);
        Self {
            description,
            storage,
            queue,
            verifier: None,
            add_spill_queues,
            in_host_memory: false,
        }
    }

    /// `make` is called only if the manager spills.
    pub(crate) fn with_spill_queues<Q: CopyQueue<S> + Send + 'static>(
        self,
        make: impl FnOnce() -> Result<[Q; 2], StorageError> + 'static,
    ) -> Self {
        let add_spill_queues = Box::new(|manager: Manager<_>| {
            let [fetch, copy_out] = make()?.map(AdaptedQueue);
            manager.with_spill_queues(fetch, copy_out)
        });
        Self { add_spill_queues, ..self }
    }

    /// The most bytes that it can give now, if that is known.
    pub(crate) fn room(&self) -> Option<u64> {
        let host = if self.in_host_memory { host_memory() } else { None };
        [self.storage.limits().capacity, self.storage.headroom(), host].into_iter().flatten().min()
    }
}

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
    block_size: Option<u64>,
    verify: bool,
    task: impl Task,
) -> Result<(), Failure> {
    match target.backend {
        Backend::Sim => start(simulated(block_size), target, task),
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

pub(crate) fn simulated(block_size: Option<u64>) -> Device<SimStorage> {
    let storage = SimStorage::with_limits(sim::limits(block_size));
    let [queue, spill @ ..] = [(); 3].map(|()| storage.queue());
    let description =
        Description { backend: "sim", device: "simulated, no bytes".into(), copy: None };
    Device::new(description, storage, queue).with_spill_queues(|| Ok(spill))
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

/// The bytes that this process could have without swapping, within its container's limit.
fn host_memory() -> Option<u64> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let available = Some(system.available_memory()).filter(|&bytes| bytes > 0)?;
    let container =
        system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    Some(container.map_or(available, |bytes| bytes.min(available)))
}

//! An open back end of any kind, as the commands see it.

use restow::Manager;
use restow::storage::{CopyQueue, Storage, StorageError};
use restow_trace::{ReplayPager, Verifier};

use super::adapter::{Adapted, AdaptedQueue, Settle};
use super::pager::Caps;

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

/// Puts a pager beneath the storage's spans.
type OpenPager = Box<dyn FnOnce(Caps, Settle) -> Result<Box<dyn ReplayPager>, StorageError>>;

/// An open back end.
pub(crate) struct Device<S: Storage> {
    pub(crate) description: Description,
    pub(crate) storage: Adapted<S>,
    pub(crate) queue: Box<dyn CopyQueue<Adapted<S>>>,
    pub(crate) verifier: Option<Box<dyn Verifier<Adapted<S>>>>,
    pub(crate) add_spill_queues: AddQueues<Adapted<S>>,
    /// `None` if the back end cannot page.
    pub(crate) open_pager: Option<OpenPager>,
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
            open_pager: None,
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

/// The bytes that this process could have without swapping, within its container's limit.
pub(super) fn host_memory() -> Option<u64> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let available = Some(system.available_memory()).filter(|&bytes| bytes > 0)?;
    let container =
        system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    Some(container.map_or(available, |bytes| bytes.min(available)))
}

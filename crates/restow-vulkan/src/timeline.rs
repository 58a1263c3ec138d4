//! Timeline semaphores.
//!
//! Each remembers the highest value that restow has submitted a signal for. That keeps signals
//! rising, and tells a drop how far it must wait: never for a value that nobody will signal.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ash::vk::{self, Handle};
use restow_storage::parts::{Drain, LastSeen};
use restow_storage::{StorageError, Timeline};

use crate::{VulkanDevice, require};

/// How long a drop waits for the device before it leaks instead. Several times the 2 s after which
/// Windows resets a stuck GPU, and enough for a software driver to copy its whole heap.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

/// What every counter reads after Windows has reset the GPU. The driver may report nothing else.
const AFTER_RESET: u64 = u64::MAX;

/// A timeline semaphore. Clones are cheap, and are the same semaphore.
#[derive(Clone, Debug)]
pub struct VulkanTimeline(Arc<Semaphore>);

#[derive(Debug)]
struct Semaphore {
    raw: vk::Semaphore,
    owned: bool,
    /// A value that the counter is known to have reached.
    seen: AtomicU64,
    submitted: AtomicU64,
    /// The handle of the queue that the last of those signals went to, or 0.
    queue: AtomicU64,
    device: VulkanDevice,
}

impl VulkanTimeline {
    /// Makes a semaphore at 0, which is destroyed with the last clone. Keep one for as long as your
    /// own submissions use it; restow's keep theirs.
    ///
    /// # Errors
    /// The driver's.
    pub fn new(device: &VulkanDevice) -> Result<Self, StorageError> {
        device.alive()?;
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: `timelineSemaphore` is enabled.
        let raw = device.check(unsafe { device.raw().create_semaphore(&info, None) })?;
        Ok(Self::register(device, raw, true))
    }

    /// Borrows the caller's semaphore.
    ///
    /// # Safety
    /// It is a timeline semaphore of `device`, and outlives the result and its clones.
    pub unsafe fn from_raw(device: &VulkanDevice, semaphore: vk::Semaphore) -> Self {
        Self::register(device, semaphore, false)
    }

    /// The semaphore, for the caller's own submissions.
    pub fn raw(&self) -> vk::Semaphore {
        self.0.raw
    }

    fn register(device: &VulkanDevice, raw: vk::Semaphore, owned: bool) -> Self {
        let (seen, submitted, queue) = Default::default();
        let semaphore =
            Arc::new(Semaphore { raw, owned, seen, submitted, queue, device: device.clone() });
        device.0.timelines.add(&semaphore);
        Self(semaphore)
    }

    pub(crate) fn device(&self) -> &VulkanDevice {
        &self.0.device
    }

    /// The highest value that a [`VulkanQueue`](crate::VulkanQueue) or a
    /// [`VulkanStream`](crate::VulkanStream) has submitted a signal of, or 0.
    pub fn submitted(&self) -> u64 {
        self.0.submitted.load(Ordering::Acquire)
    }

    pub(crate) fn note_submitted(&self, value: u64, queue: vk::Queue) {
        self.0.submitted.fetch_max(value, Ordering::AcqRel);
        self.0.queue.store(queue.as_raw(), Ordering::Release);
    }

    pub(crate) fn was_submitted_to(&self, queue: vk::Queue) -> bool {
        self.0.queue.load(Ordering::Acquire) == queue.as_raw()
    }

    /// Refuses a signal that would not raise the counter, or that would pass for a reset.
    pub(crate) fn check_signal(&self, value: u64) -> Result<(), StorageError> {
        require(value != AFTER_RESET, "a signal of u64::MAX would pass for a GPU reset")?;
        require(
            value > self.submitted().max(self.last_seen()),
            "a signal does not raise its timeline",
        )
    }

    /// Whether `value` is known to be reached. Asks the driver only if it must.
    pub(crate) fn passed(&self, value: u64) -> bool {
        self.last_seen() >= value || self.reached().is_ok_and(|reached| reached >= value)
    }

    /// Refuses a value that is too far ahead of the counter to be waited for or signalled.
    pub(crate) fn check_range(&self, value: u64) -> Result<(), StorageError> {
        let near = |at| value.saturating_sub(at) <= self.device().facts().max_timeline_difference;
        require(
            near(self.last_seen()) || near(self.reached()?),
            "a timeline value is too far ahead",
        )
    }

    /// Waits for all that restow submitted, through passing failures. True if the driver has said
    /// that none of it is still running, which it does at once on a device that is really lost.
    pub(crate) fn drain(&self) -> bool {
        self.drain_to(self.submitted(), PATIENCE)
    }

    /// [`drain`](Self::drain), as far as a value that was submitted, and for at most `timeout`.
    pub(crate) fn drain_to(&self, value: u64, timeout: Duration) -> bool {
        let start = Instant::now();
        while self.last_seen() < value {
            let left = timeout.saturating_sub(start.elapsed());
            // Not `wait`: after a loss, it is the driver's own wait that ends the work's use of
            // its resources.
            match self.wait_in_driver(value, left) {
                // The work is over, whatever the counter says. Reading it notes a reset.
                Ok(()) => {
                    let _ = self.counter();
                    break;
                }
                Err(StorageError::DeviceLost) => break,
                Err(_) if self.counter().is_ok_and(|reached| reached >= value) => break,
                Err(_) if left.is_zero() => return false,
                Err(_) => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        true
    }

    /// Asks the driver for the counter, even on a device that counts as lost.
    fn counter(&self) -> Result<u64, StorageError> {
        let device = self.device();
        // SAFETY: the semaphore is a live timeline of this device.
        match device.check(unsafe { device.raw().get_semaphore_counter_value(self.raw()) })? {
            AFTER_RESET => Err(device.failed(vk::Result::ERROR_DEVICE_LOST)),
            value => Ok(value.max(self.0.seen.fetch_max(value, Ordering::AcqRel))),
        }
    }

    /// A wait that ends well does not show that the work ran: only the counter tells that from a reset.
    fn wait_in_driver(&self, value: u64, timeout: Duration) -> Result<(), StorageError> {
        let (semaphores, values) = ([self.raw()], [value]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        let nanoseconds = u64::try_from(timeout.as_nanos()).unwrap_or(u64::MAX);
        // SAFETY: the semaphore is a live timeline of this device.
        self.device().check(unsafe { self.device().raw().wait_semaphores(&info, nanoseconds) })
    }
}

impl Timeline for VulkanTimeline {
    fn reached(&self) -> Result<u64, StorageError> {
        self.device().alive()?;
        self.counter()
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<(), StorageError> {
        if self.last_seen() < value && !self.device().is_lost() {
            self.check_range(value)?;
            self.wait_in_driver(value, timeout)?;
            self.counter()?;
        }
        self.device().alive()
    }
}

impl LastSeen for VulkanTimeline {
    fn last_seen(&self) -> u64 {
        self.0.seen.load(Ordering::Acquire)
    }
}

impl PartialEq for VulkanTimeline {
    fn eq(&self, other: &Self) -> bool {
        self.raw() == other.raw() && self.device().same_as(other.device()).is_ok()
    }
}

impl Eq for VulkanTimeline {}

impl Drop for Semaphore {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: each of restow's unfinished submissions holds a clone of what it uses.
            unsafe { self.device.raw().destroy_semaphore(self.raw, None) };
        }
    }
}

impl Drain for Semaphore {
    fn drain(self: Arc<Self>, timeout: Duration) -> bool {
        let timeline = VulkanTimeline(self);
        timeline.drain_to(timeline.submitted(), timeout)
    }
}

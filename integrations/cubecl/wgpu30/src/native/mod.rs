//! All that differs between versions of wgpu, for wgpu 30. The other files are restow-wgpu's.
//!
//! This version keeps wgpu-core out of reach. It reports a loss only to one callback, which belongs to
//! the caller, and by a panic in `Device::poll`. So a loss is found by making a mistake, which only a
//! lost device does not complain of.
//!
//! Its poll can also panic when a wait times out while another thread polls (wgpu, pull request 9958).
//! So this never asks it to wait.

mod reset;

use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use restow_storage::StorageError;
use wgpu::wgc::error::ContextError;
use wgpu::{BufferUsages, ErrorFilter, wgt};

/// Names a submission, to wait for it.
#[derive(Clone, Debug)]
pub(crate) struct Submission {
    has_finished: Arc<AtomicBool>,
}

/// The time between two polls of a wait.
const PAUSE: Duration = Duration::from_micros(50);

pub(crate) struct Native {
    device: wgpu::Device,
    queue: wgpu::Queue,
    witness: Option<Box<dyn reset::Witness>>,
    has_panicked: AtomicBool,
}

impl Native {
    pub(crate) fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self, StorageError> {
        if cfg!(target_family = "wasm") {
            return Err(StorageError::Unsupported("a device that the host cannot wait for"));
        }
        let scope = device.push_error_scope(ErrorFilter::Validation);
        // A queue takes only its own device's command buffers, and says so to that device.
        let encoder = device.create_command_encoder(&Default::default());
        let submitted = catch_unwind(AssertUnwindSafe(|| queue.submit([encoder.finish()])));
        if pollster::block_on(scope.pop()).is_some() || submitted.is_err() {
            return Err(StorageError::Invalid("the queue belongs to another device"));
        }
        Ok(Self {
            device: device.clone(),
            queue: queue.clone(),
            witness: reset::witness(device),
            has_panicked: AtomicBool::new(false),
        })
    }

    /// Devices of different instances may compare equal, so each borrowing counts as a device.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }

    /// Fails only if the work will never run.
    pub(crate) fn submit(&self, queue: &wgpu::Queue, commands: Vec<wgpu::CommandBuffer>) -> Result<(), StorageError> {
        let [validation, internal, memory] =
            [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory]
                .map(|filter| self.device.push_error_scope(filter));
        queue.submit(commands);
        let errors = [memory, internal, validation].map(|scope| pollster::block_on(scope.pop()));
        // The others are of what the command buffers had put off until they were submitted.
        let is_refusal = |error: &wgpu::Error| {
            let context = error.source().and_then(|it| it.downcast_ref::<ContextError>());
            context.is_none_or(|it| it.fn_ident == "Queue::submit")
        };
        let refusal = errors.into_iter().flatten().find(is_refusal);
        refusal.map_or(Ok(()), |error| Err(StorageError::Driver(error.to_string())))
    }

    /// Calls `done` once all work so far has finished. Returns the last submission, unless it has.
    pub(crate) fn when_done(&self, done: impl FnOnce() + Send + 'static) -> Option<Submission> {
        let submission = Submission { has_finished: Arc::default() };
        let has_finished = submission.has_finished.clone();
        self.queue.on_submitted_work_done(move || {
            done();
            has_finished.store(true, Release);
        });
        Some(submission)
    }

    pub(crate) fn poll(&self, how: wgt::PollType<Submission>) -> Result<(), StorageError> {
        let start = Instant::now();
        loop {
            if catch_unwind(AssertUnwindSafe(|| self.device.poll(wgt::PollType::Poll))).is_err() {
                self.has_panicked.store(true, Relaxed);
                return Err(StorageError::DeviceLost);
            }
            let wgt::PollType::Wait { submission_index: Some(awaited), timeout } = &how else {
                return Ok(());
            };
            if awaited.has_finished.load(Acquire) {
                return Ok(());
            }
            if timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
                return Err(StorageError::TimedOut);
            }
            thread::sleep(PAUSE);
        }
    }

    pub(crate) fn is_lost(&self) -> bool {
        let scope = self.device.push_error_scope(ErrorFilter::Validation);
        drop(self.device.create_buffer(&wgpu::BufferDescriptor {
            label: Some("restow's probe, which is invalid on purpose"),
            size: 0,
            usage: BufferUsages::empty(),
            mapped_at_creation: false,
        }));
        let was_silent = pollster::block_on(scope.pop()).is_none();
        let was_reset = self.witness.as_ref().is_some_and(|it| it.has_seen_a_reset());
        was_silent || was_reset || self.has_panicked.load(Relaxed)
    }
}

/// Hands a resource of Direct3D 12 to wgpu-hal.
///
/// # Safety
/// The resource is a buffer of at least `size` bytes.
#[cfg(windows)]
#[allow(unsafe_code)]
pub(crate) unsafe fn dx12_buffer(
    resource: windows::Win32::Graphics::Direct3D12::ID3D12Resource,
    size: u64,
) -> wgpu::hal::dx12::Buffer {
    // SAFETY: the caller's promise.
    unsafe { wgpu::hal::dx12::Device::buffer_from_raw(resource, size) }
}

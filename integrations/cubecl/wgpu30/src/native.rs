//! All that differs between versions of wgpu, for wgpu 30. The other files are restow-wgpu's.
//!
//! This version keeps wgpu-core out of reach. It reports a loss only to one callback, which belongs to
//! the caller, and by a panic in `Device::poll`. So a loss is found by asking for what a lost device
//! refuses at once.
//!
//! Its poll can also panic when a wait times out while another thread polls (wgpu, pull request 9958).
//! So this never asks it to wait.

use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError};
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
    /// No work uses it, so mapping it fails only if the device is lost.
    probe: Mutex<wgpu::Buffer>,
    has_panicked: AtomicBool,
}

fn small_buffer(device: &wgpu::Device, usage: BufferUsages) -> wgpu::Buffer {
    let label = Some("restow probe");
    device.create_buffer(&wgpu::BufferDescriptor { label, size: 4, usage, mapped_at_creation: false })
}

impl Native {
    pub(crate) fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self, StorageError> {
        if cfg!(target_family = "wasm") {
            return Err(StorageError::Unsupported("a device that the host cannot wait for"));
        }
        let scope = device.push_error_scope(ErrorFilter::Validation);
        let probe = small_buffer(device, BufferUsages::MAP_READ);
        // A queue takes only its own device's command buffers, and says so to that device.
        let encoder = device.create_command_encoder(&Default::default());
        let submitted = catch_unwind(AssertUnwindSafe(|| queue.submit([encoder.finish()])));
        if pollster::block_on(scope.pop()).is_some() || submitted.is_err() {
            return Err(StorageError::Invalid("the queue belongs to another device"));
        }
        Ok(Self {
            device: device.clone(),
            queue: queue.clone(),
            probe: Mutex::new(probe),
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
        let probe = self.probe.lock().unwrap_or_else(PoisonError::into_inner);
        let scope = self.device.push_error_scope(ErrorFilter::Validation);
        let was_refused = Arc::new(AtomicBool::new(false));
        let noted = was_refused.clone();
        probe.map_async(wgpu::MapMode::Read, .., move |mapped| noted.store(mapped.is_err(), Relaxed));
        // Read first: giving the mapping up fails it too.
        let was_refused = was_refused.load(Relaxed);
        probe.unmap();
        drop(scope.pop());
        was_refused || self.has_panicked.load(Relaxed)
    }
}

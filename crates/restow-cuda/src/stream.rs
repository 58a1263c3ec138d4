//! A CUDA stream with a timeline: the runtime's batches, and restow's copies, are submitted here.

use std::ffi::c_void;

use restow_storage::{StorageError, Wait};

use crate::context::{Entered, call};
use crate::copy::Launcher;
use crate::driver::{CU_STREAM_NON_BLOCKING, Raw};
use crate::timeline::PATIENCE;
use crate::{CudaDevice, CudaGraph, CudaRecorder, CudaTimeline, require};

/// `CU_STREAM_PER_THREAD`, which names another stream on each thread.
pub(crate) const PER_THREAD: usize = 2;

/// A stream, new or borrowed, and the timeline that its submissions signal.
///
/// It takes 448 KiB of device memory outside any budget, which then serves the next stream. Dropping it
/// waits for its submissions, for at most 10 s.
#[derive(Debug)]
pub struct CudaStream {
    launcher: Launcher,
    timeline: CudaTimeline,
    handle: StreamHandle,
}

#[derive(Debug)]
struct StreamHandle {
    device: CudaDevice,
    raw: Raw,
    owned: bool,
}

impl CudaDevice {
    /// A new stream, which does not wait for the default stream.
    ///
    /// # Errors
    /// The driver's.
    pub fn stream(&self) -> Result<CudaStream, StorageError> {
        CudaStream::create(self)
    }
}

impl CudaStream {
    fn create(device: &CudaDevice) -> Result<Self, StorageError> {
        device.context().alive()?;
        let (entered, mut raw) = (device.context().enter()?, Raw::NULL);
        // SAFETY: it writes one handle.
        unsafe { call!(entered, cuStreamCreate(&mut raw, CU_STREAM_NON_BLOCKING)) }?;
        Self::new(StreamHandle { device: device.clone(), raw, owned: true })
    }

    /// Borrows the runtime's `CUstream`, which may be null for the default stream. One stream may be
    /// borrowed many times, each with a timeline of its own.
    ///
    /// # Safety
    /// It is a stream of the device's context, and outlives this value.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] for the per-thread default stream, or the driver's failure.
    pub unsafe fn borrow(device: &CudaDevice, stream: *mut c_void) -> Result<Self, StorageError> {
        require(stream.addr() != PER_THREAD, "the per-thread default stream is not one stream")?;
        Self::new(StreamHandle { device: device.clone(), raw: Raw(stream), owned: false })
    }

    fn new(handle: StreamHandle) -> Result<Self, StorageError> {
        let device = handle.device.clone();
        device.context().alive()?;
        let launcher = Launcher::new(&device)?;
        Ok(Self { launcher, timeline: CudaTimeline::new(&device), handle })
    }

    /// Its `CUstream`.
    pub fn raw(&self) -> *mut c_void {
        self.handle.raw.0
    }

    /// The timeline that its submissions signal.
    pub fn timeline(&self) -> &CudaTimeline {
        &self.timeline
    }

    /// Makes the stream wait for `waits`, calls `launch` to put the batch's work on it, and signals
    /// `signal` after that work. The context is current within `launch`. Does not wait for the device.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if `signal` is not a later point on this stream's timeline, a wait
    /// was never submitted or is of another context, or the stream is capturing. Else the driver's
    /// failure, or that of `launch`. CUDA cannot take work back, so the call then waits for what
    /// `launch` did start, and whatever that work writes is undefined.
    pub fn submit(
        &mut self,
        waits: &[Wait<CudaTimeline>],
        signal: &Wait<CudaTimeline>,
        launch: impl FnOnce(&mut Work<'_>) -> Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        require(signal.timeline == self.timeline, "the signal is for another stream")?;
        require(
            signal.value > self.timeline.submitted(),
            "the signal would not raise the timeline",
        )?;
        require(signal.value < u64::MAX, "the last value stands for a lost device")?;
        let (device, stream) = (&self.handle.device, self.handle.raw);
        device.context().alive()?;
        self.begin(&device.context().enter()?, waits)?;

        let entered = &device.context().bind()?;
        let work = &mut Work { device, entered, stream, launcher: &mut self.launcher };
        let done = launch(work).and_then(|()| refuse_capturing(entered, stream));
        let done = done.and_then(|()| self.timeline.signal(entered, stream, signal.value));
        if done.is_err() {
            // SAFETY: the stream is alive.
            _ = unsafe { call!(entered, cuStreamSynchronize(stream)) };
        }
        device.context().alive().and(done)
    }

    /// Makes the stream's later work wait for `waits`, and signals nothing. Does not wait for the device.
    ///
    /// # Errors
    /// As [`submit`](Self::submit).
    pub fn hold_back(&mut self, waits: &[Wait<CudaTimeline>]) -> Result<(), StorageError> {
        self.begin(&self.handle.device.context().enter()?, waits)
    }

    /// Captures what `launch` puts on the stream as a graph, and runs none of it. Within `launch` the
    /// manager may allocate, but not through a queue on this stream.
    ///
    /// # Errors
    /// That of `launch`, or the driver's, which refuses to capture the default stream.
    pub fn capture(
        &mut self,
        launch: impl FnOnce(*mut c_void) -> Result<(), StorageError>,
    ) -> Result<CudaGraph, StorageError> {
        CudaGraph::capture(&self.handle.device, self.handle.raw, launch)
    }

    /// Runs restow's own work, and returns the point that marks its end. `launch` must start all of the work,
    /// start none of it, or declare the device lost.
    pub(crate) fn submit_own(
        &mut self,
        waits: &[Wait<CudaTimeline>],
        is_empty: bool,
        launch: impl FnOnce(&Entered<'_>, Raw, &mut Launcher) -> Result<(), StorageError>,
    ) -> Result<Wait<CudaTimeline>, StorageError> {
        let (entered, stream) = (&self.handle.device.context().enter()?, self.handle.raw);
        self.begin(entered, waits)?;
        launch(entered, stream, &mut self.launcher)?;
        let value = self.timeline.submitted() + 1;
        match self.timeline.signal(entered, stream, value) {
            Ok(()) => Ok(Wait { timeline: self.timeline.clone(), value }),
            Err(error) if is_empty => Err(error),
            Err(_) => Err(entered.abandon()),
        }
    }

    /// Prepares a submission, and puts its waits on the stream. If it fails, the waits that are already there
    /// do no harm.
    fn begin(
        &self,
        entered: &Entered<'_>,
        waits: &[Wait<CudaTimeline>],
    ) -> Result<(), StorageError> {
        refuse_capturing(entered, self.handle.raw)?;
        self.timeline.prepare(entered)?;
        waits.iter().try_for_each(|Wait { timeline, value }| {
            self.handle.device.works_with(timeline.device())?;
            timeline.hold_back(entered, self.handle.raw, *value)
        })
    }
}

/// Work on a capturing stream does not run, so its event would never finish.
fn refuse_capturing(entered: &Entered<'_>, stream: Raw) -> Result<(), StorageError> {
    let mut capturing = 0;
    // SAFETY: the stream is alive, and it writes one integer.
    unsafe { call!(entered, cuStreamIsCapturing(stream, &mut capturing)) }?;
    require(capturing == 0, "the stream is capturing a graph")
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        if !self.timeline.drain(PATIENCE) {
            // Storages must still see the unfinished work, so that they keep its memory.
            std::mem::forget(self.timeline.clone());
            self.launcher.leak();
        }
    }
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: it was made here, and the driver keeps it until its work has finished.
            self.device
                .context()
                .give_back(|entered| unsafe { call!(entered, cuStreamDestroy_v2(self.raw)) });
        }
    }
}

/// A submission under way. What is launched on its stream runs in order, after the waits.
#[derive(Debug)]
pub struct Work<'a> {
    device: &'a CudaDevice,
    entered: &'a Entered<'a>,
    stream: Raw,
    launcher: &'a mut Launcher,
}

impl Work<'_> {
    /// The `CUstream` to launch on.
    pub fn stream(&self) -> *mut c_void {
        self.stream.0
    }

    /// Launches the moves that were recorded into this batch.
    ///
    /// # Safety
    /// They were recorded for the batch that is being submitted.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if they are of another context, or the driver's failure.
    pub unsafe fn run_moves(&mut self, moves: CudaRecorder) -> Result<(), StorageError> {
        let Some((device, plan)) = moves.into_plan() else { return Ok(()) };
        self.device.works_with(&device)?;
        self.launcher.run(self.entered, self.stream, &plan)
    }

    /// Launches a graph.
    ///
    /// # Safety
    /// All that it touches stays valid until the submission's signal, and it writes no byte that is
    /// mapped meanwhile. The manager's `replay` sees to both.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if it is of another context, or the driver's failure.
    pub unsafe fn run_graph(&mut self, graph: &mut CudaGraph) -> Result<(), StorageError> {
        self.device.works_with(&graph.device)?;
        // SAFETY: both are alive, and the caller vouches for the graph's work.
        unsafe { call!(self.entered, cuGraphLaunch(graph.executable, self.stream)) }
    }
}

//! What the server does with each piece of work, whichever runtime is beneath it.

use std::collections::{HashMap, HashSet};

use cubecl_common::bytes::Bytes;
use cubecl_environment::future::DynFut;
use cubecl_environment::stream::StreamId;
use cubecl_runtime::id::GraphId;
use cubecl_runtime::memory_management::MemoryAllocationMode;
use cubecl_runtime::server::{
    BufferBinding, CaptureEnd, CopyDescriptor, ProfilingToken, ServerError, StreamCaptureState,
};
use restow::{Access, Binding, Layout, Lifetime};

use crate::capture::{Graph, Recording};
use crate::kernel_writes::KernelWrites;
use crate::memory::Memory;
use crate::work::{Operand, Work};

pub(crate) struct Engine {
    pub(crate) memory: Memory,
    /// The allocation modes that each stream is in, innermost last.
    modes: HashMap<StreamId, Vec<Lifetime>>,
    kernel_writes: KernelWrites,
    pub(crate) open_profiles: HashSet<ProfilingToken>,
    /// One capture at a time, as on one stock stream.
    pub(crate) capture: StreamCaptureState,
    recording: Recording,
    graphs: HashMap<GraphId, Graph>,
    /// Whether the bytes of a read keep their allocation in place until they are dropped.
    pins_reads: bool,
    #[cfg(feature = "stress")]
    pub(crate) stress: Option<crate::stress::Stressor>,
}

impl Engine {
    pub(crate) fn new(memory: Memory, capture: StreamCaptureState) -> Self {
        // A runtime on the CPU lends out the memory itself. The adaptive layout is CubeCL's own pool,
        // and keeps that pool's rule whatever the runtime.
        let pins_reads = memory.stock.client.properties().hardware.num_cpu_cores.is_some()
            || memory.manager.report().layout == Layout::Adaptive;
        let (modes, kernel_writes, open_profiles, recording, graphs) = Default::default();
        Self {
            memory,
            modes,
            kernel_writes,
            open_profiles,
            capture,
            recording,
            graphs,
            pins_reads,
            #[cfg(feature = "stress")]
            stress: None,
        }
    }

    pub(crate) fn set_mode(&mut self, mode: MemoryAllocationMode, stream: StreamId) {
        let modes = self.modes.entry(stream).or_default();
        match mode {
            MemoryAllocationMode::Persistent => modes.push(Lifetime::Persistent),
            MemoryAllocationMode::Dedicated => modes.push(Lifetime::Dedicated),
            MemoryAllocationMode::Auto => _ = modes.pop(),
        }
        if modes.is_empty() {
            self.modes.remove(&stream);
        }
    }

    pub(crate) fn allocate(
        &mut self,
        handle: cubecl_runtime::server::Handle,
    ) -> Result<(), ServerError> {
        let (size, stream) = (handle.size(), handle.stream);
        let lifetime =
            self.modes.get(&stream).and_then(|it| it.last()).copied().unwrap_or_default();
        if self.records(stream) {
            self.memory.known.table.insert(handle.memory, size, lifetime, stream, None);
            return Ok(());
        }
        self.memory.allocate(handle, lifetime)
    }

    pub(crate) fn run(&mut self, mut work: Work, stream: StreamId) {
        if self.records(stream) {
            return self.recording.note(&mut self.memory, work);
        }
        let mut writes = None;
        // While everything fits, it costs nothing to take every buffer for written.
        if self.memory.manager.follows_operations()
            && let Work::Launch(launch) = work
        {
            let may_learn = self.open_profiles.is_empty();
            let (launch, known) = self.kernel_writes.of(&self.memory.stock, launch, may_learn);
            (work, writes) = (Work::Launch(launch), known);
        }
        if let Work::Launch(launch) = &work {
            self.memory.refusals.last_kernel = Some(launch.kernel.name());
        }
        let mut bindings = {
            let operands = work.operands(writes.as_deref());
            #[cfg(feature = "stress")]
            if let (Some(stressor), Work::Launch(_)) = (&mut self.stress, &work) {
                stressor.before_launch(&mut self.memory, &operands);
            }
            self.memory.locate(&operands)
        };
        let places = bindings.to_vec();
        work.swap_bindings(&mut bindings);
        let has_failed = self.memory.stock.call(|server, stream| {
            work.hand_to(server, stream);
            server.check(places, stream).is_err()
        });
        if has_failed {
            self.memory.note_failures(&bindings);
        }
    }

    /// The stock runtime takes the bytes in the order of its queue, so they may move at once.
    /// What is on the host is read there, and needs no room on the device.
    pub(crate) fn read(
        &mut self,
        descriptors: Vec<CopyDescriptor>,
        stream: StreamId,
    ) -> Result<DynFut<Result<Vec<Bytes>, ServerError>>, ServerError> {
        self.refuse_while_recording("read", stream)?;
        self.memory.check(descriptors.iter().map(|it| &it.handle))?;
        let mut reads: Vec<(DynFut<_>, _)> = Vec::new();
        // One at a time, since together they may be more than the budget.
        for mut descriptor in descriptors {
            if let Some(bytes) = self.memory.read_parked(&descriptor).transpose()? {
                reads.push((Box::pin(async { Ok(vec![bytes]) }), None));
                continue;
            }
            let place = self.locate(&descriptor.handle, Access::Read)?;
            let pin = self.pins_reads.then(|| self.memory.pin(&descriptor.handle)).transpose()?;
            descriptor.handle = place;
            reads.push((
                self.memory.stock.call(|server, stream| server.read(vec![descriptor], stream)),
                pin,
            ));
        }
        Ok(Box::pin(async move {
            let mut all = Vec::with_capacity(reads.len());
            for (read, pin) in reads {
                let bytes = read.await?.remove(0);
                all.push(match pin {
                    Some(pin) => PinnedBytes { bytes, _pin: pin }.into(),
                    None => bytes,
                });
            }
            Ok(all)
        }))
    }

    /// Where some bytes lie that are to be trusted, until the next call that may move.
    pub(crate) fn locate(
        &mut self,
        binding: &BufferBinding,
        access: Access,
    ) -> Result<BufferBinding, ServerError> {
        let mut places = self.memory.locate(&[Operand::input(binding, access)]);
        self.memory.check_places(places.to_vec()).map(|()| places.remove(0))
    }

    fn records(&self, stream: StreamId) -> bool {
        self.capture.is_recording() && self.capture.owner() == Some(stream)
    }

    pub(crate) fn refuse_while_recording(
        &self,
        call: &str,
        stream: StreamId,
    ) -> Result<(), ServerError> {
        if self.records(stream) {
            return Err(ServerError::graph_state(format!(
                "{call}: the stream is recording a graph"
            )));
        }
        Ok(())
    }

    pub(crate) fn prepare_capture(&mut self, stream: StreamId) -> Result<(), ServerError> {
        self.capture.prepare(stream)?;
        let prepared = self.memory.stock.call(|server, stream| server.graph_prepare(stream));
        prepared.inspect_err(|_| self.capture.abort())
    }

    pub(crate) fn end_capture(&mut self, stream: StreamId) -> Result<GraphId, ServerError> {
        let mut recording = std::mem::take(&mut self.recording);
        match self.capture.end(stream) {
            Ok(CaptureEnd::Owned { .. }) => {}
            Ok(end) => recording.failure = Some(end.abandoned_error(stream, recording.failure)),
            Err(error) if self.capture.is_active() => {
                self.capture.abort();
                recording.failure = Some(error);
            }
            Err(error) => return Err(error),
        }
        let (id, graph) = recording.seal(&mut self.memory, stream)?;
        self.graphs.insert(id, graph);
        Ok(id)
    }

    pub(crate) fn replay(&mut self, id: GraphId, stream: StreamId) -> Result<(), ServerError> {
        if let Err(error) = self.refuse_while_recording("replay", stream) {
            return Err(self.recording.failure.insert(error).clone());
        }
        let bindings = self.graphs.get(&id).map_or(&[][..], |graph| &graph.bindings);
        self.memory.hand_over_marks(bindings);
        let replayed = self.memory.stock.call(|server, stream| server.replay(id, stream));
        replayed.inspect_err(|_| self.memory.note_failures_anywhere_in(bindings))
    }

    pub(crate) fn destroy_graph(&mut self, id: GraphId) {
        self.memory.stock.call(|server, stream| server.graph_destroy(id, stream));
        self.graphs.remove(&id);
    }
}

/// The bytes of a read, and the hold on the allocation that they may lie in.
struct PinnedBytes {
    bytes: Bytes,
    _pin: Binding,
}

impl AsRef<[u8]> for PinnedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl From<PinnedBytes> for Bytes {
    fn from(pinned: PinnedBytes) -> Self {
        let property = pinned.bytes.property();
        Self::from_shared(bytes::Bytes::from_owner(pinned), property)
    }
}

//! CubeCL's `Server`, call by call.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use cubecl_common::bytes::Bytes;
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_common::device_handle::{CallResultExt, DeviceHandle};
use cubecl_common::profile::ProfileDuration;
use cubecl_environment::future::DynFut;
use cubecl_environment::stream::StreamId;
use cubecl_runtime::client::Client;
use cubecl_runtime::id::GraphId;
use cubecl_runtime::kernel::CubeKernel;
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::{
    ManagedMemoryHandle, MemoryAllocationMode, StreamMemoryReport,
};
use cubecl_runtime::runtime::Runtime;
use cubecl_runtime::server::{
    BufferBinding, CopyDescriptor, CubeCount, Handle, KernelArguments, MemoryLayout,
    MemoryLayoutDescriptor, MemoryLayoutPolicy, ProfileError, ProfilingToken, Server,
    ServerCommunication, ServerError, ServerStorage, ServerUtilities,
};
use cubecl_runtime::storage::{ComputeStorage, ManagedResource};
use restow::storage::StorageError;
use restow::{Access, Config};

use crate::connection::Connection;
use crate::engine::Engine;
use crate::error::Error;
use crate::memory::Memory;
use crate::refusals::server_error;
use crate::report;
use crate::resource::{Pinned, PinnedStorage};
use crate::stock::Stock;
use crate::stock_server::StockServer;
use crate::version::LaunchMode;
use crate::work::{Launch, Work};

type Served<T> = Result<T, ServerError>;

/// The server of a [`RestowRuntime`](crate::RestowRuntime). Name it to `Client::get_resource`.
pub struct RestowServer<R: Runtime> {
    engine: Engine,
    stock_server: DeviceHandle<R::Server>,
    utilities: Arc<ServerUtilities>,
}

impl<R: Runtime> RestowServer<R> {
    /// It has the stock runtime's name and properties, and so shares its kernels and tuning results.
    pub(crate) fn new(
        client: Client,
        config: Config,
        connect: impl FnOnce(&StockServer) -> Result<Connection, StorageError>,
    ) -> Result<Self, Error> {
        let device = client.service_id().device;
        if client.service_id() != ServiceId::of::<R::Server>(device) {
            return Err(Error::ForeignServer);
        }
        let stock_server = DeviceHandle::<R::Server>::new(device);
        let stock = StockServer::new(client, stock_server.clone());
        let Connection { back_end, queues, making_page } =
            connect(&stock).map_err(restow::Error::from)?;
        let stock = Stock::new(stock, queues, making_page);
        let theirs = stock.call(|server, _| Server::utilities(server));
        let (utilities, captures) = ServerUtilities::init(
            ServiceId::of::<Self>(device),
            theirs.name,
            (*theirs.properties).clone(),
            (*theirs.target_properties).clone(),
            theirs.logger.clone(),
            StockLayouts(theirs),
        );
        let engine = Engine::new(Memory::new(stock, back_end, config)?, captures.stream());
        Ok(Self { engine, stock_server, utilities: Arc::new(utilities) })
    }

    pub(crate) fn engine_of(server: &mut dyn Any) -> &mut Engine {
        &mut server.downcast_mut::<Self>().expect("it is this server").engine
    }

    fn stock(&self) -> &Stock {
        &self.engine.memory.stock
    }

    /// Passes on an outcome that the program is about to see.
    fn reported<T, E>(&mut self, outcome: Result<T, E>) -> Result<T, E> {
        outcome.inspect_err(|_| self.engine.memory.refusals.note_report())
    }

    fn open_profile(
        &mut self,
        stream: StreamId,
        open: fn(&mut dyn Server, StreamId) -> Served<ProfilingToken>,
    ) -> Served<ProfilingToken> {
        self.engine.refuse_while_recording("start_profile", stream)?;
        self.stock().call(open).inspect(|&token| _ = self.engine.open_profiles.insert(token))
    }
}

/// Lays tensors out as the stock runtime does.
struct StockLayouts(Arc<ServerUtilities>);

impl MemoryLayoutPolicy for StockLayouts {
    fn apply(
        &self,
        service: ServiceId,
        stream: StreamId,
        descriptors: &[MemoryLayoutDescriptor],
    ) -> (Handle, Vec<MemoryLayout>) {
        self.0.layout_policy.apply(service, stream, descriptors)
    }
}

impl<R: Runtime> fmt::Debug for RestowServer<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RestowServer").field("name", &self.utilities.name).finish_non_exhaustive()
    }
}

impl<R: Runtime> DeviceService for RestowServer<R> {
    fn init(device: DeviceId) -> Self {
        // The stock runtime cannot be reached from here: CubeCL holds its registry's lock.
        panic!("restow is not on {device} yet: get its client from `RestowRuntime`")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

/// No collectives: tensors go between devices through the host.
impl<R: Runtime> ServerCommunication for RestowServer<R> {}

impl<R: Runtime> Server for RestowServer<R> {
    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(
        &mut self,
        memory: ManagedMemoryHandle,
        size: u64,
        stream: StreamId,
    ) -> Served<()> {
        self.engine.allocate(Handle::from_memory(memory, self.utilities.service, stream, size))
    }

    fn allocation_mode(&mut self, mode: MemoryAllocationMode, stream: StreamId) {
        self.engine.set_mode(mode, stream);
    }

    fn staging(&mut self, sizes: &[usize], _: StreamId) -> Served<Vec<Bytes>> {
        self.stock().call(|server, stream| server.staging(sizes, stream))
    }

    fn read(
        &mut self,
        descriptors: Vec<CopyDescriptor>,
        stream: StreamId,
    ) -> DynFut<Served<Vec<Bytes>>> {
        let read = self.engine.read(descriptors, stream);
        self.reported(read).unwrap_or_else(|error| Box::pin(async { Err(error) }))
    }

    fn write(&mut self, descriptors: Vec<(CopyDescriptor, Bytes)>, stream: StreamId) {
        for (descriptor, bytes) in descriptors {
            self.engine.run(Work::Write(descriptor, bytes), stream);
        }
    }

    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        count: CubeCount,
        arguments: KernelArguments,
        stream: StreamId,
        mode: LaunchMode,
    ) {
        if mode == LaunchMode::Execute {
            return self.engine.run(Work::Launch(Launch { kernel, count, arguments }), stream);
        }
        // SAFETY: in this mode the kernel is only compiled.
        self.stock().call(|server, stream| unsafe {
            server.launch(kernel, count, arguments, stream, mode)
        });
    }

    #[cfg(not(cubecl_0_11))]
    fn compile_queued(&mut self) {
        self.stock().call(|server, _| server.compile_queued());
    }

    fn check(&mut self, bindings: Vec<BufferBinding>, _: StreamId) -> Served<()> {
        let checked = self.engine.memory.check(&bindings);
        self.reported(checked)
    }

    fn flush(&mut self, _: StreamId) -> Served<()> {
        self.stock().call(|server, stream| server.flush(stream))
    }

    fn sync(&mut self, bindings: Vec<BufferBinding>, stream: StreamId) -> DynFut<Served<()>> {
        if let Err(error) = self.engine.refuse_while_recording("sync", stream) {
            return Box::pin(async { Err(error) });
        }
        let checked = self.check(bindings, stream);
        let finished = self.stock().call(|server, stream| server.sync(Vec::new(), stream));
        Box::pin(async { finished.await.and(checked) })
    }

    fn graph_prepare(&mut self, stream: StreamId) -> Served<()> {
        self.engine.prepare_capture(stream)
    }

    fn begin_capture(&mut self, _: StreamId) -> Served<()> {
        self.engine.capture.begin()
    }

    fn end_capture(&mut self, stream: StreamId) -> Served<GraphId> {
        self.engine.end_capture(stream)
    }

    fn replay(&mut self, graph: GraphId, stream: StreamId) -> Served<()> {
        self.engine.replay(graph, stream)
    }

    fn graph_destroy(&mut self, graph: GraphId, _: StreamId) {
        self.engine.destroy_graph(graph);
    }

    fn stream_ids(&self) -> Vec<StreamId> {
        let owners = self.engine.memory.known.table.all().map(|it| it.stream);
        let mut streams: Vec<_> = owners.chain([StreamId::current()]).collect();
        streams.sort_unstable_by_key(|it| it.value);
        streams.dedup();
        streams
    }

    fn memory_report(&mut self, stream: StreamId) -> Option<StreamMemoryReport> {
        Some(report::of_stream(&mut self.engine.memory, stream))
    }

    fn memory_cleanup(&mut self, stream: StreamId) -> Served<()> {
        // A client calls this for each of `stream_ids`, and one cleanup serves them all.
        if stream != StreamId::current() {
            return Ok(());
        }
        let cleaned =
            self.engine.memory.give_back(|manager, copies| manager.cleanup(copies).map(drop));
        cleaned.map_err(|error| server_error(&error))
    }

    fn start_profile(&mut self, stream: StreamId) -> Served<ProfilingToken> {
        self.open_profile(stream, |server, stream| server.start_profile(stream))
    }

    #[cfg(not(cubecl_0_11))]
    fn start_profile_at_launch(&mut self, stream: StreamId) -> Served<ProfilingToken> {
        self.open_profile(stream, |server, stream| server.start_profile_at_launch(stream))
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        token: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        self.engine.open_profiles.remove(&token);
        let ended = self.stock().call(|server, stream| server.end_profile(stream, token));
        let ended = ended.map_err(|error| self.engine.memory.refusals.explain_profile(error));
        self.reported(ended)
    }

    fn abandon_profile(&mut self, _: StreamId, token: ProfilingToken) {
        self.engine.open_profiles.remove(&token);
        self.stock().call(|server, stream| server.abandon_profile(stream, token));
    }
}

impl<R: Runtime> ServerStorage for RestowServer<R> {
    type Storage = PinnedStorage<<R::Server as ServerStorage>::Storage>;

    fn get_resource(
        &mut self,
        binding: BufferBinding,
        _: StreamId,
    ) -> Served<ManagedResource<<Self::Storage as ComputeStorage>::Resource>> {
        let place = self.engine.locate(&binding, Access::Write)?;
        let (pin, stream) = (self.engine.memory.pin(&binding)?, place.stream);
        let resource =
            self.stock_server.submit_blocking(|server| server.get_resource(place, stream));
        let resource = Pinned { resource: resource.unwrap_or_resume()?, _pin: pin };
        Ok(ManagedResource::new(binding.memory, resource))
    }
}

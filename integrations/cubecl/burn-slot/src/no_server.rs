//! A runtime must name a server's type, though this one only hands out clients that exist.

use std::sync::Arc;

use cubecl_common::bytes::Bytes;
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle};
use cubecl_common::profile::ProfileDuration;
use cubecl_environment::future::DynFut;
use cubecl_environment::stream::StreamId;
#[cfg(cubecl_0_11)]
use cubecl_runtime::dry_run::LaunchMode;
#[cfg(not(cubecl_0_11))]
use cubecl_runtime::execution::LaunchMode;
use cubecl_runtime::kernel::CubeKernel;
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::{
    ManagedMemoryHandle, MemoryAllocationMode, StreamMemoryReport,
};
use cubecl_runtime::server::{
    BufferBinding, CopyDescriptor, CubeCount, IoError, KernelArguments, ProfileError,
    ProfilingToken, Server, ServerCommunication, ServerError, ServerStorage, ServerUtilities,
};
use cubecl_runtime::storage::{ComputeStorage, ManagedResource, StorageHandle, StorageId};

/// Has no value, so none of its methods can be called.
#[derive(Debug)]
pub enum NoServer {}

type Served<T> = Result<T, ServerError>;

/// Gives each method the one body that a type without values needs.
macro_rules! never_called {
    ($(fn $name:ident($receiver:ty $(, $argument:ty)*) $(-> $result:ty)?;)*) => {
        $(fn $name(self: $receiver $(, _: $argument)*) $(-> $result)? { match *self {} })*
    };
}

impl DeviceService for NoServer {
    fn init(device: DeviceId) -> Self {
        panic!("this build has no ROCm runtime to open {device} with")
    }

    never_called! { fn utilities(&Self) -> ServerUtilitiesHandle; }
}

impl ServerCommunication for NoServer {}

impl Server for NoServer {
    never_called! {
        fn initialize_memory(&mut Self, ManagedMemoryHandle, u64, StreamId) -> Served<()>;
        fn logger(&Self) -> Arc<ServerLogger>;
        fn utilities(&Self) -> Arc<ServerUtilities>;
        fn read(&mut Self, Vec<CopyDescriptor>, StreamId) -> DynFut<Served<Vec<Bytes>>>;
        fn write(&mut Self, Vec<(CopyDescriptor, Bytes)>, StreamId);
        fn sync(&mut Self, Vec<BufferBinding>, StreamId) -> DynFut<Served<()>>;
        fn check(&mut Self, Vec<BufferBinding>, StreamId) -> Served<()>;
        fn flush(&mut Self, StreamId) -> Served<()>;
        fn memory_report(&mut Self, StreamId) -> Option<StreamMemoryReport>;
        fn memory_cleanup(&mut Self, StreamId) -> Served<()>;
        fn start_profile(&mut Self, StreamId) -> Served<ProfilingToken>;
        fn end_profile(&mut Self, StreamId, ProfilingToken) -> Result<ProfileDuration, ProfileError>;
        fn allocation_mode(&mut Self, MemoryAllocationMode, StreamId);
    }

    unsafe fn launch(
        &mut self,
        _: Box<dyn CubeKernel>,
        _: CubeCount,
        _: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        match *self {}
    }
}

impl ServerStorage for NoServer {
    type Storage = Self;

    never_called! { fn get_resource(&mut Self, BufferBinding, StreamId) -> Served<ManagedResource<()>>; }
}

impl ComputeStorage for NoServer {
    type Resource = ();

    never_called! {
        fn alignment(&Self) -> usize;
        fn get(&mut Self, &StorageHandle) -> Result<(), IoError>;
        fn alloc(&mut Self, u64) -> Result<StorageHandle, IoError>;
        fn dealloc(&mut Self, StorageId);
        fn flush(&mut Self);
        fn bytes_allocated(&Self) -> u64;
    }
}

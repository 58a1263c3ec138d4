//! What `Client::get_resource` hands out.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::ops::Deref;

use cubecl_runtime::server::IoError;
use cubecl_runtime::storage::{ComputeStorage, ManagedResource, StorageHandle, StorageId};
use restow::Binding;

/// The stock runtime's own resource, such as a buffer and an offset. Its allocation stays on the device
/// and in place until this is dropped.
#[derive(Debug)]
pub struct Pinned<T: Send> {
    pub(crate) resource: ManagedResource<T>,
    pub(crate) _pin: Binding,
}

impl<T: Send> Deref for Pinned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.resource.resource()
    }
}

/// Names [`Pinned`] as a server's resource, which CubeCL does through a storage. No value of it exists.
#[derive(Debug)]
pub struct PinnedStorage<S>(Infallible, PhantomData<S>);

impl<S: ComputeStorage> ComputeStorage for PinnedStorage<S> {
    type Resource = Pinned<S::Resource>;

    fn alignment(&self) -> usize {
        match self.0 {}
    }

    fn get(&mut self, _: &StorageHandle) -> Result<Self::Resource, IoError> {
        match self.0 {}
    }

    fn alloc(&mut self, _: u64) -> Result<StorageHandle, IoError> {
        match self.0 {}
    }

    fn dealloc(&mut self, _: StorageId) {
        match self.0 {}
    }

    fn flush(&mut self) {
        match self.0 {}
    }

    fn bytes_allocated(&self) -> u64 {
        match self.0 {}
    }
}

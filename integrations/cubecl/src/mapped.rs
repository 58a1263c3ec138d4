//! The mappings of host pages, whichever back end made those pages.

use std::fmt::Debug;
use std::ops::{Deref, DerefMut};

use restow::storage::{MappingMut, StorageError};

trait Readable: Deref<Target = [u8]> + Debug + Send + Sync {}

impl<T: Deref<Target = [u8]> + Debug + Send + Sync> Readable for T {}

trait Writable: DerefMut<Target = [u8]> + Debug + Send + Sync {
    fn finish_boxed(self: Box<Self>) -> Result<(), StorageError>;
}

impl<T: MappingMut + Send + Sync> Writable for T {
    fn finish_boxed(self: Box<Self>) -> Result<(), StorageError> {
        (*self).finish()
    }
}

/// Bytes of a page in host memory, for reading.
#[derive(Debug)]
pub struct Mapped(Box<dyn Readable>);

impl Mapped {
    pub(crate) fn new(mapping: impl Deref<Target = [u8]> + Debug + Send + Sync + 'static) -> Self {
        Self(Box::new(mapping))
    }
}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// Bytes of a page in host memory, for writing.
#[derive(Debug)]
pub struct MappedMut(Box<dyn Writable>);

impl MappedMut {
    pub(crate) fn new(mapping: impl MappingMut + Send + Sync + 'static) -> Self {
        Self(Box::new(mapping))
    }
}

impl Deref for MappedMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for MappedMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl MappingMut for MappedMut {
    fn finish(self) -> Result<(), StorageError> {
        self.0.finish_boxed()
    }
}

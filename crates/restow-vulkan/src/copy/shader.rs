//! The copy shader's pipeline.

use ash::vk;
use restow_storage::StorageError;

use super::table::Dispatch;
use crate::VulkanDevice;
use crate::pipeline::{Pipeline, words};

#[derive(Debug)]
pub(super) struct Shader(pub(super) Pipeline<6>);

impl Shader {
    pub(super) fn new(device: &VulkanDevice) -> Result<Self, StorageError> {
        Pipeline::new(device, include_bytes!("../../shaders/copy.spv"), 0).map(Self)
    }

    /// # Safety
    /// The pipeline is bound in `commands`, and `wave` is of the table at the address `table`.
    pub(super) unsafe fn dispatch(&self, commands: vk::CommandBuffer, table: u64, wave: Dispatch) {
        let ([a, b], [c, d]) = (words(table + wave.regions), words(table + wave.index));
        // SAFETY: the caller's promise.
        unsafe { self.0.dispatch(commands, [a, b, c, d, wave.tiles, wave.shift], wave.tiles) };
    }
}

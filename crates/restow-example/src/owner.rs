//! The owner of the Vulkan device, which everything made from the device holds.

use crate::instance::Instance;

/// Destroys the device when its last user is gone, be that the runtime or restow.
pub(crate) struct Owner {
    pub(crate) raw: ash::Device,
    pub(crate) instance: Instance,
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: whatever was made from the device held this, and waited for its own work.
        unsafe { self.raw.destroy_device(None) };
    }
}

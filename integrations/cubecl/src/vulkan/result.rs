//! Vulkan's errors as restow's.

use ash::vk;
use restow::storage::StorageError;

pub(super) fn storage_error(result: vk::Result) -> StorageError {
    match result {
        vk::Result::ERROR_DEVICE_LOST => StorageError::DeviceLost,
        vk::Result::ERROR_OUT_OF_HOST_MEMORY
        | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
        | vk::Result::ERROR_TOO_MANY_OBJECTS
        | vk::Result::ERROR_MEMORY_MAP_FAILED => StorageError::OutOfMemory,
        other => StorageError::Driver(other.to_string()),
    }
}

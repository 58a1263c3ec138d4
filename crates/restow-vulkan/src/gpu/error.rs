//! Why a device could not be opened.

use std::fmt;

use ash::vk;
use restow_storage::StorageError;

/// Why a [`Gpu`](crate::Gpu) could not be opened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OpenError {
    /// The Vulkan loader is not installed. Holds the system's words.
    NoLoader(String),
    /// No driver has a device with Vulkan 1.2 and a compute queue.
    NoDevice,
    /// No device has the index or the name asked for.
    #[non_exhaustive]
    NoMatch {
        /// What was asked for.
        wanted: String,
        /// The names of the devices that there are.
        found: Vec<String>,
    },
    /// Validation was asked for, and the Khronos layer is not installed.
    NoValidationLayer,
    /// The driver failed.
    Storage(StorageError),
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoLoader(why) => write!(f, "no Vulkan loader (Debian: libvulkan1): {why}"),
            Self::NoDevice => {
                f.write_str("no Vulkan 1.2 device (Debian has a software one: mesa-vulkan-drivers)")
            }
            Self::NoMatch { wanted, found } => {
                write!(f, "no Vulkan device matches {wanted:?}; found: {}", found.join(", "))
            }
            Self::NoValidationLayer => {
                f.write_str("no Vulkan validation layer (Debian: vulkan-validationlayers)")
            }
            Self::Storage(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for OpenError {}

impl From<StorageError> for OpenError {
    fn from(error: StorageError) -> Self {
        Self::Storage(error)
    }
}

impl From<vk::Result> for OpenError {
    fn from(result: vk::Result) -> Self {
        Self::Storage(crate::device::translate(result))
    }
}

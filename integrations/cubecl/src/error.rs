//! Why a device could not be opened.

use cubecl_runtime::server::ServerError;

/// Why restow could not be put on a device.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device has its manager, and keeps it until the program ends.
    #[error("this device is open already: open it once, before anything asks for its client")]
    AlreadyOpen,
    /// The manager refused the configuration. There is no stable layout, and an arena only with `open_cuda` or `open_vulkan`.
    #[error(transparent)]
    Manager(#[from] restow::Error),
    /// The stock runtime could not run the kernel that moves memory.
    #[error("the stock runtime cannot move memory: {0}")]
    Stock(#[from] ServerError),
    /// The stock runtime's clients reach another type of server than the one that it names.
    #[error("the stock runtime hands out clients of a server that is not its own")]
    ForeignServer,
    /// There is no CUDA driver, or no such device.
    #[cfg(feature = "cuda")]
    #[error(transparent)]
    Cuda(#[from] restow_cuda::OpenError),
    /// There is no such device on Vulkan, or it could not be opened.
    #[cfg(feature = "vulkan")]
    #[error(transparent)]
    Vulkan(cubecl_wgpu::WgpuInitError),
}

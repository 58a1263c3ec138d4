//! Opens a device, for examples, tests and the command.

use restow_storage::StorageError;

use crate::WgpuDevice;

/// Why no device was opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// There is no driver, or no adapter of the kind asked for.
    #[error("wgpu found no adapter (on Debian, install libvulkan1 and mesa-vulkan-drivers): {0}")]
    NoAdapter(#[from] wgpu::RequestAdapterError),
    /// The adapter gave no device.
    #[error("wgpu could not open the device: {0}")]
    NoDevice(#[from] wgpu::RequestDeviceError),
    /// `RESTOW_VALIDATE` is set, but the layer's messages go to a logger that the program has set.
    #[error("RESTOW_VALIDATE is set, but the program has a logger of its own")]
    LoggerTaken,
    /// restow cannot use the device.
    #[error(transparent)]
    Storage(#[from] StorageError),
}

impl WgpuDevice {
    /// Opens the fastest adapter, with wgpu's default limits but the adapter's largest buffer and
    /// binding, and with [`MEMORY_HINTS`](Self::MEMORY_HINTS). Blocks.
    /// `WGPU_BACKEND` chooses the graphics API.
    ///
    /// If `RESTOW_VALIDATE` is set to anything but `0`, it runs on Vulkan under the Khronos validation
    /// layer, sets the `log` crate's logger, and aborts at any warning or error, or if the layer is missing.
    ///
    /// # Errors
    /// [`OpenError`], saying which step failed.
    pub fn open() -> Result<Self, OpenError> {
        Self::open_with(|adapter| wgpu::Limits {
            max_buffer_size: adapter.max_buffer_size,
            max_storage_buffer_binding_size: adapter.max_storage_buffer_binding_size,
            ..wgpu::Limits::default().or_worse_values_from(adapter)
        })
    }

    /// As [`open`](Self::open), with the limits that `choose` makes of the adapter's.
    ///
    /// # Errors
    /// [`OpenError::NoDevice`] if the adapter lacks those limits, or as [`open`](Self::open).
    pub fn open_with(
        choose: impl FnOnce(&wgpu::Limits) -> wgpu::Limits,
    ) -> Result<Self, OpenError> {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
        descriptor.flags = wgpu::InstanceFlags::VALIDATION_INDIRECT_CALL;
        if std::env::var_os("RESTOW_VALIDATE")
            .is_some_and(|value| !value.is_empty() && value != "0")
        {
            StrictLogger::install()?;
            descriptor.backends = wgpu::Backends::VULKAN;
            // Without DEBUG, wgpu loads the layer but never hears from it.
            descriptor.flags |= wgpu::InstanceFlags::VALIDATION | wgpu::InstanceFlags::DEBUG;
        }
        let power_preference = wgpu::PowerPreference::HighPerformance;
        let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
        let adapter =
            pollster::block_on(wgpu::Instance::new(descriptor).request_adapter(&options))?;
        let (device, queue) =
            pollster::block_on(adapter.request_device(&wgpu::DeviceDescriptor {
                required_limits: choose(&adapter.limits()),
                memory_hints: Self::MEMORY_HINTS,
                ..Default::default()
            }))?;
        Ok(Self::new(&device, &queue)?)
    }
}

/// The one message that is let through. wgpu's debug information names its source language, WGSL, by
/// the number that SPIR-V has given it, and Debian 12's layer is older than that number.
const OLD_LAYER: &str = "Invalid source language operand: 10";

/// Aborts at the validation layer's messages, which wgpu only logs.
struct StrictLogger;

impl StrictLogger {
    fn install() -> Result<(), OpenError> {
        static INSTALLED: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        if !*INSTALLED.get_or_init(|| log::set_logger(&Self).is_ok()) {
            return Err(OpenError::LoggerTaken);
        }
        // The level at which wgpu says that the layer is missing.
        log::set_max_level(log::LevelFilter::Debug);
        Ok(())
    }
}

impl log::Log for StrictLogger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target() == "wgpu_hal::vulkan::instance"
    }

    fn log(&self, record: &log::Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        // A message starts with its type. Those of type GENERAL are the loader's, about other drivers.
        let message = record.args().to_string();
        let from_layer = message.starts_with("VALIDATION") || message.starts_with("PERFORMANCE");
        let objects =
            from_layer && record.level() <= log::Level::Warn && !message.ends_with(OLD_LAYER);
        if objects || message.contains("unable to find layer") {
            // Not `eprintln!`, whose output a test harness holds back until it is too late.
            let _ = std::io::Write::write_all(
                &mut std::io::stderr(),
                format!("{message}\n").as_bytes(),
            );
            std::process::abort();
        }
    }

    fn flush(&self) {}
}

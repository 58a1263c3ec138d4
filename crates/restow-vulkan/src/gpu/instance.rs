//! The loader, an instance, and the validation layer's messages.

use std::ffi::{CStr, c_void};
use std::io::Write;
use std::sync::{Arc, Mutex, OnceLock};

use ash::{ext, khr, vk};

use super::OpenError;
use crate::device::lists;
use crate::lock;

const LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

/// What becomes of the warnings and errors of the Khronos validation layer, which runs with
/// synchronization validation on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Validation {
    /// The layer is not loaded.
    Off,
    /// They are kept for [`Gpu::validation_messages`](crate::Gpu::validation_messages).
    Collect,
    /// The first is printed, and aborts the process.
    Abort,
}

pub(super) struct Instance {
    pub(super) raw: ash::Instance,
    messenger: Option<(ext::debug_utils::Instance, vk::DebugUtilsMessengerEXT)>,
    /// The layer holds a pointer to it until the instance is destroyed.
    pub(super) log: Arc<Log>,
}

#[derive(Debug)]
pub(super) struct Log {
    fatal: bool,
    pub(super) messages: Mutex<Vec<String>>,
}

/// The loader stays loaded: drivers leave threads and exit handlers behind.
fn loader() -> Result<&'static ash::Entry, OpenError> {
    static ENTRY: OnceLock<Result<ash::Entry, OpenError>> = OnceLock::new();
    // SAFETY: the system's Vulkan loader is trusted, and is never unloaded.
    let load = || unsafe { ash::Entry::load() }.map_err(|e| OpenError::NoLoader(e.to_string()));
    ENTRY.get_or_init(load).as_ref().map_err(Clone::clone)
}

impl Instance {
    pub(super) fn new(validation: Validation) -> Result<Self, OpenError> {
        let entry = loader()?;
        let validate = validation != Validation::Off;
        let fatal = validation == Validation::Abort;
        let log = Arc::new(Log { fatal, messages: Mutex::default() });

        // SAFETY: a plain query of the loader.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) }?;
        let (mut flags, mut extensions) = (vk::InstanceCreateFlags::empty(), Vec::new());
        if lists(&offered, khr::portability_enumeration::NAME) {
            flags |= vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR;
            extensions.push(khr::portability_enumeration::NAME.as_ptr());
        }
        if validate {
            extensions
                .extend([ext::debug_utils::NAME.as_ptr(), c"VK_EXT_validation_features".as_ptr()]);
        }
        let application =
            vk::ApplicationInfo::default().engine_name(c"restow").api_version(vk::API_VERSION_1_2);
        let mut info = vk::InstanceCreateInfo::default()
            .flags(flags)
            .application_info(&application)
            .enabled_extension_names(&extensions);

        let layers = [LAYER.as_ptr()];
        let checks = [vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION];
        let mut features =
            vk::ValidationFeaturesEXT::default().enabled_validation_features(&checks);
        type Severity = vk::DebugUtilsMessageSeverityFlagsEXT;
        type Kind = vk::DebugUtilsMessageTypeFlagsEXT;
        // General messages are the loader's remarks on how the machine's drivers are installed.
        let listener = vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(Severity::WARNING | Severity::ERROR)
            .message_type(Kind::VALIDATION | Kind::PERFORMANCE)
            .pfn_user_callback(Some(hear))
            .user_data(Arc::as_ptr(&log).cast_mut().cast());
        let mut while_made_and_destroyed = listener;
        if validate {
            info = info.enabled_layer_names(&layers).push_next(&mut features);
            info = info.push_next(&mut while_made_and_destroyed);
        }
        // SAFETY: all that `info` points to is alive, and `log` outlives the instance.
        let raw = unsafe { entry.create_instance(&info, None) }.map_err(|result| match result {
            vk::Result::ERROR_LAYER_NOT_PRESENT => OpenError::NoValidationLayer,
            vk::Result::ERROR_INCOMPATIBLE_DRIVER => OpenError::NoDevice,
            other => other.into(),
        })?;
        let mut instance = Self { raw, messenger: None, log };
        if validate {
            let utils = ext::debug_utils::Instance::new(entry, &instance.raw);
            // SAFETY: the extension is enabled, and `log` outlives the messenger.
            let messenger = unsafe { utils.create_debug_utils_messenger(&listener, None) }?;
            instance.messenger = Some((utils, messenger));
        }
        Ok(instance)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: a device holds its instance, so none is left.
        unsafe {
            if let Some((utils, messenger)) = &self.messenger {
                utils.destroy_debug_utils_messenger(*messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}

unsafe extern "system" fn hear(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    log: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes its message, and the pointer that `Instance::new` gave it.
    let (name, text, log) = unsafe {
        ((*data).message_id_name_as_c_str(), (*data).message_as_c_str(), &*log.cast::<Log>())
    };
    let [name, text] = [name, text].map(|part| part.unwrap_or_default().to_string_lossy());
    if log.fatal {
        // Not `eprintln!`: a test harness would capture that, and lose it in the abort.
        let _ = writeln!(std::io::stderr(), "Vulkan validation failed: {name}: {text}");
        std::process::abort();
    }
    lock(&log.messages).push(format!("{name}: {text}"));
    vk::FALSE
}

//! The Vulkan instance, and the validation layer when `RESTOW_VALIDATE=1` asks for it.

use std::ffi::{CStr, c_void};
use std::io::Write;

use anyhow::{Context, Result};
use ash::{ext, khr, vk};

pub(crate) struct Instance {
    pub(crate) raw: ash::Instance,
    messenger: Option<(ext::debug_utils::Instance, vk::DebugUtilsMessengerEXT)>,
}

impl Instance {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: the system's loader is trusted. It is never unloaded, as drivers leave threads behind.
        let entry = unsafe { ash::Entry::load() }.context("cannot load Vulkan")?;
        let entry = &*Box::leak(Box::new(entry));
        let validate = std::env::var_os("RESTOW_VALIDATE").is_some_and(|value| value == "1");

        let mut listener = vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(Severity::WARNING | Severity::ERROR)
            .message_type(Topic::VALIDATION | Topic::PERFORMANCE)
            .pfn_user_callback(Some(fail));
        let later_listener = listener;
        let mut checks = vk::ValidationFeaturesEXT::default().enabled_validation_features(&[
            vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION,
        ]);
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        let (mut layers, mut extensions) = (vec![], vec![]);
        if validate {
            layers.push(c"VK_LAYER_KHRONOS_validation".as_ptr());
            extensions.push(ext::debug_utils::NAME.as_ptr());
            extensions.push(c"VK_EXT_validation_features".as_ptr());
            info = info.push_next(&mut checks).push_next(&mut listener);
        }
        // SAFETY: a query with no preconditions.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) }?;
        if offers(&offered, khr::portability_enumeration::NAME) {
            extensions.push(khr::portability_enumeration::NAME.as_ptr());
            info = info.flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
        }
        let info = info.enabled_layer_names(&layers).enabled_extension_names(&extensions);
        // SAFETY: every pointer in `info` is to a local or a literal.
        let raw = unsafe { entry.create_instance(&info, None) }.context(if validate {
            "cannot start Vulkan with the validation layer"
        } else {
            "cannot start Vulkan"
        })?;

        let mut this = Self { raw, messenger: None };
        if validate {
            let debug = ext::debug_utils::Instance::new(entry, &this.raw);
            // SAFETY: its extension is enabled above.
            let messenger = unsafe { debug.create_debug_utils_messenger(&later_listener, None) }?;
            this.messenger = Some((debug, messenger));
        }
        Ok(this)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if let Some((debug, messenger)) = self.messenger.take() {
            // SAFETY: it is this instance's, and is destroyed once.
            unsafe { debug.destroy_debug_utils_messenger(messenger, None) };
        }
        // SAFETY: the device owns its instance, and is gone by now.
        unsafe { self.raw.destroy_instance(None) };
    }
}

pub(crate) fn offers(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

type Severity = vk::DebugUtilsMessageSeverityFlagsEXT;
type Topic = vk::DebugUtilsMessageTypeFlagsEXT;

/// Ends the process at the layer's first complaint, so that a debugger stops at the call.
unsafe extern "system" fn fail(
    _: Severity,
    _: Topic,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    _: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer's message is valid throughout this call.
    let message = unsafe { (*data).message_as_c_str() }.unwrap_or_default();
    let _ = writeln!(std::io::stderr(), "validation: {}", message.to_string_lossy());
    std::process::abort()
}

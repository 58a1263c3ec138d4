//! A Vulkan driver for tests, which passes for another vendor's and has lavapipe do the work.
//!
//! `RESTOW_PROFILE` names one of [`vendors::PROFILES`], and `RESTOW_PROFILE_DRIVER` is lavapipe's
//! library. It lies beneath the loader, so the validation layer holds every test to the profile's
//! limits. It plays what a driver says and refuses, not its speed, its caches or its bugs.
//!
//! A test loses a device by signalling any of its semaphores to `u64::MAX` from the host.

use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use ash::vk;

/// Defines functions that stand in for lavapipe's, and `replace`, which hands them out by name.
/// In each body, `$real` is lavapipe's own.
macro_rules! stand_ins {
    ($($($name:literal)|+ => fn $function:ident($real:ident, $($arg:ident: $type:ty),*) $(-> $out:ty)? $body:block)+) => {
        pub(crate) fn replace(name: &[u8], real: crate::Function) -> Option<crate::Function> {
            $(if matches!(name, $($name)|+) {
                type Signature = unsafe extern "system" fn($($type),*) $(-> $out)?;
                // Mesa has one function of each name for all of its devices.
                static REAL: std::sync::OnceLock<crate::Function> = std::sync::OnceLock::new();
                unsafe extern "system" fn $function($($arg: $type),*) $(-> $out)? {
                    let real = *REAL.get().expect("it is set before the stand-in is handed out");
                    // SAFETY: it has this signature, and the caller keeps Vulkan's rules for it.
                    unsafe {
                        let $real = std::mem::transmute::<crate::Function, Signature>(real);
                        $body
                    }
                }
                REAL.get_or_init(|| real);
                // SAFETY: whoever asks for this name casts it back.
                return Some(unsafe { std::mem::transmute::<Signature, crate::Function>($function) });
            })+
            None
        }
    };
}

mod device;
mod queries;
mod vendors;

type Function = unsafe extern "system" fn();

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set"))
}

static PROFILE: LazyLock<&vendors::Profile> = LazyLock::new(|| {
    let name = variable("RESTOW_PROFILE");
    let found = vendors::PROFILES.iter().find(|profile| profile.name == name);
    found.unwrap_or_else(|| panic!("there is no profile called {name}"))
});

static LAVAPIPE: LazyLock<libloading::Library> = LazyLock::new(|| {
    // SAFETY: it is a Vulkan driver, and is never unloaded.
    unsafe { libloading::Library::new(variable("RESTOW_PROFILE_DRIVER")) }.expect("lavapipe loads")
});

stand_ins! {
    b"vkGetDeviceProcAddr" => fn find(real, device: vk::Device, name: *const c_char) -> Option<Function> {
        disguise(CStr::from_ptr(name), real(device, name))
    }
}

/// The stand-in for one of lavapipe's functions, or else that function.
fn disguise(name: &CStr, real: Option<Function>) -> Option<Function> {
    let tables = [replace, queries::replace, device::replace];
    tables.iter().find_map(|replace| replace(name.to_bytes(), real?)).or(real)
}

/// # Safety
/// Only the Vulkan loader calls it.
#[unsafe(export_name = "vk_icdNegotiateLoaderICDInterfaceVersion")]
unsafe extern "system" fn negotiate(version: *mut u32) -> vk::Result {
    type Real = unsafe extern "system" fn(*mut u32) -> vk::Result;
    // SAFETY: every driver exports this function, and the loader's pointer is valid.
    unsafe {
        // Later versions look the entry points up in another way.
        *version = (*version).min(5);
        LAVAPIPE.get::<Real>(b"vk_icdNegotiateLoaderICDInterfaceVersion").expect("a driver")(
            version,
        )
    }
}

/// Exports functions through which the loader looks others up, under lavapipe's names for them.
macro_rules! look_ups {
    ($($function:ident = $symbol:literal;)+) => {$(
        /// # Safety
        /// Only the Vulkan loader calls it.
        #[unsafe(export_name = $symbol)]
        unsafe extern "system" fn $function(instance: vk::Instance, name: *const c_char) -> Option<Function> {
            // SAFETY: lavapipe exports it with this signature, and the loader's name is a C string.
            unsafe {
                let real = LAVAPIPE.get::<vk::PFN_vkGetInstanceProcAddr>($symbol.as_bytes());
                disguise(CStr::from_ptr(name), real.expect("a driver")(instance, name))
            }
        }
    )+};
}

look_ups! {
    look_up = "vk_icdGetInstanceProcAddr";
    look_up_physical = "vk_icdGetPhysicalDeviceProcAddr";
}

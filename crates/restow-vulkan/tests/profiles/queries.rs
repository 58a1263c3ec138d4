//! What the physical device says of itself.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null, null_mut};

use ash::vk::{self, TaggedStructure};

use crate::PROFILE;

/// The structure of type `T` in a chain.
///
/// # Safety
/// `next` is null, or starts a valid chain that outlives the result.
pub(crate) unsafe fn find<'a, T: TaggedStructure>(next: *mut c_void) -> Option<&'a mut T> {
    let mut next = next.cast::<vk::BaseOutStructure<'_>>();
    // SAFETY: the caller's promise, and each structure's tag gives its type.
    unsafe {
        while !next.is_null() && (*next).s_type != T::STRUCTURE_TYPE {
            next = (*next).p_next;
        }
        next.cast::<T>().as_mut()
    }
}

fn change_properties(properties: &mut vk::PhysicalDeviceProperties) {
    let name = CString::new(PROFILE.name).expect("a name has no NUL");
    *properties = properties.device_name(&name).expect("a name is short");
    properties.vendor_id = PROFILE.vendor;
    properties.device_type = PROFILE.kind;
    properties.api_version = PROFILE.api_version;
    let limits = &mut properties.limits;
    limits.max_memory_allocation_count = PROFILE.max_allocations;
    limits.max_storage_buffer_range = PROFILE.max_storage_range;
    limits.non_coherent_atom_size = PROFILE.atom;
    limits.sparse_address_space_size = PROFILE.sparse_space;
}

fn change_features(features: &mut vk::PhysicalDeviceFeatures) {
    if PROFILE.sparse_space == 0 {
        (features.sparse_binding, features.sparse_residency_buffer) = (vk::FALSE, vk::FALSE);
    }
}

fn memory() -> vk::PhysicalDeviceMemoryProperties {
    let types = PROFILE.types.iter().map(|&(heap_index, flags)| vk::MemoryType {
        heap_index,
        property_flags: vk::MemoryPropertyFlags::from_raw(flags),
    });
    let types: Vec<_> = types.collect();
    let mut heaps: Vec<_> =
        PROFILE.heaps.iter().map(|&size| vk::MemoryHeap::default().size(size)).collect();
    for kind in &types {
        if kind.property_flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL) {
            heaps[kind.heap_index as usize].flags = vk::MemoryHeapFlags::DEVICE_LOCAL;
        }
    }
    vk::PhysicalDeviceMemoryProperties::default().memory_heaps(&heaps).memory_types(&types)
}

fn change_extensions(extensions: &mut Vec<vk::ExtensionProperties>) {
    let is_decided = |name: &CStr| PROFILE.has.contains(&name) || PROFILE.lacks.contains(&name);
    extensions.retain(|extension| !extension.extension_name_as_c_str().is_ok_and(is_decided));
    let listed = |name| vk::ExtensionProperties::default().spec_version(1).extension_name(name);
    extensions.extend(PROFILE.has.iter().map(|name| listed(name).expect("a name is short")));
}

stand_ins! {
    b"vkGetPhysicalDeviceProperties" =>
    fn properties(real, device: vk::PhysicalDevice, out: *mut vk::PhysicalDeviceProperties) {
        real(device, out);
        change_properties(&mut *out);
    }

    b"vkGetPhysicalDeviceProperties2" | b"vkGetPhysicalDeviceProperties2KHR" =>
    fn properties2(real, device: vk::PhysicalDevice, out: *mut vk::PhysicalDeviceProperties2<'_>) {
        real(device, out);
        change_properties(&mut (*out).properties);
        // Each figure has its extension's structure, and a place in that of a core version.
        macro_rules! set {
            ($field:ident = $value:expr, $($structure:ident),+) => {$(
                if let Some(found) = find::<vk::$structure<'_>>((*out).p_next) {
                    found.$field = $value;
                }
            )+};
        }
        set!(driver_id = PROFILE.driver, PhysicalDeviceDriverProperties, PhysicalDeviceVulkan12Properties);
        set!(max_memory_allocation_size = PROFILE.max_allocation_size,
            PhysicalDeviceMaintenance3Properties, PhysicalDeviceVulkan11Properties);
        set!(max_buffer_size = PROFILE.max_buffer_size,
            PhysicalDeviceMaintenance4Properties, PhysicalDeviceVulkan13Properties);
    }

    b"vkGetPhysicalDeviceFeatures" =>
    fn features(real, device: vk::PhysicalDevice, out: *mut vk::PhysicalDeviceFeatures) {
        real(device, out);
        change_features(&mut *out);
    }

    b"vkGetPhysicalDeviceFeatures2" | b"vkGetPhysicalDeviceFeatures2KHR" =>
    fn features2(real, device: vk::PhysicalDevice, out: *mut vk::PhysicalDeviceFeatures2<'_>) {
        real(device, out);
        change_features(&mut (*out).features);
    }

    b"vkGetPhysicalDeviceMemoryProperties" =>
    fn heaps(_real, _device: vk::PhysicalDevice, out: *mut vk::PhysicalDeviceMemoryProperties) {
        *out = memory();
    }

    b"vkGetPhysicalDeviceMemoryProperties2" | b"vkGetPhysicalDeviceMemoryProperties2KHR" =>
    fn heaps2(_real, _device: vk::PhysicalDevice, out: *mut vk::PhysicalDeviceMemoryProperties2<'_>) {
        (*out).memory_properties = memory();
        if let Some(budget) = find::<vk::PhysicalDeviceMemoryBudgetPropertiesEXT<'_>>((*out).p_next) {
            budget.heap_budget = (*out).memory_properties.memory_heaps.map(|heap| heap.size);
            budget.heap_usage = crate::device::heap_usage();
        }
    }

    b"vkEnumerateDeviceExtensionProperties" =>
    fn extensions(real, device: vk::PhysicalDevice, _layer: *const c_char, count: *mut u32,
        out: *mut vk::ExtensionProperties) -> vk::Result {
        // Neither call can fail, since lavapipe only copies a table.
        let mut own = 0;
        let _ = real(device, null(), &mut own, null_mut());
        let mut all = vec![vk::ExtensionProperties::default(); own as usize];
        let _ = real(device, null(), &mut own, all.as_mut_ptr());
        change_extensions(&mut all);
        if out.is_null() {
            *count = all.len() as u32;
        } else {
            *count = (*count).min(all.len() as u32);
            out.copy_from(all.as_ptr(), *count as usize);
        }
        if *count as usize == all.len() { vk::Result::SUCCESS } else { vk::Result::INCOMPLETE }
    }
}

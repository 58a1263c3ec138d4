//! The machine's devices, and which of them to open.

use ash::vk;

use super::OpenError;
use crate::device::lists;

/// A device that restow can use: it has Vulkan 1.2, timeline semaphores and a compute queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its place in [`Gpu::list`](crate::Gpu::list).
    pub index: usize,
    /// The device's name.
    pub name: String,
    /// The driver's name and version.
    pub driver: String,
    /// Discrete, integrated, software and so on.
    pub kind: vk::PhysicalDeviceType,
    /// The highest version of Vulkan that it has, packed as by [`vk::make_api_version`].
    pub api_version: u32,
    /// Whether it has buffer device addresses.
    pub device_addresses: bool,
    /// Whether it has what an arena needs.
    pub sparse_residency: bool,
    /// Whether it has `VK_EXT_memory_budget`.
    pub memory_budget: bool,
    /// Whether its shaders have 64-bit integers.
    pub shader_int64: bool,
}

pub(super) struct Candidate {
    pub(super) info: GpuInfo,
    pub(super) physical: vk::PhysicalDevice,
    pub(super) families: Vec<vk::QueueFamilyProperties>,
    /// The first family that computes.
    pub(super) family: u32,
    /// Whether it lists `VK_KHR_portability_subset`, which must then be enabled.
    pub(super) subset: bool,
}

/// The usable devices, best first.
pub(super) fn candidates(instance: &ash::Instance) -> Result<Vec<Candidate>, OpenError> {
    // SAFETY: a plain query of a live instance.
    let physicals = match unsafe { instance.enumerate_physical_devices() } {
        // The loader's answer when its drivers find no hardware.
        Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Vec::new(),
        other => other?,
    };
    let mut all: Vec<_> = physicals.into_iter().filter_map(|p| examine(instance, p)).collect();
    type Kind = vk::PhysicalDeviceType;
    let ranks = [Kind::DISCRETE_GPU, Kind::INTEGRATED_GPU, Kind::VIRTUAL_GPU, Kind::OTHER];
    all.sort_by_key(|one| ranks.iter().take_while(|&&kind| kind != one.info.kind).count());
    for (index, candidate) in all.iter_mut().enumerate() {
        candidate.info.index = index;
    }
    Ok(all)
}

fn examine(instance: &ash::Instance, physical: vk::PhysicalDevice) -> Option<Candidate> {
    // SAFETY: a plain query of a device that the instance listed.
    let properties = unsafe { instance.get_physical_device_properties(physical) };
    if properties.api_version < vk::API_VERSION_1_2 {
        return None;
    }
    let mut driver = vk::PhysicalDeviceDriverProperties::default();
    let mut newer = vk::PhysicalDeviceVulkan12Features::default();
    let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut newer);
    // SAFETY: plain queries, whose structures are all core in 1.2.
    let (families, extensions) = unsafe {
        let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut driver);
        instance.get_physical_device_properties2(physical, &mut chain);
        instance.get_physical_device_features2(physical, &mut features);
        let families = instance.get_physical_device_queue_family_properties(physical);
        (families, instance.enumerate_device_extension_properties(physical).ok()?)
    };
    let features = features.features;
    let family_that = |can| families.iter().position(|family| family.queue_flags.contains(can));
    let family = family_that(vk::QueueFlags::COMPUTE)? as u32;
    let [name, driver, version] = [
        properties.device_name_as_c_str(),
        driver.driver_name_as_c_str(),
        driver.driver_info_as_c_str(),
    ]
    .map(|text| text.unwrap_or_default().to_string_lossy());
    let info = GpuInfo {
        index: 0,
        name: name.into_owned(),
        driver: format!("{driver} {version}"),
        kind: properties.device_type,
        api_version: properties.api_version,
        device_addresses: newer.buffer_device_address == vk::TRUE,
        sparse_residency: features.sparse_binding & features.sparse_residency_buffer == vk::TRUE
            && family_that(vk::QueueFlags::SPARSE_BINDING).is_some(),
        memory_budget: lists(&extensions, ash::ext::memory_budget::NAME),
        shader_int64: features.shader_int64 == vk::TRUE,
    };
    let subset = lists(&extensions, ash::khr::portability_subset::NAME);
    let candidate = Candidate { info, physical, families, family, subset };
    (newer.timeline_semaphore == vk::TRUE).then_some(candidate)
}

/// The device with this index, or else the best whose name contains `wanted`, in any case.
pub(super) fn pick(mut all: Vec<Candidate>, wanted: &str) -> Result<Candidate, OpenError> {
    if all.is_empty() {
        return Err(OpenError::NoDevice);
    }
    let part = wanted.to_lowercase();
    let by_name = || all.iter().position(|one| one.info.name.to_lowercase().contains(&part));
    match wanted.parse().ok().filter(|&index| index < all.len()).or_else(by_name) {
        Some(index) => Ok(all.swap_remove(index)),
        None => Err(OpenError::NoMatch {
            wanted: wanted.to_owned(),
            found: all.into_iter().map(|one| one.info.name).collect(),
        }),
    }
}

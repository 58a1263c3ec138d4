//! Which memory type suits which use. Pure: it calls no driver.

use ash::vk::{self, MemoryPropertyFlags as Flags};
use restow_storage::Memory;

/// Without a resizable BAR the host sees a window of 256 MiB of the card, which the driver and
/// the application also want. A heap over this size is not that window.
const WINDOW: u64 = 256 << 20;

/// Types that need a feature, or that trade speed for something that restow has no use for.
const SPECIAL: Flags = Flags::from_raw(
    Flags::PROTECTED.as_raw()
        | Flags::LAZILY_ALLOCATED.as_raw()
        | Flags::DEVICE_COHERENT_AMD.as_raw()
        | Flags::DEVICE_UNCACHED_AMD.as_raw(),
);

/// The best of the types in `allowed` for `memory`.
pub(crate) fn choose(
    properties: &vk::PhysicalDeviceMemoryProperties,
    device: vk::PhysicalDeviceType,
    allowed: u32,
    memory: Memory,
) -> Option<u32> {
    let needed = if memory == Memory::Device { Flags::empty() } else { Flags::HOST_VISIBLE };
    // All of an integrated GPU's heaps are the same chips. What AMD's call local is only the part that
    // the firmware set aside, which can be as little as 256 MiB.
    let largest = properties.memory_heaps_as_slice().iter().map(|heap| heap.size).max();
    let is_roomy = |heap| match device {
        vk::PhysicalDeviceType::INTEGRATED_GPU => Some(heap) == largest,
        _ => heap > WINDOW,
    };
    best(properties, allowed, needed, |flags, heap| {
        let hidden = !flags.contains(Flags::HOST_VISIBLE);
        let local = flags.contains(Flags::DEVICE_LOCAL);
        let coherent = flags.contains(Flags::HOST_COHERENT);
        let cached = flags.contains(Flags::HOST_CACHED);
        // Earlier wishes outrank later ones.
        match memory {
            // A GPU reaches host memory faster when it need not snoop the host's caches.
            Memory::Device => [is_roomy(heap), local, hidden, cached == local],
            Memory::Readback => [cached, !local, coherent, heap > WINDOW],
            Memory::Uniform => [heap > WINDOW, local, coherent, !cached],
            _ => [!local, heap > WINDOW, coherent, !cached],
        }
    })
}

/// The type for the copy shader's tables. Every workgroup reads them and they are small, so they
/// are worth a place in the window.
pub(crate) fn choose_for_tables(
    properties: &vk::PhysicalDeviceMemoryProperties,
    allowed: u32,
) -> Option<u32> {
    best(properties, allowed, Flags::HOST_VISIBLE, |flags, _| {
        [flags.contains(Flags::DEVICE_LOCAL), flags.contains(Flags::HOST_COHERENT)]
    })
}

/// Drivers list their faster types first, so a tie goes to the lowest index.
fn best<K: Ord>(
    properties: &vk::PhysicalDeviceMemoryProperties,
    allowed: u32,
    needed: Flags,
    score: impl Fn(Flags, u64) -> K,
) -> Option<u32> {
    let types = (0..properties.memory_type_count).rev();
    types
        .map(|index| (index, properties.memory_types[index as usize]))
        .filter(|(index, kind)| {
            allowed >> index & 1 == 1
                && kind.property_flags.contains(needed)
                && !kind.property_flags.intersects(SPECIAL)
        })
        .max_by_key(|(_, kind)| {
            score(kind.property_flags, properties.memory_heaps[kind.heap_index as usize].size)
        })
        .map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const LOCAL: Flags = Flags::DEVICE_LOCAL;
    const VISIBLE: Flags = Flags::HOST_VISIBLE;
    const COHERENT: Flags = Flags::HOST_COHERENT;
    const CACHED: Flags = Flags::HOST_CACHED;

    fn card(heaps: &[u64], types: &[(u32, Flags)]) -> vk::PhysicalDeviceMemoryProperties {
        let heap = |&size| vk::MemoryHeap { size, ..Default::default() };
        let kind = |&(heap_index, property_flags)| vk::MemoryType { heap_index, property_flags };
        vk::PhysicalDeviceMemoryProperties::default()
            .memory_heaps(&heaps.iter().map(heap).collect::<Vec<_>>())
            .memory_types(&types.iter().map(kind).collect::<Vec<_>>())
    }

    /// The window comes first, where an allocator that takes the first match would fall into it.
    fn discrete(window: u64) -> vk::PhysicalDeviceMemoryProperties {
        let types = [
            (2, LOCAL | VISIBLE | COHERENT),
            (1, Flags::empty()),
            (0, LOCAL | Flags::DEVICE_COHERENT_AMD),
            (0, LOCAL),
            (1, VISIBLE | COHERENT | CACHED),
            (1, VISIBLE | COHERENT),
        ];
        card(&[8 * GIB, 32 * GIB, window], &types)
    }

    fn choices(card: &vk::PhysicalDeviceMemoryProperties, allowed: u32) -> [Option<u32>; 4] {
        [Memory::Device, Memory::Upload, Memory::Readback, Memory::Uniform]
            .map(|memory| choose(card, vk::PhysicalDeviceType::DISCRETE_GPU, allowed, memory))
    }

    #[test]
    fn an_integrated_gpu_uses_its_largest_heap() {
        let types = [(0, LOCAL), (1, VISIBLE | COHERENT | CACHED), (1, VISIBLE | COHERENT)];
        for (set_aside, chosen) in [(WINDOW, 2), (2 * GIB, 2), (14 * GIB, 0), (64 * GIB, 0)] {
            let card = card(&[set_aside, 14 * GIB], &types);
            let integrated = vk::PhysicalDeviceType::INTEGRATED_GPU;
            assert_eq!(choose(&card, integrated, !0, Memory::Device), Some(chosen));
        }
    }

    #[test]
    fn no_page_goes_into_a_small_host_visible_device_heap() {
        assert_eq!(choices(&discrete(WINDOW), !0), [3, 5, 4, 5].map(Some));
        assert_eq!(choose_for_tables(&discrete(WINDOW), !0), Some(0));
    }

    #[test]
    fn only_uniforms_use_a_large_one() {
        assert_eq!(choices(&discrete(8 * GIB), !0), [3, 5, 4, 0].map(Some));
    }

    #[test]
    fn on_one_shared_heap_a_read_back_prefers_a_cache_to_coherence() {
        let types = [(0, LOCAL | VISIBLE | COHERENT), (0, LOCAL | VISIBLE | CACHED)];
        assert_eq!(choices(&card(&[4 * GIB], &types), !0), [1, 0, 1, 0].map(Some));
    }

    #[test]
    fn a_type_that_the_buffer_refuses_is_never_chosen() {
        assert_eq!(choices(&discrete(WINDOW), 0b00_1110), [Some(3), None, None, None]);
    }
}

//! The manager keeps every byte within wgpu's default limits.

use restow::{Config, Error, Handle, Layout, Manager};
use restow_wgpu::{WgpuDevice, WgpuQueue, WgpuStorage};

const MIB: u64 = 1 << 20;

fn open(config: Config) -> (Manager<WgpuStorage>, WgpuQueue) {
    let device = WgpuDevice::open_with(|_| wgpu::Limits::default()).unwrap();
    (Manager::new(device.storage(), config).unwrap(), device.copy_queue())
}

fn pattern(size: u64, seed: u64) -> Vec<u8> {
    (seed..seed + size).map(|at| (at % 251) as u8).collect()
}

fn filled(manager: &Manager<WgpuStorage>, queue: &mut WgpuQueue, size: u64, seed: u64) -> Handle {
    let handle = manager.reserve_moving(size, queue).unwrap();
    manager.write(&handle, 0, &pattern(size, seed), queue).unwrap();
    handle
}

fn holds(
    manager: &Manager<WgpuStorage>,
    queue: &mut WgpuQueue,
    handle: &Handle,
    seed: u64,
) -> bool {
    let mut bytes = vec![0; manager.size(handle).unwrap() as usize];
    manager.read(handle, 0, &mut bytes, queue).unwrap();
    bytes == pattern(bytes.len() as u64, seed)
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_cleanup_empties_an_outdated_buffer() {
    let (manager, mut queue) = open(Config::new().layout(Layout::Adaptive));
    let outdated = || manager.report().pools.iter().map(|pool| pool.outdated_pages).sum::<u64>();
    let kept = filled(&manager, &mut queue, 4 * MIB + 3, 0);
    let before = manager.resolve(&kept).unwrap().buffer;
    let large = manager.reserve(before.size() + MIB).unwrap();
    assert_eq!(outdated(), 1);
    drop(large);
    manager.cleanup(&mut queue).unwrap();
    assert_eq!(outdated(), 0);
    assert_ne!(manager.resolve(&kept).unwrap().buffer, before);
    assert!(holds(&manager, &mut queue, &kept, 0));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn odd_sizes_move_to_make_room_under_a_budget() {
    let (manager, mut queue) = open(Config::new().budget(36 * MIB).park(false));
    drop(manager.reserve(32 * MIB).unwrap());
    let mut held: Vec<_> =
        (0..15).map(|seed| (seed, filled(&manager, &mut queue, 2 * MIB + seed, seed))).collect();
    held.retain(|(seed, _)| seed % 3 > 0);
    held.push((15, filled(&manager, &mut queue, 11 * MIB, 15)));

    let report = manager.report();
    assert!(report.moves > 0 && report.peak_reserved_bytes <= 36 * MIB, "{report}");
    assert!(held.iter().all(|(seed, handle)| holds(&manager, &mut queue, handle, *seed)));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn no_layout_passes_the_largest_buffer() {
    for layout in [Layout::Compact, Layout::Adaptive, Layout::Exclusive] {
        let (manager, _) = open(Config::new().layout(layout));
        assert!(
            matches!(manager.reserve(256 * MIB + 1), Err(Error::BufferTooBig { .. })),
            "{layout}"
        );
        let largest = manager.reserve(256 * MIB).unwrap();
        assert_eq!(manager.resolve(&largest).unwrap().buffer.size(), 256 * MIB);
    }
}

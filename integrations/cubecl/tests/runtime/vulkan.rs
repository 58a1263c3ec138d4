//! The device that `open_vulkan` gives, whose spills the host does not wait for.

use cubecl_wgpu::{WgpuBackend, WgpuDevice};
use restow_cubecl::restow::{Layout, Memory, Request};
use restow_cubecl::{Config, Error, open_vulkan};

use crate::rig::{MIB, add_one, assert_counts, bump, counting};

/// One test, since a process can open the device only once.
#[test]
fn bytes_cross_in_order_with_the_kernels_that_write_them() {
    const ROUNDS: u32 = 5;
    let device = WgpuDevice::default().on(WgpuBackend::Vulkan);
    let refused = open_vulkan(&device, Config::new().layout(Layout::Arena));
    assert!(matches!(refused, Err(Error::Manager(_))));
    let restow = open_vulkan(&device, Config::new().budget(20 << 20).spill(1 << 30)).unwrap();
    assert!(matches!(open_vulkan(&device, Config::new()), Err(Error::AlreadyOpen)));

    // Nothing is read until the end, so each copy is queued behind kernels that have yet to run.
    let client = restow.client();
    let size = |at: u32| MIB + 4 * 65_537 * at as usize;
    let mut tensors: Vec<_> = (0..14).map(|at| counting(&client, at << 24, size(at))).collect();
    for _ in 0..ROUNDS {
        for tensor in &mut tensors {
            bump(&client, tensor);
            *tensor = add_one(&client, tensor);
        }
    }
    (0..).zip(&tensors).for_each(|(at, it)| assert_counts(&client, it, (at << 24) + 2 * ROUNDS));
    restow.sleep().unwrap();
    assert_counts(&client, &tensors[0], 2 * ROUNDS);
    let report = restow.report();
    assert_eq!(report.reserved_bytes, 0);
    assert!(report.peak_reserved_bytes <= 20 << 20, "{report}");
    assert!(report.fetched_bytes > u64::from(ROUNDS) * (16 << 20), "{report}");

    let mapped = restow.with_manager(|manager| {
        let pinned = manager.reserve(Request::new(3).memory(Memory::Readback))?;
        manager.map_mut(&pinned)?.copy_from_slice(&[1, 2, 3]);
        manager.map(&pinned).map(|bytes| bytes.to_vec())
    });
    assert_eq!(mapped.unwrap(), [1, 2, 3]);
}

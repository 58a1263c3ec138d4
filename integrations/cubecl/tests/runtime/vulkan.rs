//! The device that `open_vulkan` gives, whose spills the host does not wait for.

use cubecl_runtime::runtime::Runtime;
use cubecl_wgpu::{WgpuBackend, WgpuDevice, WgpuDeviceKind, WgpuInitError};
use restow_cubecl::restow::Layout;
use restow_cubecl::{Config, Error, open_vulkan};

use crate::crossings::{
    cross_behind_kernels, move_what_was_just_written, shrink_and_grow, work_at_random,
};
use crate::rig::OnWgpu;

#[test]
fn bytes_cross_in_order_with_the_kernels_that_write_them() {
    let device = WgpuDevice::default().on(WgpuBackend::Vulkan);
    let refused = open_vulkan(&device, Config::new().layout(Layout::Stable));
    assert!(matches!(refused, Err(Error::Manager(_))));
    let restow = open_vulkan(&device, Config::new().budget(20 << 20).spill(1 << 30)).unwrap();
    assert!(matches!(open_vulkan(&device, Config::new()), Err(Error::AlreadyOpen)));
    assert_eq!(OnWgpu::client(&device).service_id(), restow.client().service_id());

    cross_behind_kernels(&restow);
    assert!(restow.report().peak_packed_bytes > 0, "{}", restow.report());
}

#[test]
fn random_work_keeps_its_bytes_while_tensors_are_fetched_and_saved_ahead() {
    // A software driver packs too slowly for so many bytes.
    let config = Config::new().budget(96 << 20).spill(1 << 30).packing(false);
    work_at_random(&open_vulkan(&WgpuDevice::default(), config).unwrap());
}

#[test]
fn an_arena_keeps_its_bytes_while_it_spills_shrinks_and_grows() {
    // The other tests have taken the default device's names.
    let kinds = [WgpuDeviceKind::DiscreteGpu(0), WgpuDeviceKind::Cpu];
    let config = Config::new().best_layout().budget(96 << 20).spill(1 << 30).packing(false);
    let open = |kind| open_vulkan(&WgpuDevice::new(kind), config.clone()).ok();
    let restow = kinds.into_iter().find_map(open).unwrap();
    assert_eq!(restow.report().layout, Layout::Arena);
    move_what_was_just_written(&restow);
    work_at_random(&restow);
    shrink_and_grow(&restow);
}

#[test]
fn a_device_that_vulkan_lacks_is_a_typed_error() {
    let absent = WgpuDevice::new(WgpuDeviceKind::DiscreteGpu(99));
    for device in [absent, WgpuDevice::default().on(WgpuBackend::Metal)] {
        let refused = open_vulkan(&device, Config::new());
        assert!(matches!(refused, Err(Error::Vulkan(WgpuInitError::AdapterUnavailable { .. }))));
    }
}

//! The device that `open_cuda` gives. It needs an NVIDIA card: `cargo test --features cuda --test cuda`.

#[path = "runtime/crossings.rs"]
mod crossings;
#[allow(dead_code, reason = "the other tests use the rest")]
#[path = "runtime/rig.rs"]
mod rig;

use cubecl_cuda::CudaDevice;
use restow_cubecl::restow::Layout;
use restow_cubecl::{Config, Error, open_cuda};

/// One test, since a process has one manager for each device.
#[test]
fn bytes_cross_in_order_with_the_kernels_and_an_arena_keeps_them() {
    let device = CudaDevice::default();
    assert!(matches!(open_cuda(&CudaDevice::new(99), Config::new()), Err(Error::Cuda(_))));
    let refused = open_cuda(&device, Config::new().layout(Layout::Stable));
    assert!(matches!(refused, Err(Error::Manager(_))));
    let restow = open_cuda(&device, Config::new().budget(20 << 20)).unwrap();
    assert!(matches!(open_cuda(&device, Config::new()), Err(Error::AlreadyOpen)));
    crossings::cross_behind_kernels(&restow);

    restow.with_manager(|manager| manager.set_budget(Some(96 << 20))).unwrap();
    crossings::work_at_random(&restow);
    if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        assert_eq!(restow.report().layout, Layout::Arena);
        crossings::move_what_was_just_written(&restow);
        crossings::shrink_and_grow(&restow);
    }
}

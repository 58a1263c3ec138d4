//! CubeCL's own exported tests, unchanged.

#![allow(unexpected_cfgs, reason = "the exported tests name CubeCL's features")]

use std::sync::{Arc, LazyLock};

use cubecl_core::device::{Device, DeviceId};
use cubecl_core::ir::TargetProperties;
use cubecl_core::runtime_tests::{capture_status, relocation};
use cubecl_core::zspace::{Shape, Strides};
use cubecl_runtime::client::Client;
use cubecl_runtime::logging::{LaunchObservation, LaunchObserver};
use cubecl_runtime::runtime::Runtime;
use cubecl_wgpu::WgpuDevice;
use restow_cubecl::restow::Layout;
use restow_cubecl::{Config, Restow, Stress};

use crate::rig::{OnWgpu, open};

/// The tests ask their runtime for its default device. Each of these has one of its own.
#[derive(Clone, Debug)]
pub(crate) struct Single<const WHICH: usize>;

const PLAIN: usize = 0;
const MOVING: usize = 1;

static DEVICES: [LazyLock<Restow>; 6] = [
    LazyLock::new(|| open(Config::new()).0),
    LazyLock::new(|| {
        let (restow, _) = open(Config::new());
        restow.stress(Stress::Move);
        restow
    }),
    LazyLock::new(|| open(Config::new().layout(Layout::Adaptive)).0),
    LazyLock::new(|| open(Config::new().layout(Layout::Adaptive)).0),
    LazyLock::new(|| open(Config::new()).0),
    LazyLock::new(|| open(Config::new()).0),
];

/// Many tests pass without a launch where the device lacks a feature. `cargo xtask test` counts the
/// others by this line in their output.
struct Announcer;

impl LaunchObserver for Announcer {
    fn launched(&self, kernel: &'static str) {
        if !kernel.contains("restow_cubecl") {
            println!("launched a kernel");
        }
    }
}

impl<const WHICH: usize> Runtime for Single<WHICH> {
    type Server = <OnWgpu as Runtime>::Server;
    type Device = WgpuDevice;

    fn client(_: &WgpuDevice) -> Client {
        static OBSERVATION: LazyLock<LaunchObservation> =
            LazyLock::new(|| LaunchObservation::new(Arc::new(Announcer)));
        LazyLock::force(&OBSERVATION);
        DEVICES[WHICH].client()
    }

    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        OnWgpu::can_read_tensor(shape, strides)
    }

    fn target_properties() -> TargetProperties {
        OnWgpu::target_properties()
    }

    fn enumerate_devices(_: u16) -> Vec<DeviceId> {
        vec![WgpuDevice::default().to_id()]
    }
}

mod plain {
    pub(crate) type TestRuntime = super::Single<{ super::PLAIN }>;

    cubecl_core::testgen_all!(f32: [f32], i32: [i32], u32: [u32]);
    cubecl_core::testgen_profiling!();
}

mod moving {
    pub(crate) type TestRuntime = super::Single<{ super::MOVING }>;

    cubecl_core::testgen_all!(f32: [f32], i32: [i32], u32: [u32]);
}

#[test]
fn relocation_moves_live_bytes_off_outdated_pages() {
    relocation::relocation_moves_live_bytes_off_outdated_pages::<Single<2>>();
}

#[test]
fn a_held_read_back_keeps_its_allocation_in_place() {
    relocation::a_held_read_back_keeps_its_allocation_in_place::<Single<3>>();
}

#[test]
fn a_capture_is_seen_by_every_client_of_its_stream() {
    capture_status::a_capture_is_seen_by_every_client_of_its_stream::<Single<4>>();
}

#[test]
fn a_prepared_capture_ends_at_stop_capture() {
    capture_status::a_prepared_capture_ends_at_stop_capture::<Single<5>>();
}

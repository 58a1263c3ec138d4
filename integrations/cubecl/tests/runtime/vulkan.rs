//! The device that `open_vulkan` gives, whose spills the host does not wait for.

use cubecl_runtime::runtime::Runtime;
use cubecl_wgpu::{WgpuBackend, WgpuDevice, WgpuDeviceKind, WgpuInitError};
use restow_cubecl::restow::{Layout, Memory, Request};
use restow_cubecl::{Config, Error, Restow, open_vulkan};

use crate::rig::{MIB, OnWgpu, add_one, assert_counts, bump, counting};

#[test]
fn bytes_cross_in_order_with_the_kernels_that_write_them() {
    const ROUNDS: u32 = 5;
    let device = WgpuDevice::default().on(WgpuBackend::Vulkan);
    let refused = open_vulkan(&device, Config::new().layout(Layout::Stable));
    assert!(matches!(refused, Err(Error::Manager(_))));
    let restow = open_vulkan(&device, Config::new().budget(20 << 20).spill(1 << 30)).unwrap();
    assert!(matches!(open_vulkan(&device, Config::new()), Err(Error::AlreadyOpen)));
    assert_eq!(OnWgpu::client(&device).service_id(), restow.client().service_id());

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

    // After so many launches with no crossing, the link no longer notes what each uses.
    let busy = counting(&client, 0, 256);
    (0..2500).for_each(|_| bump(&client, &busy));
    restow.sleep().unwrap();
    assert_counts(&client, &busy, 2500);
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

#[test]
fn random_work_keeps_its_bytes_while_tensors_are_fetched_and_saved_ahead() {
    let config = Config::new().budget(96 << 20).spill(1 << 30);
    work_at_random(&open_vulkan(&WgpuDevice::default(), config).unwrap());
}

#[test]
fn an_arena_keeps_its_bytes_while_it_spills_shrinks_and_grows() {
    // The other tests have taken the default device's names.
    let kinds = [WgpuDeviceKind::DiscreteGpu(0), WgpuDeviceKind::Cpu];
    let config = Config::new().best_layout().budget(96 << 20).spill(1 << 30);
    let open = |kind| open_vulkan(&WgpuDevice::new(kind), config.clone()).ok();
    let restow = kinds.into_iter().find_map(open).unwrap();
    assert_eq!(restow.report().layout, Layout::Arena);
    work_at_random(&restow);

    let client = restow.client();
    let mut kept = counting(&client, 0, 8 * MIB);
    for round in 1..=8 {
        // The kernels and moves are still queued when the memory that they use is given back.
        let chain: Vec<_> = (0..8).map(|_| add_one(&client, &kept)).collect();
        kept = add_one(&client, &chain[7]);
        drop(chain);
        client.memory_cleanup().unwrap();
        assert!(restow.report().reserved_bytes <= 10 << 20, "{}", restow.report());
        if round % 4 == 0 {
            restow.sleep().unwrap();
            assert_eq!(restow.report().reserved_bytes, 0);
        }
        assert_counts(&client, &kept, 2 * round);
    }
    assert!(restow.report().peak_reserved_bytes <= 96 << 20, "{}", restow.report());
}

/// Only a device with transfer queues can show a missing wait. Elsewhere this checks the rest.
fn work_at_random(restow: &Restow) {
    let (client, mut dice) = (restow.client(), fastrand::Rng::with_seed(1));
    let new = |dice: &mut fastrand::Rng| {
        let first = dice.u32(..1 << 30);
        (counting(&client, first, 4 * dice.usize(1..2 * MIB)), first)
    };
    let mut tensors: Vec<_> = (0..48).map(|_| new(&mut dice)).collect();
    // They are used in turn, which the manager learns to foresee.
    for turn in 0..8 * tensors.len() {
        let (tensor, first) = &mut tensors[turn % 48];
        match dice.u8(..16) {
            0 => assert_counts(&client, tensor, *first),
            1 => (*tensor, *first) = new(&mut dice),
            2..6 => (*tensor, *first) = (add_one(&client, tensor), *first + 1),
            6..10 => drop(add_one(&client, tensor)),
            _ => {
                bump(&client, tensor);
                *first += 1;
            }
        }
    }
    tensors.iter().for_each(|(tensor, first)| assert_counts(&client, tensor, *first));
    assert!(restow.report().fetched_bytes > 512 << 20, "{}", restow.report());
}

#[test]
fn a_device_that_vulkan_lacks_is_a_typed_error() {
    let absent = WgpuDevice::new(WgpuDeviceKind::DiscreteGpu(99));
    for device in [absent, WgpuDevice::default().on(WgpuBackend::Metal)] {
        let refused = open_vulkan(&device, Config::new());
        assert!(matches!(refused, Err(Error::Vulkan(WgpuInitError::AdapterUnavailable { .. }))));
    }
}

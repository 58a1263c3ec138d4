//! Work for a device with lanes, whose spills the host does not wait for.

use restow_cubecl::Restow;
use restow_cubecl::restow::{Memory, Request};

use crate::rig::{MIB, add_one, assert_counts, bump, counting};

/// It needs a budget of 20 MiB.
pub(crate) fn cross_behind_kernels(restow: &Restow) {
    const ROUNDS: u32 = 5;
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

    // After so many launches with no crossing, launches are no longer tracked.
    let busy = counting(&client, 0, 256);
    (0..4500).for_each(|_| bump(&client, &busy));
    restow.sleep().unwrap();
    assert_counts(&client, &busy, 4500);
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

/// No launch lies between the writes and the moves, so nothing else would send the writes off first.
pub(crate) fn move_what_was_just_written(restow: &Restow) {
    let client = restow.client();
    let tensors: Vec<_> = (0..64).map(|_| client.empty(MIB / 4)).collect();
    // This also waits until all have their places.
    let moves = restow.report().moves;
    let kept: Vec<_> = (0..).zip(tensors).filter(|(at, _)| at % 2 == 1).collect();
    for (first, tensor) in &kept {
        client.write(tensor, cubecl_common::bytes::Bytes::from_elems(vec![*first, *first + 1]));
    }
    client.memory_cleanup().unwrap();
    assert!(restow.report().moves >= moves + 12, "{}", restow.report());
    for (first, tensor) in kept {
        assert_counts(&client, &tensor.offset_end(MIB as u64 / 4 - 8), first);
    }
}

/// It needs an arena, and a budget of 96 MiB.
pub(crate) fn shrink_and_grow(restow: &Restow) {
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

/// It needs a budget of 96 MiB. Only a device with copy engines can show a missing wait.
pub(crate) fn work_at_random(restow: &Restow) {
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

//! The rest of a server's duties: opening, streams, reads, resources, modes and reports.

use std::thread;

use cubecl_core::prelude::*;
use cubecl_environment::future::block_on;
use cubecl_environment::stream::StreamId;
use cubecl_runtime::memory_management::MemoryScope;
use cubecl_runtime::runtime::Runtime;
use cubecl_wgpu::WgpuRuntime;
use restow_cubecl::restow::Layout;
use restow_cubecl::{Config, Error, RestowServer, Stress};

use crate::rig::{
    MIB, OnWgpu, add_one, add_one_into, assert_counts, counting, new_device, open, stock_client,
};

#[test]
fn a_device_is_opened_once_and_a_refused_configuration_does_not_count() {
    let device = new_device();
    let arena = OnWgpu::open(&device, Config::new().layout(Layout::Arena));
    assert!(matches!(arena, Err(Error::Manager(_))));
    let restow = OnWgpu::open(&device, Config::new()).unwrap();
    assert!(matches!(OnWgpu::open(&device, Config::new()), Err(Error::AlreadyOpen)));

    let _tensor = OnWgpu::client(&device).empty(1024);
    assert_eq!(restow.report().live_bytes, 1024);
    assert_eq!(restow.client().name(), stock_client().name());
}

#[test]
fn threads_share_tensors_and_one_pool_while_memory_moves() {
    let (restow, client) = open(Config::new());
    restow.stress(Stress::Move);
    let shared = counting(&client, 0, MIB / 4);
    thread::scope(|scope| {
        for steps in 5..9 {
            let (client, shared) = (&client, &shared);
            scope.spawn(move || {
                let sum = (0..steps).fold(shared.clone(), |sum, _| add_one(client, &sum));
                assert_counts(client, &sum, steps);
            });
        }
    });
    assert_eq!((restow.forced_moves(), restow.report().live_bytes), (2 * 26, MIB as u64 / 4));
}

#[test]
fn a_read_that_is_not_awaited_has_the_bytes_of_its_moment() {
    let (_, client) = open(Config::new());
    let tensor = counting(&client, 3, MIB);
    let read = client.read_async(vec![tensor]);
    client.memory_cleanup().unwrap();
    assert_counts(&client, &counting(&client, 9, MIB), 9);
    assert_eq!(u32::from_bytes(&block_on(read).unwrap()[0])[..2], [3, 4]);
}

#[test]
fn a_resource_stays_in_place_until_it_is_dropped() {
    let (restow, client) = open(Config::new());
    restow.stress(Stress::Move);
    let tensor = counting(&client, 0, 4096);
    let resource_of = |handle| client.get_resource::<RestowServer<WgpuRuntime>>(handle).unwrap();
    let held = resource_of(tensor.clone().offset_start(1024));
    add_one(&client, &tensor);
    let again = resource_of(tensor.clone());
    let [part, whole] = [held.resource(), again.resource()];
    assert_eq!((&part.buffer, part.offset, part.size), (&whole.buffer, whole.offset + 1024, 3072));
    assert_eq!(restow.forced_moves(), 1);

    drop((held, again));
    assert_counts(&client, &add_one(&client, &tensor), 1);
    assert_eq!(restow.forced_moves(), 3);
}

#[test]
fn the_streams_of_a_report_add_up_to_what_the_stock_runtime_holds() {
    let device = new_device();
    let (client, stock) = (OnWgpu::client(&device), <WgpuRuntime>::client(&device));
    let held = |client: &Client| {
        let streams = client.memory_report(MemoryScope::Device).streams;
        streams.iter().map(|it| it.pools.usage().bytes_reserved).sum::<u64>()
    };
    let other = StreamId::allocate();
    let weights =
        other.executes(|| client.memory_persistent_allocation((), |()| client.empty(3 * MIB)));
    let table = client.memory_dedicated_allocation((), |()| client.empty(MIB));
    let (_small, large) = (client.empty(1024), client.empty(64 * MIB));

    let [own] = &client.memory_report(MemoryScope::CurrentStream).streams[..] else { panic!() };
    let pools = [&own.pools.dynamic[0], &own.pools.persistent, &own.pools.dedicated];
    assert_eq!(pools.map(|it| it.usage.bytes_in_use as usize), [64 * MIB + 1024, 0, MIB]);
    let theirs = other.executes(|| client.memory_report(MemoryScope::CurrentStream));
    assert_eq!(theirs.streams[0].pools.persistent.usage.bytes_in_use, 3 * MIB as u64);
    assert_eq!(held(&client), held(&stock));

    drop((weights, table, large));
    client.memory_cleanup().unwrap();
    assert_eq!(held(&client), held(&stock));
    assert!(held(&stock) <= 2 * MIB as u64);
}

#[test]
fn an_empty_tensor_can_be_bound_and_read() {
    let (_, client) = open(Config::new());
    let (empty, output) = (client.empty(0), client.empty(4));
    add_one_into(&client, &empty, &output);
    client.check([&output]).unwrap();
    assert!(client.read_one(empty).unwrap().is_empty());
}

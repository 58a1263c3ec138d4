//! restow's figures in the form of CubeCL's memory report.
//!
//! All streams share the pages. Each is shown with its own allocations, and the stream that asks also
//! with what is idle, so that the streams add up to the device. What is spilled is not on the device.

use cubecl_environment::stream::StreamId;
use cubecl_runtime::memory_management::{
    MemoryPoolKind, MemoryPoolReport, MemoryPoolsReport, MemoryUsage, StreamMemoryReport,
};
use restow::{Lifetime, PoolKind};

use crate::memory::Memory;

pub(crate) fn of_stream(memory: &mut Memory, stream: StreamId) -> StreamMemoryReport {
    memory.free_all_dropped();
    let (report, limits) = (memory.manager.report(), memory.manager.limits());
    let pool_of = |kind| report.pools.iter().find(|it| it.kind == kind).expect("all are reported");
    let is_asking = stream == StreamId::current();
    let mut idle = if is_asking { report.reserved_bytes } else { 0 };

    let is_here = |handle| memory.manager.location(handle).is_ok();
    let on_device =
        || memory.known.table.all().filter(|it| it.handle.as_ref().is_some_and(is_here));
    let padded = |size: u64| size.max(1).next_multiple_of(limits.alignment);
    let mut describe = |lifetime, pool, kind| {
        let all = || on_device().filter(|it| it.lifetime == lifetime);
        let own = || all().filter(|it| it.stream == stream).map(|it| it.size);
        let (bytes_in_use, taken) = (own().sum(), own().map(padded).sum::<u64>());
        let taken_by_all: u64 = all().map(|it| padded(it.size)).sum();
        idle = idle.saturating_sub(taken_by_all);
        // The last pool gets all that is left, since the others' allocations may lie in its pages.
        let spare = pool_of(pool).reserved_bytes.saturating_sub(taken_by_all);
        let spare = if pool == PoolKind::Device { idle } else { spare.min(idle) };
        idle -= spare;
        let pages = if is_asking { pool_of(pool).pages } else { 0 };
        let usage = MemoryUsage {
            number_allocs: own().count() as u64,
            bytes_in_use,
            bytes_padding: taken - bytes_in_use,
            bytes_reserved: taken + spare,
        };
        let largest_alloc = own().max().unwrap_or(0);
        MemoryPoolReport { kind, usage, pages, pages_peak: pages, pages_unmapped: 0, largest_alloc }
    };

    let (shared, largest) = (pool_of(PoolKind::Device), limits.max_page_size);
    let kind = match shared.page_size {
        Some(page_size) => {
            MemoryPoolKind::Adaptive { page_size, outdated_pages: shared.outdated_pages }
        }
        None => MemoryPoolKind::Sliced { page_size: largest, max_slice_size: largest },
    };
    let dedicated = describe(Lifetime::Dedicated, PoolKind::Dedicated, MemoryPoolKind::Direct);
    let persistent =
        describe(Lifetime::Persistent, PoolKind::Persistent, MemoryPoolKind::Persistent);
    let dynamic = vec![describe(Lifetime::Transient, PoolKind::Device, kind)];

    // The stock runtime keeps its own staging and uniforms.
    let stock = is_asking.then(|| memory.stock.call(|server, stream| server.memory_report(stream)));
    let auxiliary = stock.flatten().map(|it| it.auxiliary).unwrap_or_default();
    StreamMemoryReport {
        stream,
        pools: MemoryPoolsReport { dynamic, persistent, dedicated },
        auxiliary,
    }
}

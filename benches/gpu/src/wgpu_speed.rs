//! The manager on wgpu: uploads beside a bare `write_buffer`, read-backs, and a cleanup.

use restow::{Bytes, Config, Manager};
use restow_wgpu::{WgpuDevice, wgpu};

use crate::lab::{GIB, KIB, Lab, MIB, Result, header, median_of, mixed_size, rate, timed};
use crate::noise::periods;
use crate::wgpu_memory::{driver_bytes, open_with};

const RUNS: usize = 5;

pub(crate) fn run(lab: &Lab) -> Result {
    let device = WgpuDevice::open()?;
    let info = device.raw().adapter_info();
    println!("{} through {}\n", info.name, info.backend);
    transfers(lab, &device)?;
    println!();
    cleanup(lab, &device)?;
    println!(
        "\nWith `MemoryHints::MemoryUsage`, whose larger blocks call the driver less often:\n"
    );
    transfers(lab, &open_with(wgpu::MemoryHints::MemoryUsage)?)
}

/// Each upload is timed until the device has the bytes.
fn transfers(lab: &Lab, device: &WgpuDevice) -> Result {
    header(&[
        "size",
        "bare upload, GB/s",
        "restow's upload",
        "restow's read-back",
        "staging reported",
        "unreported, as `write` returns",
    ]);
    for size in [64 * KIB, MIB, 16 * MIB, GIB / lab.scale] {
        let parts = periods(size).map(|part| lab.noise.at(0, part.end - part.start));
        let bytes = parts.collect::<Vec<_>>().concat();
        let target = device.raw().create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage: wgpu::BufferUsages::COPY_DST,
            mapped_at_creation: false,
        });
        let bare = median_of(RUNS, || {
            let upload = || {
                device.raw_queue().write_buffer(&target, 0, &bytes);
                device.raw_queue().submit([]);
                device.raw().poll(wgpu::PollType::wait_indefinitely())
            };
            Ok(timed(upload)?.0)
        })?;
        target.destroy();

        let (before, mut queue) = (driver_bytes(device)?, device.copy_queue());
        let manager = Manager::new(device.storage(), Config::new())?;
        let handle = manager.reserve(size)?;
        let mut upload = || manager.write(&handle, 0, &bytes, &mut queue);
        let up =
            median_of(RUNS, || Ok(timed(|| upload().and_then(|()| manager.wait(&handle)))?.0))?;
        upload()?;
        let (held, report) = (driver_bytes(device)?, manager.report());
        let staging = report.staging.reserved_bytes;
        let unreported = held.saturating_sub(before + report.reserved_bytes + staging);

        let mut back = vec![0; bytes.len()];
        let mut read = || manager.read(&handle, 0, &mut back, &mut queue);
        let down = median_of(RUNS, || Ok(timed(&mut read)?.0))?;
        if back != bytes {
            return Err("an upload through wgpu changed its bytes".into());
        }
        let [bare, up, down] = [bare, up, down].map(|seconds| rate(size, seconds));
        let [size, staging, unreported] = [size, staging, unreported].map(Bytes);
        println!("| {size} | {bare:.2} | {up:.2} | {down:.2} | {staging} | {unreported} |");
    }
    Ok(())
}

/// Fills memory, frees a random half, and compacts the rest.
fn cleanup(lab: &Lab, device: &WgpuDevice) -> Result {
    let (manager, mut queue) =
        (Manager::new(device.storage(), Config::new())?, device.copy_queue());
    let (mut rng, mut items, mut filled) = (fastrand::Rng::with_seed(1), Vec::new(), 0);
    while filled < 4 * GIB / lab.scale {
        let size = mixed_size(&mut rng);
        let (handle, bytes) = (manager.reserve(size)?, lab.noise.at(filled, size));
        manager.write(&handle, 0, bytes, &mut queue)?;
        items.push((handle, bytes));
        filled += size;
    }
    rng.shuffle(&mut items);
    items.truncate(items.len().div_ceil(2));
    manager.synchronize()?;
    let before = manager.report();
    let (seconds, _) = timed(|| manager.cleanup(&mut queue))?;
    let after = manager.report();
    for (handle, bytes) in &items {
        let mut back = vec![0; bytes.len()];
        manager.read(handle, 0, &mut back, &mut queue)?;
        if back != *bytes {
            return Err("a cleanup through wgpu changed an allocation's bytes".into());
        }
    }
    header(&["live", "reserved before", "after", "moved", "cleanup, ms"]);
    let moved = after.moved_bytes - before.moved_bytes;
    let [live, held, kept, moved] =
        [after.live_bytes, before.reserved_bytes, after.reserved_bytes, moved].map(Bytes);
    println!("| {live} | {held} | {kept} | {moved} | {:.1} |", 1e3 * seconds);
    Ok(())
}

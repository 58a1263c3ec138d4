//! An upload through the manager, beside a bare copy into mapped memory and one `vkCmdCopyBuffer`.
//!
//! Both are timed until the device has the bytes. The bare one has its staging made beforehand.

use restow::{Bytes, Config, Manager};
use restow_storage::{MappingMut, Memory, PageRequest, Storage, StorageRange, Timeline};
use restow_vulkan::ash::vk;

use crate::commands::Commands;
use crate::lab::{GIB, KIB, Lab, MIB, Result, TIMEOUT, header, median, rate, timed};
use crate::noise::periods;
use crate::pages::Pages;

const RUNS: usize = 11;

pub(crate) fn run(lab: &Lab) -> Result {
    let (manager, mut queue) =
        (Manager::new(lab.gpu.storage()?, Config::new())?, lab.gpu.copy_queue()?);
    let (mut pages, mut commands) = (Pages::new(lab)?, Commands::new(lab.gpu.queue(0))?);
    header(&["upload", "bare, GB/s", "restow, GB/s", "restow over bare"]);
    for size in [64 * KIB, MIB, 16 * MIB, GIB / lab.scale] {
        let parts = periods(size).map(|part| lab.noise.at(0, part.end - part.start));
        let bytes = parts.collect::<Vec<_>>().concat();
        let (target, handle) = (pages.allocate(size)?, manager.reserve(size)?);
        let staging = pages.storage.allocate(&PageRequest::new(size, Memory::Upload))?.id;
        let [from, to] =
            [staging, target.page].map(|page| pages.storage.buffer(page).unwrap_or_default());

        let mut bare = || -> Result {
            let mut mapping = pages.storage.map_mut(StorageRange::new(staging, 0, size))?;
            mapping.copy_from_slice(&bytes);
            mapping.finish()?;
            let (recording, signal) = (commands.begin()?, commands.stream.next_signal());
            let region = [vk::BufferCopy::default().size(size)];
            // SAFETY: both pages have `size` bytes, and outlive the wait.
            unsafe {
                lab.gpu.device().raw().cmd_copy_buffer(recording, from, to, &region);
                commands.submit(recording, &[], &signal)?;
            }
            Ok(signal.timeline.wait(signal.value, TIMEOUT)?)
        };
        let mut managed =
            || manager.write(&handle, 0, &bytes, &mut queue).and_then(|()| manager.wait(&handle));
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..RUNS {
            times[0].push(timed(&mut bare)?.0);
            times[1].push(timed(&mut managed)?.0);
        }

        pages.check(target, 0, &[])?;
        let mut back = vec![0; bytes.len()];
        manager.read(&handle, 0, &mut back, &mut queue)?;
        if back != bytes {
            return Err("an upload changed its bytes".into());
        }
        [staging, target.page].into_iter().for_each(|page| pages.storage.release(page));
        let [bare, managed] = times.map(|times| rate(size, median(times)));
        println!("| {} | {bare:.2} | {managed:.2} | {:.0}% |", Bytes(size), 100.0 * managed / bare);
    }
    Ok(())
}

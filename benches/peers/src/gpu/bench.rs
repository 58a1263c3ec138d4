//! The device under test, and how each contender is started on it.

use std::error::Error;

use ash::vk;
use restow::storage::{Limits, Storage};
use restow::{Config, Layout, Manager};
use restow_bench::{Moves, Op, Player, Refused, Restow, Usage, player};
use restow_vulkan::Gpu;

use super::copier::BlockCopier;
use crate::driver::Driver;
use crate::subjects::{Contender, GpuAllocator, Vma};

/// A software driver's heap is the machine's memory, which the benchmark must not use up.
const SOFTWARE_ROOM: u64 = 1 << 30;

/// The best device, or the one that `RESTOW_DEVICE` names.
pub(super) struct Bench {
    gpu: Gpu,
    limits: Limits,
    memory_types: u32,
}

impl Bench {
    pub(super) fn open() -> Result<Self, Box<dyn Error>> {
        let gpu = Gpu::new()?;
        let limits = gpu.storage()?.limits().clone();
        let memory_types = BlockCopier::new(gpu.queue(0))?.memory_types()?;
        Ok(Self { gpu, limits, memory_types })
    }

    pub(super) fn name(&self) -> String {
        format!("{} ({})", self.gpu.info().name, self.gpu.info().driver)
    }

    pub(super) fn has_arena(&self) -> bool {
        Layout::Arena.is_supported(&self.limits)
    }

    /// The most live bytes that a workload may have: half the heap, which leaves room for every
    /// contender's waste and for other programs.
    pub(super) fn room(&self) -> u64 {
        let half = self.limits.capacity.map_or(SOFTWARE_ROOM, |heap| heap / 2);
        let software = self.gpu.device().properties().device_type == vk::PhysicalDeviceType::CPU;
        if software { half.min(SOFTWARE_ROOM) } else { half }
    }

    pub(super) fn start(&self, contender: Contender, slots: usize) -> Box<dyn Player> {
        let device = self.gpu.device();
        // SAFETY: the handles are one device's, which `Waited` keeps alive beyond the contender.
        let driver = || unsafe {
            Driver::metered(device.instance(), device.physical(), device.raw(), self.memory_types)
        };
        let restow = |layout| {
            let storage = self.gpu.storage().expect("the back end started before");
            let manager = Manager::new(storage, Config::new().layout(layout));
            let queue = self.gpu.copy_queue().expect("the device has a copy engine");
            player(Restow::new(manager.expect("it has the layout"), queue, Moves::Allowed), slots)
        };
        let player = match contender {
            Contender::Compact => restow(Layout::Compact),
            Contender::Arena => restow(Layout::Arena),
            Contender::Vma => {
                let mut copier = BlockCopier::new(self.gpu.queue(0)).expect("it was made before");
                let copy = move |moves: &[_]| copier.copy(moves).expect("the device copies");
                player(Vma::new(driver(), Some(Box::new(copy))), slots)
            }
            Contender::GpuAllocator => player(GpuAllocator::new(driver()), slots),
            other => unreachable!("{other:?} has no Vulkan back end"),
        };
        Box::new(Waited { player, queue: self.gpu.queue(0).clone() })
    }
}

/// A player whose operations end only once the copies that they started have.
struct Waited {
    player: Box<dyn Player>,
    queue: restow_vulkan::SharedQueue,
}

impl Player for Waited {
    fn play(&mut self, ops: &[Op]) -> Result<(), Refused> {
        self.player.play(ops)?;
        // SAFETY: this is the only thread that uses the device's queues.
        unsafe { self.queue.device().raw().device_wait_idle() }.expect("the device is not lost");
        // Lets it return what it was holding until then.
        self.player.play(&[])
    }

    fn restart_peak(&mut self) {
        self.player.restart_peak();
    }

    fn usage(&mut self) -> Usage {
        self.player.usage()
    }
}

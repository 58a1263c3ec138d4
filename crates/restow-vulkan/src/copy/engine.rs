//! Turns a [`CopyList`] into commands. All that can fail happens before the first is recorded.

use ash::vk;
use restow_storage::{CopyList, StorageError, Wait};

use super::CopyEngine;
use super::plan::Plan;
use super::shader::Shader;
use super::shelves::Shelves;
use crate::commands::{Scope, barrier};
use crate::{SharedQueue, VulkanDevice, VulkanStorage, VulkanTimeline};

#[derive(Debug)]
pub(super) struct Engine {
    shader: Option<(Shader, Shelves)>,
    /// The plan of the list that was prepared last.
    plan: Plan,
    device: VulkanDevice,
}

/// A plan whose table is on the device.
pub(super) struct Prepared<'a> {
    engine: &'a Engine,
    table: u64,
}

impl Engine {
    pub(super) fn new(queue: &SharedQueue, kind: CopyEngine) -> Result<Self, StorageError> {
        if !kind.is_supported(queue) {
            return Err(StorageError::Unsupported(match kind {
                CopyEngine::Transfer => "copies on this queue",
                CopyEngine::Shader => "the shader engine without addresses and a compute queue",
            }));
        }
        let device = queue.device();
        let shader = match kind {
            CopyEngine::Transfer => None,
            CopyEngine::Shader => Some((Shader::new(device)?, Shelves::new(device)?)),
        };
        Ok(Self { shader, plan: Plan::default(), device: device.clone() })
    }

    /// Checks and plans `list`, whose commands will be over once `until` has passed.
    pub(super) fn prepare(
        &mut self,
        storage: &VulkanStorage,
        list: &CopyList,
        until: &Wait<VulkanTimeline>,
    ) -> Result<Prepared<'_>, StorageError> {
        self.device.same_as(until.timeline.device())?;
        storage.check(&self.device, list)?;
        if let Some((_, shelves)) = &mut self.shader {
            let plan = &mut self.plan;
            plan.replace(storage, list, CopyEngine::Shader)?;
            let table = if plan.table.is_empty() { Ok(0) } else { shelves.put(&plan.table, until) };
            // With no memory for a table, a slow move is better than none.
            if table != Err(StorageError::OutOfMemory) {
                return Ok(Prepared { engine: self, table: table? });
            }
        }
        self.plan.replace(storage, list, CopyEngine::Transfer)?;
        Ok(Prepared { engine: self, table: 0 })
    }

    /// Waits for the submitted work that reads its tables. False if some may still be running.
    pub(super) fn drain(&self) -> bool {
        self.shader.as_ref().is_none_or(|(_, shelves)| shelves.drain())
    }
}

impl Prepared<'_> {
    /// Records the waves, with a barrier before, between and after them.
    ///
    /// # Safety
    /// `commands` is recording, outside a render pass, for the engine's queue family.
    pub(super) unsafe fn record(&self, commands: vk::CommandBuffer) {
        let Engine { shader, plan, device } = self.engine;
        let device = device.raw();
        let shader = shader.as_ref().filter(|_| !plan.table.is_empty()).map(|pair| &pair.0);
        // Barriers name what any wave uses, so that each wave follows all the earlier ones.
        let scope = plan.waves.iter().fold(Scope::default(), |scope, wave| scope.and(wave.scope()));
        let mut before = Scope::DEVICE;
        let mut regions = Vec::new();
        // SAFETY: the caller's promise. `prepare` checked that each copy lies in its pages and that
        // no wave races with itself, which covers the rules of vkCmdCopyBuffer and of the shader.
        unsafe {
            if let Some(shader) = shader {
                shader.0.bind(commands);
            }
            for wave in &plan.waves {
                barrier(device, commands, std::mem::replace(&mut before, scope), scope);
                if let Some((shader, dispatch)) = shader.zip(wave.dispatch) {
                    shader.dispatch(commands, self.table, dispatch);
                }
                for pair in wave.transfers.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
                    regions.clear();
                    regions.extend(pair.iter().map(|transfer| transfer.2));
                    device.cmd_copy_buffer(commands, pair[0].0, pair[0].1, &regions);
                }
            }
            // From the whole device: a wait for this list also shows the host what came before it.
            barrier(device, commands, Scope::DEVICE, Scope::DEVICE.and(Scope::HOST));
        }
    }
}

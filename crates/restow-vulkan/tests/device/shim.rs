//! A device whose function table is wrapped: it counts objects, fails calls on demand, and can pass
//! for a poorer device. Its state is per thread, as is each test.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use restow_storage::StorageError;
use restow_vulkan::ash::vk::{self, Handle};
use restow_vulkan::{
    DeviceDesc, Gpu, SharedQueue, StorageOptions, VulkanDevice, VulkanStorage, ash,
};

/// The largest atom that Vulkan allows.
const ATOM: u64 = 256;

#[derive(Clone, Copy, Default)]
pub(crate) struct Disguise {
    /// Host and device each see the other's writes only through a flush or an invalidation.
    pub(crate) non_coherent: bool,
    pub(crate) no_addresses: bool,
    /// Vulkan's minimum limits, with counts lower still so that a test soon reaches them.
    pub(crate) frugal: bool,
    /// It has NVIDIA's vendor id, and [`held_bytes`] rounds as that driver does for whole pages.
    pub(crate) nvidia: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    /// The index in [`calls`] of the call that fails.
    pub(crate) at: usize,
    pub(crate) result: vk::Result,
    /// Whether that function keeps failing; after a device loss, whether they all do.
    pub(crate) for_good: bool,
}

struct State {
    real: VulkanDevice,
    disguise: Disguise,
    fault: Option<Fault>,
    calls: Vec<&'static str>,
    deaf: bool,
    was_reset: bool,
    longest_wait: Duration,
    objects: i64,
    memories: HashMap<u64, u64>,
    /// For each mapped allocation, the device's bytes and the host's view of them.
    views: HashMap<u64, (*mut u8, Vec<u8>)>,
}

thread_local!(static STATE: RefCell<Option<State>> = const { RefCell::new(None) });

fn state<T>(read: impl FnOnce(&mut State) -> T) -> T {
    STATE.with_borrow_mut(|state| read(state.as_mut().unwrap()))
}

/// The calls that could have failed, since the last [`plan`].
pub(crate) fn calls() -> Vec<&'static str> {
    state(|state| state.calls.clone())
}

pub(crate) fn plan(fault: Option<Fault>) {
    state(|state| {
        (state.fault, state.calls, state.longest_wait) = (fault, Vec::new(), Duration::ZERO)
    });
}

/// The longest timeout that the driver was given, since the last [`plan`].
pub(crate) fn longest_wait() -> Duration {
    state(|state| state.longest_wait)
}

/// Plays a GPU reset on Windows, on a device that is idle. From now on submissions are dropped,
/// counters read `u64::MAX`, and no call fails.
pub(crate) fn reset() {
    state(|state| state.was_reset = true);
}

/// While it is deaf, every way to hear from a timeline fails.
pub(crate) fn set_deaf(deaf: bool) {
    state(|state| state.deaf = deaf);
}

pub(crate) fn held_bytes() -> u64 {
    state(|state| {
        let unit = |size| match state.disguise.nvidia {
            true if size > 2 << 20 => 2 << 20,
            true => 64 << 10,
            false => 1,
        };
        state.memories.values().map(|&size| size.next_multiple_of(unit(size))).sum()
    })
}

/// The live objects other than memory.
pub(crate) fn held_objects() -> i64 {
    state(|state| state.objects)
}

/// Notes a call, and gives its result if it is not to reach the driver.
fn failure(name: &'static str) -> Option<vk::Result> {
    state(|state| {
        state.calls.push(name);
        if state.was_reset
            && matches!(name, "queue_submit" | "queue_bind_sparse" | "wait_semaphores")
        {
            return Some(vk::Result::SUCCESS);
        }
        if state.deaf && matches!(name, "wait_semaphores" | "get_semaphore_counter_value") {
            return Some(vk::Result::ERROR_OUT_OF_HOST_MEMORY);
        }
        let Fault { at, result, for_good } = state.fault?;
        let lasts = result == vk::Result::ERROR_DEVICE_LOST || *state.calls.get(at)? == name;
        let now = state.calls.len() - 1;
        (now == at || now > at && for_good && lasts).then_some(result)
    })
}

/// Replaces `$table.$name` by a function that runs `$body`, in which `$real` is the original.
macro_rules! wrap {
    ($table:ident, $owner:ident.$version:ident, $name:ident($($arg:ident: $type:ty),*) $(-> $out:ty)?,
     |$real:ident| $body:expr) => {{
        unsafe extern "system" fn $name($($arg: $type),*) $(-> $out)? {
            let $real = state(|state| state.real.$owner().$version().$name);
            // SAFETY: the arguments go to the function that they were meant for.
            unsafe { $body }
        }
        $table.$name = $name;
    }};
}

/// Lets a device function fail, and runs `$then` when it succeeds.
macro_rules! fallible {
    ($table:ident.$version:ident, $name:ident($($arg:ident: $type:ty),*) $(, $then:expr)?) => {
        wrap!($table, raw.$version, $name($($arg: $type),*) -> vk::Result, |real| {
            let result = failure(stringify!($name)).unwrap_or_else(|| real($($arg),*));
            $(if result == vk::Result::SUCCESS {
                $then;
            })?
            result
        })
    };
}

/// Counts the objects of one kind.
macro_rules! counted {
    ($table:ident, $($create:ident($info:ident), $destroy:ident($object:ident);)+) => {$(
        fallible!(
            $table.fp_v1_0,
            $create(d: vk::Device, i: *const vk::$info<'_>, a: Callbacks<'_>, out: *mut vk::$object),
            state(|state| state.objects += 1)
        );
        counted!($table, $destroy($object));
    )+};
    ($table:ident, $destroy:ident($object:ident)) => {
        wrap!($table, raw.fp_v1_0, $destroy(d: vk::Device, it: vk::$object, a: Callbacks<'_>), |real| {
            state(|state| state.objects -= i64::from(!it.is_null()));
            real(d, it, a)
        })
    };
}

type Callbacks<'a> = *const vk::AllocationCallbacks<'a>;
type Ranges<'a> = *const vk::MappedMemoryRange<'a>;

/// Copies a range between the host's view and the device's bytes.
fn exchange(range: &vk::MappedMemoryRange<'_>, flush: bool) {
    state(|state| {
        // Without the disguise, it is the real device whose memory is not coherent.
        let Some((device, view)) = state.views.get_mut(&range.memory.as_raw()) else { return };
        let end = range.offset + range.size;
        assert!(range.offset.is_multiple_of(ATOM));
        assert!(end.is_multiple_of(ATOM) || end == view.len() as u64);
        assert!(end <= view.len() as u64);
        let (offset, size) = (range.offset as usize, range.size as usize);
        // SAFETY: the range lies in both.
        unsafe {
            let (device, host) = (device.add(offset), view.as_mut_ptr().add(offset));
            if flush { device.copy_from(host, size) } else { host.copy_from(device, size) }
        }
    });
}

fn wrap_device(real: &ash::Device) -> ash::Device {
    let (mut old, mut new) = (real.fp_v1_0().clone(), real.fp_v1_2().clone());
    counted! { old,
        create_buffer(BufferCreateInfo), destroy_buffer(Buffer);
        create_semaphore(SemaphoreCreateInfo), destroy_semaphore(Semaphore);
        create_command_pool(CommandPoolCreateInfo), destroy_command_pool(CommandPool);
        create_shader_module(ShaderModuleCreateInfo), destroy_shader_module(ShaderModule);
        create_pipeline_layout(PipelineLayoutCreateInfo), destroy_pipeline_layout(PipelineLayout);
    }
    counted!(old, destroy_pipeline(Pipeline));
    fallible!(old.fp_v1_0, create_compute_pipelines(d: vk::Device, c: vk::PipelineCache, n: u32,
        i: *const vk::ComputePipelineCreateInfo<'_>, a: Callbacks<'_>, out: *mut vk::Pipeline),
        state(|state| state.objects += 1));
    fallible!(old.fp_v1_0, allocate_memory(d: vk::Device, i: *const vk::MemoryAllocateInfo<'_>,
        a: Callbacks<'_>, out: *mut vk::DeviceMemory),
        state(|state| state.memories.insert((*out).as_raw(), (*i).allocation_size)));
    wrap!(old, raw.fp_v1_0, free_memory(d: vk::Device, it: vk::DeviceMemory, a: Callbacks<'_>), |real| {
        state(|state| (state.memories.remove(&it.as_raw()).unwrap(), state.views.remove(&it.as_raw())));
        real(d, it, a)
    });
    fallible!(old.fp_v1_0, map_memory(d: vk::Device, it: vk::DeviceMemory, at: u64, size: u64,
    f: vk::MemoryMapFlags, out: *mut *mut c_void),
    state(|state| if state.disguise.non_coherent {
        let mut view = vec![0xcd; state.memories[&it.as_raw()] as usize];
        let device = out.replace(view.as_mut_ptr().cast());
        state.views.insert(it.as_raw(), (device.cast(), view));
    }));
    fallible!(old.fp_v1_0, flush_mapped_memory_ranges(d: vk::Device, n: u32, r: Ranges<'_>),
        exchange(&*r, true));
    fallible!(old.fp_v1_0, invalidate_mapped_memory_ranges(d: vk::Device, n: u32, r: Ranges<'_>),
        exchange(&*r, false));
    fallible!(old.fp_v1_0, bind_buffer_memory(d: vk::Device, b: vk::Buffer, m: vk::DeviceMemory, at: u64));
    fallible!(old.fp_v1_0, allocate_command_buffers(d: vk::Device,
        i: *const vk::CommandBufferAllocateInfo<'_>, out: *mut vk::CommandBuffer));
    fallible!(old.fp_v1_0, begin_command_buffer(c: vk::CommandBuffer,
        i: *const vk::CommandBufferBeginInfo<'_>));
    fallible!(old.fp_v1_0, end_command_buffer(c: vk::CommandBuffer));
    fallible!(old.fp_v1_0, queue_submit(q: vk::Queue, n: u32, i: *const vk::SubmitInfo<'_>, f: vk::Fence));
    fallible!(old.fp_v1_0, queue_bind_sparse(q: vk::Queue, n: u32, i: *const vk::BindSparseInfo<'_>,
        f: vk::Fence));
    fallible!(new.fp_v1_2, get_semaphore_counter_value(d: vk::Device, s: vk::Semaphore, out: *mut u64),
        if state(|state| state.was_reset) { *out = u64::MAX });
    wrap!(new, raw.fp_v1_2, wait_semaphores(d: vk::Device, i: *const vk::SemaphoreWaitInfo<'_>,
        timeout: u64) -> vk::Result, |real| {
        state(|state| state.longest_wait = state.longest_wait.max(Duration::from_nanos(timeout)));
        match failure("wait_semaphores") {
            // A wait that reports a loss promises that the work is over.
            Some(lost @ vk::Result::ERROR_DEVICE_LOST) => (real(d, i, timeout), lost).1,
            other => other.unwrap_or_else(|| real(d, i, timeout)),
        }
    });
    let (handle, middle, last) = (real.handle(), real.fp_v1_1().clone(), real.fp_v1_3().clone());
    ash::Device::from_parts_1_3(handle, old, middle, new, last)
}

fn wrap_instance(real: &ash::Instance) -> ash::Instance {
    let (mut old, mut new) = (real.fp_v1_0().clone(), real.fp_v1_1().clone());
    wrap!(old, instance.fp_v1_0, get_physical_device_memory_properties(p: vk::PhysicalDevice,
        out: *mut vk::PhysicalDeviceMemoryProperties), |real| {
        real(p, out);
        for kind in (*out).memory_types.iter_mut().filter(|_| state(|it| it.disguise.non_coherent)) {
            kind.property_flags &= !vk::MemoryPropertyFlags::HOST_COHERENT;
        }
    });
    wrap!(old, instance.fp_v1_0, get_physical_device_properties(p: vk::PhysicalDevice,
        out: *mut vk::PhysicalDeviceProperties), |real| {
        real(p, out);
        (*out).vendor_id = if state(|state| state.disguise.nvidia) { 0x10de } else { 0 };
        let limits = &mut (*out).limits;
        limits.non_coherent_atom_size = ATOM;
        if state(|state| state.disguise.frugal) {
            limits.max_memory_allocation_count = 64;
            limits.max_storage_buffer_range = 128 << 20;
            limits.max_compute_work_group_count[0] = 37;
            limits.sparse_address_space_size = 2 << 30;
        }
    });
    wrap!(new, instance.fp_v1_1, get_physical_device_properties2(p: vk::PhysicalDevice,
        out: *mut vk::PhysicalDeviceProperties2<'_>), |real| {
        real(p, out);
        let mut next = (*out).p_next.cast::<vk::BaseOutStructure<'_>>();
        while !next.is_null() && state(|state| state.disguise.frugal) {
            if (*next).s_type == vk::StructureType::PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES {
                let found = next.cast::<vk::PhysicalDeviceMaintenance3Properties<'_>>();
                (*found).max_memory_allocation_size = 1 << 30;
            }
            next = (*next).p_next;
        }
    });
    ash::Instance::from_parts_1_3(real.handle(), old, new, real.fp_v1_3().clone())
}

/// The wrapped device. It is dropped after all that was made from it.
pub(crate) struct Shim {
    pub(crate) queue: SharedQueue,
    options: StorageOptions,
}

impl Shim {
    pub(crate) fn new(gpu: &Gpu, disguise: Disguise) -> Self {
        let real = gpu.device();
        let (calls, deaf, memories, views) = Default::default();
        let (fault, objects) = (None, 0);
        STATE.set(Some(State {
            real: real.clone(),
            disguise,
            fault,
            calls,
            deaf,
            was_reset: false,
            longest_wait: Duration::ZERO,
            objects,
            memories,
            views,
        }));
        let desc = DeviceDesc::new(gpu.queue(0).family())
            .device_addresses(gpu.info().device_addresses && !disguise.no_addresses)
            .sparse_residency(gpu.info().sparse_residency)
            .keep_alive(Arc::new(gpu.clone()));
        let (instance, device) = (wrap_instance(real.instance()), wrap_device(real.raw()));
        // SAFETY: the helper's device and queues, kept alive and behind the helper's locks.
        unsafe {
            let device = VulkanDevice::new(&instance, real.physical(), &device, desc).unwrap();
            let share = |queue: &SharedQueue| {
                SharedQueue::new(&device, queue.family(), Arc::new(queue.clone()))
            };
            let sparse = gpu.sparse_queue().map(share);
            let options = sparse.iter().fold(StorageOptions::new(), StorageOptions::sparse_queue);
            Self { queue: share(gpu.queue(0)), options }
        }
    }

    pub(crate) fn storage(&self) -> Result<VulkanStorage, StorageError> {
        VulkanStorage::new(self.queue.device(), &self.options)
    }
}

impl Drop for Shim {
    fn drop(&mut self) {
        // The device must not be destroyed by a thread-local's destructor, after the layer's own.
        STATE.take();
    }
}

//! A wgpu instance through which CubeCL's Vulkan device gets what CubeCL has no setting for.
//!
//! wgpu and CubeCL call Vulkan through the instance's table of functions. With this table a device also
//! gets transfer queues, restow's pages get buffers and memory that suit them, and submissions take a
//! lock. All else that the stock runtime makes is as it would be without restow.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::{Mutex, OnceLock, PoisonError};

use ash::vk;
use cubecl_wgpu::wgpu::hal::api::Vulkan;
use cubecl_wgpu::wgpu::{self, hal};

/// The family of the one queue that CubeCL asks for.
pub(super) const STOCK_FAMILY: u32 = 0;

/// The loader's own functions, which serve every device of the instance.
static LOADER: OnceLock<(ash::Instance, ash::DeviceFnV1_0)> = OnceLock::new();

/// Held for every submission and bind, since restow uses queues that wgpu's own lock may cover.
static QUEUES: Mutex<()> = Mutex::new(());

thread_local!(static MAKING: Cell<Option<Making>> = const { Cell::new(None) });

/// What the stock runtime is allocating for restow on a thread.
#[derive(Clone, Copy)]
pub(super) enum Making {
    /// A page that queues of this family use too.
    Page(u32),
    /// The memory for a page's buffer.
    PageMemory(vk::Buffer),
    /// An arena. It gets this sparse buffer in place of a new one, and no memory.
    Arena(vk::Buffer),
    ArenaMemory,
}

/// One of a device's queues, behind the lock that its submissions take.
pub(super) struct Queue(pub(super) vk::Queue);

impl restow_vulkan::QueueLock for Queue {
    fn with_queue(&self, use_queue: &mut dyn FnMut(vk::Queue)) {
        let _alone = QUEUES.lock().unwrap_or_else(PoisonError::into_inner);
        use_queue(self.0);
    }
}

/// The one instance of the process, or `None` if there is no Vulkan.
pub(super) fn instance() -> Option<&'static wgpu::Instance> {
    static INSTANCE: OnceLock<Option<wgpu::Instance>> = OnceLock::new();
    INSTANCE.get_or_init(make_instance).as_ref()
}

fn make_instance() -> Option<wgpu::Instance> {
    let mut options = wgpu::InstanceDescriptor::new_without_display_handle();
    options.backends = wgpu::Backends::VULKAN;
    let (flags, thresholds) = (options.flags, options.memory_budget_thresholds);
    let plain = wgpu::Instance::new(options);
    // SAFETY: the new instance has the plain one's handle, version and extensions, and keeps it alive.
    // Each function of its table is the loader's, or a hook with the same signature.
    unsafe {
        let shared = plain.as_hal::<Vulkan>()?.shared_instance();
        let (entry, raw) = (shared.entry(), shared.raw_instance());
        let find = |name: &CStr| {
            let found = entry.get_instance_proc_addr(raw.handle(), name.as_ptr());
            found.map_or(std::ptr::null(), |it| it as *const c_void)
        };
        LOADER.get_or_init(|| (raw.clone(), ash::DeviceFnV1_0::load(find)));
        let owner = plain.clone();
        let hooked = hal::vulkan::Instance::from_raw(
            entry.clone(),
            ash::Instance::load_with(|name| hook(name).unwrap_or_else(|| find(name)), raw.handle()),
            shared.instance_api_version(),
            0,
            None,
            shared.extensions().to_vec(),
            flags,
            thresholds,
            false,
            Some(Box::new(|| drop(owner))),
        );
        Some(wgpu::Instance::from_hal::<Vulkan>(hooked.ok()?))
    }
}

/// The transfer queues that a device has besides CubeCL's: their family, and how many, which is 1 or 2.
pub(super) fn transfer_queues(device: vk::PhysicalDevice) -> Option<(u32, u32)> {
    use vk::QueueFlags as Flags;
    // SAFETY: every physical device here is of the one instance.
    let families = unsafe { loader().0.get_physical_device_queue_family_properties(device) };
    let only_copies = |flags: Flags| flags & !Flags::SPARSE_BINDING & !Flags::PROTECTED;
    let (family, properties) = (0..)
        .zip(families)
        .find(|(at, it)| *at != STOCK_FAMILY && only_copies(it.queue_flags) == Flags::TRANSFER)?;
    Some((family, properties.queue_count.min(2)))
}

/// Runs `make`, in which the stock runtime allocates one page or arena.
pub(super) fn making<T>(what: Making, make: impl FnOnce() -> T) -> T {
    MAKING.set(Some(what));
    let made = make();
    MAKING.set(None);
    made
}

/// The instance and one of its devices with the loader's own functions, for a user of [`Queue`].
pub(super) fn unhooked(device: &ash::Device) -> (&'static ash::Instance, ash::Device) {
    let instance = &loader().0;
    // SAFETY: every device here is of the one instance.
    (instance, unsafe { ash::Device::load(instance.fp_v1_0(), device.handle()) })
}

fn loader() -> &'static (ash::Instance, ash::DeviceFnV1_0) {
    LOADER.get().expect("it is set before the instance is made")
}

fn hook(name: &CStr) -> Option<*const c_void> {
    Some(match name.to_bytes() {
        b"vkGetDeviceProcAddr" => find_function as vk::PFN_vkGetDeviceProcAddr as _,
        b"vkCreateDevice" => create_device as vk::PFN_vkCreateDevice as _,
        b"vkCreateBuffer" => create_buffer as vk::PFN_vkCreateBuffer as _,
        b"vkAllocateMemory" => allocate_memory as vk::PFN_vkAllocateMemory as _,
        b"vkBindBufferMemory" => bind_memory as vk::PFN_vkBindBufferMemory as _,
        b"vkQueueSubmit" => submit as vk::PFN_vkQueueSubmit as _,
        _ => return None,
    })
}

unsafe extern "system" fn find_function(
    device: vk::Device,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    // SAFETY: the arguments are valid for the real function, and a hook is a function.
    unsafe {
        match hook(CStr::from_ptr(name)) {
            Some(hook) => std::mem::transmute::<*const c_void, vk::PFN_vkVoidFunction>(hook),
            None => loader().0.get_device_proc_addr(device, name),
        }
    }
}

unsafe extern "system" fn create_device(
    physical: vk::PhysicalDevice,
    info: *const vk::DeviceCreateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    device: *mut vk::Device,
) -> vk::Result {
    // SAFETY: the arguments are valid for the real function. The family has the queues that are added,
    // and neither CubeCL nor wgpu asks for any but the stock family's.
    unsafe {
        let count = (*info).queue_create_info_count as usize;
        let mut queues = std::slice::from_raw_parts((*info).p_queue_create_infos, count).to_vec();
        queues.extend(transfer_queues(physical).map(|(family, count)| {
            let priorities = &[1.0, 1.0][..count as usize];
            vk::DeviceQueueCreateInfo::default()
                .queue_family_index(family)
                .queue_priorities(priorities)
        }));
        let info = (*info).queue_create_infos(&queues);
        (loader().0.fp_v1_0().create_device)(physical, &info, callbacks, device)
    }
}

unsafe extern "system" fn create_buffer(
    device: vk::Device,
    info: *const vk::BufferCreateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    buffer: *mut vk::Buffer,
) -> vk::Result {
    let create = loader().1.create_buffer;
    // SAFETY: the arguments are valid for the real function, and the device has both families.
    unsafe {
        let is_addressable = (*info).usage.contains(vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS);
        let family = match MAKING.get().filter(|_| is_addressable) {
            Some(Making::Page(family)) => family,
            Some(Making::Arena(sparse)) => {
                MAKING.set(Some(Making::ArenaMemory));
                *buffer = sparse;
                return vk::Result::SUCCESS;
            }
            _ => return create(device, info, callbacks, buffer),
        };
        let (mut info, families) = (*info, [STOCK_FAMILY, family]);
        if family != STOCK_FAMILY {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(&families);
        }
        let outcome = create(device, &info, callbacks, buffer);
        if outcome == vk::Result::SUCCESS {
            MAKING.set(Some(Making::PageMemory(*buffer)));
        }
        outcome
    }
}

/// Some drivers give memory twenty times faster when it is dedicated to a buffer.
unsafe extern "system" fn allocate_memory(
    device: vk::Device,
    info: *const vk::MemoryAllocateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    memory: *mut vk::DeviceMemory,
) -> vk::Result {
    let allocate = loader().1.allocate_memory;
    // SAFETY: the arguments are valid for the real function. The first memory that CubeCL asks for after
    // it has made a buffer is that buffer's, whole and alone.
    unsafe {
        match MAKING.get() {
            Some(Making::PageMemory(buffer)) => {
                MAKING.set(None);
                let mut dedicated = vk::MemoryDedicatedAllocateInfo::default().buffer(buffer);
                allocate(device, &(*info).push_next(&mut dedicated), callbacks, memory)
            }
            Some(Making::ArenaMemory) => {
                MAKING.set(None);
                *memory = vk::DeviceMemory::null();
                vk::Result::SUCCESS
            }
            _ => allocate(device, info, callbacks, memory),
        }
    }
}

unsafe extern "system" fn bind_memory(
    device: vk::Device,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    offset: u64,
) -> vk::Result {
    let is_arena = memory == vk::DeviceMemory::null();
    if is_arena {
        return vk::Result::SUCCESS;
    }
    // SAFETY: the arguments are valid for the real function.
    unsafe { (loader().1.bind_buffer_memory)(device, buffer, memory, offset) }
}

unsafe extern "system" fn submit(
    queue: vk::Queue,
    count: u32,
    submissions: *const vk::SubmitInfo<'_>,
    fence: vk::Fence,
) -> vk::Result {
    let _alone = QUEUES.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the arguments are valid for the real function.
    unsafe { (loader().1.queue_submit)(queue, count, submissions, fence) }
}

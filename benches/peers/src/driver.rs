//! The Vulkan device that VMA and gpu-allocator are given: a fake one, or a real one with a meter.
//!
//! Vulkan's functions carry no user data, so the books are the thread's: one [`Driver`] exists on
//! a thread at a time, and all its calls come from that thread.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ptr;

use ash::vk::{self, Handle};
use restow_bench::{ALIGNMENT, Usage};

use crate::ledger::Ledger;

struct Books {
    ledger: Ledger<vk::DeviceMemory>,
    real: Option<ash::DeviceFnV1_0>,
    /// The buffer of each dedicated allocation, destroyed when that is freed.
    dedicated: HashMap<vk::DeviceMemory, vk::Buffer>,
}

/// Half of the peers' default block, over which VMA gives a buffer memory of its own.
const DEDICATED_OVER: u64 = 128 << 20;

/// A buffer of `size` bytes as a compute runtime would make it.
pub(crate) fn buffer_info(size: u64) -> vk::BufferCreateInfo<'static> {
    use vk::BufferUsageFlags as Usage;
    let usage = Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
    vk::BufferCreateInfo::default().size(size).usage(usage)
}

thread_local!(static BOOKS: RefCell<Option<Books>> = const { RefCell::new(None) });

fn books<T>(with: impl FnOnce(&mut Books) -> T) -> T {
    BOOKS.with_borrow_mut(|books| with(books.as_mut().expect("this thread has a driver")))
}

/// A device whose `vkAllocateMemory` and `vkFreeMemory` are counted.
pub(crate) struct Driver {
    pub(crate) instance: ash::Instance,
    pub(crate) physical: vk::PhysicalDevice,
    pub(crate) device: ash::Device,
    pub(crate) is_real: bool,
    /// The memory types that a buffer may use.
    memory_types: u32,
    _same_thread: PhantomData<*const ()>,
}

impl Driver {
    /// A device with one heap of `capacity` bytes and nothing behind it. Only four functions exist;
    /// ash panics in the others.
    pub(crate) fn fake(capacity: u64) -> Self {
        let load = |name: &CStr| match name.to_bytes() {
            b"vkGetPhysicalDeviceProperties" => properties as *const c_void,
            b"vkGetPhysicalDeviceMemoryProperties" => memory_properties as *const c_void,
            b"vkAllocateMemory" => allocate as *const c_void,
            b"vkFreeMemory" => free as *const c_void,
            _ => ptr::null(),
        };
        // SAFETY: each function has its name's signature, and none reads its handle.
        let (instance, device) = unsafe {
            (
                ash::Instance::load_with(load, vk::Instance::from_raw(1)),
                ash::Device::load_with(load, vk::Device::from_raw(1)),
            )
        };
        open(capacity, None);
        let physical = vk::PhysicalDevice::from_raw(1);
        Self {
            instance,
            physical,
            device,
            is_real: false,
            memory_types: 1,
            _same_thread: PhantomData,
        }
    }

    /// A real device, on which buffers may use `memory_types`.
    ///
    /// # Safety
    /// The handles belong together, and outlive the result.
    pub(crate) unsafe fn metered(
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        real: &ash::Device,
        memory_types: u32,
    ) -> Self {
        let mut core = real.fp_v1_0().clone();
        open(u64::MAX, Some(core.clone()));
        (core.allocate_memory, core.free_memory) = (allocate, free);
        let device = ash::Device::from_parts_1_3(
            real.handle(),
            core,
            real.fp_v1_1().clone(),
            real.fp_v1_2().clone(),
            real.fp_v1_3().clone(),
        );
        let instance = instance.clone();
        Self { instance, physical, device, is_real: true, memory_types, _same_thread: PhantomData }
    }

    /// What a buffer of `size` bytes would ask for.
    pub(crate) fn requirements(&self, size: u64) -> vk::MemoryRequirements {
        let size = size.next_multiple_of(ALIGNMENT);
        vk::MemoryRequirements { size, alignment: ALIGNMENT, memory_type_bits: self.memory_types }
    }

    /// Whether an allocation should have a buffer, and driver memory that names that buffer. Some
    /// drivers give such memory far faster, and restow's pages are of that kind.
    pub(crate) fn wants_dedicated(&self, size: u64) -> bool {
        self.is_real && size > DEDICATED_OVER
    }

    /// Destroys `buffer` when `memory`, which is dedicated to it, is freed.
    pub(crate) fn adopt(&self, memory: vk::DeviceMemory, buffer: vk::Buffer) {
        books(|books| books.dedicated.insert(memory, buffer));
    }

    pub(crate) fn usage(&self) -> Usage {
        books(|books| books.ledger.usage)
    }

    pub(crate) fn restart_peak(&mut self) {
        books(|books| books.ledger.restart_peak());
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        BOOKS.take();
    }
}

fn open(capacity: u64, real: Option<ash::DeviceFnV1_0>) {
    let books = Books { ledger: Ledger::new(capacity), real, dedicated: HashMap::new() };
    let before = BOOKS.replace(Some(books));
    assert!(before.is_none(), "two drivers on one thread would share their books");
}

unsafe extern "system" fn properties(
    _: vk::PhysicalDevice,
    out: *mut vk::PhysicalDeviceProperties,
) {
    // No image shares these blocks, so the granularity between buffers and images costs nothing.
    let limits = vk::PhysicalDeviceLimits {
        buffer_image_granularity: 1,
        non_coherent_atom_size: 64,
        max_memory_allocation_count: u32::MAX,
        ..Default::default()
    };
    let api_version = vk::API_VERSION_1_0;
    // SAFETY: Vulkan has the caller pass a pointer that is valid to write.
    unsafe { out.write(vk::PhysicalDeviceProperties { api_version, limits, ..Default::default() }) }
}

unsafe extern "system" fn memory_properties(
    _: vk::PhysicalDevice,
    out: *mut vk::PhysicalDeviceMemoryProperties,
) {
    let size = books(|books| books.ledger.capacity);
    let heap = vk::MemoryHeap { size, flags: vk::MemoryHeapFlags::DEVICE_LOCAL };
    let kind = vk::MemoryType::default().property_flags(vk::MemoryPropertyFlags::DEVICE_LOCAL);
    let memory =
        vk::PhysicalDeviceMemoryProperties::default().memory_heaps(&[heap]).memory_types(&[kind]);
    // SAFETY: Vulkan has the caller pass a pointer that is valid to write.
    unsafe { out.write(memory) }
}

unsafe extern "system" fn allocate(
    device: vk::Device,
    info: *const vk::MemoryAllocateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    out: *mut vk::DeviceMemory,
) -> vk::Result {
    // SAFETY: the caller keeps the rules of `vkAllocateMemory`, so `info` can be read, `out` can be
    // written, and the real function may have the same arguments.
    books(|Books { ledger, real, .. }| unsafe {
        let size = (*info).allocation_size;
        let result = match real {
            Some(real) => (real.allocate_memory)(device, info, callbacks, out),
            None if ledger.has_room(size) => {
                // The total only rises, so it is a name that is never repeated.
                out.write(vk::DeviceMemory::from_raw(ledger.usage.from_driver + 1));
                vk::Result::SUCCESS
            }
            None => vk::Result::ERROR_OUT_OF_DEVICE_MEMORY,
        };
        if result == vk::Result::SUCCESS {
            ledger.add(*out, size);
        }
        result
    })
}

unsafe extern "system" fn free(
    device: vk::Device,
    memory: vk::DeviceMemory,
    callbacks: *const vk::AllocationCallbacks<'_>,
) {
    books(|Books { ledger, real, dedicated }| {
        ledger.remove(memory);
        if let Some(real) = real {
            // SAFETY: the caller keeps the rules of `vkFreeMemory`. No work uses an adopted buffer.
            unsafe {
                if let Some(buffer) = dedicated.remove(&memory) {
                    (real.destroy_buffer)(device, buffer, ptr::null());
                }
                (real.free_memory)(device, memory, callbacks);
            }
        }
    });
}

//! The Vulkan Memory Allocator with its default blocks. It defragments at a cleanup, and when an
//! allocation is refused, which is then tried again.

use std::ffi::c_void;
use std::{mem, ptr};

use ash::vk;
use restow_bench::{Subject, Usage};
use vk_mem::{
    Alloc, Allocation, AllocationCreateFlags, AllocationCreateInfo, AllocationInfo2, Allocator,
    AllocatorCreateInfo, DefragmentationMove,
};

use crate::driver::{Driver, buffer_info};
use crate::heap;

/// Where one allocation is, and where VMA wants it.
pub(crate) type Move = [AllocationInfo2; 2];

/// Copies the bytes of one pass, and waits for them.
pub(crate) type Copier = Box<dyn FnMut(&[Move])>;

pub(crate) struct Vma {
    // Before the driver, to which its drop returns blocks.
    allocator: Allocator,
    driver: Driver,
    request: AllocationCreateInfo,
    copier: Option<Copier>,
    moved: u64,
}

/// The layout of `VmaDefragmentationInfo`, which vk-mem takes but does not export.
#[repr(C)]
struct DefragmentationInfo {
    flags: u32,
    pool: *mut c_void,
    max_bytes_per_pass: u64,
    max_allocations_per_pass: u32,
    break_callback: *mut c_void,
    break_callback_data: *mut c_void,
}

/// `VMA_DEFRAGMENTATION_FLAG_ALGORITHM_FULL_BIT`: its most thorough algorithm for buffers.
const ALGORITHM_FULL: u32 = 4;
/// `VMA_DEFRAGMENTATION_MOVE_OPERATION_IGNORE`: the veto of one move.
const OPERATION_IGNORE: u32 = 1;
/// The user data of an allocation that must not move.
const BOUND: usize = 1;

impl Vma {
    /// With no `copier`, moves are only counted.
    pub(crate) fn new(driver: Driver, copier: Option<Copier>) -> Self {
        let callbacks = heap::callbacks();
        let mut info = AllocatorCreateInfo::new(&driver.instance, &driver.device, driver.physical);
        info.allocation_callbacks = callbacks.as_ref();
        if driver.is_real {
            // It names the buffer of a dedicated allocation only from this version on.
            info.vulkan_api_version = vk::API_VERSION_1_1;
        }
        // SAFETY: the driver outlives the allocator, and VMA copies the callbacks.
        let allocator = unsafe { Allocator::new(info) }.expect("VMA starts");
        let required_flags = vk::MemoryPropertyFlags::DEVICE_LOCAL;
        let request = AllocationCreateInfo { required_flags, ..Default::default() };
        Self { allocator, driver, request, copier, moved: 0 }
    }

    fn try_allocate(&self, size: u64) -> Option<Allocation> {
        let result = if self.driver.wants_dedicated(size) {
            self.dedicated(size)
        } else {
            // SAFETY: the size is not 0, and the alignment is a power of two.
            unsafe {
                self.allocator.allocate_memory(&self.driver.requirements(size), &self.request)
            }
        };
        match result {
            Err(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY) => None,
            other => Some(other.expect("VMA allocates")),
        }
    }

    fn dedicated(&self, size: u64) -> ash::prelude::VkResult<Allocation> {
        let flags = AllocationCreateFlags::DEDICATED_MEMORY;
        let request = AllocationCreateInfo { flags, ..self.request };
        // SAFETY: the size is not 0, and the usage needs no feature.
        let (buffer, allocation) =
            unsafe { self.allocator.create_buffer(&buffer_info(size), &request) }?;
        self.driver.adopt(self.allocator.get_allocation_info(&allocation).device_memory, buffer);
        Ok(allocation)
    }

    fn mark(&self, allocation: &mut Allocation, mark: usize) {
        // SAFETY: the allocation is live, and VMA never follows its user data.
        unsafe {
            self.allocator.set_allocation_user_data(allocation, ptr::without_provenance_mut(mark));
        }
    }
}

/// Vetoes a move if its allocation is bound, and otherwise describes it.
fn accept(allocator: &Allocator, proposed: &mut DefragmentationMove) -> Option<Move> {
    let ends = [proposed.srcAllocation, proposed.dstTmpAllocation].map(|raw| {
        // SAFETY: an `Allocation` is this pointer and nothing else, and both are live during a pass.
        allocator.get_allocation_info2(&unsafe { mem::transmute_copy::<_, Allocation>(&raw) })
    });
    if ends[0].allocation_info.user_data != BOUND {
        return Some(ends);
    }
    // SAFETY: the field is a C enum of 32 bits, and this is one of its values.
    unsafe { (&raw mut proposed.operation).cast::<u32>().write(OPERATION_IGNORE) };
    None
}

impl Subject for Vma {
    type Allocation = Allocation;
    type Binding = ();

    fn allocate(&mut self, size: u64) -> Option<Allocation> {
        self.try_allocate(size).or_else(|| {
            self.cleanup();
            self.try_allocate(size)
        })
    }

    fn free(&mut self, mut allocation: Allocation) {
        // SAFETY: the allocation is live, is given up here, and no device work uses it.
        unsafe { self.allocator.free_memory(&mut allocation) }
    }

    fn bind(&mut self, allocation: &mut Allocation) {
        self.mark(allocation, BOUND);
    }

    fn unbind(&mut self, allocation: &mut Allocation, (): ()) {
        self.mark(allocation, 0);
    }

    fn cleanup(&mut self) {
        // Zeros ask for the default pools, and passes with no limit.
        let info = DefragmentationInfo {
            flags: ALGORITHM_FULL,
            pool: ptr::null_mut(),
            max_bytes_per_pass: 0,
            max_allocations_per_pass: 0,
            break_callback: ptr::null_mut(),
            break_callback_data: ptr::null_mut(),
        };
        let Self { allocator, copier, .. } = self;
        // SAFETY: `info` has the layout of the type that this takes.
        let context = unsafe { allocator.begin_defragmentation(&*ptr::from_ref(&info).cast()) };
        let context = context.expect("VMA defragments its default pools");
        while context.begin_pass(|proposed| {
            let moves: Vec<_> = proposed.iter_mut().filter_map(|m| accept(allocator, m)).collect();
            if let Some(copy) = copier {
                copy(&moves);
            }
        }) {}
        self.moved += context.end().bytesMoved;
    }

    fn restart_peak(&mut self) {
        self.driver.restart_peak();
    }

    fn usage(&mut self) -> Usage {
        Usage { moved: self.moved, ..self.driver.usage() }
    }
}

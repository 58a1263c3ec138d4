//! gpu-allocator with its default block sizes. It never moves anything and has no cleanup.

use ash::vk;
use gpu_allocator::vulkan::{
    Allocation, AllocationCreateDesc, AllocationScheme, Allocator, AllocatorCreateDesc,
};
use gpu_allocator::{AllocationError, MemoryLocation};
use restow_bench::{Subject, Usage};

use crate::driver::{Driver, buffer_info};

pub(crate) struct GpuAllocator {
    // Before the driver, to which its drop returns blocks.
    allocator: Allocator,
    driver: Driver,
}

impl GpuAllocator {
    pub(crate) fn new(driver: Driver) -> Self {
        let allocator = Allocator::new(&AllocatorCreateDesc {
            instance: driver.instance.clone(),
            device: driver.device.clone(),
            physical_device: driver.physical,
            debug_settings: Default::default(),
            buffer_device_address: false,
            allocation_sizes: Default::default(),
        });
        Self { allocator: allocator.expect("gpu-allocator starts"), driver }
    }

    fn request(
        &mut self,
        requirements: vk::MemoryRequirements,
        allocation_scheme: AllocationScheme,
    ) -> Option<Allocation> {
        let result = self.allocator.allocate(&AllocationCreateDesc {
            // An empty name costs it no host allocation.
            name: "",
            requirements,
            location: MemoryLocation::GpuOnly,
            linear: true,
            allocation_scheme,
        });
        match result {
            Err(AllocationError::OutOfMemory) => None,
            other => Some(other.expect("gpu-allocator allocates")),
        }
    }

    fn dedicated(&mut self, size: u64) -> Option<Allocation> {
        let device = self.driver.device.clone();
        // SAFETY: the buffer is new. It is either destroyed unused, or bound once, at the start of
        // memory that was made for it.
        unsafe {
            let buffer = device.create_buffer(&buffer_info(size), None).ok()?;
            let requirements = device.get_buffer_memory_requirements(buffer);
            let scheme = AllocationScheme::DedicatedBuffer(buffer);
            let Some(allocation) = self.request(requirements, scheme) else {
                device.destroy_buffer(buffer, None);
                return None;
            };
            self.driver.adopt(allocation.memory(), buffer);
            device.bind_buffer_memory(buffer, allocation.memory(), 0).expect("its memory suits it");
            Some(allocation)
        }
    }
}

impl Subject for GpuAllocator {
    type Allocation = Allocation;
    type Binding = ();

    fn allocate(&mut self, size: u64) -> Option<Allocation> {
        if self.driver.wants_dedicated(size) {
            return self.dedicated(size);
        }
        self.request(self.driver.requirements(size), AllocationScheme::GpuAllocatorManaged)
    }

    fn free(&mut self, allocation: Allocation) {
        self.allocator.free(allocation).expect("gpu-allocator frees");
    }

    fn bind(&mut self, _: &mut Allocation) {}

    fn restart_peak(&mut self) {
        self.driver.restart_peak();
    }

    fn usage(&mut self) -> Usage {
        self.driver.usage()
    }
}

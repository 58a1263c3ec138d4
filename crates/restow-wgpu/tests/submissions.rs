//! Counts submissions by their numbers, which only wgpu 31 shows.

use restow_storage::{MappingMut, Memory, PageRequest, Storage, StorageRange};
use restow_wgpu::WgpuDevice;

#[test]
#[ignore = "needs a Vulkan device"]
fn writing_whole_words_or_any_upload_submits_nothing_and_so_waits_for_nothing() {
    let device = WgpuDevice::open().unwrap();
    let mut storage = device.storage();
    let [uniform, up] = [Memory::Uniform, Memory::Upload].map(|memory| {
        StorageRange::new(storage.allocate(&PageRequest::new(256, memory)).unwrap().id, 0, 256)
    });
    let submit = || device.raw_queue().as_core().unwrap().submit(&[]).unwrap();
    let before = submit();
    storage.map_mut(uniform).unwrap().write(8, &[1; 8]);
    storage.map_mut(up).unwrap().write(3, &[1; 2]);
    storage.map_mut(up).unwrap()[0] = 1;
    assert_eq!(submit(), before + 1);
}

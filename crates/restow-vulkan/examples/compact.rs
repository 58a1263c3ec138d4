//! Fragments device memory, packs it again, and shows that the handles still find their bytes.

use restow::{Bytes, Config, Manager};
use restow_vulkan::Gpu;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpu = Gpu::new()?;
    let (manager, mut queue) = (Manager::new(gpu.storage()?, Config::new())?, gpu.copy_queue()?);

    let mut kept = Vec::new();
    for byte in 0..96 {
        let handle = manager.reserve(700_000)?;
        manager.write(&handle, 0, &vec![byte; 700_000], &mut queue)?;
        kept.push((byte, handle));
    }
    kept.retain(|(byte, _)| byte % 4 == 0);

    let before = manager.report().reserved_bytes;
    manager.cleanup(&mut queue)?;
    let after = manager.report().reserved_bytes;
    println!("{}: from {} to {}", gpu.info().name, Bytes(before), Bytes(after));
    assert!(after < before / 2);

    let mut bytes = vec![0; 700_000];
    for (byte, handle) in &kept {
        manager.read(handle, 0, &mut bytes, &mut queue)?;
        assert!(bytes.iter().all(|read| read == byte));
    }
    Ok(())
}

//! `restow devices`: opens each device and says what restow makes of it. A missing driver is part
//! of the answer, not a failure.

use restow::storage::Storage;
use restow::{Bytes, Layout};
use restow_cuda::CudaDevice;
use restow_vulkan::{CopyEngine, Gpu};
use serde_json::{Value, json};

use crate::args::{self, Copier};
use crate::backend::{self, Device};
use crate::failure::Failure;
use crate::output;

#[derive(Default)]
struct Listing {
    text: String,
    devices: Vec<Value>,
    unavailable: Vec<Value>,
}

pub(crate) fn run(arguments: &args::Devices) -> Result<(), Failure> {
    let mut listing = Listing::default();
    match Gpu::list() {
        Ok(all) if all.is_empty() => {
            listing.miss("vulkan", Failure::run(restow_vulkan::OpenError::NoDevice))
        }
        Ok(all) => {
            for info in all {
                listing
                    .add_vulkan(info.index)
                    .unwrap_or_else(|failure| listing.miss("vulkan", failure));
            }
        }
        Err(error) => listing.miss("vulkan", Failure::run(error)),
    }
    match CudaDevice::count() {
        // With none, the attempt to open the first says so.
        Ok(count) => (0..count.max(1)).for_each(|index| {
            listing.add_cuda(index).unwrap_or_else(|failure| listing.miss("cuda", failure));
        }),
        Err(error) => listing.miss("cuda", Failure::run(error)),
    }
    #[cfg(feature = "wgpu")]
    match backend::wgpu::open(false) {
        Ok(device) => listing.add(&device, None, None, &[]),
        Err(failure) => listing.miss("wgpu", failure),
    }
    listing.add(&backend::host(false), None, None, &[]);
    listing.add(&backend::simulated(&args::Policy::default()), None, None, &[]);
    let json = json!({ "devices": listing.devices, "unavailable": listing.unavailable });
    output::report(arguments.json, &json, &listing.text)
}

impl Listing {
    fn miss(&mut self, backend: &str, failure: Failure) {
        if let Failure::Run(reason) | Failure::Input(reason) = failure {
            self.text += &format!("{backend}: not available: {reason}\n\n");
            self.unavailable.push(json!({ "backend": backend, "reason": reason }));
        }
    }

    fn add_vulkan(&mut self, index: usize) -> Result<(), Failure> {
        let gpu = backend::vulkan::find(Some(&index.to_string())).map_err(Failure::run)?;
        let engines = [CopyEngine::Transfer, CopyEngine::Shader];
        let engines = engines.iter().filter(|engine| engine.is_supported(gpu.queue(0)));
        let engines: Vec<_> = engines.map(CopyEngine::to_string).collect();
        let device = backend::vulkan::open(&gpu, Copier::Auto, false)?;
        self.add(&device, Some(index), Some(&gpu.info().driver), &engines);
        Ok(())
    }

    fn add_cuda(&mut self, index: usize) -> Result<(), Failure> {
        let gpu = CudaDevice::open(index).map_err(Failure::run)?;
        self.add(&backend::cuda::open(&gpu, false)?, Some(index), None, &[]);
        Ok(())
    }

    fn add<S: Storage>(
        &mut self,
        device: &Device<S>,
        index: Option<usize>,
        driver: Option<&str>,
        engines: &[String],
    ) {
        let (description, limits) = (&device.description, device.storage.limits());
        let layouts = Layout::ALL.iter().filter(|layout| layout.is_supported(limits));
        let layouts: Vec<_> = layouts.map(|layout| layout.to_string()).collect();
        let best = Layout::best(limits).to_string();
        let known = |limit: u64| (limit < u64::MAX).then_some(limit);
        let bytes = |name, bytes: Option<u64>| bytes.map(|bytes| (name, Bytes(bytes).to_string()));
        let rows = [
            driver.map(|driver| ("  driver", driver.to_owned())),
            bytes("  memory", limits.capacity),
            Some((
                "  largest page",
                format!(
                    "{} ({} bytes)",
                    Bytes(limits.max_page_size),
                    output::count(limits.max_page_size)
                ),
            )),
            bytes("  largest binding", known(limits.max_binding_size)),
            bytes("  alignment", Some(limits.alignment)),
            known(limits.max_driver_allocations)
                .map(|most| ("  most allocations", output::count(most))),
            limits.arena.map(|arena| {
                (
                    "  arena",
                    format!(
                        "up to {}, in blocks of {}",
                        Bytes(arena.max_size),
                        Bytes(arena.block_size)
                    ),
                )
            }),
            Some(("  layouts", format!("{} (best: {best})", layouts.join(", ")))),
            description
                .copy
                .as_ref()
                .map(|copy| ("  copy engine", format!("{copy} (has: {})", engines.join(", ")))),
        ];
        let number = index.map(|index| format!(" {index}")).unwrap_or_default();
        let rows = output::pairs(rows.into_iter().flatten());
        self.text += &format!("{}{number}: {}\n{rows}\n", description.backend, description.device);
        self.devices.push(json!({
            "backend": description.backend,
            "index": index,
            "name": description.device,
            "driver": driver,
            "capacity_bytes": limits.capacity,
            "max_page_bytes": limits.max_page_size,
            "max_binding_bytes": known(limits.max_binding_size),
            "alignment": limits.alignment,
            "max_driver_allocations": known(limits.max_driver_allocations),
            "arena": limits.arena.map(|arena| json!({ "block_bytes": arena.block_size, "max_bytes": arena.max_size })),
            "layouts": layouts,
            "best_layout": best,
            "copy": description.copy,
            "copy_engines": engines,
        }));
    }
}

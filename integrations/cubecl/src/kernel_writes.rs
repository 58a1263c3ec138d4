//! Learning which of its buffers a kernel writes.
//!
//! Spilling sends what was only read away without a copy, so this must be certain. A kernel's
//! signature is not: it writes atomics through `&`. The stock compiler knows, and shows it when a launch
//! is skipped, by marking just those buffers as failed. So each kernel is launched once to be skipped.

use std::collections::HashMap;
use std::sync::Arc;

use cubecl_core::ir::ElemType;
use cubecl_runtime::id::KernelId;
use cubecl_runtime::kernel::{CubeKernel, KernelDefinition, KernelMetadata, PrecompiledSource};
use cubecl_runtime::server::{CubeCount, KernelArguments, KernelResource, MetadataBindingInfo};

use crate::stock::Stock;
use crate::stock_server::{IMPOSSIBLE_SIZE, slice};
use crate::version::LaunchMode;
use crate::work::Launch;

/// For each kernel, whether it writes each of its buffers.
#[derive(Debug, Default)]
pub(crate) struct KernelWrites(HashMap<KernelId, Arc<[bool]>>);

impl KernelWrites {
    pub(crate) fn known(&self, kernel: &KernelId) -> Option<Arc<[bool]>> {
        self.0.get(kernel).cloned()
    }

    /// Finds out, by a launch whose count of cubes was refused its memory. It would spoil an open profile.
    pub(crate) fn learn(&mut self, stock: &Stock, launch: Launch) -> Launch {
        let (kernel, arguments) = (Shared(launch.kernel.into()), &launch.arguments);
        let buffers = arguments.resources.len() as u64;
        if let Ok(page) = stock.allocate_page(buffers + 1) {
            let byte = |at: u64| slice(&page, at..at + 1);
            let MetadataBindingInfo { data, dynamic_metadata_offset } = &arguments.info;
            let mut trial = KernelArguments {
                resources: arguments.resources.clone(),
                declared_io: Vec::new(),
                info: MetadataBindingInfo::new(data.clone(), *dynamic_metadata_offset),
            };
            for (at, resource) in (0..).zip(&mut trial.resources) {
                match resource {
                    KernelResource::Buffer(binding) => *binding = byte(at),
                    KernelResource::TensorMap(map) => map.binding = byte(at),
                }
            }
            let (copy, count) =
                (Box::new(kernel.clone()), CubeCount::Dynamic(stock.allocate(IMPOSSIBLE_SIZE).0));
            stock.call(|server, stream| {
                // SAFETY: it cannot run, since its count lies in memory that was never allocated.
                unsafe { server.launch(copy, count, trial, stream, LaunchMode::Execute) }
            });
            let writes: Arc<[bool]> =
                (0..buffers).map(|at| stock.check(vec![byte(at)]).is_err()).collect();
            // A runtime that marks nothing has told nothing.
            let is_telling = writes.contains(&true);
            self.0.insert(kernel.id(), writes.iter().map(|&it| it || !is_telling).collect());
        }
        Launch { kernel: Box::new(kernel), ..launch }
    }
}

/// A kernel that can be launched twice.
#[derive(Clone)]
struct Shared(Arc<dyn CubeKernel>);

impl KernelMetadata for Shared {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn id(&self) -> KernelId {
        self.0.id()
    }

    fn address_type(&self) -> ElemType {
        self.0.address_type()
    }
}

impl CubeKernel for Shared {
    fn define(&self) -> KernelDefinition {
        self.0.define()
    }

    fn source(&self) -> Option<PrecompiledSource> {
        self.0.source()
    }
}

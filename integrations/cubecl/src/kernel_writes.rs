//! Learning which of its buffers a kernel writes.
//!
//! Spilling sends what was only read away without a copy, so this must be certain. A kernel's
//! signature is not: it writes atomics through `&`. The stock compiler knows, and shows it when a launch
//! is skipped, by marking just those buffers as failed. So each kernel is launched once to be skipped.

use std::sync::Arc;

use cubecl_core::ir::ElemType;
use cubecl_environment::collections::HashMap;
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
    /// Returns the launch, and what it writes if that is known. Learning would spoil an open profile.
    pub(crate) fn of(
        &mut self,
        stock: &Stock,
        launch: Launch,
        may_learn: bool,
    ) -> (Launch, Option<Arc<[bool]>>) {
        let kernel = Identified { id: launch.kernel.id(), kernel: launch.kernel.into() };
        let writes = self.0.get(&kernel.id).cloned().or_else(|| {
            let learned = may_learn.then(|| learn(stock, kernel.clone(), &launch.arguments))??;
            self.0.insert(kernel.id(), learned.clone());
            Some(learned)
        });
        (Launch { kernel: Box::new(kernel), ..launch }, writes)
    }
}

/// Finds out, by a launch whose count of cubes was refused its memory.
fn learn(stock: &Stock, kernel: Identified, arguments: &KernelArguments) -> Option<Arc<[bool]>> {
    let buffers = arguments.resources.len() as u64;
    let page = stock.allocate_page(buffers + 1).ok()?;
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
    let count = CubeCount::Dynamic(stock.allocate(IMPOSSIBLE_SIZE).0);
    stock.call(|server, stream| {
        // SAFETY: it cannot run, since its count lies in memory that was never allocated.
        unsafe { server.launch(Box::new(kernel), count, trial, stream, LaunchMode::Execute) }
    });
    let writes: Vec<_> = (0..buffers).map(|at| stock.check(vec![byte(at)]).is_err()).collect();
    // A runtime that marks nothing has told nothing.
    let is_telling = writes.contains(&true);
    Some(writes.iter().map(|&it| it || !is_telling).collect())
}

/// A kernel that can be launched twice, and whose id the stock runtime need not make again. That id is a
/// copy of all the kernel's settings.
#[derive(Clone)]
struct Identified {
    kernel: Arc<dyn CubeKernel>,
    id: KernelId,
}

impl KernelMetadata for Identified {
    fn name(&self) -> &'static str {
        self.kernel.name()
    }

    fn id(&self) -> KernelId {
        self.id.clone()
    }

    fn address_type(&self) -> ElemType {
        self.kernel.address_type()
    }
}

impl CubeKernel for Identified {
    fn define(&self) -> KernelDefinition {
        self.kernel.define()
    }

    fn source(&self) -> Option<PrecompiledSource> {
        self.kernel.source()
    }
}

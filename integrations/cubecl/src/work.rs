//! A piece of the program's work on its way to the stock runtime, and the buffers that it names.

use cubecl_common::bytes::Bytes;
use cubecl_environment::stream::StreamId;
use cubecl_runtime::kernel::CubeKernel;
use cubecl_runtime::server::{
    BufferBinding, CopyDescriptor, CubeCount, KernelArguments, KernelResource, Server,
};
use restow::Access;

use crate::version::LaunchMode;

pub(crate) struct Launch {
    pub(crate) kernel: Box<dyn CubeKernel>,
    pub(crate) count: CubeCount,
    pub(crate) arguments: KernelArguments,
}

pub(crate) enum Work {
    Launch(Launch),
    Write(CopyDescriptor, Bytes),
}

/// One buffer of a piece of work, as the program names it.
#[derive(Clone, Debug)]
pub(crate) struct Operand {
    pub(crate) binding: BufferBinding,
    /// The most that the work may do with it.
    pub(crate) access: Access,
    /// Whether it is known to be written, and so has failed if the work cannot run.
    pub(crate) is_result: bool,
}

impl Operand {
    pub(crate) fn input(binding: BufferBinding, access: Access) -> Self {
        Self { binding, access, is_result: false }
    }
}

impl Work {
    /// `writes` says which of a kernel's buffers it writes, if that is known.
    pub(crate) fn operands(&self, writes: Option<&[bool]>) -> Vec<Operand> {
        match self {
            Self::Write(CopyDescriptor { handle, .. }, bytes) => {
                let is_whole = bytes.len() as u64 == handle.size;
                let access = if is_whole { Access::Overwrite } else { Access::Write };
                vec![Operand { binding: handle.clone(), access, is_result: true }]
            }
            Self::Launch(Launch { arguments, count, .. }) => {
                let buffers = arguments.buffers().enumerate().map(|(at, binding)| {
                    let written = writes.and_then(|all| all.get(at).copied());
                    let declared = arguments.declared_io.get(at).is_none_or(|it| it.is_writable());
                    let access = if written == Some(false) { Access::Read } else { Access::Write };
                    Operand {
                        binding: binding.clone(),
                        access,
                        is_result: written.unwrap_or(declared),
                    }
                });
                let count = match count {
                    CubeCount::Dynamic(binding) => {
                        Some(Operand::input(binding.clone(), Access::Read))
                    }
                    CubeCount::Static(..) => None,
                };
                buffers.chain(count).collect()
            }
        }
    }

    /// Puts other bindings in the place of its [operands](Self::operands), in their order.
    pub(crate) fn rebind(&mut self, places: impl IntoIterator<Item = BufferBinding>) {
        let mut places = places.into_iter();
        let mut rebind = |binding: &mut BufferBinding| {
            *binding = places.next().expect("there is a place for each operand");
        };
        match self {
            Self::Write(descriptor, _) => rebind(&mut descriptor.handle),
            Self::Launch(Launch { arguments, count, .. }) => {
                for resource in &mut arguments.resources {
                    match resource {
                        KernelResource::Buffer(binding) => rebind(binding),
                        KernelResource::TensorMap(map) => rebind(&mut map.binding),
                    }
                }
                if let CubeCount::Dynamic(binding) = count {
                    rebind(binding);
                }
            }
        }
    }

    /// Its bindings must be the stock runtime's by now.
    pub(crate) fn hand_to(self, server: &mut dyn Server, stream: StreamId) {
        match self {
            Self::Write(descriptor, bytes) => server.write(vec![(descriptor, bytes)], stream),
            Self::Launch(Launch { kernel, count, arguments }) => {
                // SAFETY: the caller of `Server::launch` vouched for it, and each of its bindings
                // still has the same size and bytes.
                unsafe { server.launch(kernel, count, arguments, stream, LaunchMode::Execute) }
            }
        }
    }
}

//! A piece of the program's work on its way to the stock runtime, and the buffers that it names.

use cubecl_common::bytes::Bytes;
use cubecl_environment::stream::StreamId;
use cubecl_runtime::kernel::CubeKernel;
use cubecl_runtime::server::{
    BufferBinding, CopyDescriptor, CubeCount, KernelArguments, KernelResource, Server,
};
use restow::Access;
use smallvec::SmallVec;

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

/// Something for each operand of a piece of work. Few kernels have more than fit without the heap.
pub(crate) type PerOperand<T> = SmallVec<[T; 8]>;

/// One buffer of a piece of work, as the program names it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand<B> {
    /// A [`BufferBinding`], or a reference to one.
    pub(crate) binding: B,
    /// The most that the work may do with it.
    pub(crate) access: Access,
    /// Whether it is known to be written, and so has failed if the work cannot run.
    pub(crate) is_result: bool,
}

pub(crate) type OperandRef<'a> = Operand<&'a BufferBinding>;

impl<B> Operand<B> {
    pub(crate) fn input(binding: B, access: Access) -> Self {
        Self { binding, access, is_result: false }
    }

    /// The same use of another binding.
    pub(crate) fn of<C>(&self, binding: C) -> Operand<C> {
        Operand { binding, access: self.access, is_result: self.is_result }
    }
}

impl Work {
    /// `writes` says which of a kernel's buffers it writes, if that is known.
    pub(crate) fn operands(&self, writes: Option<&[bool]>) -> PerOperand<OperandRef<'_>> {
        let mut operands = PerOperand::new();
        match self {
            Self::Write(CopyDescriptor { handle, .. }, bytes) => {
                let is_whole = bytes.len() as u64 == handle.size;
                let access = if is_whole { Access::Overwrite } else { Access::Write };
                operands.push(Operand { binding: handle, access, is_result: true });
            }
            Self::Launch(Launch { arguments, count, .. }) => {
                for (at, binding) in arguments.buffers().enumerate() {
                    let written = writes.and_then(|all| all.get(at).copied());
                    let declared = arguments.declared_io.get(at).is_none_or(|it| it.is_writable());
                    let access = if written == Some(false) { Access::Read } else { Access::Write };
                    operands.push(Operand {
                        binding,
                        access,
                        is_result: written.unwrap_or(declared),
                    });
                }
                if let CubeCount::Dynamic(binding) = count {
                    operands.push(Operand::input(binding, Access::Read));
                }
            }
        }
        operands
    }

    /// Exchanges the bindings of its [operands](Self::operands) with `others`, in their order.
    pub(crate) fn swap_bindings(&mut self, others: &mut [BufferBinding]) {
        let mut others = others.iter_mut();
        let mut swap = |binding: &mut BufferBinding| {
            std::mem::swap(binding, others.next().expect("there is a binding for each operand"));
        };
        match self {
            Self::Write(descriptor, _) => swap(&mut descriptor.handle),
            Self::Launch(Launch { arguments, count, .. }) => {
                for resource in &mut arguments.resources {
                    match resource {
                        KernelResource::Buffer(binding) => swap(binding),
                        KernelResource::TensorMap(map) => swap(&mut map.binding),
                    }
                }
                if let CubeCount::Dynamic(binding) = count {
                    swap(binding);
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

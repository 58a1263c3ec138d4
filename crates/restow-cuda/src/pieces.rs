//! Which kind of virtual memory the driver gives on each side.
//!
//! The device's attributes promise more than some machines keep: WSL2 refuses pieces for RDMA, and a
//! container without NUMA support refuses pieces on the host. So each kind is tried once.

use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;

use restow_storage::StorageError;

use crate::context::{Context, Entered, call};
use crate::driver::{Location, PieceKind};
use crate::side::Side;

// The attributes of cuda.h, each without its prefix `CU_DEVICE_ATTRIBUTE_`.
const VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_uint = 102;
const HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: c_uint = 103;
const GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: c_uint = 110;
const HOST_NUMA_ID: c_uint = 134;
const HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_uint = 141;

/// The virtual memory of the device or of the host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pieces {
    pub(crate) kind: PieceKind,
    /// Sizes are multiples of this.
    pub(crate) unit: u64,
}

#[derive(Debug, Default)]
pub(crate) struct PieceSupport {
    /// The kinds that the attributes promise, the most capable first.
    promised: Vec<Pieces>,
    working: OnceLock<Option<Pieces>>,
}

impl PieceSupport {
    pub(crate) fn on(
        side: Side,
        entered: &Entered<'_>,
        device: c_int,
    ) -> Result<Self, StorageError> {
        let has = |attribute| entered.attribute(attribute, device) != 0;
        let location = match side {
            Side::Device if has(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) => Location::device(device),
            // The nearest node is -1 on a host that has only one.
            Side::Host if has(HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) => {
                Location::host(entered.attribute(HOST_NUMA_ID, device).max(0))
            }
            _ => return Ok(Self::default()),
        };
        let (mut unit, mut kinds) = (0, vec![PieceKind::at(location)]);
        // SAFETY: it reads the kind and writes one integer.
        unsafe { call!(entered, cuMemGetAllocationGranularity(&mut unit, &kinds[0], 0)) }?;
        if has(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) {
            kinds.insert(0, kinds[0].exportable());
        }
        if side == Side::Device && has(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) {
            kinds.insert(0, kinds[0].with_rdma());
        }
        let promised = kinds.into_iter().map(|kind| Pieces { kind, unit: unit as u64 }).collect();
        Ok(Self { promised, working: OnceLock::new() })
    }

    /// The most capable kind that works. The first call makes one piece and releases it.
    pub(crate) fn pieces(&self, context: &Context) -> Option<Pieces> {
        let works =
            |pieces: &Pieces| !matches!(try_one(context, pieces), Err(StorageError::Driver(_)));
        *self.working.get_or_init(|| self.promised.iter().copied().find(works))
    }
}

fn try_one(context: &Context, pieces: &Pieces) -> Result<(), StorageError> {
    let mut name = 0;
    // Failing to enter says nothing about the kind of piece.
    let Ok(entered) = context.enter() else { return Ok(()) };
    // SAFETY: the first call reads the kind and writes one name, which only the second uses.
    unsafe {
        call!(entered, cuMemCreate(&mut name, pieces.unit as usize, &pieces.kind, 0))?;
        call!(entered, cuMemRelease(name))
    }
}

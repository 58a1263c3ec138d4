//! What a pager needs of CUDA.

mod back_end;
mod events;
mod fingerprint;
mod lane;
mod slab;

pub use back_end::CudaPaging;
pub use events::CudaEvent;
pub use slab::PinnedSlab;

//! The allocations that carry a failure of the stock runtime's.
//!
//! It keeps failures by the range of a page, and knows nothing of allocations. So such an allocation
//! stays in place until it is overwritten, and its range is cleared before anyone else gets it.

use std::collections::HashMap;

use cubecl_runtime::memory_management::WeakMemoryBinding;
use cubecl_runtime::server::BufferBinding;
use restow::{Binding, HandleId};

use crate::kernels;
use crate::stock::Stock;

#[derive(Debug)]
pub(crate) struct Tainted {
    pub(crate) pin: Binding,
    /// All of it, as the stock runtime knows it.
    pub(crate) place: BufferBinding,
    pub(crate) owner: WeakMemoryBinding,
}

#[derive(Debug, Default)]
pub(crate) struct Taints(HashMap<HandleId, Tainted>);

impl Taints {
    pub(crate) fn insert(&mut self, tainted: Tainted) {
        self.0.insert(tainted.pin.handle().id(), tainted);
    }

    pub(crate) fn place_of(&self, id: HandleId) -> Option<&BufferBinding> {
        self.0.get(&id).map(|it| &it.place)
    }

    /// Lets go of those that have been dropped or overwritten.
    pub(crate) fn release(&mut self, stock: &Stock) {
        self.0.retain(|_, Tainted { place, owner, .. }| {
            if owner.upgrade().is_none() {
                kernels::clear_failures(stock, place.clone());
            }
            stock.check(vec![place.clone()]).is_err()
        });
    }
}

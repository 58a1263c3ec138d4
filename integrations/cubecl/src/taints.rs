//! The allocations that carry a failure of the stock runtime's.
//!
//! It keeps failures by the range of a page, and knows nothing of allocations. So such an allocation
//! stays in place until it is overwritten, and its range is cleared before anyone else gets it. When memory
//! runs short, the manager takes over the failures whose exact bytes are known, and those can then spill.

use std::collections::HashMap;
use std::ops::Range;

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
    /// The bytes that have failed, unless work has named other bytes of it since, which blurs them.
    pub(crate) exact_bytes: Option<Range<u64>>,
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

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes that work may write these bytes of an allocation, or with `None` any of them.
    pub(crate) fn note_use(&mut self, id: HandleId, bytes: Option<Range<u64>>) {
        if let Some(tainted) = self.0.get_mut(&id) {
            tainted.exact_bytes.take_if(|exact| Some(&*exact) != bytes.as_ref());
        }
    }

    /// Takes out those whose failed bytes are known and `are_wanted`, each with those bytes.
    pub(crate) fn take_exact(
        &mut self,
        are_wanted: impl Fn(&Range<u64>) -> bool,
    ) -> Vec<(Tainted, Range<u64>)> {
        let taken = self.0.extract_if(|_, it| it.exact_bytes.as_ref().is_some_and(&are_wanted));
        taken.filter_map(|(_, mut it)| it.exact_bytes.take().map(|bytes| (it, bytes))).collect()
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

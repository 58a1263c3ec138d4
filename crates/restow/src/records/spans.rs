//! What the manager keeps of the stable layout's spans and views.

use alloc::collections::BTreeMap;

use hashbrown::HashMap;
use restow_storage::PageId;

use super::stamps::Stamps;

#[derive(Debug, Default)]
pub(crate) struct Spans {
    /// The size of each piece, by its span's number and its offset.
    pub(crate) pieces: BTreeMap<(u64, u64), u64>,
    /// The work that has gone through each view.
    pub(crate) view_stamps: HashMap<PageId, Stamps>,
    /// How often a piece was mapped at an address.
    pub(crate) mappings: u64,
}

//! Drives a pager for a replay, on any back end that can page.
//!
//! A replay has no kernels for copies to run beside. So the pager comes to rest after each event, and its
//! figures do not depend on the device's speed.

use std::collections::HashMap;
use std::ops::Range;

use restow::storage::StorageError;
use restow::storage::paging::{Paging, PieceId};
use restow::{Config, Handle};
use restow_pager::{AllocationId, Launch, Pager, Purpose, SetAside};
use restow_trace::{PagedBytes, ReplayPager};

type Result<T = ()> = std::result::Result<T, StorageError>;

/// Host memory is pinned in slabs of this fraction of its cap, within these sizes.
const CAP_FRACTION: u64 = 8;
const SMALLEST_SLAB: u64 = 64 << 10;
const LARGEST_SLAB: u64 = 64 << 20;

/// How a replay's manager is set up, and the pager beneath it if it has one.
pub(crate) struct Setup {
    pub(crate) config: Config,
    pub(crate) paging: Option<Caps>,
}

/// The memory that a pager may hold.
#[derive(Clone, Copy)]
pub(crate) struct Caps {
    pub(crate) device: u64,
    pub(crate) host: u64,
    /// Whether the allocations have contents that are worth packing.
    pub(crate) packs: bool,
}

/// What a pager needs of a back end, beside its [`Paging`]. Dropping it waits for the device, and only then
/// frees the slabs.
///
/// # Safety
/// [`pin`](Self::pin) gives memory that is pinned for the back end, and that nothing else uses until the drop.
pub(crate) unsafe trait Platform {
    type Paging: Paging;

    /// The addresses of a new slab. `size` is a power of two.
    fn pin(&mut self, size: u64) -> Result<Range<u64>>;

    /// The most device memory that has been held.
    fn peak_bytes(&self) -> u64;

    /// Tells a back end that holds no bytes which of them have changed.
    fn note_write(&self, _paging: &Self::Paging, _addresses: Range<u64>) {}

    /// Returns once no work of the verifier's is waiting or running.
    fn settle(&self) {}
}

pub(crate) struct Driver<P: Platform> {
    /// It is dropped first, so that no copy still uses the pager's frames.
    platform: P,
    pager: Pager<P::Paging>,
    set_aside: SetAside<Handle>,
    host_cap: u64,
    pinned_bytes: u64,
    steps: u64,
    peak_packed: u64,
    peak_used_on_host: u64,
    /// By address.
    ids: HashMap<u64, AllocationId>,
    launch: Option<Launch>,
    /// A binding is a launch that goes on for as long as the binding does.
    bindings: HashMap<u64, Vec<Launch>>,
}

impl<P: Platform> Driver<P> {
    pub(crate) fn new(platform: P, paging: P::Paging, caps: Caps) -> Self {
        let pager = Pager::new(paging);
        if caps.packs {
            pager.allow_packing(false);
        }
        pager.start(caps.device);
        let (pinned_bytes, peak_packed, peak_used_on_host, ids, launch, bindings) =
            Default::default();
        Self {
            platform,
            pager,
            set_aside: SetAside::default(),
            host_cap: caps.host,
            pinned_bytes,
            steps: 0,
            peak_packed,
            peak_used_on_host,
            ids,
            launch,
            bindings,
        }
    }

    /// Pins the host memory that the pager is waiting for, and lets it take its next steps.
    fn advance(&mut self) -> Result {
        self.platform.settle();
        let usual = (self.host_cap / CAP_FRACTION).clamp(SMALLEST_SLAB, LARGEST_SLAB);
        while self.pager.host_bytes_wanted(0) > 0 {
            let room = usual.min(self.host_cap.saturating_sub(self.pinned_bytes));
            let slab = (room >= SMALLEST_SLAB).then(|| self.platform.pin(1 << room.ilog2()));
            let slab = match slab {
                None | Some(Err(StorageError::OutOfMemory)) => {
                    self.pager.set_host_capped(true);
                    break;
                }
                Some(slab) => slab?,
            };
            self.pinned_bytes += slab.end - slab.start;
            // SAFETY: the platform vouches for the slab, and the pager is not called after it is dropped.
            unsafe { self.pager.add_host_slab(&slab) };
        }
        self.steps += 1;
        let advanced = self.pager.advance();
        self.peak_packed = self.peak_packed.max(self.pager.figures().packed);
        advanced
    }

    fn wait_for(&mut self, launch: &mut Launch) -> Result {
        while !self.pager.is_ready(launch)? {
            self.advance()?;
        }
        let figures = self.pager.figures();
        let used_on_host = (figures.live - figures.vacant).saturating_sub(figures.on_device);
        self.peak_used_on_host = self.peak_used_on_host.max(used_on_host);
        let is_over_cap = self.pinned_bytes + used_on_host > self.host_cap;
        if is_over_cap { Err(StorageError::OutOfMemory) } else { Ok(()) }
    }
}

impl<P: Platform> ReplayPager for Driver<P> {
    fn place(
        &mut self,
        allocate: &mut dyn FnMut() -> restow::Result<(Range<u64>, Handle)>,
    ) -> restow::Result<(Range<u64>, Handle)> {
        drop(self.set_aside.take_returned(&self.pager));
        self.set_aside.place(&self.pager, allocate)
    }

    fn add(&mut self, addresses: Range<u64>) -> Vec<PieceId> {
        self.ids.insert(addresses.start, self.pager.add(addresses.clone(), None));
        self.pager.back_end().pieces_behind(addresses)
    }

    fn remove(&mut self, address: u64) {
        self.ids.remove(&address).into_iter().for_each(|id| self.pager.remove(id));
    }

    fn bring(&mut self, addresses: &[u64], is_work: bool) -> Result {
        let operands = addresses.iter().map(|address| self.ids[address]).collect();
        let purpose = if is_work { Purpose::Work } else { Purpose::Mapping };
        let mut launch = self.pager.begin(operands, purpose);
        let outcome = self.wait_for(&mut launch);
        self.launch = Some(launch);
        outcome
    }

    fn finish(&mut self, written: &[Range<u64>]) -> Result {
        written.iter().for_each(|it| self.platform.note_write(self.pager.back_end(), it.clone()));
        self.launch.take().into_iter().for_each(|launch| self.pager.finish(launch, || None));
        while self.pager.is_busy() {
            match self.advance() {
                // A full host matters only once an operation needs the room.
                Err(StorageError::OutOfMemory) => break,
                advanced => advanced?,
            }
        }
        Ok(())
    }

    fn bind(&mut self, address: u64) {
        let launch = self.pager.begin(vec![self.ids[&address]], Purpose::Mapping);
        self.bindings.entry(address).or_default().push(launch);
    }

    fn unbind(&mut self, address: u64) {
        let launch = self.bindings.get_mut(&address).and_then(Vec::pop);
        launch.into_iter().for_each(|launch| self.pager.finish(launch, || None));
    }

    fn trim(&mut self) -> Result {
        drop(self.set_aside.take_all());
        self.platform.settle();
        self.steps += 1;
        self.pager.trim()
    }

    fn is_backed(&self, piece: PieceId) -> bool {
        self.pager.back_end().is_backed(piece)
    }

    fn steps(&self) -> u64 {
        self.steps
    }

    fn bytes(&self) -> PagedBytes {
        let figures = self.pager.figures();
        PagedBytes {
            reserved: figures.on_device,
            peak_reserved: self.platform.peak_bytes(),
            peak_host: self.pinned_bytes + self.peak_used_on_host,
            peak_used_on_host: self.peak_used_on_host,
            spilled: figures.saved,
            fetched: figures.fetched,
            crossed: figures.crossed,
            peak_packed: self.peak_packed,
        }
    }
}

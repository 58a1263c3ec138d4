//! The settings of a manager.

use core::time::Duration;

use restow_pools::Layout;
use restow_storage::Limits;

/// How a [`Manager`](crate::Manager) behaves. The defaults suit most workloads.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Config {
    pub(crate) layout: Layout,
    /// Whether the best layout takes the place of `layout`. `None` leaves that to the back end.
    wants_best: Option<bool>,
    pub(crate) budget: Option<u64>,
    pub(crate) slack: Option<f64>,
    pub(crate) staging_cap: u64,
    pub(crate) timeout: Duration,
    pub(crate) lazy: bool,
    pub(crate) poison: bool,
    park: bool,
    pub(crate) packing: bool,
    pub(crate) spill: Option<u64>,
    default_spill: Option<u64>,
}

impl Config {
    /// No budget but the driver's, and the layout that the back end [prefers](Limits::prefers_arena): the
    /// arena on CUDA, and else compact.
    pub fn new() -> Self {
        Self {
            layout: Layout::default(),
            wants_best: None,
            budget: None,
            slack: None,
            staging_cap: 256 << 20,
            timeout: Duration::from_secs(60),
            lazy: false,
            poison: false,
            park: true,
            packing: true,
            spill: None,
            default_spill: None,
        }
    }

    /// How device memory is laid out.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, wants_best: Some(false), ..self }
    }

    /// The layout that [`Layout::best`] picks, for whichever device the manager gets.
    pub fn best_layout(self) -> Self {
        Self { wants_best: Some(true), ..self }
    }

    /// A cap on the reserved bytes: all pages and scratch, staging apart. They never grow past it.
    ///
    /// Without one, the driver's estimate of its free memory is the cap. With one, that estimate is
    /// passed as a last resort, so `u64::MAX` leaves the refusing to the driver. The stable layout
    /// asks for the estimate only when it needs several pieces at once.
    pub fn budget(self, bytes: u64) -> Self {
        Self { budget: Some(bytes), ..self }
    }

    /// Whether [`reserve_moving`](crate::Manager::reserve_moving) may *park* allocations in host memory
    /// while it trades their pages for one that fits, where it would otherwise fail. By default it may, and
    /// the compact layout then places whatever fits: the aligned live bytes, the request and 8 MiB.
    ///
    /// Parking is slow, and holds the manager's lock. The allocations are back when the call returns,
    /// unless the back end fails meanwhile: see [`Error::Parked`](crate::Error::Parked).
    pub fn park(self, park: bool) -> Self {
        Self { park, ..self }
    }

    /// Lets the live bytes exceed the budget: cold allocations wait in up to `host_bytes` of host memory.
    /// restow keeps some of that as room to swap, so that whatever was reserved can be made resident.
    /// It implies [parking](Self::park), and needs the compact or the arena layout.
    ///
    /// Any allocation may then be parked unless something keeps it on the device, so call
    /// [`prepare`](crate::Manager::prepare) or [`make_resident`](crate::Manager::make_resident) before
    /// each operation. A workload that fits never touches the host, unless it is put to
    /// [`sleep`](crate::Manager::sleep) until a [`wake`](crate::Manager::wake).
    pub fn spill(self, host_bytes: u64) -> Self {
        Self { spill: Some(host_bytes), ..self }
    }

    /// For a runtime that passes on its users' settings: [spills](Self::spill) into `host_bytes`, unless they
    /// have given a cap of their own, forbidden [parking](Self::park), or chosen a layout that cannot spill.
    pub fn spill_by_default(self, host_bytes: u64) -> Self {
        Self { default_spill: Some(host_bytes), ..self }
    }

    /// Whether allocations are *packed* without loss before they leave the device, for [spilling](Self::spill)
    /// and [`sleep`](crate::Manager::sleep). By default they are, wherever the back end has the kernels and
    /// the host's cap could hold all that is live. Spilling then keeps as many as it can packed on the device.
    ///
    /// Unpacking takes the device about 0.7 ms a GiB, which work that hides every fetch does not get back.
    pub fn packing(self, packing: bool) -> Self {
        Self { packing, ..self }
    }

    /// How much the compact, arena and stable layouts aim to hold over the peak of live bytes, as a
    /// fraction of it: 0.04, 0.0175 and 0.01 by default, and never less than two of the device's smallest pages.
    pub fn slack(self, fraction: f64) -> Self {
        Self { slack: Some(fraction), ..self }
    }

    /// A cap on all upload and read-back memory, the manager's own included: 256 MiB by default.
    pub fn staging_cap(self, bytes: u64) -> Self {
        Self { staging_cap: bytes, ..self }
    }

    /// How long any one wait for the device may take: a minute by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Puts no memory behind a page until something in it is resolved, written or mapped, so that a
    /// dry run can measure a workload. Budgets, reports and events count such a page as held.
    pub fn lazy(self, lazy: bool) -> Self {
        Self { lazy, ..self }
    }

    /// A debugging aid: fills freed and vacated device memory with [`POISON`](crate::POISON), so that
    /// a stale address shows at once. Each call that is handed a copy queue does the filling, and
    /// blocks until it is done.
    pub fn poison(self, poison: bool) -> Self {
        Self { poison, ..self }
    }

    /// The same settings, with the layout that they choose on a device with these limits.
    pub(crate) fn on_device(self, limits: &Limits) -> Self {
        let wants_best = self.wants_best.unwrap_or(limits.prefers_arena);
        let config = if wants_best { self.layout(Layout::best(limits)) } else { self };
        let spill = config.spill.or(config.default_spill.filter(|_| config.may_trade()));
        Self { spill, ..config }
    }

    /// Whether a request may trade pages through the host.
    pub(crate) fn may_trade(&self) -> bool {
        (self.park || self.spill.is_some())
            && matches!(self.layout, Layout::Compact | Layout::Arena)
    }

    /// Whether persistent allocations lie among the transient ones. Two arenas would each strand the end
    /// of their last piece, and break the promise. With spilling, nothing stays put anyway.
    #[inline]
    pub(crate) fn shares_one_pool(&self) -> bool {
        matches!(self.layout, Layout::Arena | Layout::Stable) || self.spill.is_some()
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_for_spilling_gives_way_to_the_users_settings() {
        let cap = |config: Config| config.spill_by_default(9).on_device(&Limits::new(1, 1)).spill;
        assert_eq!(cap(Config::new()), Some(9));
        assert_eq!(cap(Config::new().spill(4)), Some(4));
        assert_eq!(cap(Config::new().park(false)), None);
        assert_eq!(cap(Config::new().layout(Layout::Adaptive)), None);
    }
}

//! Every constant of the compact policy, with what goes wrong without it.
//!
//! Each was chosen by taking it away, and by varying it, over the recorded traces with their sizes
//! perturbed and over the families of `cargo xtask bench`.

// How much the pool aims to hold.

/// The slack over the peak of live bytes, for whole pages. With less, like-sized blocks cannot fill
/// the ends of pages, and the pool calls the driver for nearly every request.
pub(super) const PAGE_SLACK: f64 = 0.04;
/// The same for arenas, which lose nothing at the ends of pages.
pub(super) const ARENA_SLACK: f64 = 0.0175;
/// The slack is never less than this many of the smallest pages: one for each class.
pub(super) const LEAST_SLACK_PAGES: u64 = 2;
/// Whole pages leave this share of the slack free. Swapping a page for a tighter one needs room for
/// both, so a pool that used it all could never get its waste back.
pub(super) const WORKING_SHARE: f64 = 0.4;
/// A request that has to pass the slack takes this share of it as well. Otherwise the next request
/// would miss too, and each would get a page of its own.
pub(super) const OVERSHOOT_SHARE: f64 = 0.1;

// How large a page is.

/// A page aims at this share of the peak. Few and large pages fit more kinds of request.
pub(super) const PAGE_SHARE: f64 = 0.125;
/// Every page wastes a tail. So the more pages there are, the larger a new one must be: by this share
/// of the slack for each, up to the share after it. Otherwise the waste uses up the slack, and from
/// then on every page is sized for one request.
pub(super) const LEAST_SHARE_PER_PAGE: f64 = 0.005;
pub(super) const LEAST_PAGE_SHARE: f64 = 0.6;
/// While little is freed, a request gets a page of just its size rather than move other blocks. It must
/// be as large as one of the smallest pages for every so many pages that the pool has, up to so many of
/// them. Otherwise thousands of small requests would each call the driver.
pub(super) const PAGES_PER_TIGHT_STEP: u64 = 64;
pub(super) const TIGHT_STEPS: u64 = 16;
/// However small the host wants shared pages, they may be this share of the peak. Otherwise a pool would
/// call the driver for nearly every request.
pub(super) const LEAST_SHARED_PAGE: f64 = 1.0 / 64.0;
/// A page for small blocks is this share of those before it, so that their count stays low.
pub(super) const SMALL_PAGE_SHARE: f64 = 0.25;
/// Under a small limit, the smallest page by choice is this fraction of it, not the device's.
pub(super) const PAGES_IN_A_LIMIT: u64 = 64;
/// Page sizes are multiples of the driver's large page, or of this fraction of the peak while that is
/// less. Coarser rounding wastes more than the slack in a small pool.
pub(super) const GRANULES_IN_A_PEAK: u64 = 2048;

// Blocks that keep growing, such as a KV cache.

/// A request counts as growing if pages were cut for a size up to this share below it...
pub(super) const GROWTH_STEP: f64 = 0.08;
/// ...and none for a size up to this share above. Otherwise random sizes would count too.
pub(super) const GROWTH_RECORD: f64 = 0.25;
/// A slot is larger than its first block by this many slacks. Less calls the driver more often.
pub(super) const HEADROOM_SLACKS: f64 = 1.9;
/// And by at most this share, however wide the slack.
pub(super) const MOST_HEADROOM: f64 = 0.25;
/// The headroom in slots is added to this share of the slack. With all of the slack, a few growing
/// blocks would push an ordinary workload past it.
pub(super) const SLACK_BESIDE_HEADROOM: f64 = 0.8;
/// How many holes and pages one miss looks at for outgrown pages to mark, and to empty.
pub(super) const OUTGROWN_HOLES: usize = 4;
pub(super) const OUTGROWN_PAGES: usize = 2;

// What moves and pages may cost.

/// Each byte allocated earns this many bytes of moves. Without a bound, like-sized blocks that churn
/// would move more than they allocate.
pub(super) const MOVED_PER_ALLOCATED: f64 = 0.55;
/// Each allocation earns the planners this many visits to blocks, which bounds the host's time.
pub(super) const VISITS_PER_ALLOCATION: u64 = 64;
/// Unspent visits are kept up to this: some tens of milliseconds of planning.
pub(super) const SAVED_VISITS: u64 = 1 << 21;
/// The visits at which even a request that would otherwise fail stops, beyond a few for each block.
pub(super) const LAST_RESORT_VISITS: u64 = 1 << 24;
/// A window moves at most this many times the request. Past that, repacking finds cheaper plans.
pub(super) const WINDOW_COST: u64 = 4;
/// The thorough planner may walk every block. By choice it runs only in a pool of up to this many blocks
/// and holes, which takes a few milliseconds, or for a request of this share of the live bytes.
pub(super) const WALKED_BLOCKS: usize = 1 << 15;
pub(super) const WALKING_SHARE: f64 = 1.0 / 32.0;
/// Elsewhere a window reaches this many blocks each way, and this many more for each block of the mean
/// size that the request would hold. If that is too few the pool grows, and its holes soon lie closer.
pub(super) const WIDE_REACH: usize = 1 << 12;
pub(super) const WIDE_REACH_PER_BLOCK: usize = 8;
/// Before the pool passes its slack by a page, it takes any plan that releases this share of that
/// page. Otherwise missing the slack by a byte would cost the whole page.
pub(super) const PARTIAL_GAIN: f64 = 0.1;
/// Each byte allocated pays for this many from the driver. When what is unpaid passes `DRIVER_PEAKS`
/// times the peak, the slack widens in proportion, up to `WIDEST` times. Otherwise one buffer that
/// keeps growing takes 25 times its size from the driver.
pub(super) const DRIVER_PER_ALLOCATED: f64 = 1.0 / 16.0;
pub(super) const DRIVER_PEAKS: f64 = 2.0;
pub(super) const WIDEST: f64 = 4.0;
/// It widens only once for each such share of the peak that the request is. Many small blocks that grow
/// would otherwise all get the headroom that is meant for one, and hold 1.3 times their peak.
pub(super) const FINE_SHARE: f64 = 0.02;

// Giving back what has long been unused.

/// A peak is forgotten after two stretches of this many allocations without it. A step of a training
/// run makes a few thousand, and its longest inputs come back every ten steps or so.
pub(super) const STRETCH: u64 = 20_000;
/// Memory goes back only if the pool holds this share more than those stretches needed.
pub(super) const AGEING_MARGIN: f64 = 0.25;
/// It goes back in passes of this many bytes and moves, one in so many allocations, so that no
/// request waits long.
pub(super) const AGEING_PASS_BYTES: u64 = 32 << 20;
pub(super) const AGEING_PASS_MOVES: u64 = 64;
pub(super) const AGEING_INTERVAL: u64 = 8;

/// A share of a number of bytes. It saturates.
pub(super) fn share(bytes: u64, share: f64) -> u64 {
    (bytes as f64 * share) as u64
}

//! How much of the device is kept free, and how many bytes are copied ahead of need.

/// While anything is on the host, this fraction of the limit is kept free, besides the reserve. With
/// none, each placement slides much of the pool. Four times as much adds up to 14% of traffic.
const MARGIN_FRACTION: u64 = 200;
/// At most this fraction of the bytes on the host, or of those on the device, is fetched ahead. An
/// early fetch displaces an allocation that would have stayed, so traffic grows by about as much.
const WINDOW_FRACTION: u64 = 12;
/// A share of room to spare is this fraction of the window. It adds 2 to 9% of traffic, and spares most moves.
/// A move makes the program's work wait for any fetch in its way, and the next fetch wait for that work.
const SPARE_FRACTION: u64 = 2;

/// The device's figures at the moment of a decision, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Room {
    /// The most that the device may hold.
    pub limit: u64,
    /// The part of the limit that the allocator needs for itself, such as scratch memory to move or pack in.
    pub reserve: u64,
    /// The sizes of the allocations on the device, and of the packed copies there.
    pub used: u64,
    /// The part of `used` that is packed copies.
    pub packed: u64,
    /// The bytes that the allocations that are only on the host take there.
    pub on_host: u64,
    /// All that the allocator has ever moved within the device. Free bytes spare it moves, so more are
    /// kept free while it moves a lot.
    pub moved: u64,
    /// Whether copies can run beside the program's work. If not, nothing is saved or fetched ahead.
    pub overlaps_copies: bool,
}

impl Room {
    /// Whether `bytes` more fit with every allocation plain on the device. No margin is kept then, so a
    /// program that fits has no traffic, and its caller needs no [`Residency`](crate::Residency).
    pub fn fits_everything(self, bytes: u64) -> bool {
        self.on_host == 0 && self.packed == 0 && self.used.saturating_add(bytes) <= self.limit
    }

    /// How many bytes may be fetched ahead.
    pub(crate) fn window(self) -> u64 {
        if self.overlaps_copies { self.on_host.min(self.used) / WINDOW_FRACTION } else { 0 }
    }

    pub(crate) fn share_to_spare(self) -> u64 {
        self.window() / SPARE_FRACTION
    }

    /// How many of the `wanted` bytes may be unpacked ahead.
    pub(crate) fn window_to_unpack(self, wanted: u64) -> u64 {
        wanted.min(self.limit / WINDOW_FRACTION)
    }

    /// The most that allocations may take while any is on the host.
    pub(crate) fn capacity(self) -> u64 {
        (self.limit - self.limit / MARGIN_FRACTION).saturating_sub(self.reserve)
    }

    /// How many bytes must leave for `bytes` more to fit with the margin, and with `shares` of room to spare.
    pub(crate) fn excess(self, bytes: u64, shares: u64) -> u64 {
        if self.fits_everything(bytes) {
            return 0;
        }
        let usable = self.capacity().saturating_sub(shares * self.share_to_spare());
        self.used.saturating_add(bytes).saturating_sub(usable)
    }
}

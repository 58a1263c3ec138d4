//! The lists of ranges that `restow_list` and `restow_list_changes` give.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use crate::device::Device;

/// `enum restow_range_kind`.
#[derive(Clone, Copy)]
#[repr(C)]
enum Kind {
    Segment,
    Allocation,
    Gained,
    Lost,
}

/// `struct restow_range`.
#[repr(C)]
pub(crate) struct ListedRange {
    kind: Kind,
    address: u64,
    size: u64,
    requested: u64,
    stream: *mut c_void,
}

fn listed(kind: Kind, addresses: &Range<u64>) -> ListedRange {
    let (address, size) = (addresses.start, addresses.end - addresses.start);
    ListedRange { kind, address, size, requested: 0, stream: ptr::null_mut() }
}

/// Each segment followed by its allocations, by rising address.
pub(crate) fn everything(device: &Device) -> Vec<ListedRange> {
    let mut all: Vec<_> =
        device.segments().all.iter().map(|it| listed(Kind::Segment, it)).collect();
    all.extend(device.placed().filter(|it| !it.is_lent).map(|it| ListedRange {
        requested: it.requested,
        stream: it.stream,
        ..listed(Kind::Allocation, &it.addresses)
    }));
    // The sort is stable, so a segment stays before an allocation at its start.
    all.sort_by_key(|range| range.address);
    all
}

/// What the segments have lost since the last call, and then what they have gained.
pub(crate) fn changes(device: &mut Device) -> Vec<ListedRange> {
    if device.listed.are_current(&device.span_maps()) {
        return Vec::new();
    }
    let [lost, gained] = device.listed.replace(device.segments());
    let lost = lost.iter().map(|range| listed(Kind::Lost, range));
    lost.chain(gained.iter().map(|range| listed(Kind::Gained, range))).collect()
}

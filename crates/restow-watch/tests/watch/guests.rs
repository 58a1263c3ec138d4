//! Finding a runtime's stream, and lending it memory.

use restow_watch::{lend, stream_used_by};

use crate::harness::{A, make, start, succeed};

#[test]
fn the_stream_of_the_last_event_is_found() {
    let (_alone, stream) = start();
    let event = make("cuEventCreate", &[2]);
    let found = stream_used_by(|| succeed("cuEventRecord", &[event, stream]));
    assert_eq!(found, Some(stream as _));
    succeed("cuEventRecord", &[event, stream]);
    assert_eq!(stream_used_by(|| {}), None);
}

#[test]
fn only_the_first_allocation_of_the_offered_size_gets_the_address() {
    let _alone = start();
    let allocate = |size| make("cuMemAlloc_v2", &[size]);
    let mut addresses = [0; 3];
    // SAFETY: the allocations are neither used nor freed.
    assert!(unsafe { lend(A, 4096, || addresses = [512, 4096, 4096].map(allocate)) });
    assert_eq!(addresses.map(|it| it == A), [false, true, false]);

    // SAFETY: nothing is allocated.
    assert!(!unsafe { lend(A, 4096, || {}) });
    assert_ne!(allocate(4096), A);
}

//! The manager's own host memory comes back after a cleanup.
//!
//! The only test in its binary, since it counts the bytes of the global allocator.

use restow::storage::sim::SimStorage;
use restow::{Config, Layout, Manager};

#[global_allocator]
static ALLOCATOR: cap::Cap<std::alloc::System> = cap::Cap::new(std::alloc::System, usize::MAX);

#[test]
fn a_cleanup_frees_the_tables_of_allocations_that_are_gone() {
    for (layout, kept_one_in) in
        [(Layout::Compact, 1000), (Layout::Arena, 1000), (Layout::Compact, usize::MAX)]
    {
        let (before, storage) = (ALLOCATOR.allocated(), SimStorage::new());
        let mut queue = storage.queue();
        let manager = Manager::new(storage, Config::new().layout(layout)).unwrap();
        let all: Vec<_> =
            (0..300_000).map(|index| manager.reserve(256 + index % 1000).unwrap()).collect();
        let mut kept = Vec::new();
        kept.extend(all.into_iter().skip(kept_one_in - 1).step_by(kept_one_in));
        let sizes = || kept.iter().map(|handle| manager.size(handle).unwrap()).collect::<Vec<_>>();
        let sizes_before = sizes();
        manager.cleanup(&mut queue).unwrap();
        let held = ALLOCATOR.allocated() - before;
        assert!(held < 1 << 20, "{layout}: {held} bytes are held");

        // The survivors keep their rows, also once the table has grown past them again.
        assert_eq!(sizes(), sizes_before);
        manager.check_invariants();
        let _more: Vec<_> = (0..150_000).map(|_| manager.reserve(512).unwrap()).collect();
        assert_eq!(sizes(), sizes_before);
        kept.clear();
        manager.check_invariants();
        assert_eq!(manager.report().live_bytes, 150_000 * 512);
    }
}

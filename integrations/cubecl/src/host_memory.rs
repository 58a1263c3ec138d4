//! How much of the host's memory restow takes for spilling, unless it is told.

use sysinfo::System;

/// Half of what the machine, and the container that the process is in, have free now.
pub(crate) fn for_spilling() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let in_container = system.cgroup_limits().map(|it| it.total_memory.saturating_sub(it.rss));
    system.available_memory().min(in_container.unwrap_or(u64::MAX)) / 2
}

//! Compares the allocators over a driver that only counts.

fn main() {
    restow_peers::compare_simulated();
}

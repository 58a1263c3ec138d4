//! Scenarios that are written once, and run on every back end that holds bytes.

mod adaptive;
mod backends;
mod failures;
mod memory;
mod moves;
mod rig;
mod streams;
mod vulkan;

/// Makes a test of each scenario in the named groups, for one back end.
macro_rules! suite {
    ($module:ident: $backend:ty, $attribute:tt, $($group:ident),+) => {
        mod $module {
            $(suite!(@$group $backend, $attribute);)+
        }
    };
    (@adaptive $backend:ty, $attribute:tt) => {
        suite!(@each $backend, $attribute, adaptive:
            a_cleanup_empties_an_outdated_page);
    };
    (@mapped $backend:ty, $attribute:tt) => {
        suite!(@each $backend, $attribute, adaptive:
            a_read_back_in_place_keeps_its_page_outdated_until_it_is_dropped);
    };
    (@memory $backend:ty, $attribute:tt) => {
        suite!(@each $backend, $attribute, memory:
            no_path_passes_the_budget
            staging_keeps_to_its_own_cap_whatever_the_size_of_a_transfer
            any_bytes_of_an_allocation_can_be_written_and_read
            memory_for_the_host_maps_and_lies_in_a_pool_of_its_own
            a_slide_over_its_own_source_keeps_every_byte
            a_generation_shows_that_a_cached_address_is_stale
            a_failure_mark_follows_a_move_until_an_overwrite_clears_it
            poison_shows_through_a_stale_address);
        suite!(@each $backend, $attribute, failures:
            a_refused_request_says_why_and_harms_nothing
            sizes_past_the_limit_never_fit_and_those_near_it_never_wrap
            a_copy_that_fails_moves_nothing_and_a_retry_works
            a_wait_that_times_out_frees_nothing_early_and_leaks_nothing_for_good
            a_bound_allocation_is_never_movable_whatever_other_threads_do
            no_owner_of_a_shared_handle_may_mutate_it_with_memory_or_without);
    };
    (@streams $backend:ty, $attribute:tt) => {
        suite!(@each $backend, $attribute, streams:
            a_write_that_is_recorded_before_a_cleanup_and_submitted_after_is_not_lost
            handles_come_and_go_while_their_moves_are_in_flight
            fifty_streams_take_turns_under_one_budget
            a_capture_reads_its_own_data_and_overwrites_nobodys);
        suite!(@each $backend, $attribute, moves:
            anything_may_happen_between_two_steps_of_a_recorded_move
            anything_may_happen_between_two_steps_of_a_submitted_move);
    };
    (@each $backend:ty, $attribute:tt, $file:ident: $($name:ident)+) => {
        $(
            #[test]
            #$attribute
            fn $name() {
                crate::$file::$name::<$backend>(&<$backend as crate::rig::Backend>::device());
            }
        )+
    };
}

suite!(on_host: crate::backends::Host, [cfg(test)], adaptive, mapped, memory);
suite!(on_reordering: crate::backends::Reordering, [cfg(test)], adaptive, mapped, memory, streams);
suite!(on_vulkan_transfer: crate::vulkan::Vulkan<false, false>, [ignore = "needs a Vulkan device"],
    adaptive, memory, streams);
suite!(on_vulkan_shader: crate::vulkan::Vulkan<true, false>, [ignore = "needs a Vulkan device"],
    adaptive, memory, streams);
suite!(on_sparse_transfer: crate::vulkan::Vulkan<false, true>, [ignore = "needs a Vulkan device"],
    memory, streams);
suite!(on_sparse_shader: crate::vulkan::Vulkan<true, true>, [ignore = "needs a Vulkan device"],
    memory, streams);
#[cfg(feature = "wgpu")]
suite!(on_wgpu: crate::backends::Wgpu, [ignore = "needs a Vulkan device"], adaptive, memory);

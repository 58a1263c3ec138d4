//! The two kernels that restow launches for itself.

use cubecl_core::prelude::*;
use cubecl_core::{self as cubecl, calculate_cube_count_elemwise};
use cubecl_runtime::server::BufferBinding;

use crate::order::Kind;
use crate::stock::Stock;
use crate::stock_server::slice;
use crate::version::really_running;

/// Each unit copies this many bytes.
pub(crate) const UNIT_BYTES: u64 = 16;
/// The most that one launch copies, so that positions fit 32 bits with room to spare.
const LAUNCH_BYTES: u64 = 1 << 30;

#[cube(launch)]
fn restow_copy(source: &[Vector<u32, Const<4>>], target: &mut [Vector<u32, Const<4>>]) {
    if ABSOLUTE_POS < target.len() {
        target[ABSOLUTE_POS] = source[ABSOLUTE_POS];
    }
}

#[cube(launch)]
fn restow_overwrite(target: &mut [u32]) {
    target[0] = 0u32;
}

fn words(place: BufferBinding) -> BufferArg {
    let len = (place.size_in_used() / 4) as usize;
    // SAFETY: the binding has that many words.
    unsafe { BufferArg::from_raw_parts_binding(place, len) }
}

fn launch_copy(stock: &Stock, source: BufferBinding, target: BufferBinding) {
    let units = target.size_in_used().div_ceil(UNIT_BYTES) as usize;
    let dim = CubeDim::new(&stock.client, units);
    let count = calculate_cube_count_elemwise(&stock.client, units, dim);
    let _guard = really_running(&stock.client);
    restow_copy::launch(&stock.client, count, dim, words(source), words(target));
}

/// Copies between two aligned places of one size.
pub(crate) fn copy(stock: &Stock, source: &BufferBinding, target: &BufferBinding) {
    let size = target.size_in_used();
    for start in (0..size).step_by(LAUNCH_BYTES as usize) {
        let part = start..size.min(start + LAUNCH_BYTES);
        launch_copy(stock, slice(source, part.clone()), slice(target, part));
    }
}

/// Gives `target` the failure that `failed` carries. The stock runtime skips a launch that would read
/// such bytes, and passes their failure on to what it would have written.
pub(crate) fn pass_on_failure(stock: &Stock, failed: BufferBinding, target: BufferBinding) {
    launch_copy(stock, failed, target);
}

/// Makes the stock runtime forget the failures of a place, by work that only writes it.
pub(crate) fn clear_failures(stock: &Stock, place: BufferBinding) {
    let (count, dim) = (CubeCount::new_single(), CubeDim::new_single());
    let _guard = really_running(&stock.client);
    restow_overwrite::launch(&stock.client, count, dim, words(place));
    stock.order.count(Kind::Untracked);
}

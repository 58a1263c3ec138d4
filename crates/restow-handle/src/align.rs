//! The alignment of a tensor's rows.

/// The width of the widest load that GPUs have.
const VECTOR_BYTES: u64 = 16;

/// The alignment in bytes for rows of `shape` elements of `elem_size` bytes each.
///
/// A row of one element needs only `elem_size`. Any other gets its bytes rounded up to a power of
/// two, at least 16 and at most `buffer_align`, which wins if it is below 16. Overflow saturates.
pub fn optimal_align(shape: u64, elem_size: u64, buffer_align: u64) -> u64 {
    if shape == 1 {
        return elem_size;
    }
    let row = shape.saturating_mul(elem_size).checked_next_power_of_two().unwrap_or(u64::MAX);
    row.max(VECTOR_BYTES).min(buffer_align)
}

#[cfg(test)]
mod tests {
    use super::optimal_align;

    #[test]
    fn rows_round_up_to_a_power_of_two_within_the_bounds() {
        for (shape, elem_size, buffer_align, expected) in [
            (1, 2, 256, 2),
            (1, 512, 256, 512),
            (0, 4, 256, 16),
            (2, 1, 256, 16),
            (9, 4, 256, 64),
            (16, 4, 256, 64),
            (1000, 4, 256, 256),
            (3, 1, 8, 8),
            (u64::MAX, 8, 256, 256),
            (u64::MAX, 8, u64::MAX, u64::MAX),
        ] {
            assert_eq!(
                optimal_align(shape, elem_size, buffer_align),
                expected,
                "{shape} x {elem_size}"
            );
        }
    }
}

//! Byte counts for people to read.

use core::fmt;

/// Displays a byte count in binary units, such as `1.50 GiB`. Honours width and alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.max(1).ilog2() / 10;
        let decimals = if power == 0 { 0 } else { 2 };
        let value = self.0 as f64 / (1u64 << (10 * power)) as f64;
        f.pad(&alloc::format!("{value:.decimals$} {}", UNITS[power as usize]))
    }
}

#[cfg(test)]
mod tests {
    use super::Bytes;
    use alloc::format;

    #[test]
    fn each_count_gets_the_largest_unit_that_it_fills() {
        assert_eq!(format!("{}", Bytes(0)), "0 B");
        assert_eq!(format!("{}", Bytes(1023)), "1023 B");
        assert_eq!(format!("{:>10}", Bytes(3 << 29)), "  1.50 GiB");
        assert_eq!(format!("{}", Bytes(u64::MAX)), "16.00 EiB");
    }
}

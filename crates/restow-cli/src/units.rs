//! The values of flags: sizes, budgets and shares. Decimals are exact, so that a budget is the same
//! count of bytes everywhere.

/// A decimal number, as a whole one over a power of ten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Decimal {
    digits: u64,
    over: u64,
}

impl Decimal {
    /// Splits text into its number and its unit, in lower case.
    fn with_unit(text: &str) -> Option<(Self, String)> {
        let text = text.trim().replace('_', "");
        let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        let (whole, fraction) = text[..end].split_once('.').unwrap_or((&text[..end], ""));
        let digits = format!("{whole}{fraction}").parse().ok()?;
        let over = 10u64.checked_pow(fraction.len().try_into().ok()?)?;
        Some((Self { digits, over }, text[end..].trim().to_lowercase()))
    }

    /// Rounds down, since a cap is not to be passed.
    fn times(self, factor: u64) -> Option<u64> {
        (u128::from(self.digits) * u128::from(factor) / u128::from(self.over)).try_into().ok()
    }
}

/// `1048576`, `8GiB` or `1.5 GB`. A lone letter, as in `8G`, is binary.
pub(crate) fn size(text: &str) -> Result<u64, String> {
    let hint = "write bytes as `1048576`, `8GiB` or `1.5 GB`";
    let (number, unit) = Decimal::with_unit(text).ok_or(hint)?;
    let power = |letter| "kmgtpe".find(letter).map(|at| at as u32 + 1).ok_or(hint);
    let factor = match unit.chars().collect::<Vec<_>>()[..] {
        [] | ['b'] if !number.digits.is_multiple_of(number.over) => {
            return Err("a count of bytes is whole: add a unit, or `x` for a multiple".into());
        }
        [] | ['b'] => 1,
        [letter] | [letter, 'i'] | [letter, 'i', 'b'] => 1024u64.pow(power(letter)?),
        [letter, 'b'] => 1000u64.pow(power(letter)?),
        _ => return Err(hint.into()),
    };
    number.times(factor).ok_or_else(|| "that many bytes do not fit in 64 bits".into())
}

/// A [`size`] that is a power of two, and a multiple of every back end's alignment.
pub(crate) fn block_size(text: &str) -> Result<u64, String> {
    let size = size(text)?;
    let fits = size.is_power_of_two() && (256..=1 << 30).contains(&size);
    fits.then_some(size).ok_or_else(|| "it must be a power of two from 256 B to 1 GiB".into())
}

/// A cap on the reserved bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Budget {
    Bytes(u64),
    TimesPeak(Decimal),
}

impl Budget {
    /// A [`size`], or a multiple such as `1.02x`.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        match Decimal::with_unit(text) {
            Some((multiple, unit)) if unit == "x" || unit == "×" => Ok(Self::TimesPeak(multiple)),
            Some(_) => size(text).map(Self::Bytes),
            None => Err("write a budget as `1048576`, `8GiB`, `1.5 GB` or `1.02x`".into()),
        }
    }

    pub(crate) fn bytes(self, peak_live_bytes: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::TimesPeak(multiple) => multiple.times(peak_live_bytes).unwrap_or(u64::MAX),
        }
    }
}

/// `5%` or `0.05`. A bare `5` could be either of two shares, and is refused.
pub(crate) fn share(text: &str) -> Result<f64, String> {
    match Decimal::with_unit(text).as_ref().map(|(number, unit)| (*number, unit.as_str())) {
        Some((Decimal { digits, over }, "%")) => Ok(digits as f64 / (over as f64 * 100.0)),
        Some((Decimal { digits, over }, "")) if digits < over => Ok(digits as f64 / over as f64),
        _ => Err("write a share as `5%`".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_bytes_in_any_unit_or_a_multiple_of_the_peak() {
        for (text, bytes) in [
            ("1048576", 1 << 20),
            ("8GiB", 8 << 30),
            ("8g", 8 << 30),
            ("1.5 GB", 1_500_000_000),
            (".5 kib", 512),
            ("1.02x", 102_000_000_000),
            ("1.005X", 100_500_000_000),
            ("999999999999x", u64::MAX),
        ] {
            assert_eq!(Budget::parse(text).unwrap().bytes(100_000_000_000), bytes, "{text}");
        }
    }

    #[test]
    fn a_doubtful_value_is_refused() {
        for text in ["", "x", "-1", "1.02", "1,5GB", "1.2.3x", "16EiB", "5 apples", "NaNx", "1e9"] {
            assert!(Budget::parse(text).is_err(), "{text}");
        }
        assert!(["5", "-1%", "%", "inf"].iter().all(|text| share(text).is_err()));
        assert!(["0", "128", "1000", "2GiB"].iter().all(|text| block_size(text).is_err()));
    }

    #[test]
    fn a_share_is_a_percentage_or_a_fraction() {
        assert_eq!(
            ["5%", "0.05", "0", "2.5 %"].map(|text| share(text).unwrap()),
            [0.05, 0.05, 0.0, 0.025]
        );
    }
}

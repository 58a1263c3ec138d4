//! Lines and numbers, as people and spreadsheets write them. What could be read in two ways is
//! refused, never guessed.

use crate::ReadError;
use crate::error::quote;

/// What may stand between cells, besides runs of white space.
pub(super) const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];

/// What may stand between groups of three digits.
const GROUPING: [char; 8] = [',', '.', '\'', '_', ' ', '\u{a0}', '\u{202f}', '\u{2019}'];

/// Whether the line is empty, a spreadsheet's empty row, or a rule or fence of Markdown.
pub(super) fn is_blank(line: &str) -> bool {
    let filler = |c: char| c.is_whitespace() || c == '"' || SEPARATORS.contains(&c);
    line.chars().all(filler)
        || line.starts_with("```")
        || (line.contains("---") && line.chars().all(|c| filler(c) || matches!(c, '-' | ':' | '+')))
}

/// The text of a line that is all comment.
pub(super) fn comment(line: &str) -> Option<&str> {
    line.trim_start().trim_start_matches('"').strip_prefix('#')
}

fn digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Reads a whole number of either sign. `what` names it in an error.
pub(super) fn integer(cell: &str, what: &str, separator: Option<char>) -> Result<i128, ReadError> {
    if let Ok(plain) = cell.parse::<u64>() {
        return Ok(plain.into());
    }
    let refuse = |why: &str| ReadError::malformed(format!("{what} {} {why}", quote(cell)));
    if cell.is_empty() {
        return Err(ReadError::malformed(format!("{what} is missing")));
    }
    // Spreadsheets keep a number as text with `="…"` or a leading apostrophe.
    let bare = cell.trim_start_matches(['=', '\'']).trim_matches('"');
    let (sign, bare) = match bare.strip_prefix(['-', '\u{2212}']) {
        Some(rest) => (-1, rest),
        None => (1, bare.strip_prefix('+').unwrap_or(bare)),
    };
    if let Some((mantissa, exponent)) = bare.split_once(['e', 'E'])
        && let Ok(exponent) = exponent.parse::<usize>()
    {
        // It is exact only if it has every digit down to the units.
        let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
        return match fraction.split_at_checked(exponent) {
            Some((moved, rest)) if digits(whole) && rest.bytes().all(|byte| byte == b'0') => {
                let size = format!("{whole}{moved}").parse::<u64>();
                Ok(sign * i128::from(size.map_err(|_| refuse("is not a whole number of 64 bits"))?))
            }
            None if digits(whole) => {
                Err(refuse("has an exponent and may have lost digits: save it in full"))
            }
            _ => Err(refuse("is not a whole number")),
        };
    }
    let whole = match bare.rsplit_once(['.', ',']) {
        Some((whole, fraction)) if fraction.len() != 3 && fraction.bytes().all(|b| b == b'0') => {
            whole
        }
        // Where commas part the cells, the decimal mark is a point, so a comma can only group.
        Some((whole, fraction))
            if (digits(whole) && whole.len() <= 3 && digits(fraction) && fraction.len() == 3)
                && !(separator == Some(',') && bare.contains(',')) =>
        {
            return Err(refuse("is ambiguous: write it in plain digits, with no point or comma"));
        }
        Some((whole, "000")) if digits(whole) && whole.len() > 3 => whole,
        _ => bare,
    };
    let plain = match whole.chars().find(|c| GROUPING.contains(c)) {
        Some(mark)
            if whole.split(mark).enumerate().all(|(nth, group)| {
                group.len() == 3 || (nth == 0 && (1..3).contains(&group.len()))
            }) =>
        {
            whole.replace(mark, "")
        }
        _ => whole.to_owned(),
    };
    if digits(&plain) {
        let size = plain.parse::<u64>().map_err(|_| refuse("does not fit in 64 bits"))?;
        Ok(sign * i128::from(size))
    } else {
        Err(refuse("is not a whole number"))
    }
}

/// Reads a whole number that is not negative.
pub(super) fn unsigned(cell: &str, what: &str, separator: Option<char>) -> Result<u64, ReadError> {
    u64::try_from(integer(cell, what, separator)?)
        .map_err(|_| ReadError::malformed(format!("{what} {} is negative", quote(cell))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_read_however_it_is_spelt() {
        for cell in ["1048576", "+1048576", "01048576", "1048576.0", "1048576,00", "1048576.000"]
            .into_iter()
            .chain(["1,048,576", "1.048.576", "1 048 576", "1'048'576", "1,048,576.00"])
            .chain([
                "1_048_576",
                "'1048576",
                "=\"1048576\"",
                "1.048.576,0",
                "1.048576E+06",
                "1,04857600e6",
            ])
        {
            assert_eq!(unsigned(cell, "it", Some(';')).unwrap(), 1 << 20, "{cell}");
        }
        assert_eq!(unsigned("1,024", "it", Some(',')).unwrap(), 1024);
        assert_eq!(integer("\u{2212}7", "it", None).unwrap(), -7);
    }

    #[test]
    fn a_doubtful_number_is_refused_with_its_reason() {
        for (cell, reason) in [
            ("1.024", "ambiguous"),
            ("1,000", "ambiguous"),
            ("1.5", "not a whole number"),
            ("10,24", "not a whole number"),
            ("1,048.576", "not a whole number"),
            ("12kB", "not a whole number"),
            ("1.04858E+06", "exponent"),
            ("-1", "negative"),
            ("18446744073709551616", "64 bits"),
            ("", "missing"),
        ] {
            let error = unsigned(cell, "it", Some(';')).unwrap_err().to_string();
            assert!(error.contains(reason), "{cell}: {error}");
        }
    }
}

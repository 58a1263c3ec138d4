//! Cells and numbers, as people and spreadsheets write them. What could be read in two ways is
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

/// The cells of a line, trimmed and without their quotes. A doubled quote inside one stays doubled.
pub(super) struct Cells<'a> {
    rest: Option<&'a str>,
    /// `None` stands for any run of white space.
    separator: Option<char>,
}

impl<'a> Cells<'a> {
    pub(super) fn new(line: &'a str, separator: Option<char>) -> Self {
        Self { rest: Some(line), separator }
    }

    fn separates(&self, c: char) -> bool {
        self.separator.map_or(c.is_whitespace(), |separator| c == separator)
    }
}

/// A cell opened a quote that its line does not close.
#[derive(Debug)]
pub(super) struct OpenQuote;

impl From<OpenQuote> for ReadError {
    fn from(_: OpenQuote) -> Self {
        Self::malformed("a quote is not closed")
    }
}

impl<'a> Iterator for Cells<'a> {
    type Item = Result<&'a str, OpenQuote>;

    fn next(&mut self) -> Option<Self::Item> {
        let padding = |c: char| c.is_whitespace() && Some(c) != self.separator;
        let text = self.rest.take()?.trim_start_matches(padding);
        if text.is_empty() && self.separator.is_none() {
            return None;
        }
        let mut quoted_to = 0;
        while text[quoted_to..].starts_with('"') {
            let Some(length) = text[quoted_to + 1..].find('"') else { return Some(Err(OpenQuote)) };
            quoted_to += length + 2;
        }
        let end = text[quoted_to..].char_indices().find(|&(_, c)| self.separates(c));
        self.rest = end.map(|(at, c)| &text[quoted_to + at + c.len_utf8()..]);
        let cell = text[..end.map_or(text.len(), |(at, _)| quoted_to + at)].trim_end();
        let inside = |mark| cell.strip_prefix(mark)?.strip_suffix(mark);
        Some(Ok(inside('"').or_else(|| inside('\'')).map_or(cell, str::trim)))
    }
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

    #[test]
    fn quotes_protect_separators() {
        let cells = |line, separator| Cells::new(line, separator).flatten().collect::<Vec<_>>();
        assert_eq!(cells(r#" a , "b,""c""" ,,'d'"#, Some(',')), ["a", r#"b,""c"""#, "", "d"]);
        assert_eq!(cells("\ta \t \"b c\" ", None), ["a", "b c"]);
        assert_eq!(cells("\ta\t\tb", Some('\t')), ["", "a", "", "b"]);
    }
}

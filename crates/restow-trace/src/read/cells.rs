//! Splits a row into cells. The rules for quotes are those of CSV, and `csv_core` applies them.

use std::borrow::Cow;
use std::ops::Range;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use crate::ReadError;

/// A cell opened a quote that its row does not close.
#[derive(Debug)]
pub(super) struct OpenQuote;

impl From<OpenQuote> for ReadError {
    fn from(_: OpenQuote) -> Self {
        Self::malformed("a quote is not closed")
    }
}

/// Keep one for all the rows of a file: a parser takes far longer to build than a row to split.
#[derive(Default)]
pub(super) struct Cells {
    /// A parser for each delimiter that has been met.
    parsers: Vec<(char, Reader)>,
    text: Vec<u8>,
    ranges: Vec<Range<usize>>,
}

impl Cells {
    /// The cells of a row, trimmed and without their quotes. The separator is an ASCII character,
    /// or `None` for any run of white space.
    pub(super) fn split<'a>(
        &'a mut self,
        row: &'a str,
        separator: Option<char>,
    ) -> Result<impl Iterator<Item = &'a str> + use<'a>, OpenQuote> {
        self.ranges.clear();
        let text = if row.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'"') {
            self.split_plain(row, separator);
            row
        } else {
            let length = self.split_any(row, separator)?;
            str::from_utf8(&self.text[..length]).expect("only ASCII was taken out")
        };
        Ok(self.ranges.iter().map(move |range| {
            let cell = text[range.clone()].trim();
            // Python prints its strings in single quotes.
            cell.strip_prefix('\'').and_then(|cell| cell.strip_suffix('\'')).map_or(cell, str::trim)
        }))
    }

    /// Finds the cells in a row of printable ASCII with no quotes, as nearly every row is.
    fn split_plain(&mut self, row: &str, separator: Option<char>) {
        let (delimiter, mut start) = (separator.unwrap_or(' ') as u8, 0);
        for cell in row.as_bytes().split(|&byte| byte == delimiter) {
            if separator.is_some() || !cell.is_empty() {
                self.ranges.push(start..start + cell.len());
            }
            start += cell.len() + 1;
        }
    }

    /// Copies the cells of any row to `text`, and gives their length in all.
    fn split_any(&mut self, row: &str, separator: Option<char>) -> Result<usize, OpenQuote> {
        let delimiter = separator.unwrap_or(' ');
        let known = self.parsers.iter().position(|(known, _)| *known == delimiter);
        let index = known.unwrap_or_else(|| {
            self.parsers.push((delimiter, ReaderBuilder::new().delimiter(delimiter as u8).build()));
            self.parsers.len() - 1
        });
        let (_, parser) = &mut self.parsers[index];
        parser.reset();
        let other_space = |c: char| c.is_whitespace() && !matches!(c, ' ' | '\n');
        let row = match separator {
            None if row.contains(other_space) => Cow::Owned(row.replace(other_space, " ")),
            _ => Cow::Borrowed(row),
        };
        self.text.resize(row.len() + 1, 0);
        let (mut rest, mut filled) = (&*row, 0);
        loop {
            // People put spaces before a quote, where CSV has none.
            rest = rest.trim_start_matches(|c: char| c.is_whitespace() && Some(c) != separator);
            if rest.is_empty() {
                self.ranges.extend(separator.map(|_| filled..filled));
                break;
            }
            let (result, read, written) =
                parser.read_field(rest.as_bytes(), &mut self.text[filled..]);
            self.ranges.push(filled..filled + written);
            (rest, filled) = (&rest[read..], filled + written);
            if result == ReadFieldResult::InputEmpty {
                // A line end closes the last cell, unless it falls inside a quote.
                match parser.read_field(b"\n", &mut self.text[filled..]) {
                    (_, _, 0) => break,
                    _ => return Err(OpenQuote),
                }
            }
        }
        Ok(filled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_protect_separators() {
        let mut cells = Cells::default();
        let mut split = |row, separator| {
            cells.split(row, separator).ok().map(|cells| cells.collect::<Vec<_>>().join("/"))
        };
        assert_eq!(split(r#" a , "b,""c""" ,,'d',"#, Some(',')).unwrap(), r#"a/b,"c"//d/"#);
        assert_eq!(split(r#"a,"b"#, Some(',')), None);
        assert_eq!(split("\ta \t \"b c\" ", None).unwrap(), "a/b c");
        assert_eq!(split("\ta\t\té", Some('\t')).unwrap(), "/a//é");
    }
}

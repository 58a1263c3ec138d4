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
    /// The last row's parser, after its delimiter.
    parser: Option<(char, Reader)>,
    text: Vec<u8>,
    ranges: Vec<Range<usize>>,
}

impl Cells {
    /// The cells of a row, trimmed and without their quotes. The separator is an ASCII character,
    /// or `None` for any run of white space.
    pub(super) fn split<'a>(
        &'a mut self,
        row: &str,
        separator: Option<char>,
    ) -> Result<impl Iterator<Item = &'a str> + use<'a>, OpenQuote> {
        let delimiter = separator.unwrap_or(' ');
        self.parser.take_if(|(known, _)| *known != delimiter);
        let (_, parser) = self.parser.get_or_insert_with(|| {
            (delimiter, ReaderBuilder::new().delimiter(delimiter as u8).build())
        });
        parser.reset();
        let other_space = |c: char| c.is_whitespace() && !matches!(c, ' ' | '\n');
        let row = match separator {
            None if row.contains(other_space) => Cow::Owned(row.replace(other_space, " ")),
            _ => Cow::Borrowed(row),
        };
        self.text.resize(row.len() + 1, 0);
        self.ranges.clear();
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
        let text = str::from_utf8(&self.text[..filled]).expect("only ASCII was taken out");
        Ok(self.ranges.iter().map(move |range| {
            let cell = text[range.clone()].trim();
            // Python prints its strings in single quotes.
            cell.strip_prefix('\'').and_then(|cell| cell.strip_suffix('\'')).map_or(cell, str::trim)
        }))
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

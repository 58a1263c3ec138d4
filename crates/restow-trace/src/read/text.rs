//! Lines of text, with whichever line ends a file was saved. No more than one line, of bounded
//! length, is ever held.

use std::io::{BufRead, BufReader};

use super::source::{Bytes, Source, buffered};
use crate::allowance::Allowance;
use crate::limits::Limit;
use crate::{Cause, Position, ReadError, limits};

pub(crate) struct Lines<'a> {
    pub(crate) allowance: Allowance,
    bytes: BufReader<Bytes<'a>>,
    raw: Vec<u8>,
    line: String,
    number: u64,
    /// The last line ended with CR, so an LF that follows belongs to it.
    after_cr: bool,
    put_back: bool,
}

impl<'a> Lines<'a> {
    pub(super) fn new(source: Source<'a>) -> Self {
        let (allowance, bytes) = (source.allowance, buffered(source.bytes));
        let (raw, line) = Default::default();
        Self { allowance, bytes, raw, line, number: 0, after_cr: false, put_back: false }
    }

    /// Makes [`next`](Self::next) give the same line again.
    pub(super) fn put_back(&mut self) {
        self.put_back = true;
    }

    /// The next line and its number. Bytes that are not UTF-8 can only matter in a label, and show
    /// there as U+FFFD.
    pub(super) fn next(&mut self) -> Result<Option<(u64, &str)>, ReadError> {
        if !std::mem::take(&mut self.put_back) {
            self.number += 1;
            let position = Position::Line(self.number);
            let has_line = self.read_raw().map_err(|error| error.at(position))?;
            let lines = self.number - u64::from(!has_line);
            self.allowance.check(Limit::LINES, lines).map_err(|error| error.at(position))?;
            if !has_line {
                return Ok(None);
            }
            self.line.clear();
            self.line.push_str(&String::from_utf8_lossy(&self.raw));
        }
        // Files that were joined have a mark at each seam, and DOS ends a file with Ctrl-Z.
        let line = self.line.trim_start_matches('\u{feff}').trim_end_matches('\x1a');
        Ok(Some((self.number, line)))
    }

    /// As [`next`](Self::next), but first passes quickly over the empty lines that are in the buffer.
    pub(super) fn next_skipping_empty(&mut self) -> Result<Option<(u64, &str)>, ReadError> {
        if !self.put_back {
            let ends = self.bytes.buffer().iter().take_while(|byte| matches!(byte, b'\n' | b'\r'));
            let mut skipped = 0;
            for &end in ends {
                self.number += u64::from(!(self.after_cr && end == b'\n'));
                self.after_cr = end == b'\r';
                skipped += 1;
            }
            self.bytes.consume(skipped);
        }
        self.next()
    }

    fn read_raw(&mut self) -> Result<bool, ReadError> {
        self.raw.clear();
        loop {
            let bytes = self.bytes.fill_buf()?;
            let Some(&first) = bytes.first() else { return Ok(!self.raw.is_empty()) };
            if std::mem::take(&mut self.after_cr) && first == b'\n' {
                self.bytes.consume(1);
                continue;
            }
            let end = bytes.iter().position(|byte| matches!(byte, b'\n' | b'\r' | 0));
            let taken = end.unwrap_or(bytes.len());
            if self.raw.len() + taken > limits::LINE_BYTES {
                return Err(ReadError::limit(limits::LINE_BYTES, "bytes in a line"));
            }
            self.raw.extend_from_slice(&bytes[..taken]);
            match end.map(|end| bytes[end]) {
                None => self.bytes.consume(taken),
                Some(0) => {
                    let message = "a zero byte: this is no PyTorch snapshot, and not text in \
                                   UTF-8, or in UTF-16 with a byte-order mark";
                    return Err(ReadError::new(Cause::UnknownFormat, message));
                }
                Some(byte) => {
                    self.after_cr = byte == b'\r';
                    self.bytes.consume(taken + 1);
                    return Ok(true);
                }
            }
        }
    }
}

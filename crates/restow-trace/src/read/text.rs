//! Lines of text, in whichever encoding and with whichever line ends a file was saved. No more than
//! one line, of bounded length, is ever held.

use std::io::{self, BufRead, BufReader, Read};

use super::source::Source;
use crate::{Cause, Position, ReadError, limits};

pub(crate) struct Lines<'a> {
    bytes: Box<dyn BufRead + 'a>,
    raw: Vec<u8>,
    line: String,
    number: u64,
    /// The last line ended with CR, so an LF that follows belongs to it.
    after_cr: bool,
    put_back: bool,
}

impl<'a> Lines<'a> {
    pub(super) fn new(source: Source<'a>) -> Result<Self, ReadError> {
        // Without a byte-order mark, the zero halves of ASCII characters give UTF-16 away.
        let unit: Option<fn([u8; 2]) -> u16> = match *source.head() {
            [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
                let message = "the file is in UTF-32: save it as UTF-8 or UTF-16";
                return Err(ReadError::new(Cause::UnknownFormat, message));
            }
            [0xff, 0xfe, ..] | [1..=0x7f, 0, 1..=0x7f, 0, ..] => Some(u16::from_le_bytes),
            [0xfe, 0xff, ..] | [0, 1..=0x7f, 0, 1..=0x7f, ..] => Some(u16::from_be_bytes),
            _ => None,
        };
        let inner = source.into_reader();
        let bytes: Box<dyn BufRead> = match unit {
            Some(unit) => Box::new(BufReader::new(Utf16 { inner, unit })),
            None => Box::new(inner),
        };
        let (raw, line) = Default::default();
        Ok(Self { bytes, raw, line, number: 0, after_cr: false, put_back: false })
    }

    /// Makes [`next`](Self::next) give the same line again.
    pub(super) fn put_back(&mut self) {
        self.put_back = true;
    }

    /// The next line and its number. Bytes that are not UTF-8 can only matter in a label, and are
    /// read as Latin-1.
    pub(super) fn next(&mut self) -> Result<Option<(u64, &str)>, ReadError> {
        if !std::mem::take(&mut self.put_back) {
            self.number += 1;
            let position = Position::Line(self.number);
            if !self.read_raw().map_err(|error| error.at(position))? {
                return Ok(None);
            }
            self.line.clear();
            match str::from_utf8(&self.raw) {
                Ok(line) => self.line.push_str(line),
                Err(_) => self.line.extend(self.raw.iter().copied().map(char::from)),
            }
        }
        // Files that were joined have a mark at each seam, and DOS ends a file with Ctrl-Z.
        let line = self.line.trim_start_matches('\u{feff}').trim_end_matches('\x1a');
        Ok(Some((self.number, line)))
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
                    let message = "a zero byte: this is not text, and not a PyTorch snapshot";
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

/// Turns UTF-16 into UTF-8, for a buffer of at least 4 bytes.
struct Utf16<R> {
    inner: R,
    unit: fn([u8; 2]) -> u16,
}

impl<R: BufRead> Utf16<R> {
    fn next_unit(&mut self) -> io::Result<Option<u16>> {
        if self.inner.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut bytes = [0; 2];
        self.inner.read_exact(&mut bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => broken_utf16(),
            _ => error,
        })?;
        Ok(Some((self.unit)(bytes)))
    }
}

fn broken_utf16() -> io::Error {
    io::Error::other(ReadError::malformed("a UTF-16 character is cut off"))
}

impl<R: BufRead> Read for Utf16<R> {
    /// Stops at the end of a line, so that an error is reported on its own line.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled + char::MAX.len_utf8() <= buffer.len() {
            let Some(first) = self.next_unit()? else { break };
            let second = if (0xd800..0xdc00).contains(&first) { self.next_unit()? } else { None };
            let decoded = char::decode_utf16([first].into_iter().chain(second)).next();
            let c = decoded.and_then(Result::ok).ok_or_else(broken_utf16)?;
            filled += c.encode_utf8(&mut buffer[filled..]).len();
            if matches!(c, '\n' | '\r') {
                break;
            }
        }
        Ok(filled)
    }
}

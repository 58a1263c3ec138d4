//! The bytes of a file: unzipped, counted against the limit, in UTF-8 if a byte-order mark names
//! another encoding, and with their start in view.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use crate::{Cause, ReadError, limits};

/// Enough for every signature below, and for the first keys of a profiler trace.
const HEAD_BYTES: u64 = 4096;

/// Files that people pass by mistake, by their first bytes, and what to do about each.
const FOREIGN: [(&[u8], &str); 5] = [
    (b"PK\x03\x04", "a zip archive: unpack it, or save a spreadsheet as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook: save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd: pipe it through `zstd -dc`"),
    (b"\xfd7zXZ\0", "compressed with xz: pipe it through `xz -dc`"),
    (b"BZh9", "compressed with bzip2: pipe it through `bzip2 -dc`"),
];

pub(crate) struct Source<'a> {
    head: Vec<u8>,
    bytes: BufReader<Box<dyn Read + 'a>>,
}

impl<'a> Source<'a> {
    pub(super) fn open(input: impl Read + 'a) -> Result<Self, ReadError> {
        let mut bytes: Box<dyn Read + 'a> = Box::new(input);
        for _ in 0..=limits::GZIP_LAYERS {
            let capped = Capped { inner: bytes, left: limits::CONTENT_BYTES };
            // Bytes with no mark, as those of a gzip or a pickle, pass through unchanged.
            let mut decoded = DecodeReaderBytesBuilder::new().build(capped);
            let mut head = Vec::new();
            decoded.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
            bytes = Box::new(Cursor::new(head.clone()).chain(decoded));
            if let Some((_, what)) = FOREIGN.iter().find(|(magic, _)| head.starts_with(magic)) {
                return Err(ReadError::new(Cause::UnknownFormat, format!("the file is {what}")));
            }
            if !head.starts_with(b"\x1f\x8b") {
                return Ok(Self { head, bytes: BufReader::with_capacity(64 << 10, bytes) });
            }
            bytes = Box::new(Gunzip(MultiGzDecoder::new(bytes)));
        }
        Err(ReadError::limit(limits::GZIP_LAYERS, "layers of gzip"))
    }

    /// The first few bytes, which reading still gives.
    pub(super) fn head(&self) -> &[u8] {
        &self.head
    }

    pub(super) fn into_reader(self) -> impl BufRead + 'a {
        self.bytes
    }
}

pub(super) fn too_large() -> ReadError {
    ReadError::limit(limits::CONTENT_BYTES >> 30, "GiB in a file")
}

struct Capped<R> {
    inner: R,
    left: u64,
}

impl<R: Read> Read for Capped<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = loop {
            match self.inner.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        self.left =
            self.left.checked_sub(count as u64).ok_or_else(|| io::Error::other(too_large()))?;
        Ok(count)
    }
}

/// Says that a fault lies in the gzip, which the decoder's own messages leave out.
struct Gunzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("the gzip data is cut off"),
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => {
                io::Error::other(format!("the gzip data is damaged: {error}"))
            }
            _ => error,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_input_is_refused_at_the_limit() {
        let mut capped = Capped { inner: io::repeat(b'\n'), left: 100_000 };
        let error = ReadError::from(io::copy(&mut capped, &mut io::sink()).unwrap_err());
        assert_eq!(error.cause(), Cause::Limit);
    }
}

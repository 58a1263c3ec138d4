//! The bytes of a file: unzipped, counted against the limits, in UTF-8 if a byte-order mark names
//! another encoding, and with their start in view.

use std::cell::Cell;
use std::io::{self, BufReader, Cursor, Read};
use std::rc::Rc;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::foreign;
use crate::allowance::{Allowance, UNZIP_IT};
use crate::{ReadError, limits};

/// Enough for every signature, and for the first keys of a profiler trace.
pub(super) const HEAD_BYTES: u64 = 4096;

const GZIP_SIGNATURE: &[u8] = b"\x1f\x8b";

pub(super) type Bytes<'a> = Box<dyn Read + 'a>;

pub(crate) struct Source<'a> {
    pub(super) allowance: Allowance,
    /// The first few bytes, which `bytes` still gives.
    pub(super) head: Vec<u8>,
    pub(super) bytes: Bytes<'a>,
}

impl<'a> Source<'a> {
    pub(super) fn open(input: impl Read + 'a, mut allowance: Allowance) -> Result<Self, ReadError> {
        let file_bytes = Rc::new(Cell::new(0));
        let (counter, most) = (file_bytes.clone(), allowance.lowered(limits::CONTENT_BYTES));
        let mut bytes = metered(input, move |count| {
            counter.set(counter.get() + count);
            if counter.get() > most { Err(too_large()) } else { Ok(()) }
        });
        for _ in 0..=limits::GZIP_LAYERS {
            // Bytes with no mark, as those of a gzip or a pickle, pass through unchanged.
            let mut decoded = DecodeReaderBytesBuilder::new().build(bytes);
            let mut head = Vec::new();
            decoded.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
            bytes = Box::new(Cursor::new(head.clone()).chain(decoded));
            let is_gzip = head.starts_with(GZIP_SIGNATURE);
            if allowance.is_gzipped {
                let swelling = if is_gzip { Swelling::TO_GZIP } else { Swelling::TO_CONTENT };
                bytes = swelling.limit(bytes, file_bytes.clone(), allowance);
            }
            if !is_gzip {
                foreign::check(&head)?;
                return Ok(Self { allowance, head, bytes });
            }
            bytes = Box::new(Gunzip(MultiGzDecoder::new(bytes)));
            allowance.is_gzipped = true;
        }
        Err(ReadError::limit(limits::GZIP_LAYERS, "layers of gzip"))
    }
}

pub(super) fn buffered(bytes: Bytes<'_>) -> BufReader<Bytes<'_>> {
    BufReader::with_capacity(64 << 10, bytes)
}

pub(super) fn too_large() -> ReadError {
    ReadError::limit(limits::CONTENT_BYTES >> 30, "GiB in a file")
}

/// How far a file may unzip: to `free_bytes`, and `times` the bytes read from it besides.
struct Swelling {
    free_bytes: u64,
    times: u64,
    what: &'static str,
}

impl Swelling {
    const TO_CONTENT: Self =
        Self { free_bytes: limits::FREE_SWELLING_BYTES, times: limits::SWELLING, what: "unzipped" };

    /// A gzip inside a gzip hardly shrinks. Its empty blocks would cost time and give no content,
    /// so the limit on the content would never stop them.
    const TO_GZIP: Self = Self { free_bytes: 1 << 20, times: 2, what: "in an inner gzip" };

    fn limit(self, bytes: Bytes<'_>, file_bytes: Rc<Cell<u64>>, allowance: Allowance) -> Bytes<'_> {
        let (Self { free_bytes, times, what }, mut unzipped) = (self, 0);
        metered(bytes, move |count| {
            unzipped += count;
            if unzipped > allowance.lowered(limits::CONTENT_BYTES) {
                Err(too_large())
            } else if unzipped > allowance.lowered(free_bytes) + times * file_bytes.get() {
                let rest = format!("MiB {what} plus {times} times the file's size. {UNZIP_IT}");
                Err(ReadError::limit(free_bytes >> 20, &rest))
            } else {
                Ok(())
            }
        })
    }
}

/// Tells `meter` how many bytes each read gave. An error from the meter ends the reading.
pub(super) fn metered<'a>(
    inner: impl Read + 'a,
    meter: impl FnMut(u64) -> Result<(), ReadError> + 'a,
) -> Bytes<'a> {
    Box::new(Metered { inner, meter })
}

struct Metered<R, M> {
    inner: R,
    meter: M,
}

impl<R: Read, M: FnMut(u64) -> Result<(), ReadError>> Read for Metered<R, M> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = loop {
            match self.inner.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        (self.meter)(count as u64).map_err(io::Error::other)?;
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

//! What the tests share.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use restow_trace::{Cause, ReadError, Trace};

pub(crate) fn real(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../benches/traces").join(name)
}

/// A file that PyTorch 2.11 wrote on an H100.
pub(crate) fn input(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/inputs").join(name)
}

/// The trace's records as it writes them, without the comments above them.
pub(crate) fn written(trace: &Trace) -> String {
    let mut bytes = Vec::new();
    trace.write(&mut bytes).unwrap();
    let text = String::from_utf8(bytes).unwrap();
    text.split_inclusive('\n').skip_while(|line| line.starts_with('#')).collect()
}

/// The records that a file comes to.
#[track_caller]
pub(crate) fn records(file: impl AsRef<[u8]>) -> String {
    let shown = String::from_utf8_lossy(file.as_ref());
    written(&Trace::read(file.as_ref()).unwrap_or_else(|error| panic!("{error}, in {shown:.300}")))
}

/// Checks the cause of an error, and that its message starts with `start` and holds `words`.
#[track_caller]
pub(crate) fn assert_error<T>(
    result: Result<T, ReadError>,
    cause: Cause,
    start: &str,
    words: &str,
) {
    let Err(error) = result else { panic!("accepted, in place of `{start}` `{words}`") };
    let message = error.to_string();
    assert!(
        message.starts_with(start) && message.contains(words),
        "`{start}` `{words}` is not: {message}"
    );
    assert_eq!(error.cause(), cause, "{message}");
}

#[track_caller]
pub(crate) fn assert_refused(file: impl AsRef<[u8]>, cause: Cause, start: &str, words: &str) {
    assert_error(Trace::read(file.as_ref()), cause, start, words);
}

pub(crate) fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// The same text as editors and operating systems save it.
pub(crate) fn saved(text: &str) -> Vec<Vec<u8>> {
    let (windows, marked) = (text.replace('\n', "\r\n"), format!("\u{feff}{text}"));
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(unit).collect::<Vec<_>>()
    };
    let (start, end) = text.as_bytes().split_at(text.len() / 2);
    vec![
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(&format!("\u{feff}{windows}"), u16::to_le_bytes),
        gzip(text),
        gzip(gzip(utf16(&marked, u16::to_le_bytes))),
        [gzip(start), gzip(end)].concat(),
        text.replace('\n', "\r").into(),
        text.replace('\n', "  \n\n").into(),
        text.trim_end().into(),
        format!("{windows}\x1a").into(),
        windows.into(),
        marked.into(),
    ]
}

/// A file in memory that can be read while it is being written, on a disk that may fill.
#[derive(Clone)]
pub(crate) struct Disk {
    bytes: Arc<Mutex<Vec<u8>>>,
    capacity: usize,
}

impl Disk {
    pub(crate) fn new() -> Self {
        Self::with_capacity(usize::MAX)
    }

    pub(crate) fn with_capacity(capacity: usize) -> Self {
        Self { bytes: Arc::default(), capacity }
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8(self.bytes.lock().unwrap().clone()).unwrap()
    }
}

impl Write for Disk {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        let mut bytes = self.bytes.lock().unwrap();
        if bytes.len() + more.len() > self.capacity {
            return Err(io::ErrorKind::StorageFull.into());
        }
        bytes.write(more)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

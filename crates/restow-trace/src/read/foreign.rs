//! Recognises the files that people bring by mistake, and says what to do about each.

use crate::{Cause, ReadError};

/// Archives and compressed files, by their first bytes.
const SIGNATURES: [(&[u8], &str); 5] = [
    (b"PK\x03\x04", "a zip archive: unpack it, or save a spreadsheet as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook: save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd: pipe it through `zstd -dc`"),
    (b"\xfd7zXZ\0", "compressed with xz: pipe it through `xz -dc`"),
    (b"BZh9", "compressed with bzip2: pipe it through `bzip2 -dc`"),
];

const PPROF: &str = "a pprof profile, such as JAX's `save_device_memory_profile` writes. That \
    holds totals at one moment, and not when each buffer is allocated and freed. Write the \
    buffers' lifetimes as a table of `id,lower,upper,size`, or as a restow trace";

const TIMELINE: &str = "JSON lists of numbers, such as the memory timeline from PyTorch's \
    `export_memory_timeline`. That holds bytes by category, and does not tell the allocations \
    apart. Call `export_chrome_trace` on the same profile instead";

const HTML: &str = "an HTML page, such as a plot from PyTorch's `export_memory_timeline`. Use \
    the data instead: a profiler trace from `export_chrome_trace`, or a snapshot from \
    `torch.cuda.memory._dump_snapshot`";

/// Refuses a file that starts as one of those does.
pub(super) fn check(head: &[u8]) -> Result<(), ReadError> {
    let visible = head.iter().filter(|byte| !byte.is_ascii_whitespace());
    let visible: Vec<_> = visible.take(16).map(u8::to_ascii_lowercase).collect();
    let what = match (head, &visible[..]) {
        // A protocol buffer whose first field is a sample type: two small indices of strings.
        ([0x0a, 4, 0x08, _, 0x10, ..], _) => Some(PPROF),
        (_, [b'[', b'[', b'0'..=b'9' | b'-' | b']', ..]) => Some(TIMELINE),
        _ if visible.starts_with(b"<!doctypehtml") || visible.starts_with(b"<html") => Some(HTML),
        _ => SIGNATURES.iter().find(|(start, _)| head.starts_with(start)).map(|&(_, what)| what),
    };
    let refusal = |what| ReadError::new(Cause::UnknownFormat, format!("the file is {what}"));
    what.map_or(Ok(()), |what| Err(refusal(what)))
}

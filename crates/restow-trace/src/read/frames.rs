//! Makes a label of the stack that a snapshot keeps for an allocation.

use super::pickle::{Pickle, Value};

/// How far down a stack to look for the program's own code. With C++ frames one is 100 or so deep.
const FRAMES: usize = 256;

/// The most bytes of a function's or file's name in a label. Those of C++ run to thousands.
const NAME_BYTES: usize = 80;

/// Names the innermost Python function, and the line of the program's own code that led to it.
pub(super) fn label(pickle: &Pickle, frames: Value) -> Option<String> {
    let mut python = pickle.list(frames)?.iter().take(FRAMES).filter_map(|&frame| {
        let text = |key| pickle.text(pickle.get(frame, key)?);
        let path =
            text("filename").filter(|path| path.ends_with(b".py") || path.starts_with(b"<"))?;
        let path = &path[path.len().saturating_sub(4 * NAME_BYTES)..];
        Some((text("name")?, path, pickle.field(frame, "line").unwrap_or(0)))
    });
    let parts = |path| <[u8]>::rsplit(path, |byte| matches!(byte, b'/' | b'\\'));
    let in_library = |path| {
        parts(path).any(|part| matches!(part, b"torch" | b"site-packages" | b"dist-packages"))
    };
    let short =
        |name: &[u8]| String::from_utf8_lossy(&name[..name.len().min(NAME_BYTES)]).into_owned();
    let place = |path, line| format!("{}:{line}", short(parts(path).next().unwrap_or_default()));

    let (name, path, line) = python.next()?;
    let inner = format!("{} ({})", short(name), place(path, line));
    Some(match python.find(|(_, outer, _)| !in_library(outer)).filter(|_| in_library(path)) {
        Some((_, path, line)) => format!("{inner} from {}", place(path, line)),
        None => inner,
    })
}

//! Makes a label of the stack that a snapshot keeps for an allocation.

use std::borrow::Cow;

use super::pickle::{Pickle, Value};

/// How far down a stack to look for the program's own code. With C++ frames one is 100 or so deep.
const FRAMES: usize = 256;

/// The most bytes of a function's or file's name in a label. Those of C++ run to thousands.
const NAME_BYTES: usize = 80;

/// Whose code a frame is in.
#[derive(Clone, Copy, PartialEq)]
enum Code {
    NotPython,
    Library,
    Own,
}

pub(super) struct Frames<'a> {
    pickle: &'a Pickle,
    /// For each dict that has been met as a frame, by its index. Stacks share their frames, so each is
    /// examined once.
    codes: Vec<Option<Code>>,
}

impl<'a> Frames<'a> {
    pub(super) fn new(pickle: &'a Pickle) -> Self {
        Self { pickle, codes: vec![None; pickle.containers.len()] }
    }

    /// Names the innermost Python function, and the line of the program's own code that led to it.
    pub(super) fn label(&mut self, stack: Value) -> Option<String> {
        let mut frames = self.pickle.list(stack)?.iter().copied().take(FRAMES);
        let inner = frames.find(|&frame| self.code(frame) != Code::NotPython)?;
        let label = format!("{} ({})", short(self.text(inner, "name")?), self.place(inner)?);
        if self.code(inner) == Code::Library
            && let Some(own) = frames.find(|&frame| self.code(frame) == Code::Own)
        {
            return Some(format!("{label} from {}", self.place(own)?));
        }
        Some(label)
    }

    fn code(&mut self, frame: Value) -> Code {
        let Some(index) = frame.container() else { return Code::NotPython };
        let code = self.codes[index].unwrap_or_else(|| self.examine(frame));
        self.codes[index] = Some(code);
        code
    }

    fn examine(&self, frame: Value) -> Code {
        let is_library =
            |part: &[u8]| matches!(part, b"torch" | b"site-packages" | b"dist-packages");
        match self.python_path(frame).filter(|_| self.text(frame, "name").is_some()) {
            None => Code::NotPython,
            Some(path) if parts(path).any(is_library) => Code::Library,
            Some(_) => Code::Own,
        }
    }

    fn text(&self, frame: Value, key: &str) -> Option<&'a [u8]> {
        self.pickle.text(self.pickle.get(frame, key)?)
    }

    /// The end of the frame's path, if that is a Python file.
    fn python_path(&self, frame: Value) -> Option<&'a [u8]> {
        let path = self.text(frame, "filename")?;
        let end = &path[path.len().saturating_sub(4 * NAME_BYTES)..];
        (path.ends_with(b".py") || path.starts_with(b"<")).then_some(end)
    }

    /// The frame's file and line.
    fn place(&self, frame: Value) -> Option<String> {
        let file = parts(self.python_path(frame)?).next()?;
        let line = self.pickle.get(frame, "line").and_then(|line| self.pickle.number(line));
        Some(format!("{}:{}", short(file), line.unwrap_or(0)))
    }
}

/// The parts of a path, from the last.
fn parts(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.rsplit(|byte| matches!(byte, b'/' | b'\\'))
}

fn short(name: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&name[..name.len().min(NAME_BYTES)])
}

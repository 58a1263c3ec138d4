//! Why a file was refused, and where.

use std::{fmt, io};

/// A place in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Position {
    /// A line of text, counted from 1.
    Line(u64),
    /// A byte of a pickle, counted from 0.
    Byte(u64),
    /// An entry of a snapshot's history, or of a profiler trace's events, counted from 1.
    Entry(u64),
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(f, "line {line}"),
            Self::Byte(byte) => write!(f, "byte {byte}"),
            Self::Entry(entry) => write!(f, "history entry {entry}"),
        }
    }
}

/// The kind of a [`ReadError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The file could not be opened or read, or its gzip is damaged.
    Io,
    /// It is in no format that this crate reads, or is empty.
    UnknownFormat,
    /// It is in a later version of the format.
    Version,
    /// A record, row or value is wrong, ambiguous or cut off.
    Malformed,
    /// A record cannot follow the earlier ones: a double free, an unknown id, an overlap.
    Inconsistent,
    /// It passes one of the [`limits`](crate::limits).
    Limit,
    /// A snapshot or profiler trace shows no device memory, or none of the device asked for.
    NoHistory,
    /// A journal was wanted, and this workload does not say where its allocations lay.
    NotAJournal,
}

/// A refused file. It displays as the position, where there is one, and the cause in words.
#[derive(Debug, thiserror::Error)]
#[error("{}{message}", position.map(|position| format!("{position}: ")).unwrap_or_default())]
pub struct ReadError {
    cause: Cause,
    position: Option<Position>,
    message: String,
}

impl ReadError {
    pub(crate) fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, position: None, message: message.into() }
    }

    pub(crate) fn malformed(message: impl Into<String>) -> Self {
        Self::new(Cause::Malformed, message)
    }

    pub(crate) fn inconsistent(message: impl Into<String>) -> Self {
        Self::new(Cause::Inconsistent, message)
    }

    pub(crate) fn limit(limit: impl fmt::Display, what: &str) -> Self {
        let digits = limit.to_string();
        let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
        let limit = groups.collect::<Vec<_>>().join(",");
        Self::new(Cause::Limit, format!("over the limit of {limit} {what}"))
    }

    /// Gives the error a position, unless it has one.
    pub(crate) fn at(mut self, position: Position) -> Self {
        self.position.get_or_insert(position);
        self
    }

    /// What kind of fault it is.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// Where the fault is, unless it concerns the whole file.
    pub fn position(&self) -> Option<Position> {
        self.position
    }
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::new(Cause::Io, error.to_string()))
    }
}

/// A piece of a file, short and harmless enough to print on a terminal.
pub(crate) fn quote(text: &str) -> String {
    const SHOWN: usize = 40;
    let start: String =
        text.chars().take(SHOWN).map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect();
    format!("`{start}{}`", if text.chars().nth(SHOWN).is_some() { "…" } else { "" })
}

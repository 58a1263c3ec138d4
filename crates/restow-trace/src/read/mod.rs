//! Recognises a file by its content, never its name, and hands it to its reader. The input is read
//! once, from start to end, so it may be a pipe.

mod cells;
mod fields;
mod foreign;
mod frames;
mod header;
mod history;
mod json_scalar;
mod pickle;
mod pickle_machine;
mod private_pools;
mod profile;
mod profile_json;
pub(crate) mod records;
mod snapshot;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod text;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::allowance::Allowance;
use crate::builder::Builder;
use crate::error::quote;
use crate::line::{NOTE, STABLE_NOTE, unescape};
use crate::{Cause, Position, ReadError, Trace, limits};
use cells::Cells;
use header::Header;
use source::Source;
use text::Lines;

/// Choices for reading a [`Trace`].
#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    device: Option<usize>,
    allowance: Allowance,
}

impl ReadOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes this device of a PyTorch snapshot or profiler trace. The default is one that ran out
    /// of memory, or else the one with the longest history.
    #[must_use]
    pub fn device(mut self, device: usize) -> Self {
        self.device = Some(device);
        self
    }

    /// Opens a file and [reads](Self::read) it. One that is too large is refused unread.
    ///
    /// # Errors
    /// A [`ReadError`] that names the cause, and the line where there is one.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Trace, ReadError> {
        let file = File::open(path)?;
        if file.metadata()?.len() > limits::CONTENT_BYTES {
            return Err(source::too_large());
        }
        self.read(file)
    }

    /// Reads a restow trace or journal, a PyTorch snapshot or profiler trace, or a lifetime table,
    /// gzipped or not. Buffers `input` and blocks on it. Time and memory are linear, but for sorting.
    ///
    /// # Errors
    /// A [`ReadError`] that names the cause, and the line where there is one.
    pub fn read(&self, input: impl Read) -> Result<Trace, ReadError> {
        match recognise(input, self.allowance)? {
            Content::Pickle(source) => snapshot::read(pickle_machine::load(source)?, self.device),
            Content::Profile(source) => profile::read(profile_json::load(source)?, self.device),
            Content::Table(lines, header) => table::read(lines, &header),
            Content::Records { lines, notes } => {
                let mut builder = Builder::new(lines.allowance);
                let format =
                    records::read(lines, |record, line| builder.push(record, line), |_| ())?;
                let mut trace = builder.finish(format);
                trace.has_stable_addresses = notes.iter().any(|note| note == STABLE_NOTE);
                Ok(trace)
            }
        }
    }
}

impl Trace {
    /// Reads a file in any format, as [`ReadOptions::open`] does with the defaults.
    ///
    /// # Errors
    /// A [`ReadError`] that names the cause, and the line where there is one.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        ReadOptions::new().open(path)
    }

    /// Reads any format, as [`ReadOptions::read`] does with the defaults.
    ///
    /// # Errors
    /// A [`ReadError`] that names the cause, and the line where there is one.
    pub fn read(input: impl Read) -> Result<Self, ReadError> {
        ReadOptions::new().read(input)
    }
}

pub(crate) enum Content<'a> {
    Pickle(Source<'a>),
    Profile(Source<'a>),
    /// The lines below the header.
    Table(Lines<'a>, Header),
    /// The lines from the first record on, and the notes above it.
    Records {
        lines: Lines<'a>,
        notes: Vec<String>,
    },
}

pub(crate) fn recognise<'a>(
    input: impl Read + 'a,
    allowance: Allowance,
) -> Result<Content<'a>, ReadError> {
    let source = Source::open(input, allowance)?;
    if pickle_machine::starts(&source.head) {
        return Ok(Content::Pickle(source));
    } else if profile_json::starts(&source.head) {
        return Ok(Content::Profile(source));
    }
    let (mut lines, mut splitter) = (Lines::new(source), Cells::default());
    let (mut titles, mut commented, mut notes) = (0, false, Vec::new());
    let (mut title_bytes, mut comment_bytes) = (0, 0);
    // The first line that may be a title, and the first that may be a mistyped record.
    let (mut first_title, mut first_misspelt) = (None, None::<(u64, String)>);
    while let Some((number, line)) = lines.next_skipping_empty()? {
        if fields::is_blank(line) {
            continue;
        }
        let here = |error: ReadError| error.at(Position::Line(number));
        let comment = fields::comment(line);
        comment_bytes += comment.map_or(0, |_| line.len());
        // To try a line as a header is slow, and a header in a comment stands near the top.
        let may_be_header = comment.is_none() || comment_bytes <= limits::LINE_BYTES;
        if may_be_header && let Some(header) = Header::parse(line, &mut splitter).map_err(here)? {
            return Ok(Content::Table(lines, header));
        } else if let Some(comment) = comment {
            records::check_version(comment).map_err(here)?;
            commented = true;
            let note =
                comment.trim().strip_prefix(NOTE).filter(|_| notes.len() < limits::TITLE_LINES);
            notes.extend(note.map(|note| unescape(note).into_owned()));
        } else if records::is_record(line) {
            if let Some((number, title)) = first_misspelt {
                return Err(records::unknown_kind(&title).at(Position::Line(number)));
            }
            lines.put_back();
            return Ok(Content::Records { lines, notes });
        } else {
            let first =
                if records::is_misspelt(line) { &mut first_misspelt } else { &mut first_title };
            first.get_or_insert_with(|| (number, line.to_owned()));
            (titles, title_bytes) = (titles + 1, title_bytes + line.len());
            if titles > limits::TITLE_LINES || title_bytes > limits::LINE_BYTES {
                break;
            }
        }
    }
    match first_misspelt.or(first_title) {
        Some((number, title)) => Err(ReadError::new(
            Cause::UnknownFormat,
            format!(
                "{} is neither a record such as `a ID BYTES` nor the header `id,lower,upper,size`, \
                 and this is no PyTorch snapshot or profiler trace",
                quote(&title)
            ),
        )
        .at(Position::Line(number))),
        // What a recording of a program that allocated nothing looks like.
        None if commented => Ok(Content::Records { lines, notes }),
        None => Err(ReadError::new(Cause::UnknownFormat, "the file is empty")),
    }
}

//! One record of a trace or journal, and how it is written. A label reads back as it was written,
//! whatever it holds, and never breaks its line.

use std::borrow::Cow;
use std::fmt::{self, Write};

use restow::{Event, HandleId};

use crate::limits;

/// The version of the format that files start in.
pub(crate) const VERSION: u64 = 2;
/// The version that has packed copies, and the latest that is read. A journal turns to it only at its
/// first packed copy, so that earlier readers can open any other.
pub(crate) const PACKING_VERSION: u64 = 3;

/// What starts a comment that is for whoever looks at a journal's map.
pub(crate) const NOTE: &str = "note: ";

/// The note of a recording whose allocations never move.
pub(crate) const STABLE_NOTE: &str = "recorded with the stable layout";

/// Where an allocation lies in a driver allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) page: u64,
    pub(crate) offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    Allocate {
        id: u64,
        size: u64,
        place: Option<Place>,
        label: Option<&'a str>,
    },
    Free(u64),
    Bind(u64),
    Unbind(u64),
    Step,
    Cleanup,
    Move(u64, Place),
    Back(Place, u64),
    Unback(Place, u64),
    /// From the first place to the second, this many bytes.
    Lend(Place, Place, u64),
    CopyToHost(u64),
    Evict(u64),
    Fetch(u64, Place),
    /// A packed copy of this id, with this many bytes, now lies here.
    Keep(u64, u64, Place),
    /// The packed copy of this id is gone.
    Discard(u64),
    Operation {
        reads: &'a [u64],
        writes: &'a [u64],
    },
}

impl<'a> Record<'a> {
    /// The record of a manager's event, with the ids that `name` gives its handles. `None` if the
    /// format has none for it. An operation's ids are kept in `operands`.
    pub(crate) fn of(
        event: &Event<'a>,
        mut name: impl FnMut(HandleId) -> u64,
        operands: &'a mut Vec<u64>,
    ) -> Option<Self> {
        let at = |page, offset| Place { page, offset };
        Some(match *event {
            Event::Allocated { id, size, page, offset, label, .. } => {
                Self::Allocate { id: name(id), size, place: Some(at(page, offset)), label }
            }
            Event::Freed { id, .. } => Self::Free(name(id)),
            Event::Bound { id, .. } => Self::Bind(name(id)),
            Event::Unbound { id, .. } => Self::Unbind(name(id)),
            Event::Moved { id, page, offset, .. } => Self::Move(name(id), at(page, offset)),
            Event::Backed { page, offset, size, .. } => Self::Back(at(page, offset), size),
            Event::Unbacked { page, offset, size, .. } => Self::Unback(at(page, offset), size),
            Event::Lent { from_page, from_offset, page, offset, size, .. } => {
                Self::Lend(at(from_page, from_offset), at(page, offset), size)
            }
            Event::CopiedToHost { id, .. } => Self::CopyToHost(name(id)),
            Event::Evicted { id, .. } => Self::Evict(name(id)),
            Event::Fetched { id, page, offset, .. } => Self::Fetch(name(id), at(page, offset)),
            Event::Packed { id, size, page, offset, .. } => {
                Self::Keep(name(id), size, at(page, offset))
            }
            Event::PackedFreed { id, .. } => Self::Discard(name(id)),
            Event::Operation { reads, writes, .. } => {
                operands.clear();
                operands.extend(reads.iter().chain(writes).copied().map(name));
                let (reads, writes) = operands.split_at(reads.len());
                Self::Operation { reads, writes }
            }
            Event::Step => Self::Step,
            Event::Cleanup => Self::Cleanup,
            _ => return None,
        })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.page, self.offset)
    }
}

impl fmt::Display for Record<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Allocate { id, size, place, label } => {
                write!(f, "a {id} {size}")?;
                if let Some(place) = place {
                    write!(f, " {place}")?;
                }
                match label {
                    Some(label) if !label.is_empty() => write!(f, " # {}", Escaped(label)),
                    _ => Ok(()),
                }
            }
            Self::Free(id) => write!(f, "f {id}"),
            Self::Bind(id) => write!(f, "p {id}"),
            Self::Unbind(id) => write!(f, "u {id}"),
            Self::Step => f.write_str("s"),
            Self::Cleanup => f.write_str("c"),
            Self::Move(id, place) => write!(f, "m {id} {place}"),
            Self::Back(place, size) => write!(f, "+ {place} {size}"),
            Self::Unback(place, size) => write!(f, "- {place} {size}"),
            Self::Lend(from, to, size) => write!(f, "t {from} {to} {size}"),
            Self::CopyToHost(id) => write!(f, "h {id}"),
            Self::Evict(id) => write!(f, "e {id}"),
            Self::Fetch(id, place) => write!(f, "i {id} {place}"),
            Self::Keep(id, size, place) => write!(f, "k {id} {size} {place}"),
            Self::Discard(id) => write!(f, "d {id}"),
            Self::Operation { reads, writes } => {
                f.write_str("o")?;
                reads.iter().try_for_each(|id| write!(f, " {id}"))?;
                f.write_str(" >")?;
                writes.iter().try_for_each(|id| write!(f, " {id}"))
            }
        }
    }
}

/// Text for a comment, with `\u{HEX}` for each character that a reader would lose or act on.
pub(crate) struct Escaped<'a>(pub(crate) &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = &self.0[..self.0.floor_char_boundary(limits::LABEL_BYTES)];
        for (at, c) in text.char_indices() {
            let at_an_end = at == 0 || at + c.len_utf8() == text.len();
            if c.is_control()
                || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}')
                || (c.is_whitespace() && at_an_end)
                || text[at..].starts_with("\\u{")
            {
                write!(f, "{}", c.escape_unicode())?;
            } else {
                f.write_char(c)?;
            }
        }
        Ok(())
    }
}

/// Undoes [`Escaped`]. Any other backslash stands for itself, as in a Windows path.
pub(crate) fn unescape(text: &str) -> Cow<'_, str> {
    let Some((first, rest)) = text.split_once("\\u{") else { return text.into() };
    let mut plain = first.to_owned();
    for piece in rest.split("\\u{") {
        let escape = piece.split_once('}').and_then(|(hex, tail)| {
            Some((char::from_u32(u32::from_str_radix(hex, 16).ok()?)?, tail))
        });
        match escape {
            Some((c, tail)) => {
                plain.push(c);
                plain.push_str(tail);
            }
            None => plain.extend(["\\u{", piece]),
        }
    }
    plain.into()
}

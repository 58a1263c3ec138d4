//! The header of a lifetime table: which column is where, under the names that minimalloc knows.

use super::cells::Cells;
use super::fields::SEPARATORS;
use crate::ReadError;
use crate::error::quote;

#[derive(Clone, Copy)]
pub(super) enum Column {
    Lower,
    Upper,
    Size,
    Id,
    Label,
    Gaps,
}

/// The names of each [`Column`]. The first that a header has counts.
const NAMES: [&[&str]; 6] = [
    &["lower", "start", "begin"],
    &["upper", "end"],
    &["size"],
    &["id", "bufferid", "buffer"],
    &["label"],
    &["gaps"],
];

/// The first three columns must be there.
const REQUIRED: usize = 3;

pub(crate) struct Header {
    /// `None` stands for any run of white space.
    pub(super) separator: Option<char>,
    /// The name of each cell, as [`column_name`] gives it.
    names: Vec<String>,
    /// Where each [`Column`] is.
    positions: [Option<usize>; NAMES.len()],
}

impl Header {
    /// The header that this line is, if it is one.
    pub(super) fn parse(line: &str, splitter: &mut Cells) -> Result<Option<Self>, ReadError> {
        // NumPy writes its header as a comment. Only one that is all names counts, since a trace's
        // comment may well speak of lower and upper sizes.
        let comment =
            line.trim_start().strip_prefix('#').filter(|rest| !rest.starts_with(SEPARATORS));
        let line = comment.unwrap_or(line);
        for separator in SEPARATORS.map(Some).into_iter().chain([None]) {
            let Ok(cells) = splitter.split(line, separator) else { continue };
            let names: Vec<_> = cells.map(column_name).collect();
            let find = |wanted: &&str| names.iter().position(|name| name == wanted);
            let positions = NAMES.map(|known| known.iter().find_map(find));
            let found = positions.iter().flatten().count();
            // Words apart by spaces may be a title that mentions the columns.
            let prose = comment.is_some() || separator.is_none();
            let other_words = if comment.is_some() { 0 } else { 2 };
            if found < REQUIRED || (prose && names.len() > found + other_words) {
                continue;
            }
            if let Some(missing) = positions[..REQUIRED].iter().position(Option::is_none) {
                // `start` and `end` are everyday words: with no size, they make no header.
                if prose && ["lower", "upper"].iter().all(|name| find(name).is_none()) {
                    continue;
                }
                return Err(ReadError::malformed(format!(
                    "the header has no `{}`: it needs `id,lower,upper,size`",
                    NAMES[missing][0]
                )));
            }
            let mut used = positions.iter().flatten().map(|&at| &names[at]);
            if let Some(name) = used.find(|used| names.iter().filter(|n| n == used).count() > 1) {
                return Err(ReadError::malformed(format!("the header has `{name}` twice")));
            }
            return Ok(Some(Self { separator, names, positions }));
        }
        Ok(None)
    }

    /// Whether a row is this header again, as in tables that were joined.
    pub(super) fn is_repeated_by(&self, cells: &[&str]) -> bool {
        cells.len() == self.width()
            && cells.iter().zip(&self.names).all(|(cell, name)| column_name(cell) == *name)
    }

    pub(super) fn width(&self) -> usize {
        self.names.len()
    }

    pub(super) fn position(&self, column: Column) -> Option<usize> {
        self.positions[column as usize]
    }

    /// What this table calls the column.
    pub(super) fn name(&self, column: Column) -> &str {
        self.position(column).map_or("", |at| &self.names[at])
    }

    /// Whether a buffer is still live at its last time. To minimalloc, that is what `end` means.
    pub(super) fn includes_end(&self) -> bool {
        self.name(Column::Upper) == "end"
    }

    /// Tells the user how the columns were taken, and which were not.
    pub(super) fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.includes_end() {
            notes.push(
                "a buffer is taken to be still live at `end`, as minimalloc does. \
                 If it is not, name the column `upper`"
                    .into(),
            );
        }
        let unread = (0..self.width()).filter(|&at| !self.positions.contains(&Some(at)));
        let unread: Vec<_> = unread.map(|at| &*self.names[at]).filter(|n| !n.is_empty()).collect();
        if !unread.is_empty() {
            let names: Vec<_> = unread.iter().take(64).map(|name| quote(name)).collect();
            let mut note = format!("these columns are left out: {}", names.join(", "));
            if unread.contains(&"alignment") {
                note += ". Every allocation gets the device's own alignment";
            }
            notes.push(note);
        }
        notes
    }
}

/// Keeps the letters and digits, in lower case. A unit other than bytes stays in the name, so that
/// such a column is not found.
pub(super) fn column_name(cell: &str) -> String {
    let name: String = cell.to_lowercase().chars().filter(|c| c.is_alphanumeric()).collect();
    if matches!(&*name, "sizebytes" | "sizeinbytes" | "sizeb") { "size".into() } else { name }
}

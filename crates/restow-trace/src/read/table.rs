//! The reader of lifetime tables: a buffer a row, alive from `lower` up to but not at `upper`.
//!
//! At any one time the frees come first, then the allocations in the order of their ids, so a table
//! with numbers for ids gives the same trace however its rows are sorted.

use std::collections::HashMap;

use super::fields::{self, Cells, OpenQuote, SEPARATORS};
use super::text::Lines;
use crate::error::quote;
use crate::line::Record;
use crate::trace::Builder;
use crate::{Format, Position, ReadError, Trace, limits};

const COLUMNS: [&str; 5] = ["lower", "upper", "size", "id", "label"];

/// The first three of [`COLUMNS`] must be there.
const REQUIRED: usize = 3;

#[derive(PartialEq)]
pub(crate) struct Header {
    separator: Option<char>,
    /// Where each of [`COLUMNS`] is.
    columns: [Option<usize>; COLUMNS.len()],
    width: usize,
}

impl Header {
    /// The header that this line is, if it is one.
    pub(super) fn parse(line: &str) -> Result<Option<Self>, ReadError> {
        // NumPy writes its header as a comment. Only one that is all names counts, since a trace's
        // comment may well speak of lower and upper sizes.
        let comment =
            line.trim_start().strip_prefix('#').filter(|rest| !rest.starts_with(SEPARATORS));
        let line = comment.unwrap_or(line);
        for separator in SEPARATORS.map(Some).into_iter().chain([None]) {
            let names: Vec<_> = Cells::new(line, separator).flatten().map(column_name).collect();
            let find = |column: &str| names.iter().position(|name| name == column);
            let columns = COLUMNS.map(find);
            let found = columns.iter().flatten().count();
            let missing = COLUMNS[..REQUIRED].iter().find(|column| find(column).is_none());
            // Words apart by spaces may be a title that mentions the columns.
            let prose = comment.is_some() || separator.is_none();
            if found < REQUIRED
                || (prose && names.len() > found + usize::from(comment.is_none()) * 2)
            {
                continue;
            }
            if let Some(column) = missing {
                let message =
                    format!("the header has no `{column}`: it needs `id,lower,upper,size`");
                return Err(ReadError::malformed(message));
            }
            let twice = |column: &&&str| names.iter().filter(|name| name == *column).count() > 1;
            if let Some(column) = COLUMNS.iter().find(twice) {
                return Err(ReadError::malformed(format!("the header has `{column}` twice")));
            }
            return Ok(Some(Self { separator, columns, width: names.len() }));
        }
        Ok(None)
    }
}

/// A unit other than bytes stays in the name, so that such a column is not found.
fn column_name(cell: &str) -> String {
    let name: String = cell.to_lowercase().chars().filter(|c| c.is_alphanumeric()).collect();
    if matches!(&*name, "sizebytes" | "sizeinbytes" | "sizeb") { "size".into() } else { name }
}

struct Row {
    line: u64,
    id: Id,
    lower: i128,
    upper: i128,
    size: u64,
    label: Option<Box<str>>,
}

#[derive(PartialEq, Eq, Hash)]
enum Id {
    Number(u64),
    Name(Box<str>),
}

pub(super) fn read(mut lines: Lines<'_>, header: &Header) -> Result<Trace, ReadError> {
    let mut rows = Vec::new();
    let (mut text, mut notes, mut sum) = (String::new(), Vec::new(), 0);
    while let Some((number, line)) = lines.next()? {
        if fields::is_blank(line) {
            continue;
        }
        line.clone_into(&mut text);
        let here = |error: ReadError| error.at(Position::Line(number));
        let is_comment = fields::comment(line).is_some();
        if !is_comment {
            close_quotes(&mut text, &mut lines, header).map_err(here)?;
        }
        if is_total(&text, header, sum) {
            notes = vec![format!(
                "line {number} is taken for the total of the rows above, and left out"
            )];
            continue;
        }
        match parse_row(&text, header, number) {
            // `#7` may be an id, but `# 7,0,1,64` is a row commented out.
            Ok(_) if text.trim_start().starts_with("# ") => {}
            Ok(row) => {
                sum += u128::from(row.size);
                rows.push(row);
            }
            Err(_) if is_comment => {}
            // Tables that were joined repeat their header.
            Err(_) if Header::parse(&text).map_err(here)?.as_ref() == Some(header) => {}
            Err(error) => return Err(here(error)),
        }
        if rows.len() > limits::EVENTS / 2 {
            return Err(here(ReadError::limit(limits::EVENTS, "events")));
        }
    }
    let mut trace = order(&rows)?;
    trace.notes = notes;
    Ok(trace)
}

/// Whether a row calls itself a total, and its size is the sum of those above it.
fn is_total(text: &str, header: &Header, sum: u128) -> bool {
    let cells = || Cells::new(text, header.separator).flatten();
    let size = header.columns[2].and_then(|at| cells().nth(at));
    let size = size.and_then(|size| fields::unsigned(size, "", header.separator).ok());
    size.is_some_and(|size| u128::from(size) == sum)
        && cells()
            .any(|cell| matches!(&*column_name(cell), "total" | "totals" | "grandtotal" | "sum"))
}

/// Appends lines to a row whose quoted cell holds line breaks.
fn close_quotes(
    text: &mut String,
    lines: &mut Lines<'_>,
    header: &Header,
) -> Result<(), ReadError> {
    let mut open =
        text.contains('"') && Cells::new(text, header.separator).any(|cell| cell.is_err());
    while open {
        let (_, line) = lines.next()?.ok_or(OpenQuote)?;
        open ^= line.matches('"').count() % 2 == 1;
        text.extend(["\n", line]);
        if text.len() > limits::LINE_BYTES {
            return Err(OpenQuote.into());
        }
    }
    Ok(())
}

fn parse_row(text: &str, header: &Header, line: u64) -> Result<Row, ReadError> {
    let mut cells = [None; COLUMNS.len()];
    let mut width = 0;
    for cell in Cells::new(text, header.separator) {
        let cell = cell?;
        if let Some(column) = header.columns.iter().position(|&at| at == Some(width)) {
            cells[column] = Some(cell);
        } else if width >= header.width && !cell.is_empty() {
            return Err(ReadError::malformed(format!(
                "the row has more cells than the header's {}: {} is in no column",
                header.width,
                quote(cell)
            )));
        }
        width += 1;
    }
    // With no separator to keep their places, the cells after an empty one would shift.
    let shifted = header.separator.is_none() && width < header.width;
    let [Some(lower), Some(upper), Some(size), id, label] = cells else {
        return Err(cut_off(width, header));
    };
    if shifted || (id.is_none() && header.columns[REQUIRED].is_some()) {
        return Err(cut_off(width, header));
    }
    let lower = fields::integer(lower, "lower", header.separator)?;
    let upper = fields::integer(upper, "upper", header.separator)?;
    let size = fields::unsigned(size, "the size", header.separator)?;
    if upper <= lower {
        return Err(ReadError::malformed(format!(
            "upper {upper} is not above lower {lower}: a buffer lives from lower up to, but not at, upper"
        )));
    }
    let text = |cell: &str| cell.replace("\"\"", "\"").into_boxed_str();
    let id = match id {
        None => Id::Number(line),
        Some("") => return Err(ReadError::malformed("the id is missing")),
        Some(id) => fields::unsigned(id, "the id", header.separator)
            .map_or_else(|_| Id::Name(text(id)), Id::Number),
    };
    Ok(Row {
        line,
        id,
        lower,
        upper,
        size,
        label: label.filter(|label| !label.is_empty()).map(text),
    })
}

fn cut_off(width: usize, header: &Header) -> ReadError {
    ReadError::malformed(format!("the row is cut off: it has {width} of {} cells", header.width))
}

fn order(rows: &[Row]) -> Result<Trace, ReadError> {
    // Names become labels, and then every id is numbered in the order that it first appears.
    let named = rows.iter().any(|row| matches!(row.id, Id::Name(_)));
    let mut numbers = HashMap::new();
    let mut events = Vec::with_capacity(2 * rows.len());
    for (index, row) in rows.iter().enumerate() {
        let next = numbers.len() as u64;
        let id = match row.id {
            Id::Number(id) if !named => id,
            _ => *numbers.entry(&row.id).or_insert(next),
        };
        events.extend([(row.lower, true, id, index as u32), (row.upper, false, id, index as u32)]);
    }
    events.sort_unstable();
    let mut builder = Builder::default();
    for (_, allocates, id, index) in events {
        let row = &rows[index as usize];
        let name = if let Id::Name(name) = &row.id { Some(&**name) } else { None };
        let label = row.label.as_deref().or(name);
        let record = match allocates {
            true => Record::Allocate { id, size: row.size, place: None, label },
            false => Record::Free(id),
        };
        builder.push(record, row.line).map_err(|error| {
            let error = match &row.id {
                _ if error.cause() != crate::Cause::Inconsistent => error,
                Id::Name(name) => shared_id(&quote(name)),
                Id::Number(id) => shared_id(&id.to_string()),
            };
            error.at(Position::Line(row.line))
        })?;
    }
    Ok(builder.finish(Format::Table))
}

fn shared_id(id: &str) -> ReadError {
    ReadError::inconsistent(format!("id {id} is also on another row that is live at the same time"))
}

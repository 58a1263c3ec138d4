//! The reader of lifetime tables: a buffer a row, alive from `lower` up to but not at `upper`.
//!
//! At any one time the frees come first, then the allocations in the order of their ids, so a table
//! with numbers for ids gives the same trace however its rows are sorted.

use std::collections::HashMap;

use super::cells::{Cells, OpenQuote};
use super::fields;
use super::header::{Column, Header, column_name};
use super::text::Lines;
use crate::error::quote;
use crate::line::Record;
use crate::trace::Builder;
use crate::{Format, Position, ReadError, Trace, limits};

struct Row {
    line: u64,
    id: Id,
    size: u64,
    /// The times at which it holds memory: one span, unless it has gaps.
    spans: Vec<Span>,
    label: Option<Box<str>>,
}

#[derive(Clone, Copy)]
struct Span {
    lower: i128,
    upper: i128,
    size: u64,
}

#[derive(PartialEq, Eq, Hash)]
enum Id {
    Number(u64),
    Name(Box<str>),
}

pub(super) fn read(mut lines: Lines<'_>, header: &Header) -> Result<Trace, ReadError> {
    let (mut rows, mut spans) = (Vec::new(), 0);
    let (mut text, mut splitter) = (String::new(), Cells::default());
    let (mut sum, mut total_line) = (0, None);
    while let Some((number, line)) = lines.next()? {
        if fields::is_blank(line) {
            continue;
        }
        line.clone_into(&mut text);
        let here = |error: ReadError| error.at(Position::Line(number));
        let is_comment = fields::comment(line).is_some();
        if !is_comment && text.contains('"') && splitter.split(&text, header.separator).is_err() {
            close_quote(&mut text, &mut lines).map_err(here)?;
        }
        let cells: Vec<_> = match splitter.split(&text, header.separator) {
            Ok(cells) => cells.collect(),
            Err(_) if is_comment => continue,
            Err(open) => return Err(here(open.into())),
        };
        if is_total(&cells, header, sum) {
            total_line = Some(number);
            continue;
        }
        match parse_row(&cells, header, number) {
            // `#7` may be an id, but `# 7,0,1,64` is a row commented out.
            Ok(_) if text.trim_start().starts_with("# ") => {}
            Ok(row) => {
                sum += u128::from(row.size);
                spans += row.spans.len().max(1);
                rows.push(row);
            }
            Err(_) if is_comment => {}
            // Tables that were joined repeat their header.
            Err(_) if Header::parse(&text).map_err(here)?.as_ref() == Some(header) => {}
            Err(error) => return Err(here(error)),
        }
        if spans > limits::EVENTS / 2 {
            return Err(here(ReadError::limit(limits::EVENTS, "events")));
        }
    }
    let mut trace = order(&rows)?;
    trace.notes = header.notes();
    trace.notes.extend(total_line.map(|number| {
        format!("line {number} is taken for the total of the rows above, and left out")
    }));
    Ok(trace)
}

/// Whether a row calls itself a total, and its size is the sum of those above it.
fn is_total(cells: &[&str], header: &Header, sum: u128) -> bool {
    let size = header.position(Column::Size).and_then(|at| cells.get(at));
    let size = size.and_then(|size| fields::unsigned(size, "", header.separator).ok());
    size.is_some_and(|size| u128::from(size) == sum)
        && cells
            .iter()
            .any(|cell| matches!(&*column_name(cell), "total" | "totals" | "grandtotal" | "sum"))
}

/// Appends lines to a row whose quoted cell holds line breaks.
fn close_quote(text: &mut String, lines: &mut Lines<'_>) -> Result<(), ReadError> {
    while text.len() <= limits::LINE_BYTES {
        let (_, line) = lines.next()?.ok_or(OpenQuote)?;
        text.extend(["\n", line]);
        if line.matches('"').count() % 2 == 1 {
            return Ok(());
        }
    }
    Err(OpenQuote.into())
}

fn parse_row(cells: &[&str], header: &Header, line: u64) -> Result<Row, ReadError> {
    if let Some(cell) = cells.iter().skip(header.width()).find(|cell| !cell.is_empty()) {
        return Err(ReadError::malformed(format!(
            "the row has more cells than the header's {}: {} is in no column",
            header.width(),
            quote(cell)
        )));
    }
    let cut_off = || {
        let (width, whole) = (cells.len(), header.width());
        ReadError::malformed(format!("the row is cut off: it has {width} of {whole} cells"))
    };
    // With no separator to keep their places, the cells after an empty one would shift.
    if header.separator.is_none() && cells.len() < header.width() {
        return Err(cut_off());
    }
    let cell = |column| header.position(column).and_then(|at| cells.get(at).copied());
    let required = |column| cell(column).ok_or_else(cut_off);
    let (lower, upper) = (required(Column::Lower)?, required(Column::Upper)?);
    let size = required(Column::Size)?;
    let id = header.position(Column::Id).map(|_| required(Column::Id)).transpose()?;

    let lower = fields::integer(lower, header.name(Column::Lower), header.separator)?;
    let upper = fields::integer(upper, header.name(Column::Upper), header.separator)?;
    let size = fields::unsigned(size, "the size", header.separator)?;
    let life = Span { lower, upper: upper + i128::from(header.includes_end()), size };
    if life.upper <= life.lower {
        return Err(ReadError::malformed(match header.includes_end() {
            true => format!("end {upper} is before {} {lower}", header.name(Column::Lower)),
            false => format!(
                "upper {upper} is not above lower {lower}: a buffer lives from lower up to, but not at, upper"
            ),
        }));
    }
    let id = match id {
        None => Id::Number(line),
        Some("") => return Err(ReadError::malformed("the id is missing")),
        Some(id) => fields::unsigned(id, "the id", header.separator)
            .map_or_else(|_| Id::Name(id.into()), Id::Number),
    };
    let spans = cut_gaps(life, cell(Column::Gaps).unwrap_or_default(), header)?;
    let label = cell(Column::Label).filter(|label| !label.is_empty()).map(Box::from);
    Ok(Row { line, id, size, spans, label })
}

/// What is left of a buffer's life without its gaps.
fn cut_gaps(life: Span, gaps: &str, header: &Header) -> Result<Vec<Span>, ReadError> {
    let (mut spans, mut lower) = (Vec::with_capacity(1), life.lower);
    for text in gaps.split_whitespace() {
        let refuse = |why| ReadError::malformed(format!("the gap {} {why}", quote(text)));
        let mut gap =
            parse_gap(text).ok_or_else(|| refuse("is not `FROM-TO` or `FROM-TO@LOW:HIGH`"))?;
        gap.upper += i128::from(header.includes_end());
        if gap.lower < lower || gap.upper < gap.lower || gap.upper > life.upper {
            return Err(refuse("is out of order, or outside the buffer's life"));
        } else if gap.size > life.size {
            return Err(refuse("keeps more bytes than the buffer has"));
        }
        spans.push(Span { lower, upper: gap.lower, ..life });
        spans.extend(Some(gap).filter(|gap| gap.size > 0));
        lower = gap.upper;
    }
    spans.push(Span { lower, ..life });
    spans.retain(|span| span.lower < span.upper);
    Ok(spans)
}

/// `3-5` holds nothing from time 3 to 5, and `3-5@0:64` holds only the bytes from 0 to 64.
fn parse_gap(text: &str) -> Option<Span> {
    let pair = |text: &str, mark| {
        let (first, second) = text.split_once(mark)?;
        Some((first.parse::<u64>().ok()?, second.parse::<u64>().ok()?))
    };
    let (times, window) = text.split_once('@').unwrap_or((text, "0:0"));
    let ((lower, upper), (low, high)) = (pair(times, '-')?, pair(window, ':')?);
    Some(Span { lower: lower.into(), upper: upper.into(), size: high.checked_sub(low)? })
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
        for &Span { lower, upper, size } in &row.spans {
            events.push((lower, true, id, index as u32, size));
            events.push((upper, false, id, index as u32, size));
        }
    }
    events.sort_unstable();
    let mut builder = Builder::default();
    for (_, allocates, id, index, size) in events {
        let row = &rows[index as usize];
        let name = if let Id::Name(name) = &row.id { Some(&**name) } else { None };
        let label = row.label.as_deref().or(name);
        let record = match allocates {
            true => Record::Allocate { id, size, place: None, label },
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

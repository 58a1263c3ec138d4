//! The reader of lifetime tables: a buffer a row, alive from `lower` up to but not at `upper`.
//!
//! At any one time the frees come first, then the allocations in the order of their ids, so a table
//! with numbers for ids gives the same trace however its rows are sorted.

use std::collections::HashMap;

use super::cells::{Cells, OpenQuote};
use super::fields;
use super::header::{Column, Header, column_name};
use super::text::Lines;
use crate::builder::Builder;
use crate::error::quote;
use crate::labels::{Label, Labels};
use crate::limits::Limit;
use crate::line::Record;
use crate::{Format, Position, ReadError, Trace, limits};

struct Row {
    line: u32,
    id: Id,
    label: Label,
}

/// A time for which a buffer holds memory. Its life is one span, unless it has gaps.
#[derive(Clone, Copy)]
struct Span {
    lower: i128,
    upper: i128,
    size: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Id {
    Number(u64),
    /// The number of the name among the labels.
    Name(u32),
}

/// The start or the end of a span. The fields are in the order that events are sorted by.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Event {
    time: i128,
    allocates: bool,
    id: u64,
    row: u32,
    size: u64,
}

pub(super) fn read(mut lines: Lines<'_>, header: &Header) -> Result<Trace, ReadError> {
    let allowance = lines.allowance;
    let mut builder = Builder::new(allowance);
    let (mut rows, mut events, mut spans) = (Vec::new(), Vec::new(), Vec::new());
    let (mut text, mut splitter) = (String::new(), Cells::default());
    let (mut sum, mut total_line, mut counted) = (0, None, 0);
    while let Some((number, line)) = lines.next_skipping_empty()? {
        if fields::is_blank(line) {
            continue;
        }
        let here = |error: ReadError| error.at(Position::Line(number));
        counted += 1;
        allowance.check(Limit::ROWS, counted).map_err(here)?;
        // `#7` may be an id, but `# 7,0,1,64` is a row commented out.
        if line.trim_start().starts_with("# ") {
            continue;
        }
        line.clone_into(&mut text);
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
        let (row, size) = match parse_row(&cells, header, number, &mut builder.labels, &mut spans) {
            Ok(parsed) => parsed,
            Err(error) if is_comment && error.cause() != crate::Cause::Limit => continue,
            Err(_) if header.is_repeated_by(&cells) => continue,
            Err(error) => return Err(here(error)),
        };
        sum += u128::from(size);
        counted += spans.len().saturating_sub(1) as u64;
        allowance.check(Limit::ROWS, counted).map_err(here)?;
        for &Span { lower, upper, size } in &spans {
            let event =
                |time, allocates| Event { time, allocates, id: 0, row: rows.len() as u32, size };
            events.extend([event(lower, true), event(upper, false)]);
        }
        rows.push(row);
    }
    let mut trace = order(&rows, events, builder)?;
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

/// Gives the row and its size, and leaves its spans in `spans`.
fn parse_row(
    cells: &[&str],
    header: &Header,
    line: u64,
    labels: &mut Labels,
    spans: &mut Vec<Span>,
) -> Result<(Row, u64), ReadError> {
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
        Some(id) => match fields::unsigned(id, "the id", header.separator) {
            Ok(number) => Id::Number(number),
            Err(_) => Id::Name(labels.number(id)?),
        },
    };
    cut_gaps(life, cell(Column::Gaps).unwrap_or_default(), header, spans)?;
    let label = labels.label(cell(Column::Label).unwrap_or_default())?;
    Ok((Row { line: line as u32, id, label }, size))
}

/// Leaves in `spans` what remains of a buffer's life without its gaps.
fn cut_gaps(
    life: Span,
    gaps: &str,
    header: &Header,
    spans: &mut Vec<Span>,
) -> Result<(), ReadError> {
    spans.clear();
    let mut lower = life.lower;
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
    Ok(())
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

fn order(rows: &[Row], mut events: Vec<Event>, mut builder: Builder) -> Result<Trace, ReadError> {
    let ids = number_ids(rows);
    events.iter_mut().for_each(|event| event.id = ids[event.row as usize]);
    events.sort_unstable();
    for Event { allocates, id, row, size, .. } in events {
        let row = &rows[row as usize];
        let name = if let Id::Name(name) = row.id { Some(name) } else { None };
        let added = match allocates {
            true => builder.allocate(id, size, row.label.or(name), row.line.into()),
            false => builder.push(Record::Free(id), row.line.into()),
        };
        added.map_err(|error| {
            let error = match row.id {
                _ if error.cause() != crate::Cause::Inconsistent => error,
                Id::Name(name) => shared_id(&quote(builder.labels.text(name))),
                Id::Number(id) => shared_id(&id.to_string()),
            };
            error.at(Position::Line(row.line.into()))
        })?;
    }
    Ok(builder.finish(Format::Table))
}

/// The id of each row in the trace. If any id is a name, all are numbered as they first appear.
fn number_ids(rows: &[Row]) -> Vec<u64> {
    let named = rows.iter().any(|row| matches!(row.id, Id::Name(_)));
    let mut numbers = HashMap::new();
    let number = |row: &Row| match row.id {
        Id::Number(id) if !named => id,
        id => {
            let next = numbers.len() as u64;
            *numbers.entry(id).or_insert(next)
        }
    };
    rows.iter().map(number).collect()
}

fn shared_id(id: &str) -> ReadError {
    ReadError::inconsistent(format!("id {id} is also on another row that is live at the same time"))
}

//! The reader of restow traces and journals, a record a line.

use super::cells::Cells;
use super::fields::{self, SEPARATORS};
use super::text::Lines;
use crate::error::quote;
use crate::line::{PACKING_VERSION, Place, Record, unescape};
use crate::{Cause, Format, Position, ReadError};

/// Each kind of record, its form, and the names of its numbers.
const KINDS: [(&str, &str, &[&str]); 16] = [
    ("a", "a ID BYTES", &["the id", "the size", "the page", "the offset"]),
    ("f", "f ID", &["the id"]),
    ("p", "p ID", &["the id"]),
    ("u", "u ID", &["the id"]),
    ("s", "s", &[]),
    ("c", "c", &[]),
    ("o", "o READS > WRITES", &[]),
    ("m", "m ID PAGE OFFSET", &["the id", "the page", "the offset"]),
    ("+", "+ PAGE OFFSET BYTES", &["the page", "the offset", "the size"]),
    ("-", "- PAGE OFFSET BYTES", &["the page", "the offset", "the size"]),
    (
        "t",
        "t PAGE OFFSET PAGE OFFSET BYTES",
        &["the page", "the offset", "the second page", "the second offset", "the size"],
    ),
    ("h", "h ID", &["the id"]),
    ("e", "e ID", &["the id"]),
    ("i", "i ID PAGE OFFSET", &["the id", "the page", "the offset"]),
    ("k", "k ID BYTES PAGE OFFSET", &["the id", "the size", "the page", "the offset"]),
    ("d", "d ID", &["the id"]),
];

/// Hands each record and its line number to `sink`, and each comment's text to `on_comment`. Says
/// whether the records made a journal.
pub(crate) fn read(
    mut lines: Lines<'_>,
    mut sink: impl FnMut(Record<'_>, u64) -> Result<(), ReadError>,
    mut on_comment: impl FnMut(&str),
) -> Result<Format, ReadError> {
    let (mut format, mut splitter, mut operands) = (None, Cells::default(), Vec::new());
    while let Some((number, line)) = lines.next_skipping_empty()? {
        let mut take = || {
            if let Some(comment) = fields::comment(line) {
                on_comment(comment);
                return check_version(comment);
            } else if fields::is_blank(line) {
                return Ok(());
            }
            let (text, label) = split_comment(line);
            let label = label.map(unescape);
            let record = parse(&mut splitter, text, label.as_deref(), &mut operands)?;
            if let Record::Allocate { place, .. } = record {
                let this = if place.is_some() { Format::Journal } else { Format::Trace };
                check_same(*format.get_or_insert(this), this)?;
            }
            sink(record, number)
        };
        take().map_err(|error| error.at(Position::Line(number)))?;
    }
    Ok(format.unwrap_or_default())
}

/// A mixture means a record cut off after its size, or a size written as `1 048 576`.
fn check_same(first: Format, this: Format) -> Result<(), ReadError> {
    match (first, this) {
        (Format::Journal, Format::Trace) => Err(ReadError::malformed(
            "the record is cut off: in a journal it is `a ID BYTES PAGE OFFSET`",
        )),
        (Format::Trace, Format::Journal) => Err(ReadError::malformed(
            "too many numbers: the earlier allocations are `a ID BYTES`, with no page and offset",
        )),
        _ => Ok(()),
    }
}

fn split_comment(line: &str) -> (&str, Option<&str>) {
    let Some((text, label)) = line.split_once('#') else { return (line, None) };
    // A spreadsheet quotes the whole cell that holds the comment.
    match (text.strip_suffix('"'), label.trim_end().strip_suffix('"')) {
        (Some(text), Some(label)) if text.matches('"').count() % 2 == 0 => {
            (text, Some(label.trim()))
        }
        _ => (text, Some(label.trim())),
    }
}

/// A record without its padding, and its separator. What follows its letter separates all its
/// cells, so that `a 1 1,048,576` is never taken for four numbers.
fn unpadded(text: &str) -> (&str, Option<char>) {
    let mut text = text.trim();
    // A spreadsheet that took the whole line for one cell may have quoted it, and padded the row.
    let padding = |c: char| c.is_whitespace() || SEPARATORS.contains(&c);
    text = text.trim_matches(padding);
    if let Some(inside) = text.strip_prefix('"').and_then(|text| text.strip_suffix('"'))
        && !inside.contains('"')
    {
        text = inside;
    }
    let after_kind = text.trim_start_matches(|c| !padding(c)).trim_start();
    let separator = after_kind.chars().next().filter(|c| SEPARATORS.contains(c));
    (text, separator)
}

/// The cells of a line that may be a title. Its quotes are dropped first, since they need not pair.
fn words(line: &str) -> Vec<String> {
    let (text, separator) = unpadded(split_comment(line).0);
    let (mut splitter, text) = (Cells::default(), text.replace('"', ""));
    let cells = splitter.split(&text, separator).expect("no quote is left");
    cells.map(String::from).collect()
}

fn kind(word: &str) -> Option<&'static (&'static str, &'static str, &'static [&'static str])> {
    KINDS.iter().find(|(letter, ..)| word.eq_ignore_ascii_case(letter))
}

fn parse<'a>(
    splitter: &mut Cells,
    text: &str,
    label: Option<&'a str>,
    operands: &'a mut Vec<u64>,
) -> Result<Record<'a>, ReadError> {
    let (row, separator) = unpadded(text);
    let mut cells = splitter.split(row, separator)?;
    let word = cells.next().unwrap_or_default();
    let &(letter, form, names) = kind(word).ok_or_else(|| unknown_kind(text))?;
    if letter == "o" {
        return parse_operation(cells, separator, operands);
    }
    let (mut numbers, mut count) = ([0; 5], 0);
    while let Some(cell) = cells.next() {
        // A spreadsheet pads each row to the longest, and may quote the empty cells too.
        if cell.is_empty() && cells.all(str::is_empty) {
            break;
        }
        let too_many = || ReadError::malformed(format!("too many fields: the record is `{form}`"));
        let name = names.get(count).ok_or_else(too_many)?;
        numbers[count] = fields::unsigned(cell, name, separator)?;
        count += 1;
    }
    let place = |page, offset| Place { page, offset };
    Ok(match (letter, &numbers[..count]) {
        ("a", &[id, size]) => Record::Allocate { id, size, place: None, label },
        ("a", &[id, size, page, offset]) => {
            Record::Allocate { id, size, place: Some(place(page, offset)), label }
        }
        ("a", [_, _, _]) => {
            return Err(ReadError::malformed(
                "the record is cut off or has a number too many: it is `a ID BYTES`, or in a \
                 journal `a ID BYTES PAGE OFFSET`",
            ));
        }
        ("f", &[id]) => Record::Free(id),
        ("p", &[id]) => Record::Bind(id),
        ("u", &[id]) => Record::Unbind(id),
        ("s", []) => Record::Step,
        ("c", []) => Record::Cleanup,
        ("m", &[id, page, offset]) => Record::Move(id, place(page, offset)),
        ("+", &[page, offset, size]) => Record::Back(place(page, offset), size),
        ("-", &[page, offset, size]) => Record::Unback(place(page, offset), size),
        ("t", &[from_page, from_offset, page, offset, size]) => {
            Record::Lend(place(from_page, from_offset), place(page, offset), size)
        }
        ("h", &[id]) => Record::CopyToHost(id),
        ("e", &[id]) => Record::Evict(id),
        ("i", &[id, page, offset]) => Record::Fetch(id, place(page, offset)),
        ("k", &[id, size, page, offset]) => Record::Keep(id, size, place(page, offset)),
        ("d", &[id]) => Record::Discard(id),
        _ => return Err(ReadError::malformed(format!("the record is cut off: it is `{form}`"))),
    })
}

fn parse_operation<'a, 'c>(
    cells: impl Iterator<Item = &'c str>,
    separator: Option<char>,
    operands: &'a mut Vec<u64>,
) -> Result<Record<'a>, ReadError> {
    let malformed = || ReadError::malformed("the record is `o READS > WRITES`, with one `>`");
    operands.clear();
    let mut reads = None;
    // The sign needs no space around it.
    for cell in cells {
        for (index, id) in cell.split('>').map(str::trim).enumerate() {
            if index > 0 && reads.replace(operands.len()).is_some() {
                return Err(malformed());
            }
            if !id.is_empty() {
                operands.push(fields::unsigned(id, "an id", separator)?);
            }
        }
    }
    let (reads, writes) = operands.split_at(reads.ok_or_else(malformed)?);
    Ok(Record::Operation { reads, writes })
}

pub(super) fn unknown_kind(line: &str) -> ReadError {
    ReadError::malformed(format!(
        "{} is not a record: one starts with a, f, p, u, s, c, o, m, h, e, i, k, d, t, + or -",
        quote(line.trim())
    ))
}

/// Whether the line is meant as a record, rightly or not. "A trace of my model" is not.
pub(super) fn is_record(line: &str) -> bool {
    let words = words(line);
    let mut cells = words.iter().map(String::as_str);
    // The records of packed copies never come first, so a title may start as they do.
    cells.next().and_then(kind).is_some_and(|(letter, ..)| !matches!(*letter, "k" | "d")) && {
        let first_two: Vec<_> = cells.take(2).collect();
        first_two.is_empty() || first_two.iter().any(|cell| is_numeric(cell))
    }
}

/// Whether the line is a word and numbers, as `alloc 1 100` is. To skip it as a title would lose
/// an event in silence.
pub(super) fn is_misspelt(line: &str) -> bool {
    let cells = words(line);
    cells.len() > 1 && cells[1..].iter().all(|cell| cell.parse::<i128>().is_ok())
}

fn is_numeric(cell: &str) -> bool {
    cell.trim_start_matches(['-', '+']).starts_with(|c: char| c.is_ascii_digit())
}

/// Refuses a version line, such as `restow trace 4`, from a later format.
pub(super) fn check_version(comment: &str) -> Result<(), ReadError> {
    let words = comment.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    if !words.clone().next().is_some_and(|first| first.eq_ignore_ascii_case("restow")) {
        return Ok(());
    }
    let words: Vec<_> = words.take(5).map(str::to_ascii_lowercase).collect();
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    if let ["restow", "trace" | "journal", version]
    | ["restow", "trace" | "journal", "version", version] = words[..]
        && let Ok(version) = version.trim_start_matches('v').parse::<u64>()
        && !(1..=PACKING_VERSION).contains(&version)
    {
        return Err(ReadError::new(
            Cause::Version,
            format!(
                "the file is in version {version} of the format, and this restow reads up to version {PACKING_VERSION}"
            ),
        ));
    }
    Ok(())
}

//! Writes a journal as one HTML page.
//!
//! Text from outside reaches the page only inside one JSON value, which cannot end its element, and
//! the scripts show it only through `textContent`.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, BufWriter, Write};

use crate::journal::Entry;
use crate::line::Place;
use crate::{Event, Journal};

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("style.css");
const SCRIPTS: [&str; 12] = [
    include_str!("dom.js"),
    include_str!("places.js"),
    include_str!("memory.js"),
    include_str!("model.js"),
    include_str!("words.js"),
    include_str!("timeline.js"),
    include_str!("ribbon.js"),
    include_str!("pages.js"),
    include_str!("address.js"),
    include_str!("table.js"),
    include_str!("header.js"),
    include_str!("main.js"),
];

impl Journal {
    /// Writes one HTML page that shows the memory over time, and needs no other file and no
    /// network. Its size is linear in the journal's. The journal's notes stand below `title`.
    /// Buffers and flushes `out`.
    ///
    /// # Errors
    /// Those of `out`.
    pub fn write_map(&self, title: &str, out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        let (head, rest) = PAGE.split_once("<!-- style -->").expect("the page has a mark for it");
        let (body, end) =
            rest.split_once("<!-- scripts -->").expect("the page has a mark for them");
        write!(out, "{head}<style>\n{STYLE}</style>{body}")?;
        write!(out, "<script type=\"application/json\" id=\"data\">{{")?;
        for (key, value) in [
            ("title", script_json(title)?),
            ("notes", script_json(self.trace.notes())?),
            ("failure", script_json(&self.ending.failure)?),
            ("hostBytes", script_json(self.ending.peak_host_bytes)?),
            ("savedBytes", script_json(self.peak_saved_bytes)?),
        ] {
            write!(out, "\"{key}\":{value},")?;
        }
        write!(out, "\"records\":[")?;
        let labels = write_records(self, &mut out)?;
        write!(out, "],\"labels\":{}", script_json(labels)?)?;
        write!(
            out,
            "}}</script>\n<script>\n\"use strict\";\n{}</script>{end}",
            SCRIPTS.join("\n")
        )?;
        out.flush()
    }
}

/// Writes each record as its letter and its numbers, all in one flat array, and gives the labels
/// that they number, of which the first is empty. Allocations go by index.
fn write_records<'a>(journal: &'a Journal, out: &mut impl Write) -> io::Result<Vec<&'a str>> {
    let (mut labels, mut numbers) = (vec![""], HashMap::new());
    let mut events = journal.trace.events();
    let entries = journal.entries.iter().map(|(entry, _)| match entry {
        Entry::Event(_) => (entry, events.next()),
        _ => (entry, None),
    });
    for (nth, (entry, event)) in entries.enumerate() {
        if nth > 0 {
            out.write_all(b",")?;
        }
        match entry {
            Entry::Move(index, place) => write!(out, "\"m\",{index},{}", Where(place))?,
            Entry::CopyToHost(index) => write!(out, "\"h\",{index}")?,
            Entry::Evict(index) => write!(out, "\"e\",{index}")?,
            Entry::Fetch(index, place) => write!(out, "\"i\",{index},{}", Where(place))?,
            Entry::Keep(index, size, place) => {
                write!(out, "\"k\",{index},{size},{}", Where(place))?
            }
            Entry::Discard(index) => write!(out, "\"d\",{index}")?,
            Entry::Back(place, size) => write!(out, "\"+\",{},{size}", Where(place))?,
            Entry::Unback(place, size) => write!(out, "\"-\",{},{size}", Where(place))?,
            Entry::Lend(from, to, size) => {
                write!(out, "\"t\",{},{},{size}", Where(from), Where(to))?
            }
            Entry::Event(place) => match event.expect("each entry has its event") {
                Event::Allocate(allocation) => {
                    let label = allocation.label.map_or(0, |label| {
                        *numbers.entry(label).or_insert_with(|| {
                            labels.push(label);
                            labels.len() - 1
                        })
                    });
                    let place = Where(place.expect("a journal places each allocation"));
                    write!(
                        out,
                        "\"a\",{},{},{place},{label}",
                        Name(allocation.id),
                        allocation.size
                    )?;
                }
                Event::Free(allocation) => write!(out, "\"f\",{}", allocation.index)?,
                Event::Bind(allocation) => write!(out, "\"p\",{}", allocation.index)?,
                Event::Unbind(allocation) => write!(out, "\"u\",{}", allocation.index)?,
                Event::Step => write!(out, "\"s\"")?,
                Event::Cleanup => write!(out, "\"c\"")?,
                Event::Operation(_) => write!(out, "\"o\"")?,
            },
        }
    }
    Ok(labels)
}

/// An id, as a string where JavaScript's numbers would round it.
struct Name(u64);

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 < 1 << f64::MANTISSA_DIGITS { self.0.fmt(f) } else { write!(f, "\"{}\"", self.0) }
    }
}

struct Where(Place);

impl fmt::Display for Where {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", Name(self.0.page), self.0.offset)
    }
}

/// JSON that is safe inside a script element, which only a `<` can end.
fn script_json(value: impl serde::Serialize) -> io::Result<String> {
    Ok(serde_json::to_string(&value)?.replace('<', "\\u003c"))
}

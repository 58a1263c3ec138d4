//! The command line that both programs share.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::error::ErrorKind;
use clap::{Command, arg, value_parser};
use restow_bench::Workload;

/// A part of a program: its name, and what it measures.
pub(crate) type Section = (&'static str, &'static str);

/// What was asked for.
pub(crate) struct Options {
    sections: Vec<&'static str>,
    /// The six traces, and then those that were given, each set with a name.
    pub(crate) traces: Vec<(&'static str, Vec<Workload>)>,
    pub(crate) rounds: usize,
}

impl Options {
    /// Reads the process's arguments. Exits after `--help`, or with status 2 after a bad one.
    pub(crate) fn parse(program: &'static str, sections: &[Section], rounds: usize) -> Self {
        let list: String =
            sections.iter().map(|(name, about)| format!("\n  {name:10} {about}")).collect();
        let mut command = Command::new(program)
            .about("With no section, all run. Traces are measured apart from the six built in.")
            .after_help(format!("Sections:{list}"))
            .arg(
                arg!([WHAT] ... "Sections, and files of traces")
                    .value_parser(value_parser!(PathBuf)),
            )
            .arg(
                arg!(--rounds <N>)
                    .help(format!("How often each timing is made [default: {rounds}]"))
                    .value_parser(RangedU64ValueParser::<usize>::new().range(1..)),
            );
        let matches = command.get_matches_mut();
        let rounds = matches.get_one("rounds").copied().unwrap_or(rounds);
        let mut options = Self { sections: Vec::new(), traces: Vec::new(), rounds };
        let mut given = Vec::new();
        for word in matches.get_many::<PathBuf>("WHAT").unwrap_or_default() {
            match sections.iter().find(|(name, _)| word.as_os_str() == *name) {
                Some((name, _)) => options.sections.push(name),
                None => given.push(Workload::read(word).unwrap_or_else(|error| {
                    let why = format!("`{}` is no section, and no trace: {error}", word.display());
                    command.error(ErrorKind::InvalidValue, why).exit()
                })),
            }
        }
        options.traces.push(("six traces", Workload::six()));
        options.traces.extend((!given.is_empty()).then_some(("given traces", given)));
        options
    }

    pub(crate) fn wants(&self, section: &str) -> bool {
        self.sections.is_empty() || self.sections.contains(&section)
    }
}

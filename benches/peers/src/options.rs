//! The command line that both programs share.

use std::path::Path;
use std::process::exit;

use restow_bench::Workload;

/// A part of a program: its name, and what it measures.
pub(crate) type Section = (&'static str, &'static str);

/// What was asked for.
pub(crate) struct Options {
    sections: Vec<String>,
    /// The six traces, and then those that were given, each set with a name.
    pub(crate) traces: Vec<(&'static str, Vec<Workload>)>,
    pub(crate) rounds: usize,
}

impl Options {
    /// Reads the process's arguments. Exits after `--help`, or with status 2 after a bad one.
    pub(crate) fn parse(program: &str, sections: &[Section], rounds: usize) -> Self {
        let mut usage = format!(
            "usage: {program} [SECTION]... [TRACE]... [--rounds N]\n\n\
             With no section, all run. Traces are measured apart from the six that are built in.\n\
             Each timing is made {rounds} times unless --rounds says otherwise.\n\n"
        );
        usage.extend(sections.iter().map(|(name, about)| format!("  {name:10} {about}\n")));
        let refuse = |why: String| -> ! {
            eprint!("error: {why}\n\n{usage}");
            exit(2)
        };
        let mut options = Self { sections: Vec::new(), traces: Vec::new(), rounds };
        let mut given = Vec::new();
        let mut args = std::env::args_os().skip(1);
        while let Some(arg) = args.next() {
            match &*arg.to_string_lossy() {
                "-h" | "--help" => {
                    print!("{usage}");
                    exit(0)
                }
                "--rounds" => match args.next().and_then(|count| count.to_str()?.parse().ok()) {
                    Some(count @ 1..) => options.rounds = count,
                    _ => refuse("--rounds takes a count of 1 or more".to_owned()),
                },
                name if sections.iter().any(|section| section.0 == name) => {
                    options.sections.push(name.to_owned());
                }
                name => match Workload::read(Path::new(&arg)) {
                    Ok(workload) => given.push(workload),
                    Err(error) => refuse(format!("`{name}` is no section, and no trace: {error}")),
                },
            }
        }
        options.traces.push(("six traces", Workload::six()));
        options.traces.extend((!given.is_empty()).then_some(("given traces", given)));
        options
    }

    pub(crate) fn wants(&self, section: &str) -> bool {
        self.sections.is_empty() || self.sections.iter().any(|name| name == section)
    }
}

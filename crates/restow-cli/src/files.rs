//! The files that the command reads and writes. An output is opened only once the input has been
//! read, and is never the input.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use restow_trace::{Format, ReadError, ReadOptions, Trace};

use crate::args::Workload;
use crate::failure::Failure;
use crate::output::note;

pub(crate) fn is_standard(path: &Path) -> bool {
    path == Path::new("-")
}

pub(crate) fn is_from_pytorch(trace: &Trace) -> bool {
    matches!(trace.format(), Format::Snapshot | Format::Profile)
}

impl Workload {
    pub(crate) fn name(&self) -> String {
        if is_standard(&self.file) {
            "standard input".into()
        } else {
            self.file.display().to_string()
        }
    }

    pub(crate) fn refused(&self, error: impl Into<ReadError>) -> Failure {
        Failure::input(format!("{}: {}", self.name(), error.into()))
    }

    fn options(&self) -> ReadOptions {
        self.snapshot_device.into_iter().fold(ReadOptions::new(), ReadOptions::device)
    }

    pub(crate) fn open(&self) -> Result<Box<dyn Read>, Failure> {
        if is_standard(&self.file) {
            return Ok(Box::new(io::stdin().lock()));
        }
        Ok(Box::new(File::open(&self.file).map_err(|error| self.refused(error))?))
    }

    /// Reads and scales the workload, and passes on the reader's notes.
    pub(crate) fn load(&self) -> Result<Trace, Failure> {
        if is_standard(&self.file) {
            return self.load_from(self.open()?);
        }
        self.accept(self.options().open(&self.file))
    }

    pub(crate) fn load_from(&self, input: impl Read) -> Result<Trace, Failure> {
        self.accept(self.options().read(input))
    }

    fn accept(&self, read: Result<Trace, ReadError>) -> Result<Trace, Failure> {
        let trace = read.map_err(|error| self.refused(error))?;
        if self.snapshot_device.is_some() && !is_from_pytorch(&trace) {
            let name = self.name();
            return Err(Failure::input(format!(
                "--snapshot-device is for a PyTorch snapshot or profiler trace, and {name} is none"
            )));
        }
        trace.notes().iter().for_each(note);
        Ok(trace.scaled(self.scale))
    }

    /// Refuses to write over the workload, under any of its names.
    pub(crate) fn keep_from(&self, output: &Path) -> Result<(), Failure> {
        // Only plain files are compared: to open a named pipe would block.
        let plain = |path: &Path| !is_standard(path) && path.is_file();
        let input = match is_standard(&self.file) {
            true => same_file::Handle::stdin().ok(),
            false => {
                plain(&self.file).then(|| same_file::Handle::from_path(&self.file).ok()).flatten()
            }
        };
        if input.is_some() && plain(output) && input == same_file::Handle::from_path(output).ok() {
            let name = output.display();
            return Err(Failure::input(format!(
                "{name} is the workload itself: write to another file"
            )));
        }
        Ok(())
    }
}

fn create(path: &Path) -> Result<File, Failure> {
    File::create(path).map_err(|error| Failure::writing(path.display(), &error))
}

/// Creates the file of `--journal`. Standard output is taken by the report.
pub(crate) fn create_journal(path: &Path) -> Result<File, Failure> {
    if is_standard(path) {
        return Err(Failure::input(
            "--journal needs a file, since the report goes to standard output",
        ));
    }
    create(path)
}

/// Has `write` write the file of `--output`. With `json`, standard output is taken by the report.
pub(crate) fn write_output(
    path: &Path,
    json: bool,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    let written = match is_standard(path) {
        true if json => return Err(Failure::input("--json and `-o -` both need standard output")),
        true => write(&mut io::stdout().lock()),
        false => write(&mut create(path)?),
    };
    written.map_err(|error| Failure::writing(path.display(), &error))
}

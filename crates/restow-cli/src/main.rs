//! The `restow` command. A report goes to standard output, and all else to standard error.

mod args;
mod backend;
mod commands;
mod failure;
mod files;
mod output;
mod shader;
mod units;

use std::process::ExitCode;

use clap::Parser;

use args::{Arguments, Command};
use failure::Failure;

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Replay(arguments) => commands::replay::run(&arguments),
        Command::Demo(arguments) => commands::demo::run(&arguments),
        Command::Devices(arguments) => commands::devices::run(&arguments),
        Command::Fit(arguments) => commands::fit::run(&arguments),
        Command::Convert(arguments) => commands::convert::run(&arguments),
        Command::Map(arguments) => commands::map::run(&arguments),
    };
    result.map_or_else(report, |()| ExitCode::SUCCESS)
}

/// Tells the user why the command stopped, and gives the exit status for that.
fn report(failure: Failure) -> ExitCode {
    let (status, message) = match failure {
        Failure::Run(message) => (1, message),
        Failure::Input(message) => (2, message),
        Failure::ClosedPipe => return ExitCode::SUCCESS,
    };
    output::note(message);
    status.into()
}

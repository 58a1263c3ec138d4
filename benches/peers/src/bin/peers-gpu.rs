//! Compares the allocators on a real Vulkan driver.

use std::process::ExitCode;

fn main() -> ExitCode {
    match restow_peers::compare_on_device() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

//! Uses restow as an outsider would: from its packages, and from its git repository.
//!
//! All happens in a temporary folder, where nothing of the checkout can stand in for a missing file.

mod c_and_python;
mod outsider;
mod rust;
mod unpack;

use std::fs;

use anyhow::Result;

use crate::devices::Device;
use crate::install::{self, GIT};
use crate::shell::{root, skip};
use crate::workspace::Workspace;
use outsider::{Outsider, Source};

pub(crate) fn check() -> Result<()> {
    install::ensure(&[GIT])?;
    let (workspace, device, scratch) = (Workspace::read()?, Device::any()?, tempfile::tempdir()?);
    let url = format!("file://{}", root().display());
    for (name, source) in [("packages", Source::Packages), ("git", Source::Git(url))] {
        let folder = scratch.path().join(name);
        fs::create_dir(&folder)?;
        if let Source::Packages = source {
            unpack::all(&workspace, &folder)?;
        }
        let outsider = Outsider { workspace: &workspace, source, folder };
        outsider.forget_earlier_builds()?;
        rust::install_the_command(&outsider, &device)?;
        rust::run_the_examples(&outsider, &device)?;
        rust::check_a_cubecl_program(&outsider)?;
        if cfg!(target_os = "linux") {
            c_and_python::run_a_c_program(&outsider)?;
            c_and_python::run_a_python_program(&outsider)?;
        } else {
            skip("the C library and the wheel", "the stand-in driver needs Linux")?;
        }
    }
    Ok(())
}

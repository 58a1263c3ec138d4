//! The checks of the C library and the Python wheel, on the stand-in driver.

use anyhow::Result;

use crate::install::{self, CXX, PYTHON};
use crate::shell::{Run, command, skip};
use crate::workspace::Workspace;

pub(crate) fn check() -> Result<()> {
    if !cfg!(target_os = "linux") {
        return skip("the C library and the wheel", "the stand-in driver needs Linux");
    }
    install::ensure(&[CXX, PYTHON])?;
    let kept = Workspace::read()?.target.join("python");
    let python = kept.join("tools/bin/python");
    if !kept.join("tools/bin/pip").exists() {
        command("python3").args(["-m", "venv"]).arg(kept.join("tools")).run()?;
    }
    let requirements = "integrations/python/check-requirements.txt";
    command(&python).args(["-m", "pip", "install", "--quiet", "-r", requirements]).run()?;
    let mut check = command(python);
    check.arg("integrations/python/check.py").arg(kept);
    check.env("LD_LIBRARY_PATH", crate::cuda::stand_in_path()?).run()
}

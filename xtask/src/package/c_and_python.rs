//! The outsider's uses of the C library and of the wheel, on the stand-in driver.

use std::fs;

use anyhow::Result;

use super::outsider::{Outsider, Source};
use crate::cuda::stand_in_path;
use crate::install::{self, PYTHON};
use crate::shell::{Run, command};

/// It loads the wheel's library, and opens a device with it.
const PYTHON_PROGRAM: &str = "\
import restow
from restow._library import check, library

check(library().restow_set_budget(0, 1 << 30))
assert restow.statistics().reserved_bytes == 0
";

/// Builds the library as its README says, and runs one of its tests as the program.
pub(super) fn run_a_c_program(outsider: &Outsider<'_>) -> Result<()> {
    let home = match &outsider.source {
        Source::Packages => outsider.folder.join("restow-c"),
        Source::Git(url) => {
            command("git")
                .args(["clone", "--quiet", url])
                .arg(outsider.folder.join("clone"))
                .run()?;
            outsider.folder.join("clone/crates/restow-c")
        }
    };
    outsider.cargo("build").current_dir(&home).run()?;
    let program = outsider.folder.join("c-program");
    let mut cc = command("cc");
    let files = fs::read_dir(home.join("tests"))?.flatten().map(|file| file.path());
    cc.args(files.filter(|file| file.extension().is_some_and(|it| it == "c")));
    cc.arg("-Iinclude").arg(outsider.target().join("debug/librestow_c.so"));
    cc.args(["-pthread", "-ldl", "-o"]).arg(&program).current_dir(home).run()?;
    command(program).arg("holes_are_stitched").env("LD_LIBRARY_PATH", stand_in_path()?).run()
}

pub(super) fn run_a_python_program(outsider: &Outsider<'_>) -> Result<()> {
    install::ensure(&[PYTHON])?;
    let [environment, wheels] = ["python", "wheels"].map(|name| outsider.folder.join(name));
    command("python3").args(["-m", "venv"]).arg(&environment).run()?;
    let pip = |words: &str| {
        let mut pip = command(environment.join("bin/pip"));
        pip.args(["--quiet", "--disable-pip-version-check"]).args(words.split(' '));
        pip.envs(outsider.cargo_settings()).env("RESTOW_CARGO_PROFILE", "dev");
        pip
    };
    match &outsider.source {
        Source::Packages => {
            pip("wheel ./integrations/python --wheel-dir").arg(&wheels).run()?;
            pip("install restow --no-index --find-links").arg(&wheels).run()?;
        }
        Source::Git(url) => {
            pip("install").arg(format!("git+{url}#subdirectory=integrations/python")).run()?;
        }
    }
    fs::write(outsider.folder.join("program.py"), PYTHON_PROGRAM)?;
    let mut python = command(environment.join("bin/python"));
    python.args(["-m", "restow", "program.py"]).current_dir(&outsider.folder);
    python.env("LD_LIBRARY_PATH", stand_in_path()?).run()
}

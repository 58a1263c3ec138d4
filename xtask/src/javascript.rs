//! Type-checks the map's scripts, and lints them and the script that tests them.

use std::fs;

use anyhow::Result;

use crate::install::{self, NPM};
use crate::shell::{Run, command, root};
use crate::workspace::Workspace;

/// Has the versions of the tools, and the settings of the type checker.
const SETTINGS: &str = "xtask/javascript";

/// What is linted. `tsconfig.json` says what is type-checked.
const FOLDERS: [&str; 2] = ["crates/restow-trace/src/map", "crates/restow-cli/tests/command"];

pub(crate) fn check() -> Result<()> {
    install::ensure(&[NPM])?;
    let tools = Workspace::read()?.target.join("javascript");
    fs::create_dir_all(&tools)?;
    for file in ["package.json", "package-lock.json"] {
        fs::copy(root().join(SETTINGS).join(file), tools.join(file))?;
    }
    command("npm").args(["ci", "--ignore-scripts"]).current_dir(&tools).run()?;

    let tool = |name| command(tools.join("node_modules/.bin").join(name));
    tool("tsc").args(["--project", SETTINGS]).run()?;
    // The scripts share one scope, which a linter of one file at a time cannot see. The type checker
    // finds the unused locals.
    let lint = ["lint", "--error-on-warnings", "--skip=correctness/noUnusedVariables"];
    tool("biome").args(lint).args(FOLDERS).run()
}

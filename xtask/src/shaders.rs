//! Builds the committed SPIR-V, which spares users a shader compiler, and checks it against its source.
//!
//! Each `NAME.comp` in the workspace has its `NAME.spv` beside it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::install::{self, GLSLANG, SPIRV_TOOLS};
use crate::shell::{Run, command, skip};
use crate::workspace::Workspace;

/// The glslang that built the committed files, which is Debian 12's. Others may give other bytes.
const GLSLANG_VERSION: &str = "12.0.0";
const TARGET: [&str; 2] = ["--target-env", "vulkan1.2"];

pub(crate) fn rebuild() -> Result<()> {
    install::ensure(&[GLSLANG])?;
    sources()?.iter().try_for_each(|source| compile(source, &source.with_extension("spv")))
}

pub(crate) fn check() -> Result<()> {
    install::ensure(&[GLSLANG, SPIRV_TOOLS])?;
    let same_compiler =
        command("glslangValidator").arg("--version").read()?.contains(GLSLANG_VERSION);
    let scratch = tempfile::tempdir()?;
    let fresh = scratch.path().join("fresh.spv");
    for source in sources()? {
        let committed = source.with_extension("spv");
        command("spirv-val").args(TARGET).arg(&committed).run()?;
        compile(&source, &fresh)?;
        if fs::read(&committed)? != fs::read(&fresh)? {
            ensure!(!same_compiler, "{} is stale; run `cargo xtask shaders`", committed.display());
            skip(
                &format!("the check of {}", committed.display()),
                &format!("it needs glslang {GLSLANG_VERSION}"),
            )?;
        }
    }
    Ok(())
}

fn compile(source: &Path, output: &Path) -> Result<()> {
    command("glslangValidator").arg("--quiet").args(TARGET).arg("-o").args([output, source]).run()
}

/// The source of every shader, including those of which only the SPIR-V exists.
fn sources() -> Result<BTreeSet<PathBuf>> {
    let mut folders: Vec<_> =
        Workspace::read()?.packages.into_iter().map(|package| package.folder).collect();
    let mut sources = BTreeSet::new();
    while let Some(folder) = folders.pop() {
        for entry in
            fs::read_dir(&folder).with_context(|| format!("cannot list {}", folder.display()))?
        {
            let path = entry?.path();
            if path.is_dir() && !path.ends_with("target") {
                folders.push(path);
            } else if path
                .extension()
                .is_some_and(|extension| extension == "comp" || extension == "spv")
            {
                sources.insert(path.with_extension("comp"));
            }
        }
    }
    ensure!(!sources.is_empty(), "no shader was found");
    Ok(sources)
}

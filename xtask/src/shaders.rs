//! Builds the committed SPIR-V and PTX, which spare users a compiler, and checks them against their
//! source.
//!
//! Each `NAME.comp` in the workspace has its `NAME.spv` beside it, and each `NAME.cu` its `NAME.ptx`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::install::{self, GLSLANG, SPIRV_TOOLS};
use crate::ptx::Nvrtc;
use crate::shell::{Run, command, skip};
use crate::workspace::Workspace;

/// The glslang that built the committed files, which is Debian 12's. Others may give other bytes.
const GLSLANG_VERSION: &str = "12.0.0";
const TARGET: [&str; 2] = ["--target-env", "vulkan1.2"];

pub(crate) fn rebuild() -> Result<()> {
    install::ensure(&[GLSLANG])?;
    for source in sources("comp", "spv")? {
        compile(&source, &source.with_extension("spv"))?;
    }
    let nvrtc = Nvrtc::get()?;
    for source in sources("cu", "ptx")? {
        fs::write(source.with_extension("ptx"), nvrtc.compile(&source)?)?;
    }
    Ok(())
}

pub(crate) fn check() -> Result<()> {
    check_spirv().and_then(|()| check_ptx())
}

fn check_ptx() -> Result<()> {
    let nvrtc = match Nvrtc::get() {
        Ok(nvrtc) => nvrtc,
        Err(error) => return skip("the check of the PTX", &format!("{error:#}")),
    };
    for source in sources("cu", "ptx")? {
        let committed = source.with_extension("ptx");
        let is_fresh = fs::read(&committed).ok() == Some(nvrtc.compile(&source)?);
        ensure!(is_fresh, "{} is stale; run `cargo xtask shaders`", committed.display());
    }
    Ok(())
}

fn check_spirv() -> Result<()> {
    install::ensure(&[GLSLANG, SPIRV_TOOLS])?;
    let same_compiler =
        command("glslangValidator").arg("--version").read()?.contains(GLSLANG_VERSION);
    let scratch = tempfile::tempdir()?;
    let fresh = scratch.path().join("fresh.spv");
    for source in sources("comp", "spv")? {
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

/// The source of every shader of one kind, including those of which only the built file exists.
fn sources(source: &str, built: &str) -> Result<BTreeSet<PathBuf>> {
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
                .is_some_and(|extension| extension == source || extension == built)
            {
                sources.insert(path.with_extension(source));
            }
        }
    }
    ensure!(!sources.is_empty(), "no .{source} file was found");
    Ok(sources)
}

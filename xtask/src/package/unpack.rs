//! Makes the package of every published crate, and unpacks it where cargo takes it for the registry's.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::cubecl;
use crate::shell::{Run, cargo, command, root};
use crate::workspace::{Package, Workspace, quoted};

pub(super) fn all(main: &Workspace, folder: &Path) -> Result<()> {
    let mut patches = String::from("[patch.crates-io]\n");
    for home in ["."].into_iter().chain(cubecl::WORKSPACES) {
        let workspace = Workspace::read_in(home)?;
        let published = || workspace.packages.iter().filter(|package| package.published);
        // The outsider builds them, so cargo need not. A lock file would need them in the registry.
        let mut package = cargo("package --allow-dirty --no-verify --exclude-lockfile");
        package.args(published().flat_map(|package| ["-p", &package.name]));
        package.current_dir(root().join(home)).env("CARGO_TARGET_DIR", &main.target).run()?;
        for package in published() {
            let unpacked = one(package, &main.target.join("package"), folder)?;
            patches += &format!("{} = {{ path = {} }}\n", package.name, quoted(&unpacked));
        }
    }
    fs::create_dir(folder.join(".cargo"))?;
    Ok(fs::write(folder.join(".cargo/config.toml"), patches)?)
}

fn one(package: &Package, archives: &Path, folder: &Path) -> Result<PathBuf> {
    let (name, stem) = (&package.name, format!("{}-{}", package.name, package.version));
    let archive = archives.join(format!("{stem}.crate"));
    // With new times of change, so that cargo does not take them for what it built before.
    command("tar").arg("-xmzf").arg(archive).current_dir(folder).run()?;
    let unpacked = folder.join(name);
    fs::rename(folder.join(stem), &unpacked)?;
    ensure!(unpacked.join("README.md").exists(), "the package {name} has no README.md");
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        // Where git makes no links, a link is checked out as a file that holds its path.
        let is_whole =
            fs::read(unpacked.join(licence)).ok() == Some(fs::read(root().join(licence))?);
        ensure!(is_whole, "the package {name} lacks the text of {licence}");
    }
    Ok(unpacked)
}

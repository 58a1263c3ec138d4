//! Uses restow as an outsider would: from its packages, and from its git repository.
//!
//! All happens in a temporary folder, where nothing of the checkout can stand in for a missing file.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::devices::Device;
use crate::install::{self, GIT};
use crate::shell::{Run, cargo, command, root};
use crate::workspace::{Workspace, new_project, quoted};

/// New projects: the crate whose examples are their programs, and all that they depend on.
const PROJECTS: [(&str, &[&str]); 2] =
    [("restow-pools", &["restow-pools"]), ("restow-vulkan", &["restow", "restow-vulkan"])];

enum Source {
    /// The folder of the unpacked packages.
    Packages(PathBuf),
    /// A URL. It has what is committed, and no more.
    Git(String),
}

pub(crate) fn check() -> Result<()> {
    install::ensure(&[GIT])?;
    let (workspace, device, scratch) = (Workspace::read()?, Device::any()?, tempfile::tempdir()?);
    let [packages, git] = ["packages", "git"].map(|name| scratch.path().join(name));
    unpack(&workspace, &packages)?;
    let url = format!("file://{}", root().display());
    for (source, folder) in
        [(Source::Packages(packages.clone()), packages), (Source::Git(url), git)]
    {
        fs::create_dir_all(&folder)?;
        let outsider = Outsider { workspace: &workspace, device: &device, source, folder };
        outsider.install_the_command()?;
        for (owner, dependencies) in PROJECTS {
            outsider.run_examples(owner, dependencies)?;
        }
    }
    Ok(())
}

/// Packages every published crate, unpacks them into `folder`, and makes cargo take them from there.
fn unpack(workspace: &Workspace, folder: &Path) -> Result<()> {
    let published = || workspace.packages.iter().filter(|package| package.published);
    // Installing the command builds every one of them, so cargo need not build them here too.
    let names = published().flat_map(|package| ["-p", &package.name]);
    cargo("package --allow-dirty --no-verify").args(names).run()?;
    fs::create_dir_all(folder.join(".cargo"))?;
    let mut patches = String::from("[patch.crates-io]\n");
    for package in published() {
        let (name, stem) = (&package.name, format!("{}-{}", package.name, package.version));
        let archive = workspace.target.join(format!("package/{stem}.crate"));
        command("tar").arg("-xzf").arg(archive).current_dir(folder).run()?;
        let unpacked = folder.join(name);
        fs::rename(folder.join(stem), &unpacked)?;
        ensure!(unpacked.join("README.md").exists(), "the package {name} has no README.md");
        for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
            // Where git makes no links, a link is checked out as a file that holds its path.
            let is_whole =
                fs::read(unpacked.join(licence)).ok() == Some(fs::read(root().join(licence))?);
            ensure!(is_whole, "the package {name} lacks the text of {licence}");
        }
        patches += &format!("{name} = {{ path = {} }}\n", quoted(&unpacked));
    }
    Ok(fs::write(folder.join(".cargo/config.toml"), patches)?)
}

struct Outsider<'a> {
    workspace: &'a Workspace,
    device: &'a Device,
    source: Source,
    folder: PathBuf,
}

impl Outsider<'_> {
    fn cargo(&self, words: &str) -> Command {
        let mut cargo = cargo(words);
        // One folder for all builds and all runs, so that wgpu is built once.
        cargo
            .current_dir(&self.folder)
            .env("CARGO_TARGET_DIR", self.workspace.target.join("outside"));
        cargo.env("CARGO_PROFILE_DEV_DEBUG", "0");
        cargo
    }

    fn install_the_command(&self) -> Result<()> {
        let mut install = self.cargo("install --debug --root .");
        match &self.source {
            Source::Packages(folder) => install.arg("--path").arg(folder.join("restow-cli")),
            Source::Git(url) => install.args(["--git", url, "restow-cli"]),
        };
        install.run()?;
        let restow = command(self.folder.join("bin/restow"));
        self.device.validating(restow).arg("demo").current_dir(&self.folder).run()
    }

    fn run_examples(&self, owner: &str, dependencies: &[&str]) -> Result<()> {
        let package = self.workspace.package(owner)?;
        let (requirement, examples) = match &self.source {
            Source::Packages(folder) => (format!("\"{}\"", package.version), folder.join(owner)),
            Source::Git(url) => {
                (format!("{{ git = {} }}", quoted(Path::new(url))), package.folder.clone())
            }
        };
        let project = self.folder.join(format!("uses-{owner}"));
        let lines: Vec<_> =
            dependencies.iter().map(|name| format!("{name} = {requirement}\n")).collect();
        new_project(&project, &lines.concat())?;

        let none = || format!("{owner} has no example in examples/*.rs");
        let mut programs = Vec::new();
        for entry in fs::read_dir(examples.join("examples")).with_context(none)? {
            programs.extend(
                Some(entry?.path()).filter(|path| path.extension().is_some_and(|it| it == "rs")),
            );
        }
        ensure!(!programs.is_empty(), none());
        programs.sort();
        programs.iter().try_for_each(|program| {
            // Written, not copied, so that cargo sees a new time of change.
            fs::write(project.join("src/main.rs"), fs::read(program)?)?;
            let result = self.device.validating(self.cargo("run")).current_dir(&project).run();
            result.with_context(|| format!("{} fails as a project of its own", program.display()))
        })
    }
}

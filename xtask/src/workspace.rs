//! What cargo knows of the workspace, and small projects outside it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{Run, cargo, root};

/// The crates that are `no_std + alloc` without their default feature.
pub(crate) const CORE: [&str; 7] = [
    "restow-handle",
    "restow-packing",
    "restow-storage",
    "restow-relocation",
    "restow-pools",
    "restow-residency",
    "restow",
];

pub(crate) struct Package {
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) folder: PathBuf,
    pub(crate) published: bool,
    /// What its users build with it, so not its dev-dependencies.
    pub(crate) dependencies: Vec<String>,
}

pub(crate) struct Workspace {
    pub(crate) packages: Vec<Package>,
    pub(crate) target: PathBuf,
}

impl Workspace {
    pub(crate) fn read() -> Result<Self> {
        Self::read_in(".")
    }

    /// The workspace in a folder of the repository.
    pub(crate) fn read_in(folder: &str) -> Result<Self> {
        let mut metadata = cargo("metadata --no-deps --format-version 1");
        let metadata: Value =
            serde_json::from_str(&metadata.current_dir(root().join(folder)).read()?)?;
        Self::parse(&metadata).context("cargo's metadata has an unknown form")
    }

    pub(crate) fn package(&self, name: &str) -> Result<&Package> {
        let found = self.packages.iter().find(|package| package.name == name);
        found.with_context(|| format!("the workspace has no package {name}"))
    }

    fn parse(metadata: &Value) -> Option<Self> {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let packages = metadata["packages"].as_array()?.iter().map(|package| {
            let needed =
                package["dependencies"].as_array()?.iter().filter(|other| other["kind"] != "dev");
            Some(Package {
                name: text(&package["name"])?,
                version: text(&package["version"])?,
                folder: Path::new(package["manifest_path"].as_str()?).parent()?.to_owned(),
                published: package["publish"].is_null(),
                dependencies: needed.map(|other| text(&other["name"])).collect::<Option<_>>()?,
            })
        });
        Some(Self {
            packages: packages.collect::<Option<_>>()?,
            target: text(&metadata["target_directory"])?.into(),
        })
    }
}

/// Writes the manifest of a project that belongs to no workspace, and makes its `src` folder.
pub(crate) fn new_project(folder: &Path, dependencies: &str) -> Result<()> {
    fs::create_dir_all(folder.join("src"))?;
    let package = "[workspace]\n\n[package]\nname = \"outsider\"\nedition = \"2024\"";
    Ok(fs::write(
        folder.join("Cargo.toml"),
        format!("{package}\n\n[dependencies]\n{dependencies}"),
    )?)
}

/// A string for TOML, whose escapes are those of JSON.
pub(crate) fn quoted(path: &Path) -> String {
    Value::from(path.to_string_lossy()).to_string()
}

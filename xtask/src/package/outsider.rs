//! Someone with a folder of their own, and one way to get restow.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use crate::shell::cargo;
use crate::workspace::{Workspace, quoted};

pub(super) enum Source {
    /// They lie unpacked in the outsider's folder.
    Packages,
    /// A URL. It has what is committed, and no more.
    Git(String),
}

pub(super) struct Outsider<'a> {
    pub(super) workspace: &'a Workspace,
    pub(super) source: Source,
    pub(super) folder: PathBuf,
}

impl Outsider<'_> {
    /// One target folder for all builds and all runs, so that each dependency is built once.
    pub(super) fn cargo_settings(&self) -> [(&str, OsString); 3] {
        [
            ("CARGO_TARGET_DIR", self.target().into()),
            ("CARGO_PROFILE_DEV_DEBUG", "0".into()),
            ("CARGO_INCREMENTAL", "0".into()),
        ]
    }

    pub(super) fn target(&self) -> PathBuf {
        self.workspace.target.join("outside")
    }

    /// Makes cargo build restow's crates again. It takes a git checkout never to change, so it would
    /// otherwise install an earlier commit's build.
    pub(super) fn forget_earlier_builds(&self) -> io::Result<()> {
        let builds = fs::read_dir(self.target().join("debug/.fingerprint")).into_iter().flatten();
        builds
            .flatten()
            .filter(|build| build.file_name().to_string_lossy().starts_with("restow"))
            .try_for_each(|build| fs::remove_dir_all(build.path()))
    }

    pub(super) fn cargo(&self, words: &str) -> Command {
        let mut cargo = cargo(words);
        cargo.current_dir(&self.folder).envs(self.cargo_settings());
        cargo
    }

    /// The line of a manifest that depends on one of restow's crates.
    pub(super) fn dependency(&self, name: &str) -> String {
        match &self.source {
            Source::Packages => format!("{name} = \"*\"\n"),
            Source::Git(url) => format!("{name} = {{ git = {} }}\n", quoted(Path::new(url))),
        }
    }
}

//! The outsider's uses of the command and of the crates.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::outsider::{Outsider, Source};
use crate::devices::Device;
use crate::shell::{Run, command};
use crate::workspace::{new_project, quoted};

/// New projects: the crate whose examples are their programs, and all that they depend on.
const PROJECTS: [(&str, &[&str]); 2] = [
    ("restow-pools", &["restow-pools"]),
    ("restow-vulkan", &["restow", "restow-pools", "restow-vulkan"]),
];

/// It is generic, since any one of CubeCL's runtimes takes minutes to build.
const CUBECL_PROGRAM: &str = "\
use restow_cubecl::{Config, Error, Restow, RestowRuntime};

pub fn open<R: cubecl_runtime::runtime::Runtime>(device: &R::Device) -> Result<Restow, Error> {
    RestowRuntime::<R>::open(device, Config::new().budget(1 << 30))
}
";

pub(super) fn install_the_command(outsider: &Outsider<'_>, device: &Device) -> Result<()> {
    let mut install = outsider.cargo("install --debug --root .");
    match &outsider.source {
        Source::Packages => install.args(["--path", "restow-cli"]),
        Source::Git(url) => install.args(["--git", url, "restow-cli"]),
    };
    install.run()?;
    let restow = command(outsider.folder.join("bin/restow"));
    device.validating(restow).arg("demo").current_dir(&outsider.folder).run()
}

pub(super) fn run_the_examples(outsider: &Outsider<'_>, device: &Device) -> Result<()> {
    for (owner, dependencies) in PROJECTS {
        let project = outsider.folder.join(format!("uses-{owner}"));
        let lines: String = dependencies.iter().map(|name| outsider.dependency(name)).collect();
        new_project(&project, &lines)?;
        let home = match &outsider.source {
            Source::Packages => outsider.folder.join(owner),
            Source::Git(_) => outsider.workspace.package(owner)?.folder.clone(),
        };
        let none = || format!("{owner} has no example in examples/*.rs");
        let examples = fs::read_dir(home.join("examples")).with_context(none)?;
        let examples: Vec<_> = examples.collect::<Result<_, _>>()?;
        ensure!(!examples.is_empty(), none());
        for program in examples.iter().map(fs::DirEntry::path) {
            // Written, not copied, so that cargo sees a new time of change.
            fs::write(project.join("src/main.rs"), fs::read(&program)?)?;
            let result = device.validating(outsider.cargo("run")).current_dir(&project).run();
            result
                .with_context(|| format!("{} fails as a project of its own", program.display()))?;
        }
    }
    Ok(())
}

pub(super) fn check_a_cubecl_program(outsider: &Outsider<'_>) -> Result<()> {
    let project = outsider.folder.join("uses-restow-cubecl");
    let cubecl = "cubecl-runtime = { version = \"0.12.0-pre\", default-features = false }\n";
    new_project(&project, &(outsider.dependency("restow-cubecl") + cubecl))?;
    fs::write(project.join("src/lib.rs"), CUBECL_PROGRAM)?;
    outsider.cargo("check").current_dir(&project).run()?;

    // Burn's patch is in no package. Burn takes too long to build again, so it is only resolved.
    let Source::Git(url) = &outsider.source else { return Ok(()) };
    let git = format!("git = {}", quoted(Path::new(url)));
    let lines = format!(
        "restow-cubecl = {{ {git}, features = [\"burn\"] }}\n\n\
         [patch.crates-io]\ncubecl-hip = {{ {git}, version = \"0.12.0-pre\" }}\n"
    );
    new_project(&project, &lines)?;
    let users =
        outsider.cargo("tree --invert cubecl-hip --depth 1").current_dir(&project).read()?;
    let is_patched = users.lines().next().is_some_and(|line| line.contains(url));
    ensure!(is_patched, "Burn does not take restow's cubecl-hip:\n{users}");
    Ok(())
}

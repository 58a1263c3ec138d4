//! The direction of dependencies between the published crates.

use anyhow::{Result, ensure};

use crate::workspace::{CORE, Workspace};

const GRAPHICS: [&str; 6] = ["ash", "gpu-allocator", "wgpu", "wgpu-core", "wgpu-hal", "wgpu-types"];

/// The crates of the workspace, and the graphics crates, that each library may use. The command may
/// use all. No crate may use one that reaches further than itself, so direct dependencies tell all.
const ALLOWED: [(&str, &[&str]); 14] = [
    ("restow-handle", &[]),
    ("restow-packing", &[]),
    ("restow-storage", &["restow-packing"]),
    ("restow-relocation", &["restow-handle", "restow-storage"]),
    ("restow-pools", &["restow-handle", "restow-storage", "restow-relocation"]),
    ("restow-residency", &[]),
    (
        "restow",
        &[
            "restow-handle",
            "restow-storage",
            "restow-relocation",
            "restow-pools",
            "restow-residency",
        ],
    ),
    ("restow-trace", &CORE),
    ("restow-cuda", &["restow-storage"]),
    ("restow-watch", &[]),
    ("restow-pager", &["restow-residency", "restow-storage"]),
    ("restow-c", &["restow", "restow-cuda", "restow-pager", "restow-trace", "restow-watch"]),
    ("restow-vulkan", &["restow-storage", "ash", "gpu-allocator"]),
    ("restow-wgpu", &["restow-storage", "ash", "wgpu"]),
];

pub(crate) fn check() -> Result<()> {
    let packages = Workspace::read()?.packages;
    let mut libraries =
        packages.iter().filter(|package| package.published && package.name != "restow-cli");
    libraries.try_for_each(|package| check_one(&package.name, &package.dependencies))
}

fn check_one(name: &str, dependencies: &[String]) -> Result<()> {
    let Some((_, allowed)) = ALLOWED.iter().find(|(known, _)| *known == name) else {
        anyhow::bail!("{name} is published, but has no row in {}", file!());
    };
    for dependency in dependencies.iter().map(String::as_str) {
        let ruled = dependency.starts_with("restow") || GRAPHICS.contains(&dependency);
        ensure!(!ruled || allowed.contains(&dependency), "{name} must not depend on {dependency}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_dependencies_that_point_down_are_allowed() {
        for (name, dependency, allowed) in [
            ("restow-pools", "restow-storage", true),
            ("restow-pools", "thiserror", true),
            ("restow-pools", "restow", false),
            ("restow-storage", "restow-handle", false),
            ("restow-vulkan", "restow-pools", false),
            ("restow-trace", "restow-vulkan", false),
            ("restow", "wgpu", false),
            ("restow-metal", "restow-storage", false),
        ] {
            assert_eq!(
                super::check_one(name, &[dependency.into()]).is_ok(),
                allowed,
                "{name} on {dependency}"
            );
        }
    }
}

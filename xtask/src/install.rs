//! Installs missing tools where it can, and otherwise gives the command that would.
//!
//! A tool is looked for by its files, so one that came from anywhere is accepted.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use crate::shell::{Run, command, on_path};

pub(crate) struct Tool {
    /// Debian's packages for it.
    packages: &'static str,
    present: fn() -> bool,
}

pub(crate) const CHROMIUM: Tool = Tool { packages: "chromium", present: || on_path("chromium") };
pub(crate) const CXX: Tool = Tool { packages: "g++", present: || cfg!(windows) || on_path("c++") };
pub(crate) const GIT: Tool = Tool { packages: "git", present: || on_path("git") };
pub(crate) const NPM: Tool = Tool { packages: "npm", present: || on_path("npm") };
pub(crate) const PYTHON: Tool = Tool {
    packages: "python3 python3-venv",
    present: || command("python3").args(["-c", "import ensurepip"]).read().is_ok(),
};
pub(crate) const GLSLANG: Tool =
    Tool { packages: "glslang-tools", present: || on_path("glslangValidator") };
pub(crate) const SPIRV_TOOLS: Tool =
    Tool { packages: "spirv-tools", present: || on_path("spirv-val") };
pub(crate) const LAVAPIPE: Tool = Tool {
    packages: "libvulkan1 mesa-vulkan-drivers",
    present: || lavapipe_in(Path::new("/usr")).is_some(),
};
pub(crate) const VALIDATION: Tool = Tool {
    packages: "libvulkan1 vulkan-validationlayers",
    present: || {
        // Where the layer is not the system's own, the tests themselves say if it is missing.
        !cfg!(target_os = "linux")
            || env::var_os("VK_LAYER_PATH").is_some()
            || system_layer().is_some()
    },
};

const LAYER_MANIFEST: &str = "share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json";

/// The manifest of the system's validation layer, looked for in the loader's order.
fn system_layer() -> Option<PathBuf> {
    let manifests = ["/usr/local", "/usr"].map(|prefix| Path::new(prefix).join(LAYER_MANIFEST));
    manifests.into_iter().find(|manifest| manifest.exists())
}

/// The version of the system's validation layer, unless the user has chosen another layer.
pub(crate) fn system_layer_version() -> Option<Vec<u32>> {
    let path = system_layer().filter(|_| env::var_os("VK_LAYER_PATH").is_none())?;
    let manifest: serde_json::Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    manifest["layer"]["api_version"].as_str()?.split('.').map(|part| part.parse().ok()).collect()
}

pub(crate) fn ensure(tools: &[Tool]) -> Result<()> {
    let missing = || tools.iter().filter(|tool| !(tool.present)()).map(|tool| tool.packages);
    let packages = missing().collect::<Vec<_>>().join(" ");
    if packages.is_empty() {
        return Ok(());
    }
    let advice = format!(
        "tools are missing. On Debian, run:\n  sudo apt-get update && sudo apt-get install {packages}\n"
    );
    let mut update = apt_get().context(advice.clone())?;
    // One dead source fails the update, though the others may have all that is needed.
    if let Err(error) = update.arg("update").run() {
        eprintln!("xtask: {error}");
    }
    let mut install = apt_get().context(advice.clone())?;
    install.args(["install", "--yes", "--no-install-recommends"]).args(packages.split(' '));
    install.run().context(advice.clone())?;
    ensure!(missing().next().is_none(), advice);
    Ok(())
}

/// `apt-get` as root, if that needs no password.
fn apt_get() -> Option<Command> {
    let is_root = || command("id").arg("-u").read().is_ok_and(|id| id.trim() == "0");
    let may_sudo = || {
        let status = command("sudo").args(["-n", "true"]).stderr(Stdio::null()).status();
        status.is_ok_and(|status| status.success())
    };
    let mut apt = if !on_path("apt-get") {
        return None;
    } else if is_root() {
        command("env")
    } else if may_sudo() {
        let mut sudo = command("sudo");
        sudo.args(["-n", "env"]);
        sudo
    } else {
        return None;
    };
    apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]);
    Some(apt)
}

/// The manifest of the lavapipe that is installed under `prefix`.
pub(crate) fn lavapipe_in(prefix: &Path) -> Option<PathBuf> {
    let names = [format!("lvp_icd.{}.json", env::consts::ARCH), "lvp_icd.json".into()];
    names.iter().map(|name| prefix.join("share/vulkan/icd.d").join(name)).find(|path| path.exists())
}

/// The folder for tools that are kept between checkouts.
pub(crate) fn cache() -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(cache.context("there is no home folder")?.join("restow"))
}

/// conda-forge's lavapipe, which has sparse residency, and a validation layer as new as it.
pub(crate) struct SparseLavapipe {
    pub(crate) driver: PathBuf,
    /// The driver's own library.
    pub(crate) library: PathBuf,
    pub(crate) layers: PathBuf,
    /// The C++ library that the layer needs, which is newer than the system's.
    pub(crate) runtime: PathBuf,
}

/// Finds it in the user's cache folder, or installs it there.
pub(crate) fn sparse_lavapipe() -> Result<SparseLavapipe> {
    let prefix = cache()?.join("lavapipe");
    if lavapipe_in(&prefix).is_none() || !prefix.join(LAYER_MANIFEST).exists() {
        let program = ["micromamba", "mamba", "conda"].into_iter().find(|program| on_path(program));
        let mut create = command(program.unwrap_or("micromamba"));
        create.args([
            "create",
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel",
            "conda-forge",
        ]);
        create.arg("--prefix").arg(&prefix).args(["mesa-lavapipe", "vulkan-validation-layers"]);
        if program.is_none() {
            bail!("install micromamba, then run:\n  {}", create.line());
        }
        create.run()?;
    }
    // The layer's manifest names its library without a folder, which would load the system's older
    // one. A copy with the full path spares the compiler an LD_LIBRARY_PATH full of other libraries.
    let mut manifest: serde_json::Value =
        serde_json::from_slice(&fs::read(prefix.join(LAYER_MANIFEST))?)?;
    manifest["layer"]["library_path"] =
        prefix.join("lib/libVkLayer_khronos_validation.so").to_str().into();
    let layers = prefix.join("restow-layers");
    fs::create_dir_all(&layers)?;
    fs::write(layers.join("validation.json"), manifest.to_string())?;
    Ok(SparseLavapipe {
        driver: lavapipe_in(&prefix).context("mesa-lavapipe has no driver")?,
        library: prefix.join("lib/libvulkan_lvp.so"),
        layers,
        runtime: prefix.join("lib/libstdc++.so.6"),
    })
}

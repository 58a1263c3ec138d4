//! Runs the tests that a plain `cargo test` ignores, since they need a Vulkan device or a browser.
//!
//! Those that need sparse residency have `sparse` in their name, and those for the browser `chromium`.
//! The back ends' tests also run behind a profile of each vendor's device, which lavapipe plays.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::install::{self, CHROMIUM, LAVAPIPE, VALIDATION};
use crate::shell::{Run, cargo, command, in_ci, skip};

/// Runs a `cargo test ... --` command, which must select a test: cargo is content with none.
pub(crate) fn run_tests(tests: impl Fn() -> Command) -> Result<()> {
    let listed = tests().arg("--list").read()?;
    ensure!(
        listed.lines().any(|line| line.ends_with(": test")),
        "`{}` selects no test",
        tests().line()
    );
    tests().run()
}

pub(crate) fn browser() -> Result<()> {
    install::ensure(&[CHROMIUM])?;
    run_tests(|| cargo("test --workspace --tests --no-fail-fast -- --ignored chromium"))
}

/// The rule that a copy's sources and targets do not overlap. Older layers misplace the ranges of a
/// sparse buffer, and report copies that keep it (Vulkan-ValidationLayers, pull request 6316).
const OVERLAP_RULE: &str = "VUID-vkCmdCopyBuffer-pRegions-00117";
/// The first SDK to be branched after that was mended.
const JUDGES_SPARSE_OVERLAP: [u32; 3] = [1, 3, 268];

/// The profiles of `crates/restow-vulkan/tests/profiles`. Each has the folders whose tests run behind
/// it, and the tests that cannot.
const PROFILES: [(&str, &[&str], &[&str]); 6] = [
    ("amd-discrete-linux", BOTH_BACK_ENDS, &[]),
    // One expects device memory to be local. For the other, wgpu itself chooses the heap of 256 MiB.
    (
        "amd-integrated-windows",
        BOTH_BACK_ENDS,
        &["each_use_gets_a_memory_type_that_suits_it", "no_layout_passes_the_largest_buffer"],
    ),
    ("intel-integrated-windows", BOTH_BACK_ENDS, &[]),
    ("nvidia-discrete-linux", BOTH_BACK_ENDS, &[]),
    // On a Mac, wgpu uses Metal, and MoltenVK has no sparse residency.
    ("apple-silicon", VULKAN_ONLY, &["sparse", "wgpu"]),
    ("amd-discrete-mac", VULKAN_ONLY, &["sparse", "wgpu"]),
];
const BOTH_BACK_ENDS: &[&str] = &["restow-vulkan", "restow-wgpu", "tests"];
const VULKAN_ONLY: &[&str] = &["restow-vulkan", "tests"];

/// The driver and layers that a run sees. `None` leaves the choice to the Vulkan loader.
#[derive(Default)]
pub(crate) struct Device {
    driver: Option<PathBuf>,
    layers: Option<PathBuf>,
    /// A library to load before the driver can load an older one of that name.
    preload: Option<PathBuf>,
    /// Whether the layer is told to keep quiet about [`OVERLAP_RULE`].
    mutes_overlap: bool,
}

impl Device {
    /// The GPU, or else the system's lavapipe.
    pub(crate) fn any() -> Result<Self> {
        if !has_gpu() {
            return Self::lavapipe();
        }
        install::ensure(&[VALIDATION])?;
        let mutes_overlap = install::system_layer_version()
            .is_some_and(|version| version[..] < JUDGES_SPARSE_OVERLAP[..]);
        if mutes_overlap {
            eprintln!("xtask: this old layer misjudges {OVERLAP_RULE}, so that is off on the GPU");
        }
        Ok(Self { mutes_overlap, ..Self::default() })
    }

    fn lavapipe() -> Result<Self> {
        install::ensure(&[LAVAPIPE, VALIDATION])?;
        let driver = install::lavapipe_in(Path::new("/usr")).context("lavapipe has no manifest")?;
        Ok(Self { driver: Some(driver), ..Self::default() })
    }

    /// Puts a command on this device, where any warning or error of the validation layer aborts it.
    pub(crate) fn validating(&self, mut command: Command) -> Command {
        command.env("RESTOW_VALIDATE", "1");
        if let Some(driver) = &self.driver {
            // The loader's old name and its new one.
            command.env("VK_ICD_FILENAMES", driver).env("VK_DRIVER_FILES", driver);
            // Mesa's layer for choosing among GPUs complains at every start if there is no display.
            command.env("NODEVICE_SELECT", "1").env_remove("RESTOW_DEVICE");
        }
        if let Some(layers) = &self.layers {
            command.env("VK_LAYER_PATH", layers);
        }
        if let Some(library) = &self.preload {
            command.env("LD_PRELOAD", library);
        }
        if self.mutes_overlap {
            command.env("VK_LAYER_MESSAGE_ID_FILTER", OVERLAP_RULE);
        }
        command
    }

    fn test(&self, name: &str, packages: &[&str], sparse: bool) -> Result<()> {
        eprintln!("xtask: device tests on {name}");
        run_tests(|| {
            let mut tests = self.validating(cargo("test --tests --no-fail-fast"));
            tests.args(if packages.is_empty() { &["--workspace"] } else { packages });
            tests.args(["--", "--ignored", "--skip", "chromium"]);
            if !sparse {
                tests.args(["--skip", "sparse"]);
            }
            tests
        })
        .with_context(|| format!("on {name}"))?;
        if packages.is_empty() {
            self.validating(cargo("run --release -p restow-example"))
                .run()
                .with_context(|| format!("on {name}"))?;
        }
        Ok(())
    }

    /// Runs the device tests behind each profile, with this device's lavapipe beneath it.
    fn test_profiles(self, packages: &[&str]) -> Result<()> {
        // The tests are run without cargo, since choosing other packages would make it build anew.
        let mut build = cargo("build --profile test --tests --example profiles");
        build.args(if packages.is_empty() { &["--workspace"] } else { packages });
        let messages = build.arg("--message-format=json-render-diagnostics").read()?;
        let built: Vec<Value> =
            messages.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        let library = built.iter().find(|it| it["target"]["name"] == "profiles");
        let library = library.and_then(|it| it["filenames"][0].as_str());
        let library = library.context("the profiles were not built")?;
        let programs =
            built.iter().filter(|it| it["target"]["kind"][0] == "test").filter_map(|it| {
                Some((
                    Path::new(it["manifest_path"].as_str()?).parent()?,
                    it["executable"].as_str()?,
                ))
            });

        let real: Value =
            serde_json::from_slice(&fs::read(self.driver.as_ref().context("no driver")?)?)?;
        let lavapipe = real["ICD"]["library_path"].as_str().context("lavapipe has no library")?;
        let (mut manifest, path) = (real.clone(), Path::new(library).with_extension("json"));
        manifest["ICD"]["library_path"] = library.into();
        fs::write(&path, manifest.to_string())?;
        let device = Self { driver: Some(path), ..self };

        for (profile, folders, left_out) in PROFILES {
            eprintln!("xtask: device tests behind the profile {profile}");
            for (folder, program) in programs.clone() {
                if folders.iter().any(|name| folder.ends_with(name)) {
                    let mut tests = device.validating(command(program));
                    tests.env("RESTOW_PROFILE", profile).env("RESTOW_PROFILE_DRIVER", lavapipe);
                    tests.args(left_out.iter().flat_map(|name| ["--skip", name]));
                    tests.args(["--ignored", "--quiet"]).current_dir(folder);
                    tests.run().with_context(|| format!("behind the profile {profile}"))?;
                }
            }
        }
        Ok(())
    }
}

/// Loading NVIDIA's library as root makes its node even with no GPU, but that node does not open.
fn has_gpu() -> bool {
    !cfg!(target_os = "linux")
        || ["/dev/nvidiactl", "/dev/dri/renderD128"].iter().any(|node| fs::File::open(node).is_ok())
}

#[derive(Default, clap::Args)]
pub(crate) struct VulkanOptions {
    /// Use lavapipe even if there is a GPU
    #[arg(long)]
    lavapipe: bool,
    /// Leave out the tests that need sparse residency
    #[arg(long)]
    no_sparse: bool,
    /// Test only this package. It may be given several times
    #[arg(long, short)]
    package: Vec<String>,
    /// Further arguments for cargo, which come last
    #[arg(allow_hyphen_values = true)]
    others: Vec<String>,
}

pub(crate) fn vulkan(options: &VulkanOptions) -> Result<()> {
    let packages = options.package.iter().flat_map(|name| ["-p", name]);
    let packages: Vec<&str> = packages.chain(options.others.iter().map(String::as_str)).collect();
    // No Apple GPU has sparse residency under Vulkan.
    let sparse = !options.no_sparse && !cfg!(target_vendor = "apple");
    let left_out = "the tests that need sparse residency, and the vendors' profiles";
    if !sparse {
        skip(left_out, "they are turned off, or the platform lacks it")?;
    }
    // CI always uses lavapipe, so that its verdict does not depend on the machine.
    if has_gpu() && !options.lavapipe && !in_ci() {
        let gpu = Device::any()?;
        gpu.test("the GPU", &packages, sparse)?;
        // A rule that was off there is checked on lavapipe.
        if !gpu.mutes_overlap {
            return Ok(());
        }
    }
    let mut system = Device::lavapipe()?;
    let newer = sparse.then(install::sparse_lavapipe);
    if let Some(Ok(found)) = &newer {
        // Debian 12's layer now and then loses track of a timeline, and reports its own timeout as an
        // error (Vulkan-ValidationLayers, issue 4968). The newer one also checks more.
        (system.layers, system.preload) = (Some(found.layers.clone()), Some(found.runtime.clone()));
    }
    system.test("the system's lavapipe", &packages, false)?;
    match newer {
        Some(Ok(found)) => {
            let (driver, layers) = (Some(found.driver), Some(found.layers));
            let device = Device { driver, layers, ..Device::default() };
            device.test("conda-forge's lavapipe", &packages, true)?;
            // The profiles are a part of that package.
            if packages.is_empty() || packages.contains(&"restow-vulkan") {
                device.test_profiles(&packages)?;
            }
            Ok(())
        }
        Some(Err(error)) => skip(left_out, &format!("{error:#}")),
        None => Ok(()),
    }
}

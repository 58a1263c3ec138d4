//! Opening a device, and proof that the validation layer is listening.

use std::process::{Command, Output};

use restow_storage::{Memory, Storage};
use restow_vulkan::ash::vk;
use restow_vulkan::{CopyEngine, Gpu, GpuOptions, OpenError, Validation};

use crate::rig::{Commands, Rig, gpu};

/// Set in a child process, which does the part of a test that must not happen in this one.
const CHILD: &str = "RESTOW_TEST_CHILD";

fn in_child(test: &str, variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--include-ignored", "--exact", &format!("helper::{test}")]);
    command.env(CHILD, "1").envs(variables.iter().copied()).output().unwrap()
}

/// Records a copy of bytes that a fill may still be writing.
fn plant_hazard(gpu: &Gpu) {
    let mut rig = Rig::new(gpu, CopyEngine::Transfer);
    let page = rig.page(512, Memory::Device).unwrap();
    let (device, buffer) = (gpu.device().raw(), rig.storage.buffer(page).unwrap());
    let region = vk::BufferCopy { src_offset: 0, dst_offset: 256, size: 256 };
    // SAFETY: the commands are recorded but never submitted.
    Commands::new(gpu.queue(0)).record(|commands| unsafe {
        device.cmd_fill_buffer(commands, buffer, 0, 256, 0);
        device.cmd_copy_buffer(commands, buffer, buffer, &[region]);
    });
}

#[test]
#[ignore = "needs a Vulkan device"]
fn validation_reports_a_missing_barrier() {
    let gpu = Gpu::open(&GpuOptions::new().validation(Validation::Collect)).unwrap();
    assert_eq!(gpu.validation_messages(), [""; 0]);
    plant_hazard(&gpu);
    let messages = gpu.validation_messages();
    assert!(messages.iter().any(|text| text.contains("READ-AFTER-WRITE")), "{messages:?}");
}

#[test]
#[ignore = "needs a Vulkan device"]
fn validation_asked_for_by_the_environment_fails_the_process() {
    if std::env::var_os(CHILD).is_some() {
        return plant_hazard(&gpu());
    }
    let name = "validation_asked_for_by_the_environment_fails_the_process";
    assert!(in_child(name, &[("RESTOW_VALIDATE", "0")]).status.success());
    let child = in_child(name, &[("RESTOW_VALIDATE", "1")]);
    assert!(!child.status.success());
    assert!(String::from_utf8_lossy(&child.stderr).contains("READ-AFTER-WRITE"));
}

#[test]
fn a_missing_driver_is_a_typed_error() {
    if std::env::var_os(CHILD).is_some() {
        let error = Gpu::new().unwrap_err();
        return assert!(matches!(error, OpenError::NoDevice | OpenError::NoLoader(_)), "{error}");
    }
    let none = concat!(env!("CARGO_MANIFEST_DIR"), "/no-such-driver.json");
    let variables =
        [("VK_DRIVER_FILES", none), ("VK_ICD_FILENAMES", none), ("RESTOW_VALIDATE", "0")];
    let child = in_child("a_missing_driver_is_a_typed_error", &variables);
    assert!(String::from_utf8_lossy(&child.stdout).contains("1 passed"), "{child:?}");
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_device_is_chosen_by_index_or_by_part_of_its_name() {
    let best = Gpu::list().unwrap().remove(0);
    let open = |wanted: &str| Gpu::open(&GpuOptions::new().device(wanted));
    assert_eq!(open("0").unwrap().info(), &best);
    assert_eq!(open(&best.name[1..].to_uppercase()).unwrap().info(), &best);
    assert!(open("an abacus").unwrap_err().to_string().contains(&best.name));
}

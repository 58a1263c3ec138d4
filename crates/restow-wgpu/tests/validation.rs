//! `RESTOW_VALIDATE` fails a run that the layer objects to, or that has no layer.
//!
//! It aborts, so the test runs its own binary again, with `CHILD` saying what to do.

#![cfg(target_os = "linux")]

use std::process::Command;

use restow_wgpu::WgpuDevice;

const CHILD: &str = "RESTOW_TEST_CHILD";

/// Makes a sampler whose range of detail is upside down, which breaks a rule and harms no driver.
fn break_a_rule(device: &WgpuDevice) {
    let info = ash::vk::SamplerCreateInfo::default().min_lod(1.0).max_lod(0.0);
    // SAFETY: wgpu's device is only borrowed, and the layer aborts before the driver sees the call.
    let _ = unsafe {
        let device = device.raw().as_hal::<wgpu::hal::api::Vulkan>().unwrap();
        device.raw_device().create_sampler(&info, None)
    };
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_broken_rule_or_a_missing_layer_aborts_the_run() {
    if let Ok(task) = std::env::var(CHILD) {
        let device = WgpuDevice::open().unwrap();
        if task == "break" {
            break_a_rule(&device);
        }
        return;
    }
    for (task, complaint) in
        [("open", None), ("break", Some("maxLod")), ("no layer", Some("unable to find layer"))]
    {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.arg("--ignored").env(CHILD, task).env("RESTOW_VALIDATE", "1");
        if task == "no layer" {
            child.env("VK_LAYER_PATH", env!("CARGO_MANIFEST_DIR"));
        }
        let output = child.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.success(), complaint.is_none(), "{task}: {said}");
        assert!(said.contains(complaint.unwrap_or_default()), "{task}: {said}");
    }
}

//! The device, the scale of the run, and what every table needs.

use std::time::{Duration, Instant};

use restow_storage::Storage;
use restow_vulkan::ash::vk;
use restow_vulkan::{Gpu, GpuOptions};

use crate::noise::Noise;

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

/// Far longer than any step takes on a device that works.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct Lab {
    pub(crate) gpu: Gpu,
    pub(crate) noise: Noise,
    /// What the sizes of a full run are divided by.
    pub(crate) scale: u64,
    pub(crate) churn_time: Duration,
}

impl Lab {
    pub(crate) fn open(scale: Option<u64>, seconds: u64) -> Result<Self> {
        let gpu = Gpu::open(&GpuOptions::new().queues(2))?;
        let limits = gpu.storage()?.limits().clone();
        // A full run holds about 14 GiB, and has pages of a little over 2 GiB.
        let for_heap = (20 * GIB).div_ceil(limits.capacity.unwrap_or(GIB));
        let for_pages = (3 * GIB).div_ceil(limits.max_page_size);
        let for_speed = if gpu.info().kind == vk::PhysicalDeviceType::CPU { 32 } else { 1 };
        let scale = scale.unwrap_or(for_heap.max(for_pages).max(for_speed).next_power_of_two());
        Ok(Self { gpu, noise: Noise::new(), scale, churn_time: Duration::from_secs(seconds) })
    }
}

/// The seconds that `work` takes.
pub(crate) fn timed<T, E>(
    work: impl FnOnce() -> std::result::Result<T, E>,
) -> std::result::Result<(f64, T), E> {
    let start = Instant::now();
    work().map(|value| (start.elapsed().as_secs_f64(), value))
}

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median of `count` measurements.
pub(crate) fn median_of(count: usize, mut measure: impl FnMut() -> Result<f64>) -> Result<f64> {
    Ok(median((0..count).map(|_| measure()).collect::<Result<_>>()?))
}

/// GB/s, counting the payload once.
pub(crate) fn rate(bytes: u64, seconds: f64) -> f64 {
    bytes as f64 / seconds / 1e9
}

/// A size between 4 KiB and 16 MiB whose logarithm is uniform.
pub(crate) fn mixed_size(rng: &mut fastrand::Rng) -> u64 {
    (12.0 + 12.0 * rng.f64()).exp2() as u64
}

/// Prints a table's first two lines.
pub(crate) fn header(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

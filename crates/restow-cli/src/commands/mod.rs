//! One module for each command, and the settings that they share.

pub(crate) mod convert;
pub(crate) mod demo;
pub(crate) mod devices;
mod driver_time;
pub(crate) mod fit;
pub(crate) mod map;
pub(crate) mod replay;
mod room;
mod traffic;
mod verdict;

use std::num::NonZeroU64;

use clap::ValueEnum;
use restow::storage::Limits;
use restow::{Bytes, Config, Layout};

use crate::args::{ContentsChoice, LayoutChoice, Policy};
use crate::backend::pager::{Caps, Setup};
use crate::failure::Failure;

/// The layout that was asked for, if the device has it.
fn layout_on(
    choice: Option<LayoutChoice>,
    limits: &Limits,
    device: &str,
) -> Result<Layout, Failure> {
    let layout = LayoutChoice::on(choice, limits);
    layout.is_supported(limits).then_some(layout).ok_or_else(|| {
        let feature = if layout == Layout::Stable { "CUDA's virtual memory" } else { "sparse residency" };
        Failure::input(format!(
            "the {layout} layout needs {feature}, which {device} lacks: use --layout best, or --backend sim"
        ))
    })
}

fn config(layout: Layout, policy: &Policy, budget: Option<u64>) -> Setup {
    // Without --verify nothing fills a device's memory, and its zeros would pack where random bytes do not.
    let packs = policy.contents != ContentsChoice::Random;
    let config = policy.slack.into_iter().fold(
        Config::new().layout(layout).packing(packs).park(budget.is_some() && !policy.no_park),
        Config::slack,
    );
    if let (Layout::Stable, Some(host)) = (layout, policy.spill) {
        let device = budget.unwrap_or(u64::MAX);
        return Setup { config, paging: Some(Caps { device, host, packs }) };
    }
    let config = policy.spill.into_iter().fold(config, Config::spill);
    Setup { config: budget.into_iter().fold(config, Config::budget), paging: None }
}

/// How a replay is set up, in words that follow a verb: "with the arena layout, sizes divided by 4".
fn settings(layout: Layout, policy: &Policy, budget: Option<u64>, scale: NonZeroU64) -> String {
    let settings = [
        Some(format!("with the {layout} layout")),
        (scale.get() > 1).then(|| format!("sizes divided by {scale}")),
        budget.map(|bytes| format!("under a budget of {}", Bytes(bytes))),
        policy.slack.map(|share| format!("a slack of {}%", (share * 100.0) as f32)),
        policy.block_size.map(|bytes| format!("blocks of {}", Bytes(bytes))),
        policy.spill.map(|_| "spilling to the host".into()),
        (policy.contents != ContentsChoice::Random).then(|| {
            let contents = policy.contents.to_possible_value().expect("no choice is hidden");
            format!("holding {}", contents.get_name())
        }),
        policy.no_park.then(|| "no parking".into()),
    ];
    settings.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

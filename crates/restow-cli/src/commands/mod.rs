//! One module for each command, and the settings that they share.

pub(crate) mod convert;
pub(crate) mod demo;
pub(crate) mod devices;
pub(crate) mod fit;
pub(crate) mod map;
pub(crate) mod replay;
mod room;
mod verdict;

use restow::storage::Limits;
use restow::{Config, Layout};

use crate::args::{LayoutChoice, Policy};
use crate::failure::Failure;

/// The layout that was asked for, if the device has it.
fn layout_on(
    choice: Option<LayoutChoice>,
    limits: &Limits,
    device: &str,
) -> Result<Layout, Failure> {
    let layout = LayoutChoice::on(choice, limits);
    layout.is_supported(limits).then_some(layout).ok_or_else(|| {
        Failure::input(format!(
            "the {layout} layout needs sparse residency, which {device} lacks: use --layout best, or --backend sim"
        ))
    })
}

fn config(layout: Layout, policy: &Policy, budget: Option<u64>) -> Config {
    let config = policy.slack.into_iter().fold(
        Config::new().layout(layout).park(budget.is_some() && !policy.no_park),
        Config::slack,
    );
    budget.into_iter().fold(config, Config::budget)
}

//! Burn on restow beside Burn on the stock runtime, with fusion on. It needs a Vulkan device.

use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::{Distribution, Tensor};
use restow_cubecl::{Config, Stress};

use crate::measure::Side;
use crate::programs::{Program, Size};

/// Training with no tensor of indices, since wrong ones would crash a software driver.
fn losses(side: &Side) -> Vec<f32> {
    let device = side.device.clone().autodiff();
    device.seed(7);
    let mut model = TransformerEncoderConfig::new(64, 256, 1, 2).with_dropout(0.0).init(&device);
    let (mut adam, mut losses) = (AdamConfig::new().init(), Vec::new());
    for length in [12, 24, 16, 32, 20, 28, 8, 32] {
        let input = Tensor::<3>::random([8, length, 64], Distribution::Normal(0.0, 1.0), &device);
        let miss = model.forward(TransformerEncoderInput::new(input.clone())) - input * 0.5;
        let loss = (miss.clone() * miss).mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = adam.step(1e-3, model, gradients);
        losses.push(loss.into_scalar());
    }
    losses
}

/// One test, since Burn has one seed for the process.
#[test]
fn burn_gives_stocks_results_through_spills_and_moves_but_not_without_the_copies() {
    let bench = crate::vulkan::open(Config::new().best_layout()).unwrap();
    let expected = losses(&bench.stock);
    assert!(expected[7] < expected[0], "{expected:?}");

    let set_budget = |budget| bench.restow.with_manager(|it| it.set_budget(budget)).unwrap();
    assert_eq!(losses(&bench.ours), expected);
    set_budget(Some(bench.restow.report().peak_live_bytes / 2));
    assert_eq!(losses(&bench.ours), expected);
    assert!(bench.restow.report().fetched_bytes > 0);

    set_budget(None);
    let mut table = Vec::new();
    bench.compare(Program::Generate, Size::Small, 1.03, 1, &mut table).unwrap();
    assert!(String::from_utf8(table).unwrap().ends_with("identical bit for bit\n"));

    bench.restow.stress(Stress::Move);
    let before = bench.restow.report().moves;
    assert_eq!(losses(&bench.ours), expected);
    let (forced, planned) = (bench.restow.forced_moves(), bench.restow.report().moves - before);
    println!("{forced} moves were forced, and the manager made {planned}");
    assert!(forced > 2000 && planned > 2000);

    bench.restow.stress(Stress::MoveWithoutCopying);
    assert_ne!(losses(&bench.ours), expected);
}

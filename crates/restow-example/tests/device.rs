//! The runtime on a device: its kernels against the host's arithmetic, and that its verdict can fail.

use std::cell::Cell;

use anyhow::Result;
use restow::{Config, Error, Layout};
use restow_example::{Decode, Device, Runtime, Tensor, Train, Workload, compare, spill};

fn runtime() -> Result<Runtime> {
    Ok(Runtime::new(&Device::open("")?, Config::new(), true)?)
}

fn random(runtime: &mut Runtime, shape: [u32; 2], seed: u32) -> Result<(Tensor, Vec<f32>)> {
    let tensor = runtime.random(shape, 1.0, seed, "test")?;
    let values = runtime.read(&tensor)?;
    Ok((tensor, values))
}

#[track_caller]
fn assert_close(got: &[f32], wanted: impl IntoIterator<Item = f32>) {
    let wanted: Vec<_> = wanted.into_iter().collect();
    assert_eq!(got.len(), wanted.len());
    for (index, (got, wanted)) in got.iter().zip(wanted).enumerate() {
        assert!((got - wanted).abs() <= 1e-3 * wanted.abs().max(1.0), "{index}: {got}, {wanted}");
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[test]
#[ignore = "needs a Vulkan device"]
fn products_are_right_for_ragged_and_transposed_factors() -> Result<()> {
    let runtime = &mut runtime()?;
    let (m, k, n) = (70, 37, 128);
    let (a, a_values) = random(runtime, [m as u32, k as u32], 1)?;
    let (b, b_values) = random(runtime, [k as u32, n as u32], 2)?;
    let transpose = |values: &[f32], rows: usize| -> Vec<f32> {
        let columns = values.len() / rows;
        (0..values.len()).map(|i| values[i % rows * columns + i / rows]).collect()
    };
    let b_columns = transpose(&b_values, k);
    let a_t = runtime.upload(&transpose(&a_values, m), m as u32, "test")?;
    let b_t = runtime.upload(&b_columns, k as u32, "test")?;
    for product in
        [runtime.matmul(&a, &b)?, runtime.matmul(a_t.t(), &b)?, runtime.matmul(&a, b_t.t())?]
    {
        let wanted = a_values.chunks(k).flat_map(|a| b_columns.chunks(k).map(|b| dot(a, b)));
        assert_close(&runtime.read(&product)?, wanted);
    }
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan device"]
fn only_a_sole_owner_is_changed_in_place() -> Result<()> {
    let runtime = &mut runtime()?;
    let (a, values) = random(runtime, [101, 99], 3)?;
    let soft = runtime.softsign(a.clone())?;
    assert_eq!((runtime.in_place(), &runtime.read(&a)?), (0, &values));
    assert_close(&runtime.read(&soft)?, values.iter().map(|x| x / (1.0 + x.abs())));

    let squares = runtime.sum_of_squares(&a)?;
    assert_close(&runtime.read(&squares)?, [dot(&values, &values)]);

    let allocations = runtime.manager().report().allocations;
    let back = runtime.softsign_back(a, &soft)?;
    assert_eq!((runtime.in_place(), runtime.manager().report().allocations), (1, allocations));
    assert_close(&runtime.read(&back)?, values.iter().map(|x| x / (1.0 + x.abs()).powi(2)));
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan device"]
fn attention_weighs_the_tokens_in_use_and_no_others() -> Result<()> {
    let runtime = &mut runtime()?;
    let (queries, query_values) = random(runtime, [2, 384], 4)?;
    let (cache, cache_values) = random(runtime, [160, 256], 5)?;
    let target = runtime.empty([2, 128], "test")?;
    runtime.attend_into(&target, 1, &queries, (&cache, 131))?;

    let wanted = (0..128).map(|column| {
        let head = column / 64 * 64;
        let query = &query_values[384 + head..][..64];
        let weight = |token: &[f32]| (dot(query, &token[head..]) / 8.0).exp();
        let tokens = cache_values.chunks(256).take(131);
        let sum: f32 = tokens.clone().map(|token| weight(token) * token[128 + column]).sum();
        sum / tokens.map(weight).sum::<f32>()
    });
    assert_close(&runtime.read(&target)?[128..], wanted);
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_capture_reads_its_inputs_afresh_after_the_rest_has_moved() -> Result<()> {
    let runtime = &mut runtime()?;
    let embeddings = runtime.upload(&[10.0, 20.0, 30.0], 1, "test")?;
    let (logits, chosen) = (runtime.empty([1, 3], "test")?, runtime.empty([1, 1], "test")?);
    let (graph, ()) = runtime.capture(|inner| inner.sample_into(&chosen, &logits, &embeddings))?;
    drop(embeddings);

    let churn = (0..64).map(|seed| runtime.random([256, 256], 1.0, seed, "test"));
    let kept: Vec<_> = churn.collect::<Result<Vec<_>, _>>()?.into_iter().step_by(2).collect();
    let _large = runtime.empty([2048, 1024], "test")?;
    assert!(runtime.manager().report().moves > 0);

    for (values, wanted) in [([0.0, 2.0, 2.0], 20.0), ([0.0, 1.0, 2.0], 30.0)] {
        let fresh = runtime.upload(&values, 3, "test")?;
        runtime.copy_into((&logits, 0), (&fresh, 0), 3)?;
        runtime.replay(&graph)?;
        assert_eq!(runtime.read(&chosen)?, [wanted]);
    }
    for (seed, tensor) in (0..).step_by(2).zip(&kept) {
        assert!(runtime.read(tensor)? == random(runtime, [256, 256], seed)?.1, "{seed}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_capture_works_in_place_on_its_own_results_and_never_on_its_inputs() -> Result<()> {
    let runtime = &mut runtime()?;
    let input = runtime.upload(&[1.0], 1, "test")?;
    let (graph, output) = runtime.capture(|inner| {
        let half = inner.softsign(input)?;
        inner.softsign(half)
    })?;
    assert_eq!(runtime.in_place(), 1);
    for _ in 0..2 {
        runtime.replay(&graph)?;
        assert_close(&runtime.read(&output)?, [1.0 / 3.0]);
    }
    Ok(())
}

/// Frees every other block and asks for one large one. Each run's seed is `drift` above the last's.
struct Holes {
    large_rows: u32,
    drift: u32,
    seed: Cell<u32>,
}

impl Workload for Holes {
    fn name(&self) -> &'static str {
        "holes"
    }

    fn run(&self, runtime: &mut Runtime) -> Result<Vec<Tensor>, Error> {
        let seed = self.seed.replace(self.seed.get() + self.drift);
        let all = (0..64).map(|_| runtime.random([64, 1024], 1.0, seed, "test"));
        let kept = all.collect::<Result<Vec<_>, _>>()?.into_iter().step_by(2).collect();
        runtime.empty([self.large_rows, 1024], "test").map(|_| kept)
    }

    fn judge(&self, _: &[Vec<f32>]) -> Result<String> {
        Ok("done".into())
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_comparison_passes_only_if_moves_were_needed_and_changed_nothing() -> Result<()> {
    let device = Device::open("")?;
    let verdict = |large_rows, drift, budget| {
        let holes = Holes { large_rows, drift, seed: Cell::new(0) };
        compare(&holes, &device, Layout::Compact, budget, 0, &mut Vec::new())
            .map_err(|error| format!("{error:#}"))
    };
    assert_eq!(verdict(1536, 0, 1.05), Ok(()));
    for (verdict, reason) in [
        (verdict(1536, 1, 1.05), "the results differ"),
        (verdict(1, 0, 4.0), "nothing moved"),
        (verdict(1536, 0, 4.0), "is enough without moves"),
    ] {
        assert!(verdict.as_ref().is_err_and(|said| said.contains(reason)), "{verdict:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan device"]
fn both_workloads_give_the_same_bits_at_half_their_peak() -> Result<()> {
    let device = Device::open("")?;
    let workloads: [&dyn Workload; 2] = [&Train::small(), &Decode::small()];
    workloads.into_iter().try_for_each(|workload| {
        spill(workload, &device, Layout::Compact, &[0.5], 1e9, &mut Vec::new())
    })
}

#[test]
#[ignore = "needs a Vulkan device"]
fn an_upload_over_the_staging_cap_is_used_on_both_streams_and_grows() -> Result<()> {
    let runtime = &mut Runtime::new(&Device::open("")?, Config::new().staging_cap(1 << 20), true)?;
    let values: Vec<_> = (0..1 << 20).map(|index| (index % 1000) as f32).collect();
    let uploaded = runtime.upload(&values, 1024, "test")?;
    let doubled = runtime.beside(|runtime| runtime.add(uploaded.clone(), 1.0, &uploaded))?;
    let mut tripled = runtime.add(doubled, 1.0, &uploaded)?;
    runtime.add_rows(&mut tripled, 3000)?;
    assert_close(&runtime.read(&tripled)?[..1 << 20], values.iter().map(|value| 3.0 * value));
    assert!(runtime.manager().report().staging.peak_reserved_bytes <= 1 << 20);
    Ok(())
}

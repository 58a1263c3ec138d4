//! Families of workloads that are hard for an allocator which never moves anything.
//!
//! Seed 0 gives each family's standard member. Any other varies its counts and sizes.

use std::iter::repeat_n;

use crate::script::{KIB, MIB, Script};
use crate::{Op, Workload};

/// A kind of workload, modelled on a PyTorch program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StableFamily {
    /// Each weight lies beside a copy that is offloaded, and caches take that room.
    EveryOtherTensorLeaves,
    /// The same with weights of a few MiB.
    SmallWeightsStay,
    /// The same in memory that an earlier model has left.
    SecondModel,
    /// Some of each layer's matrices leave, and come back as one buffer.
    FlattenOneGroup,
    /// Each weight and its scales are replaced by slightly larger ones.
    PadEachWeight,
    /// Weights of a few MiB are replaced by results of under 1 MiB.
    QuantizeSmallExperts,
    /// Weights of under 1 MiB are replaced by stacks of them.
    StackSmallExperts,
    /// A pass keeps one in four of its outputs of 1 to 8 MiB, and the next wants large tensors.
    SmallSurvivors,
    /// Tensors of any size come and go in phases, and some of each phase stay.
    RandomPhases,
    /// The steps repeat but for one growing result.
    FramesByConcatenation,
    /// Parameters and moments are regrown each round, and a sort's size changes each step.
    DensifySplats,
    /// Each result is a little larger than the hole that the last one left. A step is a whole run.
    GrowingTensor,
    /// Large sizes that never repeat. A step is a whole run.
    RandomSizes,
    /// A random network is trained: every step is the same.
    RepeatingSteps,
}

impl StableFamily {
    /// The families that convert a model's weights once.
    pub const CONVERSIONS: [Self; 6] = [
        Self::EveryOtherTensorLeaves,
        Self::SmallWeightsStay,
        Self::FlattenOneGroup,
        Self::PadEachWeight,
        Self::QuantizeSmallExperts,
        Self::StackSmallExperts,
    ];
    /// The families whose survivors lie scattered in memory that was cut for other tensors.
    pub const SCATTERED: [Self; 3] = [Self::SecondModel, Self::SmallSurvivors, Self::RandomPhases];
    /// The families whose large sizes keep changing.
    pub const RESTLESS: [Self; 4] =
        [Self::FramesByConcatenation, Self::DensifySplats, Self::GrowingTensor, Self::RandomSizes];

    /// The member that `seed` picks.
    pub fn member(self, seed: u64) -> Workload {
        let (name, write): (_, fn(&mut Script)) = match self {
            Self::EveryOtherTensorLeaves => {
                ("every-other-tensor-leaves", |it| every_other_leaves(it, 12 * MIB, 24 * MIB))
            }
            Self::SmallWeightsStay => {
                ("small-weights-stay", |it| every_other_leaves(it, 3 * MIB, 24 * MIB))
            }
            Self::SecondModel => ("second-model", second_model),
            Self::FlattenOneGroup => ("flatten-one-group", flatten_one_group),
            Self::PadEachWeight => ("pad-each-weight", pad_each_weight),
            Self::QuantizeSmallExperts => ("quantize-small-experts", quantize_small_experts),
            Self::StackSmallExperts => ("stack-small-experts", stack_small_experts),
            Self::SmallSurvivors => ("small-survivors", small_survivors),
            Self::RandomPhases => ("random-phases", random_phases),
            Self::FramesByConcatenation => ("frames-by-concatenation", frames_by_concatenation),
            Self::DensifySplats => ("densify-splats", densify_splats),
            Self::GrowingTensor => ("growing-tensor", growing_tensor),
            Self::RandomSizes => ("random-sizes", random_sizes),
            Self::RepeatingSteps => ("repeating-steps", repeating_steps),
        };
        Script::write(name, seed, write)
    }
}

/// Varies a size. Half of the results are whole MiB, as the sizes of most weights are.
fn vary_size(script: &mut Script, standard: u64) -> u64 {
    let size = script.vary(standard, 100);
    if script.rng.bool() { size.next_multiple_of(MIB) } else { size }
}

/// A size from 256 KiB to 256 MiB. Each power of two is as likely as any other.
fn any_size(script: &mut Script) -> u64 {
    (256.0 * KIB as f64 * (10.0 * script.rng.f64()).exp2()) as u64
}

fn every_other_leaves(script: &mut Script, stays: u64, leaves: u64) {
    let (pairs, caches) = (script.vary(400, 100), script.vary(48, 200));
    let [stays, leaves] = [stays, leaves].map(|size| vary_size(script, size));
    let copies: Vec<_> = (0..pairs).map(|_| script.allocate_all([stays, leaves])[1]).collect();
    script.free_all(copies);
    script.ops.push(Op::Cleanup);
    script.allocate_all(repeat_n(pairs * leaves / caches, caches as usize));
}

fn second_model(script: &mut Script) {
    let size = vary_size(script, 32 * MIB);
    let count = script.vary(400, 100) as usize;
    script.allocate_and_free(&vec![size; count]);
    every_other_leaves(script, 20 * MIB, 24 * MIB);
}

fn flatten_one_group(script: &mut Script) {
    let layers = script.vary(32, 100);
    let [hidden, kv, inner] = [32, 8, 112].map(|heads| 128 * script.vary(heads, 100));
    let sizes = [hidden, kv, kv, hidden, inner, inner, inner].map(|rows| 2 * hidden * rows);
    let turn = script.vary(700, 100) as usize;
    let group = [0, 2, 4].map(|index| (index + turn) % 7);
    let is_in_group = |index: &usize| group.contains(&(index % 7));
    let weights = script.allocate_all(sizes.repeat(layers as usize));
    script.free_all((0..weights.len()).filter(is_in_group).map(|index| weights[index]));
    script.ops.push(Op::Cleanup);
    script.allocate(layers * (0..7).filter(is_in_group).map(|index| sizes[index]).sum::<u64>());
}

fn pad_each_weight(script: &mut Script) {
    let sizes = [160 * MIB, 20 * MIB].map(|size| vary_size(script, size));
    let (sizes, growth) = (sizes.repeat(script.vary(46, 200) as usize), script.vary(35, 100));
    for (old, size) in script.allocate_all(sizes.clone()).into_iter().zip(sizes) {
        let scratch = script.allocate_all([size + size * growth / 1000; 2])[0];
        script.free_all([old, scratch]);
    }
    script.ops.push(Op::Cleanup);
}

fn quantize_small_experts(script: &mut Script) {
    let (count, size) = (script.vary(9216, 50), vary_size(script, 3 * MIB));
    let shrink = size.div_ceil(MIB).next_power_of_two();
    for old in script.allocate_all(repeat_n(size, count as usize)) {
        let scratch = script.allocate_all([2 * size, size / shrink, size / 64])[0];
        script.free_all([scratch, old]);
    }
}

fn stack_small_experts(script: &mut Script) {
    let (layers, experts) = (script.vary(72, 50), script.vary(64, 100));
    let size = script.vary(512 * KIB, 100);
    let weights = script.allocate_all(repeat_n(size, (layers * experts) as usize));
    for layer in weights.chunks(experts as usize) {
        script.allocate(experts * size);
        script.free_all(layer.iter().copied());
    }
}

fn small_survivors(script: &mut Script) {
    let (kept, period) = (script.vary(1200, 50), script.vary(4, 100));
    let (most, large) = (script.vary(8 * MIB, 100), script.vary(256 * MIB, 100));
    let sizes: Vec<_> = (0..kept * period).map(|_| script.rng.u64(MIB + 1..=most)).collect();
    let (outputs, mut freed) = (script.allocate_all(sizes.clone()), 0);
    for index in (0..sizes.len()).filter(|index| index % period as usize != 0) {
        script.free(outputs[index]);
        freed += sizes[index];
    }
    script.allocate_all(repeat_n(large, (freed / large) as usize));
}

fn random_phases(script: &mut Script) {
    let (mut live, mut bytes) = (Vec::new(), 0);
    let full = script.vary(4096 * MIB, 200);
    for _ in 0..script.vary(6, 100) {
        let kinds = script.rng.usize(1..=6);
        let sizes: Vec<_> = (0..kinds).map(|_| any_size(script)).collect();
        let temporaries = script.rng.f64() / 2.0;
        while bytes < full {
            let size = sizes[script.rng.usize(..kinds)];
            live.push((script.allocate(size), size));
            bytes += size;
            if script.rng.f64() < temporaries {
                let (slot, size) = live.remove(live.len().saturating_sub(script.rng.usize(1..4)));
                script.free(slot);
                bytes -= size;
            }
        }
        let leaving = 0.3 + 0.7 * script.rng.f64();
        let gone: Vec<_> = live.extract_if(.., |_| script.rng.f64() < leaving).collect();
        bytes -= gone.iter().map(|(_, size)| size).sum::<u64>();
        script.free_all(gone.into_iter().map(|(slot, _)| slot));
        if script.rng.u8(..4) == 0 {
            script.ops.push(Op::Cleanup);
        }
    }
}

fn frames_by_concatenation(script: &mut Script) {
    let (chunks, chunk) = (script.vary(160, 50), script.vary(4 * 480 * 832 * 6, 100));
    let each = script.vary(8, 50) as usize;
    let levels = [5, 19, 38, 146].map(|level| vary_size(script, level * MIB));
    let sizes: Vec<_> = levels.into_iter().flat_map(|size| repeat_n(size, each)).collect();
    script.allocate(242 * MIB);
    let (mut caches, mut video) = (script.allocate_all(sizes.clone()), script.allocate(chunk));
    for count in 2..=chunks {
        for (cache, &size) in caches.iter_mut().zip(&sizes) {
            let work = script.allocate_all([153, 307, 307].map(|share| size * share / 146));
            script.replace(cache, size);
            script.free_all(work);
        }
        let frames = script.allocate(chunk);
        script.replace(&mut video, count * chunk);
        script.free(frames);
        script.ops.push(Op::Step);
    }
}

fn densify_splats(script: &mut Script) {
    const WIDTHS: [u64; 6] = [12, 12, 180, 4, 12, 16];
    let (mut points, growth) = (script.vary(200_000, 100), 1000 + script.vary(70, 20));
    let (rounds, steps) = (script.vary(40, 20), script.vary(20, 50));
    let mut state = script.allocate_all((0..18).map(|index| points * WIDTHS[index / 3]));
    for _ in 0..rounds {
        for _ in 0..steps {
            let hits = script.rng.u64(3 * points..9 * points);
            let saved = script.allocate_all([192, 12, 8, 12, 4].map(|width| points * width));
            let mut keys = script.allocate_all([8, 4, 8, 4].map(|width| hits * width));
            script.free_all(keys.drain(..2));
            let image = script.allocate(1920 * 1080 * 16);
            let gradients = script.allocate_all(WIDTHS.map(|width| points * width));
            script.free_all([saved, keys, vec![image]].concat());
            script.allocate_and_free(&WIDTHS.map(|width| points * width));
            script.free_all(gradients);
            script.ops.push(Op::Step);
        }
        points = points * growth / 1000;
        for points in [points * 103 / 100, points] {
            for (index, tensor) in state.iter_mut().enumerate() {
                script.replace(tensor, points * WIDTHS[index / 3]);
            }
        }
    }
}

/// How many runs a family has that follows `integrations/python/benches/workloads.py`.
const RUNS: usize = 6;

fn growing_tensor(script: &mut Script) {
    let (count, rows) = (script.vary(200, 50), script.vary(800 * KIB, 100));
    for _ in 0..RUNS {
        let mut tensor = None;
        for length in 1..=count {
            let made = script.allocate_all([rows, length * rows]);
            script.free_all([made[0]].into_iter().chain(tensor.replace(made[1])));
        }
        script.free_all(tensor);
        script.ops.push(Op::Step);
    }
}

fn random_sizes(script: &mut Script) {
    let (count, most) = (script.vary(30, 100) as usize, script.vary(200 * MIB, 100));
    for _ in 0..RUNS {
        let mut kept = vec![None; count];
        for _ in 0..1000 {
            let (index, size) = (script.rng.usize(..count), script.rng.u64(4 * MIB..=most));
            let old = kept[index].replace(script.allocate(size));
            script.free_all(old);
        }
        script.free_all(kept.into_iter().flatten());
        script.ops.push(Op::Step);
    }
}

fn repeating_steps(script: &mut Script) {
    // The sizes of each operation's weight, of its scratch, and of the result that it saves.
    let layer: Vec<_> =
        (0..script.vary(8, 100)).map(|_| [(); 3].map(|()| any_size(script))).collect();
    let network = layer.repeat(script.vary(12, 200) as usize);
    let logits = 8 * any_size(script);
    script.allocate_all(network.iter().map(|&[weight, ..]| weight));
    for _ in 0..20 {
        let mut saved = Vec::new();
        for &[_, scratch, result] in &network {
            let made = script.allocate_all([scratch, result]);
            script.free(made[0]);
            saved.push(made[1]);
        }
        script.allocate_and_free(&[logits; 3]);
        let mut gradients = Vec::new();
        for (&[weight, scratch, _], result) in network.iter().zip(saved).rev() {
            let made = script.allocate_all([scratch, weight]);
            script.free_all([made[0], result]);
            gradients.push(made[1]);
        }
        script.free_all(gradients);
        script.ops.push(Op::Step);
    }
}

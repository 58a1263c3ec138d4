//! Trains a residual network by gradient descent, with a batch size that changes at every step.
//!
//! Each step's activations have sizes of their own, and the next batch arrives
//! while they are live. The batches grow over the run, and each step's errors are kept to its end,
//! as for an epoch's metrics. Those few survivors among the activations are what fragments memory.
//! The loss is summed on the second stream, beside the backward pass.

use std::ops::Range;

use anyhow::{Result, ensure};
use fastrand::Rng;
use restow::{Error, Lifetime};

use crate::workload::Workload;
use crate::{Runtime, Tensor};

/// The width of a sample, and of its target.
const FEATURES: u32 = 64;

/// The training workload, with its generated data.
#[derive(Debug)]
pub struct Train {
    width: u32,
    blocks: u32,
    /// The samples of each step.
    batches: Vec<Range<u32>>,
    inputs: Vec<f32>,
    targets: Vec<f32>,
}

impl Train {
    /// Some megabytes, for a software driver.
    pub fn small() -> Self {
        Self::new(64, 12, 128..640, 8)
    }

    /// About 3 GiB.
    pub fn large() -> Self {
        Self::new(512, 12, 4096..36_864, 12)
    }

    fn new(width: u32, blocks: u32, batch_sizes: Range<u32>, steps: u32) -> Self {
        let (mut dice, samples) = (Rng::with_seed(1), 2 * batch_sizes.end);
        // Uniform around 0, with a variance of 1.
        let input = |_| (2.0 * dice.f32() - 1.0) * 3f32.sqrt();
        let inputs: Vec<_> = (0..samples * FEATURES).map(input).collect();
        // Each target depends on two features, and not linearly.
        let targets = inputs.chunks(FEATURES as usize).flat_map(|sample| {
            sample.iter().zip(sample.iter().rev()).map(|(a, b)| a / 2.0 + b / (1.0 + b.abs()))
        });
        let batch = |step| {
            // Up to a third of the range above a floor that rises through the other two.
            let third = batch_sizes.len() as u32 / 3;
            let size = batch_sizes.start + 2 * third * step / (steps - 1) + dice.u32(..third);
            let start = dice.u32(..samples - size);
            start..start + size
        };
        let batches = (0..steps).map(batch).collect();
        Self { width, blocks, batches, targets: targets.collect(), inputs }
    }

    /// The input matrix, two for each block, and the output matrix.
    fn weights(&self, runtime: &mut Runtime) -> Result<Vec<Tensor>, Error> {
        let _persistent = runtime.manager().scope(Lifetime::Persistent);
        let mut shapes = vec![([FEATURES, self.width], 1)];
        for block in 0..self.blocks {
            let hidden = self.width * (1 + block % 3);
            // The blocks' outputs add up, so each starts with its share of the variance.
            shapes.extend([([self.width, hidden], 1), ([hidden, self.width], self.blocks)]);
        }
        shapes.push(([self.width, FEATURES], 1));
        let make = |(seed, (shape, shares)): (u32, ([u32; 2], u32))| {
            runtime.random(shape, 1.0 / (shape[0] * shares) as f32, seed, "weights")
        };
        (0..).zip(shapes).map(make).collect()
    }

    fn upload(&self, runtime: &mut Runtime, batch: &Range<u32>) -> Result<[Tensor; 2], Error> {
        let values = (batch.start * FEATURES) as usize..(batch.end * FEATURES) as usize;
        let inputs = runtime.upload(&self.inputs[values.clone()], FEATURES, "batch")?;
        Ok([inputs, runtime.upload(&self.targets[values], FEATURES, "batch")?])
    }
}

/// A pass through the network. Going forward, each matrix moves from `weights` to the tape with its
/// input. Going back, it is updated and returns.
struct Pass<'a> {
    runtime: &'a mut Runtime,
    /// The next to be used is last.
    weights: &'a mut Vec<Tensor>,
    tape: Vec<(Tensor, Tensor)>,
    /// The learning rate of a matrix, times its rows.
    rate: f32,
}

impl Pass<'_> {
    fn forward(&mut self, inputs: Tensor, blocks: u32) -> Result<Tensor, Error> {
        let mut state = self.linear(inputs)?;
        for _ in 0..blocks {
            let hidden = self.linear(state.clone())?;
            let hidden = self.runtime.softsign(hidden)?;
            let branch = self.linear(hidden)?;
            // The tape shares `state`, so this sum is not made in place.
            state = self.runtime.add(state, 1.0, &branch)?;
        }
        self.linear(state)
    }

    fn backward(&mut self, error: &Tensor, blocks: u32) -> Result<(), Error> {
        let (mut gradient, _) = self.linear_back(error)?;
        for _ in 0..blocks {
            let (branch, hidden) = self.linear_back(&gradient)?;
            let branch = self.runtime.softsign_back(branch, &hidden)?;
            drop(hidden);
            let (branch, _) = self.linear_back(&branch)?;
            gradient = self.runtime.add(gradient, 1.0, &branch)?;
        }
        self.linear_back(&gradient).map(drop)
    }

    fn linear(&mut self, input: Tensor) -> Result<Tensor, Error> {
        let matrix = self.weights.pop().expect("there is a matrix for each layer");
        let output = self.runtime.matmul(&input, &matrix)?;
        self.tape.push((matrix, input));
        Ok(output)
    }

    /// Updates the last layer on the tape. Returns the gradient at its input, and that input.
    fn linear_back(&mut self, gradient: &Tensor) -> Result<(Tensor, Tensor), Error> {
        let (matrix, input) = self.tape.pop().expect("each layer is on the tape");
        let before = self.runtime.matmul(gradient, matrix.t())?;
        let change = self.runtime.matmul(input.t(), gradient)?;
        let rate = self.rate / matrix.shape()[0] as f32;
        // In place, so the matrix stays in persistent memory.
        self.weights.push(self.runtime.add(matrix, -rate, &change)?);
        Ok((before, input))
    }
}

impl Workload for Train {
    fn name(&self) -> &'static str {
        "training"
    }

    /// Returns each step's sum of squared errors, then each step's errors, and then the weights.
    fn run(&self, runtime: &mut Runtime) -> Result<Vec<Tensor>, Error> {
        let mut weights = self.weights(runtime)?;
        weights.reverse();
        let (mut losses, mut errors) = (Vec::new(), Vec::new());
        let mut next = Some(self.upload(runtime, &self.batches[0])?);
        let mut later = self.batches[1..].iter();
        while let Some([inputs, targets]) = next {
            // Every layer's update changes the output, so they share one step of about a half.
            let rate = 2.0 * FEATURES as f32 / ((self.blocks + 2) * inputs.shape()[0]) as f32;
            let mut pass = Pass { runtime, weights: &mut weights, tape: Vec::new(), rate };
            let outputs = pass.forward(inputs, self.blocks)?;
            let error = pass.runtime.add(outputs, -1.0, &targets)?;
            drop(targets);
            losses.push(pass.runtime.beside(|runtime| runtime.sum_of_squares(&error))?);
            pass.runtime.submit()?;

            next = later.next().map(|batch| self.upload(pass.runtime, batch)).transpose()?;
            pass.backward(&error, self.blocks)?;
            errors.push(error);
            runtime.submit()?;
            runtime.manager().mark_step();
        }
        Ok([losses, errors, weights].concat())
    }

    fn judge(&self, results: &[Vec<f32>]) -> Result<String> {
        let loss =
            |step: usize| results[step][0] / (self.batches[step].len() as u32 * FEATURES) as f32;
        let steps = self.batches.len();
        let (first, last) = (loss(0), loss(steps - 1));
        ensure!(last < first / 2.0, "the loss went from {first} to {last}, and did not halve");
        Ok(format!("the loss fell from {first:.4} to {last:.4} in {steps} steps"))
    }
}

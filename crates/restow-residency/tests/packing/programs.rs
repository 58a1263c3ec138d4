//! Programs on a transformer's weights, at about an H100's speed.

use restow_residency::Key;

use crate::timeline::{MIB, Timeline};

/// The bytes of weights that a program gets through in a second.
const DECODING: f64 = 480e9;
const DENOISING: f64 = 28e9;
/// The bytes that the optimizer reads or writes in a second.
const OPTIMIZING: f64 = 2500e9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Job {
    /// One token at a time, so that the link is all that counts.
    Decode,
    /// Many tokens at a time, which hides the link.
    Denoise,
    /// Forwards, backwards with checkpoints, and then Adam, which goes through everything in a moment.
    Finetune,
}

/// A model: its layers, each with four weights of `unit` bytes and three of three times that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) layers: u64,
    pub(crate) unit: u64,
}

impl Shape {
    pub(crate) fn weight_bytes(self) -> u64 {
        13 * self.layers * self.unit
    }

    /// The most that a job holds at once.
    pub(crate) fn peak(self, job: Job) -> u64 {
        match job {
            Job::Decode => self.weight_bytes(),
            Job::Denoise => self.weight_bytes() + 24 * self.unit,
            Job::Finetune => 4 * self.weight_bytes() + 56 * self.unit,
        }
    }
}

#[derive(Clone, Copy)]
struct Weight {
    key: Key,
    size: u64,
}

pub(crate) struct Model {
    unit: u64,
    weights: Vec<Weight>,
    moments: Vec<[Key; 2]>,
}

impl Model {
    pub(crate) fn load(device: &mut Timeline, Shape { layers, unit }: Shape) -> Self {
        let sizes = (0..layers).flat_map(|_| [1, 1, 1, 1, 3, 3, 3].map(|units| units * unit));
        let weights = sizes.map(|size| Weight { key: result_of(device, &[], size, 1e-4), size });
        let model = Self { unit, weights: weights.collect(), moments: Vec::new() };
        device.end_step(0.0);
        model
    }

    pub(crate) fn step(&mut self, device: &mut Timeline, job: Job) {
        match job {
            Job::Decode => self.infer(device, DECODING, |_| MIB / 64),
            Job::Denoise => self.infer(device, DENOISING, |weight| 4 * weight),
            Job::Finetune => self.train(device),
        }
    }

    fn infer(&self, device: &mut Timeline, rate: f64, result_size: fn(u64) -> u64) {
        let input = result_of(device, &[], result_size(self.unit), 1e-5);
        let output = self.weights.iter().fold(input, |input, weight| {
            let time = weight.size as f64 / rate;
            let output = result_of(device, &[input, weight.key], result_size(weight.size), time);
            device.remove(input);
            output
        });
        device.remove(output);
    }

    fn train(&mut self, device: &mut Timeline) {
        let mut checkpoints = vec![result_of(device, &[], 4 * self.unit, 1e-5)];
        for layer in self.weights.chunks(7) {
            let results = forwards(device, layer, checkpoints[checkpoints.len() - 1]);
            checkpoints.push(result_of(device, &results[7..], 4 * self.unit, 1e-4));
            results[1..].iter().for_each(|&result| device.remove(result));
        }
        let (error, mut gradients) = (checkpoints.pop().unwrap(), Vec::new());
        for (layer, checkpoint) in self.weights.chunks(7).zip(checkpoints).rev() {
            let mut inputs = forwards(device, layer, checkpoint);
            device.remove(inputs.pop().unwrap());
            for (weight, input) in layer.iter().zip(inputs).rev() {
                let time = weight.size as f64 / DENOISING;
                gradients.push(result_of(device, &[error, input], weight.size, time));
                device.launch(&[weight.key], &[error], time);
                device.remove(input);
            }
        }
        device.remove(error);
        if self.moments.is_empty() {
            let zeros =
                |weight: &Weight| [(); 2].map(|()| result_of(device, &[], weight.size, 1e-5));
            self.moments = self.weights.iter().map(zeros).collect();
        }
        for ((weight, &[first, second]), &gradient) in
            self.weights.iter().zip(&self.moments).zip(gradients.iter().rev())
        {
            let time = 7.0 * weight.size as f64 / OPTIMIZING;
            device.launch(&[gradient], &[weight.key, first, second], time);
        }
        gradients.into_iter().for_each(|gradient| device.remove(gradient));
    }
}

/// The input of a layer, and the result of each of its weights.
fn forwards(device: &mut Timeline, layer: &[Weight], input: Key) -> Vec<Key> {
    let mut results = vec![input];
    for weight in layer {
        let reads = [results[results.len() - 1], weight.key];
        results.push(result_of(device, &reads, 4 * weight.size, weight.size as f64 / DENOISING));
    }
    results
}

fn result_of(device: &mut Timeline, reads: &[Key], size: u64, time: f64) -> Key {
    let result = device.add(size);
    device.launch(reads, &[result], time);
    result
}

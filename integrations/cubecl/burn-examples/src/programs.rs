//! Ordinary Burn programs. None of them knows of restow.

use anyhow::Result;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::{Device, Tensor};
use clap::ValueEnum;

use crate::model::{Dimensions, LanguageModel};

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Program {
    /// Train a transformer on batches of changing lengths
    Train,
    /// Generate text, with caches of keys and values that grow at every token
    Generate,
    /// Answer short requests, each of which reads all the weights
    Infer,
    /// Answer requests for several models, of which one is loaded at a time
    Serve,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Size {
    /// Megabytes. Launches take most of the time, and a software driver will do
    Small,
    /// Gigabytes
    Large,
}

/// Takes the number that each step comes to, once the device has worked it out.
pub(crate) type OnStep<'a> = &'a mut dyn FnMut(f32);

impl Program {
    /// Runs it from the same seed, and returns the model that it ends with.
    pub(crate) fn run(
        self,
        size: Size,
        device: &Device,
        on_step: OnStep<'_>,
    ) -> Result<LanguageModel> {
        device.seed(7);
        let (model, rows, length) = match (size, self) {
            (Size::Small, _) => (Dimensions { vocabulary: 256, width: 64, layers: 2 }, 8, 32),
            (Size::Large, Self::Train) => {
                (Dimensions { vocabulary: 8192, width: 768, layers: 6 }, 16, 512)
            }
            (Size::Large, _) => (Dimensions { vocabulary: 8192, width: 1536, layers: 12 }, 16, 256),
        };
        match self {
            Self::Train => train(model, [rows, length], &device.clone().autodiff(), on_step),
            Self::Generate => generate(model, [rows, length], device, on_step),
            Self::Infer => infer(model, [1, length / 8], device, on_step),
            Self::Serve => serve(model, [rows, length], device, on_step),
        }
    }
}

fn train(
    shape: Dimensions,
    [rows, longest]: [usize; 2],
    device: &Device,
    on_step: OnStep<'_>,
) -> Result<LanguageModel> {
    let (mut model, mut adam) = (shape.init(device), AdamConfig::new().init());
    let loss = CrossEntropyLossConfig::new().init(device);
    for eighths in [3, 6, 4, 8, 5, 7, 2, 8] {
        let length = longest * eighths / 8;
        let text = shape.text([rows, length + 1], device);
        let logits = model.forward(text.clone().narrow(1, 0, length));
        let loss = loss.forward(logits.flatten(0, 1), text.narrow(1, 1, length).flatten(0, 1));
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = adam.step(1e-3, model, gradients);
        on_step(loss.try_into_scalar()?);
    }
    Ok(model)
}

fn generate(
    shape: Dimensions,
    [rows, longest]: [usize; 2],
    device: &Device,
    on_step: OnStep<'_>,
) -> Result<LanguageModel> {
    let model = shape.init(device);
    let mut cache = model.transformer.new_autoregressive_cache();
    let mut text = shape.text([rows, longest / 2], device);
    while text.dims()[1] < longest {
        let logits = model.next(text.clone(), &mut cache);
        text = Tensor::cat(vec![text, logits.clone().argmax(2).flatten(1, 2)], 1);
        on_step(logits.mean().try_into_scalar()?);
    }
    Ok(model)
}

fn infer(
    shape: Dimensions,
    [rows, length]: [usize; 2],
    device: &Device,
    on_step: OnStep<'_>,
) -> Result<LanguageModel> {
    let model = shape.init(device);
    for _ in 0..24 {
        on_step(model.forward(shape.text([rows, length], device)).mean().try_into_scalar()?);
    }
    Ok(model)
}

fn serve(
    largest: Dimensions,
    [rows, longest]: [usize; 2],
    device: &Device,
    on_step: OnStep<'_>,
) -> Result<LanguageModel> {
    let mut answer = |quarters: usize| -> Result<_> {
        let shape = Dimensions { width: largest.width * quarters / 4, ..largest };
        let model = shape.init(device);
        for length in [longest / 2, longest, longest / 4] {
            on_step(model.forward(shape.text([rows, length], device)).mean().try_into_scalar()?);
        }
        Ok(model)
    };
    // Each model is dropped before the next is loaded.
    [2, 4, 1, 4].into_iter().try_for_each(|quarters| answer(quarters).map(drop))?;
    answer(2)
}

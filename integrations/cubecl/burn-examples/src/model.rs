//! A small language model, as the Burn book would write it.

use burn::module::Module;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderAutoregressiveCache, TransformerEncoderConfig,
    TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::tensor::{Device, Int, Tensor, TensorData};

/// The dimensions of a model.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dimensions {
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    pub(crate) layers: usize,
}

#[derive(Module, Debug)]
pub(crate) struct LanguageModel {
    embedding: Embedding,
    pub(crate) transformer: TransformerEncoder,
    output: Linear,
}

impl Dimensions {
    /// A model with random weights.
    pub(crate) fn init(self, device: &Device) -> LanguageModel {
        let Self { vocabulary, width, layers } = self;
        let transformer =
            TransformerEncoderConfig::new(width, 4 * width, width.div_ceil(64), layers);
        LanguageModel {
            // Its gradients would be added up with atomics, and no two runs would have the same bits.
            embedding: EmbeddingConfig::new(vocabulary, width).init(device).no_grad(),
            transformer: transformer.with_dropout(0.0).init(device),
            output: LinearConfig::new(width, vocabulary).init(device),
        }
    }

    /// Made-up text, in which each token is the one before plus a step that depends on the row.
    pub(crate) fn text(self, [rows, length]: [usize; 2], device: &Device) -> Tensor<2, Int> {
        let token =
            |at: usize| (at % length * (1 + at / length % 7) + at / length) % self.vocabulary;
        let tokens: Vec<_> = (0..rows * length).map(|at| token(at) as i32).collect();
        Tensor::from_data(TensorData::new(tokens, [rows, length]), device)
    }
}

impl LanguageModel {
    /// The logits of the token after each one.
    pub(crate) fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        self.output.forward(self.transformer.forward(self.input(tokens)))
    }

    /// The logits of the token after the last. Keys and values of the others come from `cache`.
    pub(crate) fn next(
        &self,
        tokens: Tensor<2, Int>,
        cache: &mut TransformerEncoderAutoregressiveCache,
    ) -> Tensor<3> {
        let last = tokens.dims()[1] - 1;
        let hidden = self.transformer.forward_autoregressive_inference(self.input(tokens), cache);
        self.output.forward(hidden.narrow(1, last, 1))
    }

    fn input(&self, tokens: Tensor<2, Int>) -> TransformerEncoderInput {
        let [rows, length] = tokens.dims();
        let mask = generate_autoregressive_mask(rows, length, &tokens.device());
        TransformerEncoderInput::new(self.embedding.forward(tokens)).mask_attn(mask)
    }
}

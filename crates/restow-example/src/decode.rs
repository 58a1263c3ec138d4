//! Decodes several sequences at once, each with a growing key-value cache in every layer.
//!
//! Attention is recorded afresh at each step, since its caches grow and move. All that lies between
//! one attention and the next has fixed shapes, and is a captured command buffer. A sequence that
//! ends gives its row to a new one, whose prompt's keys and values are generated.

use std::ops::Range;

use anyhow::{Result, ensure};
use fastrand::Rng;
use restow::{Error, Lifetime};

use crate::workload::Workload;
use crate::{Graph, Runtime, Tensor};

const VOCABULARY: u32 = 256;

/// The decoding workload.
#[derive(Debug)]
pub struct Decode {
    width: u32,
    layers: u32,
    sequences: u32,
    /// The tokens of a prompt.
    prompts: Range<u32>,
    /// The tokens of a reply.
    replies: Range<u32>,
    /// A full cache is replaced by one with room for this many more tokens.
    growth: u32,
    steps: u32,
}

/// The captured parts of a step, and the tensors through which they meet the rest.
struct Model {
    /// For each layer, what leads up to its attention, and the query, key and value that it leaves.
    layers: Vec<(Graph, Tensor)>,
    /// Where each attention leaves its result.
    attended: Tensor,
    /// From the last attention to the next tokens' embeddings.
    head: Graph,
    logits: Tensor,
}

struct Sequence {
    caches: Vec<Tensor>,
    tokens: u32,
    end: u32,
}

impl Decode {
    /// Some tens of megabytes, for a software driver.
    pub fn small() -> Self {
        let (prompts, replies) = (128..1536, 4..24);
        Self { width: 128, layers: 4, sequences: 12, prompts, replies, growth: 16, steps: 20 }
    }

    /// About 4 GiB.
    pub fn large() -> Self {
        let (prompts, replies) = (2048..14_336, 64..512);
        Self { width: 1024, layers: 4, sequences: 16, prompts, replies, growth: 256, steps: 320 }
    }

    /// The same for at most so many steps.
    #[must_use]
    pub fn at_most(self, steps: u32) -> Self {
        Self { steps: self.steps.min(steps), ..self }
    }

    fn model(&self, runtime: &mut Runtime, dice: &mut Rng) -> Result<Model, Error> {
        // What a capture touches cannot move, so it is kept out of the way of what can.
        let _persistent = runtime.manager().scope(Lifetime::Persistent);
        let width = self.width;
        let mut matrix = |runtime: &mut Runtime, columns| {
            runtime.random([width, columns], 1.0 / width as f32, dice.u32(..), "weights")
        };
        let embeddings = runtime.random([VOCABULARY, width], 1.0, 0, "weights")?;
        let tokens = runtime.random([self.sequences, width], 1.0, 1, "tokens")?;
        let attended = runtime.empty([self.sequences, width], "attended")?;
        let mix = |runtime: &mut Runtime, state, output: &Tensor| {
            let branch = runtime.matmul(&attended, output)?;
            let sum = runtime.add(branch, 1.0, &state)?;
            runtime.softsign(sum)
        };

        let (mut layers, mut state, mut output) = (Vec::new(), tokens.clone(), None);
        for _ in 0..self.layers {
            let projection = matrix(runtime, 3 * width)?;
            let (graph, (next, projected)) = runtime.capture(|runtime| {
                let state = match &output {
                    Some(output) => mix(runtime, state, output)?,
                    None => state,
                };
                runtime.matmul(&state, &projection).map(|projected| (state, projected))
            })?;
            layers.push((graph, projected));
            (state, output) = (next, Some(matrix(runtime, width)?));
        }
        let (output, unembed) = (output.expect("there are layers"), matrix(runtime, VOCABULARY)?);
        let (head, logits) = runtime.capture(|runtime| {
            let state = mix(runtime, state, &output)?;
            let logits = runtime.matmul(&state, &unembed)?;
            runtime.sample_into(&tokens, &logits, &embeddings).map(|()| logits)
        })?;
        Ok(Model { layers, attended, head, logits })
    }

    fn admit(&self, runtime: &mut Runtime, dice: &mut Rng) -> Result<Sequence, Error> {
        let tokens = dice.u32(self.prompts.clone());
        let end = tokens + dice.u32(self.replies.clone());
        let shape = [tokens.next_multiple_of(self.growth), 2 * self.width];
        let caches = (0..self.layers).map(|_| runtime.random(shape, 1.0, dice.u32(..), "cache"));
        Ok(Sequence { caches: caches.collect::<Result<_, _>>()?, tokens, end })
    }

    fn step(
        &self,
        runtime: &mut Runtime,
        model: &Model,
        sequences: &mut [Sequence],
    ) -> Result<(), Error> {
        let entry = 2 * self.width;
        for (layer, (graph, projected)) in model.layers.iter().enumerate() {
            runtime.replay(graph)?;
            for (row, Sequence { caches, tokens, .. }) in (0..).zip(&mut *sequences) {
                let (cache, used) = (&mut caches[layer], *tokens * entry);
                if cache.shape()[0] == *tokens {
                    let larger = runtime.empty([*tokens + self.growth, entry], "cache")?;
                    runtime.copy_into((&larger, 0), (cache, 0), used)?;
                    *cache = larger;
                }
                runtime.copy_into((cache, used), (projected, (3 * row + 1) * self.width), entry)?;
                runtime.attend_into(&model.attended, row, projected, (cache, *tokens + 1))?;
            }
        }
        sequences.iter_mut().for_each(|sequence| sequence.tokens += 1);
        runtime.replay(&model.head)
    }
}

impl Workload for Decode {
    fn name(&self) -> &'static str {
        "decoding"
    }

    /// Returns every step's logits. They depend on every byte of the caches that is in use.
    fn run(&self, runtime: &mut Runtime) -> Result<Vec<Tensor>, Error> {
        let dice = &mut Rng::with_seed(2);
        let model = self.model(runtime, dice)?;
        let per_step = self.sequences * VOCABULARY;
        let history = runtime.empty([self.steps, per_step], "logits")?;
        let mut sequences = Vec::new();
        for _ in 0..self.sequences {
            sequences.push(self.admit(runtime, dice)?);
        }
        for step in 0..self.steps {
            for sequence in sequences.iter_mut().filter(|one| one.tokens == one.end) {
                sequence.caches.clear();
                *sequence = self.admit(runtime, dice)?;
            }
            self.step(runtime, &model, &mut sequences)?;
            runtime.copy_into((&history, step * per_step), (&model.logits, 0), per_step)?;
            runtime.submit()?;
            runtime.manager().mark_step();
        }
        Ok(vec![history])
    }

    fn judge(&self, results: &[Vec<f32>]) -> Result<String> {
        let steps: Vec<_> = results[0].chunks((self.sequences * VOCABULARY) as usize).collect();
        ensure!(steps.windows(2).all(|pair| pair[0] != pair[1]), "a step repeated its logits");
        let (tokens, caches) = (self.steps * self.sequences, self.layers * self.sequences);
        Ok(format!("{tokens} tokens from {caches} growing caches"))
    }
}

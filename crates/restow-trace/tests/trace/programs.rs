//! Families of programs with operations, written as traces, for the traffic of spilling.
//!
//! Seed 0 gives each family's standard member. Any other varies its counts and sizes.

use std::fmt::Write;
use std::ops::RangeInclusive;

use fastrand::Rng;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// The id of an allocation.
type Id = u64;

/// A function that writes one member of a family.
pub(crate) type Family = fn(&mut Program);

/// The trace of the member of `family` that `seed` picks.
pub(crate) fn member(family: Family, seed: u64) -> String {
    let mut program = Program { text: String::new(), last_id: 0, seed, dice: Rng::with_seed(seed) };
    family(&mut program);
    program.text
}

pub(crate) struct Program {
    text: String,
    last_id: Id,
    seed: u64,
    dice: Rng,
}

impl Program {
    /// A parameter of the family: `standard` for seed 0, and else from `range`.
    fn pick(&mut self, standard: u64, range: RangeInclusive<u64>) -> u64 {
        if self.seed == 0 { standard } else { self.dice.u64(range) }
    }

    /// One of `choices`, of which the nth is taken 1/n as often as the first.
    fn popular<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        let weights = (1..=choices.len()).map(|rank| 1.0 / rank as f64);
        let mut left = self.dice.f64() * weights.clone().sum::<f64>();
        let before = weights.take_while(|weight| {
            left -= weight;
            left > 0.0
        });
        &choices[before.count().min(choices.len() - 1)]
    }

    fn run(&mut self, reads: &[Id], writes: &[Id]) {
        let list = |ids: &[Id]| ids.iter().map(|id| format!(" {id}")).collect::<String>();
        writeln!(self.text, "o{} >{}", list(reads), list(writes)).unwrap();
    }

    /// A new allocation, which an operation computes from `reads`.
    fn make(&mut self, size: u64, reads: &[Id]) -> Id {
        self.last_id += 1;
        writeln!(self.text, "a {} {size}", self.last_id).unwrap();
        self.run(reads, &[self.last_id]);
        self.last_id
    }

    fn load(&mut self, count: u64, size: u64) -> Vec<Id> {
        (0..count).map(|_| self.make(size, &[])).collect()
    }

    fn free(&mut self, id: Id) {
        writeln!(self.text, "f {id}").unwrap();
    }

    /// One pass of a tensor of `size` bytes through the weights.
    fn through(&mut self, weights: &[Id], size: u64) {
        let mut tensor = self.make(size, &[]);
        for &weight in weights {
            let result = self.make(size, &[tensor, weight]);
            self.free(std::mem::replace(&mut tensor, result));
        }
        self.free(tensor);
    }
}

/// Decoding: the same weights, in order, for every token.
pub(crate) fn scan(p: &mut Program) {
    let (weights, unit) = (p.pick(120, 60..=300), p.pick(16, 4..=24) * MIB);
    let model: Vec<Id> = (0..weights).map(|index| p.make((1 + index % 5) * unit, &[])).collect();
    for _ in 0..p.pick(30, 20..=40) {
        p.through(&model, 16 * KIB);
    }
}

/// Each weight serves many micro-batches or tiles in a row.
pub(crate) fn bursts(p: &mut Program) {
    let burst = p.pick(24, 17..=80);
    in_bursts(p, 1, burst..=burst);
}

/// The same, with a number of tiles that changes from one burst to the next.
pub(crate) fn uneven_bursts(p: &mut Program) {
    let burst = p.pick(24, 4..=40);
    in_bursts(p, 1, burst / 2..=burst);
}

/// The several weights of each layer serve many micro-batches in a row.
pub(crate) fn layer_bursts(p: &mut Program) {
    let (layer, burst) = (p.pick(4, 2..=7), p.pick(24, 4..=40));
    in_bursts(p, layer as usize, burst..=burst);
}

fn in_bursts(p: &mut Program, layer: usize, burst: RangeInclusive<u64>) {
    let (weights, size) = (p.pick(200, 100..=240), p.pick(16, 8..=48) * MIB);
    let model = p.load(weights, size);
    for _ in 0..p.pick(20, 12..=20) {
        let repeated = |layer: &[Id]| layer.repeat(p.dice.u64(burst.clone()) as usize);
        let order: Vec<Id> = model.chunks(layer).flat_map(repeated).collect();
        p.through(&order, 16 * KIB);
    }
}

/// One model, and conversations with caches of their own, which take turns at random.
pub(crate) fn chats(p: &mut Program) {
    let (layers, cache) = (p.pick(24, 12..=40), p.pick(4, 2..=8) * MIB);
    let conversations = p.pick(64, 32..=100);
    chats_of(p, layers, cache, conversations);
}

/// The same with few conversations, so that the model takes most of the budget.
pub(crate) fn few_chats(p: &mut Program) {
    let (layers, conversations) = (p.pick(12, 8..=16), p.pick(24, 12..=24));
    chats_of(p, layers, 4 * MIB, conversations);
}

fn chats_of(p: &mut Program, layers: u64, cache: u64, conversations: u64) {
    let model = p.load(layers, 32 * MIB);
    let caches: Vec<_> = (0..conversations).map(|_| p.load(layers, cache)).collect();
    for _ in 0..p.pick(200, 120..=400) {
        let own = p.popular(&caches);
        for _ in 0..p.dice.u32(2..=12) {
            model.iter().zip(own).for_each(|(&weight, &cache)| p.run(&[weight], &[cache]));
        }
    }
}

fn load_models(p: &mut Program, count: u64) -> Vec<Vec<Id>> {
    let load = |_| {
        let (weights, size) = (p.dice.u64(20..=50), p.dice.u64(8..=32) * MIB);
        p.load(weights, size)
    };
    (0..count).map(load).collect()
}

/// A server decodes a few tokens with one model, and then with another.
pub(crate) fn random_models(p: &mut Program) {
    let (count, longest) = (p.pick(8, 5..=14), p.pick(20, 6..=30));
    let models = load_models(p, count);
    for _ in 0..p.pick(100, 60..=200) {
        let model = p.popular(&models);
        for _ in 0..p.dice.u64(2..=longest) {
            let size = p.dice.u64(100 * KIB..2 * MIB);
            p.through(model, size);
        }
    }
}

/// A mixture of experts whose routing favours those that it chose of late, and has no period.
pub(crate) fn experts(p: &mut Program) {
    let (count, active) = (p.pick(128, 48..=160), p.pick(8, 2..=8) as usize);
    let (layers, size) = (p.pick(24, 8..=24), p.pick(2, 1..=6) * MIB);
    let layer = |_| (p.make(8 * MIB, &[]), p.load(count, size), Vec::new());
    let mut model: Vec<_> = (0..layers).map(layer).collect();
    for _ in 0..p.pick(400, 200..=400) {
        for (shared, own, lately) in &mut model {
            let mut chosen = Vec::new();
            while chosen.len() < active {
                let repeats = !lately.is_empty() && p.dice.f64() < 0.7;
                let from = if repeats { &lately[lately.len().saturating_sub(32)..] } else { &*own };
                let expert = from[p.dice.usize(..from.len())];
                chosen.extend((!chosen.contains(&expert)).then_some(expert));
            }
            chosen.sort_unstable();
            lately.extend(&chosen);
            p.through(&[*shared], 16 * KIB);
            let result = p.make(8 * KIB, &chosen);
            p.free(result);
        }
    }
}

/// Uses at random within a window that drifts over all the allocations, as a viewer's tiles are used.
pub(crate) fn moving_hot_set(p: &mut Program) {
    let (count, size) = (p.pick(600, 300..=1000), p.pick(8, 2..=16) * MIB);
    let (tiles, hot) = (p.load(count, size), count / p.pick(5, 4..=10));
    let dwell = p.pick(10, 5..=20);
    for time in 0..4 * count * dwell {
        let tile = tiles[((time / dwell + p.dice.u64(..hot)) % count) as usize];
        p.through(&[tile], 16 * KIB);
    }
}

/// Scans over all the models alternate with phases in which they take turns at random.
pub(crate) fn changing_phases(p: &mut Program) {
    let count = p.pick(8, 6..=12);
    let models = load_models(p, count);
    for _ in 0..4 {
        for _ in 0..p.pick(15, 8..=25) {
            p.through(&models.concat(), 16 * KIB);
        }
        for _ in 0..p.pick(40, 20..=60) {
            let model = p.popular(&models);
            (0..p.dice.u32(2..=10)).for_each(|_| p.through(model, 16 * KIB));
        }
    }
}

/// Training with an optimizer's state, on inputs whose length changes at every step.
pub(crate) fn changing_lengths(p: &mut Program) {
    let (layers, size) = (p.pick(48, 24..=64), p.pick(16, 8..=32) * MIB);
    let (weights, moments) = (p.load(layers, size), p.load(layers, 2 * size));
    for _ in 0..p.pick(20, 12..=30) {
        let length = p.dice.u64(size / 2..3 * size);
        let mut activations = vec![p.make(length, &[])];
        for (index, &weight) in weights.iter().enumerate() {
            activations.push(p.make(length, &[activations[index], weight]));
        }
        let (mut error, mut gradients) = (activations.pop().unwrap(), Vec::new());
        for (&weight, activation) in weights.iter().zip(activations).rev() {
            gradients.push(p.make(size, &[error, activation]));
            let earlier = p.make(length, &[error, weight]);
            p.free(std::mem::replace(&mut error, earlier));
            p.free(activation);
        }
        p.free(error);
        for ((&weight, &moment), gradient) in
            weights.iter().zip(&moments).zip(gradients.into_iter().rev())
        {
            p.run(&[gradient], &[moment, weight]);
            p.free(gradient);
        }
    }
}

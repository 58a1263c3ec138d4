//! Families of workloads that are hard for an allocator with whole pages.
//!
//! Seed 0 gives each family's standard member. Any other varies its counts and sizes.

use crate::Workload;
use crate::script::{KIB, MIB, Script};

/// A kind of workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Every cache is replaced by one a token longer, at every token.
    GrowingCaches,
    /// The same, beside a model's weights.
    CachesBesideWeights,
    /// Three sizes in turn. Nothing is freed.
    ThreeSizes,
    /// Many experts' matrices of about 1 MiB. Nothing is freed.
    ExpertWeights,
    /// Sizes that differ too little for small ones to fill the gaps between large ones.
    EvenChurn,
    /// A small allocation lies in a large page, and two large ones follow.
    StuckInALargePage,
    /// A few allocations of gigabytes, whose sizes vary from step to step.
    VaryingLogits,
    /// Two temporaries that keep growing, beside three large allocations.
    GrowingTemporaries,
    /// A buffer grows, and each step leaves one small allocation behind.
    RisingWithSurvivors,
}

impl Family {
    /// The families whose allocations are each about 2% of the peak or less.
    pub const FINE: [Self; 5] = [
        Self::GrowingCaches,
        Self::CachesBesideWeights,
        Self::ThreeSizes,
        Self::ExpertWeights,
        Self::EvenChurn,
    ];
    /// The families in which one allocation is a large part of the peak.
    pub const COARSE: [Self; 4] = [
        Self::StuckInALargePage,
        Self::VaryingLogits,
        Self::GrowingTemporaries,
        Self::RisingWithSurvivors,
    ];

    /// The member that `seed` picks.
    pub fn member(self, seed: u64) -> Workload {
        let (name, write): (_, fn(&mut Script)) = match self {
            Self::GrowingCaches => ("growing-caches", |it| growing_caches(it, 4 * KIB, 512..1536)),
            Self::CachesBesideWeights => ("caches-beside-weights", caches_beside_weights),
            Self::ThreeSizes => {
                ("three-sizes", |it| in_turn(it, [1536 * KIB, 2048 * KIB, 2560 * KIB], 5000))
            }
            Self::ExpertWeights => {
                ("expert-weights", |it| in_turn(it, [884_736, 884_736, 1_290_240], 18_432))
            }
            Self::EvenChurn => ("even-churn", even_churn),
            Self::StuckInALargePage => ("stuck-in-a-large-page", stuck_in_a_large_page),
            Self::VaryingLogits => ("varying-logits", varying_logits),
            Self::GrowingTemporaries => ("growing-temporaries", growing_temporaries),
            Self::RisingWithSurvivors => ("rising-with-survivors", rising_with_survivors),
        };
        Script::write(name, seed, write)
    }
}

fn growing_caches(script: &mut Script, token: u64, lengths: std::ops::Range<u64>) {
    let (count, token) = (script.vary(64, 60), script.vary(token, 100));
    let (first, last) = (script.vary(lengths.start, 25), script.vary(lengths.end, 25));
    let mut caches: Vec<u32> = (0..count).map(|_| script.allocate(first * token)).collect();
    for length in first + 1..=last {
        for cache in &mut caches {
            let old = std::mem::replace(cache, script.allocate(length * token));
            script.free(old);
        }
    }
}

fn caches_beside_weights(script: &mut Script) {
    let unit = script.vary(MIB, 50);
    for size in [8, 2, 2, 8, 28, 28, 28].repeat(32) {
        script.allocate(size * unit);
    }
    growing_caches(script, 8 * KIB, 2048..4096);
}

fn in_turn(script: &mut Script, sizes: [u64; 3], count: u64) {
    let sizes = sizes.map(|size| script.vary(size, 50));
    for size in sizes.into_iter().cycle().take(script.vary(count, 50) as usize) {
        script.allocate(size);
    }
}

fn even_churn(script: &mut Script) {
    let (count, least) = (script.vary(500, 200) as usize, script.vary(MIB, 200));
    let most = script.vary(2 * least, 50);
    let allocate = |script: &mut Script| {
        let size = script.rng.u64(least..=most);
        script.allocate(size)
    };
    let mut live: Vec<u32> = (0..count).map(|_| allocate(script)).collect();
    for _ in 0..4 * count {
        let index = script.rng.usize(..count);
        script.free(live[index]);
        live[index] = allocate(script);
    }
}

fn stuck_in_a_large_page(script: &mut Script) {
    let unit = script.vary(MIB, 200);
    let [first, small, second, third] =
        [381, 21, 206, 196].map(|size| script.vary(size * unit, 10));
    script.allocate_and_free(&[first]);
    let small = script.allocate(small);
    script.allocate(second);
    script.free(small);
    script.allocate(third);
}

fn varying_logits(script: &mut Script) {
    let row = script.vary(151_936, 15);
    for rows in [15_000, 17_000, 19_000, 20_480, 13_000, 14_500].repeat(3) {
        let rows = script.vary(rows, 15);
        let [one, other] = [(); 2].map(|()| rows * script.rng.u64(8000..=24_000));
        script.allocate_and_free(&[rows * row, rows * row, one, other]);
    }
}

fn growing_temporaries(script: &mut Script) {
    for size in [4_000_000_000, 4_000_000_000, 2 << 30] {
        let size = script.vary(size, 5);
        script.allocate(size);
    }
    let token = script.vary(4 * KIB, 100);
    for length in (256..=131_072).step_by(256) {
        (0..10).for_each(|_| script.allocate_and_free(&[length * token; 2]));
    }
}

fn rising_with_survivors(script: &mut Script) {
    let (steps, step, survivor) =
        (script.vary(100, 100), script.vary(2 * MIB, 200), script.vary(64 * KIB, 200));
    for count in 1..=steps {
        let buffer = script.allocate(count * step);
        script.allocate(survivor);
        script.free(buffer);
    }
}

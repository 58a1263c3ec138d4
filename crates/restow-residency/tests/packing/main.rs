//! Packing, on a simulated timeline.

mod programs;
mod timeline;

use programs::{Job, Model, Shape};
use restow_residency::Packing;
use timeline::{LINK, MIB, Step, Timeline};

const TIMED: Packing =
    Packing { unpack_ahead: 128 * MIB, is_timed: true, remaps: None, smallest: 0 };
/// The shares of their sizes that bf16 and random bytes pack to.
const BF16: f64 = 0.705;
const RANDOM: f64 = 1.004;
/// Every program must have settled after this many steps.
const SETTLING: usize = 4;

/// Models with about `layers` times 416 MiB of weights.
fn shapes(layers: u64) -> [Shape; 3] {
    [(1, 32), (2, 17), (5, 6)]
        .map(|(times, unit)| Shape { layers: times * layers, unit: unit * MIB })
}

struct Run {
    device: Timeline,
    model: Model,
}

impl Run {
    fn new(shape: Shape, limit: f64, packing: Option<Packing>, ratio: f64) -> Self {
        let mut device = Timeline::new(limit as u64, packing, ratio);
        Self { model: Model::load(&mut device, shape), device }
    }

    fn step(&mut self, job: Job, pause: f64) -> Step {
        self.model.step(&mut self.device, job);
        self.device.end_step(pause)
    }

    fn steps(&mut self, job: Job, count: usize) -> Vec<Step> {
        (0..count).map(|_| self.step(job, 0.0)).collect()
    }
}

/// The settled steps of a job in a `share` of its peak.
fn settled(job: Job, shape: Shape, share: f64, packing: Option<Packing>, ratio: f64) -> Vec<Step> {
    let limit = shape.peak(job) as f64 * share;
    Run::new(shape, limit, packing, ratio).steps(job, 20).split_off(SETTLING)
}

fn mean_time(steps: &[Step]) -> f64 {
    steps.iter().map(|step| step.time).sum::<f64>() / steps.len() as f64
}

#[test]
fn weights_of_up_to_a_quarter_more_than_the_limit_never_cross_and_are_packed_once() {
    for (shape, share) in
        shapes(14).into_iter().flat_map(|it| [0.95, 0.87, 0.8].map(|share| (it, share)))
    {
        // No more is unpacked than must be packed, with a tenth of the limit for windows.
        let most_unpacked = shape.weight_bytes() as f64 * (1.0 - 0.9 * share) / (1.0 - BF16);
        for step in settled(Job::Decode, shape, share, Some(TIMED), BF16) {
            assert_eq!((step.fetched, step.saved, step.packed), (0, 0, 0), "{shape:?} at {share}");
            assert!(step.unpacked as f64 <= most_unpacked, "{shape:?} at {share}: {step:?}");
            assert!(step.time <= 1.35 * step.work, "{shape:?} at {share}: {step:?}");
        }
    }
}

#[test]
fn with_less_room_the_device_holds_packed_weights_and_the_link_is_kept_busy() {
    for (shape, share) in
        shapes(14).into_iter().flat_map(|it| [0.5, 0.4, 0.3].map(|share| (it, share)))
    {
        let weights = shape.weight_bytes() as f64;
        // The window to unpack in, two of the largest weights, and the scratch with the margin. Besides
        // those, an eighth of what crosses is fetched ahead or kept free.
        let plain = TIMED.unpack_ahead + 2 * 3 * shape.unit + 48 * MIB;
        let steps = settled(Job::Decode, shape, share, Some(TIMED), BF16);
        for step in &steps {
            assert!(
                step.fetched as f64 * 7.0 / 8.0 <= weights * (BF16 - share) + plain as f64,
                "{shape:?} at {share}: {step:?}"
            );
            assert_eq!(step.packed, 0, "{shape:?} at {share}");
        }
        let fetched = steps.iter().map(|step| step.fetched).sum::<u64>() / steps.len() as u64;
        let link_time = fetched as f64 / LINK;
        assert!(mean_time(&steps) <= 1.04 * link_time, "{shape:?} at {share}: {steps:?}");
    }
}

#[test]
fn a_program_that_hides_the_link_packs_nothing() {
    for (shape, share) in
        shapes(14).into_iter().flat_map(|it| [0.9, 0.5, 0.4].map(|share| (it, share)))
    {
        let limit = shape.peak(Job::Denoise) as f64 * share;
        let steps = Run::new(shape, limit, Some(TIMED), BF16).steps(Job::Denoise, 12);
        assert!(steps.iter().all(|step| step.packed + step.unpacked == 0), "{shape:?} at {share}");
        assert!(mean_time(&steps[SETTLING..]) <= 1.01 * steps[0].work, "{shape:?} at {share}");
    }
}

#[test]
fn a_caller_without_a_clock_always_packs() {
    let untimed = Some(Packing::default());
    for step in settled(Job::Denoise, shapes(14)[2], 0.85, untimed, BF16) {
        assert!(step.unpacked > 0 && step.fetched == 0, "{step:?}");
    }
}

#[test]
fn training_that_waits_only_in_its_optimizer_gains_and_settles() {
    for (shape, share) in shapes(5)
        .into_iter()
        .flat_map(|it| [0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.52].map(|share| (it, share)))
    {
        let [plain, packed] =
            [None, Some(TIMED)].map(|it| settled(Job::Finetune, shape, share, it, BF16));
        // Where the waits come to under 3%, packing can cost a little more than they do.
        let (before, after) = (mean_time(&plain), mean_time(&packed));
        let most = if before < 1.03 * plain[0].work { 1.02 } else { 1.005 };
        assert!(after <= most * before, "{shape:?} at {share}: {after} against {before}");
        for step in &packed {
            assert_eq!(step.is_packing, packed[0].is_packing, "{shape:?} at {share}");
            assert!(step.time <= 1.18 * step.work, "{shape:?} at {share}: {step:?}");
        }
    }
}

#[test]
fn bytes_that_do_not_pack_are_seldom_tried() {
    for (job, layers) in [(Job::Decode, 14), (Job::Finetune, 5)] {
        for shape in shapes(layers) {
            let [plain, tried] = [None, Some(TIMED)].map(|it| settled(job, shape, 0.5, it, RANDOM));
            assert!(mean_time(&tried) <= 1.02 * mean_time(&plain), "{job:?}, {shape:?}");
            let (packed, fetched) = tried
                .iter()
                .fold((0, 0), |sums, step| (sums.0 + step.packed, sums.1 + step.fetched));
            assert!(tried[0].is_packing && packed <= fetched / 16, "{job:?}, {shape:?}: {packed}");
        }
    }
}

#[test]
fn bytes_that_pack_are_found_after_bytes_that_did_not() {
    let shape = shapes(5)[2];
    let mut run = Run::new(shape, shape.peak(Job::Finetune) as f64 * 0.5, Some(TIMED), RANDOM);
    let before = run.steps(Job::Finetune, 6)[5];
    run.device.ratio = BF16;
    let after = run.steps(Job::Finetune, 3)[2];
    assert!(
        after.unpacked > shape.weight_bytes() / 2 && after.fetched < before.fetched,
        "{after:?}"
    );
}

#[test]
fn packing_stops_when_the_program_comes_to_hide_the_link_and_starts_again_after() {
    for shape in shapes(14) {
        let mut run = Run::new(shape, shape.peak(Job::Denoise) as f64 * 0.5, Some(TIMED), BF16);
        assert!(run.steps(Job::Decode, 8)[7].is_packing);
        for step in &run.steps(Job::Denoise, 20)[9..] {
            assert!(!step.is_packing && step.unpacked == 0, "{shape:?}: {step:?}");
        }
        assert!(run.steps(Job::Decode, 2)[1].is_packing);
    }
}

#[test]
fn idle_spells_between_requests_do_not_stop_packing() {
    let shape = shapes(14)[0];
    let mut run = Run::new(shape, shape.weight_bytes() as f64 * 0.5, Some(TIMED), BF16);
    run.steps(Job::Decode, 1);
    for index in 0..100 {
        assert!(
            run.step(Job::Decode, if index % 9 == 8 { 30.0 } else { 0.0 }).is_packing,
            "{index}"
        );
    }
}

#[test]
fn weights_become_plain_again_when_there_is_room() {
    for shape in shapes(14) {
        let weights = shape.weight_bytes();
        let mut run = Run::new(shape, weights as f64 * 0.97, Some(TIMED), BF16);
        let alone = run.steps(Job::Decode, 5)[4].unpacked;
        let other = run.device.add(weights / 6);
        let crowded = (0..5).map(|_| {
            run.device.launch(&[other], &[], 0.0);
            run.step(Job::Decode, 0.0).unpacked
        });
        assert!(crowded.last().unwrap() > 2 * alone);
        run.device.remove(other);
        let after = run.steps(Job::Decode, 12)[11].unpacked;
        assert!(after <= alone * 5 / 4, "{shape:?}: {after} against {alone}");
    }
}

#[test]
fn a_caller_that_remaps_keeps_only_weights_packed_and_only_while_the_link_bounds_the_program() {
    let remapping = Some(Packing { remaps: Some(32 * MIB), ..TIMED });
    for shape in shapes(14) {
        let last = *settled(Job::Decode, shape, 0.8, remapping, BF16).last().unwrap();
        assert!(last.fetched == 0 && last.unpacked > 0, "{shape:?}: {last:?}");
    }
    for shape in shapes(5) {
        let steps = settled(Job::Finetune, shape, 0.52, remapping, BF16);
        assert!(steps.iter().all(|step| step.packed == 0), "{shape:?}: {steps:?}");
    }
}

#[test]
fn a_caller_that_remaps_small_pieces_keeps_nothing_packed() {
    let remapping = Some(Packing { remaps: Some(16 * MIB), ..TIMED });
    for shape in shapes(14) {
        let last = *settled(Job::Decode, shape, 0.8, remapping, BF16).last().unwrap();
        assert!(last.fetched > 0 && last.unpacked == 0, "{shape:?}: {last:?}");
    }
}

/// A step that pushes the weights out with one large temporary, and works for long on something small before
/// or after that. It waits for the device, and ends by reading the weights quickly.
fn step_with_a_lull(foresees: bool, is_lull_first: bool) -> Step {
    let mut device = Timeline::new(1600 * MIB, None, BF16);
    if foresees {
        device.foresee_growth();
    }
    let weights: Vec<_> = (0..40).map(|_| device.add(32 * MIB)).collect();
    let small = device.add(MIB);
    let step = |_| {
        for is_lull in [is_lull_first, !is_lull_first] {
            let temporary = device.add(if is_lull { MIB } else { 1200 * MIB });
            (0..if is_lull { 200 } else { 1 }).for_each(|_| {
                device.launch(&[small], &[temporary], 2e-4);
            });
            device.remove(temporary);
        }
        let before = device.end_step(0.0);
        weights.iter().for_each(|&weight| device.launch(&[weight], &[small], 1e-5));
        let reading = device.end_step(0.0);
        Step {
            time: before.time + reading.time,
            fetched: before.fetched + reading.fetched,
            ..reading
        }
    };
    (0..8).map(step).last().unwrap()
}

#[test]
fn free_room_is_fetched_into_only_if_it_is_foreseen_to_stay_free() {
    let [blind, foreseeing] = [false, true].map(|foresees| step_with_a_lull(foresees, false));
    assert!(foreseeing.time < 0.85 * blind.time, "{foreseeing:?} against {blind:?}");
    let [blind, foreseeing] = [false, true].map(|foresees| step_with_a_lull(foresees, true));
    assert!(foreseeing.fetched <= blind.fetched, "{foreseeing:?} against {blind:?}");
}

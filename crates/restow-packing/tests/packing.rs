//! The host's version of the format: every bit comes back, in as few bytes as promised.

use std::collections::BTreeSet;

use fastrand::Rng;
use restow_packing::{
    Contents, Error, TILE, bound, fill_with_hard_cases, measure, pack, same_tiles, unpack,
};

const TILE_BYTES: usize = TILE as usize;

fn hard_cases(seed: u64, size: usize) -> Vec<u8> {
    let mut plain = vec![0; size];
    fill_with_hard_cases(seed, &mut plain);
    plain
}

/// Packs into exactly the measured size, and checks that the bytes come back.
fn round_trip(plain: &[u8]) -> Vec<u8> {
    let mut packed = vec![0xa5; measure(plain) as usize];
    assert_eq!(pack(plain, &mut packed), Ok(packed.len() as u64));
    assert!(packed.len() as u64 <= bound(plain.len() as u64));
    let mut again = vec![0x5a; plain.len()];
    unpack(&packed, &mut again).unwrap();
    assert!(again == plain, "{} bytes came back changed", plain.len());
    packed
}

fn ratio(plain: &[u8]) -> f64 {
    round_trip(plain).len() as f64 / plain.len() as f64
}

#[test]
fn hard_cases_of_any_length_come_back() {
    for seed in 0..300 {
        round_trip(&hard_cases(seed, Rng::with_seed(seed).usize(..12 * TILE_BYTES)));
    }
    for size in (0..9).chain(TILE_BYTES - 5..TILE_BYTES + 6) {
        round_trip(&hard_cases(size as u64, size));
    }
}

#[test]
fn the_hard_cases_reach_every_form_and_the_ends_of_every_field() {
    let tiles = 2000;
    let packed = round_trip(&hard_cases(1, tiles * TILE_BYTES));
    let heads = || packed.as_chunks::<8>().0[..tiles].iter().map(|entry| &entry[4..]);
    assert_eq!(heads().map(|head| head[0]).collect::<BTreeSet<_>>(), (0..5).collect());
    // With a symbol for every exponent, fp16 would be no smaller than raw.
    for (form, highest_window, most_symbol_words) in [(2, 239, 96), (3, 239, 48), (4, 26, 80)] {
        let field = |at: usize| -> BTreeSet<u8> {
            heads().filter(|head| head[0] == form).map(|head| head[at]).collect()
        };
        assert!(field(1).contains(&0) && field(1).contains(&highest_window), "form {form}");
        assert!(
            field(2).contains(&0) && field(2).last() >= Some(&most_symbol_words),
            "form {form}"
        );
        assert!(field(3).contains(&0) && field(3).last() > Some(&20), "form {form}");
    }
}

#[test]
fn every_16_bit_pattern_comes_back_from_among_floats() {
    for contents in [Contents::Bf16, Contents::F16, Contents::F32] {
        let mut plain = vec![0; 128 << 16];
        contents.fill(2, &mut plain);
        for (pattern, chunk) in (0..=u16::MAX).zip(plain.chunks_mut(128)) {
            let at = usize::from(pattern % 32) * 4 + 2;
            chunk[at..at + 2].copy_from_slice(&pattern.to_le_bytes());
        }
        assert!(ratio(&plain) < 0.97, "{contents:?} must be packed for this to test anything");
    }
}

#[test]
fn a_tile_of_nothing_but_escapes_stays_raw() {
    let far_apart = [0x0081_u16, 0x7f01, 0xff02, 0x8083].map(u16::to_le_bytes);
    let plain = far_apart.as_flattened().repeat(TILE_BYTES / 8);
    assert_eq!(round_trip(&plain).len() as u64, bound(TILE));
}

#[test]
fn contents_pack_as_they_say() {
    for (contents, most) in Contents::ALL.into_iter().zip([1.004, 0.69, 0.88, 0.85, 0.006]) {
        let mut plain = vec![0; 1 << 20];
        contents.fill(3, &mut plain);
        let (real, said) = (ratio(&plain), contents.packed_size(1 << 20) as f64 / 1_048_576.0);
        assert!(real <= most && (real - said).abs() < 0.0015, "{contents:?}: {real}, not {said}");
    }
}

#[test]
fn the_window_follows_the_scale_and_ignores_zeros() {
    let mut plain = vec![0; 1 << 18];
    Contents::F32.fill(4, &mut plain);
    let values = plain.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
    let as_bf16 = |change: &dyn Fn(usize, f32) -> f32| -> Vec<u8> {
        let changed = values.clone().enumerate().map(|(index, value)| change(index, value));
        changed.flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes()).collect()
    };
    for step in -40..40 {
        let scale = 4.3_f32.powi(step);
        assert!(ratio(&as_bf16(&|_, value| value * scale)) < 0.69, "at a scale of {scale}");
    }
    assert!(ratio(&as_bf16(&|index, value| if index % 51 == 0 { 0.0 } else { value })) < 0.71);
}

#[test]
fn the_sizes_of_parts_add_up() {
    let plain = hard_cases(5, 9 * TILE_BYTES + 7);
    let parts: u64 = plain.chunks(2 * TILE_BYTES).map(measure).sum();
    assert_eq!(parts, measure(&plain));
}

#[test]
fn a_target_that_is_too_small_is_refused_with_the_size() {
    let plain = hard_cases(6, 5 * TILE_BYTES);
    let needed = measure(&plain);
    for room in [0, 7, needed / 2, needed - 1] {
        assert_eq!(pack(&plain, &mut vec![0; room as usize]), Err(Error::NoRoom { needed }));
    }
}

#[test]
fn damaged_bytes_never_panic_and_a_cut_is_found() {
    let mut plain = hard_cases(7, 6 * TILE_BYTES + 100);
    let (packed, mut rng) = (round_trip(&plain), Rng::with_seed(7));
    assert_eq!(unpack(&packed[..packed.len() - 1], &mut plain), Err(Error::Malformed { tile: 6 }));
    let mut refused = 0;
    for _ in 0..2000 {
        let mut damaged = packed.clone();
        damaged[rng.usize(..7 * 8)] = [rng.u8(..), rng.u8(..5)][rng.usize(..2)];
        refused += usize::from(unpack(&damaged, &mut plain).is_err());
    }
    assert!(refused > 500);
}

#[test]
fn tiles_are_the_same_in_any_order_but_not_with_a_changed_bit() {
    let mut plain = vec![0; 2 * TILE_BYTES];
    Contents::Random.fill(8, &mut plain);
    let packed = round_trip(&plain);
    let (directory, bodies) = packed.split_at(16);
    let mut swapped =
        [&directory[8..], &directory[..8], &bodies[TILE_BYTES..], &bodies[..TILE_BYTES]].concat();
    assert!(same_tiles(&packed, &swapped, plain.len()));
    swapped[100] ^= 1;
    assert!(!same_tiles(&packed, &swapped, plain.len()));
}

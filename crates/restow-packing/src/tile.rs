//! Chooses the form of one tile, and writes and reads its body.

use crate::exponents;
use crate::floats::Floats;
use crate::head::{Float, Head, ROW_BYTES, TILE_BYTES, WORD, read_rows, write_rows};

/// The floats to try in turn, each with the size of body that ends the search. Data that one of them
/// packs this well is hardly ever packed better by a later one, and every trial costs a kernel time.
const TRIALS: [(Float, usize); 3] =
    [(Float::Bf16, TILE_BYTES * 3 / 4), (Float::F32, TILE_BYTES * 7 / 8), (Float::F16, 0)];

pub(crate) fn choose(plain: &[u8]) -> Head {
    let Ok(tile) = <&[u8; TILE_BYTES]>::try_from(plain) else { return Head::Raw };
    if tile[WORD..] == tile[..TILE_BYTES - WORD] {
        return Head::Repeated;
    }
    let (mut best, size) = (Head::Raw, |head: Head| head.body_bytes(TILE_BYTES));
    for (float, good_enough) in TRIALS {
        let coding = exponents::plan(&Floats::split(float, tile).exponents[..float.groups()]);
        let trial = coding.map(|coding| Head::Floats(float, coding));
        best = trial.filter(|&trial| size(trial) < size(best)).unwrap_or(best);
        if size(best) <= good_enough {
            break;
        }
    }
    best
}

/// Fills `body` from a tile for which `head` was chosen.
pub(crate) fn write(head: Head, plain: &[u8], body: &mut [u8]) {
    match head {
        Head::Raw => {
            let (bytes, padding) = body.split_at_mut(plain.len());
            bytes.copy_from_slice(plain);
            padding.fill(0);
        }
        Head::Repeated => body.copy_from_slice(&plain[..WORD]),
        Head::Floats(float, coding) => {
            let floats = Floats::split(float, plain.try_into().expect("a short tile is raw"));
            let (kept, coded) = body.split_at_mut(float.kept_rows() * ROW_BYTES);
            write_rows(&floats.kept, kept);
            exponents::encode(&floats.exponents[..float.groups()], coding, coded);
        }
    }
}

/// Fills a tile from a body of the size that `head` gives. `None` if they do not fit together.
pub(crate) fn read(head: Head, body: &[u8], plain: &mut [u8]) -> Option<()> {
    match head {
        Head::Raw => plain.copy_from_slice(&body[..plain.len()]),
        Head::Repeated => whole(plain)?.as_chunks_mut::<WORD>().0.fill(*body.first_chunk()?),
        Head::Floats(float, coding) => {
            let (kept, coded) = body.split_at(float.kept_rows() * ROW_BYTES);
            let mut floats = Floats::default();
            read_rows(kept, &mut floats.kept);
            exponents::decode(coded, coding, &mut floats.exponents[..float.groups()])?;
            floats.join(float, whole(plain)?);
        }
    }
    Some(())
}

fn whole(plain: &mut [u8]) -> Option<&mut [u8; TILE_BYTES]> {
    plain.try_into().ok()
}

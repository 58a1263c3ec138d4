//! Codes a tile's exponents as codes, symbols and escapes, by the table in the README.

use crate::head::{Coding, LANES, ROW_BYTES, Row, WORD};

/// The places that a code alone tells. On normal data the best three start at the mean exponent.
const COMMON: core::ops::Range<u8> = 5..8;
/// The place that each symbol stands for.
const RARE_PLACES: [u8; 7] = [0, 1, 2, 3, 4, 8, 9];
const ESCAPE: u8 = RARE_PLACES.len() as u8;
const WINDOW_PLACES: u8 = 10;
const SYMBOL_BITS: usize = 3;
/// The kernels add a window's start to four places at once, and mark an escape as place 16. No such
/// sum may carry.
const HIGHEST_WINDOW: u32 = 239;

/// How these rows of exponents are to be coded. `None` if a head cannot count their escapes.
pub(crate) fn plan(exponents: &[Row]) -> Option<Coding> {
    let sample = [0, exponents.len() / 2].map(|group| exponents[group]);
    let sample = sample.as_flattened().iter().flat_map(|four| four.to_le_bytes());
    let (sum, count) = sample.fold((0, 0), |(sum, count), exponent| {
        (sum + u32::from(exponent), count + u32::from(exponent != 0))
    });
    let mean = sum / count.max(1);
    let window = mean.saturating_sub(COMMON.start.into()).min(HIGHEST_WINDOW) as u8;

    let (mut rare, mut escapes) = (0_u16, 0_u16);
    for exponent in exponents.as_flattened().iter().flat_map(|four| four.to_le_bytes()) {
        let place = exponent.wrapping_sub(window);
        rare = rare.wrapping_add(u16::from(!COMMON.contains(&place)));
        escapes = escapes.wrapping_add(u16::from(place >= WINDOW_PLACES));
    }
    Some(Coding {
        window,
        symbol_words: (usize::from(rare) * SYMBOL_BITS).div_ceil(32) as u8,
        escape_words: usize::from(escapes).div_ceil(WORD).try_into().ok()?,
    })
}

/// Writes the rows of codes, the symbols and the escapes, which fill `coded`.
pub(crate) fn encode(exponents: &[Row], coding: Coding, coded: &mut [u8]) {
    coded.fill(0);
    let (codes, tail) = coded.split_at_mut(exponents.len() / 4 * ROW_BYTES);
    let (symbols, escapes) = tail.split_at_mut(usize::from(coding.symbol_words) * WORD);
    let (mut next_bit, mut next_escape) = (0, 0);
    for lane in 0..LANES {
        let exponent = |group: usize, byte: usize| exponents[group][lane].to_le_bytes()[byte];
        for (group, byte) in in_symbol_order(exponents.len()) {
            let place = exponent(group, byte).wrapping_sub(coding.window);
            if COMMON.contains(&place) {
                let (at, shift) = code_position(lane, group, byte);
                codes[at] |= (place - COMMON.start + 1) << shift;
                continue;
            }
            let symbol = RARE_PLACES.iter().position(|&rare| rare == place);
            let symbol = symbol.map_or(ESCAPE, |symbol| symbol as u8);
            for bit in 0..SYMBOL_BITS {
                symbols[next_bit / 8] |= (symbol >> bit & 1) << (next_bit % 8);
                next_bit += 1;
            }
        }
        for (group, byte) in in_escape_order(exponents.len()) {
            if exponent(group, byte).wrapping_sub(coding.window) >= WINDOW_PLACES {
                escapes[next_escape] = exponent(group, byte);
                next_escape += 1;
            }
        }
    }
}

/// Undoes [`encode`]. `None` if the symbols or the escapes run out.
pub(crate) fn decode(coded: &[u8], coding: Coding, exponents: &mut [Row]) -> Option<()> {
    let groups = exponents.len();
    let (codes, tail) = coded.split_at(groups / 4 * ROW_BYTES);
    let (symbols, escapes) = tail.split_at(usize::from(coding.symbol_words) * WORD);
    let (mut next_bit, mut escapes) = (0, escapes.iter());
    for lane in 0..LANES {
        let mut places = [[None; 4]; 8];
        for (group, byte) in in_symbol_order(groups) {
            let (at, shift) = code_position(lane, group, byte);
            places[group][byte] = match codes[at] >> shift & 3 {
                0 => {
                    let mut symbol = 0;
                    for bit in 0..SYMBOL_BITS {
                        symbol |= (symbols.get(next_bit / 8)? >> (next_bit % 8) & 1) << bit;
                        next_bit += 1;
                    }
                    RARE_PLACES.get(usize::from(symbol)).copied()
                }
                code => Some(COMMON.start + code - 1),
            };
        }
        let mut bytes = [[0; 4]; 8];
        for (group, byte) in in_escape_order(groups) {
            bytes[group][byte] = match places[group][byte] {
                Some(place) => place.wrapping_add(coding.window),
                None => *escapes.next()?,
            };
        }
        for (row, four) in exponents.iter_mut().zip(bytes) {
            row[lane] = u32::from_le_bytes(four);
        }
    }
    Some(())
}

/// A lane's exponents, each as its group and its byte of that group's word.
fn in_symbol_order(groups: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..4 * groups).map(|index| (index / 4, index % 4))
}

/// The order in which a kernel finds escapes: it gathers their flags in one word, a bit for each group.
fn in_escape_order(groups: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..32).map(|bit| (bit % 8, bit / 8)).filter(move |&(group, _)| group < groups)
}

/// The byte of the codes, and the bit of that byte, where an exponent's code starts.
fn code_position(lane: usize, group: usize, byte: usize) -> (usize, usize) {
    (group / 4 * ROW_BYTES + lane * WORD + byte, group % 4 * 2)
}

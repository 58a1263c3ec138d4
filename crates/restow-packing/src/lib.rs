#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

mod error;
mod exponents;
mod floats;
mod head;
mod range;
mod samples;
mod tile;

pub use error::Error;
pub use head::TILE;
pub use range::{
    MOST_PLAIN, PACKED_ALIGNMENT, bound, directory_bytes, measure, pack, same_tiles, unpack,
};
pub use samples::{Contents, fill_with_hard_cases};

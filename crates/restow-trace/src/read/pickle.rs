//! The values of a Python pickle, as plain data.
//!
//! Values live in flat tables and refer to each other by index. So what a pickle shares is stored
//! once, a cycle is harmless, and nothing recurses. The crates for this format copy a shared value
//! for each use, and PyTorch shares every frame of every stack.

use crate::ReadError;
use crate::allowance::Allowance;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// `None`, a float, or a number that is negative or over 64 bits: no snapshot needs its value.
    Other,
    /// A number that is its own index.
    Small,
    Large,
    Text,
    /// A list, a tuple or a set.
    List,
    /// Its keys and values in turn.
    Dict,
}

/// A kind, and an index into the table of that kind. Stacks of frames make up most of a snapshot, so
/// a value is kept to four bytes. Two equal values of a list or dict are one Python object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Value(u32);

impl Value {
    pub(super) const OTHER: Self = Self(Kind::Other as u32);
    const KIND_BITS: u32 = 3;
    /// Every index is below this.
    pub(super) const INDICES: u64 = 1 << (u32::BITS - Self::KIND_BITS);

    pub(super) fn new(kind: Kind, index: u64) -> Result<Self, ReadError> {
        match index < Self::INDICES {
            true => Ok(Self((index as u32) << Self::KIND_BITS | kind as u32)),
            false => Err(ReadError::limit(Self::INDICES, "values of one type")),
        }
    }

    /// Its index, if it is of this kind.
    pub(super) fn index_as(self, kind: Kind) -> Option<usize> {
        (self.0 % (1 << Self::KIND_BITS) == kind as u32)
            .then_some((self.0 >> Self::KIND_BITS) as usize)
    }

    /// Its index among the containers, if it is a list or a dict.
    pub(super) fn container(self) -> Option<usize> {
        self.index_as(Kind::List).or(self.index_as(Kind::Dict))
    }
}

#[derive(Default)]
pub(super) struct Pickle {
    pub(super) allowance: Allowance,
    pub(super) root: Option<Value>,
    /// How many bytes it was read from.
    pub(super) length: u64,
    pub(super) large: Vec<u64>,
    pub(super) text: Vec<u8>,
    pub(super) text_ends: Vec<usize>,
    pub(super) containers: Vec<Vec<Value>>,
}

impl Pickle {
    pub(super) fn number(&self, value: Value) -> Option<u64> {
        let small = value.index_as(Kind::Small).map(|number| number as u64);
        small.or_else(|| Some(self.large[value.index_as(Kind::Large)?]))
    }

    pub(super) fn text(&self, value: Value) -> Option<&[u8]> {
        let index = value.index_as(Kind::Text)?;
        let start = index.checked_sub(1).map_or(0, |before| self.text_ends[before]);
        Some(&self.text[start..self.text_ends[index]])
    }

    pub(super) fn list(&self, value: Value) -> Option<&[Value]> {
        Some(&self.containers[value.index_as(Kind::List)?])
    }

    /// Looks only at a dict's first keys, or many uses of one huge dict would take quadratic time.
    /// PyTorch's dicts have up to 15.
    pub(super) fn get(&self, dict: Value, key: &str) -> Option<Value> {
        const KEYS: usize = 32;
        let mut pairs = self.containers[dict.index_as(Kind::Dict)?].chunks_exact(2).take(KEYS);
        pairs.find(|pair| self.text(pair[0]) == Some(key.as_bytes())).map(|pair| pair[1])
    }

    /// The whole number that a dict must have under `key`.
    pub(super) fn field(&self, dict: Value, key: &str) -> Result<u64, ReadError> {
        let value = self.get(dict, key);
        value.and_then(|value| self.number(value)).ok_or_else(|| {
            let fault =
                if value.is_some() { "is negative, or no whole number" } else { "is missing" };
            ReadError::malformed(format!("`{key}` {fault}"))
        })
    }
}

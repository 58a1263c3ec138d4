//! A JSON value of any type, of which only a number or a string is kept. A list or an object is
//! dropped as it streams by, so it takes no memory.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// A float up to here that has no fraction is exactly the whole number that was meant.
const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

#[derive(Default)]
pub(super) enum Scalar {
    #[default]
    Other,
    /// Also a number such as `1.0`, as tools write it that keep all numbers as floats.
    Whole(i128),
    Real(f64),
    Text(String),
}

impl Scalar {
    fn of_float(number: f64) -> Self {
        let is_whole = number.abs() <= EXACT && number as i64 as f64 == number;
        if is_whole { Self::Whole((number as i64).into()) } else { Self::Real(number) }
    }

    /// Its text, which is empty unless it is a string.
    pub(super) fn text(&self) -> &str {
        if let Self::Text(text) = self { text } else { "" }
    }

    pub(super) fn whole<T: TryFrom<i128>>(&self) -> Option<T> {
        if let Self::Whole(number) = *self { number.try_into().ok() } else { None }
    }

    pub(super) fn real(&self) -> Option<f64> {
        match *self {
            Self::Whole(number) => Some(number as f64),
            Self::Real(number) => Some(number),
            _ => None,
        }
    }

    /// A number that tells apart the ids of threads, which may be numbers or names.
    pub(super) fn key(&self) -> u64 {
        self.whole::<i64>().map(i64::cast_unsigned).unwrap_or_else(|| {
            let mut hasher = DefaultHasher::new();
            (self.text(), self.real().map(f64::to_bits)).hash(&mut hasher);
            hasher.finish()
        })
    }
}

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Scalar;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_u64<E>(self, number: u64) -> Result<Scalar, E> {
        Ok(Scalar::Whole(number.into()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Scalar, E> {
        Ok(Scalar::Whole(number.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Scalar, E> {
        Ok(Scalar::of_float(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Scalar, E> {
        // Some tools write large numbers as strings, so that JavaScript does not round them.
        let text = text.trim();
        let is_number = text.starts_with(|c: char| c.is_ascii_digit() || c == '-');
        let number = is_number.then(|| {
            text.parse().map(Scalar::Whole).or_else(|_| text.parse().map(Scalar::of_float)).ok()
        });
        Ok(number.flatten().unwrap_or_else(|| Scalar::Text(text.into())))
    }

    fn visit_bool<E>(self, _: bool) -> Result<Scalar, E> {
        Ok(Scalar::Other)
    }

    fn visit_unit<E>(self) -> Result<Scalar, E> {
        Ok(Scalar::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Scalar, A::Error> {
        IgnoredAny.visit_seq(list).map(|_| Scalar::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<Scalar, A::Error> {
        IgnoredAny.visit_map(object).map(|_| Scalar::Other)
    }
}

//! The sizes of a tile, its forms, and the head that describes its body.

/// The plain bytes of a tile. The packed sizes of parts that are cut at multiples of this add up to
/// the packed size of the whole.
pub const TILE: u64 = TILE_BYTES as u64;

pub(crate) const TILE_BYTES: usize = 2048;
pub(crate) const WORD: usize = 4;
pub(crate) const LANES: usize = 32;

/// One word for each lane.
pub(crate) type Row = [u32; LANES];
pub(crate) const ROW_BYTES: usize = LANES * WORD;

/// The kind of float that a tile is taken to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Float {
    Bf16 = 2,
    F32 = 3,
    F16 = 4,
}

impl Float {
    /// How many groups of four floats each lane has.
    pub(crate) fn groups(self) -> usize {
        if self == Self::F32 { 4 } else { 8 }
    }

    pub(crate) fn kept_rows(self) -> usize {
        match self {
            Self::Bf16 => 8,
            Self::F32 => 12,
            Self::F16 => 11,
        }
    }

    pub(crate) fn code_rows(self) -> usize {
        self.groups() / 4
    }
}

/// How a tile's exponents are coded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Coding {
    /// The lowest exponent of the window.
    pub(crate) window: u8,
    pub(crate) symbol_words: u8,
    pub(crate) escape_words: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Head {
    Raw,
    Repeated,
    Floats(Float, Coding),
}

impl Head {
    pub(crate) fn to_bytes(self) -> [u8; WORD] {
        match self {
            Self::Raw => [0; WORD],
            Self::Repeated => [1, 0, 0, 0],
            Self::Floats(float, Coding { window, symbol_words, escape_words }) => {
                [float as u8, window, symbol_words, escape_words]
            }
        }
    }

    pub(crate) fn from_bytes(
        [form, window, symbol_words, escape_words]: [u8; WORD],
    ) -> Option<Self> {
        let coding = Coding { window, symbol_words, escape_words };
        Some(match form {
            0 => Self::Raw,
            1 => Self::Repeated,
            2 => Self::Floats(Float::Bf16, coding),
            3 => Self::Floats(Float::F32, coding),
            4 => Self::Floats(Float::F16, coding),
            _ => return None,
        })
    }

    /// The size of the body of a tile with this many plain bytes.
    pub(crate) fn body_bytes(self, plain_bytes: usize) -> usize {
        match self {
            Self::Raw => plain_bytes.next_multiple_of(WORD),
            Self::Repeated => WORD,
            Self::Floats(float, coding) => {
                let tail_words =
                    usize::from(coding.symbol_words) + usize::from(coding.escape_words);
                (float.kept_rows() + float.code_rows()) * ROW_BYTES + tail_words * WORD
            }
        }
    }
}

pub(crate) fn read_rows(bytes: &[u8], rows: &mut [Row]) {
    for (word, bytes) in rows.as_flattened_mut().iter_mut().zip(bytes.as_chunks().0) {
        *word = u32::from_le_bytes(*bytes);
    }
}

pub(crate) fn write_rows(rows: &[Row], bytes: &mut [u8]) {
    for (word, bytes) in rows.as_flattened().iter().zip(bytes.as_chunks_mut().0) {
        *bytes = word.to_le_bytes();
    }
}

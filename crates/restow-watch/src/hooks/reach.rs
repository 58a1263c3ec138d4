//! The memory that a call or a graph may reach, and how the program's arguments are read.

use std::ops::Range;

/// The driver puts no device memory in the first 4 GiB, and devices have 49 bits of address.
const ADDRESSES: Range<u64> = 1 << 32..1 << 49;

pub(crate) fn could_be_address(word: u64) -> bool {
    ADDRESSES.contains(&word)
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Reach {
    /// The words that could be addresses.
    pub(crate) words: Vec<u64>,
    /// Whether some part could not be read, so that any memory may be reached.
    pub(crate) is_unknown: bool,
}

impl Reach {
    pub(crate) fn add(&mut self, word: u64) {
        if could_be_address(word) {
            self.words.push(word);
        }
    }

    /// Adds the word at every fourth byte, since a packed struct may hold a pointer at any of those.
    pub(crate) fn scan(&mut self, bytes: &[u8]) {
        let windows = bytes.array_windows().step_by(4);
        self.words.reserve(bytes.len() / 4);
        let (room, mut count) = (self.words.spare_capacity_mut(), 0);
        // There is no branch on the word, because the processor could not predict it.
        for word in windows.map(|&window| u64::from_le_bytes(window)) {
            room[count].write(word);
            count += usize::from(could_be_address(word));
        }
        // SAFETY: the loop has written that many words.
        unsafe { self.words.set_len(self.words.len() + count) };
    }
}

/// The program's array at `address`. It is empty if the address is null or misaligned, or the count is
/// impossible, so that the driver gets to refuse the call.
///
/// # Safety
/// Otherwise `count` values lie there, and last for `'a`.
pub(crate) unsafe fn array<'a, T>(address: u64, count: u64) -> &'a [T] {
    let start = address as *const T;
    let is_possible = count < ADDRESSES.end / size_of::<T>() as u64;
    if start.is_null() || !start.is_aligned() || !is_possible {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(start, count as usize) }
}

/// The program's value at `address`, unless the address is null.
///
/// # Safety
/// Otherwise a `T` lies there.
pub(crate) unsafe fn read<T>(address: u64) -> Option<T> {
    // SAFETY: the caller's promise.
    (address != 0).then(|| unsafe { (address as *const T).read_unaligned() })
}

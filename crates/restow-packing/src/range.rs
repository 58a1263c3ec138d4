//! Packs and unpacks a whole range of bytes: its directory, and then its tiles' bodies.

use crate::head::{Head, TILE_BYTES, WORD};
use crate::{Error, TILE, tile};

/// The most plain bytes that are packed at once. Cut a longer range into parts.
pub const MOST_PLAIN: u64 = 8 << 30;

/// On a device, packed bytes start at a multiple of this. Their size always is one.
pub const PACKED_ALIGNMENT: u64 = WORD as u64;

/// A tile's start and its head.
const ENTRY: usize = 2 * WORD;

/// The most that this many plain bytes take when packed.
pub const fn bound(plain_bytes: u64) -> u64 {
    directory_bytes(plain_bytes) + plain_bytes.next_multiple_of(PACKED_ALIGNMENT)
}

/// The size of the directory that the packing of this many plain bytes starts with.
pub const fn directory_bytes(plain_bytes: u64) -> u64 {
    plain_bytes.div_ceil(TILE) * ENTRY as u64
}

/// The exact size of these bytes when packed.
pub fn measure(plain: &[u8]) -> u64 {
    let body_bytes = |tile| tile::choose(tile).body_bytes(tile.len()) as u64;
    directory_bytes(plain.len() as u64) + plain.chunks(TILE_BYTES).map(body_bytes).sum::<u64>()
}

/// Packs `plain` into the start of `packed`, and returns the size that [`measure`] gives.
///
/// # Errors
/// [`Error::NoRoom`] if `packed` is smaller than that, or [`Error::TooLong`].
pub fn pack(plain: &[u8], packed: &mut [u8]) -> Result<u64, Error> {
    if plain.len() as u64 > MOST_PLAIN {
        return Err(Error::TooLong);
    }
    let mut end = directory_bytes(plain.len() as u64) as usize;
    for (index, tile) in plain.chunks(TILE_BYTES).enumerate() {
        let (head, start) = (tile::choose(tile), end);
        end += head.body_bytes(tile.len());
        if let Some(body) = packed.get_mut(start..end) {
            tile::write(head, tile, body);
            let entry = [((start / WORD) as u32).to_le_bytes(), head.to_bytes()];
            packed[index * ENTRY..][..ENTRY].copy_from_slice(entry.as_flattened());
        }
    }
    if end <= packed.len() { Ok(end as u64) } else { Err(Error::NoRoom { needed: end as u64 }) }
}

/// Fills `plain`, which has the length that was packed. `packed` may have spare bytes at its end.
///
/// # Errors
/// [`Error::Malformed`] if a tile cannot be read. The format has no checksum, so most damage is not found.
pub fn unpack(packed: &[u8], plain: &mut [u8]) -> Result<(), Error> {
    plain.chunks_mut(TILE_BYTES).enumerate().try_for_each(|(index, tile)| {
        find(packed, index, tile.len())
            .and_then(|(head, body)| tile::read(head, body, tile))
            .ok_or(Error::Malformed { tile: index })
    })
}

/// Whether two packings of this many plain bytes have the same head and body for every tile. The order
/// of the bodies is the only thing in which a kernel may differ from [`pack`].
pub fn same_tiles(first: &[u8], second: &[u8], plain_bytes: usize) -> bool {
    (0..plain_bytes.div_ceil(TILE_BYTES)).all(|index| {
        let size = TILE_BYTES.min(plain_bytes - index * TILE_BYTES);
        find(first, index, size).is_some_and(|tile| Some(tile) == find(second, index, size))
    })
}

/// The head and the body of the tile with this index and this many plain bytes.
fn find(packed: &[u8], index: usize, plain_bytes: usize) -> Option<(Head, &[u8])> {
    let &[start, head] = packed.as_chunks::<WORD>().0.get(2 * index..)?.first_chunk()?;
    let (start, head) = (u32::from_le_bytes(start) as usize, Head::from_bytes(head)?);
    Some((head, packed.get(start.checked_mul(WORD)?..)?.get(..head.body_bytes(plain_bytes))?))
}

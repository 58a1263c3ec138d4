// Fills one piece of an allocation with its pattern, or checks it. `restow_trace::Pattern` defines
// the words. verifier.rs has the same constants and structures.

typedef unsigned int u32;

const u32 THREADS = 256;
const u32 TILE_WORDS = 4096;

struct Verdict {
    // The piece's size less the offset of its first wrong byte, or 0.
    u32 wrong_from_end;
    // The piece's size, once its last word has been looked at.
    u32 seen;
};

struct Piece {
    // Rounded up to whole words, within the allocation's padding.
    u32* words;
    // Null to fill.
    Verdict* verdict;
    u32 keys[2];
    u32 first_word;
    u32 bytes;
};

extern "C" __global__ void __launch_bounds__(THREADS) restow_pattern(const Piece piece) {
    u32 count = (piece.bytes + 3) / 4;
    u32 end = min(count, (blockIdx.x + 1) * TILE_WORDS);
    u32 wrong = piece.bytes;
    for (u32 index = blockIdx.x * TILE_WORDS + threadIdx.x; index < end; index += THREADS) {
        u32 x = (piece.first_word + index) * 0x9e3779b1u + piece.keys[0];
        x = (x ^ (x >> 15)) * 0x85ebca77u + piece.keys[1];
        x ^= x >> 13;
        if (!piece.verdict) {
            piece.words[index] = x;
            continue;
        }
        // A wrong byte past the end is padding, which the offset alone tells apart.
        u32 difference = piece.words[index] ^ x;
        if (difference != 0) {
            wrong = min(wrong, 4 * index + (__ffs(difference) - 1) / 8);
        }
        if (index == count - 1) {
            piece.verdict->seen = piece.bytes;
        }
    }
    if (wrong < piece.bytes) {
        atomicMax(&piece.verdict->wrong_from_end, piece.bytes - wrong);
    }
}

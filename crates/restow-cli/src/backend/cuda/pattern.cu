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
    u32 contents;
};

// The numbers and the words of `restow_packing::Contents`. The command offers no fp16.
enum { RANDOM = 0, BF16 = 1, F32 = 3 };

static __device__ u32 normal(u32 random) {
    u32 sum = 0;
    for (u32 round = 1; round < 4; round++) {
        u32 mixed = (random + round * 0x9e3779b9u) * 0x2c1b3c6du;
        mixed = (mixed ^ mixed >> 15) * 0x297a2d39u;
        sum += (mixed >> 16) + ((mixed ^ mixed >> 16) & 0xffff);
    }
    return __float_as_uint(float(int(sum << 5 | random & 31) - 3 * (0xffff << 5)) / 67108864.0f);
}

static __device__ u32 word(u32 contents, u32 random) {
    switch (contents) {
    case RANDOM: return random;
    case BF16: return normal(random) >> 16 | normal(~random) & 0xffff0000u;
    case F32: return normal(random);
    default: return 0;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) restow_pattern(const Piece piece) {
    u32 count = (piece.bytes + 3) / 4;
    u32 end = min(count, (blockIdx.x + 1) * TILE_WORDS);
    u32 wrong = piece.bytes;
    for (u32 index = blockIdx.x * TILE_WORDS + threadIdx.x; index < end; index += THREADS) {
        u32 x = (piece.first_word + index) * 0x9e3779b1u + piece.keys[0];
        x = (x ^ (x >> 15)) * 0x85ebca77u + piece.keys[1];
        x = word(piece.contents, x ^ (x >> 13));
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

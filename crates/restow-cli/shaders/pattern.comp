// Fills one piece of an allocation with its pattern, or checks it. `restow_trace::Pattern` defines
// the words, and pattern.wgsl is the same shader for wgpu.
//
// The piece is bound alone, rounded up to whole words, so this needs no device addresses and no
// large binding.
#version 450

// The most invocations that every device allows, and 8 KiB for each group.
const uint INVOCATIONS = 128;
const uint WORDS_EACH = 16;
layout(local_size_x = INVOCATIONS) in;

layout(push_constant) uniform Job {
    uvec2 keys;
    uint first_word;
    uint bytes;
    uint checks;
    uint contents;
} job;

layout(binding = 0, std430) restrict buffer Piece {
    uint words[];
};
layout(binding = 1, std430) restrict buffer Verdict {
    // The piece's size less the offset of its first wrong byte, or 0.
    uint wrong_from_end;
    // The piece's size, once its last word has been looked at.
    uint seen;
};

// The numbers and the words of `restow_packing::Contents`. The command offers no fp16.
const uint RANDOM = 0, BF16 = 1, F32 = 3;

uint normal(uint random) {
    uint sum = 0;
    for (uint round = 1; round < 4; round++) {
        uint mixed = (random + round * 0x9e3779b9u) * 0x2c1b3c6du;
        mixed = (mixed ^ mixed >> 15) * 0x297a2d39u;
        sum += (mixed >> 16) + ((mixed ^ mixed >> 16) & 0xffff);
    }
    return floatBitsToUint(float(int(sum << 5 | random & 31) - 3 * (0xffff << 5)) * (1.0 / 67108864.0));
}

uint pattern(uint index) {
    uint x = (job.first_word + index) * 0x9e3779b1u + job.keys.x;
    x = (x ^ (x >> 15)) * 0x85ebca77u + job.keys.y;
    x ^= x >> 13;
    switch (job.contents) {
    case RANDOM: return x;
    case BF16: return normal(x) >> 16 | normal(~x) & 0xffff0000u;
    case F32: return normal(x);
    default: return 0;
    }
}

void main() {
    uint count = (job.bytes + 3) / 4;
    uint first = gl_WorkGroupID.x * INVOCATIONS * WORDS_EACH + gl_LocalInvocationID.x;
    uint end = min(count, first + INVOCATIONS * WORDS_EACH);
    if (job.checks == 0) {
        for (uint index = first; index < end; index += INVOCATIONS) {
            words[index] = pattern(index);
        }
        return;
    }
    // A wrong byte past the end is padding, which the offset alone tells apart.
    uint wrong = job.bytes;
    uint index = first;
    for (; index < end; index += INVOCATIONS) {
        uint difference = words[index] ^ pattern(index);
        wrong = min(wrong, difference == 0 ? wrong : 4 * index + uint(findLSB(difference)) / 8);
    }
    if (wrong < job.bytes) {
        atomicMax(wrong_from_end, job.bytes - wrong);
    }
    if (first < count && index == count - 1 + INVOCATIONS) {
        seen = job.bytes;
    }
}

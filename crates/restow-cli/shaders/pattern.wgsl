// pattern.comp, for wgpu. With no push constants there, the job shares a buffer with its verdict.

const INVOCATIONS = 128u;
const WORDS_EACH = 16u;

struct Slot {
    wrong_from_end: atomic<u32>,
    seen: u32,
    keys: vec2<u32>,
    first_word: u32,
    bytes: u32,
    checks: u32,
    contents: u32,
}

@group(0) @binding(0) var<storage, read_write> words: array<u32>;
@group(0) @binding(1) var<storage, read_write> slot: Slot;

const RANDOM = 0u;
const BF16 = 1u;
const F32 = 3u;

fn normal(random: u32) -> u32 {
    var sum = 0u;
    for (var turn = 1u; turn < 4u; turn++) {
        var mixed = (random + turn * 0x9e3779b9u) * 0x2c1b3c6du;
        mixed = (mixed ^ (mixed >> 15u)) * 0x297a2d39u;
        sum += (mixed >> 16u) + ((mixed ^ (mixed >> 16u)) & 0xffffu);
    }
    return bitcast<u32>(f32(i32((sum << 5u) | (random & 31u)) - 3 * 0xffff * 32) * (1.0 / 67108864.0));
}

fn pattern(keys: vec2<u32>, index: u32, contents: u32) -> u32 {
    var x = index * 0x9e3779b1u + keys.x;
    x = (x ^ (x >> 15u)) * 0x85ebca77u + keys.y;
    x ^= x >> 13u;
    switch contents {
        case RANDOM: { return x; }
        case BF16: { return (normal(x) >> 16u) | (normal(~x) & 0xffff0000u); }
        case F32: { return normal(x); }
        default: { return 0u; }
    }
}

@compute @workgroup_size(INVOCATIONS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) invocation: u32) {
    let keys = slot.keys;
    let first_word = slot.first_word;
    let bytes = slot.bytes;
    let contents = slot.contents;
    let count = (bytes + 3u) / 4u;
    let first = group.x * INVOCATIONS * WORDS_EACH + invocation;
    let end = min(count, first + INVOCATIONS * WORDS_EACH);
    var index = first;
    if slot.checks == 0u {
        for (; index < end; index += INVOCATIONS) {
            words[index] = pattern(keys, first_word + index, contents);
        }
        return;
    }
    var wrong = bytes;
    for (; index < end; index += INVOCATIONS) {
        let difference = words[index] ^ pattern(keys, first_word + index, contents);
        wrong = min(wrong, select(4u * index + countTrailingZeros(difference) / 8u, wrong, difference == 0u));
    }
    if wrong < bytes {
        atomicMax(&slot.wrong_from_end, bytes - wrong);
    }
    if first < count && index == count - 1u + INVOCATIONS {
        slot.seen = bytes;
    }
}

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
}

@group(0) @binding(0) var<storage, read_write> words: array<u32>;
@group(0) @binding(1) var<storage, read_write> slot: Slot;

fn pattern(keys: vec2<u32>, index: u32) -> u32 {
    var x = index * 0x9e3779b1u + keys.x;
    x = (x ^ (x >> 15u)) * 0x85ebca77u + keys.y;
    return x ^ (x >> 13u);
}

@compute @workgroup_size(INVOCATIONS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) invocation: u32) {
    let keys = slot.keys;
    let first_word = slot.first_word;
    let bytes = slot.bytes;
    let count = (bytes + 3u) / 4u;
    let first = group.x * INVOCATIONS * WORDS_EACH + invocation;
    let end = min(count, first + INVOCATIONS * WORDS_EACH);
    var index = first;
    if slot.checks == 0u {
        for (; index < end; index += INVOCATIONS) {
            words[index] = pattern(keys, first_word + index);
        }
        return;
    }
    var wrong = bytes;
    for (; index < end; index += INVOCATIONS) {
        let difference = words[index] ^ pattern(keys, first_word + index);
        wrong = min(wrong, select(4u * index + countTrailingZeros(difference) / 8u, wrong, difference == 0u));
    }
    if wrong < bytes {
        atomicMax(&slot.wrong_from_end, bytes - wrong);
    }
    if first < count && index == count - 1u + INVOCATIONS {
        slot.seen = bytes;
    }
}

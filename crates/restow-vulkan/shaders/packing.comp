// Measures, packs or unpacks one range. The README of restow-packing defines the format and its words,
// and that crate's code is the reference.
//
// A workgroup handles four tiles, and each invocation is one of a tile's 32 lanes. Lanes talk only through
// shared memory, so the subgroup size does not matter. Every invocation must then reach every barrier,
// whatever its tile holds, and even if it has no tile.
//
// Exponents are handled four at a time, as the bytes of a word. Addresses are pairs of words, so that the
// device needs no 64-bit integers.
#version 460
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require

const uint MEASURE = 0, PACK = 1, UNPACK = 2;
layout(constant_id = 0) const uint PASS = MEASURE;

// Every device allows 128 invocations.
const uint TILES = 4, LANES = 32;
layout(local_size_x = TILES * LANES) in;

const uint TILE = 2048, TILE_WORDS = TILE / 4, LANE_WORDS = TILE_WORDS / LANES;
const uint RAW = 0, REPEATED = 1, BF16 = 2, F32 = 3, F16 = 4;
// Times a byte, it gives that byte four times.
const uint EACH = 0x01010101u, TOP = 0x80808080u;
// The bits of a word that are the exponents of two bf16 values.
const uint EXPONENT_BITS = 0x7f807f80u;
const uint HIGHEST_WINDOW = 239;
// The place in the window that the symbol of an escape first unpacks to.
const uint ESCAPE_PLACE = 10;
// A body is smaller than its tile, so its symbols and escapes have fewer words than this.
const uint MOST_TAIL_WORDS = 192;

layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words {
    uint at[];
};
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Vectors {
    uvec4 at[];
};

layout(push_constant, std430) uniform Job {
    uvec2 plain;
    uvec2 packed;
    // Starts at 0, and counts the words of all bodies.
    uvec2 counter;
    uint tiles;
    uint last_tile_bytes;
    // The size of the packed range in words. A tile whose body would end past it is left out.
    uint room;
} job;

shared uvec4 lane_values[TILES][LANES / 4];
shared uvec4 quad_sums[TILES][2];
shared uvec4 body_words;
shared uint claimed;
// Symbols are read two words at a time, hence the spare word.
shared uint tails[TILES][MOST_TAIL_WORDS + 1];

// This invocation's tile among the workgroup's and in the range, its plain bytes, and the lane.
uint slot, tile, tile_bytes, lane;

// The lane's words of the tile, and the same as floats. The groups that f32 lacks are never stored.
uint words[LANE_WORDS];
uint exponents[8];
uint kept[12];

uint groups_of(uint form) { return form == F32 ? 4 : 8; }
uint kept_rows_of(uint form) { return form == BF16 ? 8 : form == F32 ? 12 : 11; }
uint fixed_words_of(uint form) { return (kept_rows_of(form) + groups_of(form) / 4) * LANES; }
uint form_of(uint head) { return head & 255; }
uint window_of(uint head) { return head >> 8 & 255; }
uint symbol_words_of(uint head) { return head >> 16 & 255; }
uint tail_words_of(uint head) { return symbol_words_of(head) + (head >> 24); }
bool has_floats(uint head) { return form_of(head) - BF16 <= F16 - BF16; }

uint rotate_left(uint word, uint by) { return word << (by & 31) | word >> (-by & 31); }
uint select(uint mask, uint chosen, uint other) { return chosen & mask | other & ~mask; }

// The word that starts `by` bits into `low`, for `by` below 32.
uint shift_pair_right(uint low, uint high, uint by) { return low >> by | high << 1 << 31 - by; }

// The address `count` times `size` bytes after `start`.
uvec2 advance(uvec2 start, uint count, uint size) {
    uint high, low, carry;
    umulExtended(count, size, high, low);
    low = uaddCarry(start.x, low, carry);
    return uvec2(low, start.y + high + carry);
}

uint sum_of(uvec4 four) { return four.x + four.y + four.z + four.w; }

uint sum_of_first(uvec4 four, uint count) {
    return sum_of(mix(uvec4(0), four, lessThan(uvec4(0, 1, 2, 3), uvec4(count))));
}

// The sum of `value` over the tile's earlier lanes, and over all its lanes.
uvec2 scan(uint value) {
    lane_values[slot][lane / 4][lane % 4] = value;
    barrier();
    uvec4 quad = lane_values[slot][lane / 4];
    if (lane % 4 == 0) {
        quad_sums[slot][lane / 16][lane / 4 % 4] = sum_of(quad);
    }
    barrier();
    uvec4 low = quad_sums[slot][0], high = quad_sums[slot][1];
    uint earlier = lane < 16 ? 0 : sum_of(low);
    earlier += sum_of_first(lane < 16 ? low : high, lane / 4 % 4) + sum_of_first(quad, lane % 4);
    return uvec2(earlier, sum_of(low) + sum_of(high));
}

// ---- Plain tiles

// Where a lane's word lies in a plain tile, and so in a raw body.
uint position(uint word) { return (word / 4 * LANES + lane) * 4 + word % 4; }

// The bits of the plain word at this position that are within the tile.
uint inside(uint position) {
    uint count = tile_bytes - min(4 * position, tile_bytes);
    return count >= 4 ? ~0u : (1u << 8 * count) - 1;
}

uvec2 tile_start() { return advance(job.plain, tile, TILE); }
bool is_whole_vectors() { return tile_bytes == TILE && job.plain.x % 16 == 0; }
// The aligned words that hold the tile, and how many bits into the first of them it starts.
Words aligned_words() { return Words(tile_start() & uvec2(~3u, ~0u)); }
uint skew() { return job.plain.x % 4 * 8; }

// A word of a tile at any alignment. Past the tile's end it is zero.
uint load_word(uint position) {
    uint last = (skew() / 8 + tile_bytes - 1) / 4;
    Words source = aligned_words();
    uint low = source.at[min(position, last)], high = source.at[min(position + 1, last)];
    return shift_pair_right(low, high, skew()) & inside(position);
}

// Loads the lane's words, and returns the tile's first word.
uint load_tile() {
    if (is_whole_vectors()) {
        Vectors source = Vectors(tile_start());
        [[unroll]] for (uint row = 0; row < 4; row++) {
            uvec4 four = source.at[row * LANES + lane];
            [[unroll]] for (uint word = 0; word < 4; word++) {
                words[4 * row + word] = four[word];
            }
        }
        return Words(source).at[0];
    }
    [[unroll]] for (uint word = 0; word < LANE_WORDS; word++) {
        words[word] = tile_bytes == 0 ? 0 : load_word(position(word));
    }
    return tile_bytes == 0 ? 0 : load_word(0);
}

// Other lanes, or the range's neighbours, own the rest of a word that is written in part.
void store_bits(uint index, uint value, uint mask) {
    Words target = aligned_words();
    if (mask == ~0u) {
        target.at[index] = value;
    } else if (mask != 0) {
        atomicAnd(target.at[index], ~mask);
        atomicOr(target.at[index], value & mask);
    }
}

// Stores the lane's words, and leaves them unspecified.
void store_tile() {
    // When the two cases shared a loop, unpacking was a quarter slower on NVIDIA's driver.
    if (is_whole_vectors()) {
        Vectors target = Vectors(advance(tile_start(), lane, 16));
        [[unroll]] for (uint row = 0; row < 4; row++) {
            target.at[row * LANES] =
                uvec4(words[4 * row], words[4 * row + 1], words[4 * row + 2], words[4 * row + 3]);
        }
        return;
    }
    // Each four words at any alignment lie in five aligned ones. These pairs are a value and its mask.
    uvec2 carried = uvec2(0);
    [[dont_unroll]] for (uint step = 0; step < 20; step++) {
        uint at = position(step / 5 * 4) + step % 5;
        uvec2 next = uvec2(words[0], step % 5 < 4 ? inside(at) : 0), bits = next << skew() | carried;
        store_bits(at, bits.x, bits.y);
        carried = uvec2(0);
        if (step % 5 < 4) {
            carried = next >> 1 >> 31 - skew();
            // Indexing the words by `step` would take them out of their registers.
            [[unroll]] for (uint word = 1; word < LANE_WORDS; word++) {
                words[word - 1] = words[word];
            }
        }
    }
}

// ---- Floats, as exponents and kept bits

// Turns two words into their low halves and their high halves, and back.
uvec2 swap_halves(uint first, uint second) {
    return uvec2(first & 0xffff | second << 16, first >> 16 | second & 0xffff0000u);
}

void split_group(uint group, uint first, uint second) {
    second = rotate_left(second, 8);
    kept[group] = select(EXPONENT_BITS, second, first);
    exponents[group] = rotate_left(select(EXPONENT_BITS, first, second), 25);
}

uvec2 join_group(uint group) {
    uint turned = rotate_left(exponents[group], 7);
    return uvec2(select(EXPONENT_BITS, turned, kept[group]),
                 rotate_left(select(EXPONENT_BITS, kept[group], turned), 24));
}

void split(uint form) {
    if (form == F32) {
        [[unroll]] for (uint group = 0; group < 4; group++) {
            uvec2 first = swap_halves(words[4 * group], words[4 * group + 1]);
            uvec2 second = swap_halves(words[4 * group + 2], words[4 * group + 3]);
            kept[4 + 2 * group] = first.x;
            kept[5 + 2 * group] = second.x;
            split_group(group, first.y, second.y);
            exponents[4 + group] = 0;
        }
        return;
    }
    [[unroll]] for (uint group = 0; group < 8; group++) {
        split_group(group, words[2 * group], words[2 * group + 1]);
    }
    kept[8] = kept[9] = kept[10] = kept[11] = 0;
    if (form == F16) {
        [[unroll]] for (uint group = 0; group < 8; group++) {
            [[unroll]] for (uint bit = 0; bit < 3; bit++) {
                kept[8 + bit] |= (exponents[group] >> bit & EACH) << group;
            }
            exponents[group] = exponents[group] >> 3 & 31 * EACH;
        }
    }
}

void join(uint form) {
    if (form == F32) {
        [[unroll]] for (uint group = 0; group < 4; group++) {
            uvec2 high = join_group(group);
            [[unroll]] for (uint side = 0; side < 2; side++) {
                uvec2 pair = swap_halves(kept[4 + 2 * group + side], high[side]);
                words[4 * group + 2 * side] = pair.x;
                words[4 * group + 2 * side + 1] = pair.y;
            }
        }
        return;
    }
    if (form == F16) {
        [[unroll]] for (uint group = 0; group < 8; group++) {
            exponents[group] <<= 3;
            [[unroll]] for (uint bit = 0; bit < 3; bit++) {
                exponents[group] |= rotate_left(kept[8 + bit], bit - group) & EACH << bit;
            }
        }
    }
    [[unroll]] for (uint group = 0; group < 8; group++) {
        uvec2 pair = join_group(group);
        words[2 * group] = pair.x;
        words[2 * group + 1] = pair.y;
    }
}

// Where four exponents lie in a window. Each flag is the top bit of its exponent's byte.
struct Places {
    // The low seven bits of each place.
    uint low_bits;
    uint is_above, is_rare, is_escape;
};

Places places_of(uint four, uint window) {
    uint start = window * EACH, borrowed = (four | TOP) - (start & ~TOP);
    uint low_bits = borrowed & ~TOP, top_bits = borrowed ^ four ^ ~start;
    uvec3 at_least = (low_bits + (128 - uvec3(5, 8, 10)) * EACH | top_bits) & TOP;
    return Places(low_bits, at_least.y, at_least.x ^ TOP | at_least.y, at_least.z);
}

// For four flags that are each 0 or 1, each byte is the symbols' bits up to and with its own.
uint symbol_ends(uint is_rare) { return is_rare * (3 * EACH); }

// ---- Choosing a form

struct Choice {
    uint head, words;
    // The rare exponents of the earlier lanes, and in the high half their escapes.
    uint earlier;
};

// `differs` says whether a word of the lane is not the tile's first. If no lane's is, the tile is repeated.
Choice try_form(uint form, bool differs) {
    split(form);
    uint groups = groups_of(form);
    // The sum of the sample; from bit 16, how many of it are not zero; from bit 25, the lanes that differ.
    uint sums = uint(differs) << 25;
    [[unroll]] for (uint side = 0; side < 2; side++) {
        uint four = exponents[side * groups / 2];
        uint pairs = (four & 0x00ff00ff) + (four >> 8 & 0x00ff00ff);
        uint nonzero = ((four & ~TOP) + ~TOP | four) & TOP;
        sums += (pairs * 0x10001 >> 16) + (uint(bitCount(nonzero)) << 16);
    }
    sums = scan(sums).y;
    uint mean = (sums & 0xffff) / max(sums >> 16 & 511, 1);
    uint window = min(max(mean, 5) - 5, HIGHEST_WINDOW);

    uint rare = 0, escapes = 0;
    [[unroll]] for (uint group = 0; group < 8; group++) {
        if (group < groups) {
            Places places = places_of(exponents[group], window);
            rare += places.is_rare >> group;
            escapes += places.is_escape >> group;
        }
    }
    uvec2 counts = scan(bitCount(rare) + (bitCount(escapes) << 16));
    if (sums >> 25 == 0) {
        return Choice(REPEATED, 1, 0);
    }
    uint symbol_words = (3 * (counts.y & 0xffff) + 31) / 32, escape_words = ((counts.y >> 16) + 3) / 4;
    return Choice(form | window << 8 | symbol_words << 16 | escape_words << 24,
                  fixed_words_of(form) + symbol_words + escape_words, counts.x);
}

// Tries a form, and takes it if `best` is larger than both it and `good_enough`. Returns the words of
// the workgroup's bodies.
uvec4 improve(inout Choice best, uint form, uint good_enough, bool differs) {
    Choice trial = try_form(form, differs);
    if (tile_bytes == TILE && best.words > max(trial.words, good_enough)) {
        best = trial;
    }
    if (lane == 0) {
        body_words[slot] = best.words;
    }
    barrier();
    return body_words;
}

// Chooses the tile's form, and returns the words of the workgroup's bodies.
uvec4 choose(out Choice best, uint first_word) {
    uint differences = 0;
    [[unroll]] for (uint word = 0; word < LANE_WORDS; word++) {
        differences |= words[word] ^ first_word;
    }
    const uint AFTER_BF16 = TILE_WORDS * 3 / 4, AFTER_F32 = TILE_WORDS * 7 / 8;
    best = Choice(RAW, (tile_bytes + 3) / 4, 0);
    uvec4 sizes = improve(best, BF16, 0, differences != 0);
    if (any(greaterThan(sizes, uvec4(AFTER_BF16)))) {
        sizes = improve(best, F32, AFTER_BF16, true);
        if (any(greaterThan(sizes, uvec4(AFTER_F32)))) {
            sizes = improve(best, F16, AFTER_F32, true);
        }
    }
    return sizes;
}

// ---- Packing

// Puts the lane's symbols and escapes into the tile's tail, which was cleared. Returns the lane's codes.
uvec2 encode(Choice choice) {
    uvec2 codes = uvec2(0);
    uint escapes = 0, next_bit = 3 * (choice.earlier & 0xffff);
    [[unroll]] for (uint pair = 0; pair < 8; pair += 2) {
        if (pair >= groups_of(form_of(choice.head))) {
            break;
        }
        uint bits = 0, bit_count = 0;
        [[unroll]] for (uint side = 0; side < 2; side++) {
            uint group = pair + side;
            Places places = places_of(exponents[group], window_of(choice.head));
            uint is_rare = places.is_rare >> 7, is_escape = places.is_escape >> 7, rare_bits = is_rare * 7;
            codes[group / 4] += (places.low_bits & 3 * EACH & ~rare_bits) << group % 4 * 2;
            escapes += is_escape << group;
            uint symbols = (places.low_bits + (places.is_above >> 7) * 5 | is_escape * 7) & rare_bits;
            uint ends = symbol_ends(is_rare);
            uint joined = symbols & 255 | (symbols >> 8 & 255) << (ends & 31) |
                          (symbols >> 16 & 255) << (ends >> 8 & 31) | symbols >> 24 << (ends >> 16 & 31);
            bits |= joined << bit_count;
            bit_count += ends >> 24;
        }
        atomicOr(tails[slot][next_bit / 32], bits << next_bit % 32);
        uint overflow = bits >> 1 >> 31 - next_bit % 32;
        if (overflow != 0) {
            atomicOr(tails[slot][next_bit / 32 + 1], overflow);
        }
        next_bit += bit_count;
    }
    uint next_escape = 4 * symbol_words_of(choice.head) + (choice.earlier >> 16);
    for (; escapes != 0; escapes &= escapes - 1) {
        uint bit = findLSB(escapes), four = exponents[0];
        [[unroll]] for (uint group = 1; group < 8; group++) {
            four = bit % 8 == group ? exponents[group] : four;
        }
        atomicOr(tails[slot][next_escape / 4], (four >> (bit & 24) & 255) << next_escape % 4 * 8);
        next_escape++;
    }
    return codes;
}

void pack() {
    [[unroll]] for (uint row = 0; row < MOST_TAIL_WORDS / LANES; row++) {
        tails[slot][row * LANES + lane] = 0;
    }
    Choice choice;
    uvec4 sizes = choose(choice, load_tile());
    // The answer is not needed before the barrier, so the wait for it hides behind the coding.
    uint answer = 0;
    if (gl_LocalInvocationIndex == 0) {
        answer = atomicAdd(Words(job.counter).at[0], sum_of(sizes));
    }
    uint form = form_of(choice.head);
    uvec2 codes = uvec2(0);
    if (has_floats(choice.head)) {
        split(form);
        codes = encode(choice);
    } else {
        // Kept in the same registers as floats are.
        [[unroll]] for (uint word = 0; word < 8; word++) {
            kept[word] = words[word];
            exponents[word] = words[8 + word];
        }
    }
    if (gl_LocalInvocationIndex == 0) {
        claimed = answer;
    }
    barrier();

    uint start = 2 * job.tiles + claimed + sum_of_first(sizes, slot);
    if (tile_bytes == 0 || start + choice.words > job.room) {
        return;
    }
    if (lane < 2) {
        Words(advance(job.packed, tile, 8)).at[lane] = lane == 0 ? start : choice.head;
    }
    if (!has_floats(choice.head)) {
        Words body = Words(advance(job.packed, start, 4));
        [[unroll]] for (uint word = 0; word < LANE_WORDS; word++) {
            if (position(word) < choice.words) {
                body.at[position(word)] = word < 8 ? kept[word % 8] : exponents[word % 8];
            }
        }
        return;
    }
    Words rows = Words(advance(job.packed, start + lane, 4));
    [[unroll]] for (uint row = 0; row < 12; row++) {
        if (row < 8 || row < kept_rows_of(form)) {
            rows.at[row * LANES] = kept[row];
        }
    }
    rows.at[kept_rows_of(form) * LANES] = codes.x;
    if (form != F32) {
        rows.at[(kept_rows_of(form) + 1) * LANES] = codes.y;
    }
    [[dont_unroll]] for (uint at = 0; at + lane < tail_words_of(choice.head); at += LANES) {
        rows.at[fixed_words_of(form) + at] = tails[slot][at + lane];
    }
}

// ---- Unpacking

// Codes that say nothing is rare, for the rows that a tile lacks.
const uint NO_RARE_CODES = ~0u;

// Loads the lane's kept bits and the tile's tail, and returns the lane's codes.
uvec2 load_floats(uint start, uint head) {
    uint form = form_of(head), tail_words = tail_words_of(head);
    Words rows = Words(advance(job.packed, start + lane, 4));
    uvec2 codes = uvec2(rows.at[kept_rows_of(form) * LANES], NO_RARE_CODES);
    if (form != F32) {
        codes.y = rows.at[(kept_rows_of(form) + 1) * LANES];
    }
    // Nearly every tail is at most two words a lane. Those are asked for with the rest, to wait only once.
    uvec2 early = uvec2(0);
    [[unroll]] for (uint row = 0; row < 2; row++) {
        if (row * LANES + lane < tail_words) {
            early[row] = rows.at[fixed_words_of(form) + row * LANES];
        }
    }
    [[unroll]] for (uint row = 0; row < 12; row++) {
        if (row < 8 || row < kept_rows_of(form)) {
            kept[row] = rows.at[row * LANES];
        }
    }
    tails[slot][lane] = early.x;
    tails[slot][LANES + lane] = early.y;
    [[dont_unroll]] for (uint at = 2 * LANES; at + lane < tail_words; at += LANES) {
        tails[slot][at + lane] = rows.at[fixed_words_of(form) + at];
    }
    return codes;
}

// Works out the lane's exponents from its codes and the tile's tail.
void decode(uvec2 codes, uint head) {
    uvec2 rare = ~(codes | codes >> 1) & 0x55 * EACH;
    uint window = window_of(head), escapes = 0;
    uint next_bit = 3 * scan(bitCount(rare.x) + bitCount(rare.y)).x;
    [[unroll]] for (uint pair = 0; pair < 8; pair += 2) {
        uint at = next_bit / 32;
        uint bits = shift_pair_right(tails[slot][at], tails[slot][at + 1], next_bit % 32);
        [[unroll]] for (uint side = 0; side < 2; side++) {
            uint group = pair + side;
            uint is_rare = rare[group / 4] >> group % 4 * 2 & EACH, ends = symbol_ends(is_rare);
            uint symbols = select(0xff, bits, bits << 8 >> (ends & 31));
            symbols = select(0xffff, symbols, bits << 16 >> (ends >> 8 & 31));
            symbols = select(0xffffff, symbols, bits >> (ends >> 16 & 31) << 24) & is_rare * 7;
            // A common exponent has no symbol and a rare one has the code 0, so the two can be added.
            uint rare_places = symbols + (symbols + 3 * EACH >> 3 & EACH) * 3;
            uint common_places = (codes[group / 4] >> group % 4 * 2 & 3 * EACH) - 4 * is_rare;
            exponents[group] = rare_places + common_places + (window + 4) * EACH;
            escapes |= rotate_left(symbols + EACH & 8 * EACH, group - 3);
            bits >>= ends >> 24;
            next_bit += ends >> 24;
        }
    }
    uint next_escape = 4 * symbol_words_of(head) + scan(bitCount(escapes)).x;
    for (; escapes != 0; escapes &= escapes - 1) {
        uint bit = findLSB(escapes), word = tails[slot][min(next_escape / 4, MOST_TAIL_WORDS)];
        uint change = (word >> next_escape % 4 * 8 & 255) - window - ESCAPE_PLACE << (bit & 24);
        [[unroll]] for (uint group = 0; group < 8; group++) {
            exponents[group] += bit % 8 == group ? change : 0;
        }
        next_escape++;
    }
}

void unpack() {
    uint start = 0, head = RAW;
    bool fits = tile_bytes > 0 && 2 * tile + 1 < job.room;
    if (fits) {
        Words entry = Words(advance(job.packed, tile, 8));
        start = entry.at[0];
        head = entry.at[1];
    }
    uint size = form_of(head) == REPEATED ? 1 : (tile_bytes + 3) / 4;
    if (has_floats(head)) {
        size = fixed_words_of(form_of(head)) + tail_words_of(head);
        fits = fits && tail_words_of(head) <= MOST_TAIL_WORDS;
    }
    fits = fits && size <= job.room - min(start, job.room);

    uvec2 codes = uvec2(NO_RARE_CODES);
    if (fits && has_floats(head)) {
        codes = load_floats(start, head);
    }
    decode(codes, head);
    if (!fits) {
        return;
    }
    if (has_floats(head)) {
        join(form_of(head));
    } else {
        Words body = Words(advance(job.packed, start, 4));
        [[unroll]] for (uint word = 0; word < LANE_WORDS; word++) {
            words[word] = body.at[min(position(word), size - 1)];
        }
    }
    store_tile();
}

void main() {
    slot = gl_LocalInvocationIndex / LANES;
    lane = gl_LocalInvocationIndex % LANES;
    tile = (gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x) * TILES + slot;
    tile_bytes = tile >= job.tiles ? 0 : tile == job.tiles - 1 ? job.last_tile_bytes : TILE;
    if (PASS == UNPACK) {
        unpack();
    } else if (PASS == PACK) {
        pack();
    } else {
        Choice choice;
        uvec4 sizes = choose(choice, load_tile());
        if (gl_LocalInvocationIndex == 0) {
            atomicAdd(Words(job.counter).at[0], sum_of(sizes));
        }
    }
}

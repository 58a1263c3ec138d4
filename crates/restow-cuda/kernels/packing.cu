// The kernels that measure, pack and unpack. The README of restow-packing defines the format and its
// words, and that crate's code is the reference.
//
// A warp handles a tile, and each thread is one of the format's 32 lanes. Exponents are handled four
// at a time, as the bytes of a word.

typedef unsigned Word;
typedef unsigned long long Long;
typedef unsigned char Byte;

// On an H100, blocks of four warps pack 5% faster than those of eight, which wait longer for their claim.
constexpr Word WARPS = 4, LANES = 32, THREADS = WARPS * LANES, ALL_LANES = ~0u;
constexpr Word TILE = 2048, TILE_WORDS = TILE / 4, LANE_WORDS = TILE_WORDS / LANES;
// Times a byte, it gives that byte four times.
constexpr Word EACH = 0x01010101;
// The bits of a word that are the exponents of two bf16 values.
constexpr Word EXPONENT_BITS = 0x7f807f80;
constexpr Word HIGHEST_WINDOW = 239;
// While a tile is unpacked, an escape has this place in the window. No other place has its bit.
constexpr Word ESCAPE_MARK = 16;

enum Form : Word { RAW, REPEATED, BF16, F32, F16 };

template <Form FORM> struct Shape {
  static constexpr Word GROUPS = FORM == F32 ? 4 : 8;
  static constexpr Word KEPT = FORM == BF16 ? 8 : FORM == F32 ? 12 : 11;
  static constexpr Word CODES = GROUPS / 4;
  static constexpr Word FIXED_WORDS = (KEPT + CODES) * LANES;
};

#define INLINE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

INLINE Word lane() { return threadIdx.x % LANES; }

// A value that all lanes have. The shuffle tells the compiler so, and a branch on the value then needs
// no second version of its code for lanes that disagree.
INLINE Word uniform(Word value) { return __shfl_sync(ALL_LANES, value, 0); }

INLINE Word rotate_left(Word word, Word by) { return __funnelshift_l(word, word, by); }

// The bits of `chosen` where `mask` is set, and those of `other` elsewhere. Written in C++, it would
// take two instructions.
INLINE Word select(Word mask, Word chosen, Word other) {
  Word result;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(result) : "r"(mask), "r"(chosen), "r"(other));
  return result;
}

INLINE Word sum_of_lanes(Word value) {
  UNROLLED for (Word distance = 1; distance < LANES; distance *= 2) {
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  }
  return value;
}

INLINE Word sum_of_earlier_lanes(Word value) {
  Word sum = value;
  UNROLLED for (Word distance = 1; distance < LANES; distance *= 2) {
    // The shuffle itself says whether there is such a lane, which saves a comparison.
    asm volatile("{ .reg .b32 other; .reg .pred exists;\n"
                 "  shfl.sync.up.b32 other|exists, %0, %1, 0, 0xffffffff;\n"
                 "  @exists add.u32 %0, %0, other; }" : "+r"(sum) : "r"(distance));
  }
  return sum - value;
}

// ---- Plain tiles

// A warp's shared memory.
union Scratch {
  uint4 vectors[TILE / 16];
  Word words[TILE_WORDS];
  Byte bytes[TILE];
};

// One lane's words of a tile.
union Plain {
  uint4 vectors[LANE_WORDS / 4];
  Word words[LANE_WORDS];
};

INLINE Word tiles_in(Long length) { return (length + TILE - 1) / TILE; }

INLINE Word bytes_in_tile(Long length, Word tile) {
  const Long start = Long{tile} * TILE;
  return start >= length ? 0 : min(length - start, Long{TILE});
}

INLINE bool is_whole_vectors(const Byte *start, Word size) {
  return size == TILE && reinterpret_cast<Long>(start) % 16 == 0;
}

// A tile that is short or not aligned passes through the scratch, and is padded with zeros.
INLINE Plain load_tile(const Byte *start, Word size, Scratch &scratch) {
  Plain plain;
  if (is_whole_vectors(start, size)) {
    UNROLLED for (Word row = 0; row < 4; row++) {
      plain.vectors[row] = reinterpret_cast<const uint4 *>(start)[row * LANES + lane()];
    }
    return plain;
  }
#pragma unroll 8
  for (Word at = lane(); at < TILE; at += LANES) {
    scratch.bytes[at] = at < size ? start[at] : 0;
  }
  __syncwarp();
  UNROLLED for (Word row = 0; row < 4; row++) {
    plain.vectors[row] = scratch.vectors[row * LANES + lane()];
  }
  __syncwarp();
  return plain;
}

INLINE void store_tile(const Plain &plain, Byte *start, Word size, Scratch &scratch) {
  if (is_whole_vectors(start, size)) {
    UNROLLED for (Word row = 0; row < 4; row++) {
      reinterpret_cast<uint4 *>(start)[row * LANES + lane()] = plain.vectors[row];
    }
    return;
  }
  __syncwarp();
  UNROLLED for (Word row = 0; row < 4; row++) {
    scratch.vectors[row * LANES + lane()] = plain.vectors[row];
  }
  __syncwarp();
#pragma unroll 4
  for (Word at = lane(); at < size; at += LANES) {
    start[at] = scratch.bytes[at];
  }
}

// ---- Floats, as exponents and kept bits

template <Form FORM> struct Floats {
  Word exponents[Shape<FORM>::GROUPS];
  Word kept[Shape<FORM>::KEPT];
};

template <Form FORM> INLINE Floats<FORM> split(const Plain &plain) {
  Floats<FORM> floats = {};
  UNROLLED for (Word group = 0; group < Shape<FORM>::GROUPS; group++) {
    Word first, second;
    if (FORM == F32) {
      const uint4 four = plain.vectors[group];
      first = __byte_perm(four.x, four.y, 0x7632);
      second = __byte_perm(four.z, four.w, 0x7632);
      floats.kept[4 + 2 * group] = __byte_perm(four.x, four.y, 0x5410);
      floats.kept[5 + 2 * group] = __byte_perm(four.z, four.w, 0x5410);
    } else {
      first = plain.words[2 * group];
      second = plain.words[2 * group + 1];
    }
    second = rotate_left(second, 8);
    floats.kept[group] = select(EXPONENT_BITS, second, first);
    Word exponents = rotate_left(select(EXPONENT_BITS, first, second), 25);
    if (FORM == F16) {
      UNROLLED for (Word bit = 0; bit < 3; bit++) {
        floats.kept[Shape<FORM>::KEPT - 3 + bit] |= (exponents >> bit & EACH) << group;
      }
      exponents = exponents >> 3 & 31 * EACH;
    }
    floats.exponents[group] = exponents;
  }
  return floats;
}

template <Form FORM> INLINE Plain join(const Floats<FORM> &floats) {
  Plain plain;
  UNROLLED for (Word group = 0; group < Shape<FORM>::GROUPS; group++) {
    Word exponents = floats.exponents[group];
    if (FORM == F16) {
      exponents <<= 3;
      UNROLLED for (Word bit = 0; bit < 3; bit++) {
        const Word plane = floats.kept[Shape<FORM>::KEPT - 3 + bit];
        exponents = select(EACH << bit, rotate_left(plane, bit - group), exponents);
      }
    }
    exponents = rotate_left(exponents, 7);
    const Word first = select(EXPONENT_BITS, exponents, floats.kept[group]);
    const Word second = rotate_left(select(EXPONENT_BITS, floats.kept[group], exponents), 24);
    if (FORM == F32) {
      const Word low[2] = {floats.kept[4 + 2 * group], floats.kept[5 + 2 * group]};
      plain.vectors[group] =
          make_uint4(__byte_perm(low[0], first, 0x5410), __byte_perm(low[0], first, 0x7632),
                     __byte_perm(low[1], second, 0x5410), __byte_perm(low[1], second, 0x7632));
    } else {
      plain.words[2 * group] = first;
      plain.words[2 * group + 1] = second;
    }
  }
  return plain;
}

// Where four exponents lie in a window. Each flag is the top bit of its exponent's byte.
struct Places {
  // The low seven bits of each place.
  Word low_bits;
  Word is_above, is_rare, is_escape;
};

INLINE Places places_of(Word exponents, Word window) {
  constexpr Word TOP = 0x80 * EACH;
  const Word start = window * EACH;
  const Word borrowed = (exponents | TOP) - (start & ~TOP);
  const Word low_bits = borrowed & ~TOP, top_bits = borrowed ^ exponents ^ ~start;
  const auto at_least = [&](Word place) { return (low_bits + (128 - place) * EACH | top_bits) & TOP; };
  return {low_bits, at_least(8), at_least(5) ^ TOP | at_least(8), at_least(10)};
}

// ---- Choosing a form

struct Choice {
  Word head, words;
  // The rare exponents of the earlier lanes, and in the high half their escapes.
  Word earlier;
};

template <Form FORM> INLINE Choice try_form(const Plain &plain) {
  constexpr Word GROUPS = Shape<FORM>::GROUPS;
  const Floats<FORM> floats = split<FORM>(plain);
  // The sum of the sample, and in the high half how many of its exponents are not zero.
  Word sample = 0;
  UNROLLED for (Word group = 0; group < GROUPS; group += GROUPS / 2) {
    const Word four = floats.exponents[group];
    const Word nonzero = ((four & 0x7f * EACH) + 0x7f * EACH | four) & 0x80 * EACH;
    sample += __vsadu4(four, 0) + (__popc(nonzero) << 16);
  }
  sample = sum_of_lanes(sample);
  const Word mean = (sample & 0xffff) / max(sample >> 16, 1u);
  const Word window = min(max(mean, 5u) - 5, HIGHEST_WINDOW);

  Word rare = 0, escapes = 0;
  UNROLLED for (Word group = 0; group < GROUPS; group++) {
    const Places places = places_of(floats.exponents[group], window);
    rare += places.is_rare >> group;
    escapes += places.is_escape >> group;
  }
  const Word own = __popc(rare) + (__popc(escapes) << 16), earlier = sum_of_earlier_lanes(own);
  const Word all = __shfl_sync(ALL_LANES, earlier + own, LANES - 1);
  const Word symbol_words = (3 * (all & 0xffff) + 31) / 32, escape_words = ((all >> 16) + 3) / 4;
  return {FORM | window << 8 | symbol_words << 16 | escape_words << 24,
          Shape<FORM>::FIXED_WORDS + symbol_words + escape_words, earlier};
}

INLINE Choice smaller(Choice first, Choice second) {
  return second.words < first.words ? second : first;
}

INLINE bool is_repeated(const Plain &plain) {
  if (__any_sync(ALL_LANES, plain.words[0] != plain.words[LANE_WORDS - 1])) {
    return false;
  }
  const Word first = __shfl_sync(ALL_LANES, plain.words[0], 0);
  Word differences = 0;
  UNROLLED for (Word word = 0; word < LANE_WORDS; word++) {
    differences |= plain.words[word] ^ first;
  }
  return !__any_sync(ALL_LANES, differences != 0);
}

// Makes the compiler forget what it has worked out from these words. It would otherwise keep one form's
// results in registers while another is tried.
INLINE void forget(Plain &plain) {
  UNROLLED for (Word word = 0; word < LANE_WORDS; word++) {
    asm volatile("" : "+r"(plain.words[word]));
  }
}

INLINE Choice choose(Plain &plain, Word size) {
  Choice best = {RAW, (size + 3) / 4, 0};
  if (size < TILE) {
    return best;
  }
  if (is_repeated(plain)) {
    return {REPEATED, 1, 0};
  }
  best = smaller(best, try_form<BF16>(plain));
  if (best.words > TILE_WORDS * 3 / 4) {
    best = smaller(best, try_form<F32>(plain));
    if (best.words > TILE_WORDS * 7 / 8) {
      best = smaller(best, try_form<F16>(plain));
    }
  }
  return best;
}

// ---- Bodies

INLINE Word window_of(Word head) { return head >> 8 & 255; }
INLINE Word symbol_words_of(Word head) { return head >> 16 & 255; }
INLINE Word tail_words_of(Word head) { return symbol_words_of(head) + (head >> 24); }

// For four flags that are each 0 or 1, each byte is the symbols' bits up to and with its own.
INLINE Word symbol_ends(Word is_rare) { return is_rare * (3 * EACH); }

// Writes a body. Its tail, which is the symbols and the escapes, is gathered in the scratch first.
template <Form FORM>
INLINE void write_floats(const Plain &plain, Choice choice, Word *body, Scratch &scratch) {
  typedef Shape<FORM> S;
  const Floats<FORM> floats = split<FORM>(plain);
  UNROLLED for (Word row = 0; row < S::KEPT; row++) {
    body[row * LANES + lane()] = floats.kept[row];
  }
  const Word tail_words = tail_words_of(choice.head);
#pragma unroll 1
  for (Word at = lane(); at < tail_words; at += LANES) {
    scratch.words[at] = 0;
  }
  __syncwarp();

  Word codes[S::CODES] = {}, escapes = 0, next_bit = 3 * (choice.earlier & 0xffff);
  UNROLLED for (Word pair = 0; pair < S::GROUPS; pair += 2) {
    Word bits = 0, bit_count = 0;
    UNROLLED for (Word group = pair; group < pair + 2; group++) {
      const Places places = places_of(floats.exponents[group], window_of(choice.head));
      const Word is_rare = places.is_rare >> 7, is_escape = places.is_escape >> 7;
      const Word rare_bits = is_rare * 7;
      codes[group / 4] += (places.low_bits & 3 * EACH & ~rare_bits) << group % 4 * 2;
      escapes += is_escape << group;
      const Word symbols = (places.low_bits + (places.is_above >> 7) * 5 | is_escape * 7) & rare_bits;
      const Word ends = symbol_ends(is_rare);
      // These shifts heed only the low five bits of their distance.
      const Word joined = symbols & 255 | __funnelshift_l(0, __byte_perm(symbols, 0, 0x4441), ends) |
                          __funnelshift_l(0, __byte_perm(symbols, 0, 0x4442), ends >> 8) |
                          __funnelshift_l(0, symbols >> 24, ends >> 16);
      bits |= joined << bit_count;
      bit_count += ends >> 24;
    }
    atomicOr(&scratch.words[next_bit / 32], __funnelshift_l(0, bits, next_bit));
    if (const Word overflow = __funnelshift_l(bits, 0, next_bit)) {
      atomicOr(&scratch.words[next_bit / 32 + 1], overflow);
    }
    next_bit += bit_count;
  }
  UNROLLED for (Word row = 0; row < S::CODES; row++) {
    body[(S::KEPT + row) * LANES + lane()] = codes[row];
  }

  // A lane with no symbols left may have touched the first word of the escapes.
  __syncwarp();
  Word next_escape = 4 * symbol_words_of(choice.head) + (choice.earlier >> 16);
#pragma unroll 1
  for (; escapes != 0; escapes &= escapes - 1) {
    const Word bit = __ffs(escapes) - 1;
    Word four = floats.exponents[0];
    UNROLLED for (Word group = 1; group < S::GROUPS; group++) {
      four = bit % 8 == group ? floats.exponents[group] : four;
    }
    scratch.bytes[next_escape++] = four >> (bit & 24);
  }
  __syncwarp();
#pragma unroll 1
  for (Word at = lane(); at < tail_words; at += LANES) {
    body[S::FIXED_WORDS + at] = scratch.words[at];
  }
}

template <Form FORM> INLINE Plain read_floats(Word head, const Word *body, Scratch &scratch) {
  typedef Shape<FORM> S;
  Floats<FORM> floats;
  Word codes[S::CODES], rare[S::CODES], rare_count = 0;
  UNROLLED for (Word row = 0; row < S::CODES; row++) {
    codes[row] = body[(S::KEPT + row) * LANES + lane()];
  }
  // Nearly every tail is at most two words a lane. Those are asked for with the rest, to wait only once.
  const Word tail_words = tail_words_of(head), *tail = body + S::FIXED_WORDS;
  Word early[2];
  UNROLLED for (Word row = 0; row < 2; row++) {
    early[row] = row * LANES + lane() < tail_words ? tail[row * LANES + lane()] : 0;
  }
  UNROLLED for (Word row = 0; row < S::KEPT; row++) {
    floats.kept[row] = body[row * LANES + lane()];
  }
  UNROLLED for (Word row = 0; row < 2; row++) {
    scratch.words[row * LANES + lane()] = early[row];
  }
#pragma unroll 1
  for (Word at = 2 * LANES + lane(); at < tail_words; at += LANES) {
    scratch.words[at] = tail[at];
  }
  __syncwarp();

  UNROLLED for (Word row = 0; row < S::CODES; row++) {
    rare[row] = ~(codes[row] | codes[row] >> 1) & 0x55 * EACH;
    rare_count += __popc(rare[row]);
  }
  const Word window = window_of(head);
  Word escapes = 0, next_bit = 3 * sum_of_earlier_lanes(rare_count);
  UNROLLED for (Word pair = 0; pair < S::GROUPS; pair += 2) {
    const Word *words = scratch.words + next_bit / 32;
    Word bits = __funnelshift_r(words[0], words[1], next_bit);
    UNROLLED for (Word group = pair; group < pair + 2; group++) {
      const Word is_rare = rare[group / 4] >> group % 4 * 2 & EACH, ends = symbol_ends(is_rare);
      // Each of the four symbols goes to a nibble. The shifts heed only the low five bits of their distance.
      Word symbols = select(0xf, bits, __funnelshift_r(bits << 4, 0, ends));
      symbols = select(0xff, symbols, __funnelshift_r(bits << 8, 0, ends >> 8));
      symbols = select(0xfff, symbols, __funnelshift_r(bits << 12, 0, ends >> 16));
      const Word rare_places = __byte_perm(0x03020100, ESCAPE_MARK << 24 | 0x090804, symbols);
      const Word common_places = select(3 * EACH, codes[group / 4] >> group % 4 * 2, 4 * EACH);
      const Word places = select(is_rare * 255, rare_places, common_places);
      escapes |= rotate_left(places & ESCAPE_MARK * EACH, group - 4);
      floats.exponents[group] = places + window * EACH;
      bits >>= ends >> 24;
      next_bit += ends >> 24;
    }
  }

  Word next_escape = 4 * symbol_words_of(head) + sum_of_earlier_lanes(__popc(escapes));
#pragma unroll 1
  for (; escapes != 0; escapes &= escapes - 1) {
    const Word bit = __ffs(escapes) - 1;
    const Word change = scratch.bytes[next_escape++] - window - ESCAPE_MARK << (bit & 24);
    UNROLLED for (Word group = 0; group < S::GROUPS; group++) {
      floats.exponents[group] += bit % 8 == group ? change : 0;
    }
  }
  return join<FORM>(floats);
}

// Where a lane's word lies in a plain tile, and so in a raw body.
INLINE Word position(Word word) { return (word / 4 * LANES + lane()) * 4 + word % 4; }

// ---- Kernels

// The compiler is to use few enough registers for this many threads on a processor. Older devices hold
// fewer threads, and then ignore it.
#define KERNEL(AT_ONCE) extern "C" __global__ __launch_bounds__(THREADS, AT_ONCE / THREADS)

// The counter has the words that blocks have claimed, and from this bit on the number of those blocks.
constexpr Word BLOCKS_BIT = 40;

// Claims room for a block's bodies, and returns where that starts, in words. The last block to claim
// reports the size and clears the counter, so that a call needs no second launch.
INLINE Word claim(Word words, Long length, Long *counter, Long *size) {
  const Long before = atomicAdd(counter, (Long{1} << BLOCKS_BIT) + words);
  const Word start = 2 * tiles_in(length) + Word(before);
  if (before >> BLOCKS_BIT == gridDim.x - 1) {
    *counter = 0;
    if (size != nullptr) {
      *size = 4 * Long{start + words};
    }
  }
  return start;
}

KERNEL(1280) void restow_measure(
    const Byte *plain, Long length, Long *counter, Long *size) {
  __shared__ Scratch scratch[WARPS];
  __shared__ Word sizes[WARPS];
  const Word warp = uniform(threadIdx.x / LANES), tile = blockIdx.x * WARPS + warp;
  const Word bytes = bytes_in_tile(length, tile);
  Plain words = load_tile(plain + Long{tile} * TILE, bytes, scratch[warp]);
  const Choice choice = choose(words, bytes);
  if (lane() == 0) {
    sizes[warp] = choice.words;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    Word total = 0;
    UNROLLED for (Word other = 0; other < WARPS; other++) {
      total += sizes[other];
    }
    claim(total, length, counter, size);
  }
}

// `room` is the size of `packed` in words. A tile that would end past it is left out.
KERNEL(1280) void restow_pack(
    const Byte *plain, Long length, Long *counter, Long *size, Word *packed, Long room) {
  __shared__ Scratch scratch[WARPS];
  __shared__ Word sizes[WARPS], starts[WARPS];
  const Word warp = uniform(threadIdx.x / LANES), tile = blockIdx.x * WARPS + warp;
  const Word bytes = bytes_in_tile(length, tile);
  Plain words = load_tile(plain + Long{tile} * TILE, bytes, scratch[warp]);
  const Choice choice = choose(words, bytes);
  if (lane() == 0) {
    sizes[warp] = choice.words;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    Word total = 0;
    UNROLLED for (Word other = 0; other < WARPS; other++) {
      total += sizes[other];
    }
    Word start = claim(total, length, counter, size);
    UNROLLED for (Word other = 0; other < WARPS; other++) {
      starts[other] = start;
      start += sizes[other];
    }
  }
  __syncthreads();
  const Word start = uniform(starts[warp]);
  if (bytes == 0 || start + choice.words > room) {
    return;
  }
  if (lane() < 2) {
    packed[2 * tile + lane()] = lane() == 0 ? start : choice.head;
  }
  Word *body = packed + start;
  forget(words);
  const Word form = choice.head & 255;
  if (form == BF16) {
    write_floats<BF16>(words, choice, body, scratch[warp]);
  } else if (form == F32) {
    write_floats<F32>(words, choice, body, scratch[warp]);
  } else if (form == F16) {
    write_floats<F16>(words, choice, body, scratch[warp]);
  } else {
    // A body is aligned only to a word. Through the scratch, neighbouring lanes write neighbouring words.
    UNROLLED for (Word row = 0; row < 4; row++) {
      scratch[warp].vectors[row * LANES + lane()] = words.vectors[row];
    }
    __syncwarp();
    for (Word at = lane(); at < choice.words; at += LANES) {
      body[at] = scratch[warp].words[at];
    }
  }
}

INLINE void prefetch(const Word *packed, Long room, Long at) {
  if (at < room) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(packed + at));
  }
}

// A warp learns where its body is only from the directory, so at a launch the memory would idle for one
// trip. Bodies lie roughly in order, and the first warps therefore ask for the first 4 MiB at once. Later
// directory entries are asked for well before their warps start.
INLINE void prefetch_ahead(const Word *packed, Long room, Word tile, Long length) {
  constexpr Word LINE_WORDS = 32, LINES_EACH = 11, FIRST_TILES = 3072, TILES_AHEAD = 8192;
  const Word directory_words = 2 * tiles_in(length);
  if (tile < FIRST_TILES && lane() < LINES_EACH) {
    prefetch(packed, room, directory_words + (tile * LINES_EACH + lane()) * LINE_WORDS);
  }
  if (2 * tile % LINE_WORDS == 0) {
    prefetch(packed, min(room, Long{directory_words}), 2 * (tile + TILES_AHEAD));
  }
}

// A tile whose body would end past `room` words is left out, so no bytes make the kernel read outside them.
KERNEL(1536) void restow_unpack(
    Byte *plain, Long length, const Word *packed, Long room) {
  __shared__ Scratch scratch[WARPS];
  const Word warp = uniform(threadIdx.x / LANES), tile = blockIdx.x * WARPS + warp;
  const Word bytes = bytes_in_tile(length, tile);
  if (bytes == 0 || 2 * tile + 1 >= room) {
    return;
  }
  prefetch_ahead(packed, room, tile, length);
  const Word start = __ldg(packed + 2 * tile), head = __ldg(packed + 2 * tile + 1), form = head & 255;
  const Word *body = packed + start;
  const auto fits = [&](Word words) { return Long{start} + words <= room; };
  Plain words;
  if (form == BF16 && fits(Shape<BF16>::FIXED_WORDS + tail_words_of(head))) {
    words = read_floats<BF16>(head, body, scratch[warp]);
  } else if (form == F32 && fits(Shape<F32>::FIXED_WORDS + tail_words_of(head))) {
    words = read_floats<F32>(head, body, scratch[warp]);
  } else if (form == F16 && fits(Shape<F16>::FIXED_WORDS + tail_words_of(head))) {
    words = read_floats<F16>(head, body, scratch[warp]);
  } else {
    const Word last = form == REPEATED ? 0 : (bytes - 1) / 4;
    if (!fits(last + 1)) {
      return;
    }
    UNROLLED for (Word word = 0; word < LANE_WORDS; word++) {
      words.words[word] = __ldg(body + min(position(word), last));
    }
  }
  store_tile(words, plain + Long{tile} * TILE, bytes, scratch[warp]);
}

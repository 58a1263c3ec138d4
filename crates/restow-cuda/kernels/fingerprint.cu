// The fingerprint by which the pager learns whether memory has changed.
//
// Each 64 KiB chunk gets the NH hash of UMAC (RFC 4418), with 64-bit words: the words are added to those
// of a random key as long as the chunk, multiplied in pairs, and summed modulo 2^128. Over the choice of
// the key, two different chunks have the same hash with a chance of at most 2^-64.

typedef unsigned long long Word;

constexpr unsigned THREADS = 256;
constexpr unsigned PAIRS = (64 << 10) / sizeof(ulonglong2);

// Adds two numbers of 128 bits, each with its low half in `x`.
static __device__ ulonglong2 add(ulonglong2 a, ulonglong2 b) {
  const Word low = a.x + b.x;
  return make_ulonglong2(low, a.y + b.y + (low < a.x));
}

// One block for each chunk.
extern "C" __global__ __launch_bounds__(THREADS) void restow_fingerprint(
    const ulonglong2 *__restrict__ memory, const ulonglong2 *__restrict__ key,
    ulonglong2 *__restrict__ prints) {
  const ulonglong2 *chunk = memory + Word{blockIdx.x} * PAIRS;
  ulonglong2 sum = make_ulonglong2(0, 0);
#pragma unroll 4
  for (unsigned pair = threadIdx.x; pair < PAIRS; pair += THREADS) {
    const ulonglong2 words = __ldcs(chunk + pair), keys = key[pair];
    const Word a = words.x + keys.x, b = words.y + keys.y;
    sum = add(sum, make_ulonglong2(a * b, __umul64hi(a, b)));
  }
  for (unsigned distance = warpSize / 2; distance > 0; distance /= 2) {
    sum = add(sum, make_ulonglong2(__shfl_down_sync(~0u, sum.x, distance),
                                   __shfl_down_sync(~0u, sum.y, distance)));
  }
  __shared__ ulonglong2 warps[THREADS / 32];
  if (threadIdx.x % 32 == 0) {
    warps[threadIdx.x / 32] = sum;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    for (unsigned warp = 1; warp < THREADS / 32; warp++) {
      sum = add(sum, warps[warp]);
    }
    prints[blockIdx.x] = sum;
  }
}

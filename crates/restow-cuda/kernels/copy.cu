// The copy kernels. Each block copies one tile of one region.
//
// src/copy/table.rs fills in the rows, and has the same constants.

typedef unsigned int u32;
typedef unsigned long long u64;

// As many rows as fit the 4 KiB of parameters that every driver allows.
const u32 SHORT_ROWS = 168;
const u32 THREADS = 256;
// The 16-byte vectors that each thread loads before it stores any.
const u32 WAVE_LOADS = 4;
const u32 SLIDE_LOADS = 8;
const u32 WAVE_TILE = THREADS * WAVE_LOADS * 16;
const u32 SLIDE_TILE = THREADS * SLIDE_LOADS * 16;

// What the blocks of a slide tell each other. Each stream has its own.
struct Progress {
    // The next tile to be taken. The block that takes the last one sets it back to 0.
    u32 next_tile;
    // For each tile, the number of the last launch that has loaded it.
    volatile u64 loaded[1];
};

// One region.
struct Row {
    u64 source;
    u64 target;
    u32 size;
    u32 first_tile;
};

// The rows of a launch that carries them itself.
struct Table {
    Progress* progress;
    u64 launch;
    u64 count;
    Row rows[SHORT_ROWS];
};

// The last of `count` rows whose rising `field` is at most `value`, or else the first.
template <typename T>
__device__ __forceinline__ Row last_at_most(const Row* rows, u32 count, T Row::*field, T value) {
    u32 low = 0, high = count - 1;
    while (low < high) {
        u32 middle = (low + high + 1) / 2;
        if (rows[middle].*field <= value) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return rows[low];
}

template <u32 LOADS>
__device__ __forceinline__ void load(uint4 (&held)[LOADS], u64 source, u32 vectors) {
#pragma unroll
    for (u32 i = 0; i < LOADS; i++) {
        // Past the end the last vector is loaded again, so that no load needs a branch.
        held[i] = __ldcg((const uint4*)source + min(threadIdx.x + i * THREADS, vectors - 1));
    }
}

template <u32 LOADS>
__device__ __forceinline__ void store(const uint4 (&held)[LOADS], u64 target, u32 vectors) {
#pragma unroll
    for (u32 i = 0; i < LOADS; i++) {
        if (threadIdx.x + i * THREADS < vectors) {
            __stcg((uint4*)target + threadIdx.x + i * THREADS, held[i]);
        }
    }
}

// Copies regions of any alignment, none of which writes what another touches.
__device__ __forceinline__ void wave(const Row* rows, u32 count) {
    Row row = last_at_most(rows, count, &Row::first_tile, blockIdx.x);
    u32 start = (blockIdx.x - row.first_tile) * WAVE_TILE;
    u32 size = min(row.size - start, WAVE_TILE);
    u64 source = row.source + start, target = row.target + start;

    u32 vectors = (source | target) % 16 == 0 ? size / 16 : 0;
    if (vectors > 0) {
        uint4 held[WAVE_LOADS];
        load(held, source, vectors);
        store(held, target, vectors);
    }
#pragma unroll 1
    for (u32 at = vectors * 16 + threadIdx.x; at < size; at += THREADS) {
        ((char*)target)[at] = ((const char*)source)[at];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) restow_wave(const Table table) {
    wave(table.rows, table.count);
}

// The rows of a longer wave are in device memory.
extern "C" __global__ void __launch_bounds__(THREADS)
restow_long_wave(const Row* __restrict__ rows, u64 count) {
    wave(rows, count);
}

// The tile that reads `address`, or a tile beside it if none does.
__device__ __forceinline__ u32 tile_reading(const Table& table, u64 address) {
    Row row = last_at_most(table.rows, table.count, &Row::source, address);
    u64 offset = max(address, row.source) - row.source;
    return row.first_tile + min(offset, (u64)row.size - 1) / SLIDE_TILE;
}

// Moves regions down, over their own sources and those before them, in one pass. They are whole
// aligned vectors, and their sources rise.
//
// A block holds its tile in registers until the tiles under its target have been loaded too. Those
// are never later tiles, and tiles are taken in order by blocks that are already running, so no block
// waits for one that has yet to start.
extern "C" __global__ void __launch_bounds__(THREADS) restow_slide(const Table table) {
    __shared__ u32 tile;
    if (threadIdx.x == 0) {
        tile = atomicInc(&table.progress->next_tile, gridDim.x - 1);
    }
    __syncthreads();
    Row row = last_at_most(table.rows, table.count, &Row::first_tile, tile);
    u32 start = (tile - row.first_tile) * SLIDE_TILE;
    u32 size = min(row.size - start, SLIDE_TILE);
    u64 target = row.target + start;

    uint4 held[SLIDE_LOADS];
    load(held, row.source + start, size / 16);
    u32 first = tile_reading(table, target), last = tile_reading(table, target + size - 1);
    __threadfence();
    __syncthreads();

    volatile u64* loaded = table.progress->loaded;
    if (threadIdx.x == 0) {
        loaded[tile] = table.launch;
    }
    __syncwarp();
    for (u32 other = first + threadIdx.x; other <= last; other += THREADS) {
        while (loaded[other] != table.launch) {
        }
        __threadfence();
    }
    __syncthreads();
    store(held, target, size / 16);
}

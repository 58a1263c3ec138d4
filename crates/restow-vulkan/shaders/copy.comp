// Copies one wave of regions through device addresses. Each workgroup copies one tile of one region.
//
// The host (src/copy/table.rs) guarantees that every region is a whole number of 16-byte vectors at
// 16-byte addresses, at most 1 GiB long, and that no region writes what another touches.
// Addresses are pairs of words, so that the device needs no 64-bit integers.
#version 460
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require

// A tile is WIDTH * LOADS vectors, which is TILE in table.rs. Of widths from 64 to 1024 and 1 to 16
// loads, this did best on an H100 over large regions, small ones and slides. Every device allows it.
const uint WIDTH = 128;
// The vectors that each invocation loads before it stores any.
const uint LOADS = 4;
layout(local_size_x = WIDTH) in;

struct Region {
    uvec4 addresses; // source, target
    uvec4 extent;    // first tile, vectors, unused, unused
};

layout(buffer_reference, std430, buffer_reference_align = 16) restrict readonly buffer Regions {
    Region at[];
};
// For each run of 2^shift tiles, the regions that hold its first and its last tile.
layout(buffer_reference, std430, buffer_reference_align = 8) restrict readonly buffer Index {
    uvec2 at[];
};
// No byte is read twice, so `coherent` gives up nothing. It made slides 8% faster on an H100.
layout(buffer_reference, std430, buffer_reference_align = 16) restrict coherent readonly buffer Source {
    uvec4 at[];
};
layout(buffer_reference, std430, buffer_reference_align = 16) restrict coherent writeonly buffer Target {
    uvec4 at[];
};

layout(push_constant, std430) uniform Wave {
    uvec2 regions;
    uvec2 index;
    uint tiles;
    uint shift;
} wave;

void main() {
    uint tile = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
    if (tile >= wave.tiles) {
        return;
    }
    Regions regions = Regions(wave.regions);
    uvec2 span = Index(wave.index).at[tile >> wave.shift];
    while (span.x < span.y) {
        uint middle = (span.x + span.y + 1) / 2;
        if (regions.at[middle].extent.x <= tile) {
            span.x = middle;
        } else {
            span.y = middle - 1;
        }
    }
    uvec4 addresses = regions.at[span.x].addresses;
    uvec4 extent = regions.at[span.x].extent;
    Source source = Source(addresses.xy);
    Target target = Target(addresses.zw);

    uint first = (tile - extent.x) * WIDTH * LOADS + gl_LocalInvocationID.x;
    uvec4 held[LOADS];
    for (uint i = 0; i < LOADS; i++) {
        // Past the region's end its last vector is loaded again, so that no load needs a branch.
        held[i] = source.at[min(first + i * WIDTH, extent.y - 1)];
    }
    for (uint i = 0; i < LOADS; i++) {
        if (first + i * WIDTH < extent.y) {
            target.at[first + i * WIDTH] = held[i];
        }
    }
}

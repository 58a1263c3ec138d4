// result[m, n] = a[m, k] * b[k, n], where either factor may be stored transposed.
// A group makes a tile of 64 x 64, and an invocation 4 x 4 of it. n is a multiple of 64.
#version 450
#extension GL_EXT_control_flow_attributes : require
layout(local_size_x = 256) in;
layout(binding = 0) readonly buffer A { float a[]; };
layout(binding = 1) readonly buffer B { float b[]; };
layout(binding = 2) writeonly buffer Result { vec4 result[]; };
layout(push_constant) uniform Arguments {
    uint m, n, k;
    uint a_row, a_column, b_row, b_column; // Strides.
};

// How much of k is in shared memory at once. Lavapipe gives an invocation 65,535 turns of all its
// loops together, which at DEPTH + 1 turns for each DEPTH of k allows a k of 60,000.
const uint DEPTH = 16;
shared vec4 a_tile[DEPTH][17];
shared vec4 b_tile[DEPTH][17];

float a_at(uint row, uint i) { return row < m && i < k ? a[row * a_row + i * a_column] : 0.0; }
float b_at(uint i, uint column) { return i < k ? b[i * b_row + column * b_column] : 0.0; }

void main() {
    uvec2 local = uvec2(gl_LocalInvocationID.x % 16, gl_LocalInvocationID.x / 16);
    uvec2 tile = gl_WorkGroupID.xy * 64;
    // Each invocation fetches four values of each factor, and neighbours fetch neighbouring ones.
    uvec2 a_part = a_row == 1 ? local : local.yx;
    uvec2 b_part = b_column == 1 ? local : local.yx;
    uint r = tile.y + 4 * a_part.x, c = tile.x + 4 * b_part.x;

    mat4 sum = mat4(0.0);
    for (uint start = 0; start < k; start += DEPTH) {
        uint i = start + a_part.y, j = start + b_part.y;
        a_tile[a_part.y][a_part.x] = vec4(a_at(r, i), a_at(r + 1, i), a_at(r + 2, i), a_at(r + 3, i));
        b_tile[b_part.y][b_part.x] = vec4(b_at(j, c), b_at(j, c + 1), b_at(j, c + 2), b_at(j, c + 3));
        barrier();
        [[unroll]] for (uint depth = 0; depth < DEPTH; depth++) {
            sum += outerProduct(b_tile[depth][local.x], a_tile[depth][local.y]);
        }
        barrier();
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint row = tile.y + 4 * local.y + i;
        if (row < m) result[(row * n + tile.x) / 4 + local.x] = sum[i];
    }
}

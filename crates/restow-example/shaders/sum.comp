// One sum for each 4096 elements, or for their squares, always added in the same order.
#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer A { float a[]; };
layout(binding = 2) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Arguments { uint count; uint squared; };

const uint GROUP_ELEMENTS = 4096;
shared float sums[64];

void main() {
    uint me = gl_LocalInvocationID.x, start = gl_WorkGroupID.x * GROUP_ELEMENTS;
    float sum = 0.0;
    for (uint i = start + me; i < min(count, start + GROUP_ELEMENTS); i += 64) {
        sum += squared == 1 ? a[i] * a[i] : a[i];
    }
    sums[me] = sum;
    barrier();
    if (me != 0) return;
    for (uint i = 1; i < 64; i++) sum += sums[i];
    result[gl_WorkGroupID.x] = sum;
}

// Element by element: result = f(a, b). The result may be `a` itself.
#version 450
layout(local_size_x = 256) in;
layout(binding = 0) readonly buffer A { float a[]; };
layout(binding = 1) readonly buffer B { float b[]; };
layout(binding = 2) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Arguments {
    uint op;
    uint count;
    float scale;
    uint from; // Where `a` starts; for RANDOM, the seed.
    uint to;   // Where the result starts.
};

const uint COPY = 0, ADD_SCALED = 1, SOFTSIGN = 2, SOFTSIGN_BACK = 3, RANDOM = 4;
const uint GROUP_ELEMENTS = 4096;

// Uniform in [-1, 1).
float noise(uint i) {
    uint x = i * 0x9E3779B1u + from * 0x85EBCA77u;
    for (uint turn = 0; turn < 2; turn++) {
        x = (x ^ (x >> 15)) * 0x9E3779B1u;
    }
    return float(x >> 8) / float(1 << 23) - 1.0;
}

float element(uint i) {
    if (op == RANDOM) return scale * noise(i);
    float x = a[from + i];
    if (op == ADD_SCALED) return x + scale * b[i];
    if (op == SOFTSIGN) return x / (1.0 + abs(x));
    // The slope of softsign, from its output.
    if (op == SOFTSIGN_BACK) return x * (1.0 - abs(b[i])) * (1.0 - abs(b[i]));
    return x;
}

void main() {
    uint start = gl_WorkGroupID.x * GROUP_ELEMENTS;
    uint end = min(count, start + GROUP_ELEMENTS);
    for (uint i = start + gl_LocalInvocationID.x; i < end; i += gl_WorkGroupSize.x) {
        result[to + i] = element(i);
    }
}

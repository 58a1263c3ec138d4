// The plainest copy that a shader can make: no table, no search and no bounds.
#version 460
#extension GL_EXT_buffer_reference : require

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint LOADS = 1;

layout(buffer_reference, std430, buffer_reference_align = 16) restrict buffer Vectors {
    uvec4 at[];
};
layout(push_constant, std430) uniform Ranges {
    Vectors source;
    Vectors target;
};

void main() {
    uint first = gl_WorkGroupID.x * gl_WorkGroupSize.x * LOADS + gl_LocalInvocationID.x;
    uvec4 held[LOADS];
    for (uint i = 0; i < LOADS; i++) {
        held[i] = source.at[first + i * gl_WorkGroupSize.x];
    }
    for (uint i = 0; i < LOADS; i++) {
        target.at[first + i * gl_WorkGroupSize.x] = held[i];
    }
}

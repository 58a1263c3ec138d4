// The first half of attention: one head's query against 64 tokens of a cache, whose rows are a key
// and then a value. It writes the weighted sum of their values, and then the sum of the weights.
#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer Queries { vec4 queries[]; };
layout(binding = 1) readonly buffer Cache { vec4 cache[]; };
layout(binding = 2) writeonly buffer Parts { float parts[]; };
layout(push_constant) uniform Arguments { uint tokens; uint width; uint query_start; };

const uint HEAD = 64, CHUNK = 64;
shared float weights[CHUNK];

void main() {
    uint me = gl_LocalInvocationID.x, head = gl_WorkGroupID.x, first = gl_WorkGroupID.y * CHUNK;
    uint count = min(CHUNK, tokens - first);
    if (me < count) {
        uint query = (query_start + head * HEAD) / 4;
        uint key = ((first + me) * 2 * width + head * HEAD) / 4;
        float score = 0.0;
        for (uint i = 0; i < HEAD / 4; i++) score += dot(queries[query + i], cache[key + i]);
        // The clamp keeps every sum finite without a pass that finds the largest score.
        weights[me] = exp(clamp(score / sqrt(float(HEAD)), -30.0, 30.0));
    }
    barrier();
    float sum = 0.0, total = 0.0;
    for (uint i = 0; i < count; i++) {
        uint value = ((first + i) * 2 + 1) * width + head * HEAD + me;
        sum += weights[i] * cache[value / 4][value % 4];
        total += weights[i];
    }
    uint part = (head * gl_NumWorkGroups.y + gl_WorkGroupID.y) * (HEAD + 1);
    parts[part + me] = sum;
    if (me == 0) parts[part + HEAD] = total;
}

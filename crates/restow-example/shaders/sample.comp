// Greedy sampling: for each row of logits, the embedding of the first token with the largest.
#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer Logits { float logits[]; };
layout(binding = 1) readonly buffer Embeddings { float embeddings[]; };
layout(binding = 2) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Arguments { uint vocabulary; uint width; };

void main() {
    uint row = gl_WorkGroupID.x, best = 0;
    float largest = logits[row * vocabulary];
    for (uint token = 1; token < vocabulary; token++) {
        float logit = logits[row * vocabulary + token];
        if (logit > largest) {
            best = token;
            largest = logit;
        }
    }
    for (uint i = gl_LocalInvocationID.x; i < width; i += 64) {
        result[row * width + i] = embeddings[best * width + i];
    }
}

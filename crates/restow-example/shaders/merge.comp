// The second half of attention: joins the parts that attend.comp made for one head.
#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer Parts { float parts[]; };
layout(binding = 2) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Arguments { uint chunks; uint to; };

const uint HEAD = 64;

void main() {
    uint me = gl_LocalInvocationID.x, head = gl_WorkGroupID.x;
    float sum = 0.0, total = 0.0;
    for (uint chunk = 0; chunk < chunks; chunk++) {
        uint part = (head * chunks + chunk) * (HEAD + 1);
        sum += parts[part + me];
        total += parts[part + HEAD];
    }
    result[to + head * HEAD + me] = sum / total;
}

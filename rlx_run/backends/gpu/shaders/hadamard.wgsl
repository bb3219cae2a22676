// H(signs * x) or signs * H(x), with x normed on the way. A workgroup for each block of each row.
const HEAD = {{ head_dim }}u;
const SIZE = {{ size }}u;
{% set lanes = 256 if size >= 512 else 64 %}
{% include "total.wgsl" %}
{% include "heads.wgsl" %}
{{ bind("signs") }} array<f32>;
{{ bind("out") }} array<f32>;

var<workgroup> values: array<f32, SIZE>;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let row = x_head(group.y, 0, lane);
    let first = group.x * SIZE;
    for (var j = lane; j < SIZE; j += LANES) {
        values[j] = x_element(row, first + j){{ "" if signs_last else " * signs[first + j]" }};
    }
    for (var gap = 1u; gap < SIZE; gap *= 2) {
        workgroupBarrier();
        for (var pair = lane; pair < SIZE / 2; pair += LANES) {
            let j = 2 * pair - (pair & (gap - 1));
            let a = values[j];
            let b = values[j + gap];
            values[j] = a + b;
            values[j + gap] = a - b;
        }
    }
    workgroupBarrier();
    for (var j = lane; j < SIZE; j += LANES) {
        let y = values[j] * inverseSqrt(f32(SIZE)){{ " * signs[first + j]" if signs_last else "" }};
        out[group.y * {{ out.stride }} + first + j] = y;
    }
}

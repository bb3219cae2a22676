// A norm, a rotation, or a choice of rows or heads, that no other shader takes on. A workgroup for each head.
const HEAD = {{ head_dim }}u;
{% set lanes = 64 %}
{% include "total.wgsl" %}
{% include "heads.wgsl" %}
{{ bind("out") }} array<f32>;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let head = x_head(token_of(group.y, {{ out.is_short }} && !{{ source.is_short }}), group.x, lane);
    for (var j = lane; j < HEAD; j += LANES) {
        out[group.y * {{ out.stride }} + group.x * HEAD + j] = x_element(head, j);
    }
}

// A norm, a rotation or a choice of rows that no other shader takes on. A workgroup for each head.
const HEAD = {{ head_dim }}u;
{% include "heads.wgsl" %}
{{ bind("out") }} array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let head = x_head(token_of(group.y, {{ out.is_short }} && !{{ source.is_short }}), group.x);
    for (var j = lane; j < HEAD; j += 64) {
        out[group.y * {{ out.stride }} + group.x * HEAD + j] = x_element(head, j);
    }
}

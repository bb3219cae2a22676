// x * activation(y) or, without an activation, x + y. A workgroup for each head, or for a whole row.
const HEAD = {{ head_dim }}u;
{% set lanes = 256 if head_dim > 1024 else 64 %}
{% include "total.wgsl" %}
{% for source in sources %}
{% include "heads.wgsl" %}
{% endfor %}
{% include "activation.wgsl" %}
{{ bind("out") }} array<f32>;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let x = x_head(group.y, group.x, lane);
    let y = y_head(group.y, group.x, lane);
    for (var j = lane; j < HEAD; j += LANES) {
        let other = y_element(y, j);
        let result = x_element(x, j) {{ "* activate(vec4f(other)).x" if activation else "+ other" }};
        out[group.y * {{ out.stride }} + group.x * HEAD + j] = result;
    }
}

// x * activation(y) or, without an activation, x + y. A workgroup for each row.
const HEAD = {{ width }}u;
{% for source in sources %}
{% include "heads.wgsl" %}
{% endfor %}
{% include "activation.wgsl" %}
{{ bind("out") }} array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let x = x_head(group.y, 0);
    let y = y_head(group.y, 0);
    for (var j = lane; j < HEAD; j += 64) {
        let other = y_element(y, j);
        let result = x_element(x, j) {{ "* activate(vec4f(other)).x" if activation else "+ other" }};
        out[group.y * {{ out.stride }} + j] = result;
    }
}

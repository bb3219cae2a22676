// A workgroup for each token. It does nothing if the token's row is in another piece of the table.
{% include "matrix.wgsl" %}
{{ bind("out") }} array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let row = id_of(group.y) - {{ matrix.first }};
    if row >= {{ matrix.rows }} { return; }
    for (var quad = lane; quad < {{ (columns + 3) // 4 }}; quad += 64) {
        out[group.y * {{ out.stride // 4 }} + quad] = table_quad(row, quad) * {{ scale }};
    }
}

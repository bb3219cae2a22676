// The weighted sum of what a token's experts gave, and any residual. A lane for each column.
{% include "routes.wgsl" %}
{% for name in ("x_data", "residual_data", "out") if name in bound %}
{{ bind(name) }} array<f32>;
{% endfor %}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    var sum = 0f;
    for (var choice = id.y * USED; choice < (id.y + 1) * USED; choice++) {
        sum += weight_of(choice) * x_data[choice * {{ source.stride }} + id.x];
    }
{% if residual %}
    sum += residual_data[id.y * {{ residual.stride }} + {{ residual.offset }} + id.x];
{% endif %}
    out[id.y * {{ out.stride }} + id.x] = sum;
}

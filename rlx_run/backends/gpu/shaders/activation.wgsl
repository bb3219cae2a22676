fn sigmoid(x: vec4f) -> vec4f { return 1 / (1 + exp(min(-x, vec4f(80)))); }

fn activate(x: vec4f) -> vec4f {
{% if activation == "gelu" %}
    return x * sigmoid(x * (1.59576912 + 0.0713548163 * x * x));
{% else %}
    return {{ "x * " if activation == "silu" else "" }}sigmoid(x);
{% endif %}
}

{# Reads `source` a head at a time, through any norm and rotation. $ is its name. #}
{% filter replace("$", source.name ~ "_") %}
{{ bind(source.name ~ "_data") }} array<f32>;
{% if source.epsilon is not none %}
{{ bind(source.name ~ "_norm") }} array<f32>;
{% endif %}

struct $Head { start: u32, token: u32, scale: f32 }

fn $head(row: u32, number: u32) -> $Head {
    let start = row * {{ source.stride }} + {{ source.offset }} + number * HEAD;
    var head = $Head(start, token_of(row, {{ source.is_short }}), 1);
{% if source.epsilon is not none %}
    var squares = 0f;
    for (var j = 0u; j < HEAD; j++) { squares += $data[start + j] * $data[start + j]; }
    head.scale = inverse_rms(squares, f32(HEAD), {{ source.epsilon }});
{% endif %}
    return head;
}

fn $normed(head: $Head, j: u32) -> f32 {
    return $data[head.start + j]{% if source.epsilon is not none %} * head.scale * $norm[j]{% endif %};
}

fn $element(head: $Head, j: u32) -> f32 {
{% if source.first_turn is none %}
    return $normed(head, j);
{% else %}
    let gap = {{ "1u" if source.interleaved else "HEAD / 2" }};  // between the two of a pair
    let turn = turn_of(head.token, {{ source.first_turn }} + j / (2 * gap) + j % gap);
    if j / gap % 2 == 0 { return turn.x * $normed(head, j) - turn.y * $normed(head, j + gap); }
    return turn.x * $normed(head, j) + turn.y * $normed(head, j - gap);
{% endif %}
}

fn $pair(head: $Head, i: u32) -> vec2f { return vec2f($element(head, 2 * i), $element(head, 2 * i + 1)); }
{% endfilter %}

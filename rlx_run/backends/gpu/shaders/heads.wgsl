{# Reads `source` a head at a time, through any choice of heads, norm and rotation. $ is its name. #}
{% filter replace("$", source.name ~ "_") %}
{{ bind(source.name ~ "_data") }} array<f32>;
{% if source.epsilon is not none %}
{{ bind(source.name ~ "_norm") }} array<f32>;
{% endif %}
{% if source.run %}
{{ bind(source.name ~ "_order") }} array<u32>;
{% endif %}

struct $Head { row_start: u32, column: u32, token: u32, scale: f32 }

fn $given(head: $Head, j: u32) -> f32 {
    var column = head.column + j;
{% if source.run %}
    column = $order[column / {{ source.run }}] * {{ source.run }} + column % {{ source.run }};
{% endif %}
    return $data[head.row_start + column];
}

// In a shader that includes total.wgsl, all the lanes must call this together, and share its work.
fn $head(row: u32, number: u32{{ ", lane: u32" if lanes is defined else "" }}) -> $Head {
    let row_start = row * {{ source.stride }} + {{ source.offset }};
    var head = $Head(row_start, number * HEAD, token_of(row, {{ source.is_short }}), 1);
{% if source.epsilon is not none %}
    var squares = 0f;
{% if lanes is defined %}
    for (var j = lane; j < HEAD; j += LANES) { squares += $given(head, j) * $given(head, j); }
    squares = total(squares, lane);
{% else %}
    for (var j = 0u; j < HEAD; j++) { squares += $given(head, j) * $given(head, j); }
{% endif %}
    head.scale = inverse_rms(squares, f32(HEAD), {{ source.epsilon }});
{% endif %}
    return head;
}

fn $normed(head: $Head, j: u32) -> f32 {
    return $given(head, j){% if source.epsilon is not none %} * head.scale * $norm[j]{% endif %};
}

fn $element(head: $Head, j: u32) -> f32 {
{% if source.first_turn is none %}
    return $normed(head, j);
{% else %}
    if j >= {{ 2 * source.pairs }} { return $normed(head, j); }
    let gap = {{ 1 if source.interleaved else source.pairs }}u;  // between the two of a pair
    let turn = turn_of(head.token, {{ source.first_turn }} + j / (2 * gap) + j % gap);
    if j / gap % 2 == 0 { return turn.x * $normed(head, j) - turn.y * $normed(head, j + gap); }
    return turn.x * $normed(head, j) + turn.y * $normed(head, j - gap);
{% endif %}
}

fn $pair(head: $Head, i: u32) -> vec2f { return vec2f($element(head, 2 * i), $element(head, 2 * i + 1)); }
{% endfilter %}

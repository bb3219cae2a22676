{# Reads `matrix`, whose blocks lie as in a GGUF file. A shader may have several; $ is this one's name. #}
{% filter replace("$", matrix.name ~ "_") %}
{{ bind(matrix.name ~ "_data") }} array<u32>;

fn $byte(at: u32) -> u32 { return ($data[at / 4] >> (8 * (at % 4))) & 255; }
fn $half(at: u32) -> f32 { return unpack2x16float($data[at / 4] >> (8 * (at % 4))).x; }
fn $bytes(at: u32) -> vec4u {
    var word = $data[at / 4];
{% if matrix.block_bytes % 4 %}
    word = select(word, (word >> 16) | ($data[at / 4 + 1] << 16), at % 4 != 0);
{% endif %}
    return (vec4u(word) >> vec4u(0, 8, 16, 24)) & vec4u(255);
}

// Weights j to j + 3 of the block at byte b.
fn $decode(b: u32, j: u32) -> vec4f {
{% if matrix.type == "F32" %}
    return bitcast<vec4f>(vec4u($data[b / 4], $data[b / 4 + 1], $data[b / 4 + 2], $data[b / 4 + 3]));
{% elif matrix.type == "F16" %}
    return vec4f(unpack2x16float($data[b / 4]), unpack2x16float($data[b / 4 + 1]));
{% elif matrix.type == "BF16" %}
    let words = vec2u($data[b / 4], $data[b / 4 + 1]).xxyy;
    return bitcast<vec4f>((words << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000));
{% elif matrix.type == "Q1_0" %}
    let bits = (vec4u($byte(b + 2 + j / 8) >> (j % 8)) >> vec4u(0, 1, 2, 3)) & vec4u(1);
    return $half(b) * (2 * vec4f(bits) - 1);
{% elif matrix.type in ("Q2_0", "Q2_0_g128") %}
    let codes = (vec4u($byte(b + 2 + j / 4)) >> vec4u(0, 2, 4, 6)) & vec4u(3);
    return $half(b) * (vec4f(codes) - 1);
{% elif matrix.type == "Q4_0" %}
    let codes = ($bytes(b + 2 + j % 16) >> vec4u(j / 16 * 4)) & vec4u(15);
    return $half(b) * (vec4f(codes) - 8);
{% elif matrix.type == "Q8_0" %}
    return $half(b) * (vec4f($bytes(b + 2 + j) ^ vec4u(128)) - 128);
{% elif matrix.type in ("Q4_K", "Q5_K") %}
    let group = j / 32;
    let early = vec2u($byte(b + 4 + group % 4), $byte(b + 8 + group % 4));
    let late = (vec2u($byte(b + 12 + group % 4)) >> vec2u(0, 4)) & vec2u(15);
    let six_bits = select(early & vec2u(63), late | ((early >> vec2u(6)) << vec2u(4)), group >= 4);
    let scale_and_minimum = unpack2x16float($data[b / 4]) * vec2f(six_bits);
    let nibbles = b + {{ matrix.block_bytes - 128 }} + group / 2 * 32 + j % 32;
    var codes = ($bytes(nibbles) >> vec4u(group % 2 * 4)) & vec4u(15);
{% if matrix.type == "Q5_K" %}
    codes += 16 * (($bytes(b + 16 + j % 32) >> vec4u(group)) & vec4u(1));
{% endif %}
    return scale_and_minimum.x * vec4f(codes) - scale_and_minimum.y;
{% elif matrix.type == "Q6_K" %}
    let low = ($bytes(b + j / 128 * 64 + j % 64) >> vec4u(j / 64 % 2 * 4)) & vec4u(15);
    let high = ($bytes(b + 128 + j / 128 * 32 + j % 32) >> vec4u(j / 32 % 4 * 2)) & vec4u(3);
    let scale = $half(b + 208) * (f32($byte(b + 192 + j / 16) ^ 128) - 128);
    return scale * (vec4f(low + 16 * high) - 32);
{% endif %}
}

// Columns 4 * quad and the three after it. Rows past the last repeat it.
fn $quad(row: u32, quad: u32) -> vec4f {
    let block = 4 * quad / {{ matrix.block_weights }} * {{ matrix.block_bytes }};
    let start = min(row, {{ matrix.rows - 1 }}u) * {{ matrix.row_bytes }};
    return $decode(start + block, 4 * quad % {{ matrix.block_weights }});
}
{% endfilter %}

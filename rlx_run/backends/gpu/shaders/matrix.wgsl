{# Reads `matrix`, whose blocks lie as in a GGUF file. A shader may have several; $ is this one's name. #}
{% filter replace("$", matrix.name ~ "_") %}
{{ bind(matrix.name ~ "_data") }} array<u32>;

fn $byte(at: u32) -> u32 { return ($data[at / 4] >> (8 * (at % 4))) & 255; }
fn $half(at: u32) -> f32 { return unpack2x16float($data[at / 4] >> (8 * (at % 4))).x; }
fn $bytes(at: u32) -> vec4u {
    var word = $data[at / 4];
{% if matrix.block_bytes % 2 %}
    word = (word >> (8 * (at % 4))) | (($data[at / 4 + 1] << 8) << (24 - 8 * (at % 4)));
{% elif matrix.block_bytes % 4 %}
    word = select(word, (word >> 16) | ($data[at / 4 + 1] << 16), at % 4 != 0);
{% endif %}
    return (vec4u(word) >> vec4u(0, 8, 16, 24)) & vec4u(255);
}
fn $bits(at: u32, shift: u32, mask: u32) -> vec4u { return ($bytes(at) >> vec4u(shift)) & vec4u(mask); }
// Of 32 weights in 16 bytes, the first half are in the low nibbles.
fn $nibbles(at: u32, j: u32) -> vec4u { return $bits(at + j % 16, j / 16 % 2 * 4, 15); }
// Of each 128 weights in 32 bytes, the first quarter are in the lowest two bits.
fn $two_bits(at: u32, j: u32) -> vec4u { return $bits(at + j / 128 * 32 + j % 32, j / 32 % 4 * 2, 3); }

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
{% elif matrix.type in ("PTQ1_0", "TQ1_0") %}
    // A byte is a fraction of 256, in base 3. Each of three runs gives its first digits, then its second.
    let long = {{ matrix.block_weights // 8 }}u;
    let runs = select(vec3u(0, long, 0), vec3u(long, long / 2, 5 * long), j >= 5 * long);
    let run = select(runs, vec3u(long * 3 / 2, long / 8, long * 15 / 2), j >= long * 15 / 2);  // its byte, size and weight
    let places = j - run.z + vec4u(0, 1, 2, 3);
    let word = $bytes(b + run.x + ((j - run.z) & (run.y - 1) & ~3u));
    let bytes = select(word, word.xyxy, run.y == 2);
    let digits = places >> vec4u(countTrailingZeros(run.y));
    let powers = select((vec4u(0x1b090301) >> (8 * digits)) & vec4u(255), vec4u(81), digits == vec4u(4));
    return $half(b + {{ matrix.block_bytes - 2 }}) * (vec4f((((bytes * powers) & vec4u(255)) * 3) >> vec4u(8)) - 1);
{% elif matrix.type == "TQ2_0" %}
    return $half(b + 64) * (vec4f($two_bits(b, j)) - 1);
{% elif matrix.type in ("Q4_0", "Q4_1", "Q5_0", "Q5_1") %}
    var codes = $nibbles(b + {{ matrix.block_bytes - 16 }}, j);
{% if matrix.type in ("Q5_0", "Q5_1") %}
    let high = $byte(b + {{ matrix.block_bytes - 20 }} + j / 8) >> (j % 8);
    codes += 16 * ((vec4u(high) >> vec4u(0, 1, 2, 3)) & vec4u(1));
{% endif %}
{% if matrix.type in ("Q4_1", "Q5_1") %}
    return $half(b) * vec4f(codes) + $half(b + 2);
{% else %}
    return $half(b) * (vec4f(codes) - {{ 8 if matrix.type == "Q4_0" else 16 }});
{% endif %}
{% elif matrix.type in ("IQ4_NL", "IQ4_XS") %}
    var scale = $half(b);
{% if matrix.type == "IQ4_XS" %}
    let low = ($byte(b + 4 + j / 64) >> (j / 32 % 2 * 4)) & 15;
    let high = ($byte(b + 2 + j / 128) >> (j / 32 % 4 * 2)) & 3;
    scale *= f32(low + 16 * high) - 32;
{% endif %}
    // Four words hold the 16 levels, each plus 128.
    let codes = $nibbles(b + {{ matrix.block_bytes - matrix.block_weights // 2 }} + j / 32 * 16, j);
    let is_odd = (codes & vec4u(4)) != vec4u();
    let lower = select(vec4u(0x3f2d1801), vec4u(0x766a5d4f), is_odd);
    let upper = select(vec4u(0xa6998d81), vec4u(0xf1d9c5b5), is_odd);
    let levels = (select(lower, upper, codes >= vec4u(8)) >> (codes % 4 * 8)) & vec4u(255);
    return scale * (vec4f(levels) - 128);
{% elif matrix.type == "MXFP4" %}
    let codes = $nibbles(b + 1, j);
    let sizes = vec4f((vec4u(0xc8643210) >> (codes % 8 * 4)) & vec4u(15));
    return exp2(f32($byte(b)) - 128) * select(sizes, -sizes, codes >= vec4u(8));
{% elif matrix.type == "Q2_K" %}
    let four_bits = (vec2u($byte(b + j / 16)) >> vec2u(0, 4)) & vec2u(15);
    let scale_and_minimum = unpack2x16float($data[b / 4 + 20]) * vec2f(four_bits);
    return scale_and_minimum.x * vec4f($two_bits(b + 16, j)) - scale_and_minimum.y;
{% elif matrix.type == "Q3_K" %}
    let low = ($byte(b + 96 + j / 16 % 8) >> (j / 128 * 4)) & 15;
    let high = ($byte(b + 104 + j / 16 % 4) >> (j / 64 * 2)) & 3;
    let codes = $two_bits(b + 32, j) + 4 * $bits(b + j % 32, j / 32, 1);
    return $half(b + 108) * (f32(low + 16 * high) - 32) * (vec4f(codes) - 4);
{% elif matrix.type == "Q8_0" %}
    return $half(b) * (vec4f($bytes(b + 2 + j) ^ vec4u(128)) - 128);
{% elif matrix.type in ("Q4_K", "Q5_K") %}
    let group = j / 32;
    let early = vec2u($byte(b + 4 + group % 4), $byte(b + 8 + group % 4));
    let late = (vec2u($byte(b + 12 + group % 4)) >> vec2u(0, 4)) & vec2u(15);
    let six_bits = select(early & vec2u(63), late | ((early >> vec2u(6)) << vec2u(4)), group >= 4);
    let scale_and_minimum = unpack2x16float($data[b / 4]) * vec2f(six_bits);
    let nibbles = b + {{ matrix.block_bytes - 128 }} + group / 2 * 32 + j % 32;
    var codes = $bits(nibbles, group % 2 * 4, 15);
{% if matrix.type == "Q5_K" %}
    codes += 16 * $bits(b + 16 + j % 32, group, 1);
{% endif %}
    return scale_and_minimum.x * vec4f(codes) - scale_and_minimum.y;
{% elif matrix.type == "Q6_K" %}
    let low = $bits(b + j / 128 * 64 + j % 64, j / 64 % 2 * 4, 15);
    let high = $two_bits(b + 128, j);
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

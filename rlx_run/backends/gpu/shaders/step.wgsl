// What every shader knows of the step. `step.py` writes it.
{{ bind("step") }} array<u32>;

const PAGE_TOKENS = {{ page_tokens }}u;

fn field(token: u32, i: u32) -> u32 { return step[3 + token * step[2] + i]; }
fn id_of(token: u32) -> u32 { return field(token, 0); }
fn position_of(token: u32) -> u32 { return field(token, 1); }
fn page_of(token: u32, position: u32) -> u32 { return step[field(token, 2) + position / PAGE_TOKENS]; }

// A short value has rows for the wanted tokens alone.
fn row_count(is_short: bool) -> u32 { return step[u32(is_short)]; }
fn token_of(row: u32, is_short: bool) -> u32 { return select(row, field(row, 3), is_short); }

// The cosine and sine of RoPE, with its magnitude.
fn turn_of(token: u32, pair: u32) -> vec2f {
    return bitcast<vec2f>(vec2u(field(token, 4 + 2 * pair), field(token, 5 + 2 * pair)));
}

// An overflow must spread, and not become zeros. Its bits are tested, as drivers assume finite values.
fn inverse_rms(squares: f32, count: f32, epsilon: f32) -> f32 {
    let overflowed = (bitcast<u32>(squares) & 0x7f800000) == 0x7f800000;
    return select(inverseSqrt(squares / count + epsilon), squares, overflowed);
}

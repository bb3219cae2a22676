// What every shader knows of the step. `step.py` writes it.
{{ bind("step") }} array<u32>;

const PAGE_TOKENS = {{ page_tokens }}u;

fn field(token: u32, i: u32) -> u32 { return step[3 + token * step[2] + i]; }
fn id_of(token: u32) -> u32 { return field(token, 0); }
fn position_of(token: u32) -> u32 { return field(token, 1); }

// The consecutive tokens of one sequence.
struct Span {
    pages: u32,  // where page 0 is listed
    window_pages: u32,  // or would be, had the window not left it behind
    start: u32,
    end: u32,
    settled: u32,  // how many tokens its state has taken in; those up to `start` are in the journal
    sure: u32,  // how many it is to have taken in after this step
    slot: u32,  // of its state
    prepared_row: u32,  // of position `settled`, in what convolve.wgsl writes
}

fn span_of(token: u32) -> Span {
    let at = field(token, 2);
    return Span(step[at], step[at + 1], step[at + 2], step[at + 3], step[at + 4], step[at + 5], step[at + 6], step[at + 7]);
}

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

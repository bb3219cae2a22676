// Prepares a delta net's tokens. A workgroup for each query, key or value head of each token. Those
// of a span's first token also prepare the tokens that are replayed from its journal.
{% set lanes = 64 %}
{% set activation = "silu" %}
{% include "total.wgsl" %}
{% include "activation.wgsl" %}
{% include "delta_net.wgsl" %}
{% for name in ("qkv_data", "alpha_data", "beta_data", "constants", "out") %}
{{ bind(name) }} array<f32>;
{% endfor %}

// The constants are the channels of each tap, then the log-decays, and then the step biases.
const DECAYS_AT = (PAST + 1) * CHANNELS;

var<private> span: Span;
var<private> first_token: u32;

fn input(position: u32, i: u32) -> f32 {
    if position < span.settled { return history[history_at(span, position) + i]; }
    if position < span.start { return journal[journal_at(span, position - span.settled) + i]; }
    let token = first_token + position - span.start;
    if i < CHANNELS { return qkv_data[token * {{ qkv.stride }} + {{ qkv.offset }} + i]; }
    if i < CHANNELS + HEADS { return alpha_data[token * {{ alpha.stride }} + {{ alpha.offset }} + i - CHANNELS]; }
    return beta_data[token * {{ beta.stride }} + {{ beta.offset }} + i - CHANNELS - HEADS];
}

fn copied_input(position: u32, i: u32) -> f32 {
    let value = input(position, i);
    out[prepared_at(span, position) + INPUTS_AT + i] = value;
    return value;
}

fn convolved(position: u32, channel: u32) -> f32 {
    var sum = constants[PAST * CHANNELS + channel] * copied_input(position, channel);
    for (var back = 1u; back <= min(PAST, position); back++) {
        sum += constants[(PAST - back) * CHANNELS + channel] * input(position - back, channel);
    }
    return activate(vec4f(sum)).x;
}

// Near 1, a GPU's logarithm has few correct digits, so a series takes its place.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    return max(x, 0) + select(log(1 + small), small * (1 - small * (0.5 - small / 3)), small < 0.02);
}

fn prepare_gates(position: u32, head: u32) {
    let alpha = copied_input(position, CHANNELS + head) + constants[DECAYS_AT + HEADS + head];
    let beta = copied_input(position, CHANNELS + HEADS + head);
    let at = prepared_at(span, position) + GATES_AT + 2 * head;
    out[at] = exp(constants[DECAYS_AT + head] * softplus(alpha));
    out[at + 1] = sigmoid(vec4f(beta)).x;
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let own = span_of(group.y);
    let last = position_of(group.y);
    span = own;
    first_token = group.y - (last - own.start);

    let is_value = group.x >= 2 * KEY_HEADS;
    let value_head = group.x - 2 * KEY_HEADS;
    let size = select(KEY_DIM, VALUE_DIM, is_value);
    let padded = select(4 * KEY_QUADS, VALUE_DIM, is_value);
    let channel = select(group.x * KEY_DIM, CHANNELS - WIDTH + value_head * VALUE_DIM, is_value);
    let column = select(group.x * padded, VALUES_AT + value_head * VALUE_DIM, is_value);
    for (var position = select(last, own.settled, last == own.start); position <= last; position++) {
        let at = prepared_at(own, position) + column;
        var squares = 0f;
        for (var j = lane; j < padded; j += LANES) {
            var x = 0f;
            if j < size { x = convolved(position, channel + j); }
            out[at + j] = x;
            squares += x * x;
        }
        if is_value {
            if lane == 0 { prepare_gates(position, value_head); }
        } else {
            let scale = inverse_rms(total(squares, lane), 1, {{ epsilon }});
            for (var j = lane; j < padded; j += LANES) { out[at + j] *= scale; }
        }
    }
}

// The gated delta rule. The columns of a state are independent, so each lane holds one in registers
// while it takes a span's tokens in order, with no barrier. A state lies by quads of rows and then
// by columns, so neighbouring lanes read neighbouring quads. It is written once, after the last
// token that is sure, and the inputs of later ones go to the journal.
{% include "delta_net.wgsl" %}
{{ bind("prepared") }} array<vec4f>;
{{ bind("state") }} array<vec4f>;
{{ bind("out") }} array<f32>;

fn prepared_value(at: u32) -> f32 { return prepared[at / 4][at % 4]; }

// The lanes of all the span's workgroups share out the inputs.
fn remember(span: Span, lane: u32, lanes: u32) {
    for (var position = max(span.settled + PAST, span.sure) - PAST; position < span.end; position++) {
        let at = prepared_at(span, position) + INPUTS_AT;
        if position < span.sure {
            for (var i = lane; i < CHANNELS; i += lanes) { history[history_at(span, position) + i] = prepared_value(at + i); }
        } else {
            for (var i = lane; i < INPUTS; i += lanes) { journal[journal_at(span, position - span.sure) + i] = prepared_value(at + i); }
        }
    }
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let column = id.x;
    let span = span_of(id.y);
    if position_of(id.y) != span.start || column >= WIDTH { return; }
    remember(span, column, WIDTH);

    let head = column / VALUE_DIM;
    let own = span.slot * KEY_QUADS * WIDTH + column;
{% for i in range(key_quads) %}
    var s{{ i }} = select(state[own + {{ i }} * WIDTH], vec4f(), span.settled == 0);
{% endfor %}
    for (var position = span.settled; position < span.end; position++) {
        let at = prepared_at(span, position);
        let query = at / 4 + head % KEY_HEADS * KEY_QUADS;
        let key = query + KEY_HEADS * KEY_QUADS;
        let decay = prepared_value(at + GATES_AT + 2 * head);
        let rate = prepared_value(at + GATES_AT + 2 * head + 1);
        var recalled = vec4f();
{% for i in range(key_quads) %}
        recalled += prepared[key + {{ i }}] * s{{ i }};
{% endfor %}
        let change = rate * (prepared_value(at + VALUES_AT + column) - decay * dot(recalled, vec4f(1)));
        var result = vec4f();
{% for i in range(key_quads) %}
        s{{ i }} = decay * s{{ i }} + change * prepared[key + {{ i }}];
        result += prepared[query + {{ i }}] * s{{ i }};
{% endfor %}
        if position >= span.start {
            out[(id.y + position - span.start) * {{ out.stride }} + column] = dot(result, vec4f(inverseSqrt(f32(KEY_DIM))));
        }
        if position + 1 == span.sure {
{% for i in range(key_quads) %}
            state[own + {{ i }} * WIDTH] = s{{ i }};
{% endfor %}
        }
    }
}

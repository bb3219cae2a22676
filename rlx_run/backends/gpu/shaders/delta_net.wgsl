// What the two shaders of a delta net share.
//
// A token's inputs are the channels of the convolution, then its alphas and its betas. A slot's
// history has the channels of the last settled tokens, in a ring, and its journal has the inputs of
// the tokens after those.
//
// A prepared row has the queries and keys, with each head padded to whole quads, then the values,
// the decay and the rate of each value head, and last a copy of the inputs.
{{ bind("history") }} array<f32>;
{{ bind("journal") }} array<f32>;

const HEADS = {{ heads }}u;
const KEY_HEADS = {{ key_heads }}u;
const KEY_DIM = {{ key_dim }}u;
const KEY_QUADS = {{ key_quads }}u;
const WIDTH = {{ width }}u;
const VALUE_DIM = WIDTH / HEADS;
const CHANNELS = 2 * KEY_HEADS * KEY_DIM + WIDTH;
const INPUTS = CHANNELS + 2 * HEADS;
const PAST = {{ taps - 1 }}u;

const VALUES_AT = 8 * KEY_HEADS * KEY_QUADS;
const GATES_AT = VALUES_AT + WIDTH;
const INPUTS_AT = GATES_AT + 2 * HEADS;

fn prepared_at(span: Span, position: u32) -> u32 { return (span.prepared_row + position - span.settled) * {{ stride }}; }
fn history_at(span: Span, position: u32) -> u32 { return (span.slot * PAST + position % max(PAST, 1)) * CHANNELS; }
fn journal_at(span: Span, row: u32) -> u32 { return (span.slot * {{ journal_rows }} + row) * INPUTS; }

// Choice number token * USED + rank has an expert and a weight. An expert's queue has a count, and
// then so many choices.
{{ bind("routes") }} array<vec2f>;

const USED = {{ used }}u;

fn expert_of(choice: u32) -> u32 { return u32(routes[choice].x); }
fn weight_of(choice: u32) -> f32 { return routes[choice].y; }
fn queue_of(expert: u32) -> u32 { return expert * {{ queue_size }}; }

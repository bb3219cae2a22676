// Chooses each token's experts, and writes them as routes.wgsl reads them. A workgroup for each token.
// An expert's rank is the number of those that beat it, which needs no sorting.
{% set lanes = 256 if experts > 64 else 64 %}
{% include "total.wgsl" %}
{{ bind("scores_data") }} array<f32>;
{{ bind("out") }} array<vec2f>;

const EXPERTS = {{ experts }}u;
const USED = {{ used }}u;

var<workgroup> best: array<u32, USED>;

fn score(token: u32, expert: u32) -> f32 { return scores_data[token * {{ source.stride }} + {{ source.offset }} + expert]; }

// Integers in the order of the scores, so that every rank is taken even if one is NaN.
fn order(token: u32, expert: u32) -> i32 {
    let bits = bitcast<i32>(score(token, expert));
    return select(bits, -(bits & 0x7fffffff), bits < 0);
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let token = group.y;
    for (var expert = lane; expert < EXPERTS; expert += LANES) {
        let own = order(token, expert);
        var rank = 0u;
        for (var other = 0u; other < EXPERTS; other++) {
            let theirs = order(token, other);
            rank += u32(theirs > own || (theirs == own && other < expert));
        }
        if rank < USED { best[rank] = expert; }
    }
    workgroupBarrier();
    let peak = score(token, best[0]);
    var sum = 0f;
    for (var i = lane; i < {{ "USED" if rescales else "EXPERTS" }}; i += LANES) {
        sum += exp(score(token, {{ "best[i]" if rescales else "i" }}) - peak);
    }
    sum = total(sum, lane);
    for (var rank = lane; rank < USED; rank += LANES) {
        out[token * USED + rank] = vec2f(f32(best[rank]), exp(score(token, best[rank]) - peak) / sum);
    }
}

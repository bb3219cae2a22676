// A workgroup for each head of each query, over tiles of positions. Each lane scores one position of
// a tile. Then it mixes one pair of the values, over its share of the tile, with a running softmax.
{% include "pages.wgsl" %}
{% include "heads.wgsl" %}
{{ bind("out") }} array<vec2f>;

const TILE = max(128u, PAIRS);
const SHARES = TILE / PAIRS;

struct Mix { sum: vec2f, weight: f32, peak: f32 }

var<workgroup> query: array<vec2f, PAIRS>;
var<workgroup> scores: array<f32, TILE>;
var<workgroup> mixes: array<Mix, TILE>;

fn with_peak(old: Mix, peak: f32) -> Mix {
    let shrink = exp(max(old.peak - peak, -100));
    return Mix(old.sum * shrink, old.weight * shrink, peak);
}

@compute @workgroup_size(TILE)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let token = token_of(group.y, {{ source.is_short }});
    let end = position_of(token) + 1;
    let kv_head = group.x / {{ sharers }};
    if lane < PAIRS {
        query[lane] = query_pair(query_head(group.y, group.x), lane) * inverseSqrt(f32(HEAD));
    }
    let share = select(TILE, lane / PAIRS, lane < SHARES * PAIRS);  // spare lanes have none
    var own = Mix(vec2f(), 0, -1e37);
    for (var first = 0u; first < end; first += TILE) {
        let count = min(TILE, end - first);
        workgroupBarrier();
        if lane < count {
            let key = key_at(token, first + lane, kv_head);
            var score = vec2f();
            for (var i = 0u; i < PAIRS; i++) {
                score += query[i] * unpack2x16float(pages[key + i * PAGE_TOKENS]);
            }
            scores[lane] = score.x + score.y;
        }
        workgroupBarrier();
        var peak = own.peak;
        for (var i = share; i < count; i += SHARES) { peak = max(peak, scores[i]); }
        own = with_peak(own, peak);
        for (var i = share; i < count; i += SHARES) {
            let weight = exp(scores[i] - peak);
            own.sum += weight * unpack2x16float(pages[value_at(token, first + i, kv_head) + lane % PAIRS]);
            own.weight += weight;
        }
    }
    mixes[lane] = own;
    workgroupBarrier();
    if lane >= PAIRS { return; }
    for (var i = 1u; i < SHARES; i++) {
        let peak = max(own.peak, mixes[i * PAIRS + lane].peak);
        let other = with_peak(mixes[i * PAIRS + lane], peak);
        own = with_peak(own, peak);
        own = Mix(own.sum + other.sum, own.weight + other.weight, peak);
    }
    out[group.y * {{ out.stride // 2 }} + group.x * PAIRS + lane] = own.sum / own.weight;
}

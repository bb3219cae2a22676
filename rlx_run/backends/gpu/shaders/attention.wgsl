// A workgroup for each head of each query, over tiles of positions. Each lane scores one position of
// a tile. Then it mixes one pair of the values, over its share of the tile, with a running softmax.
// If the dispatch is several workgroups deep, they take the tiles in turn, and merge.wgsl follows.
{% include "pages.wgsl" %}
{% include "heads.wgsl" %}
{% include "mix.wgsl" %}

const TILE = max(128u, PAIRS);
const SHARES = TILE / PAIRS;

var<workgroup> query: array<vec2f, PAIRS>;
var<workgroup> scores: array<f32, TILE>;
var<workgroup> mixes: array<Mix, TILE>;

@compute @workgroup_size(TILE)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) lane: u32,
) {
    let token = token_of(group.y, {{ source.is_short }});
    let end = position_of(token) + 1;
    let start = {% if window %}end - min(end, {{ window }}u){% else %}0u{% endif %};
    let kv_head = group.x / {{ sharers }};
    if lane < PAIRS {
        query[lane] = query_pair(query_head(group.y, group.x), lane) * {{ scale or "inverseSqrt(f32(HEAD))" }};
    }
    let share = select(TILE, lane / PAIRS, lane < SHARES * PAIRS);  // spare lanes have none
    var own = no_mix();
    for (var first = start + group.z * TILE; first < end; first += groups.z * TILE) {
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
    for (var i = 1u; i < SHARES; i++) { own = merged(own, mixes[i * PAIRS + lane]); }
    if groups.z == 1 {
        finish(group.y, group.x * PAIRS + lane, own);
    } else {
        parts[part_at(group.y, group.x * PAIRS + lane, group.z)] = own;
    }
}

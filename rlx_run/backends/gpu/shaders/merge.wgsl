// Joins the parts of an attention that was split over positions. A workgroup for each head.
{% include "mix.wgsl" %}

const PAIRS = {{ head_dim // 2 }}u;

@compute @workgroup_size(PAIRS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let pair = group.x * PAIRS + lane;
    var all = no_mix();
    for (var split = 0u; split < {{ splits }}; split++) { all = merged(all, parts[part_at(group.y, pair, split)]); }
    finish(group.y, pair, all);
}

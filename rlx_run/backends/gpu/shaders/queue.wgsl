// Lists the choices that fell on each expert, for the tiles of matmul.wgsl. A workgroup for each
// expert. Their order may vary, but no result depends on its place in a tile.
{% include "routes.wgsl" %}
{{ bind("queues") }} array<u32>;

var<workgroup> count: atomic<u32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let queue = queue_of(group.x);
    if lane == 0 { atomicStore(&count, 0u); }
    workgroupBarrier();
    for (var choice = lane; choice < row_count({{ source.is_short }}) * USED; choice += 64) {
        if expert_of(choice) == group.x { queues[queue + 1 + atomicAdd(&count, 1u)] = choice; }
    }
    workgroupBarrier();
    if lane == 0 { queues[queue] = atomicLoad(&count); }
}

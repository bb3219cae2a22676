// Adds keys and values to their pages. A workgroup for each head of each token.
{% include "pages.wgsl" %}
{% for source in sources %}
{% include "heads.wgsl" %}
{% endfor %}

fn halves(pair: vec2f) -> u32 { return pack2x16float(clamp(pair, vec2f(-65504), vec2f(65504))); }

@compute @workgroup_size(32)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let token = group.y;
    let position = position_of(token);
    let key = key_head(token, group.x);
    let value = value_head(token, group.x);
    for (var i = lane; i < PAIRS; i += 32) {
        pages[key_at(token, position, group.x) + i * PAGE_TOKENS] = halves(key_pair(key, i));
        pages[value_at(token, position, group.x) + i] = halves(value_pair(value, i));
    }
}

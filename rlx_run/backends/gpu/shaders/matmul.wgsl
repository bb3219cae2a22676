// activation(gate x) * (weight x + bias) + residual, with x normed on the way. `weight` may be several
// matrices, one below the other. The norm's division comes last, and so needs no pass of its own.
// If it is `routed`, the matrices are stacks of experts, and a "token" is one choice of one token.
{% include "activation.wgsl" %}
{% set is_normed = source.epsilon is not none %}
{% for matrix in matrices + ([gate] if gate else []) %}
{% include "matrix.wgsl" %}
{% endfor %}
{% for name in ("x_data", "x_norm", "bias", "residual_data", "out") if name in bound %}
{{ bind(name) }} array<vec4f>;
{% endfor %}

const FIRST_ROW = {{ matrices[0].first }}u;
const QUADS = {{ (columns + 3) // 4 }}u;

{% if routed %}
{% include "routes.wgsl" %}
{{ bind("queues") }} array<u32>;
{% endif %}
var<private> stack_row: u32;  // where the workgroup's expert begins

fn weight_quad(row: u32, quad: u32) -> vec4f {
{% for matrix in matrices[1:] | reverse %}
    if row >= {{ matrix.first }} { return {{ matrix.name }}_quad(row - {{ matrix.first }}, quad); }
{% endfor %}
    return {{ matrices[0].name }}_quad(stack_row + row - FIRST_ROW, quad);
}

fn gating_quad(row: u32, quad: u32) -> vec4f {
    return {{ "gate_quad(stack_row + row - FIRST_ROW, quad)" if gate else "vec4f()" }};
}

// Adds what it reads to the sum of squares.
fn x_quad(token: u32, quad: u32, squares: ptr<function, f32>) -> vec4f {
    var x = x_data[token / {{ routed.sharers if routed else 1 }} * {{ source.stride // 4 }} + {{ source.offset // 4 }} + quad];
{% if columns % 4 %}
    x = select(vec4f(), x, 4 * quad + vec4u(0, 1, 2, 3) < vec4u({{ columns }}));
{% endif %}
{% if is_normed %}
    *squares += dot(x, x);
    x *= x_norm[quad];
{% endif %}
    return x;
}

// Four rows of one token.
fn finish(token: u32, row: u32, sum: vec4f, gating: vec4f, squares: f32) {
    let scale = {% if is_normed %}inverse_rms(squares, {{ columns }}, {{ source.epsilon }}){% else %}1f{% endif %};
    var y = sum * scale{% if "bias" in bound %} + bias[row / 4]{% endif %};
{% if gate %}
    y *= activate(gating * scale);
{% endif %}
{% if residual %}
    y += residual_data[(token * {{ residual.stride }} + {{ residual.offset }} + row) / 4];
{% endif %}
{% if cap %}
    y = {{ cap }} * (2 * sigmoid(2 * y / {{ cap }}) - 1);
{% endif %}
    out[(token * {{ out.stride }} + row) / 4] = y;
}

{% if not is_tiled %}
// For few tokens: a workgroup takes four rows and one token, and its lanes share out the columns.
struct Sums { weighted: vec4f, gating: vec4f, squares: f32 }
var<workgroup> lanes: array<Sums, 64>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
{% if routed %}
    let expert = expert_of(group.y) - {{ routed.first }};
    if expert >= {{ routed.held }} { return; }  // It is in another piece of the stack.
    stack_row = expert * {{ routed.height }};
{% endif %}
    let row = FIRST_ROW + 4 * group.x;
    var sum = vec4f();
    var gating = vec4f();
    var squares = 0f;
    for (var quad = lane; quad < QUADS; quad += 64) {
        let x = x_quad(group.y, quad, &squares);
{% for i in range(4) %}
        sum[{{ i }}] += dot(x, weight_quad(row + {{ i }}, quad));
{% if gate %}
        gating[{{ i }}] += dot(x, gating_quad(row + {{ i }}, quad));
{% endif %}
{% endfor %}
    }
    lanes[lane] = Sums(sum, gating, squares);
    // A tree: at each level, a quarter of the lanes add up the sums of all.
    for (var width = 16u; width > 0; width /= 4) {
        workgroupBarrier();
        if lane < width {
            for (var i = lane + width; i < 4 * width; i += width) {
                sum += lanes[i].weighted;
                gating += lanes[i].gating;
                squares += lanes[i].squares;
            }
            lanes[lane] = Sums(sum, gating, squares);
        }
    }
    if lane == 0 { finish(group.y, row, sum, gating, squares); }
}

{% else %}
// For many: a workgroup takes 64 rows and 64 tokens, 16 columns at a time. Each lane brings one quad
// of each tile, and adds up four rows for four tokens.
alias Tile = array<vec4f, 256>;
var<workgroup> weight_tile: Tile;
var<workgroup> gating_tile: Tile;
var<workgroup> x_tile: Tile;

// Neighbouring lanes then read neighbouring places.
fn place(line: u32, quad: u32) -> u32 { return quad * 64 + line % 4 * 16 + line / 4; }
{% macro block(tile, at) %}
mat4x4f({{ tile }}[{{ at }}], {{ tile }}[{{ at }} + 16], {{ tile }}[{{ at }} + 32], {{ tile }}[{{ at }} + 48])
{%- endmacro %}

// With experts, the third dimension says whose queue the tokens come from.
{% if routed %}
fn queued(z: u32) -> u32 { return queues[queue_of({{ routed.first }} + z)]; }
fn token_at(z: u32, i: u32) -> u32 { return queues[queue_of({{ routed.first }} + z) + 1 + i]; }
{% else %}
fn queued(z: u32) -> u32 { return row_count({{ source.is_short }}); }
fn token_at(z: u32, i: u32) -> u32 { return i; }
{% endif %}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
{% if routed %}
    if queued(group.z) <= 64 * group.y { return; }
    stack_row = group.z * {{ routed.height }};
{% endif %}
    let tokens = queued(group.z) - 64 * group.y;
    let first = vec2u(FIRST_ROW, 0) + 64 * group.xy;
    let own = 4 * vec2u(lane % 16, lane / 16);  // its first row and token
    let line = lane / 4;  // the row and the token that it brings
    let brought = token_at(group.z, first.y + min(line, tokens - 1));
    var sums = mat4x4f();
    var gatings = mat4x4f();
    var squares = 0f;
    for (var start = 0u; start < QUADS; start += 4) {
        let quad = min(start + lane % 4, QUADS - 1);
        var x = vec4f();
        if start + lane % 4 < QUADS && line < tokens { x = x_quad(brought, quad, &squares); }
        x_tile[place(line, lane % 4)] = x;
        weight_tile[place(line, lane % 4)] = weight_quad(first.x + line, quad);
{% if gate %}
        gating_tile[place(line, lane % 4)] = gating_quad(first.x + line, quad);
{% endif %}
        workgroupBarrier();
        for (var i = 0u; i < select(0u, 4u, own.y < tokens); i++) {
            let at = vec2u(place(own.x, i), place(own.y, i));
            let xs = {{ block("x_tile", "at.y") }};
            sums += transpose({{ block("weight_tile", "at.x") }}) * xs;
{% if gate %}
            gatings += transpose({{ block("gating_tile", "at.x") }}) * xs;
{% endif %}
        }
        workgroupBarrier();
    }
    x_tile[lane].x = squares;
    workgroupBarrier();
{% for i in range(4) %}
    if own.y + {{ i }} < tokens {
        let at = 4 * (own.y + {{ i }});
        squares = x_tile[at].x + x_tile[at + 1].x + x_tile[at + 2].x + x_tile[at + 3].x;
        finish(token_at(group.z, first.y + own.y + {{ i }}), first.x + own.x, sums[{{ i }}], gatings[{{ i }}], squares);
    }
{% endfor %}
}
{% endif %}

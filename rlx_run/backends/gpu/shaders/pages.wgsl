// A page holds pairs of F16: the keys by pair and then position, and the values the other way about.
// Either way, neighbouring lanes of attention read neighbouring words.
{{ bind("pages") }} array<u32>;

const HEAD = {{ head_dim }}u;
const PAIRS = HEAD / 2;
const ALL_PAIRS = {{ kv_heads }} * PAIRS;

fn page_of(token: u32, position: u32) -> u32 {
    return step[span_of(token).{{ "window_pages" if slides else "pages" }} + position / PAGE_TOKENS];
}

// Of the head's first pair. The next lies PAGE_TOKENS on.
fn key_at(token: u32, position: u32, head: u32) -> u32 {
    return (page_of(token, position) * 2 * ALL_PAIRS + head * PAIRS) * PAGE_TOKENS + position % PAGE_TOKENS;
}

fn value_at(token: u32, position: u32, head: u32) -> u32 {
    return ((page_of(token, position) * 2 + 1) * PAGE_TOKENS + position % PAGE_TOKENS) * ALL_PAIRS + head * PAIRS;
}

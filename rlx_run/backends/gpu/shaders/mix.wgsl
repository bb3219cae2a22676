// One pair of values, mixed over some positions. Its weights are relative to the peak score.
struct Mix { sum: vec2f, weight: f32, peak: f32 }

{{ bind("parts") }} array<Mix>;
{{ bind("out") }} array<vec2f>;

fn no_mix() -> Mix { return Mix(vec2f(), 0, -1e37); }

fn with_peak(old: Mix, peak: f32) -> Mix {
    let shrink = exp(max(old.peak - peak, -100));
    return Mix(old.sum * shrink, old.weight * shrink, peak);
}

fn merged(one: Mix, other: Mix) -> Mix {
    let peak = max(one.peak, other.peak);
    let a = with_peak(one, peak);
    let b = with_peak(other, peak);
    return Mix(a.sum + b.sum, a.weight + b.weight, peak);
}

// Of a row's pair, counted across its heads.
fn part_at(row: u32, pair: u32, split: u32) -> u32 {
    return (row * {{ splits }} + split) * {{ out.stride // 2 }} + pair;
}

fn finish(row: u32, pair: u32, all: Mix) { out[row * {{ out.stride // 2 }} + pair] = all.sum / all.weight; }

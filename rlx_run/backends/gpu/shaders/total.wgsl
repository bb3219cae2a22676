// Adds up a value from every lane of the workgroup. `lanes` is a power of four.
const LANES = {{ lanes }}u;
var<workgroup> subtotals: array<f32, LANES>;

fn total(own: f32, lane: u32) -> f32 {
    workgroupBarrier();  // The last total may still be being read.
    subtotals[lane] = own;
    for (var width = LANES / 4; width > 0; width /= 4) {
        workgroupBarrier();
        if lane < width {
            subtotals[lane] += subtotals[lane + width] + subtotals[lane + 2 * width] + subtotals[lane + 3 * width];
        }
    }
    workgroupBarrier();
    return subtotals[0];
}

// The Walsh-Hadamard transform, without its scale.
#pragma once

namespace rlx {
namespace {

// Runs of HADAMARD_RUN are multiplied by their matrix, which needs no shuffle and so adds in one
// order at any vector width. Butterflies between whole vectors do the rest.
void hadamard(float* x, int size) {
    constexpr int RUN = HADAMARD_RUN, V = RUN / LANES;
    static constexpr auto MATRIX = [] {
        struct {
            float rows[RUN][RUN];
        } matrix{};
        for (int row = 0; row < RUN; ++row) {
            for (int column = 0; column < RUN; ++column)
                matrix.rows[row][column] = 0x6996 >> (row & column) & 1 ? -1 : 1;  // by parity
        }
        return matrix;
    }();
    for (float* run = x; run < x + size; run += RUN) {
        F32 sums[V];
        UNROLLED_FOR (int v = 0; v < V; ++v) sums[v] = splat(run[0]);
        UNROLLED_FOR (int row = 1; row < RUN; ++row) {
            UNROLLED_FOR (int v = 0; v < V; ++v)
                sums[v] = fma(splat(run[row]), load(MATRIX.rows[row] + v * LANES), sums[v]);
        }
        UNROLLED_FOR (int v = 0; v < V; ++v) store(run + v * LANES, sums[v]);
    }
    for (int distance = RUN; distance < size; distance *= 2) {
        for (float* half = x; half < x + size; half += 2 * distance) {
            for (int i = 0; i < distance; i += LANES) {
                const F32 a = load(half + i), b = load(half + distance + i);
                store(half + i, a + b), store(half + distance + i, a - b);
            }
        }
    }
}

}  // namespace
}  // namespace rlx

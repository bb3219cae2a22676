// Quantized weights times many tokens, with an instruction that multiplies small matrices.
//
// ARM's smmla takes 8 activations of two tokens and 8 codes of two rows, and adds four dot products
// to its lanes: token 0 with rows 0 and 1, and then token 1 with the same. Everything here is laid
// out so: a token's scale is [s0 s0 s1 s1], and a row's is [w0 w1 w0 w1]. Each lane still has the
// integer sums, and the float operations on them, that integer_matmul.h gives one output.
#pragma once

#include "integer_matmul.h"
#include "one_bit.h"

namespace rlx {
namespace {

// Added to these bits, a sum of under 2^22 makes the float that is this much larger. Subtracting
// that is exact, and takes half as long as a conversion.
constexpr float MAGIC = 0x1.8p23f;
// With so many tokens, pairing a tile's rows is repaid.
constexpr int PAIRED_TOKENS = 8;
// Sums for two pairs of rows and so many pairs of tokens fill half of the registers.
constexpr int TOKEN_PAIRS = 8;
// Of rows that are paired at a time. They stay in the L1 cache while all the tokens pass.
constexpr int PAIRED_WEIGHTS = 16384;

template <class F>
constexpr bool IS_ONE_BIT = requires { F::ROWS; };
template <class F>
constexpr int PAIRED_ROWS = IS_ONE_BIT<F> ? WIDE_TILE_ROWS : TILE_ROWS;

// One group of two tokens.
template <class F>
struct TokenPair {
    I32 octets[F::GROUP / 8], start;
    F32 scale, negated_sum;
};

// One group of LANES rows, as two pairs. Where a block has one scale, each group repeats it.
template <class F>
struct RowPairs {
    I32 octets[F::GROUP / 8][2];
    F32 scale[2], offset[2];

    INLINE void put(int octet, I32 quad, I32 next) {
        octets[octet][0] = zip_low(quad, next), octets[octet][1] = zip_high(quad, next);
    }
};

template <class F>
constexpr int TOKEN_PAIR_BYTES = F::WEIGHTS / F::GROUP * sizeof(TokenPair<F>);  // for a block

// An odd token is paired with itself.
template <class F>
void pair_tokens(const Product& job, size_t groups, TokenPair<F>* to) {
    for (int t = 0; t < job.tokens; t += 2) {
        const auto* one = (const Activations<F>*)(job.x.data + t * job.x.stride);
        const auto* two =
            t + 1 < job.tokens ? (const Activations<F>*)((const uint8_t*)one + job.x.stride) : one;
        for (size_t group = 0; group < groups; ++group, ++one, ++two, ++to) {
            UNROLLED_FOR (int at = 0; at < F::GROUP; at += 16) {
                const F32 a = as_float(load_words(one->codes + at));
                const F32 b = as_float(load_words(two->codes + at));
                to->octets[at / 8] = as_int(low_halves(a, b));
                to->octets[at / 8 + 1] = as_int(high_halves(a, b));
            }
            const F32 starts = low_halves(as_float(splat(one->start)), as_float(splat(two->start)));
            to->start = as_int(starts) + as_int(splat(MAGIC));
            to->scale = low_halves(splat(one->scale), splat(two->scale));
            to->negated_sum = low_halves(splat(one->negated_sum), splat(two->negated_sum));
        }
    }
}

// Decodes one block of LANES rows.
template <class F>
INLINE void pair_rows(const uint8_t* tile, int row, RowPairs<F>* to) {
    constexpr int GROUPS = F::WEIGHTS / F::GROUP, OCTETS = F::GROUP / 8;
    const Block block = Block::at(tile, row);
    if constexpr (IS_ONE_BIT<F>) {
        UNROLLED_FOR (int octet = 0; octet < F::WEIGHTS / 8; ++octet) {
            const I32 bytes = load_words(tile + F::bits_at(octet, row % F::QUARTER));
            UNROLLED_FOR (int pair = 0; pair < 2; ++pair)
                to[octet / OCTETS].octets[octet % OCTETS][pair] =
                    signs_of(bytes, 8 * pair + row / F::QUARTER);
        }
    } else if constexpr (DECODES_WHOLE<F>) {
        I32 quads[F::WEIGHTS / 4];
        F::for_each_quad(block, [&](int quad, I32 codes) { quads[quad] = codes; });
        UNROLLED_FOR (int octet = 0; octet < F::WEIGHTS / 8; ++octet)
            to[octet / OCTETS].put(octet % OCTETS, quads[2 * octet], quads[2 * octet + 1]);
    } else {
        I32 run{};
        UNROLLED_FOR (int octet = 0; octet < F::WEIGHTS / 8; ++octet) {
            const I32 quad = next_codes<F>(block, 2 * octet, run);
            to[octet / OCTETS].put(octet % OCTETS, quad, next_codes<F>(block, 2 * octet + 1, run));
        }
    }
    UNROLLED_FOR (int group = 0; group < GROUPS; ++group) {
        const F32 scale = F::scale(block, F::K_QUANT ? group : 0);
        to[group].scale[0] = low_halves(scale, scale),
        to[group].scale[1] = high_halves(scale, scale);
        if constexpr (F::HAS_OFFSET) {
            const F32 offset = F::offset(block, group);
            to[group].offset[0] = low_halves(offset, offset);
            to[group].offset[1] = high_halves(offset, offset);
        }
    }
}

// Adds some blocks of LANES rows, times P pairs of tokens, to `totals`.
template <class F, int P>
void multiply_row_pairs(const RowPairs<F>* rows, size_t blocks, const TokenPair<F>* tokens,
                        size_t stride, F32 (*totals)[2]) {
    constexpr int GROUPS = F::WEIGHTS / F::GROUP, OCTETS = F::GROUP / 8;
    F32 sums[P][2];
    for_each<P, 2>([&](int p, int r) { sums[p][r] = GROUPS == 1 ? totals[p][r] : splat(0.0f); });
    for (; blocks > 0; --blocks) {
        ROLLED_FOR (int group = 0; group < GROUPS; ++group, ++rows, ++tokens) {
            const RowPairs<F> weights = *rows;
            const TokenPair<F>* pair = tokens;
            UNROLLED_FOR (int p = 0; p < P; ++p, pair += stride) {
                forget(pair);
                I32 dots[2] = {pair->start, load_again(pair->start)};
                for_each<OCTETS, 2>([&](int octet, int r) {
                    dots[r] =
                        add_pair_products(dots[r], pair->octets[octet], weights.octets[octet][r]);
                });
                UNROLLED_FOR (int r = 0; r < 2; ++r) {
                    F32 scale = F::K_QUANT ? weights.scale[r] : pair->scale;
                    if constexpr (GROUPS == 1) scale = scale * weights.scale[r];
                    sums[p][r] = fma(as_float(dots[r]) - splat(MAGIC), scale, sums[p][r]);
                    if constexpr (F::HAS_OFFSET)
                        sums[p][r] = fma(weights.offset[r], pair->negated_sum, sums[p][r]);
                }
            }
        }
        if constexpr (GROUPS > 1) {
            for_each<P, 2>([&](int p, int r) {
                const F32 scale = F::K_QUANT ? (tokens + p * stride - 1)->scale : rows[-1].scale[r];
                totals[p][r] = fma(sums[p][r], scale, totals[p][r]);
                sums[p][r] = splat(0.0f);
            });
        }
    }
    if constexpr (GROUPS == 1) for_each<P, 2>([&](int p, int r) { totals[p][r] = sums[p][r]; });
}

// The scratch holds the pairs of tokens, and then the totals of each vector of rows for each pair.
template <class F>
void multiply_in_pairs(const Product& job) {
    constexpr int GROUPS = F::WEIGHTS / F::GROUP, ROWS = PAIRED_ROWS<F>, VECTORS = ROWS / LANES;
    constexpr size_t BLOCKS = PAIRED_WEIGHTS / ROWS / F::WEIGHTS;
    const int pairs = (job.tokens + 1) / 2;
    const size_t groups = job.blocks * GROUPS;
    auto* const tokens = (TokenPair<F>*)job.scratch;
    auto* const totals = (F32(*)[2])(tokens + pairs * groups);
    if (job.new_tokens) pair_tokens(job, groups, tokens);
    memset((void*)totals, 0, VECTORS * pairs * sizeof *totals);

    RowPairs<F> panel[VECTORS][BLOCKS * GROUPS];
    for (size_t done = 0; done < job.blocks; done += BLOCKS) {
        const size_t blocks = job.blocks - done < BLOCKS ? job.blocks - done : BLOCKS;
        const uint8_t* tile = job.tile + done * F::BYTES * ROWS;
        for (size_t block = 0; block < blocks; ++block, tile += F::BYTES * ROWS) {
            prefetch_range(tile + BLOCKS * F::BYTES * ROWS, F::BYTES * ROWS);
            ROLLED_FOR (int v = 0; v < VECTORS; ++v)
                pair_rows(tile, v * LANES, panel[v] + block * GROUPS);
        }
        for_token_runs<TOKEN_PAIRS>(0, pairs, [&](auto count, int first) {
            ROLLED_FOR (int v = 0; v < VECTORS; ++v) {
                multiply_row_pairs<F, decltype(count)::value>(
                    panel[v], blocks, tokens + first * groups + done * GROUPS, groups,
                    totals + v * pairs + first);
            }
        });
    }
    for (int t = 0; t < job.tokens; ++t) {
        UNROLLED_FOR (int v = 0; v < VECTORS; ++v) {
            const auto& [one, two] = totals[v * pairs + t / 2];
            store(floats_of(job.out)[t] + v * LANES,
                  t % 2 ? high_halves(one, two) : low_halves(one, two));
        }
    }
}

}  // namespace
}  // namespace rlx

// Quantized weights times int8 activations: one kernel for every format and number of tokens.
#pragma once

#include "block.h"
#include "blocking.h"
#include "quantize.h"

namespace rlx {
namespace {

// Whether the groups of a block share so much of their decoding that it is done for all at once.
template <class F>
constexpr bool DECODES_WHOLE = requires(Block block) { F::for_each_quad(block, [](int, I32) {}); };

// A tile of format F decoded into bytes and floats, for when many tokens will use it.
template <class F>
struct Panel : F {
    static constexpr int SCALES = F::K_QUANT ? F::WEIGHTS / F::GROUP : 1;
    static constexpr int SCALES_AT = F::WEIGHTS, OFFSETS_AT = SCALES_AT + 4 * SCALES;
    static constexpr int BYTES = OFFSETS_AT + (F::HAS_OFFSET ? 4 * SCALES : 0);

    static INLINE I32 codes(Block block, int quad) { return block.word(4 * quad); }
    static INLINE F32 scale(Block block, int group) {
        return as_float(block.word(SCALES_AT + 4 * group));
    }
    static INLINE F32 offset(Block block, int group) {
        return as_float(block.word(OFFSETS_AT + 4 * group));
    }

    static void decode(const uint8_t* tile, size_t blocks, uint8_t* panel) {
        for (; blocks > 0; --blocks, tile += F::BYTES * TILE_ROWS, panel += BYTES * TILE_ROWS) {
            ROLLED_FOR (size_t row = 0; row < TILE_ROWS; row += LANES) {
                Block block = Block::at(tile, row);
                uint8_t* to = panel + 4 * row;
                forget(block.words), forget(to);
                const auto put = [&](int at, I32 x) { store_words(to + at * TILE_ROWS, x); };
                if constexpr (DECODES_WHOLE<F>) {
                    F::for_each_quad(block, [&](int quad, I32 codes) { put(4 * quad, codes); });
                } else {
                    I32 run{};
                    UNROLLED_FOR (int quad = 0; quad < F::WEIGHTS / 4; quad += 2) {
                        put(4 * quad, next_codes<F>(block, quad, run));
                        put(4 * quad + 4, next_codes<F>(block, quad + 1, run));
                    }
                }
                UNROLLED_FOR (int group = 0; group < SCALES; ++group) {
                    put(SCALES_AT + 4 * group, as_int(F::scale(block, group)));
                    if (F::HAS_OFFSET) put(OFFSETS_AT + 4 * group, as_int(F::offset(block, group)));
                }
            }
        }
    }
};

// A pass over all the rows of an undecoded tile reads memory at an even pace, and prefetches so.
template <class F, class Source, int R>
constexpr bool STREAMS = F::IS_STREAMED && Source::BYTES == F::BYTES && R * LANES == TILE_ROWS;

// A tier may have a better way to share a quad of activations than to broadcast it.
template <class D>
INLINE void add_quad(D& dots, const I32* codes, const int8_t* group, int quad) {
    if constexpr (requires { dots.add(codes, group, quad); }) {
        dots.add(codes, group, quad);
    } else {
        dots.add(codes, splat(read<int32_t>(group + 4 * quad)));
    }
}

// Adds one group of weights, times T tokens, to the sums of R vectors of rows. The order of the
// float operations here and in `multiply_rows` is part of the arithmetic contract.
template <class F, class Source, int R, int T>
INLINE void add_group(Block first, int group, const uint8_t* x, size_t stride, F32 (&sums)[R][T],
                      const uint8_t* ahead = nullptr) {
    constexpr int QUADS = F::GROUP / 4,
                  FARTHEST = F::BIAS > F::MAX_CODE - F::BIAS ? F::BIAS : F::MAX_CODE - F::BIAS;
    static_assert(F::MAX_CODE > SMALL_CODE || FARTHEST * 127 * F::GROUP / 2 <= INT16_MAX,
                  "AVX2 adds up half a group in 16 bits");
    const auto token = [&](int t) { return (const Activations<F>*)(x + t * stride) + group; };
    const auto block = [&](int r) { return first.moved(0, r); };

    Dots<F::MAX_CODE, R> dots[T];
    I32 runs[R]{};
    UNROLLED_FOR (int t = 0; t < T; ++t) dots[t].start(F::BIAS ? token(t)->start : 0);
    UNROLLED_FOR (int quad = 0; quad < QUADS; ++quad) {
        if constexpr (STREAMS<F, Source, R>) {
            // A few lines with each quad: a burst would stall until memory had answered.
            constexpr int LINES = F::BYTES * TILE_ROWS / CACHE_LINE, STEPS = F::WEIGHTS / 4;
            const int step = group * QUADS + quad;
            UNROLLED_FOR (int line = step * LINES / STEPS; line < (step + 1) * LINES / STEPS;
                          ++line)
                prefetch(ahead + line * CACHE_LINE);
        }
        I32 codes[R];
        UNROLLED_FOR (int r = 0; r < R; ++r)
            codes[r] = next_codes<Source>(block(r), group * QUADS + quad, runs[r]);
        UNROLLED_FOR (int t = 0; t < T; ++t) add_quad(dots[t], codes, token(t)->codes, quad);
    }
    UNROLLED_FOR (int r = 0; r < R; ++r) {
        UNROLLED_FOR (int t = 0; t < T; ++t) {
            F32 scale = F::K_QUANT ? Source::scale(block(r), group) : splat(token(t)->scale);
            if constexpr (F::WEIGHTS == F::GROUP) scale = scale * Source::scale(block(r), 0);
            sums[r][t] = fma(to_float(dots[t].total(r)), scale, sums[r][t]);
            if constexpr (F::HAS_OFFSET) {
                const F32 offset = Source::offset(block(r), group);
                sums[r][t] = fma(offset, splat(token(t)->negated_sum), sums[r][t]);
            }
        }
    }
}

// As `add_group` for each group in turn, with the same result, but a vector of rows at a time.
template <class F, int R, int T>
INLINE void add_whole_block(Block first, const uint8_t* x, size_t stride, F32 (&sums)[R][T],
                            const uint8_t* ahead) {
    constexpr int GROUPS = F::WEIGHTS / F::GROUP, QUADS = F::GROUP / 4;
    UNROLLED_FOR (int r = 0; r < R; ++r) {
        forget(x);
        const auto token = [&](int t, int group) {
            return (const Activations<F>*)(x + t * stride) + group;
        };
        if constexpr (STREAMS<F, F, R>) {
            constexpr int SHARE = F::BYTES * TILE_ROWS / R;
            prefetch_range(ahead + r * SHARE, SHARE);
        }
        Dots<F::MAX_CODE, 1> dots[GROUPS][T];
        for_each<GROUPS, T>(
            [&](int group, int t) { dots[group][t].start(token(t, group)->start); });
        F::for_each_quad(first.moved(0, r), [&](int quad, I32 codes) {
            UNROLLED_FOR (int t = 0; t < T; ++t)
                add_quad(dots[quad / QUADS][t], &codes, token(t, quad / QUADS)->codes,
                         quad % QUADS);
        });
        for_each<GROUPS, T>([&](int group, int t) {
            const F32 scale = splat(token(t, group)->scale);
            sums[r][t] = fma(to_float(dots[group][t].total(0)), scale, sums[r][t]);
        });
    }
}

// A stretch of the next tile. Unless one pass streams it all, passes each ask for their own, a
// little with each group and in order, so that memory is busy while they compute.
struct Upcoming {
    const uint8_t *asked, *due;
    size_t bytes_per_group;

    INLINE void advance(int groups) {
        due += groups * bytes_per_group;
        ROLLED_FOR (; asked < due; asked += CACHE_LINE) prefetch(asked);
    }
};

// R vectors of rows times T tokens. `Source` reads the weights: F itself, or its Panel. If a block
// has several groups, it may continue from the results that earlier blocks have left in `out`.
template <class F, class Source, int R, int T>
void multiply_rows(Block weights, size_t blocks, const uint8_t* x, size_t stride, FloatRows out,
                   Upcoming next, bool continues) {
    constexpr int GROUPS = F::WEIGHTS / F::GROUP;
    const auto result = [&](int r, int t) { return out[t] + r * LANES; };

    F32 sums[R][T];
    for_each<T, R>([&](int t, int r) { sums[r][t] = splat(0.0f); });
    if (!continues) for_each<T, R>([&](int t, int r) { store(result(r, t), splat(0.0f)); });
    for (; blocks > 0;
         --blocks, weights = weights.moved(Source::BYTES), x += GROUPS * sizeof(Activations<F>)) {
        const auto fetch = [&](int groups) {
            if constexpr (T > 1 || !STREAMS<F, Source, R>) next.advance(groups);
        };
        // One pass of several must not stream as well, and so asks for what is in cache already.
        const uint8_t* ahead =
            T > 1 && next.bytes_per_group ? x : weights.words + prefetch_distance(F::BYTES);
        if constexpr (Source::BYTES == F::BYTES && DECODES_WHOLE<F>) {
            fetch(GROUPS);
            add_whole_block<F>(weights, x, stride, sums, ahead);
        } else if constexpr (Source::BYTES == F::BYTES) {
            // Unrolled, so that the format's shifts and offsets are constants.
            UNROLLED_FOR (int group = 0; group < GROUPS; ++group) {
                if (F::K_QUANT) forget(weights.words), forget(weights.shorts);
                fetch(1);
                add_group<F, Source>(weights, group, x, stride, sums, ahead);
            }
        } else {
            ROLLED_FOR (int group = 0; group < GROUPS; ++group) {
                fetch(1);
                add_group<F, Source>(weights, group, x, stride, sums);
            }
        }
        if constexpr (GROUPS > 1) {  // the scale that the block's groups share is applied once
            for_each<T, R>([&](int t, int r) {
                const F32 scale = F::K_QUANT
                                      ? splat(((const Activations<F>*)(x + t * stride))->scale)
                                      : Source::scale(weights.moved(0, r), 0);
                store(result(r, t), fma(sums[r][t], scale, load(result(r, t))));
                sums[r][t] = splat(0.0f);
            });
        }
    }
    if constexpr (GROUPS == 1)
        for_each<T, R>([&](int t, int r) { store(result(r, t), sums[r][t]); });
}

template <class F, class Source, int T>
INLINE void multiply_run(const uint8_t* weights, const Product& job, int first,
                         bool continues = false) {
    constexpr int R = T == 1 ? vectors_for(INTEGER_BLOCKING, 2) : INTEGER_BLOCKING.vectors;
    constexpr int PASSES = TILE_ROWS / (R * LANES), GROUPS = F::WEIGHTS / F::GROUP;
    const uint8_t* next_tile = job.tile + job.blocks * F::BYTES * TILE_ROWS;
    const auto before = [&](int pass) {  // bytes for each group, which earlier passes ask for
        return (size_t(first) * PASSES + pass * T) * (F::BYTES * TILE_ROWS / GROUPS) /
               (size_t(job.tokens) * PASSES);
    };
    for (int pass = 0; pass < PASSES; ++pass) {
        const int row = pass * R * LANES;
        const uint8_t* from = next_tile + before(pass) * GROUPS * job.blocks;
        const bool is_streaming = STREAMS<F, Source, R> && job.tokens == T;
        const Upcoming next{from, from, is_streaming ? 0 : before(pass + 1) - before(pass)};
        multiply_rows<F, Source, R, T>(Block::at(weights, row), job.blocks,
                                       job.x.data + first * job.x.stride, job.x.stride,
                                       floats_of(job.out).from(first, row), next, continues);
    }
}

// `add_whole_block` needs a register for each token and group, and some more to decode with.
constexpr int WHOLE_BLOCK_TOKENS = INTEGER_BLOCKING.vectors * INTEGER_BLOCKING.tokens / 3;
constexpr int SHORT_PANEL_TOKENS = 32;
// Two-bit codes take so few registers to decode that twelve are left for sums on any processor.
constexpr int TWO_BIT_TOKENS =
    DIRECT_TOKENS * INTEGER_BLOCKING.vectors < 12 ? 12 / INTEGER_BLOCKING.vectors : DIRECT_TOKENS;

// Decodes what fits half of an L1 cache, and uses that for all the tokens. With few tokens, a whole
// panel would cost more to write and to read back than the products do.
template <class F>
void multiply_by_short_panels(const Product& job) {
    static_assert(F::WEIGHTS > F::GROUP, "only then can `multiply_rows` continue");
    constexpr size_t BLOCKS = (17 << 10) / (Panel<F>::BYTES * TILE_ROWS),
                     GROUPS = F::WEIGHTS / F::GROUP;
    for (size_t done = 0; done < job.blocks; done += BLOCKS) {
        Product part = job;
        part.tile += done * F::BYTES * TILE_ROWS;
        part.x.data += done * GROUPS * sizeof(Activations<F>);
        part.blocks = job.blocks - done < BLOCKS ? job.blocks - done : BLOCKS;
        Panel<F>::decode(part.tile, part.blocks, job.scratch);
        for_even_runs<INTEGER_BLOCKING.tokens>(0, job.tokens, [&](auto count, int at) {
            multiply_run<F, Panel<F>, decltype(count)::value>(job.scratch, part, at, done > 0);
        });
    }
}

// Looking codes up in a grid is so slow that a second token repays a panel.
template <class F>
void multiply_gridded(const Product& job) {
    if (job.tokens == 1) return multiply_run<F, F, 1>(job.tile, job, 0);
    if (job.tokens <= SHORT_PANEL_TOKENS) return multiply_by_short_panels<F>(job);
    Panel<F>::decode(job.tile, job.blocks, job.scratch);
    for_even_runs<INTEGER_BLOCKING.tokens>(0, job.tokens, [&](auto count, int at) {
        multiply_run<F, Panel<F>, decltype(count)::value>(job.scratch, job, at);
    });
}

template <class F>
void multiply_integers(const Product& job) {
    if constexpr (DECODES_WHOLE<F>) {
        if (job.tokens > WHOLE_BLOCK_TOKENS && job.tokens <= SHORT_PANEL_TOKENS)
            return multiply_by_short_panels<F>(job);
    }
    constexpr int T = INTEGER_BLOCKING.tokens;
    int first = 0;
    constexpr int PANEL_RUNS = DECODES_WHOLE<F> ? 1 : F::K_QUANT ? K_QUANT_PANEL_RUNS : 3;
    if (job.tokens >= PANEL_RUNS * T) {  // enough to repay decoding
        Panel<F>::decode(job.tile, job.blocks, job.scratch);
        for (; first + T <= job.tokens; first += T)
            multiply_run<F, Panel<F>, T>(job.scratch, job, first);
    }
    const auto direct = [&](auto count, int at) {
        multiply_run<F, F, decltype(count)::value>(job.tile, job, at);
    };
    if constexpr (DECODES_WHOLE<F>) {
        for_token_runs<WHOLE_BLOCK_TOKENS>(first, job.tokens, direct);
    } else if constexpr (F::MAX_CODE <= 3 && !F::K_QUANT) {
        for_even_runs<TWO_BIT_TOKENS>(first, job.tokens, direct);
    } else {
        for_token_runs<DIRECT_TOKENS>(first, job.tokens, direct);
    }
}

}  // namespace
}  // namespace rlx

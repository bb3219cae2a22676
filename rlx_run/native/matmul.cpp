// The matrix operation: shares tiles among threads, and finishes each while it is still in cache.
#include <algorithm>
#include <utility>

#include "program.h"

namespace rlx {
namespace {

// Fewer weights than this cost less than claiming them.
constexpr size_t WEIGHT_BYTES_PER_SHARE = 32768;
// Enough rows to repay the tables that `multiply_batch` builds, and few enough to stay in cache.
constexpr int MOST_BATCH_ROWS = 1024;

// Whether so many tokens fill enough lanes for `multiply_batch` to be the faster kernel.
bool batches(const Tier& tier, const Matrix& weight, int tokens) {
    return weight.format->multiply_batch && 4 * tokens >= 3 * tier.batch_tokens;
}

// How a product is cut into tasks, each some rows for one batch of tokens.
struct Cut {
    int tokens, rows;
};

Cut cut(const Tier& tier, const Matrix& one, const Matrix& other, int tokens, int threads) {
    const int tile = std::max(one.format->tile_rows, other.format->tile_rows);
    if (!batches(tier, one, tokens) && !batches(tier, other, tokens)) return {tokens, tile};
    const int whole_batches = std::max(1, tokens / tier.batch_tokens);
    const int for_each_thread = (one.rows + threads - 1) / threads;
    const size_t rows = std::min<size_t>(size_t(for_each_thread) * whole_batches, MOST_BATCH_ROWS);
    return {tier.batch_tokens, int(round_up(rows, tile))};
}

size_t scratch_bytes(const Matrix& weight, Cut task) {
    const FormatKernels& format = *weight.format;
    const size_t for_tables = weight.blocks() * format.table_bytes;
    const size_t for_batches =
        weight.blocks() * format.activation_bytes + 2 * sizeof(float) * task.rows;
    return round_up(weight.blocks() * format.panel_bytes +
                        task.tokens * std::max(for_tables, format.multiply_batch ? for_batches : 0),
                    64);
}

void add(const float* from, const float* more, int size, float* to) {
    for (int i = 0; i < size; ++i) to[i] = from[i] + more[i];
}

}  // namespace

Value Program::quantize(int slot, Value x, Matrix weight) {
    require(!x.quantized_for && x.width == weight.columns && weight.format->quantize,
            "these activations cannot be quantized for this matrix");
    const Value out{slot, x.width, x.wanted_only, weight.format};
    return append(out, [=, this] {
        for_each_token(out, [&](int token) {
            uint8_t* codes = reinterpret_cast<uint8_t*>(row(out, token));
            check(weight.format->quantize(row(x, token), weight.blocks(), codes));
        });
    });
}

Value Program::matmul(int slot, Projection product, std::optional<Projection> gate,
                      std::vector<float> bias, std::optional<Value> residual) {
    const Value out{slot, product.weight.rows, product.x.wanted_only};
    const Projection other = gate.value_or(product);
    for (const auto& [x, weight] : {product, other}) {
        require(x.width == weight.columns && weight.rows == out.width &&
                    x.wanted_only == out.wanted_only &&
                    x.quantized_for == (weight.format->quantize ? weight.format : nullptr),
                "activations do not fit the matrix");
    }
    require(bias.empty() || bias.size() == size_t(out.width), "bias of the wrong size");
    require(!residual || (residual->width == out.width && !residual->quantized_for &&
                          residual->wanted_only == out.wanted_only),
            "residual of the wrong shape");
    if (!bias.empty()) bias.resize(round_up(out.width, WIDE_TILE_ROWS));
    const bool alike =
        other.x.slot == product.x.slot && other.weight.format == product.weight.format;

    return append(out, [=, this] {
        const int all = int(tokens(out).size());
        if (all == 0) return;
        const Cut task = cut(tier_, product.weight, other.weight, all, pool_->threads());
        const int across = (all + task.tokens - 1) / task.tokens;
        const int down = (out.width + task.rows - 1) / task.rows;
        const int grain =
            int(1 + WEIGHT_BYTES_PER_SHARE / (product.weight.row_bytes() * task.rows));
        const size_t sums_bytes = sizeof(float) * task.tokens * task.rows;
        const size_t gate_scratch = alike ? 0 : scratch_bytes(product.weight, task);
        const size_t staging_at = 2 * sums_bytes + gate_scratch + scratch_bytes(other.weight, task);
        reserve_scratch(staging_at + std::max(product.weight.staging_bytes(task.rows),
                                              other.weight.staging_bytes(task.rows)));
        const uint64_t first_batch = std::exchange(next_batch_, next_batch_ + across);

        pool_->run(across * down, all > 1 ? 1 : grain, [&](int number, int index) {
            const int first = number / down * task.tokens, top = number % down * task.rows;
            const int count = std::min(task.tokens, all - first);
            const int height = std::min(task.rows, int(round_up(out.width, WIDE_TILE_ROWS)) - top);
            const uint64_t batch = first_batch + number / down;
            const bool new_tokens = std::exchange(workers_[index].batch, batch) != batch;
            uint8_t* const memory = workers_[index].scratch.data();

            const auto multiply = [&](const Projection& p, size_t sums_at, size_t scratch_at,
                                      bool fresh) {
                const FormatKernels& format = *p.weight.format;
                const bool at_once = batches(tier_, p.weight, count);
                const int step = at_once ? height : format.tile_rows;
                const Rows x{reinterpret_cast<uint8_t*>(row(p.x, first)), rows(p.x).stride};
                const uint8_t* tiles = p.weight.tiles(top, height, memory + staging_at);
                check(tiles);
                for (int at = 0; at < height && tiles; at += step) {
                    const Rows sums{memory + sums_at + at * sizeof(float), height * sizeof(float)};
                    (at_once ? format.multiply_batch : format.multiply)(
                        {tiles + at * p.weight.row_bytes(), p.weight.blocks(), x, count,
                         memory + 2 * sums_bytes + scratch_at, fresh && at == 0, sums, step});
                }
                return reinterpret_cast<float*>(memory + sums_at);
            };
            float* sums = multiply(product, 0, 0, new_tokens);
            for (int t = 0; t < count && !bias.empty(); ++t)
                add(sums + t * height, &bias[top], height, sums + t * height);
            if (gate) {
                const float* gates =
                    multiply(*gate, sums_bytes, gate_scratch, new_tokens && !alike);
                tier_.apply_gate(gates, size_t(count) * height, true, sums);
            }
            for (int t = first; t < first + count; ++t, sums += height) {
                if (residual) {
                    add(sums, row(*residual, t) + top, height, row(out, t) + top);
                } else {
                    std::copy_n(sums, height, row(out, t) + top);
                }
            }
        });
    });
}

}  // namespace rlx

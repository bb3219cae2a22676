// The matrix operation: shares tiles among threads, and finishes each while it is still in cache.
#include <algorithm>
#include <utility>

#include "program.h"

namespace rlx {
namespace {

// Fewer weights than this cost less than claiming them.
constexpr size_t WEIGHT_BYTES_PER_SHARE = 32768;
// A thread's tables of activations stay within this, and so in its L2 cache.
constexpr size_t TABLE_BYTES_PER_THREAD = 400 << 10;

int tokens_at_once(const Matrix& weight, int tokens) {
    const size_t table_bytes = weight.blocks() * weight.format->table_bytes;
    if (table_bytes == 0) return tokens;
    const int runs = std::max(1, int(TABLE_BYTES_PER_THREAD / table_bytes / TABLE_TOKENS));
    return std::min(tokens, runs * TABLE_TOKENS);
}

size_t scratch_bytes(const Matrix& weight, size_t tokens) {
    return weight.blocks() * (weight.format->panel_bytes + tokens * weight.format->table_bytes);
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
    const int height = std::max(product.weight.format->tile_rows, other.weight.format->tile_rows);
    const int tiles = (out.width + height - 1) / height;
    const int grain = int(1 + WEIGHT_BYTES_PER_SHARE / (product.weight.row_bytes() * height));
    const bool alike =
        other.x.slot == product.x.slot && other.weight.format == product.weight.format;

    // A task is one tile of rows for one batch of tokens.
    return append(out, [=, this] {
        const int all = int(tokens(out).size());
        if (all == 0) return;
        const int most = tokens_at_once(other.weight, tokens_at_once(product.weight, all));
        const int batches = (all + most - 1) / most;
        const size_t sums_bytes = sizeof(float) * most * height;
        const size_t gate_scratch = alike ? 0 : scratch_bytes(product.weight, most);
        reserve_scratch(2 * sums_bytes + gate_scratch + scratch_bytes(other.weight, most));
        const uint64_t first_batch = std::exchange(next_batch_, next_batch_ + batches);

        pool_->run(batches * tiles, all > 1 ? 1 : grain, [&](int task, int index) {
            const int first = task / tiles * most, count = std::min(most, all - first);
            const int top = task % tiles * height;
            const uint64_t batch = first_batch + task / tiles;
            const bool new_tokens = std::exchange(workers_[index].batch, batch) != batch;
            uint8_t* const memory = workers_[index].scratch.data();

            const auto multiply = [&](const Projection& p, size_t sums_at, size_t scratch_at,
                                      bool fresh) {
                const Rows x{reinterpret_cast<uint8_t*>(row(p.x, first)), rows(p.x).stride};
                uint8_t* const scratch = memory + 2 * sums_bytes + scratch_at;
                for (int at = 0; at < height; at += p.weight.format->tile_rows) {
                    const Rows sums{memory + sums_at + at * sizeof(float), height * sizeof(float)};
                    p.weight.format->multiply({p.weight.tile(top + at), p.weight.blocks(), x, count,
                                               scratch, fresh, sums});
                }
                return reinterpret_cast<float*>(memory + sums_at);
            };
            float* sums = multiply(product, 0, 0, new_tokens);
            for (int t = 0; t < count && !bias.empty(); ++t)
                add(sums + t * height, &bias[top], height, sums + t * height);
            if (gate) {
                const float* gates =
                    multiply(*gate, sums_bytes, gate_scratch, new_tokens && !alike);
                tier_.apply_gate(gates, size_t(count) * height, sums);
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

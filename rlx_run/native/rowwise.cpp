// The operations that treat each token alone.
#include <algorithm>

#include "portable_math.h"
#include "program.h"

namespace rlx {

Value Program::embed(int slot, Matrix table, float scale, Lookup by) {
    if (by == Lookup::TOKEN) vocabulary_ = std::min(vocabulary_, table.rows);
    if (by == Lookup::POSITION) positions_ = std::min(positions_, table.rows);
    const Value out{slot, table.columns, false};
    return append(out, [=, this] {
        reserve_scratch(table.staging_bytes(table.format->tile_rows));
        pool_->run(int(tokens(out).size()), 1, [&](int index, int worker) {
            const auto& [span, position, _] = tokens(out)[index];
            const int segment = span->second && position >= span->second && table.rows > 1;
            const int ids[] = {span->tokens[position - span->start], position, segment};
            float* values = row(out, index);
            check(table.read_row(ids[int(by)], workers_[worker].scratch.data(), values));
            for (int i = 0; i < table.columns && scale != 1; ++i) values[i] *= scale;
        });
    });
}

Value Program::given(int slot, int width) {
    require(width > 0, "bad width");
    const Value out{slot, width, false};
    return append(out, [=, this] {
        require(exchange_.given.size() == row_count(out) * width, "given rows of the wrong size");
        for_each_row(out, [&](size_t token) {
            std::copy_n(&exchange_.given[token * width], width, row(out, token));
        });
    });
}

Value Program::emit(Value x) {
    require(!x.quantized_for, "only floats are emitted");
    return append(x, [=, this] {
        require(exchange_.emitted.size() == row_count(x) * x.width, "no room for emitted rows");
        for_each_row(x, [&](size_t token) {
            std::copy_n(row(x, token), x.width, &exchange_.emitted[token * x.width]);
        });
    });
}

Value Program::splice(Value x) {
    require(!x.wanted_only && !x.quantized_for, "splice takes all rows, as floats");
    const Value out{x.slot, x.width, false};
    return append(out, [=, this] {
        for (const auto& [span, position, index] : tokens(out)) {
            const Insert* insert = span->layout.insert_at(position);
            if (!insert) continue;
            require(insert->width == x.width, "inserted rows of the wrong size");
            const float* from = insert->rows + size_t(position - insert->start) * x.width;
            std::copy_n(from, x.width, row(out, index));
        }
    });
}

Value Program::clamp(int slot, Value x, float low, float high) {
    require(!x.quantized_for && low <= high, "bad limits");
    const Value out{slot, x.width, x.wanted_only};
    return append_columns(out, x, TILE_ROWS, [=, this](int token, int first, int count) {
        const float* from = row(x, token) + first;
        std::transform(from, from + count, row(out, token) + first,
                       [=](float value) { return std::clamp(value, low, high); });
    });
}

Value Program::concat(int slot, Value x, Value y) {
    require(!x.quantized_for && !y.quantized_for && x.wanted_only == y.wanted_only,
            "parts of different shapes");
    const Value out{slot, x.width + y.width, x.wanted_only};
    return append(out, [=, this] {
        for_each_row(out, [&](int token) {
            float* rest = std::copy_n(row(x, token), x.width, row(out, token));
            std::copy_n(row(y, token), y.width, rest);
        });
    });
}

Value Program::pool(int slot, Value x, bool is_mean) {
    require(!x.wanted_only && !x.quantized_for, "pooling takes all rows, as floats");
    const Value out{slot, x.width, true};
    return append(out, [=, this] {
        for_each_row(out, [&](int index) {
            const auto& [span, position, last] = tokens(out)[index];
            const int first = last - (position - span->start),
                      count = is_mean ? last + 1 - first : 1;
            float* sums = row(out, index);
            std::copy_n(row(x, first), x.width, sums);
            for (int token = first + 1; token < first + count; ++token)
                std::transform(sums, sums + x.width, row(x, token), sums, std::plus());
            for (int i = 0; i < x.width; ++i) sums[i] /= float(count);
        });
    });
}

Value Program::select(int slot, Value x) {
    require(!x.wanted_only && !x.quantized_for, "select takes all rows, as floats");
    const Value out{slot, x.width, true};
    return append(out, [=, this] {
        for_each_row(out, [&](int index) {
            std::copy_n(row(x, tokens(out)[index].row), x.width, row(out, index));
        });
    });
}

Value Program::heads(int slot, Value x, int size, std::vector<int> order) {
    require(!x.quantized_for && size > 0 && !order.empty(), "heads takes floats");
    for (int head : order) require(head >= 0 && head < x.width / size, "no such head");
    const Value out{slot, size * int(order.size()), x.wanted_only};
    return append(out, [=, this] {
        for_each_row(out, [&](int token) {
            for (size_t i = 0; i < order.size(); ++i)
                std::copy_n(row(x, token) + order[i] * size, size, row(out, token) + i * size);
        });
    });
}

Value Program::gate(int slot, Value x, Value gate, Activation activation) {
    require(x.fits(gate) && gate.fits(x), "gate of the wrong shape");
    const Value out{slot, x.width, x.wanted_only};
    const auto apply = [=, this](int token, int first, int count) {
        if (slot != x.slot) std::copy_n(row(x, token) + first, count, row(out, token) + first);
        tier_.apply_gate(row(gate, token) + first, count, activation, row(out, token) + first);
    };
    if (gate.slot == x.slot) return append_columns(out, x, TILE_ROWS, apply);
    return append(out,
                  [=, this] { for_each_row(out, [&](int token) { apply(token, 0, x.width); }); });
}

Value Program::add(int slot, Value x, Value y, float scale) {
    require(x.fits(y) && y.fits(x), "terms of different shapes");
    const Value out{slot, x.width, x.wanted_only};
    return append(out, [=, this] {
        for_each_row(out, [&](int token) {
            const float* first = row(x, token);
            std::transform(first, first + x.width, row(y, token), row(out, token),
                           [scale](float a, float b) { return (a + b) * scale; });
        });
    });
}

Value Program::soft_cap(Value x, float cap) {
    require(!x.quantized_for && cap > 0, "a soft cap takes floats, and is positive");
    const Value out{x.slot, x.width, x.wanted_only};
    // tanh(y) = 2 sigmoid(2y) - 1
    return append_columns(out, x, TILE_ROWS, [=, this](int token, int first, int count) {
        for (int at = first; at < first + count; at += TILE_ROWS) {
            float *values = row(x, token) + at, gates[TILE_ROWS];
            for (int i = 0; i < TILE_ROWS; ++i)
                gates[i] = values[i] * (2 / cap), values[i] = 2 * cap;
            tier_.apply_gate(gates, TILE_ROWS, Activation::SIGMOID, values);
            for (int i = 0; i < TILE_ROWS; ++i) values[i] -= cap;
        }
    });
}

Value Program::hadamard(int slot, Value x, std::vector<float> signs, int block, bool signs_last) {
    require(!x.quantized_for && signs.size() == size_t(x.width) && block >= HADAMARD_RUN &&
                (block & (block - 1)) == 0 && x.width % block == 0,
            "bad sizes for a Hadamard transform");
    for (float& sign : signs) sign /= std::sqrt(float(block));
    const Value out{slot, x.width, x.wanted_only};
    return append(out, [=, this] {
        for_each_row(out, [&](int token) {
            for (int at = 0, size = block; at < x.width; at += size) {
                const float *from = row(x, token) + at, *scale = &signs[at];
                float* to = row(out, token) + at;
                if (signs_last) {
                    std::copy_n(from, size, to), tier_.hadamard(to, size);
                    std::transform(to, to + size, scale, to, std::multiplies());
                } else {
                    std::transform(from, from + size, scale, to, std::multiplies());
                    tier_.hadamard(to, size);
                }
            }
        });
    });
}

Value Program::norm(int slot, Value x, std::vector<float> weight, float epsilon,
                    std::vector<float> bias, int run) {
    const int size = run ? run : int(weight.size());
    require(!x.quantized_for && size > 0 && !weight.empty() && weight.size() % size == 0 &&
                x.width % weight.size() == 0 && (bias.empty() || bias.size() == size_t(size)),
            "norm weight of the wrong size");
    const Value out{slot, x.width, x.wanted_only};
    return append_columns(out, x, size, [=, this](int token, int first, int count) {
        for (int at = first; at < first + count; at += size) {
            float *from = row(x, token) + at, *to = row(out, token) + at;
            if (!bias.empty()) tier_.center(from, size, to), from = to;
            check(tier_.norm(from, &weight[at % weight.size()], size, epsilon, to));
            std::transform(bias.begin(), bias.end(), to, to, std::plus());
        }
    });
}

Value Program::quantize(int slot, Value x, Matrix weight) {
    const FormatKernels* format = weight.format;
    require(!x.quantized_for && x.width == weight.columns && format->quantize && slot != x.slot,
            "these activations cannot be quantized for this matrix");
    const Value out{slot, x.width, x.wanted_only, format, nullptr, x.routes};
    const int block = format->block_weights;
    return append_columns(out, x, block, [=, this](int token, int first, int count) {
        uint8_t* codes = reinterpret_cast<uint8_t*>(row(out, token));
        codes += first / block * format->activation_bytes;
        check(format->quantize(row(x, token) + first, count / block, codes));
    });
}

void Program::fill(RotationTable& table) {
    const Rope& rope = table.rope;
    const size_t pairs = rope.turns.size();
    table.rows.resize(tokens_[0].size() * 2 * pairs);
    pool_->run(int(tokens_[0].size()), 8, [&](int token, int) {
        const auto& [span, unshifted, _] = tokens_[0][token];
        const int position = unshifted + rope.shift, lag = std::min(rope.lag, unshifted);
        const double stretch = rope.growth ? portable_log(1 + position / rope.period) : 0;
        const double magnitude = rope.magnitude * (1 + rope.growth * stretch);
        float* to = &table.rows[token * 2 * pairs];
        for (size_t i = 0; i < pairs; ++i) {
            const int place =
                rope.axes.empty()
                    ? position
                    : span->layout.place(unshifted - lag, rope.axes[i]) + lag + rope.shift;
            const Rotation rotation = portable_rotation(rope.turns[i] * place);
            to[i] = float(rotation.cos * magnitude);
            to[pairs + i] = float(rotation.sin * magnitude);
        }
    });
}

Value Program::rope(int slot, Value x, const Rope& rope) {
    const int pairs = int(rope.turns.size()), dims = 2 * pairs + rope.unrotated;
    require(!x.quantized_for && pairs > 0 && rope.unrotated >= 0 && x.width % dims == 0 &&
                rope.shift >= 0 && rope.period > 0,
            "bad sizes for rope");
    require((rope.axes.empty() || rope.axes.size() == size_t(pairs)) && rope.lag >= 0 &&
                std::ranges::all_of(rope.axes, [](unsigned axis) { return axis < Layout::AXES; }),
            "bad axes for rope");
    const auto known = std::ranges::find(rotations_, rope, &RotationTable::rope);
    RotationTable* table =
        known == rotations_.end() ? &rotations_.emplace_back(RotationTable{rope, {}}) : &*known;
    const bool interleaved = rope.interleaved;
    const Value out{slot, x.width, x.wanted_only};

    return append_columns(out, x, dims, [=, this](int token, int first, int count) {
        const float* cos = &table->rows[size_t(tokens(out)[token].row) * 2 * pairs];
        const float* sin = cos + pairs;
        for (int head = first; head < first + count; head += dims) {
            float* values = row(out, token) + head;
            if (slot != x.slot) std::copy_n(row(x, token) + head, dims, values);
            const auto rotate = [&](int pair, float& a, float& b) {
                const float turned = a * cos[pair] - b * sin[pair];
                b = a * sin[pair] + b * cos[pair], a = turned;
            };
            if (const int n = pairs; interleaved) {
                for (int i = 0; i < n; ++i) rotate(i, values[2 * i], values[2 * i + 1]);
            } else {
                for (int i = 0; i < n; ++i) rotate(i, values[i], values[n + i]);
            }
        }
    });
}

}  // namespace rlx

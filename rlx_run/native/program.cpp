// Running a step, and the operations that treat each token alone.
#include "program.h"

#include <algorithm>
#include <chrono>

#include "portable_math.h"

namespace rlx {
namespace {

// Work below this size costs less than handing it to another thread.
constexpr int ELEMENTS_PER_SHARE = 8192;

}  // namespace

Value Program::append(Value out, std::function<void()> operation) {
    require(out.slot >= 0, "bad slot");
    if (size_t(out.slot) >= slots_.size()) slots_.resize(out.slot + 1);
    operations_.push_back(std::move(operation));
    outputs_.push_back(out);
    seconds_.push_back(0);
    return out;
}

void Program::for_each_token(Value value, const std::function<void(int)>& body) {
    pool_->run(int(tokens(value).size()), 1 + ELEMENTS_PER_SHARE / value.width,
               [&](int token, int) { body(token); });
}

void Program::reserve_scratch(size_t size) {
    for (Worker& worker : workers_) worker.scratch.reserve(size);
}

bool Program::run(Pool& pool, const std::vector<Span>& spans, Value result, float* out,
                  size_t size) {
    const StandardFloats floats;
    for (auto& some : tokens_) some.clear();
    for (const Span& span : spans) {
        const int count = int(span.tokens.size());
        require(span.start >= 0 && (page_bytes_ == 0 ||
                                    span.start + size_t(count) <= span.pages.size() * PAGE_TOKENS),
                "a span lies outside its pages");
        for (int i = 0; i < count; ++i) {
            require(span.tokens[i] >= 0 && span.tokens[i] < vocabulary_, "token id out of range");
            tokens_[0].push_back({&span, span.start + i, int(tokens_[0].size())});
            if (i >= count - span.wanted) tokens_[1].push_back(tokens_[0].back());
        }
    }
    require(size == tokens(result).size() * result.width, "output of the wrong size");
    pool_ = &pool, finite_ = true;
    workers_.resize(pool.threads());
    for (RotationTable& table : rotations_) table.rows.clear();
    for (Value value : outputs_) slots_[value.slot].reserve(tokens(value).size() * value.stride);

    auto before = std::chrono::steady_clock::now();
    for (size_t i = 0; i < operations_.size() && finite_; ++i) {
        operations_[i]();
        const auto now = std::chrono::steady_clock::now();
        seconds_[i] += std::chrono::duration<double>(now - before).count();
        before = now;
    }
    if (!finite_) return false;

    for_each_token(result, [&](int token) {
        const float* from = row(result, token);
        float* to = out + size_t(token) * result.width;
        int infinite = 0;
        for (int i = 0, width = result.width; i < width; ++i) {
            to[i] = from[i] + 0.0f;  // turns -0 into 0
            infinite |= !(std::abs(from[i]) < INFINITY);
        }
        check(!infinite);
    });
    return finite_;
}

Value Program::embed(int slot, Matrix table) {
    vocabulary_ = std::min(vocabulary_, table.rows);
    const Value out{slot, table.columns, false};
    return append(out, [=, this] {
        const int height = table.format->tile_rows;
        reserve_scratch(table.staging_bytes(height));
        pool_->run(int(tokens(out).size()), 1, [&](int index, int worker) {
            const Token& token = tokens(out)[index];
            const int id = token.span->tokens[token.position - token.span->start];
            const uint8_t* tile =
                table.tiles(id - id % height, height, workers_[worker].scratch.data());
            check(tile);
            if (tile) table.format->read_row(tile, id % height, table.blocks(), row(out, index));
        });
    });
}

Value Program::select(int slot, Value x) {
    require(!x.wanted_only && !x.quantized_for, "select takes all rows, as floats");
    const Value out{slot, x.width, true};
    return append(out, [=, this] {
        for_each_token(out, [&](int index) {
            std::copy_n(row(x, tokens(out)[index].row), x.width, row(out, index));
        });
    });
}

Value Program::norm(int slot, Value x, std::vector<float> weight, float epsilon) {
    const int size = int(weight.size());
    require(!x.quantized_for && size > 0 && x.width % size == 0, "norm weight of the wrong size");
    const Value out{slot, x.width, x.wanted_only};
    return append(out, [=, this] {
        for_each_token(out, [&](int token) {
            const float* from = row(x, token);
            float* to = row(out, token);
            for (int at = 0; at < x.width; at += size)
                check(tier_.norm(from + at, weight.data(), size, epsilon, to + at));
        });
    });
}

void Program::fill(RotationTable& table) {
    const size_t pairs = table.turns.size();
    table.rows.resize(tokens_[0].size() * 2 * pairs);
    pool_->run(int(tokens_[0].size()), 8, [&](int token, int) {
        float* to = &table.rows[token * 2 * pairs];
        for (size_t i = 0; i < pairs; ++i) {
            const Rotation rotation =
                portable_rotation(table.turns[i] * tokens_[0][token].position);
            to[i] = float(rotation.cos * table.magnitude);
            to[pairs + i] = float(rotation.sin * table.magnitude);
        }
    });
}

Value Program::rope(int slot, Value x, std::vector<double> turns, double magnitude,
                    bool interleaved) {
    const int pairs = int(turns.size());
    require(!x.quantized_for && pairs > 0 && x.width % (2 * pairs) == 0, "bad head size for rope");
    if (rotations_.empty() || rotations_.back().turns != turns ||
        rotations_.back().magnitude != magnitude)
        rotations_.push_back({turns, magnitude, {}});
    RotationTable* table = &rotations_.back();
    const Value out{slot, x.width, x.wanted_only};

    return append(out, [=, this] {
        if (table->rows.empty()) fill(*table);
        for_each_token(out, [&](int token) {
            const float* cos = &table->rows[size_t(tokens(out)[token].row) * 2 * pairs];
            const float* sin = cos + pairs;
            for (int head = 0; head < x.width; head += 2 * pairs) {
                const float* from = row(x, token) + head;
                float* to = row(out, token) + head;
                const auto rotate = [&](int pair, int a, int b) {
                    const float first = from[a], second = from[b];
                    to[a] = first * cos[pair] - second * sin[pair];
                    to[b] = first * sin[pair] + second * cos[pair];
                };
                if (interleaved) {
                    for (int i = 0; i < pairs; ++i) rotate(i, 2 * i, 2 * i + 1);
                } else {
                    for (int i = 0; i < pairs; ++i) rotate(i, i, pairs + i);
                }
            }
        });
    });
}

}  // namespace rlx

// Running a step.
#include "program.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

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
    job_slots_.clear(), job_epilogues_.clear();
    return out;
}

Value Program::append_job(Value out, std::set<int> used, bool extends,
                          std::function<void()> operation) {
    std::set<Epilogue*> epilogues{out.epilogue};
    if (extends) used.merge(job_slots_), epilogues.merge(job_epilogues_);
    append(out, std::move(operation));
    job_slots_ = std::move(used), job_epilogues_ = std::move(epilogues);
    return out;
}

Value Program::append_columns(Value out, Value x, int run, ColumnsOp operation) {
    const bool is_slot_free = out.slot == x.slot || !job_slots_.contains(out.slot);
    if (!job_epilogues_.contains(x.epilogue) || x.epilogue->widest % run || !is_slot_free) {
        return append(out, [=, this] {
            for_each_row(out, [&](int token) { operation(token, 0, out.width); });
        });
    }
    out.epilogue = x.epilogue;
    out.epilogue->run = std::lcm(out.epilogue->run, run);
    out.epilogue->operations.push_back(std::move(operation));
    return append_job(out, {out.slot}, true, [] {});
}

void Program::for_each_row(Value value, const std::function<void(int)>& body) {
    pool_->run(int(row_count(value)), 1 + ELEMENTS_PER_SHARE / value.width,
               [&](int index, int) { body(index); });
}

void Program::reserve_scratch(size_t size) {
    for (Worker& worker : workers_) worker.scratch.reserve(size);
}

bool Program::run(Pool& pool, const std::vector<Span>& spans, Value result, float* out, size_t size,
                  Exchange exchange) {
    const StandardFloats floats;
    for (auto& some : tokens_) some.clear();
    spans_ = 0;
    for (const Span& span : spans) {
        const int count = int(span.tokens.size());
        spans_ += count > 0;
        require(span.start >= 0 && (page_bytes_ == 0 ||
                                    span.start + size_t(count) <= span.pages.size() * PAGE_TOKENS),
                "a span lies outside its pages");
        require(span.start + int64_t(count) <= positions_, "a span is past the last position");
        for (int at = std::max(0, span.start - widest_window_ + 1) / PAGE_TOKENS;
             widest_window_ && at * int64_t(PAGE_TOKENS) < span.start + int64_t(count); ++at) {
            require(size_t(at) < span.window_pages.size() && span.window_pages[at],
                    "a span lacks a page of its window");
        }
        require(state_bytes_ == 0 || (span.state && span.replayed >= 0 && span.tentative >= 0 &&
                                      span.replayed <= MOST_TENTATIVE && count > 0 &&
                                      span.tentative <= std::min(count, MOST_TENTATIVE)),
                "a span does not fit its state");
        for (int i = 0; i < count; ++i) {
            require(span.tokens[i] >= 0 && span.tokens[i] < vocabulary_, "token id out of range");
            tokens_[0].push_back({&span, span.start + i, int(tokens_[0].size())});
            if (i >= count - span.wanted) tokens_[1].push_back(tokens_[0].back());
        }
    }
    require(size == tokens(result).size() * result.width, "output of the wrong size");
    require(exchange.piece >= 0 && exchange.piece < exchange.pieces, "no such piece");
    const size_t first = operations_.size() * exchange.piece / exchange.pieces;
    const size_t end = operations_.size() * (exchange.piece + 1) / exchange.pieces;
    pool_ = &pool, exchange_ = exchange, finite_ = true;
    workers_.resize(pool.threads());
    for (RotationTable& table : rotations_)
        if (first == 0) fill(table);
    for (Value value : outputs_) slots_[value.slot].reserve(row_count(value) * value.stride);

    auto before = std::chrono::steady_clock::now();
    for (size_t i = first; i < end && finite_; ++i) {
        operations_[i]();
        const auto now = std::chrono::steady_clock::now();
        seconds_[i] += std::chrono::duration<double>(now - before).count();
        before = now;
    }
    if (!finite_ || end < operations_.size()) return finite_;

    const int shares = (result.width + ELEMENTS_PER_SHARE - 1) / ELEMENTS_PER_SHARE;
    const int grain = 1 + ELEMENTS_PER_SHARE / result.width;
    pool.run(int(tokens(result).size()) * shares, grain, [&](int index, int) {
        const int token = index / shares, left = index % shares * ELEMENTS_PER_SHARE;
        const float* from = row(result, token) + left;
        float* to = out + size_t(token) * result.width + left;
        int infinite = 0;
        for (int i = 0, count = std::min(ELEMENTS_PER_SHARE, result.width - left); i < count; ++i) {
            to[i] = from[i] + 0.0f;  // turns -0 into 0
            infinite |= !(std::abs(from[i]) < INFINITY);
        }
        check(!infinite);
    });
    return finite_;
}

}  // namespace rlx

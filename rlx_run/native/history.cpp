// Operations that look a few tokens back. Only `history` remembers anything.
#include <algorithm>

#include "program.h"

namespace rlx {

Value Program::token_ids(int slot) {
    const Value out{slot, 1, false};
    return append(out, [=, this] {
        for (const auto& [span, position, index] : tokens(out))
            *row(out, index) = float(span->tokens[position - span->start] + 1);
    });
}

Value Program::history(int slot, Value x, int length, int step) {
    require(!x.quantized_for && !x.wanted_only && length > 0 && step > 0,
            "a history takes all rows, as floats");
    const size_t width = x.width, state_at = state_bytes_, journal_at = journal_bytes_;
    const int past = (length - 1) * step;
    state_bytes_ += round_up(sizeof(float) * past * width, 64);
    journal_bytes_ += round_up(sizeof(float) * MOST_TENTATIVE * width, 64);
    const Value out{slot, length * x.width, false};

    const auto state = [=](const Span& span, int at) {
        return reinterpret_cast<float*>(span.state + state_at) + at * width;
    };
    const auto journal = [=, this](const Span& span, int at) {
        return reinterpret_cast<float*>(span.state + state_bytes_ + journal_at) + at * width;
    };
    // The row of the token so far before this one: this step's, or the journal's, or the state's.
    const auto before = [=, this](const Token& token, int distance) -> const float* {
        const Span& span = *token.span;
        const int at = token.position - span.start - distance;
        if (at >= 0) return row(x, token.row - distance);
        const int kept = at + span.replayed;
        return kept >= 0 ? journal(span, kept) : state(span, past + kept);
    };
    return append(out, [=, this] {
        for (const Token& token : tokens(x))
            if (token.position == 0) std::fill_n(state(*token.span, 0), past * width, 0.0f);
        for_each_row(out, [&](int index) {
            for (int i = 0; i < length; ++i)
                std::copy_n(before(tokens(x)[index], past - i * step), width,
                            row(out, index) + i * width);
        });
        for (const Token& last : tokens(x)) {
            const Span& span = *last.span;
            if (last.position + 1 < span.start + int(span.tokens.size())) continue;
            for (int i = 0; i < past; ++i)
                memmove(state(span, i), before(last, span.tentative + past - 1 - i),
                        sizeof(float) * width);
            for (int i = 0; i < span.tentative; ++i)
                std::copy_n(before(last, span.tentative - 1 - i), width, journal(span, i));
        }
    });
}

Value Program::convolve(int slot, Value history, int length, std::vector<float> taps) {
    require(!history.quantized_for && length > 0 && history.width % length == 0 &&
                taps.size() == size_t(history.width),
            "taps of the wrong size");
    const Value out{slot, history.width / length, history.wanted_only};
    return append(out, [=, this] {
        for_each_row(history, [&](int token) {
            float* sums = row(out, token);
            std::fill_n(sums, out.width, 0.0f);
            for (int at = 0, size = out.width; at < history.width; at += size) {
                const float *from = row(history, token) + at, *own = &taps[at];
                for (int i = 0; i < size; ++i) sums[i] += own[i] * from[i];
            }
            tier_.apply_gate(sums, out.width, Activation::SIGMOID, sums);
        });
    });
}

Value Program::ngrams(int slot, Value ids, std::vector<Matrix> table, Ngrams hashing) {
    const size_t length = hashing.multipliers.size(), heads = hashing.sizes.size();
    require(!ids.quantized_for && !table.empty() && length > 1 && size_t(ids.width) == length &&
                heads > 0 && heads % (length - 1) == 0 && hashing.offsets.size() == heads,
            "bad sizes for n-grams");
    const int height = table[0].rows, columns = table[0].columns;
    uint64_t rows = 0;
    for (const Matrix& part : table) {
        require(rows % height == 0 && part.rows <= height && part.columns == columns &&
                    part.format == table[0].format && part.tiled == table[0].tiled,
                "the parts of a table differ");
        rows += part.rows;
    }
    for (size_t head = 0; head < heads; ++head) {
        const uint64_t size = hashing.sizes[head];
        require(size > 0 && size <= rows && hashing.offsets[head] <= rows - size,
                "a head lies outside its table");
    }
    const Value out{slot, int(heads) * columns, ids.wanted_only};

    const auto row_for = [=](const float* latest, size_t head) {
        uint64_t hash = 0;
        bool has_ended = false;
        for (size_t back = 0; back < 2 + head / (heads / (length - 1)); ++back) {
            const uint64_t id = uint64_t(*(latest - back)) - 1;
            has_ended |= back > 0 && (id == hashing.end_token || id == UINT64_MAX);
            hash ^= hashing.multipliers[back] * (has_ended ? hashing.end_token : id);
        }
        return hashing.offsets[head] + hash % hashing.sizes[head];
    };
    return append(out, [=, this] {
        reserve_scratch(table[0].staging_bytes(table[0].format->tile_rows));
        // A task for each row, so that several threads wait for the disk at once.
        pool_->run(int(row_count(out) * heads), 1, [&](int index, int worker) {
            const size_t token = index / heads, head = index % heads;
            const uint64_t at = row_for(row(ids, token) + length - 1, head);
            check(table[at / height].read_row(int(at % height), workers_[worker].scratch.data(),
                                              row(out, token) + head * columns));
        });
    });
}

}  // namespace rlx

// The attention operation: stores this step's keys and values in their pages, then shares out the
// queries. kernels/attention.h and kernels/attention_q8.h describe a page.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "program.h"

namespace rlx {
namespace {

// Of one head in a page.
size_t key_bytes(int dims, bool is_q8) { return PAGE_TOKENS * (is_q8 ? dims / 32 * 34 : 2 * dims); }
size_t value_bytes(int dims, bool is_q8) {
    return PAGE_TOKENS * (is_q8 ? sizeof(float) + dims : 2 * round_up(dims, TILE_ROWS));
}

// Queries that share a key/value head are numbered token by token, and head by head within one.
struct QueryRun {
    int first, count;
};

}  // namespace

void Program::store_head(const float* key, const float* value, int dims, bool is_q8, int slot,
                         uint8_t* head) {
    if (is_q8)
        return check(tier_.store_q8(key, value, dims, slot, head, head + key_bytes(dims, true)));
    uint16_t halves[MAX_HEAD_DIM];
    check(tier_.to_halves(key, dims, halves));
    uint16_t* keys = reinterpret_cast<uint16_t*>(head) + slot;
    for (int dim = 0; dim < dims; ++dim) keys[dim * PAGE_TOKENS] = halves[dim];

    uint16_t* values =
        reinterpret_cast<uint16_t*>(head + key_bytes(dims, false)) + slot * TILE_ROWS;
    for (int dim = 0; dim < dims; dim += TILE_ROWS) {
        const int some = std::min(TILE_ROWS, dims - dim);
        check(tier_.to_halves(value + dim, some, values + dim * PAGE_TOKENS));
    }
}

Value Program::attention(int slot, Value queries, Value keys, Value values, Attention settings) {
    const int dims = settings.head_dim, window = settings.window;
    const bool is_q8 = settings.is_q8;
    require(!queries.quantized_for && !keys.quantized_for && !values.quantized_for &&
                !keys.wanted_only && !values.wanted_only,
            "attention takes floats, with a key and a value for every token");
    require(dims > 0 && dims <= MAX_HEAD_DIM && keys.width % dims == 0 &&
                keys.width == values.width && queries.width % keys.width == 0 &&
                (!is_q8 || dims % TILE_ROWS == 0) && window >= 0 && settings.scale >= 0,
            "bad head sizes for attention");
    const int kv_heads = keys.width / dims, sharing = queries.width / keys.width;
    size_t& page_bytes = window ? window_page_bytes_ : page_bytes_;
    // No later step reads what a layer that is not causal stores, so all of them share one place.
    const size_t base = settings.is_causal ? page_bytes : 0;
    const size_t head_bytes = key_bytes(dims, is_q8) + value_bytes(dims, is_q8);
    page_bytes = std::max(page_bytes, base + kv_heads * head_bytes);
    widest_window_ = std::max(widest_window_, window);
    const auto pages = window ? &Span::window_pages : &Span::pages;
    const float scale = settings.scale > 0 ? settings.scale : 1 / std::sqrt(float(dims));
    const auto first_seen = [=](const Token& token) {
        return window ? std::max(0, token.position - window + 1) : 0;
    };
    const auto end_seen = [=](const Token& token) {
        const Span& span = *token.span;
        return settings.is_causal ? token.position + 1 : span.start + int(span.tokens.size());
    };
    const Value out{slot, queries.width, queries.wanted_only, nullptr, new_epilogue(dims)};

    return append_job(out, {slot, queries.slot, keys.slot, values.slot}, false, [=, this] {
        const std::vector<Token>&all = tokens(keys), &asking = tokens(out);
        const auto store = [&](int head, const Span* only) {
            for (const Token& token : all) {
                if (only && token.span != only) continue;
                uint8_t* page = (token.span->*pages)[token.position / PAGE_TOKENS];
                store_head(row(keys, token.row) + head * dims, row(values, token.row) + head * dims,
                           dims, is_q8, token.position % PAGE_TOKENS,
                           page + base + head * head_bytes);
            }
        };

        // With threads to spare, each takes fewer queries, at the price of reading the pages again.
        const int total = int(asking.size()) * sharing;
        const int most = std::clamp(total * kv_heads / pool_->threads(), 1, QUERY_BLOCK);
        std::vector<QueryRun> runs;
        int longest = 0;
        for (int query = 0; query < total; ++query) {
            const Token& token = asking[query / sharing];
            if (runs.empty() || runs.back().count == most ||
                asking[runs.back().first / sharing].span != token.span)
                runs.push_back({query, 0});
            ++runs.back().count;
            longest = std::max(longest, end_seen(token) - first_seen(token));
        }
        if (window) longest += QUERY_BLOCK + PAGE_TOKENS;  // from the page of a run's first query
        reserve_scratch(sizeof(float) * (most + 1) * (2 * dims + size_t(longest) + 4 * TILE_ROWS));

        // In decoding, a task is its head's only reader, and so can store it without a barrier.
        const bool stores_own = asking.size() == all.size() && runs.size() == size_t(spans_);
        if (!stores_own) pool_->run(kv_heads, 1, [&](int head, int) { store(head, nullptr); });

        pool_->run(kv_heads * int(runs.size()), 1, [&](int index, int worker) {
            const int head = index / int(runs.size());
            const QueryRun run = runs[index % runs.size()];
            const Token& first = asking[run.first / sharing];
            if (stores_own) store(head, first.span);
            const int skipped = first_seen(first) / PAGE_TOKENS * PAGE_TOKENS;
            AttentionTask task;
            task.count = run.count, task.head_dim = dims, task.scale = scale;
            task.pages = (first.span->*pages).data() + skipped / PAGE_TOKENS;
            task.keys = base + head * head_bytes, task.values = task.keys + key_bytes(dims, is_q8);
            const auto token = [&](int i) { return (run.first + i) / sharing; };
            const auto column = [&](int i) {
                return (head * sharing + (run.first + i) % sharing) * dims;
            };
            for (int i = 0; i < run.count; ++i) {
                task.queries[i] = row(queries, token(i)) + column(i);
                task.outputs[i] = row(out, token(i)) + column(i);
                task.starts[i] = first_seen(asking[token(i)]) - skipped;
                task.lengths[i] = end_seen(asking[token(i)]) - skipped;
            }
            float* const scratch = reinterpret_cast<float*>(workers_[worker].scratch.data());
            is_q8 ? check(tier_.attend_q8(task, scratch)) : tier_.attend(task, scratch);
            for (int i = 0; i < run.count; ++i) out.epilogue->apply(token(i), column(i), dims);
        });
    });
}

}  // namespace rlx

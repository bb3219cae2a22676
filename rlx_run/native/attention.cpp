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

Value Program::attention(int slot, Value queries, Value keys, Value values,
                         const Attention& settings, std::optional<Index> index) {
    const int dims = settings.head_dim;
    require(!keys.wanted_only && keys.fits(values) && values.fits(keys),
            "attention takes floats, with a key and a value for every token");
    require(dims > 0 && dims <= MAX_HEAD_DIM && keys.width % dims == 0 &&
                (!settings.is_q8 || dims % TILE_ROWS == 0) && settings.window >= 0 &&
                settings.scale >= 0,
            "bad head sizes for attention");
    require(!index || (!index->keys.quantized_for && !index->queries.quantized_for &&
                       !index->keys.wanted_only && index->blocks > 0 && !settings.window &&
                       settings.is_causal && settings.biases.empty() &&
                       index->queries.wanted_only == queries.wanted_only &&
                       index->queries.width % index->keys.width == 0),
            "bad index for attention");
    const size_t head_bytes = key_bytes(dims, settings.is_q8) + value_bytes(dims, settings.is_q8);
    Cache& cache = caches_.emplace_back(Cache{settings, keys.width / dims, 0, head_bytes, index});
    size_t& page_bytes = cache.slides() ? window_page_bytes_ : page_bytes_;
    // No later step reads what a layer that is not causal stores, so all of them share one place.
    if (settings.is_causal) cache.base = page_bytes;
    const size_t index_floats = index ? PAGE_TOKENS / INDEX_BLOCK * index->keys.width : 0;
    page_bytes = std::max(page_bytes, cache.index_at() + sizeof(float) * index_floats);
    if (cache.slides()) widest_window_ = std::max(widest_window_, settings.window);
    return attend(slot, queries, cache, {keys, values});
}

Value Program::attend_again(int slot, Value queries, size_t number) {
    require(number < caches_.size() && caches_[number].settings.is_causal && !caches_[number].index,
            "no such attention to share");
    return attend(slot, queries, caches_[number], {});
}

Value Program::attend(int slot, Value queries, const Cache& cache, std::vector<Value> fresh) {
    const Attention& settings = cache.settings;
    const int dims = settings.head_dim, window = settings.window, kv_heads = cache.kv_heads;
    const int sharing = queries.width / (kv_heads * dims), heads = sharing * kv_heads;
    require(!queries.quantized_for && queries.width == heads * dims &&
                (settings.sinks.empty() || settings.sinks.size() == size_t(heads)) &&
                settings.biases.size() % heads == 0,
            "queries do not fit their attention");
    const int distances = int(settings.biases.size() / heads);
    if (distances) positions_ = std::min(positions_, (distances + 1) / 2);
    const bool is_q8 = settings.is_q8, is_causal = settings.is_causal;
    const float scale = settings.scale > 0 ? settings.scale : 1 / std::sqrt(float(dims));
    const auto first_seen = [=](const Token& token) {
        return window ? std::max(0, token.position - window + 1) : 0;
    };
    const auto end_seen = [=](const Token& token) {
        const int ahead = token.span->start + int(token.span->tokens.size()) - token.position;
        const Layout& layout = token.span->layout;
        if (const Insert* own =
                window && layout.sees_ahead ? layout.insert_at(token.position) : nullptr)
            return std::min(own->start + own->count, token.position + ahead);
        return token.position + (is_causal ? 1 : window ? std::min(window, ahead) : ahead);
    };
    const Value out{slot, queries.width, queries.wanted_only, nullptr, new_epilogue(dims)};
    std::set<int> used{slot, queries.slot};
    for (Value value : fresh) used.insert(value.slot);

    return append_job(out, used, false, [=, this, &cache, &settings] {
        const std::vector<Token>&all = tokens_[0], &asking = tokens(out);
        const auto store = [&](const Token& token, int head) {
            uint8_t* page = cache.pages(*token.span)[token.position / PAGE_TOKENS];
            store_head(row(fresh[0], token.row) + head * dims,
                       row(fresh[1], token.row) + head * dims, dims, is_q8,
                       token.position % PAGE_TOKENS, page + cache.base + head * cache.head_bytes);
        };
        const std::vector<Blocks> chosen =
            cache.index ? choose_blocks(cache) : std::vector<Blocks>{};
        const auto is_sparse = [&](int token) { return cache.index && !chosen[token].empty(); };

        // With threads to spare, each takes fewer queries, at the price of reading the pages again.
        const int total = int(asking.size()) * sharing;
        const int most = std::clamp(total * kv_heads / pool_->threads(), 1, QUERY_BLOCK);
        std::vector<QueryRun> runs;
        size_t longest = 0, gathered = 0;
        for (int query = 0; query < total; ++query) {
            const Token& token = asking[query / sharing];
            const bool has_own_keys = is_sparse(query / sharing);
            if (runs.empty() || runs.back().count == most ||
                (has_own_keys && query % sharing == 0) ||
                asking[runs.back().first / sharing].span != token.span)
                runs.push_back({query, 0});
            ++runs.back().count;
            if (has_own_keys)
                gathered = round_up((cache.index->blocks + 1) * INDEX_BLOCK, PAGE_TOKENS);
            longest = std::max<size_t>(
                longest, has_own_keys ? gathered : end_seen(token) - first_seen(token));
        }
        if (window) longest += QUERY_BLOCK + PAGE_TOKENS;  // from the page of a run's first query
        const size_t gathered_bytes = gathered / PAGE_TOKENS * cache.head_bytes;
        reserve_scratch(gathered_bytes +
                        sizeof(float) * (most + 1) * (2 * dims + longest + 5 * TILE_ROWS));

        // In decoding, a task is its head's only reader, and so can store it without a barrier.
        const bool stores_own = asking.size() == all.size() && runs.size() == size_t(spans_);
        if (!fresh.empty() && !stores_own) {
            // A page's worth at a time, so that rows are read in order and threads share few lines.
            pool_->run(int(all.size()), PAGE_TOKENS, [&](int token, int) {
                for (int head = 0; head < kv_heads; ++head) store(all[token], head);
            });
        }

        pool_->run(kv_heads * int(runs.size()), 1, [&](int index, int worker) {
            const int head = index / int(runs.size());
            const QueryRun run = runs[index % runs.size()];
            const auto token = [&](int i) { return (run.first + i) / sharing; };
            const auto own_head = [&](int i) { return head * sharing + (run.first + i) % sharing; };
            const Token& first = asking[token(0)];
            if (!fresh.empty() && stores_own) {
                for (const Token& own : all)
                    if (own.span == first.span) store(own, head);
            }

            uint8_t* const memory = workers_[worker].scratch.data();
            int skipped = first_seen(first) / PAGE_TOKENS * PAGE_TOKENS;
            AttentionTask task;
            task.count = run.count, task.head_dim = dims, task.scale = scale;
            task.pages = cache.pages(*first.span).data() + skipped / PAGE_TOKENS;
            task.keys = cache.base + head * cache.head_bytes;
            std::vector<uint8_t*> own_pages;
            if (is_sparse(token(0))) {
                const Blocks& blocks = chosen[token(0)];
                own_pages = gather_blocks(cache, *first.span, head, blocks, memory);
                task.pages = own_pages.data(), task.keys = 0;
                skipped = ((first.position + 1) / INDEX_BLOCK - cache.index->blocks) * INDEX_BLOCK;
            }
            task.values = task.keys + key_bytes(dims, is_q8);
            for (int i = 0; i < run.count; ++i) {
                const Token& own = asking[token(i)];
                task.queries[i] = row(queries, token(i)) + own_head(i) * dims;
                task.outputs[i] = row(out, token(i)) + own_head(i) * dims;
                task.starts[i] = std::max(0, first_seen(own) - skipped);
                task.lengths[i] = end_seen(own) - skipped;
                task.sinks[i] = settings.sinks.empty() ? nullptr : &settings.sinks[own_head(i)];
                const int bias_at =
                    own_head(i) * distances + distances / 2 + skipped - own.position;
                task.biases[i] = distances ? &settings.biases[bias_at] : nullptr;
            }
            float* const scratch = reinterpret_cast<float*>(memory + gathered_bytes);
            is_q8 ? check(tier_.attend_q8(task, scratch)) : tier_.attend(task, scratch);
            for (int i = 0; i < run.count; ++i)
                out.epilogue->apply(token(i), own_head(i) * dims, dims);
        });
    });
}

}  // namespace rlx

// Sparse attention: an index scores the blocks of a sequence, and a token attends to copies of its
// best ones. So its work stays bounded, and the dense kernels do it.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "portable_math.h"
#include "program.h"

namespace rlx {
namespace {

// A page holds its index keys as floats: for each dimension, those of its blocks side by side.
constexpr int PAGE_BLOCKS = PAGE_TOKENS / INDEX_BLOCK;

void score_blocks(const float* keys, const float* query, int heads, int dims, float* scores) {
    std::fill_n(scores, PAGE_BLOCKS, 0.0f);
    for (int head = 0; head < heads; ++head, query += dims) {
        float sums[PAGE_BLOCKS] = {};
        for (int dim = 0; dim < dims; ++dim) {
            for (int i = 0; i < PAGE_BLOCKS; ++i)
                sums[i] += query[dim] * keys[dim * PAGE_BLOCKS + i];
        }
        for (int i = 0; i < PAGE_BLOCKS; ++i) scores[i] += sums[i] < 0 ? 0 : sums[i];
    }
}

// A head's part of a page is a series of lines, and each block has an equal share of each line.
struct BlockCopy {
    const uint8_t* from[PAGE_BLOCKS];  // the head, in the page of each block
    int places[PAGE_BLOCKS];           // of each block in that page
    uint8_t* to;
    size_t done = 0;

    template <size_t Share>
    void lines(int count) {
        for (int i = 0; i < PAGE_BLOCKS; ++i) {
            const uint8_t* source = from[i] + done + places[i] * Share;
            uint8_t* target = to + done + i * Share;
            for (size_t at = 0; at < count * Share * PAGE_BLOCKS; at += Share * PAGE_BLOCKS)
                memcpy(target + at, source + at, Share);
        }
        done += count * Share * PAGE_BLOCKS;
    }
    void head(int dims, bool is_q8) {
        const int tiles = (dims + TILE_ROWS - 1) / TILE_ROWS;
        if (!is_q8) return lines<2 * INDEX_BLOCK>(dims), lines<2 * INDEX_BLOCK * TILE_ROWS>(tiles);
        for (int tile = 0; tile < tiles; ++tile)
            lines<2 * INDEX_BLOCK>(1), lines<4 * INDEX_BLOCK>(TILE_ROWS / 4);
        lines<sizeof(float) * INDEX_BLOCK>(1), lines<INDEX_BLOCK * TILE_ROWS>(tiles);
    }
};

}  // namespace

std::vector<Program::Blocks> Program::choose_blocks(const Cache& cache) {
    const Value queries = cache.index->queries, keys = cache.index->keys;
    const int most = cache.index->blocks;
    const int dims = keys.width, heads = queries.width / dims;
    const auto keys_in = [&](const Span& span, int block) {
        return reinterpret_cast<float*>(span.pages[block / PAGE_BLOCKS] + cache.index_at());
    };
    for (const Token& token : tokens_[0]) {
        if ((token.position + 1) % INDEX_BLOCK) continue;
        const int block = token.position / INDEX_BLOCK;
        float* to = keys_in(*token.span, block) + block % PAGE_BLOCKS;
        for (int dim = 0; dim < dims; ++dim) to[dim * PAGE_BLOCKS] = row(keys, token.row)[dim];
    }

    const std::vector<Token>& asking = tokens(queries);
    std::vector<Blocks> chosen(asking.size());
    pool_->run(int(asking.size()), 1, [&](int index, int) {
        const Token& token = asking[index];
        const int whole = (token.position + 1) / INDEX_BLOCK;
        if (whole <= most) return;
        std::vector<float> scores(round_up(whole, PAGE_BLOCKS));
        for (int block = 0; block < whole; block += PAGE_BLOCKS)
            score_blocks(keys_in(*token.span, block), row(queries, index), heads, dims,
                         &scores[block]);
        for (int block = 0; block < whole; ++block)
            if (!std::isfinite(scores[block])) scores[block] = 0, check(false);
        Blocks& own = chosen[index] = top_k(scores.data(), whole, most);
        std::ranges::sort(own);
        if ((token.position + 1) % INDEX_BLOCK) own.push_back(whole);
    });
    return chosen;
}

std::vector<uint8_t*> Program::gather_blocks(const Cache& cache, const Span& span, int head,
                                             const Blocks& blocks, uint8_t* to) {
    std::vector<uint8_t*> pages;
    for (size_t first = 0; first < blocks.size(); first += PAGE_BLOCKS, to += cache.head_bytes) {
        BlockCopy copy{{}, {}, pages.emplace_back(to)};
        for (size_t i = 0; i < PAGE_BLOCKS; ++i) {
            const int block = blocks[std::min(first + i, blocks.size() - 1)];
            copy.from[i] = span.pages[block / PAGE_BLOCKS] + cache.base + head * cache.head_bytes;
            copy.places[i] = block % PAGE_BLOCKS;
        }
        copy.head(cache.settings.head_dim, cache.settings.is_q8);
    }
    return pages;
}

}  // namespace rlx

// Runs a seeded layer of each kind in every weight format on every tier that this processor has,
// and prints a digest of each result. test_other_cpus.py compares them across processors.
#include <bit>
#include <cstdio>
#include <cstring>
#include <random>

#include "portable_math.h"
#include "program.h"

#ifndef DIGEST_THREADS
#define DIGEST_THREADS 2
#endif

using namespace rlx;

namespace {

constexpr int WIDTH = 256, HEAD = 64, VOCABULARY = 100, TOKENS = 75;

struct Digest {
    uint64_t value = 0xcbf29ce484222325;
    void add(uint64_t bits) { value = (value ^ bits) * 0x100000001b3; }
};

class Layer {
  public:
    Layer(const Tier& tier, const FormatKernels& format) : format_(format), program_(tier) {
        const Value x = norm(program_.embed(slot_++, matrix(VOCABULARY)), WIDTH);
        const Value queries = rope(norm(linear(x, WIDTH), HEAD), true);
        const Value keys = rope(norm(linear(x, 2 * HEAD), HEAD), false);
        const Value values = norm(linear(x, 2 * HEAD), HEAD);
        const Value plain = program_.attention(slot_++, queries, keys, values, {HEAD, false},
                                               Index{queries, keys, 9});
        const Attention sliding{HEAD, true, 37, 0.1f, true, floats(4), floats(4 * 2 * TOKENS)};
        const Value near = program_.attention(slot_++, plain, keys, values, sliding);
        const Value mixed = program_.attend_again(slot_++, near, 1);
        Projection up = projection(mixed, WIDTH), gate = projection(mixed, WIDTH);
        up.bias = floats(WIDTH);
        const Value gated = program_.matmul(slot_++, up, gate, x, false, Activation::GELU);
        const Value last = streams(experts(norm(delta_net(norm(gated, WIDTH)), WIDTH)));
        const auto bias = floats(WIDTH);  // apart, as compilers differ on the order of arguments
        const Value centered = program_.norm(slot_++, last, floats(WIDTH), 1e-6f, bias);
        const Value smooth = program_.gate(slot_++, centered, centered, Activation::CDF);
        logits_ = program_.soft_cap(linear(smooth, VOCABULARY), 3000);
    }

    uint64_t digest() {
        std::vector<uint8_t*> pages, window;
        while (pages.size() * PAGE_TOKENS < TOKENS) {
            pages.push_back(memory(program_.page_bytes()));
            window.push_back(memory(program_.window_page_bytes()));
        }
        Digest digest;
        uint8_t* state = memory(program_.state_bytes() + program_.journal_bytes());
        int start = 0, kept = 0;
        for (int count : {53, 11, 1, 2, 3, 5}) {
            Span span{{}, start, count, pages, state, kept, count / 2 % 8, window};
            kept = span.tentative;
            for (int i = 0; i < count; ++i, ++start) span.tokens.push_back(random_() % VOCABULARY);
            std::vector<float> logits(count * VOCABULARY);
            require(program_.run(pool_, {span}, *logits_, logits.data(), logits.size()),
                    "a value was not finite");
            for (float logit : logits) digest.add(std::bit_cast<uint32_t>(logit));
            logits.resize(round_up(VOCABULARY, TILE_ROWS));
            const float total = program_.tier().exponentiate(logits.data(), VOCABULARY, 0.01f);
            digest.add(std::bit_cast<uint64_t>(portable_log(total)));
        }
        return digest.value;
    }

  private:
    uint8_t* memory(size_t size) { return memory_.emplace_back(size).data(); }

    std::vector<float> floats(int count) {
        std::vector<float> values(count);
        for (float& value : values) value = 0.5f + float(random_() % 1000) / 1000;
        return values;
    }

    // Random bits, but for the top of each 16, which keeps every scale and float small and finite.
    Matrix matrix(int rows) {
        const size_t row_bytes = WIDTH / format_.block_weights * format_.block_bytes;
        const size_t size = round_up(rows, WIDE_TILE_ROWS) * row_bytes;
        std::vector<uint16_t> file(rows * row_bytes / 2);
        const bool wide_exponent =
            format_.block_weights == 1 && std::strncmp(format_.name, "F16", 3);
        for (uint16_t& bits : file) bits = (random_() & 0x8fff) | (wide_exponent ? 0x3000 : 0x2000);
        for (size_t at = 0; at < 2 * file.size() && format_.block_bytes % 2;
             at += format_.block_bytes)
            ((uint8_t*)file.data())[at] = uint8_t(116 + random_() % 4);  // MXFP4's exponents
        const Matrix matrix(program_.tier(), format_.name, rows, WIDTH, memory(size), size);
        require(matrix.fill(pool_, 0, rows, (uint8_t*)file.data(), 2 * file.size()), "bad weights");
        return matrix;
    }

    Projection projection(Value x, int rows, int count = 1) {
        std::vector<Matrix> weights;
        while (count--) weights.push_back(matrix(rows));
        return {format_.quantize ? program_.quantize(slot_++, x, weights[0]) : x, weights};
    }
    Value linear(Value x, int rows, int count = 1) {
        const Projection product = projection(x, rows, count);
        return program_.matmul(slot_++, product, {}, {});
    }
    Value experts(Value x) {
        const Value scores = norm(linear(x, 3), 3);
        const Value routed = program_.route(slot_++, x, scores, 2, true);
        const Value results = linear(routed, WIDTH, 3);
        return program_.mix(slot_++, results, x);
    }
    Value streams(Value x) {
        const Value normed = norm(x, WIDTH), ids = program_.token_ids(slot_++);
        const Value last_ids = program_.history(slot_++, ids, 2, 1);
        const Value rows =
            program_.ngrams(slot_++, last_ids, {matrix(40)}, {{31, 77}, {37}, {2}, 5});
        const Value gates = program_.likeness(slot_++, normed, norm(rows, HEAD), HEAD);
        const Value folded = program_.fold(slot_++, normed, HEAD);
        const Value spread = program_.spread(slot_++, folded, gates, 2, normed);
        const Value history = program_.history(slot_++, spread, 3, 2);
        const Value mixed = program_.convolve(slot_++, history, 3, floats(3 * WIDTH));
        const Value clamped = program_.gate(slot_++, mixed, spread, Activation::CLAMPED);
        const Value smooth = program_.gate(slot_++, clamped, normed, Activation::TANH_CDF);
        const Value bounded = program_.clamp(slot_++, smooth, -2, 3);
        return program_.gate(slot_++, bounded, normed, Activation::EXACT_GELU);
    }
    Value norm(Value x, int size) { return program_.norm(slot_++, x, floats(size), 1e-6f); }
    Value rope(Value x, bool interleaved) {
        const std::vector<float> turns = floats(HEAD / 2 - 4);
        return program_.rope(slot_++, x,
                             {{turns.begin(), turns.end()}, 1.1, interleaved, 8, 3, 0.1, 20});
    }
    Value delta_net(Value x) {
        constexpr int CHANNELS = WIDTH + 4 * 40;
        const Value rotated = program_.hadamard(slot_++, x, floats(WIDTH), 128, false);
        const Value qkv = norm(linear(rotated, CHANNELS), CHANNELS);
        const Value alpha = norm(linear(x, 4), 4), beta = norm(linear(x, 4), 4);
        const DeltaNet net{2, 40, 1e-6f, floats(4 * CHANNELS), {-0.01f, -0.1f, -1, -50}, floats(4)};
        const Value mixed = program_.delta_net(slot_++, qkv, alpha, beta, net);
        const Value reordered = program_.heads(slot_++, mixed, HEAD, {0, 2, 1, 3});
        return program_.gate(slot_++, reordered, x, Activation::SIGMOID);
    }

    const FormatKernels& format_;
    Program program_;
    Pool pool_{DIGEST_THREADS};
    std::mt19937 random_;
    std::deque<std::vector<uint8_t>> memory_;
    std::optional<Value> logits_;
    int slot_ = 0;
};

}  // namespace

int main() {
    std::mt19937 random;
    for (int grid = 0; grid < GRID_COUNT; ++grid) {  // an entry of IQ3 has only low nibbles
        for (uint32_t& entry : GRIDS[grid])
            entry = random() & (grid < IQ3_XXS_GRID ? 0x11111111 : 0x07070707);
    }
    for (const Tier* tier : usable_tiers()) {
        for (int i = 0; i < tier->format_count; ++i) {
            const unsigned long long digest = Layer(*tier, tier->formats[i]).digest();
            std::printf("%s %s %016llx\n", tier->exact_name, tier->formats[i].name, digest);
        }
    }
}

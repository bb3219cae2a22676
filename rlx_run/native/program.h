// A list of operations, built once, that runs a ragged batch of tokens in one call.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "matrix.h"

namespace rlx {

// The tokens that a journal holds.
constexpr int MOST_TENTATIVE = 15;

// The vectors of a picture, which stand in the places of some tokens.
struct Insert {
    int start, count, width;
    const float* rows;
};

// What pictures change in a sequence.
struct Layout {
    static constexpr int AXES = 3;

    std::vector<Insert> inserts{};
    // Where each of the first tokens is on each axis, for a Rope that has `axes`. Any later one is
    // at its position plus `drift`.
    std::span<const int32_t> places{};
    int drift = 0;
    bool sees_ahead =
        false;  // In a layer with a window, a picture's token sees its later ones too.

    int place(int position, int axis) const {
        const size_t at = size_t(position) * AXES + axis;
        return at < places.size() ? places[at] : position + drift;
    }
    const Insert* insert_at(int position) const {
        for (const Insert& one : inserts)
            if (position >= one.start && position - one.start < one.count) return &one;
        return nullptr;
    }
};

// Consecutive tokens of one sequence. Logits are wanted for the last `wanted` of them.
struct Span {
    std::vector<int32_t> tokens;
    int start, wanted;
    std::vector<uint8_t*> pages;
    // The state of the recurrent layers, and then their journal. The state first takes in
    // `replayed` tokens of the journal. The span's last `tentative` go there, and not to the state.
    uint8_t* state = nullptr;
    int replayed = 0, tentative = 0;
    // For the layers with a sliding window. They are null behind it.
    std::vector<uint8_t*> window_pages{};
    int second = 0;  // in a pair of texts, the position at which the second begins
    Layout layout{};
};

// Rows that a step takes from its caller, and rows besides its result that it hands back.
struct Exchange {
    std::span<const float> given{};
    std::span<float> emitted{};
    // A step may be run in pieces, in their order and with no other step between them.
    int piece = 0, pieces = 1;
};

// What picks a token's row of a table.
enum class Lookup { TOKEN, POSITION, SEGMENT };

struct Rope {
    std::vector<double> turns;  // of each pair of a head, from one position to the next
    double magnitude;
    bool interleaved;
    int unrotated = 0;  // elements at the end of a head, which are in no pair
    int shift = 0;      // is added to each position
    // The magnitude is multiplied by 1 + growth * ln(1 + the whole periods in the position).
    double growth = 0;
    int period = 1;
    std::vector<int> axes{};  // of Layout::places, for each pair. With none, it turns by position
    int lag = 0;              // A token then has the place of the one so far before it, plus this.

    bool operator==(const Rope&) const = default;
};

struct Attention {
    int head_dim;
    bool is_q8;
    int window = 0;         // a query sees only positions that are nearer than this, unless it is 0
    float scale = 0;        // of the scores, or 0 for the usual one
    bool is_causal = true;  // or each token sees its whole span, which no later step continues
    std::vector<float> sinks{};  // for each head, one more score, which has no value
    // For each head, a term for the score at each distance. The middle one is for 0.
    std::vector<float> biases{};
};

// Picks rows of a table by hashing a token with those before it. Each longer n-gram has its own
// share of the heads.
struct Ngrams {
    std::vector<uint64_t> multipliers;     // for the token itself, and then for each earlier one
    std::vector<uint64_t> sizes, offsets;  // of each head's rows
    uint64_t end_token;  // stands for itself and all before it, and for those before the first
};

struct DeltaNet {
    int key_heads, key_dim;
    float epsilon;
    std::vector<float> convolution;              // the taps of each channel
    std::vector<float> log_decays, step_biases;  // of each value head; the first are at most 0
};

// An operation on some columns of one token's row.
using ColumnsOp = std::function<void(int token, int first, int count)>;

// The operations that a shared job applies to the columns that it has just written. On their own
// they would cost a barrier each or, in decoding, leave all but one thread idle.
struct Epilogue {
    int widest;   // the job can write its columns in runs of this many, or of any divisor
    int run = 1;  // what the operations need
    std::vector<ColumnsOp> operations{};

    void apply(int token, int first, int count) const {
        for (const ColumnsOp& operation : operations) operation(token, first, count);
    }
};

// An activation: a row for each token of a step, or only for each wanted one. Values that are not
// live together may share a slot.
struct Value {
    int slot, width;
    bool wanted_only;
    const FormatKernels* quantized_for = nullptr;
    Epilogue* epilogue = nullptr;  // of the job that writes it
    int routes = 0;                // if not 0, each token has a row for each of so many experts
    // An odd number of cache lines, so that neighbouring rows do not compete for one cache set.
    size_t stride = round_up(bytes(), 64) | 64;

    // Whether it has a row of floats for each of the other's tokens, and as wide.
    bool fits(const Value& other) const {
        return !quantized_for && !routes && width == other.width &&
               wanted_only == other.wanted_only;
    }
    size_t bytes() const {
        if (!quantized_for) return round_up(width, WIDE_TILE_ROWS) * sizeof(float);
        return size_t(width / quantized_for->block_weights) * quantized_for->activation_bytes;
    }
};

struct Projection {
    Value x;
    std::vector<Matrix> weights;  // one, or if x is routed, one for each expert
    std::vector<float> bias{};    // for each of their rows, if there is one
};

// Sparse attention sees the best blocks of this many positions, and those after the last whole one.
constexpr int INDEX_BLOCK = 4;

// A block's score is the sum of the positive products of its key with the heads of a query.
struct Index {
    Value queries, keys;  // A block has the key of its last token.
    int blocks;           // that a token sees
};

// Memory that starts on a cache line, only grows, and forgets its contents when it does.
class Buffer {
  public:
    uint8_t* data() const { return memory_.get() + -uintptr_t(memory_.get()) % 64; }
    void reserve(size_t size) {
        if (size <= size_) return;
        memory_.reset(), size_ = 0;
        memory_.reset(new uint8_t[size + size / 8 + 64]), size_ = size + size / 8;
    }

  private:
    std::unique_ptr<uint8_t[]> memory_;
    size_t size_ = 0;
};

// Each method that returns a Value appends an operation, which writes to the slot given. `norm`,
// `rope` and `gate` may write over their input. Where slots allow it, the first two, a gate of x by
// itself and `quantize` become the epilogue of the product or the attention before them.
class Program {
  public:
    explicit Program(const Tier& tier) : tier_(tier) {}
    Program(const Program&) = delete;

    const Tier& tier() const { return tier_; }
    size_t page_bytes() const { return page_bytes_; }
    size_t window_page_bytes() const { return window_page_bytes_; }
    size_t state_bytes() const { return state_bytes_; }
    size_t journal_bytes() const { return journal_bytes_; }
    // The time spent in each operation so far.
    const std::vector<double>& seconds() const { return seconds_; }

    Value embed(int slot, Matrix table, float scale = 1, Lookup by = Lookup::TOKEN);
    // The rows of `Exchange::given`, and the copying of x to `Exchange::emitted`.
    Value given(int slot, int width);
    Value emit(Value x);
    // Writes the rows of each span's inserts over those of x.
    Value splice(Value x);
    Value clamp(int slot, Value x, float low, float high);
    Value concat(int slot, Value x, Value y);
    Value select(int slot, Value x);
    // For each wanted token, the mean of its span's rows, or else the first of them.
    Value pool(int slot, Value x, bool is_mean);
    // Takes the heads of `size` elements that `order` lists.
    Value heads(int slot, Value x, int size, std::vector<int> order);
    Value gate(int slot, Value x, Value gate, Activation activation);
    Value add(int slot, Value x, Value y, float scale = 1);
    // cap * tanh(x / cap), written over x.
    Value soft_cap(Value x, float cap);
    // Transforms each run of `block` elements, and multiplies by `signs` before or after that.
    Value hadamard(int slot, Value x, std::vector<float> signs, int block, bool signs_last);
    // Normalizes each `run` of elements, by default weight.size(). With a bias, it is a LayerNorm.
    Value norm(int slot, Value x, std::vector<float> weight, float epsilon,
               std::vector<float> bias = {}, int run = 0);
    Value quantize(int slot, Value x, Matrix weight);
    // activation(gate) * product + residual, with whichever parts are given. If it
    // `joins_last`, it runs at once with the product before it, whose slots it must not touch.
    Value matmul(int slot, const Projection& product, const std::optional<Projection>& gate,
                 std::optional<Value> residual, bool joins_last = false,
                 Activation activation = Activation::SILU);
    // Copies each row of x for the `used` experts with its best scores. Their weights are the
    // softmax of all the scores or, if it `rescales`, of theirs alone. They last until the next.
    Value route(int slot, Value x, Value scores, int used, bool rescales);
    // Adds each token's routed rows to its residual, with their weights, from the best expert on.
    Value mix(int slot, Value x, std::optional<Value> residual);
    Value rope(int slot, Value x, const Rope& rope);
    Value attention(int slot, Value queries, Value keys, Value values, const Attention& settings,
                    std::optional<Index> index = {});
    // Attends to the keys and values of an earlier attention. The first has the number 0.
    Value attend_again(int slot, Value queries, size_t number);
    Value delta_net(int slot, Value qkv, Value alpha, Value beta, const DeltaNet& net);

    // The sum of the runs of `size` elements.
    Value fold(int slot, Value x, int size);
    // A run for each gate: scale * sigmoid(gate) * x, added to the same run of any residual.
    Value spread(int slot, Value x, Value gates, float scale, std::optional<Value> residual);
    // For each run, the signed square root of the product of x and y over the root of `size`.
    Value likeness(int slot, Value x, Value y, int size);

    // Each token's id plus one.
    Value token_ids(int slot);
    // Joins the rows of `length` tokens that lie `step` apart and end with this one. It owns a
    // state in each sequence. Before the first token, the rows are zeros.
    Value history(int slot, Value x, int length, int step);
    // The silu of the sum of a history's rows, each multiplied by its own run of `taps`.
    Value convolve(int slot, Value history, int length, std::vector<float> taps);
    // Takes a history of `token_ids`. The table may come in parts of one height.
    Value ngrams(int slot, Value ids, std::vector<Matrix> table, Ngrams hashing);

    // Writes the wanted rows of `result` to `out`. False if a value was not finite on the way.
    bool run(Pool& pool, const std::vector<Span>& spans, Value result, float* out, size_t size,
             Exchange exchange = {});

  private:
    struct Token {
        const Span* span;
        int position;
        int row;  // among all tokens
    };
    struct alignas(64) Worker {
        Buffer scratch;
        uint64_t batch = 0;  // that its scratch has tables for
    };
    // The cosines and then the sines for each token of this step.
    struct RotationTable {
        Rope rope;
        std::vector<float> rows;
    };
    // Where an attention keeps its keys and values in a page. Those of any index follow them.
    struct Cache {
        Attention settings;
        int kv_heads;
        size_t base, head_bytes;
        std::optional<Index> index;

        bool slides() const { return settings.window && settings.is_causal; }
        size_t index_at() const { return base + kv_heads * head_bytes; }
        const std::vector<uint8_t*>& pages(const Span& span) const {
            return slides() ? span.window_pages : span.pages;
        }
    };
    using Blocks = std::vector<int32_t>;

    struct Choice {
        int expert;
        float weight;
        int row = 0;  // of a routed value
    };

    struct Matmul;

    void multiply_together(std::vector<Matmul>& group);
    void multiply(const Matmul& matmul, int task, Worker& worker);
    void choose_experts(Value scores, int used, bool rescales);
    Value append(Value out, std::function<void()> operation);
    // `used` has the slots that the operation reads or writes. It extends the last job, or starts
    // one.
    Value append_job(Value out, std::set<int> used, bool extends, std::function<void()> operation);
    // For an operation that treats each `run` of the columns of x alone.
    Value append_columns(Value out, Value x, int run, ColumnsOp operation);
    Epilogue* new_epilogue(int widest) { return &epilogues_.emplace_back(Epilogue{widest}); }
    const std::vector<Token>& tokens(Value value) const { return tokens_[value.wanted_only]; }
    size_t row_count(Value value) const { return tokens(value).size() * std::max(value.routes, 1); }
    Rows rows(Value value) const { return {slots_[value.slot].data(), value.stride}; }
    float* row(Value value, size_t index) const {
        return reinterpret_cast<float*>(slots_[value.slot].data() + index * value.stride);
    }
    void for_each_row(Value value, const std::function<void(int)>& body);
    void reserve_scratch(size_t size);
    void check(bool finite) {
        if (!finite) finite_ = false;
    }
    void fill(RotationTable& table);
    void store_head(const float* key, const float* value, int dims, bool is_q8, int slot,
                    uint8_t* head);
    // `fresh` has this step's keys and values, unless they are stored already.
    Value attend(int slot, Value queries, const Cache& cache, std::vector<Value> fresh);
    // For each query's token, the blocks that it sees in their order, or none if it sees them all.
    std::vector<Blocks> choose_blocks(const Cache& cache);
    // Copies some blocks of one head into pages of their own, which follow each other from `to` on.
    static std::vector<uint8_t*> gather_blocks(const Cache& cache, const Span& span, int head,
                                               const Blocks& blocks, uint8_t* to);

    const Tier& tier_;
    std::vector<std::function<void()>> operations_;
    std::vector<Value> outputs_;
    std::vector<double> seconds_;
    std::deque<RotationTable> rotations_;
    std::deque<Cache> caches_;
    std::deque<Epilogue> epilogues_;
    // The last job, while nothing that runs on its own has come after it.
    std::set<int> job_slots_;
    std::set<Epilogue*> job_epilogues_;
    std::shared_ptr<std::vector<Matmul>> last_group_;
    size_t page_bytes_ = 0, window_page_bytes_ = 0, state_bytes_ = 0, journal_bytes_ = 0;
    int vocabulary_ = INT32_MAX, positions_ = INT32_MAX, widest_window_ = 0;

    // The step that is running.
    Pool* pool_ = nullptr;
    Exchange exchange_;
    int spans_ = 0;                   // that have tokens
    std::vector<Token> tokens_[2];    // all of them, and the wanted ones
    std::vector<Choice> choices_;     // of each token, from its best expert on
    std::vector<int> expert_starts_;  // the first routed row of each, and then the end
    std::vector<Buffer> slots_;
    std::vector<Worker> workers_;
    uint64_t next_batch_ = 1;  // of tokens, among all that matrix operations hand out
    std::atomic<bool> finite_ = true;
};

}  // namespace rlx

// The delta net operation. One task takes a key head of one sequence, with the value heads that
// share it, through the step's tokens in order. So its state stays in cache, and the bits do not
// depend on where a step ends.
#include <algorithm>

#include "portable_math.h"
#include "program.h"

namespace rlx {
namespace {

// A state that decays by more than e to this power is forgotten, and so never becomes subnormal.
constexpr double FORGOTTEN = -40;

// What one key head reads of a token is a row: its query, key and values, each padded to whole
// strips, and then the alpha and beta of each value. Its state is the strips of each value head,
// and then the channels of the last tokens, for the convolution.
struct Offsets {
    int key_heads, key_dim, sharers, value_dim, taps;
    size_t key_room = round_up(key_dim, TILE_ROWS), value_room = round_up(value_dim, TILE_ROWS);
    size_t channels = 2 * key_room + sharers * value_room;
    size_t row = channels + round_up(2 * sharers, 16);
    size_t strip = key_dim * TILE_ROWS, strips = sharers * value_room * key_dim;
    size_t state = strips + (taps - 1) * channels, journal = MOST_TENTATIVE * row;

    // Calls copy(from, to, count) for each run of a head's channels, in the model's order and ours.
    template <class Copy>
    void for_each_run(int head, Copy copy) const {
        copy(head * key_dim, 0, key_dim);
        copy((key_heads + head) * key_dim, key_room, key_dim);
        for (int i = 0; i < sharers; ++i) {
            copy(2 * key_heads * key_dim + value_head(head, i) * value_dim, value_at(i), value_dim);
        }
    }
    int value_head(int head, int sharer) const { return head + sharer * key_heads; }
    size_t value_at(int sharer) const { return 2 * key_room + sharer * value_room; }
};

// For each key head and tap, the weights of its channels.
std::vector<float> regrouped(const std::vector<float>& convolution, const Offsets& at) {
    std::vector<float> weights(at.key_heads * at.taps * at.channels);
    for (int head = 0; head < at.key_heads; ++head) {
        at.for_each_run(head, [&](size_t from, size_t to, int count) {
            for (int i = 0; i < count * at.taps; ++i) {
                weights[(head * at.taps + i % at.taps) * at.channels + to + i / at.taps] =
                    convolution[from * at.taps + i];
            }
        });
    }
    return weights;
}

double softplus(double x) {
    return std::max(x, 0.0) + portable_log(1 + portable_exp(-std::abs(x)));
}

// Turns a value head's alpha and beta into its decay and its rate. False if they are not finite.
bool to_gates(float* pair, double log_decay, double step_bias) {
    if (!std::isfinite(pair[0]) || !std::isfinite(pair[1])) return pair[0] = pair[1] = 0, false;
    const double exponent = log_decay * softplus(pair[0] + step_bias);
    pair[0] = exponent < FORGOTTEN ? 0 : float(portable_exp(exponent));
    pair[1] = float(portable_sigmoid(pair[1]));
    return true;
}

}  // namespace

Value Program::delta_net(int slot, Value qkv, Value alpha, Value beta, const DeltaNet& net) {
    for (Value x : {qkv, alpha, beta})
        require(!x.quantized_for && !x.wanted_only, "a delta net takes all rows, as floats");
    const int heads = alpha.width, width = qkv.width - 2 * net.key_heads * net.key_dim;
    require(net.key_heads > 0 && net.key_dim > 0 && width > 0 && width % heads == 0 &&
                heads % net.key_heads == 0 && beta.width == heads &&
                net.log_decays.size() == size_t(heads) && net.step_biases.size() == size_t(heads) &&
                !net.convolution.empty() && net.convolution.size() % qkv.width == 0,
            "bad sizes for a delta net");
    const Offsets at{net.key_heads, net.key_dim, heads / net.key_heads, width / heads,
                     int(net.convolution.size() / qkv.width)};
    const size_t state_at = state_bytes_, journal_at = journal_bytes_;
    state_bytes_ += sizeof(float) * at.key_heads * at.state;
    journal_bytes_ += sizeof(float) * at.key_heads * at.journal;
    const Value out{slot, width, false};

    // An RMS norm with these gives keys a length of 1, and queries a length of 1 / sqrt(key_dim).
    const std::vector<float> key_scale(at.key_dim, 1 / std::sqrt(float(at.key_dim)));
    const std::vector<float> query_scale(at.key_dim, 1 / float(at.key_dim));
    const float epsilon = net.epsilon / float(at.key_dim);

    auto run_head = [=, this, weights = regrouped(net.convolution, at), log_decays = net.log_decays,
                     step_biases = net.step_biases](const Token& first, int head, float* scratch) {
        const Span& span = *first.span;
        const int past = at.taps - 1, count = span.replayed + int(span.tokens.size());
        const int settled = count - span.tentative;
        float* const state = reinterpret_cast<float*>(span.state + state_at) + head * at.state;
        float* const journal =
            reinterpret_cast<float*>(span.state + state_bytes_ + journal_at) + head * at.journal;
        const auto input = [&](int token) { return scratch + at.strip + (past + token) * at.row; };
        const auto history = [&](int token) { return state + at.strips + token * at.channels; };

        // The inputs: those that the convolution remembers, the journal's, and this step's.
        if (span.start == 0) std::fill_n(state, at.state, 0.0f);
        for (int t = 0; t < past; ++t) std::copy_n(history(t), at.channels, input(t - past));
        std::copy_n(journal, span.replayed * at.row, input(0));
        for (int t = span.replayed, token = first.row; t < count; ++t, ++token) {
            std::fill_n(input(t), at.row, 0.0f);
            at.for_each_run(head, [&](size_t from, size_t to, int size) {
                std::copy_n(row(qkv, token) + from, size, input(t) + to);
            });
            for (int i = 0; i < at.sharers; ++i) {
                input(t)[at.channels + 2 * i] = row(alpha, token)[at.value_head(head, i)];
                input(t)[at.channels + 2 * i + 1] = row(beta, token)[at.value_head(head, i)];
            }
        }
        for (int t = 0; t < past; ++t)
            std::copy_n(input(settled - past + t), at.channels, history(t));
        std::copy_n(input(settled), span.tentative * at.row, journal);

        // Each token's query, key and values replace the oldest row that they are made from.
        for (int t = 0; t < count; ++t) {
            float *query = input(t - past), *key = query + at.key_room;
            tier_.convolve(&weights[head * at.taps * at.channels], at.taps, at.channels, at.row,
                           query);
            check(tier_.norm(query, query_scale.data(), at.key_dim, epsilon, query));
            check(tier_.norm(key, key_scale.data(), at.key_dim, epsilon, key));
            for (int i = 0; i < at.sharers; ++i) {
                const int j = at.value_head(head, i);
                check(to_gates(input(t) + at.channels + 2 * i, log_decays[j], step_biases[j]));
            }
        }

        float* strip = state;
        for (int i = 0; i < at.sharers; ++i) {
            for (int column = 0; column < at.value_dim; column += TILE_ROWS, strip += at.strip) {
                for (int t = 0; t < count; ++t) {  // tentative tokens leave the strip as it is
                    const float *query = input(t - past), *gates = input(t) + at.channels + 2 * i;
                    float result[TILE_ROWS];
                    tier_.delta_rule({t <= settled ? strip : scratch, t < settled ? strip : scratch,
                                      at.key_dim, query, query + at.key_room,
                                      query + at.value_at(i) + column, gates[0], gates[1], result});
                    if (t < span.replayed) continue;
                    std::copy_n(result, std::min(TILE_ROWS, at.value_dim - column),
                                row(out, first.row + t - span.replayed) +
                                    at.value_head(head, i) * at.value_dim + column);
                }
            }
        }
    };

    return append(out, [=, this] {
        std::vector<Token> firsts;
        size_t longest = 0;
        for (const Token& token : tokens(out)) {
            if (token.position == token.span->start) firsts.push_back(token);
            longest = std::max(longest, token.span->tokens.size());
        }
        reserve_scratch(sizeof(float) * (at.strip + (at.taps + MOST_TENTATIVE + longest) * at.row));
        pool_->run(int(firsts.size()) * at.key_heads, 1, [&](int index, int worker) {
            run_head(firsts[index / at.key_heads], index % at.key_heads,
                     reinterpret_cast<float*>(workers_[worker].scratch.data()));
        });
    });
}

}  // namespace rlx

// A mixture of experts: each token's row goes to the experts that it chooses, and comes back mixed.
// In between, the copies are sorted by expert, so that each expert is one ordinary product.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "portable_math.h"
#include "program.h"

namespace rlx {

void Program::choose_experts(Value scores, int used, bool rescales) {
    choices_.assign(tokens(scores).size() * used, {});
    for_each_row(scores, [&](int token) {
        const float* score = row(scores, token);
        if (!std::all_of(score, score + scores.width, [](float x) { return std::isfinite(x); }))
            return check(false);
        const std::vector<int32_t> best = top_k(score, scores.width, used);
        const auto weight = [&](int e) { return portable_exp(double(score[e]) - score[best[0]]); };
        double total = 0;
        for (int i = 0; i < (rescales ? used : scores.width); ++i)
            total += weight(rescales ? best[i] : i);
        for (int i = 0; i < used; ++i)
            choices_[token * used + i] = {best[i], float(weight(best[i]) / total)};
    });
    // A counting sort, from the back, which turns each expert's end into its start.
    expert_starts_.assign(scores.width + 1, 0);
    for (const Choice& choice : choices_) ++expert_starts_[choice.expert];
    std::partial_sum(expert_starts_.begin(), expert_starts_.end(), expert_starts_.begin());
    for (auto choice = choices_.rbegin(); choice != choices_.rend(); ++choice)
        choice->row = --expert_starts_[choice->expert];
}

Value Program::route(int slot, Value x, Value scores, int used, bool rescales) {
    require(!x.routes && !scores.routes && !scores.quantized_for && used > 0 &&
                used <= scores.width && x.wanted_only == scores.wanted_only,
            "bad scores for routing");
    const Value out{slot, x.width, x.wanted_only, x.quantized_for, nullptr, used};
    return append(out, [=, this] {
        choose_experts(scores, used, rescales);
        for_each_row(x, [&](int token) {
            for (int i = 0; i < used; ++i)
                memcpy(row(out, choices_[token * used + i].row), row(x, token), x.bytes());
        });
    });
}

Value Program::mix(int slot, Value x, std::optional<Value> residual) {
    require(x.routes && !x.quantized_for && (!residual || residual->fits(x)),
            "mix takes the results of experts, as floats");
    const Value out{slot, x.width, x.wanted_only};
    return append(out, [=, this] {
        for_each_row(out, [&](int token) {
            float* sums = row(out, token);
            residual ? std::copy_n(row(*residual, token), x.width, sums)
                     : std::fill_n(sums, x.width, 0.0f);
            for (int i = 0; i < x.routes; ++i) {
                const Choice choice = choices_[token * x.routes + i];
                const float* result = row(x, choice.row);
                for (int at = 0, end = x.width; at < end; ++at)
                    sums[at] += choice.weight * result[at];
            }
        });
    });
}

}  // namespace rlx

// Drawing a token from logits. The sums run in one order, and so agree on every processor.
#pragma once

#include <numeric>
#include <vector>

#include "matrix.h"
#include "portable_math.h"

namespace rlx {

struct Draw {
    const Tier* tier;
    const float* logits;
    int32_t size;
    float scale;  // one over the temperature
    int32_t top_k;
    double top_p;
    float min_p;
    double coin;  // in [0, 1)

    int32_t token() const {
        std::vector<int32_t> ids;  // of the candidates; empty while all tokens are
        std::vector<float> best;
        const float* candidates = logits;
        int32_t count = size;
        if (0 < top_k && top_k < size) {
            ids = rlx::top_k(logits, size, top_k), best = gather(logits, ids);
            candidates = best.data(), count = top_k;
        }
        std::vector<float> weights(round_up(count, TILE_ROWS));
        std::copy_n(candidates, count, weights.data());
        const double total = tier->exponentiate(weights.data(), count, scale);
        weights.resize(count);
        if (top_p < 1) {
            const std::vector<int32_t> kept = nucleus(candidates, weights, top_p * total);
            ids = ids.empty() ? kept : gather(ids.data(), kept);
            weights = gather(weights.data(), kept);
        }
        for (float& weight : weights)
            weight = weight < min_p ? 0 : weight;  // the likeliest weighs 1

        const double target = coin * std::accumulate(weights.begin(), weights.end(), 0.0);
        size_t place = 0;
        for (double sum = weights[0]; sum <= target && place + 1 < weights.size();)
            sum += weights[++place];
        return ids.empty() ? int32_t(place) : ids[place];
    }

  private:
    template <class T>
    static std::vector<T> gather(const T* values, const std::vector<int32_t>& places) {
        std::vector<T> found;
        for (int32_t place : places) found.push_back(values[place]);
        return found;
    }

    // The fewest likeliest places whose weights reach `mass`, found without sorting them all.
    static std::vector<int32_t> nucleus(const float* logits, const std::vector<float>& weights,
                                        double mass) {
        for (size_t guess = 64;; guess = std::min(8 * guess, weights.size())) {
            std::vector<int32_t> places =
                rlx::top_k(logits, int32_t(weights.size()), int32_t(guess));
            double sum = 0;
            for (size_t i = 0; i < places.size(); ++i) {
                if ((sum += weights[places[i]]) >= mass) return places.resize(i + 1), places;
            }
            if (guess >= weights.size()) return places;
        }
    }
};

}  // namespace rlx

// Functions that libm computes differently from one system to the next, from +, * and / alone.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace rlx {

// x is positive and finite.
inline double portable_log(double x) {
    int twos;
    const double mantissa = 2 * std::frexp(x, &twos);  // in [1, 2)
    const double ratio = (mantissa - 1) / (mantissa + 1);
    double series = 0;
    for (int odd = 35; odd > 0; odd -= 2) series = series * ratio * ratio + 1.0 / odd;
    return 2 * ratio * series + (twos - 1) * 0.6931471805599453;
}

// x is at most 0. Results below 1e-304 are 0.
inline double portable_exp(double x) {
    if (x < -700) return 0;
    const double twos = std::floor(x / 0.6931471805599453 + 0.5);
    const double rest = x - twos * 0.6931471805599453;
    double series = 1;
    for (int n = 10; n > 0; --n) series = 1 + series * (rest * (1.0 / n));
    return std::ldexp(series, int(twos));
}

inline double portable_sigmoid(double x) {
    const double small = portable_exp(-std::abs(x));
    return (x < 0 ? small : 1) / (1 + small);
}

struct Rotation {
    double cos, sin;
};

// The angle is in whole turns, which makes reducing it exact.
inline Rotation portable_rotation(double turns) {
    const double quarters = std::floor(4 * turns + 0.5);
    const double x = (turns - quarters / 4) * 6.283185307179586;
    double cos = 1, sin = 1;
    for (int n = 14; n > 0; n -= 2) {
        cos = 1 - cos * (x * x * (1.0 / (n * (n - 1))));
        sin = 1 - sin * (x * x * (1.0 / (n * (n + 1))));
    }
    sin *= x;
    const Rotation by_quarter[] = {{cos, sin}, {-sin, cos}, {-cos, -sin}, {sin, -cos}};
    return by_quarter[int64_t(quarters) & 3];
}

// The places of the k largest values, largest first, and the lower place first among equals.
inline std::vector<int32_t> top_k(const float* values, int32_t size, int32_t k) {
    const auto before = [values](int32_t a, int32_t b) {
        return values[a] > values[b] || (values[a] == values[b] && a < b);
    };
    std::vector<int32_t> best;
    if ((k = std::min(k, size)) <= 0) return best;
    const auto keep_best = [&] {
        std::nth_element(best.begin(), best.begin() + k - 1, best.end(), before);
        best.resize(k);
    };
    for (int32_t i = 0; i < k; ++i) best.push_back(i);
    keep_best();
    float bar = values[best.back()];
    for (int32_t i = k; i < size; ++i) {
        if (!(values[i] > bar)) continue;
        best.push_back(i);
        if (best.size() == 2 * size_t(k)) keep_best(), bar = values[best.back()];
    }
    keep_best();
    std::sort(best.begin(), best.end(), before);
    return best;
}

}  // namespace rlx

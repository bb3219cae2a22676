// Operations on a residual of several streams, which lie side by side in a row.
#include <algorithm>
#include <cmath>

#include "portable_math.h"
#include "program.h"

namespace rlx {

Value Program::fold(int slot, Value x, int size) {
    require(!x.quantized_for && size > 0 && x.width % size == 0, "bad size for folding");
    const Value out{slot, size, x.wanted_only};
    return append(out, [=, this] {
        for_each_row(x, [&](int token) {
            float* sums = row(out, token);
            std::copy_n(row(x, token), size, sums);
            for (int at = size; at < x.width; at += size)
                std::transform(sums, sums + size, row(x, token) + at, sums, std::plus());
        });
    });
}

Value Program::spread(int slot, Value x, Value gates, float scale, std::optional<Value> residual) {
    const Value out{slot, x.width * gates.width, x.wanted_only};
    require(!x.quantized_for && !gates.quantized_for && x.wanted_only == gates.wanted_only &&
                (!residual || residual->fits(out)),
            "streams of the wrong shape");
    return append(out, [=, this] {
        for_each_row(out, [&](int token) {
            for (int stream = 0, size = x.width; stream < gates.width; ++stream) {
                const float gate = row(gates, token)[stream], *from = row(x, token);
                if (!std::isfinite(gate)) return check(false);
                const float weight = scale * float(portable_sigmoid(gate));
                float* to = row(out, token) + stream * size;
                for (int i = 0; i < size; ++i) to[i] = weight * from[i];
                if (residual)
                    std::transform(to, to + size, row(*residual, token) + stream * size, to,
                                   std::plus());
            }
        });
    });
}

Value Program::likeness(int slot, Value x, Value y, int size) {
    require(x.fits(y) && y.fits(x) && size > 0 && x.width % size == 0, "bad streams to compare");
    const Value out{slot, x.width / size, x.wanted_only};
    return append(out, [=, this] {
        for_each_row(x, [&](int token) {
            for (int stream = 0; stream < out.width; ++stream) {
                const float *a = row(x, token) + stream * size, *b = row(y, token) + stream * size;
                double sum = 0;
                for (int i = 0; i < size; ++i) sum += double(a[i]) * b[i];
                const double root = std::sqrt(std::max(std::abs(sum) / std::sqrt(size), 1e-6));
                row(out, token)[stream] = float(sum == 0 ? 0 : std::copysign(root, sum));
            }
        });
    });
}

}  // namespace rlx

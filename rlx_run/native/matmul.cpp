// The matrix operation: shares tiles among threads, and finishes each while it is still in cache.
#include <algorithm>
#include <utility>

#include "program.h"

namespace rlx {

uint32_t GRIDS[GRID_COUNT][MOST_GRID_ENTRIES];

// How a product is cut into tasks, each some rows for one batch of tokens.
struct Cut {
    int tokens, rows;
};

// A Projection, for one of its matrices.
struct Factors {
    Value x;
    Matrix weight;
    std::vector<float> bias{};

    Factors(const Projection& all, size_t index) : x(all.x), weight(all.weights[index]) {
        if (all.bias.empty()) return;
        bias.resize(round_up(weight.rows, WIDE_TILE_ROWS));
        std::copy_n(&all.bias[index * weight.rows], weight.rows, bias.data());
    }
};

namespace {

// Fewer weights than this cost less than claiming them.
constexpr size_t WEIGHT_BYTES_PER_SHARE = 32768;
// Enough rows to repay the tables that `multiply_batch` builds, and few enough to stay in cache.
constexpr int MOST_BATCH_ROWS = 1024;
// A matrix with so few columns, such as an adapter's, has too little work in one tile for a task.
constexpr int NARROW_COLUMNS = 64, NARROW_ROWS = 256, NARROW_TOKENS = 24;
// Many tokens of floats outgrow the cache, so a task takes only some, in whole runs of any tier's
// kernel. It then takes more rows, which makes longer writes, while each thread has enough tasks.
constexpr int FLOAT_TOKENS = 192, FLOAT_RUN = 12, FLOAT_ROWS = 128, TASKS_A_THREAD = 8;
// An epilogue may make tasks this tall. Taller ones would not share out evenly among many threads.
constexpr int WIDEST_EPILOGUE = 128;

// Whether so many tokens fill enough lanes for `multiply_batch` to be the faster kernel.
bool batches(const Tier& tier, const Matrix& weight, int tokens) {
    return weight.format->multiply_batch && 4 * tokens >= 3 * tier.batch_tokens;
}

Cut cut(const Tier& tier, const Matrix& one, const Matrix& other, int run, int tokens,
        int threads) {
    const int tile = std::max({TILE_ROWS, one.format->tile_rows, other.format->tile_rows, run});
    if (one.columns <= NARROW_COLUMNS && !one.format->quantize)
        return {std::min(tokens, NARROW_TOKENS), int(round_up(NARROW_ROWS, tile))};
    // Each task would lay out its rows again, if they were left in their file.
    const auto is_floats = [](const Matrix& m) { return m.tiled && !m.format->quantize; };
    if (tokens > FLOAT_TOKENS && is_floats(one) && is_floats(other)) {
        const int parts = (tokens + FLOAT_TOKENS - 1) / FLOAT_TOKENS;
        const int rows = std::clamp(one.rows * parts / (TASKS_A_THREAD * threads), 1, FLOAT_ROWS);
        return {int(round_up((tokens + parts - 1) / parts, FLOAT_RUN)), int(round_up(rows, tile))};
    }
    if (!batches(tier, one, tokens) && !batches(tier, other, tokens)) return {tokens, tile};
    const int whole_batches = std::max(1, tokens / tier.batch_tokens);
    const int for_each_thread = (one.rows + threads - 1) / threads;
    const size_t rows = std::min<size_t>(size_t(for_each_thread) * whole_batches, MOST_BATCH_ROWS);
    return {tier.batch_tokens, int(round_up(rows, tile))};
}

size_t scratch_bytes(const Matrix& weight, Cut task) {
    const FormatKernels& format = *weight.format;
    const int for_batches = format.multiply_batch ? format.activation_bytes : 0;
    const size_t for_a_token =
        weight.blocks() * std::max(format.table_bytes, for_batches) + 2 * sizeof(float) * task.rows;
    return round_up(weight.blocks() * format.panel_bytes + task.tokens * for_a_token, 64);
}

void add_floats(const float* from, const float* more, int size, float* to) {
    for (int i = 0; i < size; ++i) to[i] = from[i] + more[i];
}

}  // namespace

// One product, and how the running step shares it out.
struct Program::Matmul {
    Factors product;
    std::optional<Factors> gate;
    Activation activation;
    std::optional<Value> residual;
    Value out;
    int expert;  // whose rows it takes, if they are routed

    Cut task{};
    int first_token = 0, tokens = 0, down = 0, first_task = 0, tasks = 0;
    size_t sums_bytes = 0, gate_scratch = 0, staging_at = 0;
    uint64_t first_batch = 0;

    const Factors& other() const { return gate ? *gate : product; }
    static bool alike(const Factors& a, const Factors& b) {
        return a.x.slot == b.x.slot && a.weight.format == b.weight.format;
    }
    // Gives each task whole runs of rows, and returns the scratch that a worker needs.
    size_t plan(const Tier& tier, int run, int threads) {
        task = cut(tier, product.weight, other().weight, run, tokens, threads);
        down = (out.width + task.rows - 1) / task.rows;
        tasks = (tokens + task.tokens - 1) / task.tokens * down;
        sums_bytes = sizeof(float) * task.tokens * task.rows;
        gate_scratch = alike(product, other()) ? 0 : scratch_bytes(product.weight, task);
        staging_at = 2 * sums_bytes + gate_scratch + scratch_bytes(other().weight, task);
        return staging_at + std::max(product.weight.staging_bytes(task.rows),
                                     other().weight.staging_bytes(task.rows));
    }
    // Whether the tables that a worker has built for one serve the other.
    bool shares_tables(const Matmul& with) const {
        return !gate && !with.gate && alike(product, with.product) && expert == with.expert &&
               task.tokens == with.task.tokens && task.rows == with.task.rows;
    }
};

Value Program::matmul(int slot, const Projection& product, const std::optional<Projection>& gate,
                      std::optional<Value> residual, bool joins_last, Activation activation) {
    const size_t count = product.weights.size();
    require(count == 1 || (count > 0 && product.x.routes),
            "only routed rows have several matrices");
    const Value out{slot,    product.weights[0].rows,       product.x.wanted_only,
                    nullptr, new_epilogue(WIDEST_EPILOGUE), product.x.routes};
    for (const auto& [x, weights, bias] : {product, gate.value_or(product)}) {
        require(weights.size() == count && x.routes == out.routes, "a gate has other experts");
        require(bias.empty() || bias.size() == count * out.width, "bias of the wrong size");
        for (const Matrix& weight : weights) {
            require(x.width == weight.columns && weight.rows == out.width &&
                        x.wanted_only == out.wanted_only &&
                        x.quantized_for == (weight.format->quantize ? weight.format : nullptr),
                    "activations do not fit the matrix");
        }
    }
    require(!residual || (residual->width == out.width && !residual->quantized_for &&
                          residual->wanted_only == out.wanted_only && !out.routes),
            "residual of the wrong shape");
    require(!joins_last || last_group_, "no product to join");
    if (!joins_last) last_group_ = std::make_shared<std::vector<Matmul>>();
    for (size_t i = 0; i < count; ++i) {
        last_group_->push_back({{product, i}, {}, activation, residual, out, int(i)});
        if (gate) last_group_->back().gate.emplace(*gate, i);
    }
    const std::set<int> used{slot, product.x.slot, (gate ? *gate : product).x.slot,
                             residual.value_or(out).slot};
    if (joins_last) return append_job(out, used, true, [] {});
    return append_job(out, used, false, [this, group = last_group_] { multiply_together(*group); });
}

void Program::multiply_together(std::vector<Matmul>& group) {
    int tasks = 0, grain = INT32_MAX, run = 1;
    std::vector<Matmul*> active;
    for (Matmul& m : group) {
        // The same for all, so that they can share tables.
        run = std::max(run, m.out.epilogue->run);
        m.first_token = m.out.routes ? expert_starts_.at(m.expert) : 0;
        m.tokens = m.out.routes ? expert_starts_.at(m.expert + 1) - m.first_token
                                : int(tokens(m.out).size());
        if (m.tokens > 0) active.push_back(&m);
    }
    const Matmul* last = nullptr;
    for (Matmul* m : active) {
        reserve_scratch(m->plan(tier_, run, pool_->threads()));
        m->first_batch = last && m->shares_tables(*last)
                             ? last->first_batch
                             : std::exchange(next_batch_, next_batch_ + m->tasks / m->down);
        const size_t task_bytes = m->product.weight.row_bytes() * m->task.rows;
        grain = std::min(grain, m->tokens > 1 ? 1 : int(1 + WEIGHT_BYTES_PER_SHARE / task_bytes));
        m->first_task = std::exchange(tasks, tasks + m->tasks), last = m;
    }
    pool_->run(tasks, grain, [&](int number, int worker) {
        const Matmul& m = *std::ranges::upper_bound(active, number, {}, &Matmul::first_task)[-1];
        multiply(m, number - m.first_task, workers_[worker]);
    });
}

void Program::multiply(const Matmul& m, int number, Worker& worker) {
    const int done = number / m.down * m.task.tokens, top = number % m.down * m.task.rows;
    const int first = m.first_token + done, count = std::min(m.task.tokens, m.tokens - done);
    const int height = std::min(m.task.rows, int(round_up(m.out.width, WIDE_TILE_ROWS)) - top);
    const uint64_t batch = m.first_batch + number / m.down;
    const bool new_tokens = std::exchange(worker.batch, batch) != batch;
    uint8_t* const memory = worker.scratch.data();

    const auto sums_of = [&](const Factors& p, size_t sums_at, size_t scratch_at, bool fresh) {
        const FormatKernels& format = *p.weight.format;
        const bool at_once = batches(tier_, p.weight, count);
        const int filled = std::min(height, p.weight.padded_rows() - top);
        const int step = at_once ? filled : format.tile_rows;
        const Rows x{reinterpret_cast<uint8_t*>(row(p.x, first)), rows(p.x).stride};
        const uint8_t* tiles = p.weight.tiles(top, filled, memory + m.staging_at);
        check(tiles);
        for (int at = 0; at < filled && tiles; at += step) {
            const Rows sums{memory + sums_at + at * sizeof(float), height * sizeof(float)};
            (at_once ? format.multiply_batch : format.multiply)(
                {tiles + at * p.weight.row_bytes(), p.weight.blocks(), x, count,
                 memory + 2 * m.sums_bytes + scratch_at, fresh && at == 0, sums, step});
        }
        float* const sums = reinterpret_cast<float*>(memory + sums_at);
        if (const float scale = p.weight.scale; scale != 1)
            for (int i = 0; i < count * height; ++i) sums[i] *= scale;
        for (int t = 0; t < count && !p.bias.empty(); ++t)
            add_floats(sums + t * height, &p.bias[top], height, sums + t * height);
        return sums;
    };
    float* sums = sums_of(m.product, 0, 0, new_tokens);
    if (m.gate) {
        const bool fresh = new_tokens && !Matmul::alike(m.product, *m.gate);
        const float* gates = sums_of(*m.gate, m.sums_bytes, m.gate_scratch, fresh);
        tier_.apply_gate(gates, size_t(count) * height, m.activation, sums);
    }
    for (int t = first; t < first + count; ++t, sums += height) {
        if (m.residual) {
            add_floats(sums, row(*m.residual, t) + top, height, row(m.out, t) + top);
        } else {
            std::copy_n(sums, height, row(m.out, t) + top);
        }
        m.out.epilogue->apply(t, top, std::min(height, m.out.width - top));
    }
}

}  // namespace rlx

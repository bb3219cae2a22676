// The table of kernels that each instruction set exports. Plain data only: this header is compiled
// with every tier's flags, so inline code here could leak one tier's instructions into another.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace rlx {

// Matrices are cut into tiles of this many rows, stored with the rows side by side in vector lanes.
constexpr int TILE_ROWS = 32;
// The tile of a format that gives each row a byte, and not a lane.
constexpr int WIDE_TILE_ROWS = 64;
// The tokens that such a format multiplies at once.
constexpr int TABLE_TOKENS = 4;
// The tile for an F16 matrix of no more rows, such as an adapter's, which padding would double.
constexpr int SHORT_TILE_ROWS = 16;
// A page of keys is one F16 tile, so attention runs on the kernel that multiplies float weights.
constexpr int PAGE_TOKENS = TILE_ROWS;
// The most queries in one attention task. They share each key and value that it reads.
constexpr int QUERY_BLOCK = 24;
constexpr int MAX_HEAD_DIM = 1024;
// The smallest Hadamard transform.
constexpr int HADAMARD_RUN = 16;

// GELU is its approximation by tanh. The exact one is x times the normal distribution's CDF.
// TANH_CDF is what the approximation multiplies by. CLAMPED is gpt-oss's, which also limits what it
// multiplies.
enum class Activation { SIGMOID, SILU, GELU, CDF, EXACT_GELU, CLAMPED, TANH_CDF };

// The grids of the IQ formats, which the caller fills before it uses one. An entry has a nibble for
// each weight, the rank of its level: weight i is in byte i % 4, and from 4 on in its high nibble.
enum Grid { IQ1_GRID, IQ2_XXS_GRID, IQ2_XS_GRID, IQ2_S_GRID, IQ3_XXS_GRID, IQ3_S_GRID, GRID_COUNT };
constexpr int MOST_GRID_ENTRIES = 2048;
extern uint32_t GRIDS[GRID_COUNT][MOST_GRID_ENTRIES];

// Rows of floats, or of quantized activations.
struct Rows {
    uint8_t* data;
    size_t stride;  // in bytes
};

// One tile of weights, or for `multiply_batch` several, times some tokens.
struct Product {
    const uint8_t* tile;
    size_t blocks;  // in a row
    Rows x;
    int tokens;
    uint8_t* scratch;  // as the format asks for, and two floats more for each row of each token
    bool new_tokens;   // or `scratch` is as this format's last product, of the same tokens, left it
    Rows out;
    int rows;
};

struct FormatKernels {
    const char* name;
    int block_weights;
    int block_bytes;
    int tile_rows;
    int activation_bytes;  // for each block of one token; 0 when activations stay floats
    int panel_bytes;       // of scratch for each block
    int table_bytes;       // of scratch for each block of each token
    uint32_t* grid;        // if it has one

    // Lays out `count` rows of a file as one tile. False if a scale is not finite.
    bool (*repack)(const uint8_t* rows, int count, size_t blocks, uint8_t* tile);
    void (*read_row)(const uint8_t* tile, int row, size_t blocks, float* out);
    // False if an activation is not finite.
    bool (*quantize)(const float* x, size_t blocks, uint8_t* out);
    void (*multiply)(const Product& job);
    // Where there is one, it is faster for many tiles times about Tier::batch_tokens, and no more.
    // Its scratch holds the activations of so many tokens.
    void (*multiply_batch)(const Product& job);
};

// Some queries of one sequence that read the same key/value head.
struct AttentionTask {
    int count;
    int head_dim;
    float scale;
    const float* queries[QUERY_BLOCK];
    float* outputs[QUERY_BLOCK];
    // Each query sees the positions from its start up to its length. Both are in rising order.
    int starts[QUERY_BLOCK], lengths[QUERY_BLOCK];
    // Where not null, one more score that has no value, and a term for the score of each position.
    const float *sinks[QUERY_BLOCK], *biases[QUERY_BLOCK];
    uint8_t* const* pages;
    size_t keys, values;  // byte offsets into each page
};

// One token, for a strip of TILE_ROWS values of one head of a delta net:
// updated = decay * state + rate * key (value - decay * state' key)', and out = updated' query.
struct DeltaStep {
    const float* state;
    float* updated;  // which may be `state`
    int key_dim;
    const float *query, *key, *value;
    float decay, rate;
    float* out;
};

// Float rows given to these kernels are readable and writable up to a multiple of TILE_ROWS.
struct Tier {
    const char* name;  // which several share
    const char* exact_name;
    const FormatKernels* formats;
    int format_count;
    const Tier* base;  // has the other formats, if this one lacks some
    int batch_tokens;

    // `norm` and `to_halves` return false on a value that is not finite.
    bool (*norm)(const float* x, const float* weight, int size, float epsilon, float* out);
    void (*center)(const float* x, int size, float* out);  // subtracts the mean
    bool (*to_halves)(const float* x, int size, uint16_t* out);
    // x *= activation(gate)
    void (*apply_gate)(const float* gate, size_t size, Activation activation, float* x);
    // Replaces the first of `taps` rows, `stride` apart, with the silu of their weighted sum.
    void (*convolve)(const float* weights, int taps, size_t channels, size_t stride, float* x);
    void (*delta_rule)(const DeltaStep& step);
    // In place. `size` is a power of two, and at least HADAMARD_RUN.
    void (*hadamard)(float* x, int size);
    // `scratch` holds count * (2 * head_dim + the longest length + 5 * TILE_ROWS) floats.
    void (*attend)(const AttentionTask& task, float* scratch);
    // The same for 8-bit pages, whose heads are whole tiles wide. False on a value not finite.
    bool (*store_q8)(const float* key, const float* value, int dims, int slot, uint8_t* keys,
                     uint8_t* values);
    bool (*attend_q8)(const AttentionTask& task, float* scratch);
    // Replaces x with exp((x - max(x)) * scale), and returns the sum.
    float (*exponentiate)(float* x, int size, float scale);
    // Reads memory as fast as it can be read. The result only keeps the loads from being dropped.
    int32_t (*read_through)(const uint8_t* data, size_t size);
};

extern const Tier PORTABLE_TIER, AVX2_TIER, AVX2_VNNI_TIER, AVX512_BW_TIER, AVX512_TIER,
    AVX512_VBMI_TIER, NEON_TIER;
// Made from NEON_TIER, and so only where the processor has i8mm.
const Tier& neon_i8mm_tier();

}  // namespace rlx

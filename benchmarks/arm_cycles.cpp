// Runs one matrix product between two calls of `mark`, for arm_cycles.py to trace.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "matrix.h"

using namespace rlx;

extern "C" __attribute__((noinline)) void mark() { asm volatile(""); }

// Takes a format and a number of tokens, and prints how many weights it multiplied by activations.
int main(int, char** arguments) {
    const Tier& tier = *usable_tiers()[0];
    const FormatKernels& format = *format_named(&tier, arguments[1]);
    const int wanted = atoi(arguments[2]);
    // As in matmul.cpp, a task is many rows for a few tokens, or else a tile for all of them.
    const bool is_batch = format.multiply_batch && wanted >= tier.batch_tokens;
    const int tokens = is_batch ? tier.batch_tokens : wanted;
    const int rows = is_batch ? 1024 : format.tile_rows;
    const size_t columns = is_batch ? 256 : wanted > 1 ? 512 : 4096;
    const size_t blocks = columns / format.block_weights;
    const size_t stride = format.quantize ? blocks * format.activation_bytes : 4 * columns;

    // No kernel branches on a value, so any will do.
    const auto memory = [](size_t size) { return (uint8_t*)calloc(size, 1); };
    Product job{memory(rows * blocks * format.block_bytes),
                blocks,
                {memory(tokens * stride), stride},
                tokens,
                memory(1 << 24),
                true,
                {memory(4 * tokens * rows), size_t(4 * rows)},
                rows};
    const auto multiply = is_batch ? format.multiply_batch : format.multiply;
    multiply(job);
    job.new_tokens = false;  // What is made from the tokens alone serves a whole matrix.
    mark();
    multiply(job);
    mark();
    std::printf("%zu\n", rows * columns * tokens);
}

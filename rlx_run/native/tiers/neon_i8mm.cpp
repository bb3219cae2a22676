// NEON with i8mm, as in Apple's M2 and in Graviton 3. It is the NEON tier, but for the product of
// quantized weights and many tokens.
#include "neon.h"

namespace rlx {
namespace {

// Each argument is two runs of 8 bytes. Lane 2 * i + j gains the product of a's run i and b's run
// j.
INLINE I32 add_pair_products(I32 sums, I32 a, I32 b) {
    return vreinterpretq_u32_s32(
        vmmlaq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(a), vreinterpretq_s8_u32(b)));
}
// The lanes of a and b in turn, from their low or their high halves.
INLINE I32 zip_low(I32 a, I32 b) { return vzip1q_u32(a, b); }
INLINE I32 zip_high(I32 a, I32 b) { return vzip2q_u32(a, b); }
// One half of a, and then the same half of b.
INLINE F32 low_halves(F32 a, F32 b) { return vcombine_f32(vget_low_f32(a), vget_low_f32(b)); }
INLINE F32 high_halves(F32 a, F32 b) { return vcombine_f32(vget_high_f32(a), vget_high_f32(b)); }
// A copy of a register would take a vector pipe, which are the busiest, and a load does not.
INLINE I32 load_again(const I32& value) { return *(const volatile I32*)&value; }
// +1 or -1 for each bit of byte `first`, and then for each of the same byte in the next lane.
INLINE I32 signs_of(I32 bytes, int first) {
    const uint8x16_t places = vcombine_u8(vdup_n_u8(first), vdup_n_u8(first + 4));
    const uint8x16_t bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    return words_of(vtstq_u8(vqtbl1q_u8(~bytes_of(bytes), places), bits) | 1);
}

}  // namespace
}  // namespace rlx

#include "../kernels/formats.h"
#include "../kernels/grid_formats.h"
#include "../kernels/paired_matmul.h"

namespace rlx {
namespace {

using Multiply = void (*)(const Product& job);

template <class F>
Multiply for_few_tokens;  // the NEON tier's

template <class F>
void multiply(const Product& job) {
    (job.tokens < PAIRED_TOKENS ? for_few_tokens<F> : multiply_in_pairs<F>)(job);
}

template <class F>
void take_over(FormatKernels& kernels) {
    if constexpr (F::WEIGHTS > 1) {
        for_few_tokens<F> = kernels.multiply;
        kernels.multiply = multiply<F>, kernels.multiply_batch = nullptr;
        // The scratch is counted by token and by block, and has room for an odd token's pair.
        const int for_a_token = TOKEN_PAIR_BYTES<F> / 2;
        kernels.panel_bytes += for_a_token + PAIRED_TOKENS * kernels.table_bytes;
        kernels.table_bytes = for_a_token;
    }
}

using Entry = void (*)(FormatKernels& kernels);

template <class F>
constexpr Entry format(const char*) {
    return take_over<F>;
}

}  // namespace
}  // namespace rlx

#include "../kernels/format_list.h"

const rlx::Tier& rlx::neon_i8mm_tier() {
    static FormatKernels formats[sizeof FORMATS / sizeof FORMATS[0]];
    static const Tier tier = [] {
        Tier made = NEON_TIER;
        for (int i = 0; i < made.format_count; ++i) FORMATS[i](formats[i] = NEON_TIER.formats[i]);
        made.exact_name = "neon-i8mm", made.formats = formats;
        return made;
    }();
    return tier;
}

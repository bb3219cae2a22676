// The quantized formats, each by the byte offsets of the file. Q1_0 has kernels of its own.
#pragma once

#include "block.h"

namespace rlx {
namespace {

// Runs of `run` bytes from `at` on hold `width` bits of each weight: the first `run` weights in
// their lowest bits, the next `run` above those, and so on. This moves a quad's to bit `to`.
INLINE I32 layered(Block block, int quad, int at, int run, int width, int to = 0) {
    const int layer = quad / (run / 4), layers = 8 / width;
    const I32 word = block.word(at + layer / layers * run + quad % (run / 4) * 4);
    return bits(word, layer % layers * width, width, to);
}

// The 16 values that the nibbles of IQ4_NL and IQ4_XS stand for.
INLINE I32 nonlinear(I32 nibbles) {
    static constexpr Levels LEVELS =
        Levels{{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}}.biased(
            BYTE_BIAS);
    return look_up(LEVELS.codes, nibbles);
}

// The nibbles of MXFP4 and NVFP4 are 4-bit floats. Doubled, they are whole numbers.
constexpr int LARGEST_FP4 = 12;

INLINE I32 doubled_fp4(I32 nibbles) {
    static constexpr Levels LEVELS =
        Levels{{0, 1, 2, 3, 4, 6, 8, LARGEST_FP4}}.mirrored().biased(LARGEST_FP4);
    return look_up(LEVELS.codes, nibbles);
}

// A ternary group's quads come in four pairs, whose bytes are 3 * high code + low code.
struct QuadPair {
    int high, low;
};

template <int Weights>
struct Q2_0 : Quantized<Weights, 2 + Weights / 4, 3, 1> {
    static constexpr int weight_at(int place) {
        return place / 16 * 16 + place % 4 * 4 + place / 4 % 4;
    }
    static INLINE I32 codes(Block block, int quad) {
        return bits(block.word(2 + quad / 4 * 4), quad % 4 * 2, 2);
    }
    static constexpr QuadPair quads_of_pair(int, int pair) { return {2 * pair + 1, 2 * pair}; }
    static INLINE I32 pair(Block block, int group, int pair) {
        static constexpr int8_t OF_NIBBLE[16] = {0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8};
        return look_up(OF_NIBBLE, bits(block.word(2 + 8 * group + pair / 2 * 4), pair % 2 * 4, 4));
    }
    // Above 0 for a row with a code of 3 in this group. Published files have none.
    static INLINE I32 threes(Block block, int group) {
        const I32 first = block.word(2 + 8 * group), second = block.word(6 + 8 * group);
        return ((first & first >> 1) | (second & second >> 1)) & splat(0x55555555);
    }
};

struct Q4_0 : Quantized<32, 18, 15, 8> {
    static INLINE I32 codes(Block block, int quad) { return layered(block, quad, 2, 16, 4); }
};

struct Q4_1 : Quantized<32, 20, 15, 0> {
    static constexpr int HALVES = 2;
    static constexpr bool HAS_OFFSET = true;

    static INLINE I32 codes(Block block, int quad) { return layered(block, quad, 4, 16, 4); }
    static INLINE F32 offset(Block block, int) { return splat(0.0f) - block.half(2); }
};

// A word of fifth bits, and then the nibbles.
template <int Bytes>
struct FiveBits : Quantized<32, Bytes, 31, 16> {
    static constexpr int BITS_AT = Bytes - 20;

    static INLINE I32 codes(Block block, int quad) {
        return layered(block, quad, BITS_AT + 4, 16, 4) | layered(block, quad, BITS_AT, 4, 1, 4);
    }
};

struct Q5_0 : FiveBits<22> {};

// This and Q5_K have no bias in the file. They get one, to keep sums small, and repay it in the
// offset.
struct Q5_1 : FiveBits<24> {
    static constexpr int HALVES = 2;
    static constexpr bool HAS_OFFSET = true;

    static INLINE F32 offset(Block block, int) {
        return splat(-float(BIAS)) * block.half(0) - block.half(2);
    }
};

struct Q8_0 : Quantized<32, 34, FULL_BYTE, BYTE_BIAS> {
    static INLINE I32 codes(Block block, int quad) {
        return block.word(2 + quad * 4) ^ splat(int32_t(0x01010101u * BYTE_BIAS));
    }
};

struct IQ4_NL : Quantized<32, 18, FULL_BYTE, BYTE_BIAS> {
    static INLINE I32 codes(Block block, int quad) { return nonlinear(Q4_0::codes(block, quad)); }
};

struct MXFP4 : Quantized<32, 17, 2 * LARGEST_FP4, LARGEST_FP4> {
    static constexpr int HALVES = 0;
    static constexpr bool STARTS_WITH_BYTE = true;

    static INLINE I32 codes(Block block, int quad) {
        return doubled_fp4(layered(block, quad, 1, 16, 4));
    }
    // The byte is the exponent of a float.
    static INLINE F32 scale(Block block, int) {
        return as_float(block.first_byte() << 23) * splat(0.5f);
    }
};

struct NVFP4 : Quantized<64, 36, 2 * LARGEST_FP4, LARGEST_FP4> {
    static constexpr int HALVES = 0, GROUP = 16;
    static constexpr bool K_QUANT = true;

    static INLINE I32 codes(Block block, int quad) {
        return doubled_fp4(layered(block, quad, 4, 8, 4));
    }
    // An 8-bit float without a sign, whose largest value stands for 0.
    static INLINE F32 scale(Block block, int group) {
        const I32 byte = block.word(0) >> 8 * group & splat(0x7f);
        return zero_where_less(splat(126.0f), to_float(byte),
                               small_float(byte, 3, 7) * splat(0.5f));
    }
};

struct Q2_K : KQuant<84, 3, 0, 16, 80> {
    static constexpr int HALVES = 2;
    static constexpr bool HAS_OFFSET = true;

    static INLINE I32 codes(Block block, int quad) { return layered(block, quad, 16, 32, 2); }
    // Each group has a byte, with a scale (kind 0) below a minimum (kind 1).
    static INLINE F32 factor(Block block, int group, int kind) {
        return times(block, kind,
                     block.word(group / 4 * 4) >> (group % 4 * 8 + 4 * kind) & splat(15));
    }
    static INLINE F32 scale(Block block, int group) { return factor(block, group, 0); }
    static INLINE F32 offset(Block block, int group) { return factor(block, group, 1); }
};

struct Q3_K : KQuant<110, 7, 4, 16, 108> {
    static INLINE I32 codes(Block block, int quad) {
        return layered(block, quad, 32, 32, 2) | layered(block, quad, 0, 32, 1, 2);
    }
    static INLINE F32 scale(Block block, int group) {
        const I32 four =
            layered(block, group / 4, 96, 8, 4) | layered(block, group / 4, 104, 4, 2, 4);
        return times(block, 0, byte_at(four, group % 4) + splat(-32));
    }
};

// Twelve bytes hold eight 6-bit scales (kind 0) and eight 6-bit minimums (kind 1).
template <int Bytes, int MaxCode, int Bias>
struct SixBitFactors : KQuant<Bytes, MaxCode, Bias, 32, 0> {
    static constexpr int HALVES = 2;
    static constexpr bool HAS_OFFSET = true;

    static INLINE F32 factor(Block block, int group, int kind) {
        const I32 head = block.word(4 + 4 * kind);
        const I32 four =
            group < 4 ? bits(head, 0, 6) : bits(block.word(12), 4 * kind, 4) | bits(head, 6, 2, 4);
        return SixBitFactors::times(block, kind, byte_at(four, group % 4));
    }
    static INLINE F32 scale(Block block, int group) { return factor(block, group, 0); }
    static INLINE F32 offset(Block block, int group) {
        const F32 minimum = factor(block, group, 1);
        return Bias ? fma(scale(block, group), splat(-float(Bias)), minimum) : minimum;
    }
};

struct Q4_K : SixBitFactors<144, 15, 0> {
    static INLINE I32 codes(Block block, int quad) { return layered(block, quad, 16, 32, 4); }
};

struct Q5_K : SixBitFactors<176, 31, 16> {
    static INLINE I32 codes(Block block, int quad) {
        return layered(block, quad, 48, 32, 4) | layered(block, quad, 16, 32, 1, 4);
    }
};

struct Q6_K : KQuant<210, 63, 32, 16, 208> {
    static INLINE I32 codes(Block block, int quad) {
        return layered(block, quad, 0, 64, 4) | layered(block, quad, 128, 32, 2, 4);
    }
    static INLINE F32 scale(Block block, int group) {
        const I32 biased = block.word(192 + group / 4 * 4) ^ splat(int32_t(0x80808080));
        return times(block, 0, byte_at(biased, group % 4) + splat(-128));
    }
};

struct IQ4_XS : KQuant<136, FULL_BYTE, BYTE_BIAS, 32, 0> {
    static constexpr int SHORTS_AT = 2;

    static INLINE I32 codes(Block block, int quad) {
        return nonlinear(layered(block, quad, 8, 16, 4));
    }
    static INLINE F32 scale(Block block, int group) {
        const I32 low = block.word(4) >> 4 * group & splat(15);
        const I32 high = block.short_at(2) >> 2 * group & splat(3);
        return times(block, 0, (low | high << 4) + splat(-32));
    }
};

// A byte is a fraction of 256, and up to five codes are its digits in base 3. Each byte is given
// half a lane, where multiplying it by a power of 3 moves its next digits into the high byte.
#ifndef WITH_OWN_FRACTIONS
struct Fractions {
    I32 even, odd;

    static INLINE Fractions of(I32 bytes, int factor) {
        return {weigh_bytes(bytes, factor, 0), weigh_bytes(bytes, 0, factor)};
    }
    INLINE Fractions times(int factor) const {
        return {weigh_bytes(even, factor, 0), weigh_bytes(odd, factor, 0)};
    }
    INLINE I32 whole_parts() const { return odd_bytes(even, odd); }
};
#endif

INLINE I32 ternary_digit(I32 bytes, int place) {
    constexpr int POWERS[] = {1, 3, 9, 27, 81};
    return (place ? Fractions::of(bytes, POWERS[place]).times(3) : Fractions::of(bytes, 3))
        .whole_parts();
}

struct TQ1_0 : KQuant<54, 2, 1, 32, 52> {
    static INLINE I32 codes(Block block, int quad) {
        if (quad < 40) return ternary_digit(block.word(quad % 8 * 4), quad / 8);
        if (quad < 60) return ternary_digit(block.word(32 + quad % 4 * 4), quad / 4 - 10);
        return ternary_digit(block.word(48), quad - 60);
    }
};

struct PTQ1_0 : Quantized<128, 28, 2, 1> {
    static constexpr int HALVES_AT = 26, SHORTS_AT = 24;

    // Calls use(quad, codes) for each quad. Digits come out in pairs, which a table tells apart.
    template <class Use>
    static INLINE void for_each_quad(Block block, Use use) {
        static constexpr int8_t FIRST[16] = {0, 0, 0, 1, 1, 1, 2, 2, 2};
        static constexpr int8_t SECOND[16] = {0, 1, 2, 0, 1, 2, 0, 1, 2};
        UNROLLED_FOR (int word = 0; word < 6; ++word) {
            const int quad = word < 4 ? word : 16 + word, step = word < 4 ? 4 : 2;
            const Fractions first = Fractions::of(block.word(4 * word), 9), next = first.times(9);
            const I32 last = next.times(3).whole_parts();
            const I32 pairs[] = {first.whole_parts(), next.whole_parts()};
            const I32 digits[] = {look_up(FIRST, pairs[0]), look_up(SECOND, pairs[0]),
                                  look_up(FIRST, pairs[1]), look_up(SECOND, pairs[1]), last};
            UNROLLED_FOR (int place = 0; place < 5; ++place)
                use(quad + place * step, digits[place]);
        }
        const I32 two = block.short_at(SHORTS_AT), next = add_bytes(add_bytes(two, two), two);
        use(30, ternary_digit(two | next << 16, 0));
        use(31, ternary_digit(two | next << 16, 2));
    }
    static INLINE I32 codes(Block block, int wanted) {
        I32 found{};
        for_each_quad(block, [&](int quad, I32 codes) { found = quad == wanted ? codes : found; });
        return found;
    }
    static INLINE F32 scale(Block block, int) { return block.half(HALVES_AT); }

    // Where a byte's digits come out two at a time anyway, they stay together.
    static constexpr QuadPair quads_of_pair(int group, int pair) {
        if (group < 2) return {pair, pair + 4};
        const bool is_of_one_word = (group == 2) == (pair >= 2);
        const int first = pair / 2 * 4;
        return is_of_one_word ? QuadPair{first + pair % 2, first + pair % 2 + 2}
                              : QuadPair{2 * pair, 2 * pair + 1};
    }
    static INLINE I32 pair(Block block, int group, int pair) {
        const auto [high, low] = quads_of_pair(group, pair);
        if (low == high + 1) {
            const I32 digit = codes(block, 8 * group + high);
            return add_bytes(add_bytes(digit, digit),
                             add_bytes(digit, codes(block, 8 * group + low)));
        }
        const Fractions first = Fractions::of(block.word(4 * (group < 2 ? pair : 4 + pair % 2)), 9);
        return (group % 2 ? first.times(9) : first).whole_parts();
    }
};

struct TQ2_0 : KQuant<66, 3, 1, 32, 64> {
    static INLINE I32 codes(Block block, int quad) { return layered(block, quad, 0, 32, 2); }
};

}  // namespace
}  // namespace rlx

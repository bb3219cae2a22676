// IQ1, IQ2 and IQ3, whose blocks index a grid of runs of weights. tier.h describes a grid's entry.
#pragma once

#include "block.h"

namespace rlx {
namespace {

// A run is two quads. Each weight gets a nibble, with the rank of its level below a flag. `Form`
// gives those of a whole run, or overrides `nibbles`.
template <class Form, Grid Name, int Bytes, int Largest, int Group>
struct Gridded : KQuant<Bytes, 2 * Largest, Largest, Group, 0> {
    static constexpr Grid GRID = Name;

    static INLINE I32 run(Block, int) { return splat(0); }
    static INLINE I32 nibbles(Block, int quad, I32 run) { return bits(run, quad % 2 * 4, 4); }
    static INLINE I32 codes(Block block, int quad, I32 run) {
        static constexpr Levels LEVELS = Form::VALUES.biased(Largest);
        return look_up(LEVELS.codes, Form::nibbles(block, quad, run));
    }
    static INLINE I32 entry(I32 index) { return gather(GRIDS[Name], index); }
    // The block's F16 field, times 2 * small + 1, times a power of two.
    static INLINE F32 odd_scale(Block block, I32 small, float unit) {
        return block.half(0) * fma(to_float(small), splat(2 * unit), splat(unit));
    }
};

// Field `number` of those that are `width` bits wide and follow each other from byte `at` on.
INLINE I32 field(Block block, int at, int number, int width, int to = 0) {
    const I32 word = block.word(at + number * width / 32 * 4);
    const int from = number * width % 32;
    return (from >= to ? word >> (from - to) : word << (to - from)) &
           splat(((1 << width) - 1) << to);
}

// Seven signs, and an eighth that makes their number even, as the flags of a run's nibbles.
INLINE I32 even_signs(I32 seven) {
    static constexpr int8_t ODD[16] = {0,    -128, -128, 0,    -128, 0,    0,    -128,
                                       -128, 0,    0,    -128, 0,    -128, -128, 0};
    I32 signs = seven | look_up(ODD, (seven ^ seven >> 4) & splat(15));
    signs = signs | signs << 8;
    signs = (signs | signs << 16) & splat(int32_t(0x88442211));
    return (signs + splat(0x77777777)) & splat(int32_t(0x88888888));
}

// The signs of a run, in the word that they share with their group's scale.
INLINE I32 signs_in(I32 word, int run) { return even_signs(word >> run % 4 * 7 & splat(0x7f)); }
// A quad's signs, in a format that has a bit for each.
INLINE I32 signs_at(Block block, int at, int quad) {
    return bits(block.word(at + quad / 8 * 4), quad % 8, 1, 3);
}

constexpr Levels TWO_BIT_VALUES = Levels{{8, 25, 43}}.mirrored();

struct IQ2_XXS : Gridded<IQ2_XXS, IQ2_XXS_GRID, 66, 43, 32> {
    static constexpr Levels VALUES = TWO_BIT_VALUES;

    static INLINE I32 run(Block block, int run) {
        const int at = 2 + run / 4 * 8;
        return entry(field(block, at, run % 4, 8)) | signs_in(block.word(at + 4), run);
    }
    static INLINE F32 scale(Block block, int group) {
        return odd_scale(block, block.word(6 + 8 * group) >> 28, 0.125f);
    }
};

struct IQ2_XS : Gridded<IQ2_XS, IQ2_XS_GRID, 74, 43, 16> {
    static constexpr Levels VALUES = TWO_BIT_VALUES;

    static INLINE I32 run(Block block, int run) {
        const I32 both = field(block, 2, run, 16);
        return entry(both & splat(0x1ff)) | even_signs(both >> 9);
    }
    static INLINE F32 scale(Block block, int group) {
        return odd_scale(block, field(block, 66, group, 4), 0.125f);
    }
};

struct IQ2_S : Gridded<IQ2_S, IQ2_S_GRID, 82, 43, 16> {
    static constexpr Levels VALUES = TWO_BIT_VALUES;
    static constexpr int BITS_AT = 34, BIT_WORDS = 8;

    static INLINE I32 run(Block block, int run) {
        return entry(field(block, 2, run, 8) | field(block, 66, run, 2, 8));
    }
    static INLINE I32 nibbles(Block block, int quad, I32 run) {
        return Gridded::nibbles(block, quad, run) | signs_at(block, BITS_AT, quad);
    }
    static INLINE F32 scale(Block block, int group) {
        return odd_scale(block, field(block, 74, group, 4), 0.125f);
    }
};

// In IQ3, an entry has the four weights of one quad.
struct IQ3_XXS : Gridded<IQ3_XXS, IQ3_XXS_GRID, 98, 62, 32> {
    static constexpr Levels VALUES = Levels{{4, 12, 20, 28, 36, 44, 52, 62}}.mirrored();

    static INLINE I32 run(Block block, int run) {
        return signs_in(block.word(66 + run / 4 * 4), run);
    }
    static INLINE I32 nibbles(Block block, int quad, I32 signs) {
        return entry(field(block, 2, quad, 8)) | Gridded::nibbles(block, quad, signs);
    }
    static INLINE F32 scale(Block block, int group) {
        return odd_scale(block, block.word(66 + 4 * group) >> 28, 0.25f);
    }
};

struct IQ3_S : Gridded<IQ3_S, IQ3_S_GRID, 110, 15, 32> {
    static constexpr Levels VALUES = Levels{{1, 3, 5, 7, 9, 11, 13, 15}}.mirrored();
    static constexpr int BITS_AT = 74, BIT_WORDS = 8;

    static INLINE I32 nibbles(Block block, int quad, I32) {
        const I32 index = field(block, 2, quad, 8) | field(block, 66, quad, 1, 8);
        return entry(index) | signs_at(block, BITS_AT, quad);
    }
    static INLINE F32 scale(Block block, int group) {
        return odd_scale(block, field(block, 106, group, 4), 1);
    }
};

// In eighths: -1, 0 and 1, each plus an eighth or, with the flag, minus one.
constexpr Levels ONE_BIT_VALUES{{-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7}};

INLINE I32 flags_of(I32 bit) { return (splat(0) - bit) & splat(int32_t(0x88888888)); }

struct IQ1_S : Gridded<IQ1_S, IQ1_GRID, 50, 9, 32> {
    static constexpr Levels VALUES = ONE_BIT_VALUES;

    static INLINE I32 run(Block block, int run) {
        const I32 group = field(block, 34, run / 4, 16);
        const I32 index = field(block, 2, run, 8) | (group >> run % 4 * 3 & splat(7)) << 8;
        return entry(index) | flags_of(group >> 15);
    }
    static INLINE F32 scale(Block block, int group) {
        return odd_scale(block, field(block, 34, group, 16) >> 12 & splat(7), 0.125f);
    }
};

struct IQ1_M : Gridded<IQ1_M, IQ1_GRID, 56, 9, 16> {
    static constexpr Levels VALUES = ONE_BIT_VALUES;
    static constexpr int HALVES = 0;

    static INLINE I32 run(Block block, int run) {
        const I32 top = field(block, 32, run, 4, 8);
        return entry(field(block, 0, run, 8) | (top & splat(0x700))) | flags_of(top >> 11);
    }
    // The F16 scale lies in the top nibbles of the four 16-bit fields that hold the small ones.
    static INLINE F32 scale(Block block, int group) {
        I32 half = splat(0);
        UNROLLED_FOR (int i = 0; i < 4; ++i) half = half | field(block, 48, 4 * i + 3, 4, 4 * i);
        const F32 size = small_float(half & splat(0x7fff), 10, 15);
        const I32 magnitude =
            as_int(size + zero_where_less(size, splat(65536.0f), splat(INFINITY)));
        const I32 small = field(block, 48, group / 4, 16) >> group % 4 * 3 & splat(7);
        return as_float(magnitude | half >> 15 << 31) *
               fma(to_float(small), splat(0.25f), splat(0.125f));
    }
};

}  // namespace
}  // namespace rlx

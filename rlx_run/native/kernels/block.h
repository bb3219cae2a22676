// What a weight format is: a trait that decodes one block for a vector of rows.
#pragma once

namespace rlx {
namespace {

// One block of LANES rows in a tile. A tile is the file's blocks transposed field by field: the
// field at byte `offset` of every row lies side by side at `offset * TILE_ROWS`.
struct Block {
    const uint8_t *words, *shorts;  // where its first row lies in a field at 0, of either size

    static INLINE Block at(const uint8_t* tile, size_t row) {
        return {tile + 4 * row, tile + 2 * row};
    }
    // The one so many bytes of a row, and so many vectors of rows, further on.
    INLINE Block moved(size_t bytes, size_t vectors = 0) const {
        const size_t along = bytes * TILE_ROWS, rows = vectors * LANES;
        return {words + along + 4 * rows, shorts + along + 2 * rows};
    }
    INLINE I32 word(int offset) const { return load_words(moved(offset).words); }
    INLINE I32 first_byte() const { return load_bytes(shorts - (words - shorts) / 2); }
    INLINE I32 short_at(int offset) const { return load_shorts(moved(offset).shorts); }
    INLINE F32 half(int offset) const { return load_halves(moved(offset).shorts); }
};

// From each byte of `word`, the `count` bits that start at bit `from`, moved to bit `to`.
INLINE I32 bits(I32 word, int from, int count, int to = 0) {
    const I32 moved = from >= to ? word >> (from - to) : word << (to - from);
    return moved & splat(int32_t(0x01010101u * ((1u << count) - 1) << to));
}

INLINE I32 byte_at(I32 word, int index) { return (word >> 8 * index) & splat(0xff); }

// A positive float with so many bits of fraction, whose exponent has this bias.
INLINE F32 small_float(I32 field, int fraction_bits, int bias) {
    const F32 normal = as_float((field << (23 - fraction_bits)) + splat((127 - bias) << 23));
    // The second is the value of a subnormal one, and is smaller only for those.
    return min(normal, normal + normal - as_float(splat((128 - bias) << 23)));
}

// The 16 values that a format's nibbles stand for, as codes.
struct Levels {
    int8_t codes[16];

    constexpr Levels biased(int bias) const {
        Levels moved{};
        for (int i = 0; i < 16; ++i) moved.codes[i] = int8_t(codes[i] + bias);
        return moved;
    }
    // The first eight, and then the same negated.
    constexpr Levels mirrored() const {
        Levels both = *this;
        for (int i = 0; i < 8; ++i) both.codes[8 + i] = int8_t(-codes[i]);
        return both;
    }
};

// weight = (code - BIAS) * scale - offset. A quad is the four codes that one lane holds.
template <int Weights, int Bytes, int MaxCode, int Bias>
struct Quantized {
    static constexpr int WEIGHTS = Weights, BYTES = Bytes, MAX_CODE = MaxCode, BIAS = Bias;
    static constexpr int HEIGHT = TILE_ROWS;
    // Its F16 fields, and any other 16-bit one. The rest is 4-byte words.
    static constexpr int HALVES_AT = 0, HALVES = 1, SHORTS_AT = Bytes;
    static constexpr bool STARTS_WITH_BYTE = false;
    // Words with a bit for each weight. In a tile, bit 4 * quad + i has moved to bit 8 * i + quad.
    static constexpr int BITS_AT = Bytes, BIT_WORDS = 1;
    static constexpr int GROUP = 32;  // weights in one integer dot product
    // K-quants have a weight scale for each group and an activation scale for the block. The other
    // formats have it the other way round.
    static constexpr bool K_QUANT = false;
    static constexpr bool HAS_OFFSET = false;
    static constexpr bool IS_STREAMED = true;  // what follows a tile in memory is read next

    // Which weight of its group, and of the same 16, the code at this place is. Activations are put
    // in the same order.
    static constexpr int weight_at(int place) { return place; }
    static INLINE F32 scale(Block block, int) { return block.half(0); }
    static INLINE F32 offset(Block, int) { return splat(0.0f); }
};

template <int Bytes, int MaxCode, int Bias, int Group, int HalvesAt>
struct KQuant : Quantized<256, Bytes, MaxCode, Bias> {
    static constexpr int GROUP = Group, HALVES_AT = HalvesAt;
    static constexpr bool K_QUANT = true;

    // The block's F16 field of this number, times a group's own small number.
    static INLINE F32 times(Block block, int field, I32 small) {
        return block.half(HalvesAt + 2 * field) * to_float(small);
    }
    static INLINE F32 scale(Block block, int) { return block.half(HalvesAt); }
};

// The codes of quads, when they are taken in their order. Some formats look up two at once, and
// leave that in `run`.
template <class F>
INLINE I32 next_codes(Block block, int quad, I32& run) {
    if constexpr (requires { F::codes(block, quad, run); }) {
        if (quad % 2 == 0) run = F::run(block, quad / 2);
        return F::codes(block, quad, run);
    } else {
        return F::codes(block, quad);
    }
}

// A float format's block is one weight. `value` gives the one so many vectors of rows on from a
// block, which is an even number of vectors into its tile.
template <int Bytes, uint32_t Exponent>
struct Floats {
    static constexpr int WEIGHTS = 1, BYTES = Bytes, HEIGHT = TILE_ROWS;
    static constexpr uint32_t EXPONENT = Exponent;
};

struct Half : Floats<2, 0x7c00> {
    static INLINE F32 value(Block block, int vector) { return block.moved(0, vector).half(0); }
};

struct ShortHalf : Half {
    static constexpr int HEIGHT = SHORT_TILE_ROWS;
};

// Two vectors of rows share one of words, so that widening each takes a single instruction.
struct BrainFloat : Floats<2, 0x7f80> {
    static constexpr bool IN_PAIRS = true;

    static INLINE F32 value(Block block, int vector) {
        const I32 both = load_words(block.moved(0, vector - vector % 2).shorts);
        return as_float(vector % 2 ? both & splat(int32_t(0xffff0000)) : both << 16);
    }
};

struct Single : Floats<4, 0x7f800000> {
    static INLINE F32 value(Block block, int vector) {
        return as_float(block.moved(0, vector).word(0));
    }
};

}  // namespace
}  // namespace rlx

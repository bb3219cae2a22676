// A weight matrix in tiles, in memory that the caller owns.
#pragma once

#include <atomic>
#include <stdexcept>
#include <string>

#include "cpu.h"

namespace rlx {

inline void require(bool condition, const char* what) {
    if (!condition) throw std::invalid_argument(what);
}

constexpr size_t round_up(size_t size, size_t multiple) {
    return (size + multiple - 1) / multiple * multiple;
}

struct Matrix {
    const FormatKernels* format = nullptr;
    int rows, columns;
    uint8_t* data;

    Matrix(const Tier& tier, const std::string& type, int rows, int columns, uint8_t* data,
           size_t size)
        : rows(rows), columns(columns), data(data) {
        for (int i = 0; i < tier.format_count; ++i)
            if (type == tier.formats[i].name) format = &tier.formats[i];
        require(format, "no kernel for this weight format");
        require(rows > 0 && columns > 0 && columns % format->block_weights == 0,
                "bad matrix shape");
        require(size >= row_bytes() * round_up(rows, WIDE_TILE_ROWS),
                "too little memory for a matrix");
    }

    size_t blocks() const { return columns / format->block_weights; }
    size_t row_bytes() const { return blocks() * format->block_bytes; }
    // `row` is the first of its tile.
    uint8_t* tile(int row) const { return data + row * row_bytes(); }

    // Takes `count` rows as a file stores them. False if a scale or a float weight is not finite.
    bool fill(Pool& pool, int first, int count, const uint8_t* source, size_t size) const {
        require(first >= 0 && first % format->tile_rows == 0 && count <= rows - first,
                "rows out of range");
        require(size == count * row_bytes(), "rows of the wrong size");
        std::atomic<bool> finite = true;
        const int height = format->tile_rows;
        pool.run((count + height - 1) / height, 1, [&](int index, int) {
            const int row = index * height, some = std::min(height, count - row);
            if (!format->repack(source + row * row_bytes(), some, blocks(), tile(first + row)))
                finite = false;
        });
        return finite;
    }
};

}  // namespace rlx

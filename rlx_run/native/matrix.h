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

constexpr int tiles_for(int rows) { return (rows + TILE_ROWS - 1) / TILE_ROWS; }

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
        require(size >= row_bytes() * TILE_ROWS * tiles_for(rows),
                "too little memory for a matrix");
    }

    size_t blocks() const { return columns / format->block_weights; }
    size_t row_bytes() const { return blocks() * format->block_bytes; }
    uint8_t* tile(int index) const { return data + index * row_bytes() * TILE_ROWS; }

    // Takes `count` rows as a file stores them. False if a scale or a float weight is not finite.
    bool fill(Pool& pool, int first, int count, const uint8_t* source, size_t size) const {
        require(first >= 0 && first % TILE_ROWS == 0 && count <= rows - first, "rows out of range");
        require(size == count * row_bytes(), "rows of the wrong size");
        std::atomic<bool> finite = true;
        pool.run(tiles_for(count), 1, [&](int index, int) {
            const int row = index * TILE_ROWS, some = std::min(TILE_ROWS, count - row);
            uint8_t* out = tile(first / TILE_ROWS + index);
            if (!format->repack(source + row * row_bytes(), some, blocks(), out)) finite = false;
        });
        return finite;
    }
};

}  // namespace rlx

// A weight matrix, in memory that the caller owns.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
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

inline const FormatKernels* format_named(const Tier* tier, const std::string& name) {
    for (; tier; tier = tier->base) {
        for (int i = 0; i < tier->format_count; ++i)
            if (name == tier->formats[i].name) return &tier->formats[i];
    }
    throw std::invalid_argument("no kernel for this weight format");
}

struct Matrix {
    const FormatKernels* format;
    int rows, columns;
    uint8_t* data;
    bool tiled;       // or `data` is the file's own rows, which are never written
    float scale = 1;  // of every weight

    Matrix(const Tier& tier, const std::string& type, int rows, int columns, uint8_t* data,
           size_t size, bool tiled = true)
        : format(format_named(&tier, type)),
          rows(rows),
          columns(columns),
          data(data),
          tiled(tiled) {
        require(rows > 0 && columns > 0 && columns % format->block_weights == 0,
                "bad matrix shape");
        require(size >= row_bytes() * (tiled ? padded_rows() : rows),
                "too little memory for a matrix");
    }

    int padded_rows() const { return int(round_up(rows, format->tile_rows)); }
    size_t blocks() const { return columns / format->block_weights; }
    size_t row_bytes() const { return blocks() * format->block_bytes; }
    // The room that `tiles` needs for so many rows.
    size_t staging_bytes(int height) const {
        return tiled ? 0 : round_up(height * row_bytes(), 64);
    }

    // The tiles of `height` rows from `top`, the first of a tile. A file's rows are laid out in
    // `staging` first, and give null if a scale or a float weight is not finite.
    const uint8_t* tiles(int top, int height, uint8_t* staging) const {
        if (tiled) return data + top * row_bytes();
        for (int at = 0; at < height; at += format->tile_rows) {
            const int first = std::min(top + at, rows),
                      some = std::min(format->tile_rows, rows - first);
            if (!format->repack(data + first * row_bytes(), some, blocks(),
                                staging + at * row_bytes()))
                return nullptr;
        }
        return staging;
    }

    // `staging` has room for a tile. False if a scale is not finite.
    bool read_row(int row, uint8_t* staging, float* out) const {
        const int within = tiled ? row % format->tile_rows : 0;
        const uint8_t* from = data + (row - within) * row_bytes();
        if (!tiled && row_bytes() == columns * sizeof(float)) {
            memcpy(out, from, row_bytes());
        } else {
            if (!tiled && !format->repack(from, 1, blocks(), staging)) return false;
            format->read_row(tiled ? from : staging, within, blocks(), out);
        }
        for (int i = 0; i < columns && scale != 1; ++i) out[i] *= scale;
        return true;
    }

    // Takes `count` rows as a file stores them. False if a scale or a float weight is not finite.
    bool fill(Pool& pool, int first, int count, const uint8_t* source, size_t size) const {
        require(tiled && first >= 0 && first % format->tile_rows == 0 && count <= rows - first,
                "rows out of range");
        require(size == count * row_bytes(), "rows of the wrong size");
        std::atomic<bool> finite = true;
        const int height = format->tile_rows;
        pool.run((count + height - 1) / height, 1, [&](int index, int) {
            const int row = index * height, some = std::min(height, count - row);
            if (!format->repack(source + row * row_bytes(), some, blocks(),
                                data + (first + row) * row_bytes()))
                finite = false;
        });
        return finite;
    }
};

}  // namespace rlx

// A vocabulary's worth of strings, used where they lie, and the byte-pair merge loop over them.
// Making a Python object of each string would take longer than loading the weights.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <queue>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace rlx {

class StringTable {
  public:
    static constexpr int32_t ABSENT = -1;

    // `data` starts with `count` strings, each after its length in 64 bits.
    StringTable(const char* data, size_t size, size_t count) : data_(data) {
        if (count > size / 8 || count > INT32_MAX) throw std::out_of_range("too many strings");
        ends_.reserve(count + 1);
        ends_.push_back(0);
        for (uint64_t at = 0, length; count > 0; --count) {
            if (size - at < 8) throw std::out_of_range("a string lies past the end");
            std::memcpy(&length, data + at, 8);
            if (length > size - at - 8) throw std::out_of_range("a string lies past the end");
            ends_.push_back(at += 8 + length);
        }
    }

    int32_t size() const { return int32_t(ends_.size() - 1); }
    size_t bytes() const { return ends_.back(); }
    std::string_view operator[](int32_t index) const {
        return {data_ + ends_[index] + 8, ends_[index + 1] - ends_[index] - 8};
    }

    // The first place of `text`, or ABSENT. The first call builds the index, and needs a lock.
    int32_t find(std::string_view text) {
        if (index_.empty()) {
            index_.assign(std::bit_ceil(2 * ends_.size()), ABSENT);
            for (int32_t i = 0; i < size(); ++i)
                if (int32_t& place = probe((*this)[i]); place == ABSENT) place = i;
        }
        return probe(text);
    }

  private:
    int32_t& probe(std::string_view text) {
        for (size_t at = std::hash<std::string_view>{}(text);; ++at) {
            int32_t& place = index_[at & (index_.size() - 1)];
            if (place == ABSENT || (*this)[place] == text) return place;
        }
    }

    const char* data_;
    std::vector<uint64_t> ends_;
    std::vector<int32_t> index_;
};

// Starts from the UTF-8 characters of `word`, and joins neighbours by the first rule ("left right")
// of `merges` that applies, leftmost first. Appends each resulting piece's place in `tokens`.
inline void merge_pairs(std::string_view word, StringTable& tokens, StringTable& merges,
                        std::vector<int32_t>& ids) {
    // A piece is known by its first byte. Pieces that have been absorbed end at 0.
    const size_t size = word.size();
    std::vector<size_t> end(size + 1), previous(size + 1);
    for (size_t at = 0, next; at < size; at = next) {
        for (next = at + 1; next < size && (word[next] & 0xc0) == 0x80;) ++next;
        end[at] = next, previous[next] = at;
    }

    struct Pair {
        int32_t rank;
        size_t start, end;
        auto operator<=>(const Pair&) const = default;
    };
    std::priority_queue<Pair, std::vector<Pair>, std::greater<>> queue;
    std::string rule;
    const auto consider = [&](size_t left) {
        const size_t right = end[left];
        if (right == size) return;
        rule.assign(word, left, right - left)
            .append(1, ' ')
            .append(word, right, end[right] - right);
        if (const int32_t rank = merges.find(rule); rank != StringTable::ABSENT)
            queue.push({rank, left, end[right]});
    };

    for (size_t at = 0; at < size; at = end[at]) consider(at);
    while (!queue.empty()) {
        const Pair pair = queue.top();
        queue.pop();
        const size_t right = end[pair.start];
        if (right == 0 || end[right] != pair.end) continue;  // one side has since been joined
        end[pair.start] = pair.end, end[right] = 0, previous[pair.end] = pair.start;
        if (pair.start > 0) consider(previous[pair.start]);
        consider(pair.start);
    }
    for (size_t at = 0; at < size; at = end[at])
        ids.push_back(tokens.find(word.substr(at, end[at] - at)));
}

}  // namespace rlx

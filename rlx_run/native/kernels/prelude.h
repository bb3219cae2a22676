// What a tier needs before it declares its vector layer. portable.cpp documents that layer.
#pragma once

#include <math.h>
#include <string.h>

#include "../tier.h"

#ifdef __SANITIZE_ADDRESS__  // unrolled, its checks take many minutes to compile
#define INLINE inline
#define UNROLLED_FOR for
#define ROLLED_FOR for
#else
#define INLINE inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 32") for
#define ROLLED_FOR _Pragma("GCC unroll 1") for
#endif

namespace rlx {
namespace {

template <class T>
INLINE T read(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

// Hides from the compiler what a pointer or an index is. It then reads through it again, where it
// would keep what it read before, or each address that it formed, and spill those to the stack.
template <class T>
INLINE void forget(T& value) {
    asm volatile("" : "+r"(value));
}

// How many vectors of rows, and how many tokens, a kernel keeps in registers.
struct Blocking {
    int vectors, tokens;
};

// The largest code of a format whose codes fill their bytes.
constexpr int FULL_BYTE = 255;
// Up to this code, x86 without VNNI adds up half a group's products in 16 bits.
constexpr int SMALL_CODE = 63;

}  // namespace
}  // namespace rlx

// AVX-512 without VNNI, as on Skylake. To keep the build short, the rarer formats run on AVX2.
#define WITHOUT_VNNI
#define ONLY_COMMON
#include "avx512.cpp"

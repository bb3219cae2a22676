// AVX2 with AVX-VNNI, as in Intel's laptops. The rarer formats run on plain AVX2.
#define WITH_VNNI
#define ONLY_COMMON
#include "avx2.cpp"

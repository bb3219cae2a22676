// Q1_0 on AVX-512 again, for processors with VBMI. Its byte permute reads a table straight from
// memory, where a shuffle first needs a broadcast, which competes with it for a pipe on Zen 4.
#define WITH_VBMI
#define ONLY_ONE_BIT
#include "avx512.cpp"

// Prints, as a CMake list, the x86 tiers that this machine can run. It uses the product's own test.
#include <cstdio>

#include "../rlx_run/native/detect.cpp"

namespace rlx {

static Tier named(const char* name) {
    Tier tier{};
    tier.name = name;
    return tier;
}

const Tier PORTABLE_TIER = named("portable"), AVX2_TIER = named("avx2"),
           AVX2_VNNI_TIER = named("avx2_vnni"), AVX512_BW_TIER = named("avx512_bw"),
           AVX512_TIER = named("avx512"), AVX512_VBMI_TIER = named("avx512_vbmi");

}  // namespace rlx

int main() {
    for (const rlx::Tier* tier : rlx::usable_tiers()) std::printf("%s;", tier->name);
}

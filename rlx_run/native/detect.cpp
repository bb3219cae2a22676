// Which tiers this processor and operating system support.
#include <stdexcept>

#include "cpu.h"

#if defined(RLX_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(RLX_X86)
#include <cpuid.h>
#elif defined(RLX_NEON) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(RLX_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace rlx {
namespace {

#ifdef RLX_X86
struct Registers {
    unsigned eax, ebx, ecx, edx;
};

Registers cpuid(unsigned leaf, unsigned part = 0) {
    Registers r{};
#ifdef _MSC_VER
    __cpuidex(reinterpret_cast<int*>(&r), int(leaf), int(part));
#else
    __cpuid_count(leaf, part, r.eax, r.ebx, r.ecx, r.edx);
#endif
    return r;
}

// The kinds of register that the operating system saves for each thread.
unsigned saved_registers() {
    unsigned low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

bool has(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }
#endif

std::vector<const Tier*> detect() {
    std::vector<const Tier*> tiers;
#ifdef RLX_X86
    constexpr unsigned FMA_XSAVE_AVX_F16C = 1u << 12 | 1u << 27 | 1u << 28 | 1u << 29;
    constexpr unsigned AVX2 = 1u << 5, F_DQ_BW_VL = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
    constexpr unsigned VBMI = 1u << 1, VNNI = 1u << 11, YMM_STATE = 0x06, ZMM_STATE = 0xe6;
    if (cpuid(0).eax >= 7 && has(cpuid(1).ecx, FMA_XSAVE_AVX_F16C)) {
        const Registers features = cpuid(7);
        const bool avx2 = has(saved_registers(), YMM_STATE) && has(features.ebx, AVX2);
        if (avx2 && has(saved_registers(), ZMM_STATE) && has(features.ebx, F_DQ_BW_VL)) {
            if (has(features.ecx, VNNI | VBMI)) tiers.push_back(&AVX512_VBMI_TIER);
            if (has(features.ecx, VNNI)) tiers.push_back(&AVX512_TIER);
            tiers.push_back(&AVX512_BW_TIER);
        }
#if defined(RLX_VNNI_AS_AVX512)
        if (!tiers.empty() && has(features.ecx, VNNI)) tiers.push_back(&AVX2_VNNI_TIER);
#elif defined(RLX_AVX_VNNI)
        constexpr unsigned AVX_VNNI = 1u << 4;
        if (avx2 && features.eax >= 1 && has(cpuid(7, 1).eax, AVX_VNNI))
            tiers.push_back(&AVX2_VNNI_TIER);
#endif
        if (avx2) tiers.push_back(&AVX2_TIER);
    }
#elif defined(RLX_NEON) && defined(__linux__)
    constexpr unsigned long I8MM = 1 << 13;  // which older headers do not name
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
        if (getauxval(AT_HWCAP2) & I8MM) tiers.push_back(&neon_i8mm_tier());
        tiers.push_back(&NEON_TIER);
    }
#elif defined(RLX_NEON) && defined(__APPLE__)
    int has_i8mm = 0;
    size_t size = sizeof has_i8mm;
    if (sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0) == 0 && has_i8mm)
        tiers.push_back(&neon_i8mm_tier());
    tiers.push_back(&NEON_TIER);  // every ARM Mac has the dot product
#endif
    tiers.push_back(&PORTABLE_TIER);
    std::erase_if(tiers, [](const Tier* tier) { return !tier->name; });  // The build left it out.
    return tiers;
}

}  // namespace

const std::vector<const Tier*>& usable_tiers() {
    static const std::vector<const Tier*> tiers = detect();
    return tiers;
}

const Tier& tier_named(const std::string& name) {
    for (const Tier* tier : usable_tiers())
        if (name == tier->name) return *tier;
    throw std::invalid_argument("this processor has no tier " + name);
}

}  // namespace rlx

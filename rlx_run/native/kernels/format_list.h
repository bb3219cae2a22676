// Every weight format. The file that includes this says what `format` makes of each, as an `Entry`.
#pragma once

namespace rlx {
namespace {

constexpr Entry FORMATS[] = {
    format<Q1_0>("Q1_0"),
#ifndef ONLY_ONE_BIT
    format<Single>("F32"),          format<Half>("F16"),
    format<BrainFloat>("BF16"),     format<Q2_0<64>>("Q2_0"),
    format<Q2_0<128>>("Q2_0_g128"), format<Q4_0>("Q4_0"),
    format<Q8_0>("Q8_0"),           format<Q3_K>("Q3_K"),
    format<Q4_K>("Q4_K"),           format<Q5_K>("Q5_K"),
    format<Q6_K>("Q6_K"),           format<IQ4_XS>("IQ4_XS"),
    format<PTQ1_0>("PTQ1_0"),       format<ShortHalf>("F16_SHORT"),
    format<MXFP4>("MXFP4"),
#ifndef ONLY_COMMON
    format<Q4_1>("Q4_1"),           format<Q5_0>("Q5_0"),
    format<Q5_1>("Q5_1"),           format<Q2_K>("Q2_K"),
    format<IQ4_NL>("IQ4_NL"),       format<TQ1_0>("TQ1_0"),
    format<TQ2_0>("TQ2_0"),         format<NVFP4>("NVFP4"),
    format<IQ1_S>("IQ1_S"),         format<IQ1_M>("IQ1_M"),
    format<IQ2_XXS>("IQ2_XXS"),     format<IQ2_XS>("IQ2_XS"),
    format<IQ2_S>("IQ2_S"),         format<IQ3_XXS>("IQ3_XXS"),
    format<IQ3_S>("IQ3_S"),
#endif
#endif
};

}  // namespace
}  // namespace rlx

// Every kernel, for NEON with the dot-product extension.
#include "neon.h"
// The kernels need the vector layer first.
#include "../kernels/table.h"

constinit const rlx::Tier rlx::NEON_TIER = rlx::make_tier("neon", "neon");

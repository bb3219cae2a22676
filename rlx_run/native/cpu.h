// The processor as the kernels use it: a tier of instructions, and a pool of threads.
#pragma once

#include <cfenv>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tier.h"

namespace rlx {

// The tiers that this processor can run, fastest first. A name stands for the first that has it.
const std::vector<const Tier*>& usable_tiers();
const Tier& tier_named(const std::string& name);

// Rounds to nearest and keeps denormals while in scope, whatever other libraries have set.
class StandardFloats {
  public:
    StandardFloats() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
    ~StandardFloats() { std::fesetenv(&saved_); }

  private:
    std::fenv_t saved_;
};

// The calling thread is worker 0. One caller at a time.
class Pool {
  public:
    using Body = std::function<void(int index, int worker)>;

    explicit Pool(int threads);
    Pool(const Pool&) = delete;
    ~Pool();

    int threads() const { return threads_; }
    // Runs body for each index below `count`. Workers take `grain` neighbours at a time.
    void run(int count, int grain, const Body& body);
    // So far: the jobs that were large enough to share, and the time that they took.
    uint64_t barriers() const { return barriers_; }
    double shared_seconds() const { return shared_seconds_; }

  private:
    struct Shared;
    void share(int count, int grain, const Body& body);

    int threads_;
    uint64_t barriers_ = 0;
    double shared_seconds_ = 0;
    std::shared_ptr<Shared> shared_;
};

}  // namespace rlx

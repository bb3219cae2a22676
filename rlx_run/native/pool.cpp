// A job ends when its tasks are done, not when every worker has come by, so a worker that the
// system has put aside holds up nobody. Workers are detached and share no lock, which makes a pool
// safe to destroy in a forked child, where they do not exist.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "cpu.h"

#ifdef RLX_X86
#include <immintrin.h>
#endif

namespace rlx {
namespace {

using Clock = std::chrono::steady_clock;
// Longer than the Python between two steps, so that workers sleep only when generation has ended.
constexpr auto STAY_AWAKE = std::chrono::milliseconds(2);
constexpr int SPINS_BEFORE_YIELDING = 256;

// Spins briefly. If that was not enough, offers the core to a thread that has work.
template <class Condition>
bool spin_until(Condition ready) {
    for (int spin = 0; spin < SPINS_BEFORE_YIELDING; ++spin) {
        if (ready()) return true;
#ifdef RLX_X86
        _mm_pause();
#endif
    }
    std::this_thread::yield();
    return false;
}

}  // namespace

struct Pool::Shared {
    static constexpr int STOP = -1;
    alignas(64) std::atomic<int> unclaimed{0};
    std::atomic<int> grain{1};
    // These hold still for whoever has claimed a task that is not finished.
    const Body* body = nullptr;
    int count = 0;
    alignas(64) std::atomic<int> unfinished{0};

    // Shares shrink as the job runs out: long runs for the prefetcher, and an even finish.
    void work(int worker, int threads) {
        for (int left = unclaimed.load(); left > 0;) {
            const int share = std::min(left, std::max(grain.load(), left / (2 * threads)));
            if (!unclaimed.compare_exchange_weak(left, left - share)) continue;
            for (int i = 0; i < share; ++i) (*body)(count - left + i, worker);
            unfinished -= share;
            left = unclaimed.load();
        }
    }

    void serve(int worker, int threads) {
        const StandardFloats floats;
        while (unclaimed.load() != STOP) {
            work(worker, threads);
            const auto bedtime = Clock::now() + STAY_AWAKE;
            while (!spin_until([&] { return unclaimed.load() != 0; }))
                if (Clock::now() > bedtime) unclaimed.wait(0);
        }
    }
};

Pool::Pool(int threads) : threads_(1), shared_(std::make_shared<Shared>()) {
    try {
        for (; threads_ < threads; ++threads_)
            std::thread(&Shared::serve, shared_, threads_, threads).detach();
    } catch (...) {
        shared_->unclaimed = Shared::STOP;
        shared_->unclaimed.notify_all();
        throw;
    }
}

Pool::~Pool() {
    shared_->unclaimed = Shared::STOP;
    shared_->unclaimed.notify_all();
}

void Pool::run(int count, int grain, const Body& body) {
    if (threads_ == 1 || count <= grain) {
        for (int i = 0; i < count; ++i) body(i, 0);
        return;
    }
    Shared& job = *shared_;
    job.body = &body, job.count = count;
    job.grain.store(std::max(grain, 1), std::memory_order_relaxed);
    job.unfinished.store(count, std::memory_order_relaxed);
    job.unclaimed = count;
    job.unclaimed.notify_all();
    job.work(0, threads_);
    while (!spin_until([&] { return job.unfinished.load() == 0; })) {
    }
}

}  // namespace rlx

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
// A worker that has run out looks in the next queues, until it has found so many empty. If each
// looked in all, a job would cost the square of their number in cache misses.
constexpr int EMPTY_QUEUES_TRIED = 3;

// Spins briefly. If that was not enough, offers the core to a thread that has work.
template <class Condition>
bool spin_until(Condition ready) {
    for (int spin = 0; spin < SPINS_BEFORE_YIELDING; ++spin) {
        if (ready()) return true;
#ifdef RLX_X86
        _mm_pause();
#elif defined(RLX_NEON)
        asm volatile("isb");  // which takes about as long, where `yield` does nothing
#endif
    }
    std::this_thread::yield();
    return false;
}

}  // namespace

// Each worker starts with an equal run of tasks and takes them from the front, which keeps its
// reads in one stream and its data in its own cache. One that runs out takes from the back of
// another's.
struct Pool::Shared {
    struct alignas(8) Range {
        int32_t begin, end;
    };
    struct alignas(64) Queue {
        std::atomic<Range> range{Range{0, 0}};
    };

    explicit Shared(int threads) : queues(threads) {}

    std::vector<Queue> queues;
    alignas(64) std::atomic<uint32_t> jobs{0};
    std::atomic<bool> stopped{false};
    std::atomic<int> grain{1};
    const Body* body = nullptr;  // holds still for whoever has claimed a task
    alignas(64) std::atomic<int> unfinished{0};

    Range claim(Queue& queue, bool front) {
        for (Range left = queue.range.load(); left.begin < left.end;) {
            const int share = std::min(grain.load(), left.end - left.begin);
            const int cut = front ? left.begin + share : left.end - share;
            const Range head{left.begin, cut}, tail{cut, left.end};
            if (queue.range.compare_exchange_weak(left, front ? tail : head))
                return front ? head : tail;
        }
        return {0, 0};
    }

    void work(int worker, int patience = EMPTY_QUEUES_TRIED) {
        int done = 0;
        for (size_t i = 0; i < queues.size() && patience > 0; ++i) {
            Queue& queue = queues[(worker + i) % queues.size()];
            const int before = done;
            for (Range some; some = claim(queue, i == 0), some.begin < some.end;)
                for (; some.begin < some.end; ++some.begin, ++done) (*body)(some.begin, worker);
            patience -= done == before;
        }
        if (done > 0) unfinished -= done;
    }

    void serve(int worker) {
        const StandardFloats floats;
        for (uint32_t seen = jobs.load(); !stopped.load(); seen = jobs.load()) {
            work(worker);
            const auto bedtime = Clock::now() + STAY_AWAKE;
            while (!spin_until([&] { return jobs.load() != seen; }))
                if (Clock::now() > bedtime) jobs.wait(seen);
        }
    }

    void announce() { ++jobs, jobs.notify_all(); }
    void stop() { stopped = true, announce(); }
};

Pool::Pool(int threads) : threads_(threads), shared_(std::make_shared<Shared>(threads)) {
    try {
        for (int worker = 1; worker < threads; ++worker)
            std::thread(&Shared::serve, shared_, worker).detach();
    } catch (...) {
        shared_->stop();
        throw;
    }
}

Pool::~Pool() { shared_->stop(); }

void Pool::run(int count, int grain, const Body& body) {
    const auto started = count > grain ? Clock::now() : Clock::time_point();
    if (threads_ == 1 || count <= grain) {
        for (int i = 0; i < count; ++i) body(i, 0);
    } else {
        share(count, grain, body);
    }
    if (count <= grain) return;
    ++barriers_, shared_seconds_ += std::chrono::duration<double>(Clock::now() - started).count();
}

void Pool::share(int count, int grain, const Body& body) {
    Shared& job = *shared_;
    job.body = &body;
    job.grain.store(grain, std::memory_order_relaxed);
    job.unfinished.store(count, std::memory_order_relaxed);
    const auto boundary = [&](int64_t worker) { return int32_t(worker * count / threads_); };
    for (int i = 0; i < threads_; ++i)
        job.queues[i].range.store({boundary(i), boundary(i + 1)}, std::memory_order_release);
    job.announce();
    job.work(0);
    // Several neighbours may all be asleep, so in the end the caller does look everywhere.
    while (!spin_until([&] { return job.unfinished.load() == 0; })) job.work(0, threads_);
}

}  // namespace rlx

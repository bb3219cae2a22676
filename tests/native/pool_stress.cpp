// Many short jobs on 16 threads. test_pool.py runs it under ThreadSanitizer, which sees a race on
// the plain integers here if a task runs twice, or outlives its job.
#include <chrono>
#include <cstdio>
#include <random>
#include <thread>

#include "cpu.h"

int main() {
    constexpr int THREADS = 16;
    std::mt19937 random;
    for (int round = 0; round < 4; ++round) {
        rlx::Pool pool(THREADS);
        for (int job = 0; job < 500; ++job) {
            const int count = random() % 200, grain = 1 + random() % 5;
            std::vector<int> runs(count), by_worker(THREADS);
            pool.run(count, grain, [&](int index, int worker) {
                ++runs[index], ++by_worker[worker];
                if (index % 7 == 0) std::this_thread::yield();  // so that two cores mix them too
            });
            int total = 0;
            for (int tasks : by_worker) total += tasks;
            if (total != count || runs != std::vector<int>(count, 1)) return 1;
            if (job % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
    }
    std::puts("every task ran once");
}

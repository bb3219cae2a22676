// Reading past the end of a mapped file that has been cut, as `cp` does before it writes, raises
// SIGBUS. Under a guard it reads zeros, and the reader learns of it afterwards.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#ifndef _WIN32  // where a mapped file cannot be cut
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace rlx {

// Guards are made and destroyed under the GIL. The handler may run in any thread.
class TruncationGuard {
  public:
    TruncationGuard(const void* mapping, size_t size) {
        [[maybe_unused]] static const bool installed = install();
        for (Range& range : ranges_) {
            if (range.end != 0) continue;
            range.has_faulted = false;
            range.begin = uintptr_t(mapping), range.end = uintptr_t(mapping) + size;
            range_ = &range;
            break;
        }
    }
    TruncationGuard(const TruncationGuard&) = delete;
    ~TruncationGuard() {
        if (range_) range_->end = 0;
    }

    bool has_faulted() const { return range_ && range_->has_faulted; }

  private:
    struct Range {
        std::atomic<uintptr_t> begin, end;
        std::atomic<bool> has_faulted;
    };
    static inline Range ranges_[4096];
    Range* range_ = nullptr;

#ifdef _WIN32
    static bool install() { return false; }
#else
    static inline struct sigaction previous_;
    static inline uintptr_t page_size_;

    static bool install() {
        struct sigaction action = {};
        action.sa_sigaction = handle, action.sa_flags = SA_SIGINFO;
        page_size_ = sysconf(_SC_PAGESIZE);
        return sigaction(SIGBUS, &action, &previous_) == 0;
    }

    static void handle(int signal, siginfo_t* info, void*) {
        const uintptr_t page = uintptr_t(info->si_addr) & -page_size_;
        for (Range& range : ranges_) {
            const uintptr_t end = range.end;
            if (page < end && range.begin <= page &&
                mmap(reinterpret_cast<void*>(page), end - page, PROT_READ,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
                range.has_faulted = true;
                return;
            }
        }
        sigaction(signal, &previous_, nullptr);
        raise(signal);
    }
#endif
};

}  // namespace rlx

#include "pool.h"

#include <algorithm>
#include <chrono>

namespace tercel {
namespace {

// Longer than the gaps within a model pass, and than most gaps between passes.
constexpr std::chrono::microseconds kSpinTime{300};
constexpr size_t kHeadStart = 384 << 10;  // the most that a waiting thread prefetches: part of its L2 cache

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
}

template <class Condition>
bool spin_until(Condition done) {
    if (done()) return true;
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
        for (int i = 0; i < 64; i++) {
            if (done()) return true;
            relax();
        }
    } while (std::chrono::steady_clock::now() < deadline);
    return false;
}

}  // namespace

Pool::Pool(int threads) : ranges_(threads) {
    try {
        for (int thread = 1; thread < threads; thread++) helpers_.emplace_back([this, thread] { serve(thread); });
    } catch (...) {
        stop();
        throw;
    }
}

void Pool::stop() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
        generation_++;
    }
    wake_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
}

void Pool::share(int tasks, const void* body, Call call) {
    body_ = body;
    call_ = call;
    unfinished_.store(tasks, std::memory_order_relaxed);
    auto edge = [&](int thread) { return uint32_t((int64_t(tasks) * thread + threads() - 1) / threads()); };
    for (int thread = 0; thread < threads(); thread++)
        ranges_[thread].left.store({edge(thread), edge(thread + 1)}, std::memory_order_release);
    generation_++;
    if (sleepers_ > 0) {
        std::lock_guard lock(mutex_);
        wake_.notify_all();
    }
    work(0);
    auto finished = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
    if (!spin_until(finished))
        while (!finished()) std::this_thread::yield();  // the thread that we wait for may need this core
}

void Pool::work(int thread) {
    int done = 0;
    for (int i = 0; i < threads(); i++) {
        std::atomic<Range>& left = ranges_[(thread + i) % threads()].left;
        for (Range range = left.load(std::memory_order_relaxed); range.next < range.end;) {
            // An owner takes the first task; a thief takes the last third.
            uint32_t cut = i == 0 ? range.next + 1 : range.end - (range.end - range.next + 2) / 3;
            Range front{range.next, cut};
            Range back{cut, range.end};
            if (!left.compare_exchange_weak(range, i == 0 ? back : front, std::memory_order_acquire)) continue;
            Range taken = i == 0 ? front : back;
            for (uint32_t task = taken.next; task < taken.end; task++, done++) call_(body_, int(task), thread);
            range = left.load(std::memory_order_relaxed);
        }
    }
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
    uintptr_t fetching = 0;
    size_t fetched = 0;
    for (uint64_t seen = 0;;) {
        auto posted = [&] { return generation_ != seen; };
        const size_t bytes = expected_bytes_.load(std::memory_order_relaxed);
        const size_t share = bytes / threads();
        const size_t streams = expected_streams_.load(std::memory_order_relaxed);
        const uintptr_t start = expected_.load(std::memory_order_relaxed) + share * thread;
        if (start != fetching) {
            fetching = start;
            fetched = 0;
        }
        for (; fetched < std::min(share, kHeadStart / streams) && !posted(); fetched += 256)
            for (size_t stream = 0; stream < streams; stream++)
                for (size_t line = 0; line < 256; line += 64)
                    __builtin_prefetch(reinterpret_cast<const void*>(start + stream * bytes + fetched + line), 0, 2);
        if (!spin_until(posted)) {
            std::unique_lock lock(mutex_);
            sleepers_++;
            wake_.wait(lock, posted);
            sleepers_--;
        }
        seen = generation_;
        if (stopping_) return;
        work(thread);
    }
}

}  // namespace tercel

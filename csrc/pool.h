// The thread pool.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace tercel {

// Each thread starts on its own range of a job's tasks, which keeps its reads in one stream, and then steals from the
// others. The caller is thread 0, and waits only for tasks that another thread has really taken.
class Pool {
public:
    explicit Pool(int threads);
    ~Pool() { stop(); }

    int threads() const { return int(ranges_.size()); }

    // Calls body(task, thread) for every task below `tasks`. The body must not throw. One caller at a time.
    template <class Body>
    void run(int tasks, const Body& body, bool worth_sharing = true) {
        if (tasks > 1 && threads() > 1 && worth_sharing) {
            share(tasks, &body,
                  [](const void* b, int task, int thread) { (*static_cast<const Body*>(b))(task, thread); });
        } else {
            for (int task = 0; task < tasks; task++) body(task, 0);
        }
    }

    // Names memory that the next job will probably read: adjacent streams of `bytes`, each in even shares. A waiting
    // thread prefetches the start of its shares. The memory may be gone by then, which a prefetch does not mind.
    void expect(const void* data, size_t bytes, int streams) {
        expected_streams_.store(streams, std::memory_order_relaxed);
        expected_.store(reinterpret_cast<uintptr_t>(data), std::memory_order_relaxed);
        expected_bytes_.store(bytes, std::memory_order_relaxed);
    }

private:
    using Call = void (*)(const void* body, int task, int thread);
    struct Range {
        uint32_t next, end;
    };
    struct alignas(128) SharedRange {
        std::atomic<Range> left{Range{0, 0}};
    };

    void share(int tasks, const void* body, Call call);
    void work(int thread);
    void serve(int thread);
    void stop();

    std::vector<SharedRange> ranges_;
    std::vector<std::thread> helpers_;  // every thread but the caller

    // A thread reads the job only after it has taken a task, when the job cannot end without it.
    alignas(128) std::atomic<uint64_t> generation_{0};
    const void* body_ = nullptr;
    Call call_ = nullptr;
    std::atomic<bool> stopping_{false};
    std::atomic<uintptr_t> expected_{0};
    std::atomic<size_t> expected_bytes_{0};
    std::atomic<size_t> expected_streams_{1};

    alignas(128) std::atomic<int> unfinished_{0};

    alignas(128) std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable wake_;
};

}  // namespace tercel

// The thread pool.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "memory.h"

namespace tercel {

// Where one thread runs. backends/topology.py chooses that.
struct ThreadPlace {
    int node = kAnyNode;
    std::vector<int> cpus = {};  // none means any
};

// Adjacent threads on one NUMA node.
struct Team {
    int node, first, end;
};

// Each thread starts on its own range of a job's tasks, which keeps its reads in one stream, and then steals from a few
// threads of its team. A thread with an empty range is not disturbed.
//
// The caller is thread 0. It is not pinned, since the threads that it starts would inherit that, so the system moves it
// to the core that the helpers leave free. It steals from everyone, and so waits only for tasks that are running.
class Pool {
public:
    explicit Pool(std::span<const ThreadPlace> places);
    ~Pool() { stop(); }

    int threads() const { return int(workers_.size()); }
    std::span<const Team> teams() const { return teams_; }

    // Where a thread's share of `count` things begins.
    int share_start(int count, int thread) const { return int((int64_t(count) * thread + threads() - 1) / threads()); }

    // Whether so many equal tasks leave the threads idle for only a small part of the job.
    bool is_busy_with(int64_t tasks) const { return tasks >= kTasksPerThread * threads() || tasks % threads() == 0; }
    static constexpr int kTasksPerThread = 4;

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

    // Names memory that a team will probably read in the next job: adjacent streams of this size, each in even shares.
    // A waiting thread prefetches the start of its shares. The memory may be gone by then, which a prefetch does not
    // mind.
    void expect(int team, std::span<const std::byte> first_stream, int streams);

    std::vector<int>* job_log = nullptr;  // if set, it gets the task count of each shared job

private:
    using Call = void (*)(const void* body, int task, int thread);
    struct Range {
        uint32_t next, end;
    };
    struct alignas(128) Worker {
        std::atomic<Range> left{Range{0, 0}};
        alignas(128) std::atomic<bool> asleep{false};
        std::mutex mutex;
        std::condition_variable wake;
    };
    struct alignas(128) Expected {
        std::atomic<uintptr_t> start{0};
        std::atomic<size_t> bytes{0};
        std::atomic<size_t> streams{1};
    };

    void share(int tasks, const void* body, Call call);
    bool has_tasks(int thread) const;
    void take_tasks(int owner, int thread);
    void serve(int thread, int team);
    void sleep_until_needed(int thread);
    void wake(int thread);
    void stop();

    std::vector<Worker> workers_;
    std::vector<Team> teams_;
    std::vector<Expected> expected_;    // by team
    std::vector<std::thread> helpers_;  // every thread but the caller
    const std::chrono::microseconds wait_time_;
    std::atomic<bool> stopping_{false};

    // A thread reads the job only after it has taken a task, when the job cannot end without it.
    alignas(128) const void* body_ = nullptr;
    Call call_ = nullptr;

    alignas(128) std::atomic<int> unfinished_{0};
    alignas(128) std::atomic<int> sleepers_{0};
};

}  // namespace tercel

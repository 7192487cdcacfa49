#include "pool.h"

#include <algorithm>

#include "check.h"

#ifdef __linux__
#include <pthread.h>
#endif

namespace tercel {
namespace {

using namespace std::chrono_literals;

constexpr auto kSpinTime = 300us;  // longer than the gaps within a model pass
// The caller wakes sleepers one by one, so a larger pool stays awake for longer: through the host's work between steps.
constexpr auto kWaitPerThread = 150us;
constexpr auto kLongestWait = 10'000us;
constexpr size_t kHeadStart = 384 << 10;  // the most that a waiting thread prefetches: part of its L2 cache

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
}

// Spins, and after kSpinTime also offers the core to other threads. Returns false if the time ran out.
template <class Condition>
bool wait_until(Condition done, std::chrono::microseconds limit) {
    if (done()) return true;
    const auto start = std::chrono::steady_clock::now();
    for (;;) {
        for (int i = 0; i < 64; i++) {
            if (done()) return true;
            relax();
        }
        const auto waited = std::chrono::steady_clock::now() - start;
        if (waited >= limit) return false;
        if (waited >= kSpinTime) std::this_thread::yield();
    }
}

// A refusal costs only speed, so it is ignored.
void pin([[maybe_unused]] std::thread& thread, [[maybe_unused]] std::span<const int> cpus) {
#ifdef __linux__
    if (cpus.empty()) return;
    std::vector<cpu_set_t> set(std::ranges::max(cpus) / CPU_SETSIZE + 1);
    const size_t bytes = set.size() * sizeof(cpu_set_t);
    for (int cpu : cpus) CPU_SET_S(cpu, bytes, set.data());
    pthread_setaffinity_np(thread.native_handle(), bytes, set.data());
#endif
}

std::vector<Team> teams_of(std::span<const ThreadPlace> places) {
    std::vector<Team> teams;
    for (int thread = 0; thread < int(places.size()); thread++) {
        const int node = bounded(places[thread].node, kAnyNode, kMaxNodes, "the NUMA node");
        for (int cpu : places[thread].cpus) bounded(cpu, 0, kSizeLimit, "the CPU");
        if (teams.empty() || teams.back().node != node) teams.push_back({node, thread, thread});
        teams.back().end++;
    }
    return teams;
}

}  // namespace

Pool::Pool(std::span<const ThreadPlace> places)
    : workers_(bounded(places.size(), 1, 4097, "the thread count")), teams_(teams_of(places)), expected_(teams_.size()),
      wait_time_(std::min(kWaitPerThread * threads(), kLongestWait)) {
    try {
        for (int team = 0; team < int(teams_.size()); team++) {
            for (int thread = std::max(teams_[team].first, 1); thread < teams_[team].end; thread++)
                pin(helpers_.emplace_back([this, thread, team] { serve(thread, team); }), places[thread].cpus);
        }
    } catch (...) {
        stop();
        throw;
    }
}

void Pool::stop() {
    stopping_ = true;
    for (int thread = 1; thread < threads(); thread++) wake(thread);
    for (std::thread& helper : helpers_) helper.join();
}

void Pool::expect(int team, std::span<const std::byte> first_stream, int streams) {
    expected_[team].streams.store(streams, std::memory_order_relaxed);
    expected_[team].start.store(reinterpret_cast<uintptr_t>(first_stream.data()), std::memory_order_relaxed);
    expected_[team].bytes.store(first_stream.size(), std::memory_order_relaxed);
}

void Pool::share(int tasks, const void* body, Call call) {
    if (job_log) job_log->push_back(tasks);
    body_ = body;
    call_ = call;
    unfinished_.store(tasks, std::memory_order_relaxed);
    auto for_each_range = [&](auto visit) {
        for (int first = 0; first < tasks;) {
            const int owner = int(int64_t(first) * threads() / tasks);
            const int end = share_start(tasks, owner + 1);
            visit(owner, Range{uint32_t(first), uint32_t(end)});
            first = end;
        }
    };
    for_each_range([&](int owner, Range range) { workers_[owner].left.store(range, std::memory_order_release); });
    // Adding zero orders this against a helper's own addition: either it sees its range, or we see it asleep.
    if (sleepers_.fetch_add(0) > 0) {
        for_each_range([&](int owner, Range) {
            if (workers_[owner].asleep) wake(owner);
        });
    }
    auto finished = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
    for_each_range([&](int owner, Range) {
        if (!finished()) take_tasks(owner, 0);
    });
    while (!wait_until(finished, kLongestWait)) continue;
}

bool Pool::has_tasks(int thread) const {
    const Range range = workers_[thread].left.load(std::memory_order_relaxed);
    return range.next < range.end;
}

// Empties one range, and reports that at once, so that the job's end never waits for a search of other ranges.
void Pool::take_tasks(int owner, int thread) {
    std::atomic<Range>& left = workers_[owner].left;
    const bool own = owner == thread;
    int done = 0;
    for (Range range = left.load(std::memory_order_relaxed); range.next < range.end;) {
        // An owner takes the first task; a thief takes the last third.
        const uint32_t cut = own ? range.next + 1 : range.end - (range.end - range.next + 2) / 3;
        const Range front{range.next, cut};
        const Range back{cut, range.end};
        if (!left.compare_exchange_weak(range, own ? back : front, std::memory_order_acquire)) continue;
        const Range taken = own ? front : back;
        for (uint32_t task = taken.next; task < taken.end; task++, done++) call_(body_, int(task), thread);
        range = left.load(std::memory_order_relaxed);
    }
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread, int team) {
    const int size = teams_[team].end - teams_[team].first;
    const int member = thread - teams_[team].first;
    const Expected& expected = expected_[team];
    auto needed = [&] { return has_tasks(thread) || stopping_.load(std::memory_order_relaxed); };
    uintptr_t fetching = 0;
    size_t fetched = 0;
    while (!stopping_) {
        take_tasks(thread, thread);
        // Doubling distances reach both kinds of core in a hybrid CPU, in a logarithmic number of reads.
        for (int distance = 1; distance < size; distance *= 2)
            take_tasks(teams_[team].first + (member + distance) % size, thread);

        const size_t bytes = expected.bytes.load(std::memory_order_relaxed);
        const size_t share = bytes / size;
        const size_t streams = expected.streams.load(std::memory_order_relaxed);
        const uintptr_t start = expected.start.load(std::memory_order_relaxed) + share * member;
        if (start != fetching) {
            fetching = start;
            fetched = 0;
        }
        for (; fetched < std::min(share, kHeadStart / streams) && !needed(); fetched += 256)
            for (size_t stream = 0; stream < streams; stream++)
                for (size_t line = 0; line < 256; line += 64)
                    __builtin_prefetch(reinterpret_cast<const void*>(start + stream * bytes + fetched + line), 0, 2);
        if (!wait_until(needed, wait_time_)) sleep_until_needed(thread);
    }
}

// Any wake-up ends the sleep. A short job may be stolen before its helper is up, which should then wait for the next.
void Pool::sleep_until_needed(int thread) {
    Worker& worker = workers_[thread];
    std::unique_lock lock(worker.mutex);
    worker.asleep = true;
    sleepers_++;
    worker.wake.wait(lock, [&] { return !worker.asleep || has_tasks(thread) || stopping_; });
    worker.asleep = false;
    sleepers_--;
}

void Pool::wake(int thread) {
    Worker& worker = workers_[thread];
    {
        std::lock_guard lock(worker.mutex);
        worker.asleep = false;
    }
    worker.wake.notify_one();
}

}  // namespace tercel

// Drives what has no instruction-set path, for the sanitizers: the thread pool, memory, and lookup.
// Tasks write plain memory, so that ThreadSanitizer sees any ordering that the pool fails to give.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "../attention.h"
#include "../check.h"
#include "../linear.h"
#include "../lookup.h"
#include "../packing.h"
#include "../recycling.h"
#include "../tensors.h"
#include "comparison.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace tercel {
namespace {

void let_helpers_sleep() { std::this_thread::sleep_for(std::chrono::milliseconds(2)); }

// Holds a task until `started` reaches `count`. Hold only a thread's own tasks, which it takes one at a time: a thief
// takes several, and would wait for tasks that it alone can start. A task must not throw, so a failure aborts.
void hold_until(const std::atomic<int>& started, int count, const char* failure) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    while (started.load(std::memory_order_relaxed) < count) {
        if (std::chrono::steady_clock::now() > deadline) {
            std::fprintf(stderr, "%s\n", failure);
            std::abort();
        }
        std::this_thread::yield();
    }
}

template <class Body>
bool is_refused(Body body) {
    try {
        body();
    } catch (const InvariantError&) {
        return true;
    }
    return false;
}

// Adjacent threads form so many teams.
std::vector<ThreadPlace> places(int threads, int teams = 1) {
    std::vector<ThreadPlace> all;
    for (int thread = 0; thread < threads; thread++) all.push_back({thread * teams / threads});
    return all;
}

void run_job(Pool& pool, int tasks) {
    std::vector<int> runs(tasks);
    std::vector<int> by_thread(pool.threads());
    // Gone by the next job, as weights may be.
    pool.expect(tasks % pool.teams().size(), std::as_bytes(std::span(runs)), 1 + tasks % 4);
    pool.run(tasks, [&](int task, int thread) {
        runs[task]++;
        by_thread[thread]++;
        if (task % 16 == 0) std::this_thread::yield();  // lets the other threads in, however few the cores
    });
    require(std::ranges::count(runs, 1) == tasks, "a task did not run exactly once");
    require_equal(std::reduce(by_thread.begin(), by_thread.end()), tasks, "the threads' task count");
}

void check_jobs() {
    for (int threads : {1, 2, 3, 8, 33, 128}) {
        Pool pool(places(threads, 1 + threads / 8 % 5));
        for (int job = 0; job < 200; job++) {
            run_job(pool, job * 7 % 101);
            if (job % 20 == 0) let_helpers_sleep();
        }
    }
}

// Each thread is a team of its own, so no helper can run another's task. The pauses grow past the helpers' waiting
// time, so that jobs find them spinning, falling asleep and asleep.
void check_waking() {
    Pool pool(places(5, 5));
    for (int job = 0; job < 100; job++) {
        std::this_thread::sleep_for(std::chrono::microseconds(20 * job));
        std::atomic<int> started = 0;
        pool.run(pool.threads(), [&](int, int) {
            started.fetch_add(1, std::memory_order_relaxed);
            hold_until(started, pool.threads(), "a helper was not woken");
        });
    }
}

// The caller waits in its first task until all the others have started, so thieves must take the rest of its range.
void check_stealing() {
    constexpr int kTasks = 60;
    Pool pool(places(3));
    for (int job = 0; job < 20; job++) {
        std::atomic<int> started = 0;
        std::vector<int> threads(kTasks);
        pool.run(kTasks, [&](int task, int thread) {
            threads[task] = thread;
            started.fetch_add(1, std::memory_order_relaxed);
            if (task == 0 && thread == 0) hold_until(started, kTasks, "no helper stole the caller's tasks");
        });
        require(threads[1] != 0, "no task was stolen");
    }
}

// While the caller is held in its first task, the tasks of the other team are left to that team.
void check_teams() {
    constexpr int kTasks = 80;
    Pool pool(places(8, 2));
    for (int job = 0; job < 20; job++) {
        std::atomic<int> started = 0;
        std::vector<int> threads(kTasks);
        pool.run(kTasks, [&](int task, int thread) {
            threads[task] = thread;
            started.fetch_add(task >= kTasks / 2, std::memory_order_relaxed);
            if (task == 0 && thread == 0) hold_until(started, kTasks / 2, "a team did not run its tasks");
        });
        for (int task = 0; task < kTasks; task++)
            require(threads[task] == 0 || threads[task] / 4 == task / (kTasks / 2), "a helper stole from another team");
    }
}

// The start-up check must notice a wrong result, and one that depends on the batch.
void check_comparison() {
    require(quick_differences(kPortable).empty(), "the portable path differs from itself");
    Kernels wrong = kPortable;
    wrong.stage_row = [](const LinearJob& job, int row, const float* x) {
        std::vector<float> changed(x, x + job.weights.inputs);
        changed.back() = 0;
        kPortable.stage_row(job, row, changed.data());
    };
    require(quick_differences(wrong).at(0).find("error") != std::string::npos, "a wrong product went unnoticed");
    wrong.stage_row = [](const LinearJob& job, int row, const float* x) {
        std::vector<float> changed(x, x + job.weights.inputs);
        if (job.rows > 8) changed[0] *= 1.000001f;
        kPortable.stage_row(job, row, changed.data());
    };
    require(quick_differences(wrong).at(0).find("bits") != std::string::npos,
            "a product's changing bits went unnoticed");
}

// Stops helpers that are starting, spinning and asleep.
void check_stopping() {
    for (int round = 0; round < 60; round++) {
        Pool pool(places(2 + round % 7));
        if (round % 3 > 0) run_job(pool, 20);
        if (round % 3 > 1) let_helpers_sleep();
    }
}

// Callers take the machine's mutex as the bindings do. They make and free tensors and matrices, and copy pages, without
// it.
void check_callers() {
    constexpr int kCallers = 4;
    constexpr int kSize = 70;
    Machine machine(find_path(instruction_sets()[0]), places(3, 2));
    auto exclusively = [&](auto body) {
        std::lock_guard lock(machine.mutex);
        return body();
    };
    const auto store = std::make_shared<KVStore>(1, 2, 16, 2 * kCallers, 1);
    const std::vector<float> ones(kSize * kSize, 1);
    const Part part{ones.data(), kSize, kSize, Format::f32};
    auto call = [&](int caller) {
        for (int rows = 1; rows < 20; rows++) {
            const Matrix matrix = exclusively([&] { return pack(machine, {&part, 1}, {Format::f32}, {}, false); });
            auto multiply = [&](const Tensor& x) {
                return exclusively([&] { return linear(machine, x, matrix, nullptr, nullptr); });
            };
            require(is_refused([&] { multiply(Tensor(rows, kSize + 1)); }), "a wrong width was accepted");
            const Tensor x(rows, kSize);
            std::fill(x.row(0), x.row(rows), float(caller));
            require(multiply(x).row(rows - 1)[kSize - 1] == float(caller * kSize), "a caller got a wrong product");

            const int64_t source[] = {caller};
            const int64_t target[] = {kCallers + caller};
            const std::vector<uint16_t> page(2 * 2 * 16, uint16_t(caller + rows));
            std::vector<uint16_t> copy(page.size());
            store->import_pages(source, page);
            exclusively([&] { store->move(machine, source, target); });
            store->export_pages(target, copy);
            require(copy == page, "a caller got a wrong page");
        }
    };
    std::vector<std::thread> callers;
    for (int caller = 0; caller < kCallers; caller++) callers.emplace_back(call, caller);
    for (std::thread& caller : callers) caller.join();
    require(is_refused([] { Machine(kPortable, 0); }), "a machine without threads was accepted");
}

// More than the recycler keeps.
void check_recycling() {
    for (int round = 0; round < 2; round++) {
        std::vector<Buffer> buffers;
        for (size_t bytes : {1, 257, 20 << 20, 20 << 20, 20 << 20, 20 << 20, 50 << 20, 300 << 20})
            buffers.emplace_back(bytes).as<char>()[bytes - 1] = 1;
    }
}

#ifdef __SANITIZE_ADDRESS__
// Tercel's own allocators must not hide a byte past the end, or a freed one.
void check_poison() {
    auto is_guarded = [](const std::byte* data, size_t bytes) {
        return !__asan_address_is_poisoned(data + bytes - 1) && __asan_address_is_poisoned(data + bytes);
    };
    for (size_t bytes : {100, 4096}) {
        Arena arena(kAnyNode);
        auto matrix = arena.allocate(bytes);
        const auto neighbour = arena.allocate(bytes);
        auto buffer = std::make_unique<Buffer>(bytes);
        const std::byte* blocks[] = {matrix.get(), buffer->as<std::byte>()};
        for (const std::byte* block : blocks) require(is_guarded(block, bytes), "an overrun would go unseen");
        require(is_guarded(Mapping(bytes).data(), bytes), "an overrun of a mapping would go unseen");
        matrix.reset();
        buffer.reset();
        const Buffer successor(bytes);
        for (const std::byte* block : blocks)
            require(__asan_address_is_poisoned(block), "a use after free would go unseen");
    }
}
#endif

void check_lookup() {
    std::mt19937 generator(0);
    for (int capacity : {1, 7, 1001}) {
        for (unsigned vocabulary : {1, 3, 500}) {
            GramIndex index(capacity);
            std::vector<int32_t> text;
            while (index.size() < capacity) {
                const int32_t token = generator() % vocabulary;
                const bool seen = std::ranges::count(text, token) > 0;
                text.push_back(token);
                index.extend({&token, 1});
                const auto matches = index.matches(std::span(text).last(std::min<size_t>(text.size(), 16)));
                require(matches.empty() != seen, "a match was missed or made up");
                for (const auto& [length, place] : matches)
                    require(index.at(place - length) == text[text.size() - length], "a match is wrong");
            }
            require(is_refused([&] { index.extend(text); }), "a full index took more");
        }
    }
}

// Learns random trees of rows and drafts after each, in tables small enough to evict all the time.
void check_token_recycling() {
    std::mt19937 generator(0);
    for (int bytes : {256, 1000, 1 << 16}) {
        for (unsigned vocabulary : {1, 3, 500}) {
            Recycler recycler(bytes);
            GramIndex index(100);
            ScopedText text{1, 2, {}};
            while (index.size() < index.capacity) {
                std::vector<int32_t> tokens, parents;
                for (int node = 0, nodes = generator() % 9; node < nodes; node++) {
                    tokens.push_back(generator() % vocabulary);
                    parents.push_back(int(generator() % (node + 1)) - 1);
                }
                std::vector<std::vector<int32_t>> best(tokens.size() + 1);
                std::vector<std::vector<float>> probabilities;
                for (std::vector<int32_t>& row : best) {
                    row.resize(generator() % (Followers::kCount + 1));
                    std::ranges::generate(row, [&] { return generator() % vocabulary; });
                    probabilities.emplace_back(row.size(), generator() % 3 / 16.0f);
                }
                const int nodes = int(tokens.size());
                recycler.learn(text, {tokens, parents, nodes - 1, best, probabilities});
                require(is_refused([&] { recycler.learn(text, {tokens, parents, nodes, best, probabilities}); }),
                        "a path ended outside its tree");
                text.latest.push_back(generator() % vocabulary);
                index.extend(std::span(text.latest).last(1));
                const auto tree = recycler.draft(text, std::array<const GramIndex*, 1>{&index}, {20, 6, 3, 0});
                require(tree.size() <= 21, "a tree has too many nodes");
                for (const auto& [parent, token, children] : tree) {
                    require(children.size() <= 3, "a node has too many children");
                    if (parent >= 0) require(std::get<2>(tree.at(parent)).at(token) <= 1, "a probability is above 1");
                }
                require(recycler.draft({3, 4, text.latest}, {}, {20, 6, 3, 0}).size() == 1, "rows left their scope");
            }
        }
    }
}

}  // namespace
}  // namespace tercel

int main() {
    using namespace tercel;
    check_jobs();
    check_waking();
    check_stealing();
    check_teams();
    check_comparison();
    check_stopping();
    check_callers();
    check_recycling();
#ifdef __SANITIZE_ADDRESS__
    check_poison();
#endif
    check_lookup();
    check_token_recycling();
    std::puts("the pool, memory and lookup hold");
}

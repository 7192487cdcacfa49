// One instruction set, with the threads and the memory that its operations use.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "check.h"
#include "kernels.h"
#include "memory.h"
#include "pool.h"

namespace tercel {

// The paths that this CPU can run, best first.
std::vector<std::string> instruction_sets();
Kernels find_path(const std::string& instruction_set);

struct Machine {
    Machine(const Kernels&, std::span<const ThreadPlace>);
    Machine(const Kernels& kernels, int threads) : Machine(kernels, std::vector<ThreadPlace>(threads)) {}

    // Calls body(row, thread) for each row. `row_floats` measures a row's work, and rows with little share a task.
    template <class Body>
    void for_rows(int rows, int64_t row_floats, Body body) {
        constexpr int64_t kTaskFloats = 4096;  // about what it costs to hand a task to another thread
        const int step = int(ceil_div(kTaskFloats, std::max<int64_t>(row_floats, 1)));
        pool.run(int(ceil_div(rows, step)), [&](int task, int thread) {
            for (int row = task * step; row < std::min(rows, (task + 1) * step); row++) body(row, thread);
        });
    }

    // For memory that every thread reads: no node's channels should carry it alone.
    void spread_over_nodes(const Mapping&) const;

    const Kernels kernels;
    Pool pool;
    std::vector<Arena> arenas;  // by team
    Scratch scratch;
    // The shards that came after each matrix's last product, by address. Models repeat their order.
    std::unordered_map<const void*, std::vector<Shard>> successors;
    const void* last_matrix = nullptr;
    std::mutex mutex;  // for callers from several threads: the members above serve one at a time
};

// Bytes per second of each of several access patterns, over memory far larger than the caches.
std::vector<double> read_rates(Machine& machine);

}  // namespace tercel

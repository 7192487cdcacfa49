// One instruction set, with the threads and the memory that its operations use.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "pool.h"

namespace tercel {

// The paths that this CPU can run, best first.
std::vector<std::string> instruction_sets();

struct Machine {
    Machine(int threads, const std::string& instruction_set);

    const Kernels& kernels;
    Pool pool;
    Arena arena;
    std::mutex mutex;  // for callers from several threads: the pool and the arena serve one at a time
};

// Bytes per second, by the best of several access patterns over memory far larger than the caches.
double read_rate(Machine& machine);

}  // namespace tercel

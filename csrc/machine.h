// One instruction set, with the threads and the memory that its operations use.
#pragma once

#include <span>
#include <string>
#include <unordered_map>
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
    // The weights that came after each matrix's last product, by address. Models repeat their order.
    std::unordered_map<const void*, std::span<const std::byte>> successors;
    const void* last_matrix = nullptr;
    std::mutex mutex;  // for callers from several threads: the pool and the arena serve one at a time
};

// Bytes per second, by the best of several access patterns over memory far larger than the caches.
double read_rate(Machine& machine);

}  // namespace tercel

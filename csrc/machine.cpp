#include "machine.h"

#include <chrono>
#include <cstring>

#include "paths.h"

namespace tercel {

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const Kernels& path : usable_paths()) names.push_back(path.name);
    return names;
}

Kernels find_path(const std::string& instruction_set) {
    for (const Kernels& path : usable_paths())
        if (instruction_set == path.name) return path;
    throw InvariantError("this CPU cannot run the instruction set " + instruction_set);
}

Machine::Machine(const Kernels& kernels, std::span<const ThreadPlace> places)
    : kernels(kernels), pool(places), scratch(pool.threads()) {
    for (const Team& team : pool.teams()) arenas.emplace_back(team.node);
    Buffer::recycle_for(pool.threads());
}

void Machine::spread_over_nodes(const Mapping& memory) const {
    std::vector<int> nodes;
    for (const Team& team : pool.teams()) nodes.push_back(team.node);
    memory.place_on(nodes);
}

std::vector<double> read_rates(Machine& machine) {
    constexpr size_t kChunk = 2 << 20;
    // Each trial reads the quarter that was read longest ago. A chunk lies on the node of the thread that reads it.
    constexpr int kQuarters = 4;
    const int chunks = int(round_up(128, machine.pool.threads()));
    const Mapping memory(kChunk * chunks * kQuarters);
    auto chunk_at = [&](int trial, int chunk) { return memory.data() + (trial % kQuarters * chunks + chunk) * kChunk; };
    int trial = 0;
    for (; trial < kQuarters; trial++)
        machine.pool.run(chunks, [&](int chunk, int) { std::memset(chunk_at(trial, chunk), 1, kChunk); });
    std::vector<double> rates;
    for (int streams : {1, 2, 4}) {
        for (int distance : {0, 512, 2048, 8192}) {
            const auto start = std::chrono::steady_clock::now();
            machine.pool.run(chunks, [&](int chunk, int) {
                machine.kernels.read(chunk_at(trial, chunk), kChunk, streams, distance);
            });
            const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
            rates.push_back(double(chunks * kChunk) / time.count());
            trial++;
        }
    }
    return rates;
}

}  // namespace tercel

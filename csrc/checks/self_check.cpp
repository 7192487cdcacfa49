// Compares every path that this CPU runs with the portable one. It needs no Python, so it also runs under an emulator
// and under sanitizers. An emulator is slow, so `self_check PATH [CHUNK...]` takes one path, and only those chunks.
#include <cstdio>

#include "comparison.h"

int main(int count, char** arguments) {
    using namespace tercel;
    std::vector<std::string> paths = instruction_sets();
    std::printf("the best path is %s\n", paths[0].c_str());
    if (count > 1) paths = {arguments[1]};
    std::vector<int> chunks;
    for (int i = 2; i < count; i++) chunks.push_back(std::stoi(arguments[i]));
    if (chunks.empty()) chunks = {1, 2, 3, 4, 7, 11, kAllRows};

    // So many threads that work is split by segment, and that only some delta nets have a whole head for each. There
    // are two teams, so matrices have two shards.
    const ThreadPlace places[] = {{0}, {1}, {1}};
    const std::vector<Case> cases = all_cases();
    const std::vector<Values> expected = portable_results(cases);
    bool passed = true;
    for (const std::string& path : paths) {
        Machine alone(find_path(path), 1);
        Machine shared(alone.kernels, places);
        const std::vector<std::string> found = differences(alone, shared, cases, expected, chunks);
        for (const std::string& line : found) std::printf("%s %s\n", path.c_str(), line.c_str());
        if (found.empty()) std::printf("%s agrees\n", path.c_str());
        passed &= found.empty();
    }
    return !passed;
}

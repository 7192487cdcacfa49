#include "comparison.h"

#include <cmath>

namespace tercel {
namespace {

double relative_error(const Values& actual, const Values& expected) {
    if (actual.size() != expected.size()) return INFINITY;
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < actual.size(); i++) {
        error += std::pow(actual[i] - expected[i], 2);
        size += std::pow(expected[i], 2);
    }
    return std::sqrt(error / size);
}

}  // namespace

std::vector<Values> portable_results(std::span<const Case> cases) {
    Machine portable(kPortable, 1);
    std::vector<Values> results;
    for (const Case& one : cases) results.push_back(one.compute(portable, kAllRows));
    return results;
}

std::vector<std::string> differences(Machine& alone, Machine& shared, std::span<const Case> cases,
                                     std::span<const Values> expected, std::span<const int> chunks) {
    std::vector<std::string> found;
    for (size_t i = 0; i < cases.size(); i++) {
        const Case& one = cases[i];
        const Values actual = one.compute(alone, kAllRows);
        if (const double error = relative_error(actual, expected[i]); !(error <= one.tolerance))
            found.push_back(one.name + ": a relative error of " + std::to_string(error));
        for (int chunk : chunks) {
            if (one.compute(shared, chunk) == actual) continue;
            found.push_back(one.name + ": other bits in batches of " + std::to_string(chunk));
            break;
        }
    }
    return found;
}

std::vector<std::string> quick_differences(const Kernels& kernels) {
    constexpr int kChunks[] = {7};
    const std::vector<Case> cases = all_cases();
    Machine alone(kernels, 1);
    Machine shared(kernels, 3);
    return differences(alone, shared, cases, portable_results(cases), kChunks);
}

}  // namespace tercel

// Compares a path with the portable one, and with itself in other batches and on other threads.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "cases.h"

namespace tercel {

std::vector<Values> portable_results(std::span<const Case>);

// One line for each case that fails. `shared` has the same path as `alone`, and takes the rows in each size of chunk.
std::vector<std::string> differences(Machine& alone, Machine& shared, std::span<const Case>,
                                     std::span<const Values> expected, std::span<const int> chunks);

// The same for a path's start-up: with one size of chunk, which takes a fraction of a second.
std::vector<std::string> quick_differences(const Kernels&);

}  // namespace tercel
